"""Rules that find scales, norms, gates and rotations in the small ops that spell them out."""

from ...ops.glu import ACTIVATIONS
from ...ops.matmul import FusedNorm
from ..graph import Angles, Concat, Gate, Map, Node, Normalize, RopeTables, Rotate, Scale, View, changed
from .matching import (
    Usage,
    averaged,
    either_way,
    for_each_column,
    for_each_row,
    operands,
    own_weight,
    whole,
    with_number,
)


def _repeated(node: Node, usage: Usage) -> Node | None:
    """A norm may take the mean off twice: for the variance, and for its result."""
    if pair := operands(node, "sub"):
        first = usage.maps.setdefault(("sub", node.dtype, *pair), node)
        return None if first is node else first
    return None


def _scale(node: Node, usage: Usage) -> Node | None:
    is_rounded = any(operands(user, "floor", "trunc") for user in usage.users[node])  # 41 * (1 / 41) is less than 1
    match with_number(node, "mul"), operands(node, "div"), operands(node, "tanh"):
        case (x, factor), _, _:
            return Scale(node.width, node.dtype, x, factor)
        case _, (View() as x, float() as divisor), _ if divisor and not is_rounded:
            return Scale(node.width, node.dtype, x, 1 / divisor)
        case _, _, (View() as x,):
            return Scale(node.width, node.dtype, x, 1.0, 1.0)
    return None


def _merged_scales(node: Node, _: Usage) -> Node | None:
    if not isinstance(node, Scale):
        return None
    if node.scale == 1 and not node.cap and node.x.is_whole and node.x.node.dtype.is_floating_point:
        return node.x.node
    if inner := whole(node.x, Scale):
        if not inner.cap:
            return changed(node, x=inner.x, scale=inner.scale * node.scale)
        if not node.cap and node.scale > 0:
            return changed(node, x=inner.x, scale=inner.scale * node.scale, cap=inner.cap * node.scale)
    return None


def _rms_norm(node: Node, _: Usage) -> Node | None:
    for x, factor in either_way(node, "mul"):
        root = operands(for_each_row(factor, x.shape[-1]), "rsqrt") if isinstance(x, View) and x.shape else ()
        mean, eps = (root and with_number(root[0], "add")) or (None, -1.0)
        squares = averaged(mean)
        pair = operands(squares, "mul") if squares and squares.shape[-1] == x.shape[-1] else ()
        if eps >= 0 and pair and all(isinstance(y, View) and y.is_same(x) for y in pair):
            return Normalize(node.width, node.dtype, x, FusedNorm(None, eps))
    return None


def _centered(node: Node, _: Usage) -> Node | None:
    if isinstance(node, Normalize) and not node.centers and (pair := operands(node.x, "sub")):
        x, length = pair[0], node.x.shape[-1]
        rows = averaged(for_each_row(pair[1], length))
        if rows and isinstance(x, View) and rows.is_same(x) and rows.shape[-1] == length:
            return changed(node, x=rows, centers=True)
    return None


def _gain(node: Node, usage: Usage) -> Node | None:
    for x, factor in either_way(node, "mul"):
        if (norm := whole(x, Normalize)) and norm.norm.gain is None and norm.bias is None:
            gains = for_each_column(factor, norm.x.shape[-1])
            gains, shift = with_number(gains, "add") or (gains, 0.0)
            if (gain := own_weight(gains, usage.dtype)) is not None:
                return changed(norm, dtype=node.dtype, norm=FusedNorm(gain, norm.norm.eps, shift))
    return None


def _bias(node: Node, usage: Usage) -> Node | None:
    for x, addend in either_way(node, "add"):
        norm = whole(x, Normalize)
        bias = own_weight(for_each_column(addend, norm.x.shape[-1]), usage.dtype) if norm else None
        if norm and norm.bias is None and bias is not None:
            return changed(norm, dtype=node.dtype, bias=bias)
    return None


def _gate(node: Node, _: Usage) -> Node | None:
    for activated, up in either_way(node, "mul"):
        if isinstance(up, View) and (gate := operands(activated, *ACTIVATIONS)) and gate[0].shape == up.shape:
            return Gate(node.width, node.dtype, gate[0], up, activated.node.op)
    return None


def _rotation(node: Node, _: Usage) -> Node | None:
    """`x * cos + cat(-x2, x1) * sin`, for the halves of each head."""
    for straight, crossed in either_way(node, "add"):
        for x, cos in either_way(straight, "mul"):
            for swapped, sin in either_way(crossed, "mul"):
                if isinstance(x, View) and _swaps_halves(whole(swapped, Concat), x):
                    cosines, sines = (for_each_column(table, x.shape[-1]) for table in (cos, sin))
                    if cosines and sines and whole(cosines, Angles) and whole(sines, Angles):
                        return Rotate(node.width, node.dtype, x, RopeTables(cosines, sines, "half", True, False))
    return None


def _scaled_rotation(node: Node, _: Usage) -> Node | None:
    """A factor for the whole token may come first, so that attention still does the rotation."""
    for rotated, factor in either_way(node, "mul"):
        if (rotation := whole(rotated, Rotate)) and for_each_row(factor, node.width):
            shape = rotation.x.shape
            spread = factor._replace(shape=shape, strides=(0,) * len(shape))
            return changed(rotation, x=View.of(Map(node.width, node.dtype, "mul", (rotation.x, spread)), shape))
    return None


def _swaps_halves(joined: Concat | None, x: View) -> bool:
    if not joined or len(joined.parts) != 2 or joined.axis != len(x.shape) - 1 or x.shape[-1] % 2:
        return False
    negated, half = whole(joined.parts[0], Scale), x.shape[-1] // 2
    first = x._replace(shape=(*x.shape[:-1], half))
    second = first._replace(offset=x.offset + half * x.strides[-1])
    if not negated or (negated.scale, negated.cap) != (-1, 0) or joined.parts[1].shape != first.shape:
        return False
    return negated.x.is_same(second) and joined.parts[1].is_same(first)


RULES = (_repeated, _scale, _merged_scales, _rms_norm, _centered, _gain, _bias, _gate, _rotation, _scaled_rotation)
