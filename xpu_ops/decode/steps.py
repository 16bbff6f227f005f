"""The calls of kernels that a decode step is fused into, with placeholders for the memory that a plan supplies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.matmul import Weights
from ..ops.tokens import Tokens
from .graph import StateKey, View, dense_strides


@dataclass(eq=False)
class Buffer:
    """A row of `width` numbers for each token."""

    width: int
    dtype: torch.dtype
    is_picked: bool = False
    """Whether only the tokens whose logits are wanted have one."""


IDS = Buffer(1, torch.int64)
PICKS = Buffer(1, torch.int32, is_picked=True)


class Place(NamedTuple):
    """A part of each row of a buffer. It becomes a tensor whose first axis is the tokens."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def new(cls, dtype: torch.dtype, *shape: int) -> "Place":
        strides = dense_strides(shape)
        return cls(Buffer(shape[0] * strides[0], dtype), 0, shape, strides)

    def part(self, view: View) -> "Place":
        """Where the view's numbers are, if its node is here."""
        return Place(self.buffer, self.offset + view.offset, view.shape, view.strides)

    def shaped(self, *shape: int) -> "Place":
        """For a dense place."""
        return self._replace(shape=shape, strides=dense_strides(shape))


class Constant(NamedTuple):
    """A tensor on the CPU, of which the plan keeps a copy on its device."""

    tensor: Tensor


class Partials(NamedTuple):
    """Attention's scratch, for heads of this shape."""

    heads: int
    head_dim: int


class OnUnits(NamedTuple):
    """Whether matrix units may multiply by weights that are stored so."""

    bits: int
    has_table: bool
    is_stack: bool

    @classmethod
    def of(cls, weights: Weights) -> "OnUnits":
        return cls(weights.bits, weights.table is not None, weights.weight.dim() == 3)


class Context(NamedTuple):
    """What a step reads of its slots. It moves between calls of `generate`, and when a KV cache grows."""

    states: Mapping[StateKey, Any]
    mask: Tensor | None
    """uint8 [slots, positions]. Later positions are all seen."""
    angles: Mapping[tuple[int, int], Tensor]
    """fp32 [rows, width] for the call and the result that an `Angles` names."""
    angle_starts: Tensor
    """int32 [slots]. The position p of slot s takes the row `angle_starts[s] + p`."""
    id_shifts: Tensor
    """int32 [slots, 1]: the model's position id, less the position."""


class Given(NamedTuple):
    """An argument that follows from the context and the step's tokens. Its call is recorded anew when they move."""

    read: Callable[[Context, Tokens], Any]


TOKENS = Given(lambda _, tokens: tokens)
ANGLE_STARTS = Given(lambda context, _: context.angle_starts)


class Step(NamedTuple):
    entry: str
    arguments: tuple[Any, ...]
    launches: int = 1
