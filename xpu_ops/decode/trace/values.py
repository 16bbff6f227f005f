"""What each tensor of a trace stands for."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import Unplannable
from ..graph import Map, Node, View, Weight

BATCH_SIZE = 2  # with one, a mix-up of tokens and features would not show
_MOST_DENSE = 1 << 18  # elements of a weight whose stand-in has memory, so that its views can be followed


class Held(NamedTuple):
    """A storage holds `width` numbers of a node from `start`: for each token in turn, or else once for all."""

    node: Node
    start: int
    width: int
    is_batched: bool


class Large(NamedTuple):
    """A matrix whose stand-in is one repeated element. It can be used only as a whole."""

    real: Tensor
    is_transposed: bool = False


class StandIns:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._meanings: dict[int, tuple[Any, Tensor]] = {}  # by storage. The tensor keeps the address taken.
        self.constants: dict[int, Tensor] = {}
        """Real tensors whose values are the same at every step."""

    def meaning(self, tensor: Any) -> Any:
        return self._meanings.get(address(tensor), (None,))[0] if isinstance(tensor, Tensor) else None

    def mark(self, tensor: Tensor, meaning: Any) -> Tensor:
        self._meanings[address(tensor)] = meaning, tensor
        return tensor

    def constant(self, tensor: Tensor) -> Tensor:
        self.constants[address(tensor)] = tensor
        return tensor

    def stand_in(self, real: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """For a weight, or for its copy in another dtype."""
        if real.numel() > _MOST_DENSE or not real.is_contiguous():
            return self.mark(zeros((), dtype or real.dtype).expand(real.shape), Large(real))
        node = self.add(Weight(real.numel(), real.dtype, real.detach()))
        return self.mark(zeros(real.shape, dtype or real.dtype), Held(node, 0, node.width, False))

    def add(self, node: Node) -> Any:
        self.nodes.append(node)
        return node

    def result(self, node: Node, shape: Sequence[int], is_batched: bool = True) -> Tensor:
        return self.mark(zeros(shape, node.dtype), Held(self.add(node), 0, node.width, is_batched))

    def is_batched(self, *tensors: Any) -> bool:
        return any(isinstance(meaning := self.meaning(x), Held) and meaning.is_batched for x in tensors)

    def weight(self, stand_in: Tensor | None) -> Any:
        """The model's own tensor, of which this must be the whole, in any shape that keeps the order."""
        if stand_in is None:
            return None
        meaning = self.meaning(stand_in)
        if isinstance(meaning, Large) and not meaning.is_transposed and meaning.real.shape == stand_in.shape:
            if not meaning.real.is_contiguous():
                raise Unplannable("a weight is not contiguous")
            return meaning.real.detach()
        node = meaning.node if isinstance(meaning, Held) else None
        if (
            isinstance(node, Weight)
            and not node.is_constant
            and stand_in.is_contiguous()
            and stand_in.numel() == node.width
        ):
            return node.tensor.view(stand_in.shape)
        raise Unplannable("it computes a weight, or takes a part of one")

    def view(self, tensor: Any, is_batched: bool = True) -> View:
        """One token's part of a tensor whose first axis of more than one element begins with the tokens."""
        shape, strides = token_shape(tensor.shape, is_batched), tuple(tensor.stride())
        held, lead = self.meaning(tensor), lead_axis(tensor.shape)
        if held is None and address(tensor) in self.constants:
            return self._constant_view(tensor, shape, is_batched)
        if not isinstance(held, Held):
            raise Unplannable("it mixes an activation with a tensor that the plan cannot follow")
        view = View(held.node, held.start + int(tensor.storage_offset()), shape, strides)
        token_step = strides[lead] * shape[lead] if is_batched else 0
        if token_step != held.width * held.is_batched or view.offset - held.start + view.reach > held.width:
            raise Unplannable("it mixes the numbers of different tokens")
        return view

    def _constant_view(self, tensor: Tensor, shape: tuple[int, ...], is_batched: bool) -> View:
        first, *others = tensor.reshape(BATCH_SIZE if is_batched else 1, -1)
        if not all(torch.equal(first, other) for other in others):
            raise Unplannable("it mixes the numbers of different tokens")
        return View.of(self.add(Weight(len(first), torch.float32, first.to(torch.float32, copy=True), True)), shape)

    def operand(self, value: Any, shape: Sequence[int], is_batched: bool) -> View | float:
        """Broadcast to the shape. A constant whose elements are all equal becomes a number."""
        if not isinstance(value, Tensor):
            return float(value)
        if self.meaning(value) is None and address(value) in self.constants:
            first = value.flatten()[0]
            if value.numel() == 1 or bool((value == first).all()):
                return float(first)
        return self.view(value.expand(shape), is_batched)

    def map(self, op: str, like: Tensor, *operands: Any) -> Tensor:
        """Records an elementwise op whose result has the shape and dtype of `like`."""
        is_batched = self.is_batched(*operands)
        views = tuple(self.operand(x, like.shape, is_batched) for x in operands)
        return self.result(Map(width_of(like.shape, is_batched), like.dtype, op, views), like.shape, is_batched)


def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.zeros(tuple(shape), dtype=dtype, device="cpu")


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() or -id(tensor)


def lead_axis(shape: Sequence[int]) -> int:
    return next((axis for axis, size in enumerate(shape) if size > 1), 0)


def token_shape(shape: Sequence[int], is_batched: bool = True) -> tuple[int, ...]:
    sizes, lead = list(shape), lead_axis(shape)
    if is_batched:
        if not sizes or sizes[lead] % BATCH_SIZE or 0 in sizes:
            raise Unplannable("it mixes the numbers of different tokens")
        sizes[lead] //= BATCH_SIZE
    return tuple(sizes)


def width_of(shape: Sequence[int], is_batched: bool = True) -> int:
    return math.prod(token_shape(shape, is_batched))
