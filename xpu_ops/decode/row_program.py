"""Compiles light nodes to the instructions of sycl/kernels/row_program.cpp."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.checks import FLOATS
from ..runtime.library import kernels
from . import Unplannable
from .graph import (
    Angles,
    Concat,
    Gate,
    Gather,
    Map,
    Node,
    Normalize,
    Position,
    Reduce,
    Rotate,
    Scale,
    Scatter,
    Softmax,
    TopK,
    View,
    Weight,
    dense_strides,
    merged_axes,
)
from .steps import ANGLE_STARTS, TOKENS, Constant, Given, Place, Step

_MOST_PIECES = 64  # instructions for one op, whose operands have more axes than an instruction takes
_LANES = 32  # a sum of more than their square is made in two stages, so that the whole work-group shares it


class _Cells(NamedTuple):
    """Numbers in the scratch, or in a tensor's row."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def along(self, axis: int, start: int, count: int, step: int = 1) -> "_Cells":
        shape, strides = list(self.shape), list(self.strides)
        offset, shape[axis], strides[axis] = self.offset + start * strides[axis], count, strides[axis] * step
        return _Cells(offset, tuple(shape), tuple(strides))

    def spread(self, shape: tuple[int, ...]) -> "_Cells":
        """Broadcast, as in torch."""
        own = [stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return _Cells(self.offset, shape, (*[0] * (len(shape) - len(own)), *own))


def row_program(nodes: Sequence[Node], stores: Mapping[View, Place], place_of: Callable[[Node], Place]) -> list[Step]:
    """Computes the nodes, in their order, and stores the views. `place_of` gives any other activation that they read.

    It is one launch, unless it takes more tensors than one does.
    """
    compiler = _Compiler(place_of)
    for node in nodes:
        compiler.starts[node] = compiler.compute(node).offset
    for view, place in stores.items():
        source = compiler.cells(view)
        compiler.move("store", _whole(place), _Cells(place.offset, source.shape, dense_strides(source.shape)), source)
    scratch = Place.new(torch.float32, compiler.used)
    return [
        Step(
            "row_program",
            (
                scratch,
                Constant(torch.tensor(code, dtype=torch.int32, device="cpu")),
                TOKENS,
                ANGLE_STARTS,
                tuple(tensors),
            ),
        )
        for code, tensors in compiler.launches
    ]


def _whole(place: Place) -> Place:
    return Place(place.buffer, 0, (place.buffer.width,), (1,))


class _Compiler:
    def __init__(self, place_of: Callable[[Node], Place]) -> None:
        self.place_of, self.used = place_of, 0
        self.starts: dict[Node, int] = {}
        self.launches: list[tuple[list[list[int]], list[Any]]] = [([], [])]

    def new(self, shape: Sequence[int]) -> _Cells:
        self.used += math.prod(shape)
        return _Cells(self.used - math.prod(shape), tuple(shape), dense_strides(shape))

    def emit(
        self, op: str, shape: tuple[int, ...], operands: Sequence[_Cells | float], *fields: int, along: bool = False
    ) -> None:
        """The operands begin with the result. An op `along` the last axis keeps that axis to itself."""
        strides = [x.strides if isinstance(x, _Cells) else (0,) * len(shape) for x in operands]
        axes = (
            merged_axes(shape[:-1] if along else shape, strides) + [(shape[-1], [each[-1] for each in strides])] * along
        )
        axes = [(1, [0] * len(operands))] * (3 - len(axes)) + axes
        outer, inner = axes[:-3], axes[-3:]
        if math.prod(size for size, _ in outer) > _MOST_PIECES:
            raise Unplannable("it has a small op on too many axes")
        head = [getattr(kernels, f"ROW_OP_{op}"), *(size for size, _ in inner), *fields, *[0] * (4 - len(fields))]
        for index in itertools.product(*(range(size) for size, _ in outer)):
            code = list(head)
            for number, x in enumerate(operands):
                if isinstance(x, _Cells):
                    skipped = sum(i * steps[number] for i, (_, steps) in zip(index, outer, strict=True))
                    code += [x.offset + skipped, *(steps[number] for _, steps in inner)]
                else:
                    code += [int(torch.tensor(x, dtype=torch.float32, device="cpu").view(torch.int32)), -1, 0, 0]
            self.launches[-1][0].append(code + [0, -1, 0, 0] * (4 - len(operands)))

    def move(self, op: str, tensor: Any, target: _Cells, source: _Cells, row: int = kernels.ROW_OF_TOKEN) -> _Cells:
        tensors = self.launches[-1][1]
        buffers = [x.buffer if isinstance(x, Place) else None for x in tensors]
        if isinstance(tensor, Place) and tensor.buffer in buffers:
            number = buffers.index(tensor.buffer)
        else:
            if len(tensors) == kernels.ROW_TENSORS:
                self.launches.append(([], tensors := []))
            number = len(tensors)
            tensors.append(tensor)
        self.emit(op, target.shape, (target, source), 0, number, row)
        return target

    def load(self, tensor: Any, start: int, count: int, row: int = kernels.ROW_OF_TOKEN) -> _Cells:
        return self.move("load", tensor, self.new((count,)), _Cells(start, (count,), (1,)), row)

    def weight(self, tensor: Tensor) -> _Cells:
        if tensor.dtype not in (*FLOATS, torch.int32, torch.int64):
            raise Unplannable(f"it has a weight or a buffer of {tensor.dtype}")
        return self.load(tensor.view(-1), 0, tensor.numel())

    def cells(self, view: View) -> _Cells:
        node = view.node
        if node in self.starts:
            return _Cells(self.starts[node] + view.offset, view.shape, view.strides)
        if isinstance(node, (Weight, Angles, Position)):
            self.starts[node] = self._source(node).offset
            return self.cells(view)
        place = self.place_of(node)
        start = self.load(_whole(place), place.offset + view.offset, view.reach).offset
        if view.reach == node.width:
            self.starts[node] = start
        return _Cells(start, view.shape, view.strides)

    def _source(self, node: Weight | Angles | Position) -> _Cells:
        if isinstance(node, Weight):
            return self.load(Constant(node.tensor), 0, node.width) if node.is_constant else self.weight(node.tensor)
        if isinstance(node, Angles):
            key = node.call, node.result
            return self.load(Given(lambda context, _: context.angles[key]), 0, node.width, kernels.ROW_OF_POSITION)
        position = self.load(Given(lambda _, tokens: tokens.positions[:, None]), 0, 1)
        if not node.is_id:
            return position
        return self.map(
            "add", position, self.load(Given(lambda context, _: context.id_shifts), 0, 1, kernels.ROW_OF_SLOT)
        )

    def map(self, op: str, *operands: _Cells | float, into: _Cells | None = None) -> _Cells:
        """The first operand that is no number has the result's shape."""
        y = into or self.new(next(x.shape for x in operands if isinstance(x, _Cells)))
        self.emit(op, y.shape, [y, *(x.spread(y.shape) if isinstance(x, _Cells) else x for x in operands)])
        return y

    def reduce(self, op: str, x: _Cells) -> _Cells:
        *outer, length = x.shape
        if length > _LANES**2 and length % _LANES == 0 and math.prod(outer) < _LANES:
            part, step = length // _LANES, x.strides[-1]
            parts = self.reduce(op, _Cells(x.offset, (*outer, _LANES, part), (*x.strides[:-1], step * part, step)))
            x = _Cells(parts.offset, parts.shape[:-1], parts.strides[:-1])
        y = self.new((*outer, 1))
        self.emit({"max": "largest"}.get(op, op), x.shape, (y, x), along=True)
        return y

    def compute(self, node: Node) -> _Cells:
        """The result is dense."""

        def read(x: View | float) -> Any:
            return self.cells(x) if isinstance(x, View) else x

        match node:
            case Map():
                shape = next((x.shape for x in node.operands if isinstance(x, View)), (node.width,))
                return self.map(node.op, *map(read, node.operands), into=self.new(shape))
            case Reduce():
                return self.reduce(node.op, read(node.x))
            case Softmax():
                odds = self.map("exp", self.map("sub", x := read(node.x), self.reduce("max", x)))
                return self.map("div", odds, self.reduce("sum", odds))
            case TopK():
                y = self.new((*node.x.shape[:-1], node.k))
                self.emit("top_k", node.x.shape, (y, read(node.x)), node.k, along=True)
                return y
            case Gather():
                y = self.new(node.index.shape)
                self.emit("gather", y.shape, (y, read(node.x), read(node.index)), node.x.shape[-1], along=True)
                return y
            case Scatter():
                y = self.map("copy", read(node.x))
                self.emit(
                    "scatter", node.index.shape, (y, read(node.source), read(node.index)), y.shape[-1], along=True
                )
                return y
            case Concat():
                return self._concat([read(part) for part in node.parts], node.axis)
            case Scale():
                y = self.map("mul", read(node.x), node.scale / (node.cap or 1))
                return self.map("mul", self.map("tanh", y), node.cap) if node.cap else y
            case Gate():
                return self.map("mul", self.map(node.activation, read(node.gate)), read(node.up))
            case Normalize():
                return self._normalize(node, read(node.x))
            case Rotate():
                return self._rotate(node, read(node.x))
        raise TypeError(f"expected a light node, got {type(node).__name__}")

    def _concat(self, parts: list[_Cells], axis: int) -> _Cells:
        shape, start = list(parts[0].shape), 0
        shape[axis] = sum(part.shape[axis] for part in parts)
        y = self.new(shape)
        for part in parts:
            self.map("copy", part, into=y.along(axis, start, part.shape[axis]))
            start += part.shape[axis]
        return y

    def _normalize(self, node: Normalize, x: _Cells) -> _Cells:
        def mean(values: _Cells) -> _Cells:
            return self.map("div", self.reduce("sum", values), float(x.shape[-1]))

        gain, eps, shift = node.norm
        x = self.map("sub", x, mean(x)) if node.centers else x
        y = self.map("mul", x, self.map("rsqrt", self.map("add", mean(self.map("mul", x, x)), eps)))
        if gain is not None:
            y = self.map("mul", y, self.map("add", self.weight(gain), shift) if shift else self.weight(gain))
        return y if node.bias is None else self.map("add", y, self.weight(node.bias))

    def _rotate(self, node: Rotate, x: _Cells) -> _Cells:
        tables, y = node.tables, self.map("copy", x)
        pairs = tables.cos.size // (1 + tables.full_width)

        def members(cells: _Cells, are_adjacent: bool) -> list[_Cells]:
            return [cells.along(-1, i, pairs, 2) if are_adjacent else cells.along(-1, i * pairs, pairs) for i in (0, 1)]

        reads_adjacent, writes_adjacent = tables.layout != "half", tables.layout == "interleaved"
        sources, targets = members(x, reads_adjacent), members(y, writes_adjacent)
        cos, sin = (
            members(self.cells(table), writes_adjacent) if tables.full_width else [self.cells(table)] * 2
            for table in (tables.cos, tables.sin)
        )
        for i in 0, 1:
            own, other = self.map("mul", sources[i], cos[i]), self.map("mul", sources[1 - i], sin[i])
            self.map("add" if bool(i) != tables.clockwise else "sub", own, other, into=targets[i])
        return y
