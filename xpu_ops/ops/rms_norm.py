"""RMSNorm, alone or after a residual addition."""

from typing import Any

import torch
from torch import Tensor

from ..runtime import devices
from .checks import check_choice, check_number, check_rows, check_same_shape, check_tensor, shape_error
from .operator import Launch, can_write, define

FORMS = ("llama", "olmo", "gemma")


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, *, form: str = "llama") -> Tensor:
    """Normalises the last dimension of `x` in fp32, as n = x / sqrt(mean(x^2) + eps), and weights it.

    `form` says where the result is rounded to x's dtype: "llama" is `weight * round(n)`, in torch's promotion of the
    two dtypes; "olmo" is `round(weight * n)`; "gemma" is `round((1 + weight) * n)`. Without a weight it is `round(n)`.
    """
    weight = _checked("rms_norm", x, weight, eps, form)
    return _rms_norm(x, None, weight, float(eps), form)[0]


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, *, form: str = "llama"
) -> tuple[Tensor, Tensor]:
    """Returns `(rms_norm(x + residual, ...), x + residual)` from one launch."""
    check_tensor("add_rms_norm", "x", x)
    check_tensor("add_rms_norm", "residual", residual)
    check_same_shape("add_rms_norm", "residual", residual, x)
    if x.dtype != residual.dtype:
        x, residual = x.float(), residual.float()
    weight = _checked("add_rms_norm", x, weight, eps, form)
    return _rms_norm(x, residual, weight, float(eps), form)


def rms_norm_into_residual(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, form: str) -> Tensor:
    """`add_rms_norm` that leaves the sum in `residual`."""
    weight = _checked("add_rms_norm", x, weight, eps, form)
    if not (isinstance(residual, Tensor) and can_write(residual, x, weight)):
        normed, total = add_rms_norm(x, residual, weight, eps, form=form)
        residual.copy_(total)
        return normed
    normed = _allocate(x, weight, form)
    devices.launch("rms_norm", x, residual, weight, normed, residual, float(eps), form)
    torch.autograd.graph.increment_version(residual)
    return normed


def _allocate(x: Tensor, weight: Tensor | None, form: str) -> Tensor:
    dtype = weight.dtype if weight is not None and form == "llama" else None
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def _checked(op: str, x: Tensor, weight: Tensor | None, eps: float, form: str) -> Tensor | None:
    """Returns the weight as the kernel takes it: in x's dtype or fp32."""
    check_rows(op, "x", x)
    check_number(op, "eps", eps)
    check_choice(op, "form", form, FORMS)
    if weight is None:
        return None
    check_tensor(op, "weight", weight)
    if weight.shape != (x.shape[-1],):
        raise shape_error(op, "weight", f"[{x.shape[-1]}]", weight)
    return weight if weight.dtype == x.dtype else weight.float()


def _forward(
    launch: Launch, x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float, form: str
) -> tuple[Tensor, Tensor | None]:
    y = _allocate(x, weight, form)
    total = None if residual is None else torch.empty_like(x, memory_format=torch.contiguous_format)
    launch("rms_norm", x, residual, weight, y, total, eps, form)
    return y, total


def _gradients(
    launch: Launch,
    grad: Tensor,
    total_grad: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    form: str,
    for_weight: bool,
) -> tuple[Tensor, Tensor | None]:
    x_grad = x.new_empty(x.shape)
    weight_grad = weight.new_empty(weight.shape) if weight is not None and for_weight else None
    launch("rms_norm_backward", grad, total_grad, x, weight, x_grad, weight_grad, eps, form)
    return x_grad, weight_grad


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
    x, residual, weight, ctx.eps, ctx.form = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x if residual is None else output[1], weight)


def _backward(ctx: Any, grad: Tensor | None, total_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    x_grad, weight_grad = total_grad, None
    if grad is not None:
        for_weight = ctx.needs_input_grad[2]
        x_grad, weight_grad = _rms_norm_backward(grad, total_grad, *ctx.saved_tensors, ctx.eps, ctx.form, for_weight)
    return x_grad, x_grad if ctx.needs_input_grad[1] else None, weight_grad


_rms_norm = define(
    "rms_norm(Tensor x, Tensor? residual, Tensor? weight, float eps, str form) -> (Tensor, Tensor?)",
    _forward,
    save=_save,
    backward=_backward,
)
_rms_norm_backward = define(
    "rms_norm_backward(Tensor grad, Tensor? total_grad, Tensor x, Tensor? weight, float eps, str form, bool for_weight)"
    " -> (Tensor, Tensor?)",
    _gradients,
)
