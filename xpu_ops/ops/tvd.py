"""Total variation distance loss."""

from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.library import kernels
from ..runtime.private import is_transformed
from .checks import (
    INDICES,
    check_choice,
    check_integer,
    check_number,
    check_rows,
    check_same_shape,
    check_tensor,
    shape_error,
)
from .operator import Launch, define, needs_grad

REDUCTIONS = ("batchmean", "mean", "sum", "row", "none")
TEMPERATURES = (1e-30, 1e30)  # the kernels hold the inverse in fp32


def tvd_loss(
    p: Tensor,
    q: Tensor,
    shift_labels: Tensor | None = None,
    *,
    reduction: str = "batchmean",
    ignore_index: int = -100,
    from_logits: bool = False,
    temperature: float = 1.0,
) -> Tensor:
    """Reduces `|p - q| / 2` over tensors of shape [..., V]. Rows whose label is `ignore_index` count as zero.

    With n rows kept, "batchmean" divides the sum by n and "mean" by n * V; "row" keeps each row's sum, and "none" the
    elements. `from_logits` first takes the softmax of each row of both, over `temperature`, without storing it.
    """
    check_rows("tvd_loss", "p", p)
    check_tensor("tvd_loss", "q", q)
    check_same_shape("tvd_loss", "q", q, p)
    check_choice("tvd_loss", "reduction", reduction, REDUCTIONS)
    ignore_index = check_integer("tvd_loss", "ignore_index", ignore_index)
    temperature = checked_temperature("tvd_loss", temperature, from_logits)
    if shift_labels is not None:
        check_tensor("tvd_loss", "shift_labels", shift_labels, INDICES)
        if shift_labels.shape != p.shape[:-1]:
            raise shape_error("tvd_loss", "shift_labels", str(list(p.shape[:-1])), shift_labels)
    for_backward = needs_grad(p, q) or is_transformed()  # a batched tensor hides that it requires grad
    return _tvd(p, q, shift_labels, reduction, ignore_index, bool(from_logits), temperature, for_backward)[0]


