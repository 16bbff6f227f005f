"""Matmuls of many tokens, sorted by expert, with a stack of low-bit matrices. weights/form.py describes the planes.

Where torch has a grouped matmul, nothing waits for the device. Elsewhere the host reads how many tokens each expert
has, and multiplies for one expert at a time.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import matrix_units
from .checks import INDICES, check_tensor, shape_error
from .embedding import embedding
from .low_bit import (
    CODING_SCHEMA,
    PLANES_SCHEMA,
    Coding,
    Planes,
    check_planes,
    dense_planes,
    has_values,
    multiply,
    multiply_back,
    piece_bytes,
    save_matrix,
)
from .matmul import MAX_TOKENS, VECTOR_TOKENS
from .operator import Launch, define

# Of dequantised weights. Each band reads all of x again: on an H100, half as much is 10% slower, no limit 5% faster.
_BAND_BYTES = 512 << 20
_BAND_STEP = 128  # rows: whole tiles for torch's matmul
_MAX_GROUPS, _ROW_STEP = 1023, 8  # what torch's grouped matmul takes


def check_stack(op: str, planes: Planes, coding: Coding) -> tuple[int, int, int]:
    """Returns the experts, and the rows and columns of each one's matrix."""
    codes = planes[0]
    check_tensor(op, "codes", codes, (torch.uint8,))
    if codes.dim() != 3 or codes.shape[0] == 0:
        raise shape_error(op, "codes", "[experts, rows, bytes]", codes)
    for name, plane in zip(("scales", "zeros", "offsets"), planes[1:], strict=True):
        if plane is not None and plane.shape[:-1] != codes.shape[:-1]:
            raise shape_error(op, name, f"[{codes.shape[0]}, {codes.shape[1]}, groups]", plane)
    return codes.shape[0], *check_planes(op, _of_expert(planes, 0), None, coding)


def _of_expert(planes: Planes, expert: int) -> Any:
    return tuple(plane if plane is None else plane[expert] for plane in planes)


@functools.cache
def _has_grouped_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """On other devices, and in other dtypes, torch's is itself a loop that waits."""
    if device.type != "cuda" or dtype != torch.bfloat16 or not hasattr(functional, "grouped_mm"):
        return False
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


def _is_grouped(x: Tensor, codes: Tensor) -> bool:
    return _has_grouped_matmul(x.device, x.dtype) and len(codes) <= _MAX_GROUPS and codes.shape[1] % _ROW_STEP == 0


def _starts(experts: Tensor, count: int) -> Tensor:
    """int32 [count + 1]: the first token of each expert, and the end of the last one's."""
    numbers = torch.arange(count + 1, dtype=experts.dtype, device=experts.device)
    return torch.searchsorted(experts.contiguous(), numbers, out_int32=True)


def _counts(experts: Tensor, count: int) -> list[int]:
    """The tokens of each expert. It waits for the device."""
    starts = _starts(experts, count).tolist()
    if starts[0] > 0 or starts[-1] < len(experts):
        got = int(experts[0 if starts[0] else -1])
        raise IndexError(f"low_bit_experts: expected experts in [0, {count}), got {got}")
    return [end - start for start, end in itertools.pairwise(starts)]


def _each_chosen(
    launch: Launch, counts: list[int], planes: Planes, coding: Coding, like: Tensor, few: int = VECTOR_TOKENS
) -> Iterator[tuple[int, Tensor | None]]:
    """Each expert that has tokens, with its matrix as [K, N] in `like`'s dtype. A later one overwrites it.

    Several share a launch, as the host's time for each expert is what limits this path on a GPU. The matrix is None
    for an expert with so `few` tokens that its codes serve as they are, and for one that is larger than a piece.
    """
    rows, columns = planes[0].shape[1], coding.columns(planes[0])
    step = piece_bytes(like) // (rows * columns * like.element_size())
    busy = [expert for expert, tokens in enumerate(counts) if step and tokens > few]
    if busy:
        ids = torch.tensor(busy, device=like.device)[:, None] * rows + torch.arange(rows, device=like.device)
        buffer = like.new_empty((min(step, len(busy)), rows, columns))
        flat, matrices = [plane if plane is None else plane.flatten(0, 1) for plane in planes], buffer.mT.unbind()
        for first in range(0, len(busy), step):
            launch("dequantize", *flat, ids[first : first + step], buffer[: len(busy) - first], *coding)
            yield from zip(busy[first : first + step], matrices, strict=False)
    yield from ((expert, None) for expert, tokens in enumerate(counts) if tokens and (not step or tokens <= few))


