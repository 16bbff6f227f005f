"""The matrix-vector kernel, against float64 on the same rounded inputs and the dequantised weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import as_gpu, count_launches, each_float, same_bits
from tests.weights.support import each_other_form, packed_with_values, random_table
from xpu_ops.ops.fused_linear import fused_linear
from xpu_ops.ops.matmul import Adapter, Epilogue, FusedNorm, Weights, matmul
from xpu_ops.runtime import devices
from xpu_ops.runtime.recording import Recording
from xpu_ops.tools import formulas

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
BF16 = torch.bfloat16


def matrix(
    outputs, length, dtype, device, bits=0, group=32, shift=None, scale_dtype=torch.float16, bias=False, has_table=False
):
    """A random matrix, and its weights in float64."""
    bias = torch.randn(outputs).to(device, dtype) if bias else None
    if not bits:
        weight = (torch.randn(outputs, length) / length**0.5).to(dtype)
        return Weights(weight.to(device), bias=bias), weight.double()
    codes = torch.randint(1 << bits, (outputs, length), dtype=torch.uint8)
    scales = (torch.randn(outputs, length // group) / 2 ** (bits - 2) / length**0.5).to(scale_dtype)
    zeros = torch.randint(1 << bits, scales.shape).to(scale_dtype) if shift == "zeros" else None
    offsets = (-scales * 2 ** (bits - 1) * torch.rand(scales.shape)).to(scale_dtype) if shift == "offsets" else None
    table = random_table(scale_dtype) if has_table else None
    codes, exact = packed_with_values(codes, bits, group, scales, zeros, offsets, table)
    planes = [None if plane is None else plane.to(device) for plane in (codes, scales, zeros, offsets)]
    return Weights(*planes, bias, bits, table=table.to(device) if has_table else None), exact


def adapted(made, rows, rank, dtype):
    """A matrix and its values, with a random adapter whose inputs are a slice of wider rows."""
    weights, exact = made
    weight, inputs = (torch.randn(len(exact), rank) / rank**0.5).to(dtype), torch.randn(rows, rank + 3)
    device = weights.weight.device
    return weights._replace(adapter=Adapter(weight.to(device), inputs.to(device)[:, 1:-2], 0.5)), exact


def added_to(weights):
    """By the bias and the adapter, in float64."""
    added = torch.zeros(()) if weights.bias is None else weights.bias.cpu().double()
    if adapter := weights.adapter:
        added = added + adapter.scale * adapter.inputs.cpu().double() @ adapter.weight.cpu().double().T
    return added


def launching(count):
    """Like `devices.launch`. With a count, a call must start that many kernels, which tells the matrix units' apart."""

    def launch(entry, first, *arguments):
        recording = Recording(first.device)
        recording.add(entry, first, *arguments)
        assert recording.launches == count
        recording.replay()

    return launch if count else devices.launch


def operand_error(x, weights, like, is_normed, bits):
    """What it costs that matrix units take a normed x, and on NVIDIA the weights, in 16 bits: about 7 deviations."""
    rounds = is_normed or (bits and like.is_cuda)
    return 2.5 * torch.finfo(like.dtype).eps * (x.square() @ weights.square().mT).max().sqrt() if rounds else 0


def check(
    made,
    rows,
    dtype,
    device,
    *,
    normed=False,
    activation="",
    scale=1.0,
    cap=0.0,
    residual=False,
    x=None,
    on_units=False,
):
    matrices, weights = zip(*made, strict=True)
    length = weights[0].shape[1]
    x = torch.randn(rows, length).to(device, dtype) if x is None else x
    norm = FusedNorm(torch.randn(length).to(device, dtype), 1e-5, 1.0) if normed else None
    exact = x.cpu().double()
    if normed:
        exact = formulas.rms_norm(exact, norm.gain.cpu().double(), norm.eps, "gemma")
    terms = max((exact.abs() @ weight.abs().T).max() for weight in weights)
    parts = [exact @ w.T + added_to(m) for m, w in made]
    rounding = operand_error(exact, torch.cat(weights), x, normed, matrices[0].bits) * on_units
    rounding *= torch.cat(parts, 1).abs().max() + 1 if activation else 1
    exact = scale * (formulas.glu(*parts, activation) if activation else torch.cat(parts, 1))
    exact = cap * torch.tanh(exact / cap) if cap else exact
    added = torch.randn(exact.shape).to(device, dtype) if residual else None
    exact = exact + added.cpu().double() if residual else exact

    memory = torch.full((rows + 1, exact.shape[1] + 3), torch.nan, dtype=dtype, device=device)
    y = memory[:rows, :-3]
    epilogue = Epilogue(activation, bool(activation), scale, cap, added)
    matmul(launching(2 * on_units), x, matrices, y, norm, epilogue, on_units)
    # One rounding of the result, and fp32's error on the terms: with 16 bits of it where codes keep their excess.
    precision = 2**-17 if matrices[0].bits and dtype != torch.float32 else 2**-22
    allowed = torch.finfo(dtype).eps * exact.abs() + precision * terms * (terms if activation else 1) + 1e-7
    assert ((y.cpu().double() - exact).abs() <= allowed + rounding).all()
    assert memory[rows].isnan().all() and memory[:, -3:].isnan().all()
    return y


