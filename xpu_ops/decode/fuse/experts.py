"""Steps for a block of experts."""

import torch

from ...ops.expert_matmul import Choice, ExpertGate, Router, SharedExpert
from ..graph import Experts, ExpertsDown, ExpertsUp, Node, Routing, View
from ..steps import OnUnits, Place
from .fuser import Ending, Fuser
from .matmuls import input_of


def ending_of(fuser: Fuser, node: Node) -> Ending | None:
    """How the experts' way down computes this node, if it does."""
    found = fuser.ending(node, lambda core: isinstance(core, (Experts, ExpertsDown)))
    return found if found and not found.cap and (found.core is node or fuser.stored_as(node) == fuser.dtype) else None


def lower(fuser: Fuser, node: Node) -> Place | None:
    if isinstance(node, ExpertsUp):  # whose gate is a row program's work
        h = Place.new(fuser.dtype, node.index.size, node.width // node.index.size)
        x, norm = input_of(fuser, node.x, bool(node.stack.weights.bits))
        choice = Choice._make((fuser.alone(node.index, torch.int32), Place.new(torch.float32, node.index.size)))
        gate = ExpertGate("", is_gated=False)
        fuser.add("experts_up", x, h, node.stack, choice, None, gate, norm, (), OnUnits.of(node.stack.weights))
        return h
    if not (ending := ending_of(fuser, node)):
        return None
    core, residual, shared = ending.core, ending.residual and fuser.dense(ending.residual), None
    if isinstance(core, ExpertsDown):
        stack, choice = core.stack, _given(fuser, core.index, core.weights)
        h = fuser.alone(core.h, fuser.dtype).shaped(core.index.size, core.h.size // core.index.size)
    else:
        stack, (h, choice) = core.down, _up(fuser, core)
        if branch := core.shared:
            shared = SharedExpert._make((branch.down, branch.weight and fuser.dense(branch.weight)))
    y = Place.new(fuser.dtype, node.width)
    fuser.add("experts_down", h, y, stack, choice, shared, ending.scale, residual, OnUnits.of(stack.weights))
    return y


def _given(fuser: Fuser, index: View, weights: View) -> Choice:
    return Choice._make((fuser.alone(index, torch.int32), fuser.alone(weights, torch.float32)))


def _up(fuser: Fuser, node: Experts) -> tuple[Place, Choice]:
    router = None
    if isinstance(routing := node.choice, Routing):
        chosen, logits = routing.k, fuser.dense(routing.logits, torch.float32, fuser.dtype)
        choice = Choice._make(Place.new(dtype, chosen) for dtype in (torch.int32, torch.float32))
        router = Router._make((logits, routing.renormalizes, routing.scales))
    else:
        chosen, choice = routing[0].size, _given(fuser, *routing)
    h = Place.new(fuser.dtype, chosen + bool(node.shared), node.up.outputs // (1 + node.gate.is_gated))
    x, norm = input_of(fuser, node.x, bool(node.up.weights.bits))
    shared = node.shared[:2] if node.shared else ()
    fuser.add("experts_up", x, h, node.up, choice, router, node.gate, norm, shared, OnUnits.of(node.up.weights))
    return h, choice
