"""What one decode step computes. Each node gives `width` numbers for each row of the batch."""

from dataclasses import dataclass, fields
from typing import NamedTuple

from torch import Tensor

from ..ops.matmul import FusedNorm, Weights


@dataclass(eq=False)
class Node:
    width: int

    def inputs(self) -> list["Slice"]:
        return [value for field in fields(self) if isinstance(value := getattr(self, field.name), Slice)]


class Slice(NamedTuple):
    """Neighbouring columns of a node."""

    node: Node
    start: int
    width: int

    @classmethod
    def of(cls, node: Node) -> "Slice":
        return cls(node, 0, node.width)

    @property
    def is_whole(self) -> bool:
        return self.width == self.node.width


class Table(NamedTuple):
    """Columns of one result of a module that turns positions into angles."""

    call: int
    result: int
    start: int
    width: int


class RopeTables(NamedTuple):
    cos: Table
    sin: Table
    layout: str
    full_width: bool
    clockwise: bool


@dataclass(eq=False)
class Embed(Node):
    matrix: Weights


@dataclass(eq=False)
class Linear(Node):
    x: Slice
    matrix: Weights
    order: Tensor | None
    """The column of x that each stored column multiplies."""


@dataclass(eq=False)
class Normalize(Node):
    x: Slice
    norm: FusedNorm
    group_width: int
    """The features that are normalised together: the whole row, or a head."""


@dataclass(eq=False)
class Rotate(Node):
    x: Slice
    rotation: RopeTables
    head_dim: int


@dataclass(eq=False)
class Gate(Node):
    gate: Slice
    up: Slice
    activation: str


@dataclass(eq=False)
class Scale(Node):
    """`cap * tanh(x * scale / cap)`, or `x * scale` where `cap` is 0."""

    x: Slice
    scale: float
    cap: float


@dataclass(eq=False)
class Add(Node):
    earlier: Slice
    later: Slice


class Heads(NamedTuple):
    """How one layer attends. A `window` or a `cap` of 0 is none."""

    layer: int
    kv_heads: int
    head_dim: int
    window: int
    scale: float
    cap: float


@dataclass(eq=False)
class Attend(Node):
    q: Slice
    k: Slice
    v: Slice
    heads: Heads
