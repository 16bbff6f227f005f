"""A layer's experts in low bits. transformers 5 keeps them in one module, with a 3-D parameter for each projection.

Such a parameter's name stays registered, with an empty tensor, so that PEFT's `target_parameters` finds it. The
attribute reads as the dequantised weights, which PEFT may parametrize.
"""

import copyreg
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops.embedding import embedding
from ..ops.experts import low_bit_experts
from ..runtime import private
from .form import LowBitStack
from .layers import forget_quantization
from .read_only import ReadOnlyWeight, refuse_change

# The child that holds each parameter's planes. PEFT would take a child called "down_proj" for a linear layer.
STACKS = {"gate_up_proj": "up_stack", "up_proj": "up_stack", "down_proj": "down_stack"}


def projections_of(experts: Any) -> tuple[str, str]:
    """The names of the two parameters."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def bias_of(experts: Any, key: str) -> Tensor | None:
    return getattr(experts, f"{key}_bias") if experts.has_bias else None


def _projection(key: str) -> property:
    def read(self: "LowBitExperts") -> Tensor:
        stack = self.stacks().get(key)
        if stack is None or key not in private.parameters_of(self):
            raise AttributeError(key)  # on which nn.Module looks among its parameters
        if torch.compiler.is_compiling():
            return stack.dequantize().mT if self.is_transposed else stack.dequantize()
        return ReadOnlyWeight.of(stack, self.is_transposed)

    return property(read)


class LowBitExperts(nn.Module):
    """It goes in below the stock class, whose name it takes. Either projection may be in floating point."""

    stock_class: type[nn.Module]
    is_transposed: bool
    gate_up_proj, up_proj, down_proj = _projection("gate_up_proj"), _projection("up_proj"), _projection("down_proj")

    def stacks(self) -> dict[str, LowBitStack]:
        """By the names of the parameters that they stand for."""
        children = private.children_of(self)
        return {key: children[STACKS[key]] for key in projections_of(self) if STACKS[key] in children}

    def describe_stacks(self) -> str:
        return " and ".join(dict.fromkeys(stack.extra_repr() for stack in self.stacks().values()))

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        """Takes x [tokens, K], and each token's experts and their weights, both [tokens, k]."""
        if not self.stacks():
            return super().forward(hidden_states, *routing, **named)
        # Families name the two differently.
        chosen, weights = *routing, *sorted(named.values(), key=torch.is_floating_point)
        up, down = projections_of(self)
        x, kind = hidden_states, hidden_states.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            x = x.to(torch.get_autocast_dtype(kind))
        experts, order = chosen.flatten().sort(stable=True)
        y = self._project(up, embedding(order // chosen.shape[1], x), experts)
        y = getattr(self, private.EXPERTS_GATE if self.has_gate else "act_fn")(y)
        y = self._project(down, y.to(x.dtype), experts)
        if getattr(self, "has_post_expert_norm", False):
            y = getattr(self, private.EXPERTS_NORM)(y, experts)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))
        y = embedding(places.view(chosen.shape), y)
        total = (weights[:, None] @ y)[:, 0] if weights.dtype == y.dtype else (weights[..., None] * y).sum(1)
        return total.to(hidden_states.dtype)

    def _project(self, key: str, x: Tensor, experts: Tensor) -> Tensor:
        stack, bias = self.stacks().get(key), bias_of(self, key)
        if stack is not None and key in private.parameters_of(self):
            return low_bit_experts(x, experts, *stack.planes, bias, stack.bits, stack.table)
        weight = getattr(self, key)  # in floating point, or parametrized
        runs = x.split(torch.bincount(experts, minlength=len(weight)).tolist())
        matrices = (weight.mT if self.is_transposed else weight).unbind()
        y = torch.cat([functional.linear(run, matrix) for run, matrix in zip(runs, matrices, strict=True)])
        return y if bias is None else y + embedding(experts, bias).to(y.dtype)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name in STACKS and (stack := self.stacks().get(name)) is not None:
            if not (isinstance(param, ReadOnlyWeight) and param.matrix is stack):
                refuse_change()
            param = _stand_in(stack)  # a parametrization has ended
        super().register_parameter(name, param)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *others: Any) -> None:
        """Each projection takes the form that the state dict has it in, so that nothing is rounded."""
        for key in projections_of(self):
            own, child = getattr(self, key), f"{prefix}{STACKS[key]}."
            planes = {name.removeprefix(child): x for name, x in state_dict.items() if name.startswith(child)}
            if key in self.stacks() and getattr(state_dict.get(prefix + key), "shape", None) == own.shape:
                _make_plain(self, key, torch.empty(own.shape, dtype=own.dtype, device=own.device), requires_grad=False)
            elif key not in self.stacks() and "codes" in planes:
                bits = planes["codes"].shape[-1] * 8 // own.shape[1 if self.is_transposed else 2]
                stack = LowBitStack(bits, **{name: x.to(own.device, copy=True) for name, x in planes.items()})
                make_experts_low_bit(self, key, stack.to(own.dtype))
        super()._load_from_state_dict(state_dict, prefix, *others)


def _stand_in(stack: LowBitStack) -> nn.Parameter:
    with torch.inference_mode(False):
        return nn.Parameter(torch.empty(0, dtype=stack.dtype, device=stack.codes.device), requires_grad=False)


class _ByStockClass(type):
    """pickle finds a class by its name, which leads to the stock one. Only a metaclass can tell it otherwise."""


def _reduce_class(cls: Any) -> Any:
    return _experts_class, (cls.stock_class,)


copyreg.pickle(_ByStockClass, _reduce_class)


@functools.cache
def _experts_class(stock: Any) -> Any:
    """Pickles name this function."""
    names = {"stock_class": stock, "__module__": stock.__module__, "__qualname__": stock.__qualname__}
    return _ByStockClass(stock.__name__, (LowBitExperts, stock), names)


def make_experts_low_bit(experts: nn.Module, key: str, stack: LowBitStack) -> None:
    experts.register_parameter(key, _stand_in(stack))
    experts.add_module(STACKS[key], stack.train(experts.training))
    if not isinstance(experts, LowBitExperts):
        stock: type = type(experts)
        experts.__class__ = _experts_class(stock)
    if all(parameter.dim() < 3 for parameter in experts.parameters(recurse=False)):
        forget_quantization(experts)


def make_experts_ordinary(experts: LowBitExperts, requires_grad: bool) -> None:
    for key in experts.stacks():
        _make_plain(experts, key, getattr(experts, key).read(), requires_grad)
    experts.__class__ = experts.stock_class  # type: ignore[assignment]


def _make_plain(experts: LowBitExperts, key: str, values: Tensor, requires_grad: bool) -> None:
    delattr(experts, STACKS[key])
    experts.register_parameter(key, nn.Parameter(values, requires_grad))
