"""A linear layer with its activation, gate and residual."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import matrix_units
from .checks import check_choice, check_rows, check_tensor, shape_error
from .glu import glu
from .low_bit import has_values
from .matmul import VECTOR_TOKENS, Epilogue, Weights, matmul
from .operator import Launch, define

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    up: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Returns `activation(linear(x, weight, bias)) * linear(x, up, up_bias) + residual`, of which parts may be None.

    Up to 8 tokens take our matmul, and more take torch's.
    """
    op = "fused_linear"
    check_rows(op, "x", x)
    check_tensor(op, "weight", weight, (x.dtype,))
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise shape_error(op, "weight", f"[outputs, {x.shape[-1]}]", weight)
    outputs = weight.shape[:1]
    for name, value, shape in (
        ("bias", bias, outputs),
        ("up", up, weight.shape),
        ("up_bias", up_bias, outputs),
        ("residual", residual, x.shape[:-1] + outputs),
    ):
        if value is not None:
            check_tensor(op, name, value, (x.dtype,))
            if value.shape != shape:
                raise shape_error(op, name, str(list(shape)), value)
    if activation is not None:
        check_choice(op, "activation", activation, _ACTIVATIONS)
    run = _fused_linear if x.shape[:-1].numel() <= VECTOR_TOKENS else _composed
    return run(x, weight, bias, up, up_bias, residual, activation or "")


def _composed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    up: Tensor | None,
    up_bias: Tensor | None,
    residual: Tensor | None,
    activation: str,
) -> Tensor:
    y = functional.linear(x, weight, bias)
    if up is not None:
        other = functional.linear(x, up, up_bias)
        y = glu(y, other, activation) if activation else y * other
    elif activation:
        y = _ACTIVATIONS[activation](y)
    return y if residual is None else y + residual


def _forward(
    launch: Launch,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    up: Tensor | None,
    up_bias: Tensor | None,
    residual: Tensor | None,
    activation: str,
) -> Tensor:
    rows, outputs = x.shape[:-1].numel(), weight.shape[0]
    y = x.new_empty((*x.shape[:-1], outputs))
    matrices = [Weights(w.contiguous(), bias=b) for w, b in ((weight, bias), (up, up_bias)) if w is not None]
    residual = None if residual is None else residual.reshape(rows, outputs)
    epilogue = Epilogue(activation, is_gated=up is not None, residual=residual)
    on_units = has_values(y) and rows > 1 and matrix_units.take(x, matrices[0])
    matmul(launch, x.reshape(rows, x.shape[-1]), matrices, y.view(rows, outputs), None, epilogue, on_units)
    return y


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.activation = inputs[-1]
    ctx.save_for_backward(*inputs[:-2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The kernel keeps no intermediate result, so the products are computed again."""
    x, weight, bias, up, up_bias = ctx.saved_tensors
    needs = ctx.needs_input_grad
    gate = functional.linear(x, weight, bias)
    gate_grad, up_grad = grad, None
    if up is not None:
        gate_grad = grad * functional.linear(x, up, up_bias)
        up_grad = grad * (_ACTIVATIONS[ctx.activation](gate) if ctx.activation else gate)
    if ctx.activation == "silu":
        gate_grad = torch.ops.aten.silu_backward(gate_grad, gate)
    elif ctx.activation:
        approximate = "tanh" if ctx.activation == "gelu_tanh" else "none"
        gate_grad = torch.ops.aten.gelu_backward(gate_grad, gate, approximate=approximate)

    def of_layer(y_grad: Tensor | None, for_weight: bool, for_bias: bool) -> tuple[Tensor | None, Tensor | None]:
        if y_grad is None:
            return None, None
        rows = x.shape[:-1].numel()
        y_grad = y_grad.reshape(rows, weight.shape[0])
        return y_grad.T @ x.reshape(rows, x.shape[-1]) if for_weight else None, y_grad.sum(0) if for_bias else None

    x_grad = gate_grad @ weight if up_grad is None else gate_grad @ weight + up_grad @ up
    return x_grad, *of_layer(gate_grad, *needs[1:3]), *of_layer(up_grad, *needs[3:5]), grad if needs[5] else None


_fused_linear = define(
    "fused_linear(Tensor x, Tensor weight, Tensor? bias, Tensor? up, Tensor? up_bias, Tensor? residual, str activation)"
    " -> Tensor",
    _forward,
    save=_save,
    backward=_backward,
)
