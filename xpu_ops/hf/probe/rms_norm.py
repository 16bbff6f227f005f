"""Recognising a module that is an RMS norm."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...ops.checks import FLOATS
from ..facts import Facts
from ..forms import Unmatched
from ..rms_norm import FORMULAS, Norm, plain_rms_norm
from .probing import agree, noise, takes_one_input, tolerance, wide_noise
from .proxies import Number, Proxy
from .watcher import CodeWatcher

# (input, weight). A norm must have its form in the first three. In others it may differ, as T5's does.
_DTYPES = ((torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32))
_OTHER_DTYPES = tuple(pair for pair in itertools.product(FLOATS, FLOATS) if pair not in _DTYPES)
# A form that rounds elsewhere moves about a quarter of the 16-bit results. Another order of sums moves almost none.
_SAME_BITS = 0.97
# For a norm that knows no width. A norm over groups of features fails on one of them.
_FREE_WIDTHS = (40, 384)


def recognize(module: nn.Module, facts: Facts) -> Norm | None:
    name = type(module).__name__.lower()
    if any(True for _ in module.children()):
        if name.endswith(("rmsnorm", "layernorm")):
            raise Unmatched("it has child modules")
        return None
    try:
        return _probe(module, CodeWatcher(facts))
    except Unmatched:
        if "norm" in name:
            raise
        return None


def _probe(module: nn.Module, watcher: CodeWatcher) -> Norm:
    weights = dict(module.named_parameters(recurse=False))
    epsilons = [name for name, value in vars(module).items() if "eps" in name and isinstance(value, float)]
    if not epsilons:
        is_unset = vars(module).get("eps", 0) is None
        raise Unmatched("its eps is None, and so depends on the dtype" if is_unset else "it has no epsilon attribute")
    if len(weights) > 1 or any(weight.ndim != 1 for weight in weights.values()):
        raise Unmatched("not an RMS norm with one vector of weights")
    if not takes_one_input(type(module).forward):
        raise Unmatched("it takes more than one input")
    weight_name = next(iter(weights), None)
    shape = weights[weight_name].shape if weight_name else getattr(module, "normalized_shape", None)
    widths = shape if isinstance(shape, tuple) else _FREE_WIDTHS
    if 0 in widths:
        raise Unmatched("its weight is empty, as under ZeRO stage 3")
    for form, eps in itertools.product(FORMULAS, epsilons):
        norm = Norm(form, eps, weight_name)
        if all(_computes(module, watcher, norm, widths, *pair) for pair in _DTYPES):
            unlike = tuple(pair for pair in _OTHER_DTYPES if not _computes(module, watcher, norm, widths, *pair))
            return replace(norm, unlike=unlike)
    raise Unmatched("not one of the three forms of RMS norm")


def _computes(
    module: nn.Module,
    watcher: CodeWatcher,
    norm: Norm,
    widths: Iterable[int],
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
) -> bool:
    # The second case shows that the attribute is the epsilon in use, and that training changes nothing.
    cases = ((False, 1e-6, (2, 5)), (True, 0.25, (2, 3, 2)))
    for (training, eps, rows), width in itertools.product(cases, widths):
        answers: dict[str, Any] = {"training": training, norm.eps: Proxy(Number(eps, norm.eps))}
        weight = None
        if norm.weight:
            weight = answers[norm.weight] = noise(width).to(weight_dtype)
        x = wide_noise(*rows, width, dtype=dtype)
        expected = plain_rms_norm(x, weight, eps, norm.form)
        got = watcher.run(type(module).forward, watcher.module(module, answers), x)
        if not agree(got, expected, tolerance(dtype)):
            return False
        if expected.dtype != torch.float32 and (got == expected).float().mean() < _SAME_BITS:
            return False
    return True
