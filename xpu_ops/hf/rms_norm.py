"""Recognising a module that is an RMS norm, and running it with the kernel."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..ops.rms_norm import rms_norm
from .fallback import REFUSALS, is_ordinary, warn_refused, warn_stock
from .forms import Form, Method, Unmatched
from .functions import named_like
from .probing import agree, attempt, noise, takes_one_input, tolerance, twin, wide_noise
from .sharded import is_dtensor, sharded_rms_norm

# From the fp32 normalised rows, the weight and the input's dtype. The forms differ in where they round.
_FORMULAS = {
    "llama": lambda normed, weight, dtype: normed.to(dtype) * weight,
    "olmo": lambda normed, weight, dtype: (normed * weight.float()).to(dtype),
    "gemma": lambda normed, weight, dtype: (normed * (weight.float() + 1)).to(dtype),
}
# (input, weight)
_DTYPES = ((torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32))
# A form that rounds elsewhere moves about a quarter of the bf16 results. Another order of summation moves almost none.
_SAME_BITS = 0.97
# For a norm that knows no width. A norm over groups of features fails on one of them.
_FREE_WIDTHS = (40, 384)


@dataclass(frozen=True)
class Norm(Form):
    op = "rms_norm"
    form: str
    eps: str
    """The name of the attribute. It is read on every call, as the weight is."""
    weight: str | None

    def describe(self) -> str:
        return f"{self.form} form" if self.weight else "no weight"

    def methods(self, stock: type[nn.Module]) -> dict[str, Method]:
        form, eps_name, weight_name = self.form, self.eps, self.weight
        subject, stock_forward = stock.__name__, stock.forward

        def forward(self: nn.Module, x: Tensor) -> Tensor:
            eps = getattr(self, eps_name)
            # `self.weight` would cost a failed look-up and then `Module.__getattr__`.
            weight = self._parameters.get(weight_name) if weight_name else None
            try:
                if type(weight) is nn.Parameter:
                    return rms_norm(x, weight, eps, form=form)
                weight = getattr(self, weight_name) if weight_name else None
                if is_dtensor(x):
                    if (normed := sharded_rms_norm(x, weight, eps, form)) is not None:
                        return normed
                elif weight is None or is_ordinary(weight):
                    return rms_norm(x, weight, eps, form=form)
                warn_stock("rms_norm", subject, "it does not take this kind of weight, or these shards")
            except REFUSALS as refusal:
                warn_refused("rms_norm", subject, refusal)
            return stock_forward(self, x)

        return {"forward": named_like(forward, stock_forward)}


def recognise(module: nn.Module) -> Norm | None:
    if any(True for _ in module.children()):
        return None
    try:
        return _probe(module)
    except Unmatched:
        if "norm" in type(module).__name__.lower():
            raise
        return None


def _probe(module: nn.Module) -> Norm:
    weights = dict(module.named_parameters(recurse=False))
    epsilons = [name for name, value in vars(module).items() if "eps" in name and isinstance(value, float)]
    if not epsilons:
        raise Unmatched("it has no epsilon attribute")
    if len(weights) > 1 or any(weight.ndim != 1 for weight in weights.values()):
        raise Unmatched("not an RMS norm with one vector of weights")
    if not takes_one_input(type(module).forward):
        raise Unmatched("it takes more than one input")
    weight_name = next(iter(weights), None)
    shape = weights[weight_name].shape if weight_name else getattr(module, "normalized_shape", None)
    widths = shape if isinstance(shape, tuple) else _FREE_WIDTHS
    if 0 in widths:
        raise Unmatched("its weight is empty, as under ZeRO stage 3")
    for form, eps in itertools.product(_FORMULAS, epsilons):
        norm = Norm(form, eps, weight_name)
        if all(_computes(module, norm, width) for width in widths):
            return norm
    raise Unmatched("not one of the three forms of RMS norm")


def _computes(module: nn.Module, norm: Norm, width: int) -> bool:
    # The second case shows that the attribute is the epsilon in use, and that training changes nothing.
    cases = ((False, getattr(module, norm.eps), (2, 5)), (True, 0.25, (2, 3, 2)))
    for (training, eps, rows), (dtype, weight_dtype) in itertools.product(cases, _DTYPES):
        copy = twin(module, training=training)
        setattr(copy, norm.eps, eps)
        copy._parameters.update(dict.fromkeys(module._parameters))
        weight = torch.ones(width, dtype=dtype)
        if norm.weight:
            weight = copy._parameters[norm.weight] = nn.Parameter(noise(width).to(weight_dtype))
        x = wide_noise(*rows, width).to(dtype)
        normed = x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
        expected = _FORMULAS[norm.form](normed, weight, dtype)
        got = attempt(copy.forward, x)
        if not agree(got, expected, tolerance(dtype)):
            return False
        if expected.dtype == torch.bfloat16 and (got == expected).float().mean() < _SAME_BITS:
            return False
    return True
