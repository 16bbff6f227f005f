"""The low-bit ops against the float64 values of their matrices."""

import itertools

import pytest
import torch
from torch.nn import functional

from tests.support import assert_as_good, count_launches, each_float, poisoned, raises_index_error, same_bits
from tests.weights.support import random_matrix
from xpu_ops.ops import low_bit
from xpu_ops.ops.low_bit import low_bit_embedding, low_bit_linear

SHIFTS = (None, "zeros", "offsets")


def linear(x, matrix, bias=None):
    return low_bit_linear(x, *matrix.planes, matrix.order, bias, matrix.bits, matrix.table)


@each_float
def test_every_form_dequantizes_with_one_rounding(device, mapping, dtype):
    shapes = ((3, 32, 16), (5, 96, 48), (9, 576, 32), (2, 8256, 8256))
    for bits, shift, scale_dtype, (rows, columns, group) in itertools.product(
        (4, 8), SHIFTS, (torch.float16, torch.bfloat16), shapes
    ):
        matrix, values = random_matrix(rows, columns, bits, group, shift, scale_dtype)
        with poisoned():
            got = matrix.to(device).dequantize(dtype)
        assert same_bits(got, values.float().to(dtype)), (bits, shift, scale_dtype, columns)


@pytest.mark.parametrize("ids_dtype", [torch.int32, torch.int64])
def test_lookup_takes_ids_of_any_shape(device, mapping, ids_dtype):
    matrix, values = random_matrix(11, 64, 8)
    ids = torch.randint(11, (4, 6), dtype=ids_dtype, device=device)
    for some in (ids, ids.T[::2], ids[0, 0], ids[:0]):
        assert same_bits(matrix.to(device).rows(some, torch.float32), values[some.cpu().long()].float())


@pytest.mark.parametrize("bad", [-1, 11, 2**40])
def test_an_id_out_of_range_raises_and_the_device_lives(device, mapping, bad):
    matrix, values = random_matrix(11, 64, 4)
    with raises_index_error(rf"\[0, 11\), got {bad}"):
        matrix.to(device).rows(torch.tensor([0, bad], device=device), torch.float32)
    assert same_bits(matrix.dequantize(torch.float32), values.float())


@each_float
@pytest.mark.parametrize("tokens", [(), (2, 3), (2, 9)], ids=str)
def test_product_and_gradients(device, dtype, tokens):
    for bits, shift, is_ordered in ((4, None, False), (8, "zeros", True)):
        matrix, values = random_matrix(40, 96, bits, shift=shift, is_ordered=is_ordered)
        x, bias, grad = (torch.randn(shape).to(dtype) for shape in ((*tokens, 96), (40,), (*tokens, 40)))

        def run(function, where, kind, x=x, bias=bias, grad=grad):
            inputs = [tensor.detach().to(where, kind).requires_grad_() for tensor in (x, bias)]
            y = function(*inputs)
            return y, *torch.autograd.grad(y, inputs, grad.to(y))

        def plain(x, bias, values=values):
            return functional.linear(x, values.to(x), bias)

        got = run(lambda x, bias, matrix=matrix: linear(x, matrix.to(device), bias), device, dtype)
        for results in zip(got, run(plain, device, dtype), run(plain, "cpu", torch.float64), strict=True):
            assert_as_good(*results)


@pytest.mark.parametrize(("tokens", "entry"), [(1, "matmul"), (8, "matmul"), (9, "dequantize")])
def test_few_tokens_dequantize_nothing(device, tokens, entry):
    matrix, values = random_matrix(40, 64, 4, shift="offsets", scale_dtype=torch.bfloat16)
    x = torch.randn(tokens, 64, device=device)
    with count_launches() as launches, poisoned():
        y = linear(x, matrix.to(device))
    assert launches == {entry: 1}
    torch.testing.assert_close(y, x @ values.to(x).T, atol=1e-4, rtol=1e-5)


