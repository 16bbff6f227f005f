"""The records of a decode step's two launches over a stack of experts. sycl/kernels/experts.cpp reads them by name.

    launch("experts_up", x, h, stack, choice, router, gate, norm, shared, on_units)
    launch("experts_down", h, y, stack, choice, shared_expert, scale, residual, on_units)

`x` is [tokens, K], and `h` is contiguous [tokens, k, I], or [tokens, k + 1, I] with a shared expert. `shared` holds
that expert's gate and up, or an ungated one's one matrix, or nothing. They are stored as the stack is, but never
transposed. The router, the norm, the shared expert and the residual may be None.

With `on_units`, which `matrix_units.serve` decides, enough tokens are sorted by expert and take several launches.
"""

import math
from typing import NamedTuple

from torch import Tensor

from ..runtime.library import kernels
from .matmul import Weights

MAX_EXPERT_TOKENS: int = kernels.MAX_EXPERT_TOKENS
MAX_EXPERTS: int = kernels.MAX_EXPERTS  # that a router may choose from
MAX_CHOSEN_EXPERTS: int = kernels.MAX_CHOSEN_EXPERTS


class Stack(NamedTuple):
    """Every expert's matrix: each plane of `weights`, and the bias, has a leading axis of experts."""

    weights: Weights
    is_transposed: bool = False
    """Whether dense weights are stored [E, K, N]."""

    @property
    def outputs(self) -> int:
        return self.weights.weight.shape[2 if self.is_transposed else 1]


class Choice(NamedTuple):
    """Each token's experts, as contiguous int32 and fp32 [tokens, k]. An index out of range has the weight 0."""

    indices: Tensor
    weights: Tensor


class Router(NamedTuple):
    """Has `experts_up` write the choice: the k largest logits in falling order, and of equal ones the lower index."""

    logits: Tensor
    """[tokens, E], in the input's dtype or fp32. NaN counts as the largest."""
    renormalizes: bool = True
    """Whether the weights are the softmax over the chosen experts, and not over all of them."""
    scales: Tensor | None = None
    """[E], in the input's dtype. They multiply the weights."""


class ExpertGate(NamedTuple):
    """`activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_shift)`, or ungated the activation of each row."""

    activation: str
    """The empty name is none."""
    is_gated: bool = True
    is_interleaved: bool = False
    """Whether the rows of gate and up alternate. Otherwise the gate's come first."""
    limit: float = math.inf
    alpha: float = 1.0
    """silu is `g * sigmoid(alpha * g)`."""
    up_shift: float = 0.0


class SharedExpert(NamedTuple):
    """The way down of an expert that every token takes, with the weight `sigmoid(gate)`, or 1."""

    weights: Weights
    gate: Tensor | None = None
    """[tokens, 1], in the input's dtype."""
