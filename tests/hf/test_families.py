"""Each family that the docs promise, as a tiny model beside stock."""

import copy
import dataclasses
from collections import Counter

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from tests.hf.compare import TOLERANCE, kernels_run, mismatches, observe, patched_copy, rms_error
from tests.hf.tiny import LAYERS, tiny_model, tokens
from tests.support import count_launches
from xpu_ops.hf.probe import rope as rope_probe

# RoPE's layout, the norm's form and the gate's activation. None: the family has no such op.
FAMILIES = {
    "llama": ("half", "llama", "silu"),
    "mistral": ("half", "llama", "silu"),
    "mixtral": ("half", "llama", "silu"),
    "qwen2": ("half", "llama", "silu"),
    "qwen3": ("half", "llama", "silu"),
    "qwen3_moe": ("half", "llama", "silu"),
    "qwen2_vl": ("half", "llama", "silu"),
    "gemma": ("half", "gemma", "gelu_tanh"),
    "gemma2": ("half", "gemma", "gelu_tanh"),
    "gemma3_text": ("half", "gemma", "gelu_tanh"),
    "phi": ("half", None, None),
    "phi3": ("half", "llama", "silu"),
    "gpt_neox": ("half", None, None),
    "gptj": ("interleaved", None, None),
    "falcon": ("half", None, None),
    "stablelm": ("half", None, "silu"),
    "starcoder2": ("half", None, None),
    "olmo2": ("half", "olmo", "silu"),
    "granite": ("half", "llama", "silu"),
    "smollm3": ("half", "llama", "silu"),
    "cohere": ("interleaved", None, "silu"),
    "glm4": ("interleaved", "llama", "silu"),
    "ernie4_5": ("interleaved", "llama", "silu"),
    "gpt_oss": ("half", "olmo", None),  # its gate is clamped and shifted
    "deepseek_v3": ("half or deinterleave", "llama", "silu"),
    # Ways to rotate that none of the above has: complex tables, and a look-up by position.
    "deepseek_v2": ("interleaved", "llama", "silu"),
    "phimoe": ("half", None, "silu"),
}


def text_entries(report, op):
    return [entry for entry in report.patched if entry.op == op and "visual" not in entry.name]


@pytest.mark.parametrize("family", FAMILIES)
def test_matches_stock_in_every_op_and_gradient(family, device, ids):
    stock = tiny_model(family).to(device)
    model, report = patched_copy(stock)
    for op, expected in zip(("rope", "rms_norm", "glu"), FAMILIES[family], strict=True):
        forms = {entry.detail.removesuffix(" form").removeprefix("packed ") for entry in text_entries(report, op)}
        assert forms == ({expected} if expected else set()), report
        assert not expected or not [entry for entry in report.skipped if entry.op == op and "visual" not in entry.name]

    names = [entry.name for entry in report.patched]
    with count_launches() as launches:
        got = observe(model, ids, names)
    assert mismatches(got, observe(stock, ids, names)) == []

    # GPT-J rotates q and k in two calls. The backward pass has a launch for each.
    assert launches["rope"] == LAYERS * ((2 if family == "gptj" else 1) + 2)
    for op in ("rms_norm", "glu", "embedding"):
        ran = [entry for entry in text_entries(report, op) if f"output of {entry.name}" in got]
        assert launches[op] == len(ran)
        assert launches[f"{op}_backward"] >= len(ran)
    assert launches["embedding"] == 1


# Whatever its settings, phimoe's router jumps on a rounding.
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "phimoe"])
def test_bfloat16_keeps_dtypes_and_accuracy(family, device):
    # With every expert chosen, rounding cannot send a token to another one.
    settings = {"num_experts_per_tok": 4} if hasattr(tiny_model(family).config, "num_experts_per_tok") else {}
    stock, ids = tiny_model(family, **settings).bfloat16().to(device), tokens(4, 16, device)
    model, report = patched_copy(stock)
    names = [entry.name for entry in report.patched]
    exact = observe(copy.deepcopy(stock).float(), ids, gradients=False)["logits"]
    got, expected = (observe(m, ids, names, gradients=False) for m in (model, stock))
    assert {name: x.dtype for name, x in got.items()} == {name: x.dtype for name, x in expected.items()}
    assert rms_error(got["logits"], exact) <= 1.25 * rms_error(expected["logits"], exact)


