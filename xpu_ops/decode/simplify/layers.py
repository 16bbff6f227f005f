"""Rules that hand a heavy node the small ops around it, where its kernel can compute them."""

import torch

from ...ops.glu import ACTIVATIONS
from ...ops.matmul import MAX_ADAPTER_RANK
from ..graph import Attend, DeltaRule, Linear, LowRank, Map, Node, Scale, ShortConv, View, changed
from .matching import Usage, either_way, operands, own_weight, uncopied, whole


def _adapter(node: Node, usage: Usage) -> Node | None:
    """LoRA's `base(x) + scale * b(a(x))`."""
    for result, update in either_way(node, "add"):
        scaled = whole(update, Scale)
        update, scale = (scaled.x, scaled.scale) if scaled and not scaled.cap else (update, 1.0)
        base, b = usage.only(result, Linear), whole(update, Linear)
        a = whole(b.x, Linear) if b and _is_plain(b, usage) and b.matrix.bias is None else None
        if not (base and b and a and _is_plain(a, usage) and a.x.is_same(base.x) and a.width <= MAX_ADAPTER_RANK):
            continue
        if not base.adapter and (base.matrix.bits or base.matrix.weight.dtype == usage.dtype):
            return changed(base, adapter=LowRank(b.matrix.weight, b.x, scale))
    return None


def _is_plain(linear: Linear, usage: Usage) -> bool:
    return not linear.adapter and linear.matrix.weight.dtype in (usage.dtype, torch.float32)


def _attention_gate(node: Node, usage: Usage) -> Node | None:
    for result, factor in either_way(node, "mul"):
        if (attend := usage.only(result, Attend)) and not attend.gate and (gate := operands(factor, "sigmoid")):
            return changed(attend, gate=uncopied(gate[0]))
    return None


def _activated_conv(node: Node, usage: Usage) -> Node | None:
    if isinstance(node, Map) and node.op in ACTIVATIONS and (conv := usage.only(node.operands[0], ShortConv)):
        return None if conv.activation else changed(conv, activation=node.op)
    return None


def _delta_gates(node: Node, usage: Usage) -> Node | None:
    """`-exp(rate) * softplus(a + bias)` and `sigmoid(b)`."""
    if not (isinstance(node, DeltaRule) and node.rate is None and (beta := operands(node.beta, "sigmoid"))):
        return None
    for factor, softened in either_way(node.decay, "mul"):
        negated, inner = whole(factor, Scale), operands(softened, "softplus")
        rates = operands(negated.x, "exp") if negated and (negated.scale, negated.cap) == (-1, 0) else ()
        if rates and inner and (rate := own_weight(rates[0], usage.dtype, torch.float32)) is not None:
            for decay, addend in either_way(inner[0], "add"):
                if isinstance(decay, View) and (bias := own_weight(addend, usage.dtype, torch.float32)) is not None:
                    return changed(node, decay=decay, beta=beta[0], rate=rate, bias=bias)
    return None


def _shared_delta_heads(node: Node, _: Usage) -> Node | None:
    """The kernel itself gives neighbouring heads of v the same q and k."""
    if not isinstance(node, DeltaRule):
        return None
    q, k = (_unrepeated(x) for x in (node.q, node.k))
    return changed(node, q=q, k=k) if q and k and q.shape == k.shape else None


def _unrepeated(heads: View) -> View | None:
    source, length = uncopied(heads), heads.shape[-1]
    match source.axes:
        case [*outer, (_, 0), (size, 1)] if size == length and len(outer) <= 1 and source is not heads:
            count, step = outer[0] if outer else (1, length)
            return View(source.node, source.offset, (count, length), (step, 1))
    return None


RULES = (_adapter, _attention_gate, _activated_conv, _delta_gates, _shared_delta_heads)
