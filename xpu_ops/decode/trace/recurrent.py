"""Follows the states of recurrent layers: a short convolution's window, and the delta rule's matrices."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import Unplannable
from ..graph import DeltaRule, ShortConv, StateKey, View
from .values import StandIns, zeros


class _Old(NamedTuple):
    """A state as the cache holds it before the step."""

    key: StateKey


class _New(NamedTuple):
    """What must be copied over the state. A window has the new input behind the kept ones, and is one too long."""

    key: StateKey
    x: View | None = None


class RecurrentFollower:
    """A method returns None for an op that is none of its business."""

    def __init__(self, values: StandIns) -> None:
        self.values = values
        self.known: list[StateKey] = []
        self.updated: list[StateKey] = []

    def state(self, key: StateKey, like: Tensor) -> Tensor:
        self.known.append(key)
        return self.values.mark(zeros(like.shape, like.dtype), _Old(key))

    def follow(self, name: str, given: dict[str, Any], meanings: list[Any]) -> Any:
        if name == "xpu_ops::delta_rule":
            return self._delta_rule(**given)
        if not any(isinstance(meaning, (_Old, _New)) for meaning in meanings):
            return None
        method = {"aten::cat": self._cat, "aten::copy_": self._copy, "aten::conv1d": self._conv1d}.get(name)
        if method is None:
            raise Unplannable(f"the plan does not know its op {name}, on a recurrent state")
        return method(**given)  # type: ignore[operator]

    def _whole(self, tensor: Any, kind: type, name: str) -> Any:
        meaning = self.values.meaning(tensor)
        if not (isinstance(meaning, kind) and meaning.key.kind == name and tensor.is_contiguous()):  # type: ignore[attr-defined]
            raise Unplannable("it uses a recurrent state in a way that the plan does not know")
        if tensor.nbytes != tensor.untyped_storage().nbytes():
            raise Unplannable("it uses a part of a recurrent state")
        return meaning

    def _cat(self, tensors: list[Tensor], dim: int) -> Tensor:
        old, (state, *new) = self._whole(tensors[0], _Old, "conv"), tensors
        if dim not in (-1, 2) or [x.shape for x in new] != [(*state.shape[:2], 1)] or old.key in self.updated:
            raise Unplannable("it uses a recurrent state in a way that the plan does not know")
        window = zeros((*state.shape[:2], state.shape[2] + 1), state.dtype)
        return self.values.mark(window, _New(old.key, self.values.view(new[0])))

    def _copy(self, x: Tensor, src: Tensor, **_: Any) -> Tensor:
        old, new = self.values.meaning(x), self.values.meaning(src)
        if not (isinstance(old, _Old) and isinstance(new, _New) and old.key == new.key and x.shape == src.shape):
            raise Unplannable("it changes a recurrent state in a way that the plan does not know")
        if src.storage_offset() != (old.key.kind == "conv"):
            raise Unplannable("its convolution does not keep its last inputs")
        self.updated.append(self._whole(x, _Old, old.key.kind).key)
        return x

    def _conv1d(self, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int, **steps: Any) -> Tensor:
        """Every output stands for the last one, which is the new token's."""
        window, (batch, channels, length), width = self._whole(input, _New, "conv"), input.shape, weight.shape[2]
        is_plain = [steps[name] for name in ("stride", "padding", "dilation")] == [[1], [0], [1]]
        if not is_plain or groups != channels or len(weight) != channels or length - width not in (0, 1):
            raise Unplannable("its convolution is not one filter for each channel")
        filters, bias = self.values.weight(weight.flatten(1)), self.values.weight(bias)
        node = ShortConv(channels, input.dtype, window.key, window.x, filters, bias, length - 1)
        return self.values.result(node, (batch, channels, 1)).expand(-1, -1, length - width + 1)

    def _delta_rule(self, state: Tensor | None, normalizes: bool, **inputs: Tensor) -> tuple[Tensor, Tensor]:
        k, v = inputs["k"], inputs["v"]
        new = zeros((len(v), v.shape[2], k.shape[3], v.shape[3]), torch.float32)
        # It has none in the step that shows the states' shapes.
        key = StateKey(-1, "recurrent") if state is None else self._whole(state, _Old, "recurrent").key
        if v.shape[1] != 1 or key in self.updated or (state is not None and state.dtype != torch.float32):
            raise Unplannable("its delta rule takes several steps for one token, or keeps its state in 16 bits")
        views = {name: self.values.view(x[:, 0]) for name, x in inputs.items()}
        node = DeltaRule(views["v"].size, inputs["q"].dtype, key, **views, normalizes=normalizes)  # type: ignore[arg-type]
        return self.values.result(node, v.shape), new if state is None else self.values.mark(new, _New(key))
