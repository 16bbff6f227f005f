"""`load(adapter, merge=True)`. The oracle is the base in floats under PEFT's unmerged adapter."""

import json
import shutil
import sys
import warnings

import pytest
import safetensors.torch
import torch

import xpu_ops
from tests.hf.tiny import tiny_model, tokens
from tests.weights import gguf_writer
from tests.weights.support import assert_generates, assert_same_state, bits_of, low_bit_layers
from tests.weights.test_wrappers import tiny_wrapper
from xpu_ops.hf.checkpoint.sources import is_transformers_4
from xpu_ops.tools.bench.timer import peak_bytes

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS, SETTINGS = "adapter_model.safetensors", "adapter_config.json"
LORA_B = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"
TABLES = ["embed_tokens", "lm_head"]
TIED = {"tie_word_embeddings": True}
EXPERTS = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
# The family, its settings, and the adapter's.
KINDS = {
    "plain": ("llama", {}, {}),
    "scalings": ("llama", {}, {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 3}}),
    "dora": ("llama", {}, {"use_dora": True}),
    "biases": ("qwen2", {}, {"bias": "all"}),
    "lora_bias": ("qwen2", {}, {"lora_bias": True, "target_modules": ["q_proj"]}),
    "conv1d": ("gpt2", {}, {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    "renamed head": ("gpt_neox", {}, {"target_modules": r".*(query_key_value|embed_out|lm_head)"}),
    "tied head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "tied embedding": ("gemma2", TIED, {"target_modules": ["embed_tokens"]}),
    "modules to save": ("llama", TIED, {"modules_to_save": ["lm_head", "norm"]}),
    "both tables, kept tied": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied adapters": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "a head to save, tied to a target": (
        "llama",
        TIED,
        {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]},
    ),
    "tables in both lists": ("llama", {}, {"target_modules": [*TABLES, "q_proj"], "modules_to_save": TABLES}),
    "targets within a module to save": (
        "llama",
        {},
        {"target_modules": ["up_proj"], "modules_to_save": ["layers.1.mlp"]},
    ),
    "tokens": ("llama", TIED, {"trainable_token_indices": list(range(3, 60))}),
    "experts": ("qwen3_moe", {}, {"target_modules": ["up_proj", "down_proj"]} if is_transformers_4() else EXPERTS),
    "transposed experts": ("gpt_oss", {}, EXPERTS),
}


