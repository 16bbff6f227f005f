"""Matmuls with, and look-ups in, a matrix of low-bit codes. weights/form.py describes the planes.

Shapes are checked in the bodies, so that a traced call meets the same checks as an eager one.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.library import kernels
from . import matrix_units
from .checks import FLOATS, INDICES, check_rows, check_tensor, shape_error
from .matmul import MAX_TOKENS, VECTOR_TOKENS, Weights, matmul
from .operator import Launch, define

BITS = (4, 8)  # of the codes that fit any shape, and so of those that we quantise to
BLOCK: int = kernels.CODE_BLOCK  # weights. It divides every row.
GROUP_STEP: int = kernels.GROUP_STEP  # divides every group
TABLE_SIZE: int = kernels.TABLE_SIZE
SCALES = (torch.float16, torch.bfloat16)

# Of dequantised weights. A GPU's piece takes any matrix of an 8B model's layers whole. The CPU's stays in its cache.
_PIECE_BYTES, _CPU_PIECE_BYTES = 128 << 20, 8 << 20
_PIECE_STEP = 128  # rows: whole tiles for torch's matmul

Planes = tuple[Tensor, Tensor, Tensor | None, Tensor | None]  # codes, scales, zeros, offsets


class Coding(NamedTuple):
    """What the codes of all rows share."""

    bits: int
    table: Tensor | None = None

    def columns(self, codes: Tensor) -> int:
        return codes.shape[-1] * 8 // self.bits

    def weights(self, planes: Planes, bias: Tensor | None = None) -> Weights:
        return Weights._make((*planes, bias, self.bits, None, self.table))

    def dense(self) -> "Coding":
        return self if self.table is None else Coding(self.bits, self.table.contiguous())


def row_step(bits: int) -> int:
    """What divides a row's length, so that it is whole blocks and whole packs of bytes."""
    return {5: 4, 6: 2}.get(bits, 1) * BLOCK


