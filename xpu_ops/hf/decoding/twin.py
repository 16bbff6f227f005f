"""A copy of a model's modules whose weights are a tracer's stand-ins."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...decode import Unplannable
from ...decode.trace.layers import experts_down, experts_up
from ...decode.trace.tracer import Tracer
from ...decode.trace.values import address
from ...runtime import private
from ...weights.form import LowBitMatrix
from ..experts import is_experts, stack_obstacle, stacks_of
from .angles import AngleCall, watch
from .snapshot import MOST_SCALES


def twin_of(model: nn.Module, tracer: Tracer, calls: list[AngleCall]) -> Any:
    """Running it changes nothing of the model. `calls` gets those of its rotary modules."""
    blank = vars(nn.Module())
    containers = [name for name, value in blank.items() if isinstance(value, dict)]
    made: dict[int, Any] = {}

    def of_tensor(real: Tensor | None) -> Tensor | None:
        if real is None:
            return None
        if isinstance(real, nn.Parameter):
            return nn.Parameter(tracer.values.stand_in(real), requires_grad=False)
        if real.dim() <= 1 and real.is_floating_point() and real.numel() <= MOST_SCALES:  # frequencies and scales
            values = torch.ones_like(real, device="cpu") if real.is_meta else real.detach().to("cpu", copy=True)
            tracer.kept.add(address(values))
            return tracer.values.constant(values)
        return tracer.values.stand_in(real)

    def of_plane(real: Tensor | None) -> Tensor | None:
        return None if real is None else tracer.values.stand_in(real)

    def of_module(module: nn.Module | None) -> Any:
        if module is not None and id(module) not in made:
            twin = made[id(module)] = object.__new__(type(module))
            own = {name: copy.copy(x) if type(x) in (list, dict, set) else x for name, x in vars(module).items()}
            vars(twin).update(own, **{name: type(blank[name])() for name in containers})
            vars(twin).pop("forward", None)
            for read, convert in (
                (private.parameters_of, of_tensor),
                (private.buffers_of, of_plane if isinstance(module, LowBitMatrix) else of_tensor),
                (private.children_of, of_module),
            ):
                read(twin).update({name: convert(value) for name, value in read(module).items()})
            if is_experts(module):
                twin.forward = partial(_experts, tracer, module, twin)
            elif private.buffers_of(module) and not private.parameters_of(module) and not private.children_of(module):
                watch(module, twin, tracer, calls)
        return None if module is None else made[id(module)]

    return of_module(model)


def _experts(
    tracer: Tracer, real: nn.Module, twin: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """What each of transformers' implementations computes, around the module's own gate."""
    if not (stacks := stacks_of(real)):
        raise Unplannable(f"the plan cannot follow its experts: {stack_obstacle(real) or 'their form is unusual'}")
    up, down = stacks
    h = experts_up(tracer.values, hidden_states, top_k_index, up)
    h = getattr(twin, private.EXPERTS_GATE)(h) if twin.has_gate else twin.act_fn(h)
    return experts_down(tracer.values, h, top_k_index, top_k_weights, down, hidden_states.dtype)
