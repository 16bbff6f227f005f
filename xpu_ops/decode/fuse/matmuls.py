"""Steps for look-ups and linear layers."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ...ops.glu import ACTIVATIONS
from ...ops.matmul import MAX_THIN_MATRICES, Adapter, Epilogue, FusedNorm, Weights
from ...runtime.library import kernels
from .. import Unplannable
from ..graph import Embed, Gate, Linear, Map, Node, View, storage_of
from ..steps import OnUnits, Place
from .fuser import Ending, Fuser
from .records import Afterwards, RowNorm

_MOST_MATRICES = 3  # in one matmul
_MOST_THIN = 512  # outputs. With so few, and eight times as many inputs, the matmul would leave most of a GPU idle.


def lower(fuser: Fuser, node: Node) -> Place | None:
    if isinstance(node, Embed):
        return _embedding(fuser, node)
    if isinstance(node, Linear):
        return _with_siblings(fuser, node)
    ending = ending_of(fuser, node)
    if ending is None:
        return None
    core, y = ending.core, Place.new(fuser.dtype, node.width)
    residual = ending.residual and fuser.dense(ending.residual)
    halves: list[Any]
    if isinstance(core, Gate):
        halves, activation = [core.gate, core.up], core.activation
    else:
        halves, activation = ([core.operands[0]], core.op) if isinstance(core, Map) else ([View.of(core)], "")
    _matmul(fuser, halves, y, Epilogue._make((activation, len(halves) == 2, ending.scale, ending.cap, residual)))
    return y


def ending_of(fuser: Fuser, node: Node) -> Ending | None:
    """How one matmul computes this light node, if it does."""

    def is_core(core: Any) -> bool:
        if isinstance(core, Map):
            return core.op in ACTIVATIONS and is_core(fuser.absorbed(core.operands[0], Linear))
        if isinstance(core, Gate):
            gate, up = core.gate.node, core.up.node
            is_own = all(
                isinstance(x, Linear) and x not in fuser.places and fuser.users[x] == {core} for x in (gate, up)
            )
            is_whole_rows = core.gate.is_dense and core.up.is_dense
            return is_own and is_whole_rows and is_core(gate) and is_core(up) and _kind(gate) == _kind(up)
        return isinstance(core, Linear) and not _is_mixed(fuser, core)

    return fuser.ending(node, is_core) if fuser.stored_as(node) == fuser.dtype else None


def _embedding(fuser: Fuser, node: Embed) -> Place:
    table, ids = node.table, fuser.dense(node.ids, torch.int32, torch.int64)
    y = Place.new(node.dtype, node.ids.size, node.width // node.ids.size)
    if table.bits:
        fuser.add("dequantize", table.weight, table.scales, table.zeros, table.offsets, ids, y, table.bits, table.table)
    else:
        fuser.add("embedding", table.weight, ids, y, 0, len(table.weight), 1.0)
    return y


def _kind(linear: Any) -> Hashable:
    """Equal for layers that one launch can compute."""
    order = None if linear.order is None else linear.order.data_ptr()
    return linear.x.node, linear.x.offset, tuple(linear.x.axes), storage_of(linear.matrix), order


def _is_mixed(fuser: Fuser, linear: Linear) -> bool:
    """Whether it has other weights than the model's, or an fp32 result that counts: an adapter's or a router's."""
    if any(isinstance(user, Linear) and user.x.node is not linear for user in fuser.users[linear]):
        return True
    if linear.matrix.bits or linear.adapter:
        return False
    return linear.matrix.weight.dtype != fuser.dtype or fuser.stored_as(linear) != fuser.dtype


def _with_siblings(fuser: Fuser, linear: Linear) -> Place:
    """One launch, for this layer and for others that read the same input, unless their users will take them along."""

    def is_sibling(other: Node | None) -> bool:
        if not isinstance(other, Linear) or other in fuser.places or other is linear or _kind(other) != _kind(linear):
            return False
        user, *more = fuser.users[other]
        is_taken = not more and isinstance(user, (Gate, Map)) and ending_of(fuser, user) is not None
        return not is_taken and _is_mixed(fuser, other) == is_mixed

    is_mixed = _is_mixed(fuser, linear)
    others: list[Any] = list(filter(is_sibling, fuser.users[linear.x.node]))
    group = [linear, *sorted(others, key=fuser.order.__getitem__)]
    width = sum(each.width for each in group[:MAX_THIN_MATRICES])
    is_plain = not linear.matrix.bits and not any(each.adapter for each in group)
    is_thin = is_mixed or (is_plain and width <= min(_MOST_THIN, linear.x.size // 8))
    group = sorted(group[: MAX_THIN_MATRICES if is_thin else _MOST_MATRICES], key=fuser.order.__getitem__)
    y = Place.new(torch.float32 if is_mixed else fuser.dtype, sum(each.width for each in group))
    if not is_thin:
        _matmul(fuser, [View.of(each) for each in group], y, None)
    elif not is_plain:
        raise Unplannable("it has an adapter on a linear layer of another dtype")
    else:
        x, norm = fuser.behind_norm(linear.x)
        dtypes = [fuser.dtype] if norm else [linear.matrix.weight.dtype, fuser.dtype]
        fuser.add("thin_matmul", fuser.dense(x, *dtypes), y, tuple(each.matrix for each in group), norm)
    start = 0
    for each in group:
        fuser.places[each], start = y._replace(offset=start), start + each.width
    return fuser.places[linear]


def _matmul(fuser: Fuser, outputs: Sequence[Any], y: Place, epilogue: Epilogue | None) -> None:
    first = outputs[0].node
    x, norm = input_of(fuser, first.x, bool(first.matrix.bits), first.order)
    fuser.add("matmul", x, y, tuple(_rows(fuser, view) for view in outputs), norm, epilogue, OnUnits.of(first.matrix))


def input_of(fuser: Fuser, source: View, is_low_bit: bool, order: Any = None) -> tuple[Place, FusedNorm | None]:
    source, norm = fuser.behind_norm(source)
    x = fuser.dense(source)
    if order is None and not (is_low_bit and (x.offset | x.buffer.width) * fuser.dtype.itemsize % kernels.PACK_BYTES):
        return x, norm
    aligned, row = Place.new(fuser.dtype, source.size), (1, source.size)
    fuser.add("rowwise", x.shaped(*row), aligned.shaped(*row), RowNorm(norm), Afterwards(order))
    return aligned, None


def _rows(fuser: Fuser, outputs: Any) -> Weights:
    """The part of a linear layer that gives these outputs."""
    linear, rows = outputs.node, slice(outputs.offset, outputs.offset + outputs.size)
    fields = linear.matrix._asdict().items()
    planes = {name: x[rows] for name, x in fields if isinstance(x, torch.Tensor) and name != "table"}
    if (low := linear.adapter) is None:
        return linear.matrix._replace(**planes)
    inputs: Any = fuser.dense(low.inputs, torch.float32)
    return linear.matrix._replace(**planes, adapter=Adapter(low.weight[rows], inputs, low.scale))
