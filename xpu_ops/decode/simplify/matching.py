"""What the rules ask of a graph."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..graph import Map, Node, Reduce, Scale, View, Weight

_N = TypeVar("_N", bound=Node)


class Usage(NamedTuple):
    users: dict[Node, set[Node | None]]
    """None stands for whoever takes the result."""
    dtype: torch.dtype
    """The model's."""
    maps: dict[tuple[Any, ...], Node]
    """Those so far, by their op and operands."""

    @classmethod
    def of(cls, nodes: Sequence[Node], result: Node, dtype: torch.dtype) -> "Usage":
        users: dict[Node, set[Node | None]] = defaultdict(set, {result: {None}})
        for node in nodes:
            for view in node.inputs():
                users[view.node].add(node)
        return cls(users, dtype, {})

    def only(self, view: Any, kind: type[_N]) -> _N | None:
        """As `whole`, for a node that has one user."""
        node = whole(view, kind)
        return node if node and len(self.users[node]) == 1 else None


Rule = Callable[[Any, Usage], Node | None]
"""Gives a node that holds the same numbers in the same order, or None."""


def whole(view: Any, kind: type[_N]) -> _N | None:
    """The node, if it is of this kind and the view is all of it."""
    return view.node if isinstance(view, View) and isinstance(view.node, kind) and view.is_whole else None


def operands(value: Any, *ops: str) -> Any:
    """Of a map with one of these ops, given as a node or as a view of all of it. Otherwise nothing."""
    node = whole(value, Map) if isinstance(value, View) else value
    return node.operands if isinstance(node, Map) and node.op in ops else ()


def either_way(value: Any, op: str) -> Iterator[tuple[Any, Any]]:
    """The two operands of a commutative map, in both orders."""
    if pair := operands(value, op):
        yield from (pair, pair[::-1])


def with_number(value: Any, op: str) -> tuple[View, float] | None:
    pairs = either_way(value, op)
    return next(((x, number) for x, number in pairs if isinstance(x, View) and isinstance(number, float)), None)


def has_axes(view: Any, *axes: tuple[int, int], offset: int = 0) -> bool:
    """Whether it has these sizes and strides, in whatever shape."""
    return isinstance(view, View) and view.is_same(View(view.node, offset, *zip(*axes, strict=True)))


def for_each_row(view: Any, length: int) -> View | None:
    """All of a node that has one number for each row of this length, if the view repeats it along the row."""
    return View.of(view.node) if isinstance(view, View) and has_axes(view, (view.node.width, 1), (length, 0)) else None


def for_each_column(view: Any, length: int) -> View | None:
    """All of a node of this width, if the view repeats it for each row."""
    fits = (
        isinstance(view, View) and view.node.width == length and has_axes(view, (view.size // length, 0), (length, 1))
    )
    return View.of(view.node) if fits else None


def own_weight(view: Any, *dtypes: torch.dtype) -> Tensor | None:
    """All of one of the model's tensors, as a vector."""
    node = whole(view, Weight)
    return node.tensor.view(-1) if node and not node.is_constant and node.tensor.dtype in dtypes else None


def averaged(view: Any) -> View | None:
    """The rows of which the view holds the means."""
    mean = whole(view, Scale)
    total = whole(mean.x, Reduce) if mean and not mean.cap else None
    return total.x if mean and total and total.op == "sum" and abs(mean.scale * total.x.shape[-1] - 1) < 1e-9 else None


def uncopied(view: View) -> View:
    """What a copy was made from, in the source's shape."""
    return next((x for x in operands(view, "copy") if isinstance(x, View)), view)
