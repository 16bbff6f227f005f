"""What one decode step computes. Each node gives `width` numbers for each token, in row-major order.

Heavy nodes have tuned kernels. Light nodes are small maps and reductions, which a heavy node's kernel takes along or a
row program computes.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.expert_matmul import ExpertGate, Stack
from ..ops.matmul import FusedNorm, Weights


@dataclass(eq=False)
class Node:
    width: int
    dtype: torch.dtype

    def inputs(self) -> list["View"]:
        return list(found_in(tuple(vars(self).values()), View))


class View(NamedTuple):
    """Some of a node's numbers, for one token."""

    node: Node
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, node: Node, shape: Sequence[int] | None = None) -> "View":
        shape = (node.width,) if shape is None else tuple(shape)
        return cls(node, 0, shape, dense_strides(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def axes(self) -> list[tuple[int, int]]:
        """The fewest sizes and strides that give the same numbers in the same order."""
        return [(size, strides[0]) for size, strides in merged_axes(self.shape, [self.strides])]

    @property
    def is_dense(self) -> bool:
        return self.axes in ([], [(self.size, 1)])

    @property
    def is_whole(self) -> bool:
        return self.is_dense and self.size == self.node.width

    @property
    def reach(self) -> int:
        """From its first number to past its last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def is_same(self, other: "View") -> bool:
        return (self.node, self.offset, self.axes) == (other.node, other.offset, other.axes)

    def as_rows(self, width: int) -> "View | None":
        """The same numbers as evenly spaced rows of `width` neighbours, if they lie so."""
        axes, count = self.axes, self.size // width
        if self.is_dense or (len(axes) == 2 and axes[1] == (width, 1)):
            return View(self.node, self.offset, (count, width), (width if self.is_dense else axes[0][1], 1))
        return None


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, list[int]]]:
    """Each size that is left once neighbouring axes are merged for all of these strides at once, with its strides."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shape):
        own = [each[axis] for each in strides]
        if size > 1 and axes and axes[-1][1] == [stride * size for stride in own]:
            axes[-1] = axes[-1][0] * size, own
        elif size > 1:
            axes.append((size, own))
    return axes


def found_in(value: Any, kind: type) -> Iterator[Any]:
    """The values of this kind within tuples and records."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from found_in(item, kind)


def mapped(value: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """The tuple or record, with `change` applied to each value of this kind within it."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(mapped(item, kind, change) for item in value)
    return value


def changed(node: Any, **fields: Any) -> Any:
    return dataclasses.replace(node, **fields)


# Sources


@dataclass(eq=False)
class Token(Node):
    pass


@dataclass(eq=False)
class Position(Node):
    is_id: bool
    """Whether it is the model's position id, which padding and images shift, and not the token's place in the cache."""


@dataclass(eq=False)
class Weight(Node):
    """The same for every token."""

    tensor: Tensor
    is_constant: bool = False
    """Whether it is a value that the trace computed on the CPU, and not the model's own memory."""


@dataclass(eq=False)
class Angles(Node):
    """One result of a module that turns positions into cos and sin."""

    call: int
    result: int


# Light nodes


@dataclass(eq=False)
class Light(Node):
    pass


@dataclass(eq=False)
class Map(Light):
    """Elementwise. `op` names an instruction of the row program, and the views among the operands have one shape."""

    op: str
    operands: tuple[View | float, ...]


@dataclass(eq=False)
class Reduce(Light):
    """The "sum" or the "max" along the last axis."""

    op: str
    x: View


@dataclass(eq=False)
class Softmax(Light):
    x: View


@dataclass(eq=False)
class TopK(Light):
    """The indices of the k largest along the last axis, from the largest down."""

    x: View
    k: int


@dataclass(eq=False)
class Gather(Light):
    """Along the last axis, in which alone the two shapes differ."""

    x: View
    index: View


@dataclass(eq=False)
class Scatter(Light):
    x: View
    index: View
    source: View | float


@dataclass(eq=False)
class Concat(Light):
    parts: tuple[View, ...]
    axis: int


@dataclass(eq=False)
class Scale(Light):
    """`cap * tanh(x * scale / cap)`, or `x * scale` where `cap` is 0."""

    x: View
    scale: float
    cap: float = 0.0


@dataclass(eq=False)
class Normalize(Light):
    """Along the last axis. With `centers` it is a LayerNorm."""

    x: View
    norm: FusedNorm
    centers: bool = False
    bias: Tensor | None = None


@dataclass(eq=False)
class Gate(Light):
    """`activation(gate) * up`."""

    gate: View
    up: View
    activation: str


class RopeTables(NamedTuple):
    cos: View
    sin: View
    layout: str
    full_width: bool
    clockwise: bool


@dataclass(eq=False)
class Rotate(Light):
    """Each head, which is the last axis."""

    x: View
    tables: RopeTables


# Heavy nodes


@dataclass(eq=False)
class Embed(Node):
    ids: View
    table: Weights


class LowRank(NamedTuple):
    """Adds `scale * weight @ inputs` to a linear layer's result, as LoRA does."""

    weight: Tensor
    inputs: View
    scale: float


@dataclass(eq=False)
class Linear(Node):
    x: View
    matrix: Weights
    order: Tensor | None = None
    """The column of x that each stored column multiplies."""
    adapter: LowRank | None = None


class StateKey(NamedTuple):
    """Names what a layer keeps between tokens: "kv", "conv" or "recurrent"."""

    layer: int
    kind: str
    number: int = 0


class Heads(NamedTuple):
    """How one layer attends. A `window` or a `cap` of 0 is none."""

    kv_heads: int
    head_dim: int
    window: int
    scale: float
    cap: float


@dataclass(eq=False)
class Stateful(Node):
    state: StateKey


@dataclass(eq=False)
class Attend(Stateful):
    """Without k and v it reads the KV cache of an earlier layer."""

    q: View
    k: View | None
    v: View | None
    heads: Heads
    sinks: Tensor | None = None
    gate: View | None = None
    """Whose sigmoid multiplies the result."""


@dataclass(eq=False)
class ShortConv(Stateful):
    x: View
    weight: Tensor
    bias: Tensor | None
    kept: int
    """The inputs that its state holds."""
    activation: str = ""


@dataclass(eq=False)
class DeltaRule(Stateful):
    """q, k and v are [heads, features]. With `rate` and `bias`, the decay and beta are still raw projections."""

    q: View
    k: View
    v: View
    decay: View
    beta: View
    normalizes: bool
    rate: Tensor | None = None
    bias: Tensor | None = None


class Routing(NamedTuple):
    """The k highest logits choose the experts, and a softmax weighs them."""

    logits: View
    k: int
    renormalizes: bool
    scales: Tensor | None


class SharedBranch(NamedTuple):
    """An expert that every token takes, weighed by the sigmoid of `weight` if there is one."""

    gate: Weights
    up: Weights
    down: Weights
    weight: View | None


@dataclass(eq=False)
class ExpertsUp(Node):
    """The first matmul of each chosen expert, side by side."""

    x: View
    stack: Stack
    index: View


@dataclass(eq=False)
class ExpertsDown(Node):
    """The weighted sum of the chosen experts' second matmuls."""

    h: View
    stack: Stack
    index: View
    weights: View


@dataclass(eq=False)
class Experts(Node):
    """Both matmuls, around a gate that the kernel knows. `choice` is a routing, or the indices and their weights."""

    x: View
    up: Stack
    gate: ExpertGate
    down: Stack
    choice: Routing | tuple[View, View]
    shared: SharedBranch | None = None


def needed_by(last: Node, order: Sequence[Node]) -> list[Node]:
    """Those of the nodes, which are in the order of their computation, that `last` needs."""
    needed = {last}
    for node in reversed(order):
        if node in needed:
            needed.update(view.node for view in node.inputs())
    return [node for node in order if node in needed]


def storage_of(matrix: Weights) -> tuple[Any, ...]:
    """Equal for matrices that are stored alike."""
    if matrix.scales is None:
        return (matrix.weight.dtype,)
    shifts = matrix.zeros is None, matrix.offsets is None
    return matrix.bits, matrix.scales.shape[-1], matrix.scales.dtype, *shifts, table_of(matrix)


def table_of(matrix: Weights) -> tuple[Any, ...] | None:
    """Equal for tables with the same type and values. On the meta device they have only a type."""
    table = matrix.table
    return None if table is None else (table.dtype, *(() if table.is_meta else table.tolist()))
