"""The ways to name a model, for `load` and `load_tokenizer`. The Hub is a mock and a made-up cache."""

import json
from unittest import mock

import pytest
import torch
import transformers

import xpu_ops
from tests.commands.support import TEMPLATE, cache_on_hub, save_checkpoint, save_gguf
from xpu_ops.hf.checkpoint.names import locate, name_of

FILES = [
    "README.md",
    "m-BF16.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m-IQ4_XS.gguf",
    "m.q5_k_m.gguf",
    "m.q5_k_m-00001-of-00002.gguf",
    "m.q5_k_m-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "mmproj-F16.gguf",
    "mmproj-BF16.gguf",
    "small-Q6_K.gguf",
    "large-Q6_K.gguf",
]


def chosen(name, **options):
    with mock.patch("huggingface_hub.list_repo_files", return_value=FILES) as listing:
        source = locate(name, options)
    listing.assert_called_once_with(source.name, revision=source.options.get("revision"), token=None)
    return options["gguf_file"]


@pytest.mark.parametrize(
    ("kind", "file"),
    [
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("ud-q4_k_m", "m-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q5_K_M", "m.q5_k_m.gguf"),
        ("BF16", "m-BF16.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_type_picks_its_file(kind, file):
    assert chosen(f"some/model:{kind}", revision="v2") == file


def test_a_type_in_a_subfolder():
    assert chosen("some/model:Q8_0", subfolder="Q8_0") == "m-Q8_0-00001-of-00002.gguf"


def test_a_type_that_picks_no_file_or_several():
    for kind in "Q4_K", "Q4_XS", "F16", ".*":
        with pytest.raises(FileNotFoundError, match=r"has no GGUF file of the type .*: it has .* m-IQ4_XS\.gguf, "):
            chosen(f"some/model:{kind}")
    with pytest.raises(ValueError, match=r"several Q6_K files: .* of large-Q6_K\.gguf, small-Q6_K\.gguf"):
        chosen("some/model:Q6_K")
    with pytest.raises(ValueError, match="picks a GGUF file already: drop gguf_file"):
        chosen("some/model:Q6_K", gguf_file="m-BF16.gguf")


def test_without_the_hub_a_type_picks_a_file_that_was_downloaded(device, tmp_path):
    _, pieces = save_gguf(cache_on_hub(tmp_path, "some/model") / "m-Q8_0.gguf")
    options = {"cache_dir": tmp_path, "local_files_only": True}
    with mock.patch("huggingface_hub.list_repo_files", side_effect=OSError("No\nnetwork")) as listing:
        for name in "some/model:q8_0", "some/model:m-Q8_0.gguf":
            assert xpu_ops.load(name, device=device, **options).config.vocab_size == len(pieces)
            assert len(xpu_ops.load_tokenizer(name, **options)) == len(pieces)
        listing.assert_not_called()
        assert locate("some/model:Q8_0", found := {"cache_dir": tmp_path}) and found == {"gguf_file": "m-Q8_0.gguf"}
        with pytest.raises(FileNotFoundError, match=r"other/model .* the Hub did not list its files: No network"):
            xpu_ops.load("other/model:Q8_0", cache_dir=tmp_path)


@pytest.mark.parametrize("file", ["sha256-0f3a", "sha256:0f3a", "model.bin"])
def test_a_gguf_file_under_any_name(file, device, tmp_path):
    path, pieces = save_gguf(tmp_path / file)
    assert xpu_ops.load(path, device=device).config.vocab_size == len(xpu_ops.load_tokenizer(path)) == len(pieces)


def test_a_folders_tokenizer_is_transformers_and_an_adapter_has_its_bases(tmp_path):
    base, adapter = save_checkpoint(tmp_path / "base"), tmp_path / "adapter"
    stock = transformers.AutoTokenizer.from_pretrained(base)
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    for source, options in (base, {}), (adapter, {}), (tmp_path, {"subfolder": "base"}):
        own = xpu_ops.load_tokenizer(source, **options)
        assert (type(own), own.encode("<s>Hi"), own.chat_template) == (type(stock), stock.encode("<s>Hi"), TEMPLATE)
    stock.chat_template = "tuned"
    stock.save_pretrained(adapter)
    assert xpu_ops.load_tokenizer(adapter).chat_template == "tuned"


def test_what_has_no_tokenizer(tmp_path):
    with pytest.raises(TypeError, match="load_tokenizer: expected source to be a name or a path, got int"):
        xpu_ops.load_tokenizer(3)
    with pytest.raises(FileNotFoundError, match="there is no file or folder"):
        xpu_ops.load_tokenizer(tmp_path / "gone:Q4_0")
    with pytest.raises(FileNotFoundError, match="For a GGUF file add its type: NAME:Q4_K_M"):
        xpu_ops.load_tokenizer(tmp_path)


@pytest.mark.parametrize("other", ["Qwen3.5-4B", "Qwen3-4B-Instruct"])
def test_a_type_never_picks_among_models(other, tmp_path):
    for name in "Qwen3-4B", other:
        (tmp_path / f"{name}-Q4_K_M.gguf").touch()
    with pytest.raises(ValueError, match="several Q4_K_M files"):
        locate(f"{tmp_path}:Q4_K_M", {})


def test_a_files_name_on_the_hub_leads_back_to_it():
    name = name_of(locate("some/model", {"subfolder": "Q8_0"}), "m.gguf")
    assert locate(name, options := {}).name == "some/model" and options == {"gguf_file": "Q8_0/m.gguf"}


def test_a_tokenizer_leaves_out_the_options_of_weights(tmp_path):
    path, pieces = save_gguf(tmp_path / "m.gguf")
    options = {"config": transformers.LlamaConfig(), "torch_dtype": torch.float16, "device_map": torch.device("cpu")}
    xpu_ops.load_tokenizer(path, **options).save_pretrained(tmp_path / "saved")
    assert len(xpu_ops.load_tokenizer(tmp_path / "saved")) == len(pieces)
