"""Experts in the checkpoints of quantisers, and in gpt-oss's own."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import xpu_ops
from tests.hf.tiny import tiny_model, tokens
from tests.weights import writers
from tests.weights.support import assert_generates
from tests.weights.test_experts import experts_in, needs_fused_experts
from tests.weights.test_formats import AUTO_ROUND, FORMATS, GPTQ
from tests.weights.writers import edit_config, edit_tensors, write_packed
from xpu_ops.hf.checkpoint import sources
from xpu_ops.tools import memory

SPLIT = ("{}.gate_proj", "{}.up_proj", "{}.down_proj")
EXPERT = "model.layers.1.mlp.experts.2"


def with_layers(model, patterns):
    """A copy whose experts are linear layers of these names."""
    split = copy.deepcopy(model)
    for name, experts in model.named_modules():
        if experts in experts_in(model):
            count, hidden, inner = (experts.down_proj.mT if experts.is_transposed else experts.down_proj).shape
            sizes = [(2 * inner // (len(patterns) - 1), hidden)] * (len(patterns) - 1) + [(hidden, inner)]
            split.set_submodule(name, layers := nn.ModuleDict())
            for number in range(count):
                for pattern, size in zip(patterns, sizes, strict=True):
                    outer, own = pattern.format(number).split(".")
                    if outer not in layers:
                        layers[outer] = nn.ModuleDict()
                    layers[outer][own] = nn.Linear(*size[::-1], bias=experts.has_bias)
    return split


@torch.no_grad()
def take_weights(model, split, patterns):
    """The reverse of `with_layers`."""
    model.load_state_dict(split.state_dict(), strict=False)
    for name, experts in model.named_modules():
        for number in range(len(experts.down_proj)) if experts in experts_in(model) else ():
            *ups, down = (split.get_submodule(f"{name}.{pattern.format(number)}") for pattern in patterns)
            if experts.has_bias:  # gpt-oss
                experts.gate_up_proj[number] = torch.stack([layer.weight for layer in ups], 1).flatten(0, 1).T
                experts.gate_up_proj_bias[number] = torch.stack([layer.bias for layer in ups], 1).flatten()
                experts.down_proj[number], experts.down_proj_bias[number] = down.weight.T, down.bias
            else:
                experts.gate_up_proj[number] = torch.cat([layer.weight for layer in ups])
                experts.down_proj[number] = down.weight


def assert_loads_as(folder, meant, device):
    model, ids = xpu_ops.load(folder, device=device, dtype="float32"), tokens()
    for ours, theirs in zip(experts_in(model), experts_in(meant), strict=True):
        for key, expected in theirs.named_parameters():
            assert torch.equal(getattr(ours, key).cpu(), expected), key
    torch.testing.assert_close(model(ids.to(device)).logits.cpu(), meant(ids).logits, atol=2e-4, rtol=2e-4)
    return model


@needs_fused_experts
@pytest.mark.parametrize(
    ("family", "name", "patterns"),
    [
        *(("qwen3_moe", name, SPLIT) for name in ("gptq", "awq", "auto-round", "compressed", "compressed zeros")),
        ("gpt_oss", "awq", SPLIT),
        ("gpt_oss", "auto-round gptq", ("gate_up_projs.{}", "down_projs.{}")),
        ("granitemoe", "gptq symmetric", SPLIT),
        ("granitemoe", "auto-round", ("{}.input_linear", "{}.output_linear")),
    ],
)
def test_a_format_with_experts_loads_exactly(device, tmp_path, family, name, patterns):
    (layout, settings, options), meant = FORMATS[name], tiny_model(family)
    write_packed(tmp_path, split := with_layers(meant, patterns), layout, settings, **options)
    take_weights(meant, split, patterns)
    model = assert_loads_as(tmp_path, meant, device)
    assert all(len(experts.stacks()) == 2 for experts in experts_in(model)) and xpu_ops.patch(model).decode


@needs_fused_experts
def test_experts_with_reordered_columns_are_refused(tmp_path):
    layout, settings, options = FORMATS["gptq desc_act"]
    write_packed(tmp_path, with_layers(tiny_model("qwen3_moe"), SPLIT), layout, settings, **options)
    with pytest.raises(ValueError, match=r"experts\.0\.\w+\.weight: experts whose columns .* \(desc_act\)"):
        xpu_ops.load(tmp_path)


def store_otherwise(folder, model, layer, bits, group):
    """Gives one layer of a GPTQ v2 checkpoint a scheme of its own, with outputs padded to whole words of zeros."""
    weight = model.get_parameter(f"{layer}.weight")
    codes, groups = torch.randint(2**bits, weight.shape), torch.arange(weight.shape[1]) // group
    zeros = torch.randint(2**bits, (len(weight) + -len(weight) % (32 // bits), weight.shape[1] // group))
    scales = (torch.randint(1, 100, zeros.shape) / 2 ** (bits + 8)).half()[: len(weight)]
    weight.data = (codes - zeros[: len(weight), groups]) * scales[:, groups].float()
    tensors = writers.gptq_v2(codes, zeros, scales, groups, bits)
    edit_tensors(folder, {f"{layer}.weight": None} | {f"{layer}.{k}": lambda _, x=x: x for k, x in tensors.items()})


@needs_fused_experts
@pytest.mark.parametrize("is_symmetric", [False, True])
def test_experts_may_differ_in_their_schemes_and_a_router_may_be_low_bit(device, tmp_path, is_symmetric):
    meant, settings = tiny_model("qwen3_moe"), AUTO_ROUND | {"packing_format": "auto_round"}
    split, settings["extra_config"] = with_layers(meant, SPLIT), {f"{EXPERT}.up_proj": {"bits": 8, "group_size": 16}}
    write_packed(tmp_path, split, writers.gptq_v2, settings, is_symmetric=is_symmetric)
    store_otherwise(tmp_path, split, f"{EXPERT}.up_proj", 8, 16)
    store_otherwise(tmp_path, split, "model.layers.0.mlp.gate", 4, 32)
    floats = {f"{EXPERT}.down_proj.weight": lambda _: split.get_parameter(f"{EXPERT}.down_proj.weight").data.half()}
    split.get_submodule(f"{EXPERT}.down_proj").half().float()
    edit_tensors(tmp_path, floats | {f"{EXPERT}.down_proj.{k}": None for k in ("qweight", "qzeros", "scales", "g_idx")})
    take_weights(meant, split, SPLIT)
    first, second = experts_in(assert_loads_as(tmp_path, meant, device))
    assert (first.up_stack.bits, second.up_stack.bits, second.up_stack.group_size) == (4, 8, 16)
    assert list(second.stacks()) == ["gate_up_proj"]


@needs_fused_experts
def test_an_expert_without_its_bias_is_named(tmp_path):
    write_packed(tmp_path, with_layers(tiny_model("gpt_oss"), SPLIT), writers.gptq, GPTQ)
    edit_tensors(tmp_path, {f"{EXPERT}.up_proj.bias": None})
    with pytest.raises(ValueError, match=f"{EXPERT}.up_proj.bias: the checkpoint lacks this tensor"):
        xpu_ops.load(tmp_path)


@pytest.fixture
def in_mxfp4(tmp_path):
    """Returns the model that the checkpoint means, as transformers decodes it."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = tiny_model("gpt_oss")
    tensors = dict(model.state_dict())
    for name in [name for name, tensor in tensors.items() if tensor.dim() == 3]:
        experts, columns, rows = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 123, blocks.shape[:3], dtype=torch.uint8)
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float().cpu()
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, tmp_path / "model.safetensors")
    model.config.save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return model


