"""RMS norms on the kernel."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..ops.operator import keep_formula
from ..ops.rms_norm import rms_norm
from ..runtime.private import parameters_of
from .facts import guard_of
from .fallback import CHANGED, REFUSALS, is_ordinary, warn_refused, warn_stock, with_warning
from .forms import Form, Method
from .functions import named_like
from .sharded import is_dtensor, sharded_rms_norm

# From the fp32 normalised rows, the weight and the input's dtype. The forms differ in where they round.
FORMULAS = {
    "llama": lambda normed, weight, dtype: normed.to(dtype) * weight,
    "olmo": lambda normed, weight, dtype: (normed * weight.float()).to(dtype),
    "gemma": lambda normed, weight, dtype: (normed * (weight.float() + 1)).to(dtype),
}


@dataclass(frozen=True)
class Norm(Form):
    op = "rms_norm"
    is_guarded = True
    form: str
    eps: str
    """The name of the attribute. It is read on every call, as the weight is."""
    weight: str | None
    unlike: tuple[tuple[torch.dtype, torch.dtype], ...] = ()
    """The dtypes of the input and the weight in which the module computes something else."""

    def describe(self) -> str:
        return f"{self.form} form" if self.weight else "no weight"

    def methods(self, stock: type[nn.Module]) -> dict[str, Method]:
        form, eps_name, weight_name, unlike = self.form, self.eps, self.weight, self.unlike
        subject, stock_forward, holds = stock.__name__, stock.forward, guard_of(stock, self).holds
        formula = with_warning("rms_norm", subject, plain_rms_norm)

        def on_kernel(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
            y = rms_norm(x, weight, eps, form=form)
            if y.requires_grad:
                keep_formula(y, formula, eps, form)
            return y

        def forward(self: nn.Module, x: Tensor) -> Tensor:
            if stock.forward is not stock_forward or not holds(self):
                warn_stock("rms_norm", subject, CHANGED)
                return stock.forward(self, x)
            eps = getattr(self, eps_name)
            weight = parameters_of(self).get(weight_name) if weight_name else None
            try:
                if type(weight) is nn.Parameter and not unlike:
                    return on_kernel(x, weight, eps)
                weight = getattr(self, weight_name) if weight_name else None
                if unlike and (x.dtype, getattr(weight, "dtype", x.dtype)) in unlike:
                    raise TypeError("its own code rounds otherwise in these dtypes")
                if is_dtensor(x):
                    if (normed := sharded_rms_norm(x, weight, eps, on_kernel)) is not None:
                        return normed
                elif not weight_name or is_ordinary(weight):
                    return on_kernel(x, weight, eps)
                warn_stock("rms_norm", subject, "it does not take this kind of weight, or these shards")
            except REFUSALS as refusal:
                warn_refused("rms_norm", subject, refusal)
            return stock_forward(self, x)

        return {"forward": named_like(forward, stock_forward)}


def plain_rms_norm(x: Tensor, weight: Tensor | None, eps: float, form: str) -> Tensor:
    normed = x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return normed.to(x.dtype) if weight is None else FORMULAS[form](normed, weight, x.dtype)
