"""A plan at work on one `DynamicCache`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...decode import Unplannable
from ...decode.cache import LayerCache, room_after
from ...decode.graph import Heads, Table
from ...decode.plan import Plan
from ...decode.steps import Context
from . import seams
from .program import AngleCall, remember_angles


def check_cache(cache: Any) -> None:
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    if type(cache) is not DynamicCache:
        raise Unplannable("it has no cache" if cache is None else f"its cache is a {type(cache).__name__}")
    if cache.offloading:
        raise Unplannable("its cache is offloaded")
    if not all(seams.has_stock_update(part) for part in (cache, *cache.layers)):
        raise Unplannable("its cache has had `update` replaced")
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or getattr(layer, "record_past", False):
            raise Unplannable(f"its cache has a {type(layer).__name__} that the plan cannot fill")


class Session:
    """The layers of `cache` become views of our memory, and lag behind it until `publish`.

    `positions` are those of the next token, as [batch, 1]. At most `steps` more tokens will come.
    """

    def __init__(
        self, plan: Plan, calls: list[AngleCall], cache: Any, positions: Tensor, mask: Tensor | None, steps: int
    ) -> None:
        check_cache(cache)
        self.length: int = cache.get_seq_length()
        if len(cache.layers) < len(plan.layers) or not all(map(self._fits(plan), cache.layers, plan.layers)):
            raise Unplannable("its cache does not have the model's shapes, dtype, device or windows")
        self._plan, self._calls, self._layers = plan, calls, cache.layers[: len(plan.layers)]
        self._cache, self._published = cache, self._tensors_in(cache)
        plan.sampler.position.fill_(self.length)
        self._first_positions = positions - self.length  # of the token 0, had they no gaps
        self._mask = None if mask is None else mask.to(plan.logits.device).ne(0).to(torch.uint8).contiguous()
        self._last = self.length + steps
        self._end = self.length  # of the room in the caches
        self._caches: list[LayerCache] = []
        self._tables: dict[Table, Tensor] = {}
        self._is_per_token = any(call.is_per_token for call in calls)
        self._undo: Callable[[], None] | None = None

    def _fits(self, plan: Plan) -> Callable[[Any, Heads], bool]:
        batch_size, like = len(plan.logits), plan.logits

        def fits(layer: Any, heads: Heads) -> bool:
            if layer.is_sliding and (layer.sliding_window, layer.cumulative_length) != (heads.window, self.length):
                return False
            shape = (batch_size, heads.kv_heads, self._kept(layer), heads.head_dim)
            expected = (shape, like.dtype, like.device)
            return all(x is not None and (x.shape, x.dtype, x.device) == expected for x in (layer.keys, layer.values))

        return fits

    def _kept(self, layer: Any) -> int:
        return min(self.length, layer.sliding_window - 1) if layer.is_sliding else self.length

    def step(self, as_graph: bool) -> None:
        """Queues the next token's step. Until `commit`, nothing that the caller can see has changed for good."""
        if self._is_per_token:
            self._undo = remember_angles(self._calls)
        if self.length == self._end:
            self._grow()
        elif self._is_per_token:
            for table, angles in self._angles(1).items():
                self._tables[table].copy_(angles)
        self._plan.replay(as_graph)

    def commit(self) -> None:
        self.length += 1
        self._undo = None

    def is_intact(self) -> bool:
        """Whether the cache still holds what we last put there."""
        return self._tensors_in(self._cache) == self._published

    def publish(self) -> None:
        """Brings the cache up to the last step that was committed, unless someone else has changed it."""
        if not self.is_intact():
            return
        for layer, cache in zip(self._layers, self._caches, strict=False):
            layer.keys, layer.values = cache.between(self.length - self._kept(layer), self.length)
            if layer.is_sliding:
                layer.cumulative_length = self.length
        self._published = self._tensors_in(self._cache)

    def close(self) -> None:
        """Leaves contiguous tensors in the cache, as stock does, if there is memory for one layer's."""
        self.publish()
        if self._undo:
            self._undo()
        self._caches, self._published = [], []
        with contextlib.suppress(torch.OutOfMemoryError):
            for layer in self._layers:
                if layer.keys is not None:
                    layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()

    @staticmethod
    def _tensors_in(cache: Any) -> list[Any]:
        return [x is None or (x.data_ptr(), x.shape) for layer in cache.layers for x in (layer.keys, layer.values)]

    def _grow(self) -> None:
        """A layer at a time, so that one alone exists twice. The cache stays whole if memory runs out."""
        room = room_after(self.length)
        if self._last > self.length:
            room = min(room, self._last - self.length)
        self.publish()
        self._caches, self._published = [], []
        for layer in self._layers:
            self._caches.append(LayerCache(layer.keys, layer.values, self.length, room))
            layer.keys, layer.values = self._caches[-1].copies
        self._published = self._tensors_in(self._cache)
        angles = self._angles(1 if self._is_per_token else room)
        self._tables = {
            table: x.to(torch.float32, memory_format=torch.contiguous_format, copy=True) for table, x in angles.items()
        }
        self._plan.bind(Context(self._caches, self._mask, self._tables, self.length))
        self._end = self.length + room

    def _angles(self, count: int) -> dict[Table, Tensor]:
        """The model's own, for the next `count` tokens."""
        like = self._plan.logits
        positions = self._first_positions + torch.arange(self.length, self.length + count, device=like.device)
        hidden = like.new_empty((len(like), count, 0))
        results: Sequence[Any] = [call(hidden, positions) for call in self._calls]
        return {t: results[t.call][t.result].narrow(-1, t.start, t.width) for t in self._plan.tables}