def check_planes(op: str, planes: Planes, order: Tensor | None, coding: Coding) -> tuple[int, int]:
    """Returns the rows and columns of the matrix."""
    codes, scales, zeros, offsets = planes
    if coding.bits not in (4, 5, 6, 8):
        raise ValueError(f"{op}: expected 4, 5, 6 or 8 bits, got {coding.bits}")
    check_tensor(op, "codes", codes, (torch.uint8,))
    check_tensor(op, "scales", scales, SCALES)
    step = row_step(coding.bits) * coding.bits // 8
    if codes.dim() != 2 or codes.shape[1] == 0 or codes.shape[1] % step:
        raise shape_error(op, "codes", f"[rows, a multiple of {step}]", codes)
    rows, columns = codes.shape[0], coding.columns(codes)
    if scales.dim() != 2 or scales.shape[0] != rows or not scales.shape[1] or columns // GROUP_STEP % scales.shape[1]:
        raise shape_error(op, "scales", f"[{rows}, a divisor of {columns // GROUP_STEP}]", scales)
    if zeros is not None and offsets is not None:
        raise ValueError(f"{op}: expected zeros or offsets, got both")
    for name, plane in (("zeros", zeros), ("offsets", offsets)):
        if plane is not None:
            check_tensor(op, name, plane, (scales.dtype,))
            if plane.shape != scales.shape:
                raise shape_error(op, name, str(list(scales.shape)), plane)
    if order is not None:
        check_tensor(op, "order", order, (torch.int32,))
        if order.shape != (columns,):
            raise shape_error(op, "order", f"[{columns}]", order)
    if coding.table is not None or coding.bits not in BITS:
        _check_coding(op, planes, coding, columns // scales.shape[1])
    return rows, columns


def _check_coding(op: str, planes: Planes, coding: Coding, group_size: int) -> None:
    (codes, scales, zeros, offsets), (bits, table) = planes, coding
    is_symmetric = zeros is None and offsets is None
    if table is not None:
        check_tensor(op, "table", table, (scales.dtype,))
        if table.shape != (TABLE_SIZE,):
            raise shape_error(op, "table", f"[{TABLE_SIZE}]", table)
        if table.device != codes.device:
            raise ValueError(f"{op}: expected the table on {codes.device}, got it on {table.device}")
        if bits != 4 or not is_symmetric:
            raise ValueError(f"{op}: expected a table only beside 4-bit codes with no zeros or offsets")
        if group_size != GROUP_STEP and group_size % BLOCK:
            raise ValueError(f"{op}: expected groups of 16, or of a multiple of 32, beside a table, got {group_size}")
    if bits == 5 and group_size % BLOCK:
        raise ValueError(f"{op}: expected 5-bit codes in groups of a multiple of 32, got {group_size}")
    if bits == 6 and not (group_size == GROUP_STEP and is_symmetric):
        raise ValueError(f"{op}: expected 6-bit codes in groups of 16, with no zeros or offsets")


def dense_planes(*planes: Any) -> Any:
    return tuple(plane if plane is None else plane.contiguous() for plane in planes)


def piece_bytes(like: Tensor) -> int:
    return _CPU_PIECE_BYTES if like.is_cpu else _PIECE_BYTES


def dequantized_pieces(launch: Launch, planes: Planes, coding: Coding, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The matrix in `like`'s dtype, some rows at a time. Each piece overwrites the one before."""
    rows, columns = planes[0].shape[0], coding.columns(planes[0])
    step = max(1, piece_bytes(like) // (columns * like.element_size() * _PIECE_STEP)) * _PIECE_STEP
    buffer = like.new_empty((min(step, rows), columns))
    if rows <= step:
        launch("dequantize", *planes, None, buffer, *coding)
        yield slice(None), buffer
        return
    for first in range(0, rows, step):
        part, piece = slice(first, first + step), buffer[: rows - first]
        launch("dequantize", *(plane if plane is None else plane[part] for plane in planes), None, piece, *coding)
        yield part, piece


def _linear(
    launch: Launch,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    offsets: Tensor | None,
    order: Tensor | None,
    bias: Tensor | None,
    bits: int,
    table: Tensor | None = None,
) -> Tensor:
    coding = Coding(bits, table).dense()
    rows, columns = check_planes("low_bit_linear", (codes, scales, zeros, offsets), order, coding)
    check_rows("low_bit_linear", "x", x)
    if x.shape[-1] != columns:
        raise shape_error("low_bit_linear", "x", f"[..., {columns}]", x)
    if x.device != codes.device:
        raise ValueError(f"low_bit_linear: expected x on {codes.device}, got it on {x.device}")
    if bias is not None:
        check_tensor("low_bit_linear", "bias", bias)
        if bias.shape != (rows,):
            raise shape_error("low_bit_linear", "bias", f"[{rows}]", bias)
        bias = bias.to(x.dtype)
    result = x.new_empty((*x.shape[:-1], rows))
    if not has_values(result):
        return result
    x = x.reshape(-1, columns)
    if order is not None:
        x = x.index_select(1, order)
    multiply(launch, x, dense_planes(codes, scales, zeros, offsets), bias, coding, result.view(-1, rows))
    return result


def multiply(launch: Launch, x: Tensor, planes: Planes, bias: Tensor | None, coding: Coding, y: Tensor) -> None:
    """y [tokens, N] = x [tokens, K] @ matrix.T + bias"""
    weights = coding.weights(planes, bias)
    on_units = 1 < len(x) <= MAX_TOKENS and matrix_units.take(x, weights)
    if on_units or len(x) <= VECTOR_TOKENS:
        matmul(launch, x.contiguous(), [weights], y, on_units=on_units)
        return
    for part, piece in dequantized_pieces(launch, planes, coding, x):
        if bias is None:
            torch.mm(x, piece.T, out=y[:, part])
        else:
            torch.addmm(bias[part], x, piece.T, out=y[:, part])


def _input_gradient(
    launch: Launch,
    grad: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    offsets: Tensor | None,
    order: Tensor | None,
    bits: int,
    table: Tensor | None = None,
) -> Tensor:
    coding = Coding(bits, table).dense()
    rows, columns = codes.shape[0], coding.columns(codes)
    result = grad.new_empty((*grad.shape[:-1], columns))
    if not has_values(result):
        return result
    grad = grad.reshape(result.numel() // columns, rows)
    multiply_back(launch, grad, dense_planes(codes, scales, zeros, offsets), coding, result.view(-1, columns))
    return result if order is None else result.index_select(-1, order.argsort())


def multiply_back(launch: Launch, grad: Tensor, planes: Planes, coding: Coding, result: Tensor) -> None:
    """result [tokens, K] = grad [tokens, N] @ matrix"""
    total = None  # in fp32, where there are several pieces
    for part, piece in dequantized_pieces(launch, planes, coding, grad):
        torch.mm(grad[:, part], piece, out=result)
        if piece.shape[0] < grad.shape[1]:
            total = result.to(torch.float32, copy=True) if total is None else total.add_(result)
    if total is not None:
        result.copy_(total)


def has_values(result: Tensor) -> bool:
    """False for a traced call too: to choose a kernel there would tie the graph to one number of tokens."""
    return type(result) is Tensor and not result.is_meta and result.numel() > 0


def _embedding(
    launch: Launch,
    ids: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    offsets: Tensor | None,
    bits: int,
    dtype: torch.dtype,
    table: Tensor | None = None,
) -> Tensor:
    coding = Coding(bits, table).dense()
    _, columns = check_planes("low_bit_embedding", (codes, scales, zeros, offsets), None, coding)
    check_tensor("low_bit_embedding", "ids", ids, INDICES)
    if dtype not in FLOATS:
        raise TypeError(f"low_bit_embedding: expected the dtype bfloat16, float16 or float32, got {dtype}")
    y = codes.new_empty((*ids.shape, columns), dtype=dtype)
    launch("dequantize", *dense_planes(codes, scales, zeros, offsets), ids, y, *coding)
    return y


def save_matrix(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """The five tensors after the first, and the coding: no input, and no dequantised weights."""
    at = next(at for at, value in enumerate(inputs) if isinstance(value, int))
    ctx.bits, table = Coding(*inputs[at:])
    ctx.save_for_backward(*inputs[1:6], table)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *saved, table = ctx.saved_tensors
    x_grad = _linear_backward(grad, *saved, ctx.bits, table) if ctx.needs_input_grad[0] else None
    bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[6] else None
    return x_grad, None, None, None, None, None, bias_grad


def _second_backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    *saved, table = ctx.saved_tensors
    return (low_bit_linear(grad, *saved, None, ctx.bits, table),)


PLANES_SCHEMA = "Tensor codes, Tensor scales, Tensor? zeros, Tensor? offsets"
CODING_SCHEMA = "int bits, Tensor? table=None"
low_bit_linear = define(
    f"low_bit_linear(Tensor x, {PLANES_SCHEMA}, Tensor? order, Tensor? bias, {CODING_SCHEMA}) -> Tensor",
    _linear,
    save=save_matrix,
    backward=_backward,
)
_linear_backward = define(
    f"low_bit_linear_backward(Tensor grad, {PLANES_SCHEMA}, Tensor? order, {CODING_SCHEMA}) -> Tensor",
    _input_gradient,
    save=save_matrix,
    backward=_second_backward,
)
low_bit_embedding = define(
    f"low_bit_embedding(Tensor ids, {PLANES_SCHEMA}, int bits, ScalarType dtype, Tensor? table=None) -> Tensor",
    _embedding,
)
