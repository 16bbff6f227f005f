"""Matmuls of up to 128 tokens, with what comes before and after them.

The records are those of sycl/kernels/matmul.cpp and sycl/matmul/weights.hpp, which read their fields by name.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..runtime.library import kernels
from .operator import Launch

MAX_TOKENS: int = kernels.MAX_TOKENS
VECTOR_TOKENS: int = kernels.VECTOR_TOKENS  # that share one read of the weights, without matrix units
MAX_ADAPTER_RANK: int = kernels.MAX_ADAPTER_RANK
# Of the entry point `thin_matmul`.
MAX_THIN_TOKENS: int = kernels.MAX_THIN_TOKENS
MAX_THIN_MATRICES: int = kernels.MAX_THIN_MATRICES


class Adapter(NamedTuple):
    """LoRA's second half. It adds `scale * weight[n] . inputs[t]` to its matrix's output, as a bias would be added."""

    weight: Tensor
    """Contiguous [N, rank], in fp32 or the input's dtype."""
    inputs: Tensor
    """fp32 [tokens, rank], with any token stride: the products with LoRA's first matrix."""
    scale: float


class Weights(NamedTuple):
    """Contiguous weights [N, K] in the input's dtype, or, with `bits`, the planes of the low-bit form."""

    weight: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    offsets: Tensor | None = None
    bias: Tensor | None = None
    bits: int = 0
    adapter: Adapter | None = None
    table: Tensor | None = None
    """Those of a launch's matrices must be equal: it reads only the first."""


class FusedNorm(NamedTuple):
    """An RMS norm that multiplies by `gain + shift`."""

    gain: Tensor | None
    eps: float
    shift: float = 0.0


class Epilogue(NamedTuple):
    """`residual + cap * tanh(scale * activation(y) / cap)`. A `cap` of 0 is none."""

    activation: str = ""
    is_gated: bool = False
    """Whether there are two matrices, and the second's result multiplies the first's after the activation."""
    scale: float = 1.0
    cap: float = 0.0
    residual: Tensor | None = None


def matmul(
    launch: Launch,
    x: Tensor,
    matrices: Sequence[Weights],
    y: Tensor,
    norm: FusedNorm | None = None,
    epilogue: Epilogue | None = None,
    on_units: bool = False,
) -> Any:
    """Writes the products of `x` [tokens, K] with up to three matrices, which are stored alike, side by side to `y`.

    `on_units` is what `matrix_units.serve` says of them.
    """
    if matrices[0].bits and (x.storage_offset() | x.stride(0)) * x.element_size() % kernels.PACK_BYTES:
        x = x.new_empty(x.shape).copy_(x)
    return launch("matmul", x, y, tuple(matrices), norm, epilogue, on_units)