def test_a_large_matrix_goes_in_pieces(device, monkeypatch):
    for limit in ("_PIECE_BYTES", "_CPU_PIECE_BYTES"):
        monkeypatch.setattr(low_bit, limit, 128 * 64 * 4)
    matrix, values = random_matrix(300, 64, 4, shift="offsets")
    x, bias = torch.randn(20, 64, device=device, requires_grad=True), torch.randn(300, device=device)
    with count_launches() as launches, poisoned():
        y = linear(x, matrix.to(device), bias)
        y.backward(y.detach())
    assert launches == {"dequantize": 6}
    torch.testing.assert_close(y, functional.linear(x, values.to(x), bias), atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(x.grad, y @ values.to(x), atol=1e-3, rtol=1e-5)


def test_strided_and_empty_inputs(device):
    matrix, values = random_matrix(40, 64, 4)
    wide = torch.randn(64, 129, device=device)
    for x in (wide.T, wide[:, 1::2], wide[:3, 1:65], wide[0, :64].expand(5, 64), wide[:0, :64]):
        torch.testing.assert_close(linear(x, matrix.to(device)), x @ values.to(x).T, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("tokens", [1, 20])
def test_large_fp16_activations_stay_finite(device, tokens):
    matrix, values = random_matrix(8, 32, 4)
    matrix.scales /= 64
    x = torch.full((tokens, 32), 3000, dtype=torch.float16, device=device)
    expected = x.cpu().double() @ values.T / 64
    torch.testing.assert_close(linear(x, matrix.to(device)).cpu().double(), expected, atol=0.5, rtol=1e-2)


def test_the_backward_keeps_only_the_planes_and_has_a_derivative(device):
    matrix, values = random_matrix(40, 64, 4)
    x, saved = torch.randn(20, 64, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda x: x):
        y = linear(x, matrix.to(device))
    assert [tensor.data_ptr() for tensor in saved] == [matrix.codes.data_ptr(), matrix.scales.data_ptr()]
    (grad,) = torch.autograd.grad(y.square().sum() / 2, x, create_graph=True)
    (second,) = torch.autograd.grad(grad.sum(), x)
    torch.testing.assert_close(second, (values.T @ values).sum(0).to(x).expand_as(x), atol=1e-3, rtol=1e-4)


def test_opcheck(device):
    matrix = random_matrix(40, 64, 4, shift="zeros", is_ordered=True)[0].to(device)
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 5, 64), (40,)))
    torch.library.opcheck(torch.ops.xpu_ops.low_bit_linear.default, (x, *matrix.planes, matrix.order, bias, 4))
    ids = torch.tensor([[3, 1]], device=device)
    torch.library.opcheck(torch.ops.xpu_ops.low_bit_embedding.default, (ids, *matrix.planes, 4, torch.float32))


def test_bad_arguments_are_named(device):
    matrix = random_matrix(8, 64, 4, shift="zeros")[0].to(device)
    codes, scales, zeros, _ = matrix.planes
    x, ids = torch.randn(2, 64, device=device), torch.zeros(2, dtype=torch.int64, device=device)
    good = {"x": x, "codes": codes, "scales": scales, "zeros": zeros, "offsets": None, "order": None, "bias": None}
    for change, error, message in (
        ({"x": x[:, :32]}, ValueError, r"x of shape \[..., 64\], got \[2, 32\]"),
        ({"x": x.int()}, TypeError, "x to be a tensor of bfloat16"),
        ({"codes": codes[:, :20]}, ValueError, "codes of shape"),
        ({"scales": scales[:4]}, ValueError, "scales of shape"),
        ({"scales": scales.float()}, TypeError, "scales to be a tensor of float16 or bfloat16"),
        ({"zeros": zeros[:, :1]}, ValueError, "zeros of shape"),
        ({"offsets": zeros}, ValueError, "zeros or offsets, got both"),
        ({"order": ids.int()}, ValueError, "order of shape"),
        ({"bias": x[0]}, ValueError, r"bias of shape \[8\]"),
    ):
        with pytest.raises(error, match=f"low_bit_linear: expected {message}"):
            low_bit_linear(*(good | change).values(), 4)
    with pytest.raises(ValueError, match="low_bit_embedding: expected 4, 5, 6 or 8 bits, got 3"):
        low_bit_embedding(ids, *matrix.planes, 3, torch.float32)
