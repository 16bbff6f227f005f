"""The records that decode attention takes. sycl/kernels/attention.cpp reads their fields by name."""

from typing import NamedTuple

from torch import Tensor

from .matmul import FusedNorm


class Projections(NamedTuple):
    k: Tensor
    v: Tensor
    q_norm: FusedNorm | None = None
    k_norm: FusedNorm | None = None


class KvCache(NamedTuple):
    memory: Tensor
    first_token: int
    position: Tensor
    mask: Tensor | None = None


class Rope(NamedTuple):
    cos: Tensor
    sin: Tensor
    first_token: int
    layout: str
    full_width: bool
    clockwise: bool


class Scoring(NamedTuple):
    scale: float
    window: int = 0
    cap: float = 0.0
