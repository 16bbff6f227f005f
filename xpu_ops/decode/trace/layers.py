"""Records the look-ups, matmuls, rotations and gates of a model's layers. None of these ops runs on the stand-ins."""

from typing import Any

import torch
from torch import Tensor

from ...ops.expert_matmul import Stack
from ...ops.matmul import Weights
from .. import Unplannable
from ..graph import Angles, Embed, ExpertsDown, ExpertsUp, Gate, Linear, RopeTables, Rotate, View
from .light import handles
from .values import BATCH_SIZE, Large, StandIns

NOT_RUN = ("aten::linear", "aten::embedding", "aten::matmul", "aten::mm")  # besides our own


def _low_bit(
    values: StandIns, codes: Tensor, scales: Tensor, zeros: Any, offsets: Any, bits: int, table: Any = None, **_: Any
) -> Weights:
    codes, scales, zeros, offsets, table = map(values.weight, (codes, scales, zeros, offsets, table))
    return Weights(codes, scales, zeros, offsets, None, bits, table=table)


def _embed(values: StandIns, ids: Tensor, table: Weights, width: int, dtype: torch.dtype) -> Tensor:
    is_batched = values.is_batched(ids)
    view = values.view(ids, is_batched)
    return values.result(Embed(view.size * width, dtype, view, table), (*ids.shape, width), is_batched)


@handles("xpu_ops::embedding", "embedding")
def _embedding(values: StandIns, _: None, weight: Tensor, start: int = 0, scale: float = 1, **given: Any) -> Tensor:
    if start or scale != 1:
        raise Unplannable("its embedding is a shard")
    table = values.weight(weight)
    return _embed(values, given["ids" if "ids" in given else "indices"], Weights(table), table.shape[1], table.dtype)


@handles("xpu_ops::low_bit_embedding")
def _low_bit_embedding(values: StandIns, _: None, ids: Tensor, dtype: torch.dtype, **planes: Any) -> Tensor:
    table = _low_bit(values, **planes)
    return _embed(values, ids, table, table.weight.shape[1] * 8 // table.bits, dtype)


def _linear(values: StandIns, x: Tensor, matrix: Weights, bias: Tensor | None, order: Tensor | None = None) -> Tensor:
    source, width = values.view(x), len(matrix.weight)
    if source.size != x.shape[-1]:
        raise Unplannable("it applies a linear layer to each head")
    node = Linear(width, x.dtype, source, matrix._replace(bias=values.weight(bias)), values.weight(order))
    return values.result(node, (*x.shape[:-1], width))


@handles("linear")
def _dense_linear(values: StandIns, _: None, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dim() != 2:
        raise Unplannable("its linear layer has no matrix")
    return _linear(values, input, Weights(values.weight(weight)), bias)


@handles("matmul", "mm")
def _matmul(values: StandIns, _: None, x: Tensor, **given: Tensor) -> Tensor:
    """`x @ weight.T`."""
    (other,), meaning = given.values(), values.meaning(*given.values())
    if isinstance(meaning, Large) and meaning.is_transposed:
        return _dense_linear(values, None, x, values.stand_in(meaning.real), None)
    if other.dim() != 2 or isinstance(meaning, Large) or not other.T.is_contiguous():
        raise Unplannable("the plan does not know its op aten::matmul, outside attention and linear layers")
    return _dense_linear(values, None, x, other.T, None)


@handles("xpu_ops::low_bit_linear")
def _low_bit_linear(values: StandIns, _: None, x: Tensor, order: Any, bias: Any, **planes: Any) -> Tensor:
    return _linear(values, x, _low_bit(values, **planes), bias, order)


@handles("xpu_ops::glu")
def _glu(values: StandIns, _: None, gate: Tensor, up: Tensor, activation: str) -> Tensor:
    source = values.view(gate)
    return values.result(Gate(source.size, gate.dtype, source, values.view(up), activation), gate.shape)


@handles("xpu_ops::rope")
def _rope(values: StandIns, _: None, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, **options: Any) -> Any:
    if any(options.get(name) is not None for name in ("positions", "offsets")) or options["offset"]:
        raise Unplannable("it indexes its rotary tables itself")
    columns = values.view(cos), values.view(sin)
    if not all(isinstance(view.node, Angles) and view.is_dense and view.size == cos.shape[-1] for view in columns):
        raise Unplannable("its rotary tables do not come straight from a module that takes the positions")
    flat = (View(view.node, view.offset, (view.size,), (1,)) for view in columns)
    tables = RopeTables(next(flat), next(flat), options["layout"], options["full_width"], options["clockwise"])

    def rotated(x: Tensor) -> Tensor:
        source = values.view(x)
        return values.result(Rotate(source.size, options["dtype"] or x.dtype, source, tables), x.shape)

    return rotated(q), None if k is None else rotated(k)


def experts_up(values: StandIns, x: Tensor, index: Tensor, stack: Stack) -> Tensor:
    """For x of [tokens, features] and an index of [tokens, k]. The result is [tokens * k, outputs]."""
    if index.dim() != 2 or len(x) != BATCH_SIZE or len(index) != BATCH_SIZE:
        raise Unplannable("its experts do not take one row for each token")
    node = ExpertsUp(index.shape[1] * stack.outputs, x.dtype, values.view(x), stack, values.view(index))
    return values.result(node, (index.numel(), stack.outputs))


def experts_down(
    values: StandIns, h: Tensor, index: Tensor, weights: Tensor, stack: Stack, dtype: torch.dtype
) -> Tensor:
    node = ExpertsDown(stack.outputs, dtype, values.view(h), stack, values.view(index), values.view(weights))
    return values.result(node, (BATCH_SIZE, stack.outputs))
