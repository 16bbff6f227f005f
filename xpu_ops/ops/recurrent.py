"""The ops of recurrent layers: a short causal convolution, and the gated delta rule. Neither has a derivative.

sycl/kernels/short_conv.cpp and delta_rule.cpp read the records' fields by name, and check shapes and dtypes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.library import kernels
from .checks import check_choice, check_tensor, shape_error
from .glu import ACTIVATIONS
from .operator import Launch, define

MAX_CONV_WIDTH: int = kernels.MAX_CONV_WIDTH
MIN_DELTA_DIM: int = kernels.MIN_DELTA_DIM
MAX_DELTA_DIM: int = kernels.MAX_DELTA_DIM


class Filter(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    activation: str = ""


class DeltaInputs(NamedTuple):
    k: Tensor
    v: Tensor
    decay: Tensor
    beta: Tensor
    normalizes: bool
    rate: Tensor | None = None
    bias: Tensor | None = None


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Convolves each channel of x, [batch, seq, channels], with its row of `weight`, after zeros."""
    check_tensor("causal_conv", "x", x)
    if x.ndim != 3:
        raise shape_error("causal_conv", "x", "[batch, seq, channels]", x)
    check_tensor("causal_conv", "weight", weight, (x.dtype,))
    if weight.ndim != 2 or weight.shape[0] != x.shape[2] or not 2 <= weight.shape[1] <= MAX_CONV_WIDTH:
        raise shape_error("causal_conv", "weight", f"[channels, 2 to {MAX_CONV_WIDTH}]", weight)
    if bias is not None:
        check_tensor("causal_conv", "bias", bias, (x.dtype,))
    check_choice("causal_conv", "activation", activation, ("", *ACTIVATIONS))
    return _causal_conv(x, weight, bias, activation)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None, normalizes: bool
) -> tuple[Tensor, Tensor]:
    """Returns the output, which has v's shape, and the fp32 state after the last token.

    q, k and v are [batch, seq, heads, dim]. `decay`, a logarithm, and `beta` are [batch, seq, v_heads]. `state` is
    [batch, v_heads, k_dim, v_dim], or None for zeros.
    """
    check_tensor("delta_rule", "q", q)
    for name, x in ("q", q), ("k", k), ("v", v):
        check_tensor("delta_rule", name, x, (q.dtype,))
        if x.ndim != 4 or not MIN_DELTA_DIM <= x.shape[3] <= MAX_DELTA_DIM:
            raise shape_error("delta_rule", name, f"[batch, seq, heads, {MIN_DELTA_DIM} to {MAX_DELTA_DIM}]", x)
    for name, x in ("decay", decay), ("beta", beta):
        check_tensor("delta_rule", name, x, (q.dtype, torch.float32))
        if x.shape != v.shape[:3]:
            raise shape_error("delta_rule", name, "[batch, seq, v_heads]", x)
    if state is not None:
        check_tensor("delta_rule", "state", state)
    return _delta_rule(q, k, v, decay, beta, state, normalizes)


def _convolve(launch: Launch, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    y = x.new_empty(x.shape)
    launch("causal_conv", x, y, Filter(weight.contiguous(), bias, activation))
    return y


def _recur(
    launch: Launch, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None, normalizes: bool
) -> tuple[Tensor, Tensor]:
    y = v.new_empty(v.shape)
    after = v.new_empty((v.shape[0], v.shape[2], k.shape[3], v.shape[3]), dtype=torch.float32)
    before = None if state is None else state.float().contiguous()
    launch("delta_rule", q, y, DeltaInputs(k, v, decay, beta, normalizes), before, after)
    return y, after


_causal_conv = define("causal_conv(Tensor x, Tensor weight, Tensor? bias, str activation) -> Tensor", _convolve)
_delta_rule = define(
    "delta_rule(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta, Tensor? state, bool normalizes)"
    " -> (Tensor, Tensor)",
    _recur,
)
