"""Rules that make one node of a block of experts: its router's choice, both matmuls, the gate, and a shared expert."""

import math

from ...ops.expert_matmul import MAX_CHOSEN_EXPERTS, MAX_EXPERTS, ExpertGate
from ...ops.glu import ACTIVATIONS
from ...ops.matmul import Weights
from ..graph import (
    Experts,
    ExpertsDown,
    ExpertsUp,
    Gate,
    Gather,
    Linear,
    Map,
    Node,
    Reduce,
    Routing,
    Scale,
    SharedBranch,
    Softmax,
    TopK,
    View,
    changed,
    storage_of,
)
from .matching import Usage, either_way, for_each_row, has_axes, operands, own_weight, whole, with_number


def whole_experts(node: Node, usage: Usage) -> Node | None:
    if isinstance(node, ExpertsDown) and (found := _gate_of(node.h, node.index.size)):
        up, gate = found
        if up.index.is_same(node.index):
            choice = _routing(node.index, node.weights, usage) or (node.index, node.weights)
            return Experts(node.width, node.dtype, up.x, up.stack, gate, node.stack, choice)
    return None


def _gate_of(h: View, chosen: int) -> tuple[ExpertsUp, ExpertGate] | None:
    if (activated := whole(h, Map)) and activated.op in ACTIVATIONS and (up := whole(activated.operands[0], ExpertsUp)):
        return up, ExpertGate(activated.op, is_gated=False)
    if not (found := _gated(h)):
        return None
    gate, factor, form = found
    if (shifted := with_number(factor, "add")) is not None:
        factor, form = shifted[0], form._replace(up_shift=shifted[1])
    if (limited := with_number(gate, "min")) is not None:
        gate, limit = limited
        upper = with_number(factor, "min")
        lower = upper and with_number(upper[0], "max")
        if not (upper and lower and upper[1] == limit == -lower[1] and 0 < limit < math.inf):
            return None
        factor, form = lower[0], form._replace(limit=limit)
    if isinstance(gate.node, ExpertsUp) and factor.node is gate.node and gate.node.width == 2 * h.size:
        length = h.size // chosen
        for is_interleaved, step, start in (False, 1, length), (True, 2, 1):
            axes = (chosen, 2 * length), (length, step)
            if has_axes(gate, *axes) and has_axes(factor, *axes, offset=start):
                return gate.node, form._replace(is_interleaved=is_interleaved)
    return None


def _gated(h: View) -> tuple[View, View, ExpertGate] | None:
    """`activation(gate) * up`, where the activation may be `gate * sigmoid(alpha * gate)`."""
    if node := whole(h, Gate):
        return node.gate, node.up, ExpertGate(node.activation)
    for activated, up in either_way(h, "mul"):
        for gate, opening in either_way(activated, "mul"):
            if (inner := operands(opening, "sigmoid")) and isinstance(gate, View) and isinstance(up, View):
                scaled = whole(inner[0], Scale)
                source, alpha = (scaled.x, scaled.scale) if scaled and not scaled.cap else (inner[0], 1.0)
                if source.is_same(gate):
                    return gate, up, ExpertGate("silu", alpha=alpha)
    return None


def _routing(index: View, weights: View, usage: Usage) -> Routing | None:
    top = whole(index, TopK)
    if not top or top.x.size != top.x.shape[-1] or top.k > MAX_CHOSEN_EXPERTS or top.x.size > MAX_EXPERTS:
        return None

    def chosen_from(view: View | None) -> View | None:
        gather = whole(view, Gather)
        return gather.x if gather and gather.index.is_same(index) else None

    def is_top(view: View) -> bool:
        return bool((source := chosen_from(view)) and source.is_same(top.x))

    scales = None
    for rest, factor in either_way(weights, "mul"):
        if (scales := own_weight(chosen_from(factor), usage.dtype)) is not None:
            weights = rest
            break
    renormalizes = False
    if pair := operands(weights, "div"):
        total = whole(for_each_row(pair[1], top.k), Reduce)
        if not (total and total.op == "sum" and isinstance(pair[0], View) and total.x.is_same(pair[0])):
            return None
        weights, renormalizes = pair[0], True
    if (after := whole(weights, Softmax)) and after.x.shape[-1] == top.k and is_top(after.x):
        return Routing(top.x, top.k, True, scales)
    if (before := whole(top.x, Softmax)) and before.x.shape[-1] == top.x.size and is_top(weights):
        return Routing(before.x, top.k, renormalizes, scales)
    return None


def shared_expert(node: Node, usage: Usage) -> Node | None:
    """An MLP beside the experts rides along if it has their size, their gate and their form of weights."""
    for routed, beside in either_way(node, "add"):
        if not (experts := usage.only(routed, Experts)) or experts.shared or experts.up.is_transposed:
            continue
        weight = None
        for rest, factor in either_way(beside, "mul"):
            if opening := operands(for_each_row(factor, node.width), "sigmoid"):
                beside, weight = rest, opening[0]
        down = whole(beside, Linear)
        glu = whole(down.x, Gate) if down else None
        gate, up = (whole(glu.gate, Linear), whole(glu.up, Linear)) if glu else (None, None)
        if down and glu and gate and up and experts.gate == ExpertGate(glu.activation):
            is_alike = all(_is_stored_as(linear, experts.up.weights, 2) for linear in (gate, up))
            if (
                is_alike
                and _is_stored_as(down, experts.down.weights, 1)
                and all(x.x.is_same(experts.x) for x in (gate, up))
            ):
                return changed(experts, shared=SharedBranch(gate.matrix, up.matrix, down.matrix, weight))
    return None


def _is_stored_as(linear: Linear, stack: Weights, parts: int) -> bool:
    rows, columns = linear.matrix.weight.shape
    is_plain = linear.adapter is None and linear.order is None
    return (
        is_plain
        and storage_of(linear.matrix) == storage_of(stack)
        and stack.weight.shape[1:] == (parts * rows, columns)
    )
