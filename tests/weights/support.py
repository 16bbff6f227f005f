"""Random low-bit matrices, and their values by the plain formula."""

import copy

import pytest
import torch

import xpu_ops
from xpu_ops.weights.form import LowBitMatrix
from xpu_ops.weights.layers import LowBitLayer

# The forms past plain 4- and 8-bit codes, as arguments of `random_matrix`. Rows are a multiple of 128.
OTHER_FORMS = [
    {"bits": 5},
    {"bits": 5, "group": 64, "shift": "offsets"},
    {"bits": 6, "group": 16},
    {"bits": 4, "has_table": True, "scale_dtype": torch.bfloat16},
    {"bits": 4, "has_table": True, "group": 16},
]
each_other_form = pytest.mark.parametrize("form", OTHER_FORMS, ids=lambda form: "-".join(map(str, form.values())))


def random_table(dtype):
    """Integers, as most files' are, that a kernel's bounds for 4-bit codes hold for. It is the same at each call."""
    return (torch.randperm(31, generator=torch.Generator().manual_seed(0))[:16] - 15).to(dtype)


def packed_with_values(codes, bits, group, scales, zeros, offsets, table=None):
    """Takes one code for each weight. Returns the bytes that hold them, and the float64 weights."""

    def spread(plane):
        return plane.double().repeat_interleave(group, 1)

    if table is not None:
        values = table.double()[codes.long()] * spread(scales)
    elif offsets is None:
        values = (codes - (2.0 ** (bits - 1) if zeros is None else spread(zeros))) * spread(scales)
    else:
        values = codes * spread(scales) + spread(offsets)
    if bits == 8:
        return codes.to(torch.uint8), values
    low, high = (codes % 16).view(len(codes), -1, 2, 16).unbind(2)
    parts = [(low | high << 4).flatten(1)]
    if extra := bits - 4:
        quads = (codes // 16).view(len(codes), -1, 8 // extra, 4).unbind(2)
        parts.append(sum(quad << extra * number for number, quad in enumerate(quads)).flatten(1))
    return torch.cat(parts, 1).to(torch.uint8), values


def random_matrix(
    rows, columns, bits, group=32, shift=None, scale_dtype=torch.float16, is_ordered=False, has_table=False
):
    """Returns the matrix, and its float64 values."""
    codes = torch.randint(2**bits, (rows, columns))
    scales = (torch.randn(rows, columns // group) / 2**bits).to(scale_dtype)
    zeros = torch.randint(2**bits, scales.shape).to(scale_dtype) if shift == "zeros" else None
    offsets = torch.randn(scales.shape).to(scale_dtype) if shift == "offsets" else None
    table = random_table(scale_dtype) if has_table else None
    codes, values = packed_with_values(codes, bits, group, scales, zeros, offsets, table)
    order = torch.randperm(columns).int() if is_ordered else None
    if is_ordered:
        values = torch.empty_like(values).index_copy_(1, order.long(), values)
    return LowBitMatrix(bits, codes, scales, zeros=zeros, offsets=offsets, order=order, table=table), values


def stock_twin(model):
    twin = xpu_ops.dequantize(copy.deepcopy(model))
    xpu_ops.unpatch(twin)
    return twin


def low_bit_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, LowBitLayer)}


def bits_of(model):
    return {name: layer.matrix.bits for name, layer in low_bit_layers(model).items()}


def assert_same_state(model, other):
    own, theirs = model.state_dict(), other.state_dict()
    assert own.keys() == theirs.keys()
    for name, tensor in own.items():
        assert tensor.dtype == theirs[name].dtype and torch.equal(tensor.cpu(), theirs[name].cpu()), name


def assert_generates(model):
    ids = torch.tensor([[5, 6, 7]], device=model.device)
    result = model.generate(ids, max_new_tokens=3, min_new_tokens=3, do_sample=False)
    assert result.shape == (1, 6) and model(result).logits.isfinite().all()


def assert_holds_gguf(model, reference):
    """`reference` has the values that the gguf package decodes. A K type's scales are rounded to float16."""
    for name, layer in low_bit_layers(model).items():
        got, expected = layer.matrix.dequantize(torch.float32).cpu(), reference.get_submodule(name).weight
        assert (got - expected).norm() <= 1e-3 * expected.norm(), name
    assert len(low_bit_layers(model)) >= 14
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter.cpu(), reference.get_parameter(name)), name
