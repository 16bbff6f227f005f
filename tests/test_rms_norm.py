import pytest
import torch
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

import xpu_ops
from tests.support import (
    FLOATS,
    assert_as_good,
    count_launches,
    each_float,
    in_float64,
    name_of,
    poisoned,
    same_bits,
)
from xpu_ops.tools import formulas
from xpu_ops.tools.formulas import with_gradients

STOCK = {"llama": LlamaRMSNorm, "olmo": Olmo2RMSNorm, "gemma": GemmaRMSNorm}
each_form = pytest.mark.parametrize("form", STOCK)


def check(ours, formula, inputs):
    grads = [torch.randn_like(formula(*inputs))]
    with poisoned():
        found = with_gradients(ours, inputs, grads)
    eager, exact = with_gradients(formula, inputs, grads), with_gradients(formula, in_float64(inputs), grads)
    for results in zip(found, eager, exact, strict=True):
        assert_as_good(*results)


def check_norm(x, weight, form="llama"):
    check(
        lambda x, weight=None: xpu_ops.rms_norm(x, weight, 1e-6, form=form),
        lambda x, weight=None: formulas.rms_norm(x, weight, 1e-6, form),
        [x] if weight is None else [x, weight],
    )


@each_form
@each_float
@pytest.mark.parametrize("weight_dtype", FLOATS, ids=name_of)
def test_rounds_where_transformers_does(form, dtype, weight_dtype, device, mapping):
    x = torch.randn(64, 512).to(device, dtype)
    stock = STOCK[form](512, eps=1e-6).to(device, weight_dtype).requires_grad_(False)
    stock.weight.normal_()
    y, expected = xpu_ops.rms_norm(x, stock.weight, 1e-6, form=form), stock(x)
    assert y.dtype == expected.dtype
    if dtype != torch.float32:  # the order of a sum moves few roundings; another form moves a quarter of them
        assert (y != expected).float().mean() < 0.005
    check_norm(x, stock.weight, form)


@pytest.mark.parametrize("hidden", [1, 64, 576, 5120, 7168, 16384, 20008])
@pytest.mark.parametrize("rows", [1, 8, 17])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name_of)
def test_sizes(hidden, rows, dtype, device, mapping):
    x = torch.randn(rows, hidden) * (1e-3 if hidden == 1 else 1)  # a lone element has a gradient only beside eps
    check_norm(x.to(device, dtype), torch.randn(hidden).to(device, dtype))


@pytest.mark.parametrize("shape", [(40001, 64), (2500, 4104)])
def test_weight_gradient_over_many_rows(shape, device, mapping):
    check_norm(torch.randn(shape, device=device), torch.randn(shape[1], device=device))


@each_form
def test_no_weight(form, device, mapping):
    check_norm(torch.randn(9, 128, device=device).bfloat16(), None, form)


@pytest.mark.parametrize("shape", [(64,), (2, 3, 2, 3, 64), (2, 2, 3, 2, 3, 64)])
def test_any_rank(shape, device, mapping):
    x = torch.randn(shape, device=device)
    check_norm(x.permute(*reversed(range(x.dim() - 1)), -1), torch.randn(64, device=device))


def test_residual_branch_gets_eager_gradients(device):
    x, matrix, weight = (torch.randn(shape, device=device) for shape in ((8, 64), (64, 64), (64,)))
    check(
        lambda x, matrix, weight: x + xpu_ops.rms_norm(x @ matrix, weight, 1e-6),
        lambda x, matrix, weight: x + formulas.rms_norm(x @ matrix, weight, 1e-6, "llama"),
        (x, matrix, weight),
    )


@each_form
@pytest.mark.parametrize("residual_dtype", [torch.bfloat16, torch.float32], ids=name_of)
@pytest.mark.parametrize("hidden", [256, 20008])
def test_fused_add_is_add_then_norm(form, residual_dtype, hidden, device, mapping):
    x, residual = torch.randn(7, hidden).to(device, torch.bfloat16), torch.randn(7, hidden).to(device, residual_dtype)
    weight = torch.randn(hidden).to(x)
    with count_launches() as counts:
        normed, total = xpu_ops.add_rms_norm(x, residual, weight, 1e-6, form=form)
    assert counts == {"rms_norm": 1}
    assert same_bits(total, x + residual)
    assert same_bits(normed, xpu_ops.rms_norm(x + residual, weight, 1e-6, form=form))


@pytest.mark.parametrize("used", [0, 1])
def test_one_result_of_the_fused_add(used, device):
    x, residual = torch.randn(2, 7, 64, device=device)
    weight = torch.randn(64, device=device)
    check(
        lambda x, residual: xpu_ops.add_rms_norm(x, residual, weight, 1e-6)[used],
        lambda x, residual: formulas.add_rms_norm(x, residual, weight.to(x), 1e-6)[used],
        (x, residual),
    )


def test_bad_arguments():
    x = torch.zeros(2, 8)
    with pytest.raises(ValueError, match=r"rms_norm: expected weight of shape \[8\], got \[4\]"):
        xpu_ops.rms_norm(x, torch.ones(4), 1e-6)
    with pytest.raises(ValueError, match="rms_norm: expected form to be one of 'llama', 'olmo', 'gemma', got 't5'"):
        xpu_ops.rms_norm(x, None, 1e-6, form="t5")
    with pytest.raises(TypeError, match="rms_norm: expected eps to be a number, got NoneType"):
        xpu_ops.rms_norm(x, None, None)
    with pytest.raises(ValueError, match=r"add_rms_norm: expected residual of shape \[2, 8\], got \[8\]"):
        xpu_ops.add_rms_norm(x, x[0], None, 1e-6)
