"""A plan at work on one `DynamicCache`."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...decode import Unplannable
from ...decode.fuse.stateful import StateForm
from ...decode.graph import Heads, StateKey
from ...decode.plan import Plan
from ...decode.state import KvState, RingState, Slots, State, room_after
from ...decode.steps import Context
from ...runtime import private
from . import caches
from .angles import AngleCall, remember_angles


class Session:
    """The layers of `cache` become views of our memory, and lag behind it until `publish`.

    `positions` are those of the next token, as [batch, 1]. At most `steps` more tokens will come.
    """

    def __init__(
        self, plan: Plan, calls: list[AngleCall], cache: Any, positions: Tensor, mask: Tensor | None, steps: int
    ) -> None:
        caches.check_cache(cache)
        self._plan, self._calls, self._cache = plan, calls, cache
        self._batch, device = slice(0, len(plan.ids)), plan.ids.device
        self.length = caches.length_of(cache)
        if not all(map(self._fits, plan.needs.states)):
            raise Unplannable("its cache does not have the model's shapes, dtype, device or windows")
        plan.tokens.positions.fill_(self.length)
        self._shifts = positions - self.length
        self._mask = None if mask is None else mask.to(device).ne(0).to(torch.uint8).contiguous()
        self._last = self.length + steps
        self._end = self.length  # of the room in the states
        self._slots: Slots | None = None
        self._context: Context | None = None
        self._published: list[Any] | None = self._tensors_in_cache()
        self._counts: Tensor | None = None
        self._is_per_token = any(call.is_per_token for call in calls)
        self._undo: Callable[[], None] | None = None

    def _fits(self, key: StateKey) -> bool:
        form, like, tensors = self._plan.needs.states[key], self._plan.logits, caches.read(self._cache, key)
        if any(x is None for x in tensors):
            return False
        if isinstance(form, Heads):
            layer, window = self._cache.layers[key.layer], caches.window_of(self._cache, key)
            if window and (window, layer.cumulative_length) != (form.window, self.length):
                return False
            form = StateForm(
                (form.kv_heads, min(self.length, window - 1) if window else self.length, form.head_dim), like.dtype
            )
        return all((x.shape, x.dtype, x.device) == ((len(like), *form.shape), form.dtype, like.device) for x in tensors)

    def step(self, as_graph: bool) -> None:
        """Queues the next token's step. Until `commit`, nothing that the caller can see has changed for good."""
        if self._is_per_token:
            self._undo = remember_angles(self._calls)
        if self.length == self._end:
            self._grow()
        elif self._is_per_token and self._context:
            for key, angles in self._angles(1).items():
                self._context.angles[key].copy_(angles)
            self._context.angle_starts.copy_(self._plan.tokens.slots - self.length)
        self._plan.replay(as_graph)
        if self._slots:
            self._slots.run(self._batch)

    def commit(self) -> None:
        self.length += 1
        self._undo = None
        if self._slots:
            self._slots.commit(self._batch)

    def is_intact(self) -> bool:
        """Whether the cache still holds what we last put there."""
        return self._published is None or self._tensors_in_cache() == self._published

    def publish(self) -> None:
        """Brings the cache up to the last step that was committed, unless someone else has changed it."""
        if self._slots and self.is_intact():
            self._published = None  # so that after an interruption, `close` still finishes this
            for key in self._slots.states:
                self._hand_over(self._slots, key)
            if self._counts is not None:
                self._counts.fill_(self.length)
            self._published = self._tensors_in_cache()

    def close(self) -> None:
        """Leaves contiguous tensors in the cache, as stock does, if there is memory for one layer's."""
        self.publish()
        if self._undo:
            self._undo()
        self._slots, self._context, self._published = None, None, []
        with contextlib.suppress(torch.OutOfMemoryError):
            for key in self._plan.needs.states:
                tensors = caches.read(self._cache, key)
                if all(x is not None for x in tensors):
                    caches.write(self._cache, key, [_compact(x) for x in tensors])

    def _hand_over(self, slots: Slots, key: StateKey) -> None:
        caches.write(self._cache, key, slots.states[key].held(self._batch, self.length))
        if key.kind == "kv" and caches.window_of(self._cache, key):
            self._cache.layers[key.layer].cumulative_length = self.length

    def _tensors_in_cache(self) -> list[Any]:
        tensors = [x for key in self._plan.needs.states for x in caches.read(self._cache, key)]
        return [x is None or (x.data_ptr(), x.shape, private.writes_to(x)) for x in tensors]

    def _grow(self) -> None:
        """A layer at a time, so that one alone exists twice. The cache stays whole if memory runs out."""
        room = room_after(self.length)
        if self._last > self.length:
            room = min(room, self._last - self.length)
        self.publish()
        slots, self._slots, self._context = self._slots, None, None
        if slots:
            slots.reserve(room, partial(self._hand_over, slots))
        else:
            slots = Slots({key: self._new_state(key) for key in self._plan.needs.states}, self._batch.stop)
            saved = partial(caches.read, self._cache)
            slots.restore(self._batch, self.length, saved, room, partial(self._hand_over, slots))
            self._share_counts()
        self._slots, self._published = slots, self._tensors_in_cache()
        rows = 1 if self._is_per_token else room
        tables = {key: x.to(torch.float32, copy=True) for key, x in self._angles(rows).items()}
        starts = self._plan.tokens.slots * rows - self.length
        self._context = Context(slots.states, self._mask, tables, starts, self._shifts.int())
        self._plan.bind(self._context)
        self._end = self.length + room

    def _new_state(self, key: StateKey) -> State:
        form, like = self._plan.needs.states[key], self._plan.logits
        if isinstance(form, Heads):
            return KvState(form, len(like), caches.window_of(self._cache, key), like.dtype, like.device)
        return RingState(form.shape, len(like), 1, form.dtype, like.device)

    def _share_counts(self) -> None:
        """So that one op brings them all up to date."""
        layers = [self._cache.layers[key.layer] for key in self._plan.needs.states if key[1:] == ("conv", 0)]
        if layers := [layer for layer in layers if hasattr(layer, caches.COUNTER)]:
            self._counts = torch.full((len(layers),), self.length, device=self._plan.ids.device)
            for layer, count in zip(layers, self._counts.unbind(), strict=True):
                setattr(layer, caches.COUNTER, count)

    def _angles(self, count: int) -> dict[tuple[int, int], Tensor]:
        """The model's own, for the next `count` tokens of each sequence in turn."""
        like = self._plan.logits
        positions = self._shifts + torch.arange(self.length, self.length + count, device=like.device)
        hidden = like.new_empty((len(like), count, 0))
        results = [call(hidden, positions) for call in self._calls]
        return {
            (call, result): results[call][result].flatten(0, 1).contiguous() for call, result in self._plan.needs.angles
        }


def _compact(x: Tensor) -> Tensor:
    is_compact = x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes()
    return x if is_compact else x.clone(memory_format=torch.contiguous_format)
