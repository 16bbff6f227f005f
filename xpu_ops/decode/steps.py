"""The calls of kernels that a decode step is fused into. Each writes one new buffer, `y`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from ..ops.attention import KvCache, Projections, Rope, Scoring
from ..ops.matmul import Epilogue, FusedNorm, Weights, matmul
from ..ops.operator import Launch
from .cache import LayerCache
from .graph import Heads, RopeTables, Table


class BufferSlice(NamedTuple):
    """Columns of the buffer that step number `step` writes."""

    step: int
    start: int
    width: int


class Context(NamedTuple):
    """What attention reads besides its own token. It moves between calls of `generate`, and when the cache grows."""

    caches: Sequence[LayerCache]
    mask: Tensor | None
    """uint8 [batch, tokens]. Later tokens are all seen."""
    tables: dict[Table, Tensor]
    """fp32 [batch, tokens, width], from the token `first_angle`. One token's table serves every token."""
    first_angle: int


Read = Callable[[BufferSlice | None], Any]  # gives a place's tensor


@dataclass
class Step:
    width: int
    launches: ClassVar[int] = 1

    def places(self) -> list[BufferSlice]:
        return [value for field in fields(self) if isinstance(value := getattr(self, field.name), BufferSlice)]

    def record(self, launch: Launch, read: Read, y: Tensor) -> None:
        raise NotImplementedError


@dataclass
class EmbeddingStep(Step):
    matrix: Weights

    def record_for(self, launch: Launch, tokens: Tensor, y: Tensor) -> None:
        weight, scales, zeros, offsets, _, bits = self.matrix
        if bits:
            launch("dequantize", weight, scales, zeros, offsets, tokens, y, bits)
        else:
            launch("embedding", weight, tokens, y, 0, len(weight), 1.0)


@dataclass
class MatmulStep(Step):
    x: BufferSlice
    matrices: Sequence[Weights]
    norm: FusedNorm | None = None
    activation: str = ""
    """With one, the second matrix is the gate's `up`."""
    scale: float = 1.0
    cap: float = 0.0
    residual: BufferSlice | None = None

    def record(self, launch: Launch, read: Read, y: Tensor) -> None:
        epilogue = Epilogue(self.activation, bool(self.activation), self.scale, self.cap, read(self.residual))
        matmul(launch, read(self.x), self.matrices, y, self.norm, epilogue)


@dataclass
class RowwiseStep(Step):
    x: BufferSlice
    norm: FusedNorm | None = None
    order: Tensor | None = None
    scale: float = 1.0
    cap: float = 0.0
    residual: BufferSlice | None = None

    def record(self, launch: Launch, read: Read, y: Tensor) -> None:
        launch("rowwise", read(self.x), y, self.norm, self.order, self.scale, self.cap, read(self.residual))


@dataclass
class GluStep(Step):
    gate: BufferSlice
    up: BufferSlice
    activation: str

    def record(self, launch: Launch, read: Read, y: Tensor) -> None:
        launch("glu", read(self.gate), read(self.up), y, self.activation)


@dataclass
class AttentionStep(Step):
    q: BufferSlice
    k: BufferSlice
    v: BufferSlice
    heads: Heads
    q_norm: FusedNorm | None
    k_norm: FusedNorm | None
    rotation: RopeTables | None
    launches: ClassVar[int] = 2

    def arguments(
        self, qkvy: Sequence[Tensor], position: Tensor, partials: Tensor, context: Context
    ) -> tuple[Any, ...]:
        """Of the entry point `attention`."""
        (q, k, v, y), heads, cache, rope = qkvy, self.heads, context.caches[self.heads.layer], None
        if turn := self.rotation:
            cos, sin = context.tables[turn.cos], context.tables[turn.sin]
            rope = Rope(cos, sin, context.first_angle, turn.layout, turn.full_width, turn.clockwise)
        kv = KvCache(cache.memory, cache.first_token, position, context.mask)
        scoring = Scoring(heads.scale, heads.window, heads.cap)
        return q, y, Projections(k, v, self.q_norm, self.k_norm), kv, rope, scoring, partials
