"""The records of sycl/kernels/rowwise.cpp, which reads their fields by name."""

from typing import Any, NamedTuple

from torch import Tensor

from ...ops.matmul import FusedNorm


class RowNorm(NamedTuple):
    norm: FusedNorm | None
    centers: bool = False
    bias: Tensor | None = None


class Afterwards(NamedTuple):
    order: Tensor | None = None
    gate: Any = None
    scale: float = 1.0
    cap: float = 0.0
    residual: Any = None
    outer: float = 1.0
