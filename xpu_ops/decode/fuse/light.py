"""Steps for the light nodes that no heavy node takes along: a tuned kernel where one fits, or else a row program."""

from typing import Any

from ..graph import Gate, Light, Map, Node, Normalize, Scale, View
from ..row_program import row_program
from ..simplify.matching import operands
from ..steps import Place
from . import experts, matmuls
from .fuser import SOURCES, Ending, Fuser
from .records import Afterwards, RowNorm


def is_residual(fuser: Fuser, node: Node) -> bool:
    """Whether it is a sum that one block hands to the next."""
    users = fuser.users[node]
    is_sum = isinstance(node, Scale) or bool(operands(node, "add"))
    return is_sum and len(users) > 1 and any(isinstance(x, Normalize) or not isinstance(x, Light) for x in users)


def lower(fuser: Fuser, node: Node) -> Place:
    is_in_dtype = fuser.stored_as(node) == fuser.dtype
    return (is_in_dtype and (_rowwise(fuser, node) or _glu(fuser, node))) or _region(fuser, node)


def _rowwise(fuser: Fuser, node: Node) -> Place | None:
    def norm_in(core: Any) -> Normalize | None:
        if isinstance(core, Gate) and core.activation == "silu" and core.gate.is_dense and fuser.is_in_dtype(core.gate):
            core = fuser.absorbed(core.up, Normalize)
        if not isinstance(core, Normalize) or not fuser.is_in_dtype(core.x):
            return None
        return core if all(x is None or x.dtype == fuser.dtype for x in (core.norm.gain, core.bias)) else None

    outer, inner = 1.0, node
    if isinstance(node, Scale) and not node.cap and operands(total := fuser.absorbed(node.x, Map), "add") and total:
        outer, inner = node.scale, total
    if ending := fuser.ending(inner, lambda core: norm_in(core) is not None):
        core: Any = norm_in(ending.core)
        x, length, norm = core.x, core.x.shape[-1], RowNorm(core.norm, core.centers, core.bias)
    elif found := _plain_ending(fuser, inner):
        x, length, norm, ending = found.core, node.width, None, found
    else:
        return None
    gate = fuser.rows(ending.core.gate, length) if isinstance(ending.core, Gate) else None
    after = Afterwards(
        None, gate, ending.scale, ending.cap, ending.residual and fuser.rows(ending.residual, length), outer
    )
    y = Place.new(fuser.dtype, node.width // length, length)
    fuser.add("rowwise", fuser.rows(x, length), y, norm, after)
    return y


def _plain_ending(fuser: Fuser, node: Node) -> Ending | None:
    """A scale, or a sum, of what other launches leave in the model's dtype. Here the core is a view."""

    def is_ready(x: Any) -> bool:
        return isinstance(x, View) and x.is_dense and fuser.is_in_dtype(x) and not _joins_region(fuser, x.node)

    if isinstance(node, Scale) and is_ready(node.x):
        return Ending(node.x, node.scale, node.cap)
    if (pair := operands(node, "add")) and all(map(is_ready, pair)):
        return Ending(pair[1], residual=pair[0])
    return None


def _glu(fuser: Fuser, node: Node) -> Place | None:
    if not isinstance(node, Gate) or not all(x.is_dense and fuser.is_in_dtype(x) for x in (node.gate, node.up)):
        return None
    y = Place.new(fuser.dtype, node.width)
    fuser.add("glu", fuser.dense(node.gate), fuser.dense(node.up), y, node.activation)
    return y


def _joins_region(fuser: Fuser, node: Node) -> bool:
    if not isinstance(node, Light) or node in fuser.places:
        return False
    return not (matmuls.ending_of(fuser, node) or experts.ending_of(fuser, node))


def _region(fuser: Fuser, last: Node) -> Place:
    """One row program for the node and the light nodes around it. It stores those that others read too."""
    region, inputs = _leading_to(fuser, last)
    while inputs:
        fuser.locate(min(inputs, key=fuser.order.__getitem__))  # which may compute some of the region
        if last in fuser.places:
            return fuser.places[last]
        region, inputs = _leading_to(fuser, last)
    _add_followers(fuser, region)
    nodes = sorted(region, key=fuser.order.__getitem__)
    stored = {node: Place.new(fuser.stored_as(node), node.width) for node in nodes if fuser.users[node] - region}
    stored.setdefault(last, Place.new(fuser.stored_as(last), last.width))
    fuser.steps += row_program(nodes, {View.of(node): place for node, place in stored.items()}, fuser.locate)
    fuser.places.update(stored)
    return stored[last]


def _is_at_hand(fuser: Fuser, node: Node) -> bool:
    return node in fuser.places or isinstance(node, SOURCES)


def _leading_to(fuser: Fuser, last: Node) -> tuple[set[Node], set[Node]]:
    """The light nodes, and those of their inputs that no step has computed yet."""
    region, inputs, waiting = {last}, set[Node](), [last]
    while waiting:
        for source in {view.node for view in waiting.pop().inputs()} - region:
            if _joins_region(fuser, source):
                region.add(source)
                waiting.append(source)
            elif not _is_at_hand(fuser, source):
                inputs.add(source)
    return region, inputs


def _add_followers(fuser: Fuser, region: set[Node]) -> None:
    """Such as a router's weights, after its choice. They would take another launch, which a norm does not."""
    waiting = list(region)
    while waiting:
        for user in filter(None, fuser.users[waiting.pop()] - region):
            is_ready = all(x.node in region or _is_at_hand(fuser, x.node) for x in user.inputs())
            if is_ready and not isinstance(user, Normalize) and _joins_region(fuser, user):
                region.add(user)
                waiting.append(user)
