"""Follows the KV cache through attention, whether that is one op or is spelled out."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import Unplannable
from ..graph import Attend, Heads, StateKey, View
from .masks import Masks
from .values import BATCH_SIZE, StandIns


class _Cached(NamedTuple):
    """A layer's keys or values, after the new token's were added. Each element is the number of its KV head."""

    layer: int
    k: View
    v: View
    kv_heads: int
    is_keys: bool


class _Scores(NamedTuple):
    """Attention that is spelled out, from the product of q and k until that with v. Element 0 is for the one key."""

    q: View
    keys: _Cached
    scale: float = 1.0
    cap: float = 0.0
    window: int | None = None  # until the mask is added
    sinks: Tensor | None = None
    is_normalized: bool = False


class _Largest(NamedTuple):
    """Of a head's scores. To take it from them changes no softmax."""


class AttentionFollower:
    """A method returns None for an op that is none of its business."""

    def __init__(self, values: StandIns, masks: Masks) -> None:
        self.values, self.masks = values, masks
        self.written: set[int] = set()
        self.updated: list[int] = []

    def cache(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """What a cache returns for a layer's new [batch, kv_heads, 1, head_dim] key and value."""
        if k.dim() != 4 or k.shape != v.shape or k.shape[2] != 1:
            raise Unplannable("its keys and values differ in shape")
        self.updated.append(layer)
        numbers = torch.arange(k.shape[1], device="cpu").view(-1, 1, 1).expand(k.shape)
        keys, mark = _Cached(layer, self.values.view(k), self.values.view(v), k.shape[1], True), self.values.mark
        return mark(numbers.to(k.dtype), keys), mark(numbers.to(v.dtype), keys._replace(is_keys=False))

    def follow(self, name: str, given: dict[str, Any], meanings: list[Any]) -> Any:
        if not any(isinstance(meaning, (_Cached, _Scores, _Largest)) for meaning in meanings):
            return None
        if (method := getattr(self, "_" + name.removeprefix("aten::").strip("_"), None)) is None:
            raise Unplannable(f"the plan does not know its op {name}, in attention")
        return method(**given)

    def _next(self, x: Tensor, **changes: Any) -> Tensor:
        return self.values.mark(torch.zeros_like(x), self.values.meaning(x)._replace(**changes))

    def _unmasked(self, x: Any) -> _Scores:
        if not isinstance(scores := self.values.meaning(x), _Scores) or scores.window is not None:
            raise Unplannable("it changes its attention scores after the mask, or its cached keys")
        return scores

    def _mul(self, x: Tensor, other: Any) -> Tensor:
        x, other = (other, x) if self.values.meaning(x) is None else (x, other)
        scores, factor = self._unmasked(x), self.values.operand(other, x.shape, True)
        if not isinstance(factor, float) or (scores.cap and factor <= 0):
            raise Unplannable("it multiplies its attention scores by a tensor")
        return self._next(x, scale=scores.scale * factor, cap=scores.cap * factor)

    def _div(self, x: Tensor, other: Any, rounding_mode: str | None = None) -> Tensor:
        divisor = self.values.operand(other, x.shape, True)
        if rounding_mode or not isinstance(divisor, float):
            raise Unplannable("it divides its attention scores by a tensor")
        return self._mul(x, 1 / divisor)

    def _tanh(self, x: Tensor) -> Tensor:
        if self._unmasked(x).cap:
            raise Unplannable("it applies tanh twice")
        return self._next(x, cap=1.0)

    def _add(self, x: Tensor, other: Any, alpha: float) -> Tensor:
        self._unmasked(x)
        if alpha != 1 or self.values.meaning(other) is not None:
            raise Unplannable("it adds a bias to its attention scores")
        return self._next(x, window=self.masks.window(other))

    def _cat(self, tensors: list[Tensor], dim: int) -> Tensor:
        """Sinks: one more score for each head."""
        x, scores = tensors[0], self.values.meaning(tensors[0])
        is_plain = isinstance(scores, _Scores) and scores.window is not None and scores.sinks is None
        if not is_plain or scores.is_normalized or len(tensors) != 2 or dim not in (-1, 3) or tensors[1].stride(0):
            raise Unplannable("it joins its attention scores, or its cached keys, with something else")
        sinks = self.values.weight(tensors[1][0].flatten())
        return self.values.mark(x.new_zeros(*x.shape[:-1], 2), scores._replace(sinks=sinks))

    def _max(self, x: Tensor, dim: int | None = None, keepdim: bool = False, **_: Any) -> tuple[Tensor, ...]:
        if dim not in (-1, 3) or not keepdim:
            raise Unplannable("it takes a maximum across heads")
        return tuple(self.values.mark(torch.zeros_like(y), _Largest()) for y in x.max(-1, keepdim=True))

    def _sub(self, x: Tensor, other: Any, alpha: float) -> Tensor:
        scores = self.values.meaning(x)
        is_shift = isinstance(self.values.meaning(other), _Largest) and other.is_floating_point()
        if not (is_shift and isinstance(scores, _Scores) and scores.window is not None and not scores.is_normalized):
            raise Unplannable("it adds a bias to its attention scores")
        return self._next(x)

    def _softmax(self, x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
        scores = self.values.meaning(x)
        if not isinstance(scores, _Scores) or scores.is_normalized or scores.window is None or dim not in (-1, 3):
            raise Unplannable("its attention takes no mask for each sequence")
        # The sink's column is 1, so that `_matmul` can tell it from the key's.
        columns = torch.arange(x.shape[-1], dtype=dtype or x.dtype, device="cpu")
        return self.values.mark(columns.expand(x.shape).contiguous(), scores._replace(is_normalized=True))

    def _matmul(self, x: Tensor, other: Tensor) -> Tensor:
        scores = self.values.meaning(x)
        if x.dim() != 4 or (isinstance(scores, _Scores) and (not scores.is_normalized or bool(x.any()))):
            raise Unplannable("its attention does not read the cache as it is")
        if isinstance(scores, _Scores):
            return self._attend(scores, self._cached(other, x.shape[1], False), (*x.shape[:-1], other.shape[-1]), x)
        keys = self._cached(other.transpose(-1, -2), x.shape[1], True)
        return self.values.mark(x.new_zeros(*x.shape[:-1], 1), _Scores(self.values.view(x), keys))

    def _scaled_dot_product_attention(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if options["dropout_p"] or options["is_causal"] or query.dim() != 4 or query.shape[1] % key.shape[1]:
            raise Unplannable("its attention has dropout, or is not one token's")
        scale = query.shape[-1] ** -0.5 if options["scale"] is None else options["scale"]
        keys, values = self._cached(key, key.shape[1], True), self._cached(value, key.shape[1], False)
        scores = _Scores(self.values.view(query), keys, scale, window=self.masks.window(options["attn_mask"]))
        return self._attend(scores, values, query.shape, query)

    def _cached(self, tensor: Tensor, heads: int, is_keys: bool) -> _Cached:
        """Checks that `tensor` is [batch, heads, 1, head_dim], where neighbouring heads share a KV head."""
        cached = self.values.meaning(tensor)
        if isinstance(cached, _Cached) and cached.is_keys == is_keys and heads % cached.kv_heads == 0:
            expected = torch.arange(cached.kv_heads, device="cpu").repeat_interleave(heads // cached.kv_heads)
            expected = expected.view(-1, 1, 1).expand(BATCH_SIZE, heads, 1, cached.k.size // cached.kv_heads)
            if torch.equal(tensor, expected.to(tensor.dtype)):
                return cached
        raise Unplannable("its attention does not read the cache as it is")

    def _attend(self, scores: _Scores, values: _Cached, shape: Any, like: Tensor) -> Tensor:
        keys = scores.keys
        if values.layer != keys.layer or scores.window is None:
            raise Unplannable("its attention does not read the cache as it is")
        heads = Heads(keys.kv_heads, shape[-1], scores.window, scores.scale, scores.cap)
        k, v = (None, None) if keys.layer in self.written else (keys.k, keys.v)
        self.written.add(keys.layer)
        node = Attend(scores.q.size, like.dtype, StateKey(keys.layer, "kv"), scores.q, k, v, heads, scores.sinks)
        return self.values.result(node, shape)
