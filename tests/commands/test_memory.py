"""The commands refuse a model that does not fit, by its real bytes."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import xpu_ops
from tests.commands.support import save_gguf
from tests.hf.tiny import tiny_model
from tests.weights import writers
from xpu_ops.runtime import gpu_driver
from xpu_ops.tools import memory
from xpu_ops.tools.models import ModelChoice

B580, XPU = 12 << 30, torch.device("xpu", 0)
MISTRAL_24B = {
    "model_type": "mistral",
    "vocab_size": 131072,
    "hidden_size": 5120,
    "intermediate_size": 32768,
    "head_dim": 128,
    "num_hidden_layers": 40,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "dtype": "bfloat16",
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}


def choice(name, device, bits=None):
    return ModelChoice(str(name), bits, None, device, False)


def plain(family, bits, **settings):
    return lambda folder: (tiny_model(family, **settings).bfloat16().save_pretrained(folder), (folder, bits))[1]


def saved(folder, family="llama", skip="k_proj"):
    xpu_ops.quantize(tiny_model(family).bfloat16(), skip=skip).save_pretrained(folder)
    return folder, None


def packed(layout, settings):
    def write(folder):
        writers.write_packed(folder, tiny_model("llama").half(), layout, settings)
        writers.edit_config(folder, dtype="float16")
        return folder, None

    return write


@pytest.mark.parametrize(
    "write",
    [
        *(plain("llama", None), plain("llama", 4), plain("gemma2", 8), plain("qwen3_moe", 4), saved),
        *(packed(writers.gptq, GPTQ), packed(writers.awq, {"quant_method": "awq", "bits": 4, "group_size": 32})),
        *(plain("gpt_oss", 4, sliding_window=4096), lambda folder: saved(folder, "mixtral", ["k_proj", "layers.1"])),
        lambda folder: (save_gguf(folder / "tiny.gguf")[0], None),
    ],
)
def test_the_estimate_is_what_the_loaded_model_takes(write, tmp_path, device):
    name, bits = write(tmp_path)
    model = choice(name, device, bits).model()
    real = sum(x.nbytes for x in (*model.parameters(), *(x for x in model.buffers() if x.dim() > 1)))
    cache = memory.cache_bytes(model.config, model.dtype, 2048)
    layers = model(torch.zeros(1, 1, dtype=torch.int64, device=device), use_cache=True)[1].layers
    assert cache == 2048 * sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    with mock.patch.object(memory, "room", return_value=1.01 * real + cache):
        choice(name, device, bits).config()
    with (
        mock.patch.object(memory, "room", return_value=0.99 * real + cache),
        pytest.raises(RuntimeError, match="not fit"),
    ):
        choice(name, device, bits).config()


@pytest.mark.parametrize(("settings", "bits", "size"), [({}, 4, "13.9"), ({"quantization_config": GPTQ}, None, "16.6")])
def test_a_24b_does_not_pass_for_a_b580(settings, bits, size, tmp_path, device):
    (tmp_path / "config.json").write_text(json.dumps(MISTRAL_24B | settings))
    refused = pytest.raises(
        RuntimeError, match=f"weights take {size} GB and the KV cache of 2048 tokens 0.3 GB.*smaller"
    )
    with mock.patch.object(memory, "room", return_value=B580), refused:
        choice(tmp_path, device, bits).config()


@pytest.fixture
def card(monkeypatch):
    """A GPU of 12 GB with 11 free, in a host that has 3 GB to spare."""
    properties, limits = SimpleNamespace(total_memory=B580), []
    for name, function in {
        "empty_cache": lambda: None,
        "get_device_properties": lambda _: properties,
        "mem_get_info": lambda _: (11 << 30, B580),
        "memory_reserved": lambda _: 0,
        "set_per_process_memory_fraction": lambda fraction, _: limits.append(fraction),
    }.items():
        monkeypatch.setattr(torch.xpu, name, function, raising=False)
    monkeypatch.setattr(memory, "_host_available", lambda: 3 << 30)
    return properties, limits


@pytest.mark.parametrize("is_integrated", [False, True])
@pytest.mark.parametrize("torch_knows", [False, True])
def test_an_integrated_gpu_has_at_most_what_the_host_has(is_integrated, torch_knows, card, monkeypatch):
    if torch_knows:
        card[0].is_integrated_gpu = is_integrated
    monkeypatch.setattr(gpu_driver, "has_card", lambda: torch_knows or not is_integrated)
    assert memory.room(XPU) == (3 if is_integrated else 11) << 30


def test_a_command_caps_torchs_allocator_before_it_loads(card, tmp_path):
    card[0].is_integrated_gpu = False
    with mock.patch("xpu_ops.load", side_effect=lambda *_, **__: list(card[1])):
        assert choice(tmp_path, XPU, 4).model() == [10.75 / 12]


def test_the_hosts_memory_is_read():
    assert 0 < memory._host_available() <= memory.room(torch.device("cpu"))


def test_settings_that_give_no_estimate_are_left_to_load(tmp_path, device):
    packed(writers.gptq, GPTQ | {"group_size": "32"})(tmp_path)
    assert choice(tmp_path, device).config().model_type == "llama"


def test_the_cache_of_a_model_with_other_names_for_its_sizes():
    assert memory.cache_bytes(tiny_model("gpt2").config, torch.float16, 10) == 2 * 2 * 64 * 10 * 2
