"""The records that decode attention takes. sycl/kernels/attention.cpp describes their fields."""

from typing import NamedTuple

from torch import Tensor

from ..runtime.library import kernels
from .matmul import FusedNorm


class Projections(NamedTuple):
    k: Tensor | None = None
    v: Tensor | None = None
    q_norm: FusedNorm | None = None
    k_norm: FusedNorm | None = None
    v_norm: FusedNorm | None = None
    gate: Tensor | None = None


class KvCache(NamedTuple):
    memory: Tensor
    starts: Tensor
    mask: Tensor | None = None


class Rope(NamedTuple):
    cos: Tensor
    sin: Tensor
    starts: Tensor
    layout: str
    full_width: bool
    clockwise: bool


class Scoring(NamedTuple):
    scale: float
    window: int = 0
    cap: float = 0.0
    sinks: Tensor | None = None


def partials_shape(tokens: int, heads: int, head_dim: int) -> tuple[int]:
    """The fp32 scratch for up to `tokens` tokens. The more tokens share it, the fewer KV splits each has."""
    return (max(tokens, kernels.KV_SPLITS_MERGED_AT_ONCE) * heads * (head_dim + kernels.KV_SPLIT_STATISTICS),)