def adapt(model, folder, **settings):
    """Saves an adapter, each of whose tensors has moved from its start, and returns the adapted model."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted.eval()


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture
def base(tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def adapter(base, tmp_path):
    adapt(stock(base), tmp_path / "adapter")
    return tmp_path / "adapter"


def edit_settings(adapter, **changes):
    (adapter / SETTINGS).write_text(json.dumps(json.loads((adapter / SETTINGS).read_text()) | changes))


@pytest.mark.parametrize("kind", KINDS)
def test_it_computes_what_the_adapter_does(kind, device, tmp_path):
    warnings.filterwarnings("ignore", ".*its trained tokens go into the tied")  # which has a test of its own
    family, sizes, settings = KINDS[kind]
    tiny_model(family, **sizes).save_pretrained(tmp_path / "base")
    before = stock(tmp_path / "base")(tokens()).logits
    expected = adapt(stock(tmp_path / "base"), tmp_path / "adapter", **settings)(tokens()).logits
    assert (expected - before).abs().max() > 0.01
    model = xpu_ops.load(tmp_path / "adapter", merge=True, device=device)
    torch.testing.assert_close(model(tokens(device=device)).logits.cpu(), expected, rtol=1e-4, atol=1e-4)
    assert not any("lora" in name for name in model.state_dict())

    if family != "gpt2":  # whose low-bit layers cannot be saved
        rounded = xpu_ops.load(tmp_path / "adapter", bits=4, merge=True, device=device)
        assert_same_state(rounded, xpu_ops.quantize(model))
        rounded.save_pretrained(tmp_path / "merged")
        assert_same_state(xpu_ops.load(tmp_path / "merged", device=device), rounded)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_an_adapter_that_was_trained_with_the_vision_tower(family, device, tmp_path):
    tiny_wrapper(family).save_pretrained(tmp_path / "base")
    whole = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    expected = adapt(whole, tmp_path / "adapter", modules_to_save=["lm_head"])(tokens()).logits
    for vision in False, True:
        model = xpu_ops.load(tmp_path / "adapter", merge=True, device=device, vision=vision)
        torch.testing.assert_close(model(tokens(device=device)).logits.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_it_rounds_once(device, base, tmp_path):
    """Neither the 4-bit weights that it was trained on, nor a sum in bf16, give these codes."""
    adapt(xpu_ops.load(base, bits=4, device=device), tmp_path / "adapter")
    exact = peft.PeftModel.from_pretrained(stock(base), tmp_path / "adapter", torch_device="cpu").merge_and_unload()
    model = xpu_ops.load(tmp_path / "adapter", bits=4, merge=True, device=device)
    expected = low_bit_layers(xpu_ops.quantize(exact.to(device)))
    assert model.dtype == torch.bfloat16 and len(expected) == 16 and model.name_or_path == str(tmp_path / "adapter")
    for name, layer in low_bit_layers(model).items():
        assert all(map(torch.equal, layer.matrix.planes[:2], expected[name].matrix.planes[:2])), name
    assert xpu_ops.patch(model).decode
    assert_generates(model)


def test_an_adapter_that_was_trained_on_low_bit_tables(device, base, tmp_path):
    targets = ["embed_tokens", "lm_head"]
    adapted = adapt(xpu_ops.load(base, bits=8, device=device, dtype="float32"), tmp_path / "a", target_modules=targets)
    model, ids = xpu_ops.load(tmp_path / "a", merge=True, device=device, dtype="float32"), tokens(device=device)
    with adapted.disable_adapter():
        before = adapted(ids).logits
    assert (model(ids).logits - adapted(ids).logits).norm() < 0.3 * (before - adapted(ids).logits).norm()


def test_it_holds_one_matrix_in_floats_at_a_time(tmp_path):
    model = tiny_model("llama", num_hidden_layers=24, hidden_size=128, intermediate_size=256)
    model.save_pretrained(tmp_path / "base")
    adapt(stock(tmp_path / "base"), tmp_path / "adapter", r=1)
    peak = peak_bytes(lambda: xpu_ops.load(tmp_path / "adapter", bits=4, merge=True, device="cpu"), torch.device("cpu"))
    assert peak < model.get_memory_footprint() / 2


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("way", [{"modules_to_save": TABLES}, {"trainable_token_indices": [128, 132]}], ids=str)
def test_added_tokens(is_tied, way, device, tmp_path):
    warnings.filterwarnings("ignore", ".*its trained tokens go into the tied")
    tiny_model("llama", tie_word_embeddings=is_tied).save_pretrained(tmp_path / "base")
    model = stock(tmp_path / "base")
    model.resize_token_embeddings(model.config.vocab_size + 5)
    ids = tokens().index_fill(1, torch.tensor(2), model.config.vocab_size - 1)
    expected = adapt(model, tmp_path / "adapter", **way)(ids).logits
    with pytest.raises(ValueError, match="133 tokens, and its base 128: pass merge=True"):
        xpu_ops.load(tmp_path / "adapter", device=device)
    merged = xpu_ops.load(tmp_path / "adapter", merge=True, device=device)
    torch.testing.assert_close(merged(ids.to(device)).logits.cpu(), expected, rtol=1e-4, atol=1e-4)
    rounded = xpu_ops.load(tmp_path / "adapter", bits=4, merge=True, device=device)
    rounded.save_pretrained(tmp_path / "merged")
    assert_same_state(xpu_ops.load(tmp_path / "merged", device=device), xpu_ops.quantize(merged))


def test_skip_lets_a_whole_layer_train(device, base, tmp_path):
    options, ids = {"bits": 4, "device": device, "dtype": "float32"}, tokens(device=device)
    model = xpu_ops.load(base, skip="lm_head", **options)
    assert_same_state(model, xpu_ops.quantize(stock(base).to(device), skip="lm_head"))
    adapted = adapt(model, tmp_path / "adapter", modules_to_save=["lm_head"])
    torch.testing.assert_close(xpu_ops.load(tmp_path / "adapter", **options)(ids).logits, adapted(ids).logits)
    merged = xpu_ops.load(tmp_path / "adapter", merge=True, skip=["lm_head"], **options)
    assert torch.equal(merged.lm_head.weight, model.lm_head.weight)
    model = xpu_ops.load(base, **options)
    model.save_pretrained(tmp_path / "rounded")
    for source, bits, message in (base, None, "bits beside skip"), (tmp_path / "rounded", 4, "drop skip"):
        with pytest.raises(ValueError, match=message):
            xpu_ops.load(source, bits=bits, skip="lm_head")
    with pytest.raises(ValueError, match="expected skip to name modules"):
        xpu_ops.load(base, bits=4, skip="absent")

    adapt(model, tmp_path / "frozen", modules_to_save=["lm_head"])
    with pytest.warns(UserWarning, match="lm_head .* did not train.*skip"):
        xpu_ops.load(tmp_path / "frozen", merge=True)


def test_trained_tokens_of_a_tied_model(tmp_path):
    tiny_model("llama", **TIED).save_pretrained(tmp_path / "base")
    adapt(stock(tmp_path / "base"), tmp_path / "adapter", trainable_token_indices=[4])
    with pytest.warns(UserWarning, match="go into the tied lm_head too.*skip"):
        xpu_ops.load(tmp_path / "adapter", merge=True)
    if is_transformers_4():  # under which PEFT itself refuses the next one
        return
    adapt(stock(tmp_path / "base"), tmp_path / "both", trainable_token_indices=[4], target_modules=["lm_head"])
    with pytest.raises(ValueError, match="several kinds of adapter on one layer"):
        xpu_ops.load(tmp_path / "both", merge=True)


def test_what_lies_beside_an_adapter(device, base, adapter):
    expected, unmerged = (xpu_ops.load(adapter, merge=merge, device=device) for merge in (True, False))
    shutil.copy(base / "config.json", adapter)
    assert_same_state(xpu_ops.load(adapter, merge=True, device=device), expected)
    assert_same_state(xpu_ops.load(adapter, device=device), unmerged)
    expected.generation_config.eos_token_id = [2, 7]
    expected.save_pretrained(adapter)  # to which the adapter must not be added again
    model = xpu_ops.load(adapter, merge=True, device=device)
    assert_same_state(model, expected)
    assert model.generation_config.eos_token_id == [2, 7]


def test_an_adapter_beside_its_base_or_in_a_pickle(device, base, adapter):
    expected = xpu_ops.load(adapter, merge=True, device=device)
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    assert_same_state(xpu_ops.load(base, merge=True, device=device), expected)
    torch.save(safetensors.torch.load_file(adapter / WEIGHTS), adapter / "adapter_model.bin")
    (adapter / WEIGHTS).unlink()
    with pytest.raises(FileNotFoundError, match=WEIGHTS):
        xpu_ops.load(adapter, merge=True, device=device)
    assert_same_state(xpu_ops.load(adapter, merge=True, device=device, use_safetensors=False), expected)


def test_a_gguf_base_must_hold_floats(device, base, adapter, tmp_path):
    expected = xpu_ops.load(adapter, bits=4, merge=True, device=device, dtype="float32")
    for kind in gguf_writer.Kind.F32, gguf_writer.Kind.Q8_0:
        gguf_writer.write(tmp_path / f"{kind.name}.gguf", stock(base), "llama", kind)
    edit_settings(adapter, base_model_name_or_path=str(tmp_path / "F32.gguf"))
    assert_same_state(xpu_ops.load(adapter, bits=4, merge=True, device=device, dtype="float32"), expected)
    edit_settings(adapter, base_model_name_or_path=str(tmp_path / "Q8_0.gguf"))
    with pytest.raises(ValueError, match="needs the base's original floats"):
        xpu_ops.load(adapter, merge=True, device=device)


@pytest.mark.parametrize("bits", [None, 4])
def test_a_low_bit_base_is_refused(bits, device, base, adapter):
    xpu_ops.load(base, bits=4, device=device).save_pretrained(base)
    with pytest.raises(ValueError, match=r"original floats.*rounded away.*unmerged.*base_model_name_or_path"):
        xpu_ops.load(adapter, bits=bits, merge=True, device=device)
    assert bits_of(xpu_ops.load(adapter, device=device))


def test_there_must_be_one_adapter(base, adapter, tmp_path):
    with pytest.raises(ValueError, match="there is no adapter to merge"):
        xpu_ops.load(base, merge=True)
    adapt(xpu_ops.load(adapter, merge=True), tmp_path / "second")
    for merge in True, False:
        with pytest.raises(ValueError, match="is an adapter too"):
            xpu_ops.load(tmp_path / "second", merge=merge)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "only LoRA is merged"),
        ({"init_lora_weights": "pissa"}, "may have changed the weights"),
        ({"alora_invocation_tokens": [5]}, "only some of the tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "repeats layers"),
        ({"kasa_config": {"beta": 1e-4}}, "kasa_config is not known to merge"),
        ({"use_a_later_variant": True}, "use_a_later_variant is not known to merge"),
        ({"r": 5}, "does not fit its base.*size mismatch"),
        ({"target_modules": ["absent"]}, "does not fit its base"),
        ({"target_modules": ["q_proj"]}, "has no place for its tensor"),
    ],
)
def test_settings_that_cannot_be_merged(changes, message, adapter):
    edit_settings(adapter, **changes)
    with pytest.raises(ValueError, match=f"cannot be merged: .*{message}"):
        xpu_ops.load(adapter, bits=4, merge=True)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(LORA_B), r"lacks the tensor .*q_proj\.lora_B\.weight"),
        (lambda tensors: tensors[LORA_B].fill_(torch.nan), "holds NaN"),
        (
            lambda tensors: tensors.update({"base_model.model.lm_head.weight": torch.ones(500, 64)}),
            r"shape \[500, 64\]",
        ),
        (lambda tensors: tensors.update({"model.embed_tokens.weight": torch.ones(500, 64)}), "whole of lm_head"),
    ],
)
def test_tensors_that_cannot_be_merged(edit, message, adapter):
    edit(tensors := {name: x.clone() for name, x in safetensors.torch.load_file(adapter / WEIGHTS).items()})
    safetensors.torch.save_file(tensors, adapter / WEIGHTS)
    with pytest.raises(ValueError, match=message):
        xpu_ops.load(adapter, bits=4, merge=True)


def test_it_says_that_it_needs_peft(adapter, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(RuntimeError, match="pip install peft"):
        xpu_ops.load(adapter, merge=True)


@pytest.mark.slow
@pytest.mark.hub
def test_a_merged_smollm2_keeps_most_of_its_drop_in_loss(device):
    from scripts.merge_quality import MODEL, losses

    before, after, merged, _, rounded_twice = losses(MODEL, 30, 2e-4, device).values()
    assert before - after > 0.1
    assert (before - merged) / (before - after) > 0.6 > (before - rounded_twice) / (before - after)