@each_float
@pytest.mark.parametrize("bits", [0, 4, 8])
@pytest.mark.parametrize("rows", [1, 2, 11])
def test_each_kernel(rows, bits, dtype, device, mapping):
    qkv = [matrix(n, 2400, dtype, device, bits, bias=True) for n in (40, 9, 3)]
    check(qkv, rows, dtype, device, normed=True)
    check([matrix(21, 96, dtype, device, bits)], rows, dtype, device, scale=0.3, residual=True)
    halves = [matrix(19, 320, dtype, device, bits, bias=True) for _ in range(2)]
    check(halves, rows, dtype, device, normed=True, activation="silu")


@each_float
@each_other_form
@pytest.mark.parametrize("rows", [1, 3])
def test_high_bits_and_tables(rows, form, dtype, device, mapping):
    qkv = [matrix(n, 2432, dtype, device, bias=True, **form) for n in (40, 9, 5)]
    check(qkv, rows, dtype, device, normed=True)
    check([matrix(3, 128, dtype, device, **form)], rows, dtype, device, scale=0.3, residual=True)
    halves = [matrix(19, 8320, dtype, device, **form) for _ in range(2)]
    check(halves, rows, dtype, device, normed=True, activation="silu")


def test_codes_that_no_kernel_reads_are_refused(device):
    plain, exact = matrix(4, 128, BF16, device, 4, shift="zeros")
    six = matrix(4, 128, BF16, device, 6, 16)[0]
    shifted = torch.cat((six.scales.flatten(), six.scales[0]))[1:33].view(4, 8)
    for weights, message in (
        (plain._replace(bits=7), "codes of 4, 5, 6 or 8 bits"),
        (plain._replace(table=plain.scales.flatten()), "a table only beside 4-bit codes with no zeros"),
        (plain._replace(zeros=None, table=plain.scales[0]), r"the table to be float16 \[16\]"),
        (matrix(4, 128, BF16, device, 5, 16)[0], "5-bit rows"),
        (matrix(4, 128, BF16, device, 6, 32)[0], "6-bit rows"),
        (six._replace(scales=shifted), "scales that start at a multiple of 4 bytes"),
    ):
        with pytest.raises(ValueError, match=f"matmul: expected {message}"):
            check([(weights, exact)], 1, BF16, device)


@given(
    rows=st.integers(1, 8),
    outputs=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    length=st.integers(1, 300),
    stretch=st.sampled_from([1, 8, 64]),
    activation=st.sampled_from(["", "", *ACTIVATIONS]),
    normed=st.booleans(),
    cap=st.sampled_from([0.0, 0.5, 30.0]),
)
def test_any_dense_shape(device, mapping, rows, outputs, length, stretch, activation, normed, cap):
    torch.manual_seed(length)
    outputs = [outputs[0]] * 2 if activation else outputs
    made = [matrix(n, length * stretch, torch.bfloat16, device, bias=n % 2) for n in outputs]
    check(made, rows, torch.bfloat16, device, normed=normed, activation=activation, cap=cap, residual=length % 2)


@given(
    rows=st.sampled_from([1, 1, 2, 3, 4, 5, 8, 128]),
    bits=st.sampled_from([4, 8]),
    group=st.sampled_from([16, 32, 48, 128, 0]),
    blocks=st.integers(1, 12),
    shift=st.sampled_from([None, "zeros", "offsets"]),
    scale_dtype=st.sampled_from([torch.float16, torch.bfloat16]),
)
def test_any_low_bit_form(device, mapping, rows, bits, group, blocks, shift, scale_dtype):
    torch.manual_seed(blocks)
    length = 384 * blocks
    made = [matrix(n, length, torch.bfloat16, device, bits, group or length, shift, scale_dtype) for n in (13, 32)]
    check(made, rows, torch.bfloat16, device, normed=blocks % 2)


@each_float
@pytest.mark.parametrize("bits", [0, 4, 8])
@pytest.mark.parametrize("rows", [1, 3, 10])
def test_adapters(rows, bits, dtype, device, mapping):
    q, k, v, gate, up = (matrix(n, 320, dtype, device, bits, bias=n % 2) for n in (40, 9, 5, 19, 19))
    qkv = [adapted(q, rows, 16, torch.float32), k, adapted(v, rows, 37, dtype)]
    check(qkv, rows, dtype, device, normed=True)
    check([q, adapted(k, rows, 256, dtype)], rows, dtype, device, scale=0.3, residual=True)
    for first in gate, adapted(gate, rows, 1, dtype):
        check([first, adapted(up, rows, 8, torch.float32)], rows, dtype, device, normed=True, activation="silu")


