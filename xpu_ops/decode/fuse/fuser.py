"""Keeps the steps so far, and where each node's numbers are."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ...ops.matmul import FusedNorm
from ..graph import (
    Angles,
    DeltaRule,
    Experts,
    ExpertsDown,
    Light,
    Linear,
    Node,
    Normalize,
    Position,
    Scale,
    Token,
    View,
    Weight,
)
from ..row_program import row_program
from ..simplify.matching import Usage, either_way, whole
from ..steps import IDS, Place, Step

_N = TypeVar("_N", bound=Node)
Lowering = Callable[["Fuser", Node], Place | None]
"""Adds the steps that compute a node, and gives its place. For a node that is none of its business it adds nothing."""
SOURCES = (Weight, Angles, Position)  # which only a row program reads


class Ending(NamedTuple):
    """A node as `residual + cap * tanh(scale * core / cap)`, with `core` for that node's sole use."""

    core: Any
    scale: float = 1.0
    cap: float = 0.0
    residual: View | None = None


class Fuser:
    def __init__(self, nodes: Sequence[Node], last: Node, dtype: torch.dtype, lowerings: Sequence[Lowering]) -> None:
        self.dtype, self._lowerings = dtype, lowerings
        self.order = {node: number for number, node in enumerate(nodes)}
        self.users = Usage.of(nodes, last, dtype).users
        self.steps: list[Step] = []
        self.places: dict[Node, Place] = {node: Place(IDS, 0, (1,), (1,)) for node in nodes if isinstance(node, Token)}

    def add(self, entry: str, *arguments: Any, launches: int = 1) -> None:
        self.steps.append(Step(entry, arguments, launches))

    def locate(self, node: Node) -> Place:
        """Where its numbers are, once the steps that compute them have been added."""
        if node not in self.places:
            self.places[node] = next(filter(None, (lower(self, node) for lower in self._lowerings)))
        return self.places[node]

    def rows(self, view: View, length: int, *dtypes: torch.dtype) -> Place:
        """As evenly spaced rows of neighbours, in one of the dtypes or else the model's. It is copied if need be."""
        dtypes, rows = dtypes or (self.dtype,), view.as_rows(length)
        if rows and not isinstance(view.node, SOURCES) and self.locate(view.node).buffer.dtype in dtypes:
            return self.locate(view.node).part(rows)
        return self.copy(view, dtypes[0]).shaped(view.size // length, length)

    def dense(self, view: View, *dtypes: torch.dtype) -> Place:
        return self.rows(view, view.size, *dtypes).shaped(view.size)

    def alone(self, view: View, dtype: torch.dtype) -> Place:
        """As all of a buffer."""
        place = self.dense(view, dtype)
        return place if place.buffer.width == view.size else self.copy(view, dtype)

    def copy(self, view: View, dtype: torch.dtype) -> Place:
        place = Place.new(dtype, view.size)
        self.steps += row_program([], {view: place}, self.locate)
        return place

    def stored_as(self, node: Node) -> torch.dtype:
        """A cast is no node, so fp32 numbers are kept only for a user that may compute on them."""
        if not node.dtype.is_floating_point:
            return torch.int32
        if node.dtype != self.dtype and any(self._may_take_fp32(user, node) for user in self.users[node]):
            return torch.float32
        return self.dtype

    def _may_take_fp32(self, user: Node | None, node: Node) -> bool:
        if isinstance(user, Linear):
            return user.matrix.weight.dtype == torch.float32
        if isinstance(user, (Experts, ExpertsDown)):  # the router's logits and weights
            return (user.x if isinstance(user, Experts) else user.h).node is not node
        return isinstance(user, Light) or (isinstance(user, DeltaRule) and node in (user.decay.node, user.beta.node))

    def is_in_dtype(self, *views: View | None) -> bool:
        """Whether a tuned kernel can read them."""
        nodes = [view.node for view in views if view]
        return not any(isinstance(node, (Token, *SOURCES)) or self.stored_as(node) != self.dtype for node in nodes)

    def absorbed(self, view: Any, kind: type[_N]) -> _N | None:
        """The node, if its one user's launch may compute it and keep it to itself."""
        node = whole(view, kind)
        return node if node and len(self.users[node]) == 1 and node not in self.places else None

    def ending(self, node: Node, is_core: Callable[[Any], bool]) -> Ending | None:
        def scaled(core: Node | None) -> Ending | None:
            if isinstance(core, Scale) and is_core(inner := self.absorbed(core.x, Node)):
                return Ending(inner, core.scale, core.cap)
            return Ending(core) if is_core(core) else None

        sums = [pair for pair in either_way(node, "add") if all(isinstance(x, View) for x in pair)]
        for residual, branch in sorted(sums, key=lambda pair: -self.order[pair[1].node]):
            is_readable = residual.is_dense and residual.node is not branch.node and self.is_in_dtype(residual)
            if is_readable and (found := scaled(self.absorbed(branch, Node))):
                return found._replace(residual=residual)
        return scaled(node)

    def behind_norm(self, x: View) -> tuple[View, FusedNorm | None]:
        """Each matmul that reads an RMS norm computes it again, which costs less than a launch."""
        node = whole(x, Normalize)
        if node and node not in self.places and node.x.shape[-1] == x.size and self.is_plain_norm(node):
            return node.x, node.norm
        return x, None

    def is_plain_norm(self, node: Normalize) -> bool:
        gain = node.norm.gain
        is_rms = not node.centers and node.bias is None and (gain is None or gain.dtype == self.dtype)
        return is_rms and self.is_in_dtype(node.x)
