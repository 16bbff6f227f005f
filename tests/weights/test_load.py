"""`load` on plain checkpoints."""

import json
import shutil

import pytest
import torch

import xpu_ops
from tests.hf.tiny import tiny_model, tokens
from tests.support import run_python
from tests.weights.support import assert_generates, assert_same_state, bits_of
from tests.weights.writers import edit_config, edit_tensors

transformers = pytest.importorskip("transformers")
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


def stock(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_neox", "mixtral"])
def test_it_is_from_pretrained_and_then_quantize(device, tmp_path, family):
    tiny_model(family).save_pretrained(tmp_path, max_shard_size="100KB")
    expected, ids = stock(tmp_path, dtype=torch.bfloat16).to(device), tokens(device=device)
    xpu_ops.patch(expected)
    for bits in (None, 4):
        model = xpu_ops.load(tmp_path, bits=bits, device=device, dtype="bfloat16")
        assert_same_state(model, xpu_ops.quantize(expected) if bits else expected)
        assert str(xpu_ops.patch(model)) == str(xpu_ops.patch(expected))
        assert torch.equal(model(ids).logits, expected(ids).logits)
        assert_generates(model)
        assert not model.training and model.name_or_path == str(tmp_path)


def test_defaults_and_options(device, folder, capsys):
    model = xpu_ops.load(folder.parent, subfolder="llama", bits=8, attn_implementation="eager", rms_norm_eps=0.5)
    assert (model.dtype, model.device.type) == (torch.bfloat16, xpu_ops.runtime.devices.best_device().type)
    assert (model.config._attn_implementation, model.model.norm.variance_epsilon) == ("eager", 0.5)
    assert "Quantising: 100%" in capsys.readouterr().err
    assert xpu_ops.load(folder, torch_dtype=torch.float16, device_map={"": device}).dtype == torch.float16


@pytest.mark.parametrize("is_same", [True, False])
def test_a_tied_head_that_is_stored_too(device, tmp_path, is_same):
    source = tiny_model("llama", tie_word_embeddings=True)
    source.save_pretrained(tmp_path)
    head = source.lm_head.weight.detach() * (1 if is_same else 2)
    edit_tensors(tmp_path, {"lm_head.weight": lambda _: head})
    model = xpu_ops.load(tmp_path, device=device)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_same
    assert torch.equal(model.lm_head.weight.cpu(), head)


def test_a_tensor_that_the_model_lacks_is_left(device, folder):
    edit_tensors(folder, {"draft.proj.weight": lambda _: torch.ones(64, 64)})
    assert len(bits_of(xpu_ops.load(folder, bits=4, device=device))) == 16


def test_an_adapter_goes_on_its_base(device, folder, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(xpu_ops.load(folder, bits=4, device=device, dtype=torch.float32), config)
    adapted.save_pretrained(tmp_path / "adapter")
    model, ids = xpu_ops.load(tmp_path / "adapter", bits=4, device=device, dtype=torch.float32), tokens(device=device)
    torch.testing.assert_close(model(ids).logits, adapted(ids).logits)
    model.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/adapter_model.safetensors").exists()


def test_a_pickle_loads_only_on_request(device, folder):
    expected = stock(folder, dtype=torch.bfloat16)
    torch.save(expected.state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="use_safetensors=False"):
        xpu_ops.load(folder)
    assert_same_state(xpu_ops.load(folder, device=device, use_safetensors=False), expected)


def test_remote_code_runs_only_on_request(device, folder, own_modules, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "y")
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"})
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        xpu_ops.load(folder)
    assert type(xpu_ops.load(folder, bits=4, device=device, trust_remote_code=True)).__name__ == "Own"


def _cut(folder, size):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:size])


def _index(folder, file):
    shutil.move(folder / "model.safetensors", folder.parent)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {UP: file}}))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: _cut(folder, -5), r"model\.norm\.weight: .* is truncated"),
        (lambda folder: _cut(folder, 100), "it is truncated, or no safetensors file"),
        (lambda folder: _cut(folder, 0), "it is truncated, or no safetensors file"),
        (lambda folder: (folder / "model.safetensors").write_text("version 1\noid sha256:0"), "Git LFS pointer"),
        (lambda folder: edit_tensors(folder, {UP: None}), f"{UP}: the checkpoint lacks this tensor"),
        (lambda folder: edit_tensors(folder, {UP: torch.t}), rf"{UP}: .* \[96, 64\], but it has \[64, 96\]"),
        (lambda folder: edit_tensors(folder, {UP: torch.Tensor.char}), f"{UP}: expected floating-point weights"),
        (lambda folder: edit_tensors(folder, {UP: lambda x: x.to(torch.float8_e4m3fn)}), f"{UP}: its type F8_E4M3"),
        (lambda folder: edit_config(folder, vocab_size=10**11), r"weight: .* \[100000000000, 64\]"),
        (lambda folder: edit_config(folder, num_hidden_layers=10**9), "1000000000 layers"),
        (lambda folder: edit_config(folder, num_hidden_layers=9), r"layers\.2\..*lacks this tensor and 62 more"),
        (lambda folder: _index(folder, "../model.safetensors"), "outside the checkpoint"),
        (lambda folder: _index(folder, "second.safetensors"), r"has no file second\.safetensors"),
        (lambda folder: (folder / "config.json").unlink(), r"has no config\.json"),
        (shutil.rmtree, "there is no file or folder"),
    ],
)
def test_damage_is_named(folder, damage, cause):
    damage(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=f"load: .*{cause}"):
        xpu_ops.load(folder, bits=4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bits": 5}, ValueError, "load: expected bits to be 4 or 8, got 5"),
        ({"dtype": torch.int8}, ValueError, "load: expected dtype to be one of"),
        ({"device": "tpu"}, ValueError, "expected the device xpu, cuda or cpu"),
        ({"device_map": {"a": 0, "b": "cpu"}}, ValueError, "load: expected one device"),
        ({"load_in_4bit": True}, TypeError, "load: load_in_4bit is not supported: pass bits=4"),
        ({"bitz": 4}, TypeError, "bitz"),
    ],
)
def test_bad_arguments(folder, options, error, message):
    with pytest.raises(error, match=message):
        xpu_ops.load(folder, **options)


PEAK = """
import re, sys, xpu_ops

def megabytes(field):
    return int(re.search(rf"{field}:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

xpu_ops.load(sys.argv[1], bits=8, device="cpu")
before = megabytes("VmRSS")
model = xpu_ops.load(sys.argv[2], bits=8, device="cpu", dtype="float32")
print(megabytes("VmHWM") - before - sum(plane.nbytes for plane in model.buffers()) / 2**20)
"""


@pytest.mark.slow
def test_only_one_matrix_is_held_at_a_time(folder, tmp_path):
    config = transformers.LlamaConfig(vocab_size=1024, hidden_size=1024, intermediate_size=2048, num_hidden_layers=16)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "large")  # 340 MB
    assert float(run_python(PEAK, folder, tmp_path / "large")) < 100