@pytest.mark.parametrize("family", ["gpt_neox", "gptj", "gemma3_text", "mixtral", "deepseek_v3", "qwen2_vl"])
def test_decodes_with_a_cache(family, device, ids):
    stock = tiny_model(family).to(device)
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got, expected = (m.generate(ids, **options) for m in (patched_copy(stock)[0], stock))
    assert mismatches({"logits": torch.stack(got.logits)}, {"logits": torch.stack(expected.logits)}) == []


def test_qwen2_vl_with_an_image(device):
    """Only an image makes the three axes of M-RoPE differ, and it runs the vision tower's packed rotation too."""
    marks = {"image_token_id": 124, "video_token_id": 125, "vision_start_token_id": 126}
    stock = tiny_model("qwen2_vl", **marks, vision_config={"patch_size": 2}).to(device)
    inputs = {
        "input_ids": torch.tensor([[5, 126, *[124] * 6, 7, 8]], device=device),
        "pixel_values": torch.randn(24, 24, device=device),
        "image_grid_thw": torch.tensor([[1, 4, 6]], device=device),
    }
    if "mm_token_type_ids" in stock.forward.__doc__:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == 124).int()
    with torch.no_grad(), count_launches() as launches:
        got, expected = ({"logits": m(**inputs).logits} for m in (patched_copy(stock)[0], stock))
    assert launches["rope"] == 2 * LAYERS
    assert mismatches(got, expected) == []


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="its experts are ordinary MLPs")
@pytest.mark.parametrize(("implementation", "launches"), [("batched_mm", LAYERS), ("eager", 0)])
def test_the_report_on_experts_follows_their_implementation(implementation, launches, device, ids):
    stock = tiny_model("mixtral").to(device)
    stock.set_experts_implementation(implementation)
    model, report = patched_copy(stock, ops="glu")
    assert (len(report.patched), len(report.skipped)) == (launches, LAYERS - launches)
    assert kernels_run(model, ids)["glu"] == launches
    assert mismatches(observe(model, ids), observe(stock, ids)) == []


@pytest.mark.parametrize("error", [{"layout": "interleaved"}, {"clockwise": True}], ids=str)
def test_the_comparison_notices_a_wrong_rotation(error, llama, ids, monkeypatch):
    probe = rope_probe._probe
    monkeypatch.setattr(rope_probe, "_probe", lambda *args: dataclasses.replace(probe(*args), **error))
    got, expected = (observe(m, ids, gradients=False) for m in (patched_copy(llama)[0], llama))
    assert mismatches(got, expected, 100 * TOLERANCE)


class LaunchLog(TorchDispatchMode):
    """Records the ATen ops that compute or copy something."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if op.namespace == "aten" and not (op.is_view or name == "_unsafe_view" or "empty" in name):
            self.ops.append(name)
        return op(*args, **(kwargs or {}))


def launches_per_decoded_token(model, ids):
    with torch.no_grad():
        cache = model(ids[:1]).past_key_values
        with LaunchLog() as log, count_launches() as native:
            model(ids[:1, :1], None, None, cache)  # by position, as its keyword has changed
    return Counter(log.ops) + native


@pytest.mark.parametrize("key_heads", [2, 4])
def test_a_llama_layer_launches_at_most_16_ops_per_token(key_heads, device, ids):
    stocks = [tiny_model("llama", num_hidden_layers=n, num_key_value_heads=key_heads) for n in (2, 3)]
    two, three = (launches_per_decoded_token(stock.to(device, torch.bfloat16), ids) for stock in stocks)
    if key_heads == 2 and "bmm" in three - two:
        pytest.skip("this torch has no fused attention for grouped heads on this device")
    assert (three - two).total() > 32
    two, three = (launches_per_decoded_token(patched_copy(stock)[0], ids) for stock in stocks)
    assert (three - two).total() <= 16, three - two
