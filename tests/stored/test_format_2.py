"""What release 49304d2 stored must open with the same logits. It wrote format_2 on torch 2.13 and transformers 5.27."""

import contextlib
import json
import pickletools
import pkgutil
import zipfile
from pathlib import Path

import pytest
import torch

import xpu_ops
from tests.decode.compare import replays

transformers = pytest.importorskip("transformers")

STORED = Path(__file__).with_name("format_2")
QUANTIZED = ["llama", "qwen3_moe", "gemma4", "q6_k"]
LLAMAS = ["patched", "llama", "q6_k"]


def results(case):
    return torch.load(STORED / case / "results.pt")


def assert_as_stored(model, case):
    expected = results(case)
    ids = expected["ids"].to(model.device)
    torch.testing.assert_close(model(ids).logits.cpu(), expected["logits"], rtol=1e-4, atol=1e-4)
    with replays() as taken:
        tokens = model.generate(ids, max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert torch.equal(tokens.cpu(), expected["tokens"]) and (taken or case not in LLAMAS)


def assert_still_saves(model, case, folder):
    model.save_pretrained(folder)
    assert_as_stored(xpu_ops.load(folder, device=model.device), case)


def require_its_type(case):
    settings = json.loads((STORED / case / "saved/config.json").read_text())
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {settings['model_type']}")


def require_stock_pickles(case):
    """transformers makes no promise for its own pickles, and ours contain them."""
    case = "llama" if case in LLAMAS else case
    expected = results(case)
    try:
        stock = torch.load(STORED / case / "stock.pickle", weights_only=False)
        torch.testing.assert_close(stock(expected["ids"]).logits, expected["stock_logits"], rtol=1e-4, atol=1e-4)
        stock.generate(expected["ids"], max_new_tokens=2)
    except Exception as error:
        pytest.skip(f"transformers {transformers.__version__} does not open a stock pickle of 5.27: {error!r}")


@pytest.mark.parametrize("case", ["patched", *QUANTIZED])
def test_every_name_in_a_pickle_is_still_there(case):
    with zipfile.ZipFile(STORED / case / "model.pickle") as archive:
        code = archive.read("model/data.pkl")
    names = {name for op, name, _ in pickletools.genops(code) if op.name == "GLOBAL" and name.startswith("xpu_ops")}
    assert len(names) > 5 and all(callable(pkgutil.resolve_name(name.replace(" ", ":"))) for name in names)


@pytest.mark.parametrize("case", ["patched", *QUANTIZED])
def test_a_pickle(case, device, tmp_path):
    require_stock_pickles(case)
    model = torch.load(STORED / case / "model.pickle", weights_only=False).to(device)
    assert_as_stored(model, case)
    assert_still_saves(model, case, tmp_path)
    xpu_ops.unpatch(xpu_ops.dequantize(model))
    expected = results(case)
    torch.testing.assert_close(model(expected["ids"].to(device)).logits.cpu(), expected["logits"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", QUANTIZED)
def test_a_saved_folder(case, device, tmp_path):
    require_its_type(case)
    if transformers.__version__.startswith("4.") and case == "qwen3_moe":
        pytest.skip("transformers 4 reads the number of experts under another name")
    model = xpu_ops.load(STORED / case / "saved", device=device)
    assert_as_stored(model, case)
    assert_still_saves(model, case, tmp_path)


@pytest.mark.parametrize("case", QUANTIZED)
def test_a_state_dict_loads_into_the_model_that_the_same_call_builds(case, device, tmp_path):
    require_its_type(case)
    if transformers.__version__.startswith("4.") and case == "qwen3_moe":
        pytest.skip("transformers 4 keeps each expert in a module of its own")
    if case == "q6_k":
        model = xpu_ops.load(STORED / case / "model.gguf", device=device, dtype="float32")
        assert_as_stored(model, case)
        for tensor in model.state_dict().values():
            tensor.zero_()
    else:
        config = transformers.AutoConfig.from_pretrained(STORED / case / "saved")
        del config.quantization_config
        model = xpu_ops.quantize(transformers.AutoModelForCausalLM.from_config(config).to(device).eval())
    state = torch.load(STORED / case / "state_dict.pt")
    model.load_state_dict(state)
    assert_as_stored(model, case)
    with pytest.warns(UserWarning, match="in 8 bits") if case == "q6_k" else contextlib.nullcontext():
        assert_still_saves(model, case, tmp_path / "own")
        model.save_pretrained(tmp_path / "given", state_dict=state)
    assert_as_stored(xpu_ops.load(tmp_path / "given", device=device), case)


def test_bits_8_still_takes_a_q6_k_file(device):
    file = STORED / "q6_k/model.gguf"
    assert_as_stored(xpu_ops.load(file, bits=8, device=device, dtype="float32"), "q6_k")
    with pytest.raises(ValueError, match="has 6 bits already"):
        xpu_ops.load(file, bits=4, device=device)