@needs_fused_experts
def test_gpt_oss_loads_in_mxfp4(device, tmp_path, in_mxfp4):
    model = assert_loads_as(tmp_path, in_mxfp4, device)
    assert [stack.bits for experts in experts_in(model) for stack in experts.stacks().values()] == [4] * 4
    assert xpu_ops.patch(model).decode
    assert_generates(model)
    expected = memory.weight_bytes(in_mxfp4, torch.float32, memory.stored_bits({"quant_method": "mxfp4"}))
    assert expected == pytest.approx(model.get_memory_footprint(), rel=0.01)
    with pytest.warns(UserWarning, match="saved exactly, but in 8 bits"):
        model.save_pretrained(tmp_path / "again")
    again = assert_loads_as(tmp_path / "again", in_mxfp4, device)
    assert {stack.bits for experts in experts_in(again) for stack in experts.stacks().values()} == {8}


@needs_fused_experts
@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        ("_scales", None, "_scales: the checkpoint lacks this tensor"),
        ("_scales", lambda x: x | 255, "_scales: its scales hold NaN"),
        ("_scales", lambda x: x[:, 1:], r"_scales: expected the shape \[4, 64, 3\]"),
        ("_blocks", lambda x: x.flatten(2), r"_blocks: expected the shape \[any, any, any, 16\]"),
    ],
)
def test_damage_in_mxfp4_is_named(tmp_path, in_mxfp4, key, change, cause):
    edit_tensors(tmp_path, {f"model.layers.1.mlp.experts.down_proj{key}": change})
    with pytest.raises(ValueError, match=f"experts.down_proj{cause}"):
        xpu_ops.load(tmp_path)


def test_mxfp4_is_left_to_transformers_4(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.57.0")
    assert not sources.is_readable({"quant_method": "mxfp4"})
    with pytest.raises(ValueError, match="need transformers 5"):
        sources.check_method({"quant_method": "mxfp4"})