class TVDLoss(nn.Module):
    """`tvd_loss` as a module, with the signature of Liger's."""

    temperature = 1.0  # for pickles that have none

    def __init__(
        self,
        reduction: str = "batchmean",
        ignore_index: int = -100,
        *,
        from_logits: bool = False,
        temperature: float = 1.0,
    ) -> None:
        super().__init__()
        check_choice("TVDLoss", "reduction", reduction, REDUCTIONS)
        self.reduction, self.ignore_index, self.from_logits = reduction, ignore_index, from_logits
        self.temperature = checked_temperature("TVDLoss", temperature, from_logits)

    def forward(self, p: Tensor, q: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return tvd_loss(
            p,
            q,
            shift_labels,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            from_logits=self.from_logits,
            temperature=self.temperature,
        )

    def extra_repr(self) -> str:
        text = f"reduction={self.reduction!r}, ignore_index={self.ignore_index}, from_logits={self.from_logits}"
        return text if self.temperature == 1 else f"{text}, temperature={self.temperature}"


def checked_temperature(op: str, temperature: float, from_logits: bool) -> float:
    check_number(op, "temperature", temperature)
    lowest, highest = TEMPERATURES
    if not lowest <= temperature <= highest:
        raise ValueError(f"{op}: expected a temperature from {lowest} to {highest}, got {temperature}")
    if not from_logits and temperature != 1:
        raise ValueError(f"{op}: expected from_logits=True with a temperature of {temperature}, got probabilities")
    return float(temperature)


def _forward(
    launch: Launch,
    p: Tensor,
    q: Tensor,
    labels: Tensor | None,
    reduction: str,
    ignore_index: int,
    from_logits: bool,
    temperature: float,
    for_backward: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the loss, and for the backward each row's signs or softmax statistics and the reduction's divisor."""
    shape = p.shape if reduction == "none" else p.shape[:-1] if reduction == "row" else ()
    loss = p.new_empty(shape, dtype=p.dtype if p.dtype == q.dtype else torch.float32)
    kept = divisor = None
    if for_backward:
        width, dtype = (kernels.TVD_ROW_STATS, torch.float32) if from_logits else ((p.shape[-1] + 3) // 4, torch.uint8)
        kept = p.new_empty((*p.shape[:-1], width), dtype=dtype)
        divisor = None if reduction in ("none", "row") else p.new_empty((), dtype=torch.float32)
    if from_logits:
        launch("tvd_logits", p, q, labels, loss, kept, divisor, reduction, ignore_index, temperature)
    else:
        launch("tvd", p, q, labels, loss, kept, divisor, reduction, ignore_index)
    return loss, kept, divisor


def _gradient(
    launch: Launch,
    grad: Tensor,
    signs: Tensor,
    divisor: Tensor | None,
    length: int,
    dtype: torch.dtype,
    is_reduced: bool,
    for_q: bool,
) -> Tensor:
    """The kernels read what the forward kept as dense rows, and saved-tensor hooks may return it with any strides."""
    out = grad.new_empty((*signs.shape[:-1], length), dtype=dtype)
    launch("tvd_backward", grad, signs.contiguous(), divisor, out, is_reduced, for_q)
    return out


def _logit_gradients(
    launch: Launch,
    grad: Tensor,
    stats: Tensor,
    divisor: Tensor | None,
    p: Tensor,
    q: Tensor,
    labels: Tensor | None,
    is_reduced: bool,
    ignore_index: int,
    temperature: float,
    for_p: bool,
    for_q: bool,
) -> tuple[Tensor | None, Tensor | None]:
    p_grad, q_grad = p.new_empty(p.shape) if for_p else None, q.new_empty(q.shape) if for_q else None
    tensors = (grad, p, q, labels, stats.contiguous(), divisor, p_grad, q_grad)
    launch("tvd_logits_backward", *tensors, is_reduced, ignore_index, temperature)
    return p_grad, q_grad


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor | None, ...]) -> None:
    p, q, labels, ctx.reduction, ctx.ignore_index, ctx.from_logits, ctx.temperature, _ = inputs
    ctx.length, ctx.dtypes = p.shape[-1], (p.dtype, q.dtype)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[kept for kept in output[1:] if kept is not None])
    ctx.save_for_backward(*output[1:], *((p, q, labels) if ctx.from_logits else ()))


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    wanted, saved = ctx.needs_input_grad[:2], ctx.saved_tensors
    if grad is None:
        return ()
    if saved[0] is None:
        raise RuntimeError("tvd_loss: this graph was traced on inputs that needed no gradient; trace it again")
    grad, is_reduced = grad.unsqueeze(-1) if ctx.reduction == "row" else grad, ctx.reduction != "none"
    if ctx.from_logits:
        return _tvd_logits_backward(grad, *saved, is_reduced, ctx.ignore_index, ctx.temperature, *wanted)
    return tuple(
        _tvd_backward(grad, *saved, ctx.length, ctx.dtypes[side], is_reduced, side == 1) if wanted[side] else None
        for side in (0, 1)
    )


_tvd = define(
    "tvd(Tensor p, Tensor q, Tensor? labels, str reduction, int ignore_index, bool from_logits, "
    "float temperature, bool for_backward) -> (Tensor, Tensor?, Tensor?)",
    _forward,
    save=_save,
    backward=_backward,
)
_tvd_backward = define(
    "tvd_backward(Tensor grad, Tensor signs, Tensor? divisor, SymInt length, ScalarType dtype, bool is_reduced, "
    "bool for_q) -> Tensor",
    _gradient,
)
_tvd_logits_backward = define(
    "tvd_logits_backward(Tensor grad, Tensor stats, Tensor? divisor, Tensor p, Tensor q, Tensor? labels, "
    "bool is_reduced, int ignore_index, float temperature, bool for_p, bool for_q) -> (Tensor?, Tensor?)",
    _logit_gradients,
)