def test_an_adapter_that_does_not_fit_is_refused(device):
    made = matrix(4, 32, torch.float32, device)
    with pytest.raises(ValueError, match=r"matmul: expected an adapter's inputs to be float32 \[2, 8\], got .*\[1, 8"):
        check([adapted(made, 1, 8, torch.float32)], 2, torch.float32, device)
    with pytest.raises(ValueError, match="matmul: expected a contiguous adapter with a rank of at most 256"):
        check([adapted(made, 1, 257, torch.float32)], 1, torch.float32, device)


@pytest.mark.parametrize("bits", [0, 4, 8])
def test_large_fp16_activations_stay_finite(bits, device, mapping):
    x = torch.full((1, 32), 3000, dtype=torch.float16, device=device)
    assert check([matrix(8, 32, torch.float16, device, bits)], 1, torch.float16, device, x=x).isfinite().all()


@pytest.mark.parametrize("bits", [0, 4])
def test_misaligned_rows(bits, device, mapping):
    x = torch.randn(3, 67).to(device, torch.bfloat16)[:, 1:65]
    check([matrix(10, 64, torch.bfloat16, device, bits)], 3, torch.bfloat16, device, x=x)


@pytest.mark.parametrize("sub_group", [16, pytest.param(32, marks=pytest.mark.slow)])
@pytest.mark.parametrize("limit", [256, 448])
def test_other_sub_groups_and_work_group_limits(sub_group, limit, runtime):
    with as_gpu(sub_group, limit):
        for rows, length in (1, 64), (1, 16384), (8, 4096):
            check([matrix(5, length, torch.bfloat16, "cpu")], rows, torch.bfloat16, "cpu", normed=True)


def test_results_repeat(device, mapping):
    made, x = [matrix(300, 4096, torch.bfloat16, device)], torch.randn(8, 4096).to(device, torch.bfloat16)
    assert same_bits(*(check(made, 8, torch.bfloat16, device, x=x) for _ in range(2)))


def assert_independent(tokens, weights, on_units=False):
    x = torch.randn(tokens, 1024).to(weights.weight.device, BF16)
    first, second = x.new_empty(2, tokens, len(weights.weight))
    matmul(devices.launch, x, [weights], first, on_units=on_units)
    x[::2] = torch.nan
    matmul(devices.launch, x, [weights], second, on_units=on_units)
    assert same_bits(first[1::2], second[1::2]) and second[::2].isnan().all()


@pytest.mark.parametrize("bits", [0, 4])
@pytest.mark.parametrize("tokens", [2, 4, 7])
def test_a_token_depends_on_no_other(tokens, bits, device, mapping):
    assert_independent(tokens, matrix(50, 1024, BF16, device, bits)[0])


def test_more_than_128_rows_are_refused(device):
    with pytest.raises(ValueError, match="matmul: expected at most 128 tokens, got 129"):
        check([matrix(4, 32, torch.float32, device)], 129, torch.float32, device)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("rows", [3, 9])
def test_fused_linear_and_its_gradients(rows, is_gated, activation, device):
    shapes = [(1, rows, 24), (10, 24), (10,), (1, rows, 10), *[(10, 24), (10,)] * is_gated]
    inputs, grad = [torch.randn(shape, device=device) for shape in shapes], torch.randn(1, rows, 10, device=device)

    def ours(x, weight, bias, residual, up=None, up_bias=None):
        return fused_linear(x, weight, bias, up=up, up_bias=up_bias, activation=activation, residual=residual)

    def formula(x, weight, bias, residual, up=None, up_bias=None):
        gate, other = x @ weight.T + bias, torch.ones(()) if up is None else x @ up.T + up_bias
        return (formulas.glu(gate, other, activation) if activation else gate * other) + residual

    with count_launches() as launches:
        got = formulas.with_gradients(ours, inputs, [grad])
    assert launches["matmul"] == (rows <= 8)
    torch.testing.assert_close(got, formulas.with_gradients(formula, inputs, [grad]), rtol=1e-4, atol=1e-4)


def test_fused_linear_is_a_whole_operator(device):
    x, weight = torch.randn(2, 16, device=device, requires_grad=True), torch.randn(4, 16, device=device)
    torch.library.opcheck(torch.ops.xpu_ops.fused_linear.default, (x, weight, None, weight, None, None, "silu"))
    with pytest.raises(ValueError, match=r"fused_linear: expected residual of shape \[2, 4\], got \[4\]"):
        fused_linear(x, weight, residual=weight[:, 0])
