"""Recognising the module in which transformers 5 keeps a layer's experts, and finding its weights."""

from typing import Any, TypeGuard

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..ops.expert_matmul import Stack
from ..ops.matmul import Weights
from ..runtime.private import EXPERTS_GATE, IS_EXPERT_PARALLEL
from ..weights.experts import LowBitExperts, bias_of, projections_of
from .fallback import is_ordinary

_FLAGS = ("has_gate", "has_bias", "is_transposed")
_DISPATCHER = "transformers.integrations.moe"  # whose `forward` stands for any that computes what the flags say


def is_experts(module: nn.Module) -> bool:
    return hasattr(type(module), EXPERTS_GATE) and all(flag in vars(module) for flag in _FLAGS)


def is_stack(module: nn.Module, key: str) -> bool:
    """Whether this parameter of the module is a projection of all its experts, in floating point."""
    return is_experts(module) and key in projections_of(module) and getattr(module, key).dim() == 3


def stack_obstacle(experts: nn.Module) -> str | None:
    """Why these experts' flags and weights do not say all that they compute."""
    forward = type(experts).forward
    if forward is not LowBitExperts.forward and getattr(forward, "__globals__", {}).get("__name__") != _DISPATCHER:
        return "it has code of its own"
    if getattr(experts, IS_EXPERT_PARALLEL, False):
        return "its experts are spread over processes"
    if parametrize.is_parametrized(experts):
        return "its weight is parametrized"
    return None


def stacks_of(module: nn.Module) -> tuple[Stack, Stack] | None:
    """The up and the down projection. None for any other module, and for experts that a kernel cannot follow."""
    if not is_experts(module) or stack_obstacle(module) or getattr(module, "has_post_expert_norm", False):
        return None
    up, down = (_stack_of(module, key) for key in projections_of(module))
    return (up, down) if up and down else None


def _stack_of(experts: Any, key: str) -> Stack | None:
    bias = bias_of(experts, key)
    if bias is not None and not _is_dense(bias, 2):
        return None
    if isinstance(experts, LowBitExperts) and (stack := experts.stacks().get(key)) is not None:
        return Stack(Weights(*stack.planes, bias, stack.bits, table=stack.table), False)
    weight = getattr(experts, key, None)
    return Stack(Weights(weight, bias=bias), experts.is_transposed) if _is_dense(weight, 3) else None


def _is_dense(weight: Any, rank: int) -> TypeGuard[Tensor]:
    return is_ordinary(weight) and weight.is_floating_point() and weight.dim() == rank and weight.is_contiguous()