def _bands(
    launch: Launch, experts: Tensor, planes: Planes, coding: Coding, like: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """The same rows of every chosen expert, [E, n, K] in `like`'s dtype, with the end of each expert's tokens.

    Each band overwrites the one before. To take some experts at a time, the host would have to know their tokens.
    """
    count, rows, columns = *planes[0].shape[:2], coding.columns(planes[0])
    most = max(1, _BAND_BYTES // (count * columns * like.element_size() * _BAND_STEP))
    steps = -(-rows // _BAND_STEP)
    height = min(rows, -(-steps // -(-steps // most)) * _BAND_STEP)  # even bands
    buffer, starts = like.new_empty(count * height * columns), _starts(experts, count)
    for first in range(0, rows, height):
        band = buffer[: count * min(height, rows - first) * columns].view(count, -1, columns)
        launch("dequantize_experts", *planes, experts, starts, band, *coding, first)
        yield slice(first, first + height), band, starts[1:]


def _linear(
    launch: Launch,
    x: Tensor,
    experts: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    offsets: Tensor | None,
    bias: Tensor | None,
    bits: int,
    table: Tensor | None = None,
) -> Tensor:
    coding = Coding(bits, table).dense()
    op = "low_bit_experts"
    count, rows, columns = check_stack(op, (codes, scales, zeros, offsets), coding)
    check_tensor(op, "x", x)
    check_tensor(op, "experts", experts, INDICES)
    if x.dim() != 2 or x.shape[1] != columns:
        raise shape_error(op, "x", f"[tokens, {columns}]", x)
    if experts.shape != x.shape[:1]:
        raise shape_error(op, "experts", f"[{x.shape[0]}]", experts)
    if x.device != codes.device:
        raise ValueError(f"{op}: expected x on {codes.device}, got it on {x.device}")
    if bias is not None:
        check_tensor(op, "bias", bias)
        if bias.shape != (count, rows):
            raise shape_error(op, "bias", f"[{count}, {rows}]", bias)
        bias = bias.detach().to(x.dtype)
    y = x.new_empty((x.shape[0], rows))
    if not has_values(y):
        return y
    planes = dense_planes(codes, scales, zeros, offsets)
    if not _is_grouped(x, codes):
        counts = _counts(experts, count)
        xs, ys = x.split(counts), y.split(counts)
        few = MAX_TOKENS if matrix_units.take(x, coding.weights(_of_expert(planes, 0))) else VECTOR_TOKENS
        for e, matrix in _each_chosen(launch, counts, planes, coding, x, few):
            if matrix is None:
                multiply(launch, xs[e], _of_expert(planes, e), None if bias is None else bias[e], coding, ys[e])
            elif bias is None:
                torch.mm(xs[e], matrix, out=ys[e])
            else:
                torch.addmm(bias[e], xs[e], matrix, out=ys[e])
        return y
    x = _aligned(x)
    for part, band, ends in _bands(launch, experts, planes, coding, x):
        product = functional.grouped_mm(x, band.mT, offs=ends)
        if bias is not None:
            torch.add(product, embedding(experts, bias[:, part]), out=y[:, part])
        elif band.shape[1] < rows:
            y[:, part] = product
        else:
            return product
    return y


def _aligned(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def _input_gradient(
    launch: Launch,
    grad: Tensor,
    experts: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    offsets: Tensor | None,
    bits: int,
    table: Tensor | None = None,
) -> Tensor:
    coding = Coding(bits, table).dense()
    result = grad.new_empty((grad.shape[0], coding.columns(codes)))
    if not has_values(result):
        return result
    planes = dense_planes(codes, scales, zeros, offsets)
    if not _is_grouped(grad, codes):
        counts = _counts(experts, len(codes))
        grads, results = grad.split(counts), result.split(counts)
        for e, matrix in _each_chosen(launch, counts, planes, coding, grad):
            if matrix is None:
                multiply_back(launch, grads[e], _of_expert(planes, e), coding, results[e])
            else:
                torch.mm(grads[e], matrix.T, out=results[e])
        return result
    grad, total = _aligned(grad), torch.zeros_like(result, dtype=torch.float32)
    for part, band, ends in _bands(launch, experts, planes, coding, grad):
        total += functional.grouped_mm(grad[:, part], band, offs=ends)
    return result.copy_(total)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *saved, table = ctx.saved_tensors
    experts, codes, *_ = saved
    x_grad = _linear_backward(grad, *saved, ctx.bits, table) if ctx.needs_input_grad[0] else None
    bias_grad = None
    if ctx.needs_input_grad[6]:  # as a matmul, whose sums are in fp32 and repeat bit for bit
        bias_grad = (torch.arange(codes.shape[0], device=grad.device)[:, None] == experts).to(grad.dtype) @ grad
    return x_grad, None, None, None, None, None, bias_grad


def _second_backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    *saved, table = ctx.saved_tensors
    return (low_bit_experts(grad, *saved, None, ctx.bits, table),)


# y[i] = x[i] @ stack[experts[i]].T + bias[experts[i]], where `experts` is sorted.
low_bit_experts = define(
    f"low_bit_experts(Tensor x, Tensor experts, {PLANES_SCHEMA}, Tensor? bias, {CODING_SCHEMA}) -> Tensor",
    _linear,
    save=save_matrix,
    backward=_backward,
)
_linear_backward = define(
    f"low_bit_experts_backward(Tensor grad, Tensor experts, {PLANES_SCHEMA}, {CODING_SCHEMA}) -> Tensor",
    _input_gradient,
    save=save_matrix,
    backward=_second_backward,
)
