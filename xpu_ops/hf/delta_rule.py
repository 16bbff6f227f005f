"""A recurrent layer on the kernels: its own code, with other functions under the names of its delta rule and conv."""

import functools
import inspect
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.operator import needs_grad
from ..ops.recurrent import causal_conv, delta_rule
from ..runtime.private import run_while_tracing
from .facts import Guard, guard_of
from .fallback import CHANGED, REFUSALS, warn_refused, warn_stock
from .forms import Form, Method
from .functions import namespace_of, under_hub, with_globals

# The kernel's name for each of transformers' activations that it has.
CONV_ACTIVATIONS = {None: "", "silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class GlobalFunction:
    """A function that a kernel stands in for."""

    name: str
    parameters: tuple[str, ...]
    helper: str | None = None
    """The global function through which the method calls it, if not directly."""


@dataclass(frozen=True)
class Recurrence(Form):
    op = "delta_rule"
    is_guarded = True
    method: str
    rules: tuple[GlobalFunction, ...]
    conv: GlobalFunction | None
    """That of prompts. A single token's stays stock."""

    def describe(self) -> str:
        return "gated, with its convolution" if self.conv else "gated"

    def methods(self, stock: type[nn.Module]) -> dict[str, Method]:
        return {self.method: _with_kernels(stock, self, guard_of(stock, self))}


def _with_kernels(stock: type[nn.Module], form: Recurrence, guard: Guard) -> Method:
    name, subject, holds = form.method, stock.__name__, guard.holds
    stock_method = getattr(stock, name)
    namespace = namespace_of(inspect.unwrap(stock_method))
    replacements = {rule.name: _on_kernel(_apply_rule, rule, namespace, subject) for rule in form.rules}
    if form.conv and form.conv.helper:
        replacements[form.conv.helper] = _through_helper(form.conv.helper, form.conv, namespace, subject)
    elif form.conv:
        replacements[form.conv.name] = _on_kernel(_apply_conv, form.conv, namespace, subject)
    copy, refresh_globals = with_globals(stock_method, replacements)

    @functools.wraps(stock_method)
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Gradient checkpointing's first pass may need no gradient, and must equal its second.
        if self.training:
            return getattr(stock, name)(self, *args, **kwargs)
        if getattr(stock, name) is not stock_method or not holds(self):
            warn_stock("delta_rule", subject, CHANGED)
            return getattr(stock, name)(self, *args, **kwargs)
        refresh_globals()
        return copy(self, *args, **kwargs)

    return method


def _through_helper(name: str, conv: GlobalFunction, namespace: object, subject: str) -> Method:
    """A function that runs a copy of the helper's current code, with the kernel in it.

    A patched class outlives its helper: `patch` may have accepted another since, with the same form.
    """
    state = SimpleNamespace(source=None, code=None)

    @run_while_tracing
    def refresh() -> None:
        source = getattr(namespace, name)
        if source is not state.source or state.helper.__code__ is not state.code:
            helper = under_hub(source)
            stand_in = _on_kernel(_apply_conv, conv, namespace_of(helper), subject)
            state.copy, state.refresh_globals = with_globals(helper, {conv.name: stand_in})
            state.helper, state.code, state.source = helper, helper.__code__, source
        state.refresh_globals()

    def call(*args: Any, **kwargs: Any) -> Any:
        refresh()
        return state.copy(*args, **kwargs)

    return call


def _on_kernel(apply: Method, function: GlobalFunction, namespace: object, subject: str) -> Method:
    """A function that is called as the one in `namespace` is. `apply` returns None where a gradient is needed."""
    name, parameters = function.name, function.parameters

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        given = {**{parameters[i]: args[i] for i in range(len(args))}, **kwargs}
        try:
            if (result := apply(given)) is not None:
                return result
        except REFUSALS as refusal:
            warn_refused("delta_rule", subject, refusal)
        return getattr(namespace, name)(*args, **kwargs)

    return stand_in


def _refuse_packed(given: dict[str, Any]) -> None:
    if given.get("cu_seqlens") is not None or given.get("seq_idx") is not None:
        raise ValueError("it does not keep packed sequences apart")


def _apply_rule(given: dict[str, Any]) -> tuple[Tensor, Tensor | None] | None:
    tensors = given["query"], given["key"], given["value"], given["g"], given["beta"], given.get("initial_state")
    if needs_grad(*tensors):
        return None
    _refuse_packed(given)
    y, state = delta_rule(*tensors, bool(given.get("use_qk_l2norm_in_kernel")))
    return y, state if given.get("output_final_state") else None


def _apply_conv(given: dict[str, Any]) -> Tensor | None:
    """x is [batch, channels, seq]. The result has its channels side by side, as the delta rule reads them."""
    x, weight, bias, activation = given["hidden_states"], given["weight"], given.get("bias"), given.get("activation")
    if needs_grad(x, weight, bias):
        return None
    _refuse_packed(given)
    if given.get("dilation", 1) != 1 or activation not in CONV_ACTIVATIONS:
        raise ValueError("its convolution has a dilation or an activation that the kernel lacks")
    if weight.dtype != x.dtype and torch.is_autocast_enabled(x.device.type):
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    return causal_conv(x.transpose(1, 2), weight, bias, CONV_ACTIVATIONS[activation]).transpose(1, 2)
