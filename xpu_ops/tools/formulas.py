"""The ops in plain PyTorch: the oracle on float64 inputs, and "eager PyTorch" on others. Never a fallback."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rope(x: Tensor, cos: Tensor, sin: Tensor, layout: str = "half") -> Tensor:
    """The tables are half-width, and broadcast against `x`."""
    pairs = cos.shape[-1]
    turning, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    x1, x2 = (
        (turning[..., :pairs], turning[..., pairs:]) if layout == "half" else (turning[..., 0::2], turning[..., 1::2])
    )
    y1, y2 = (x1 * cos - x2 * sin).to(x.dtype), (x2 * cos + x1 * sin).to(x.dtype)
    parts = [torch.stack((y1, y2), -1).flatten(-2)] if layout == "interleaved" else [y1, y2]
    parts += [rest] if rest.shape[-1] else []
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def rotate_full_width(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Llama's form, on [batch, heads, seq, dim] with tables of [batch, seq, dim]."""
    x1, x2 = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat((-x2, x1), -1) * sin[:, None]


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, form: str = "llama") -> Tensor:
    wide = _widened(x)
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if weight is None:
        return normed.to(x.dtype)
    if form == "llama":
        return weight * normed.to(x.dtype)
    return (normed * (weight.to(wide.dtype) + (form == "gemma"))).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, form: str = "llama") -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps, form), total


def glu(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    if activation == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


def tvd(
    p: Tensor,
    q: Tensor,
    labels: Tensor | None = None,
    *,
    reduction: str = "batchmean",
    ignore_index: int = -100,
    from_logits: bool = False,
) -> Tensor:
    dtype, rows = torch.promote_types(p.dtype, q.dtype), p.shape[:-1].numel()
    if from_logits:
        p, q = _widened(p).softmax(-1), _widened(q).softmax(-1)
    elements = (p - q).abs() / 2
    if labels is not None:
        kept = labels != ignore_index
        elements, rows = torch.where(kept[..., None], elements, 0), int(kept.sum())
    if reduction in ("none", "row"):
        return (elements if reduction == "none" else elements.sum(-1)).to(dtype)
    return (elements.sum() / max(1, {"sum": 1, "batchmean": rows, "mean": rows * p.shape[-1]}[reduction])).to(dtype)


def head_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None = None, softcap: float | None = None) -> Tensor:
    logits = F.linear(hidden, weight, bias)
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def linear_tvd(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    labels: Tensor | None = None,
    *,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    student_softcap: float | None = None,
    teacher_softcap: float | None = None,
    temperature: float = 1.0,
    **options: Any,
) -> Tensor:
    p = head_logits(student_hidden, student_weight, student_bias, student_softcap)
    q = head_logits(teacher_hidden, teacher_weight, teacher_bias, teacher_softcap).detach()
    tempered = (p, q) if temperature == 1 else (_widened(p) / temperature, _widened(q) / temperature)
    return tvd(*tempered, labels, from_logits=True, **options).to(torch.promote_types(p.dtype, q.dtype))


class Mismatch(Exception):
    """A result is further from its reference than is allowed."""


def as_list(outputs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def with_gradients(function: Callable[..., Any], inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
    """The function's outputs, then the gradient of each input."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = as_list(function(*leaves))
    grads = [grad.to(y) for grad, y in zip(grads, outputs, strict=True)]
    return [y.detach() for y in outputs] + list(torch.autograd.grad(outputs, leaves, grads))


def relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest |found - expected| / |expected| of the pairs, in the 2-norm. It is NaN if any element is."""
    errors = [
        (y.to(reference) - reference).norm() / reference.norm().clamp(min=1e-30)
        for y, reference in zip(found, expected, strict=True)
    ]
    return float(torch.stack(errors).max())


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
