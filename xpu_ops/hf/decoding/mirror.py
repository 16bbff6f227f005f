"""Keeps a `DynamicCache` in step with the states that a plan reads and writes."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...decode import Unplannable
from ...decode.fuse.stateful import StateForm
from ...decode.graph import Heads, StateKey
from ...decode.plan import Plan
from ...decode.state import KvState, RingState, Slots, State, sender_to
from ...runtime import private
from . import caches


class Mirror:
    """The layers of `cache` become views of our memory, and lag behind it until `publish`.

    `plan` takes one token of each sequence. Up to `ahead` tokens of one may be run before they are committed.
    Only a cache that `is_watched` is checked for changes, which takes several ops for each layer.
    """

    def __init__(self, plan: Plan, cache: Any, is_watched: bool = False, ahead: int = 1) -> None:
        self.cache, self.is_watched, self.length = cache, is_watched, 0
        self._forms, self._like, self._ahead = plan.needs.states, plan.logits, ahead
        self._batch, self._send = slice(0, len(plan.logits)), sender_to(plan.logits.device)
        self._slots: Slots | None = None
        self._written: dict[StateKey, tuple[KvState, Any, Any]] = {}  # by `forward`, with the views that it got
        self._is_behind = self._has_opened = self._has_shared = False
        self._published: list[Any] | None = None
        self._counts: Tensor | None = None

    @contextlib.contextmanager
    def taking_keys(self, room: int) -> Iterator[None]:
        """Within it, `forward` writes each full layer's keys and values to our memory, with room for more tokens."""
        cache = self.cache

        def update(key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            key, new = StateKey(layer_idx, "kv"), (key_states, value_states)
            old, form = caches.read(cache, key), self._forms.get(key)
            past = 0 if old[0] is None or not old[0].numel() else old[0].shape[-2]
            is_usual = isinstance(form, Heads) and self._are_keys(new, form, key_states.shape[-2])
            if not is_usual or caches.window_of(cache, key) or (past and not self._are_keys(old, form, past)):
                return type(cache).update(cache, *new, layer_idx, *args, **kwargs)
            state, length = self._kv_state(key), past + key_states.shape[-2]
            state.reserve([0] * self._batch.stop, length + room)
            views = state.held(self._batch, length)
            for view, before, after in zip(views, old, new, strict=True):
                if past:
                    view[:, :, :past] = before
                (view[:, :, past:] if past else view).copy_(after)
            if old[0] is None:
                caches.start(cache, key, new)
            caches.write(cache, key, views)
            self._written[key] = state, views[0], views[1]
            return views

        cache.update = update
        try:
            yield
        finally:
            del cache.update

    def open(self) -> None:
        """Raises `Unplannable` unless the plan can go on from what the cache holds now."""
        caches.check_cache(self.cache)
        self.length = caches.length_of(self.cache)
        if not all(map(self._fits, self._forms)):
            raise Unplannable("its cache does not have the model's shapes, dtype, device or windows")
        self._is_behind, self._has_opened, self._counts = False, True, None
        self._note_published()

    def reserve(self, room: int, shares_rings: bool) -> Mapping[StateKey, State]:
        """A layer at a time, so that one alone exists twice. The cache stays whole if memory runs out.

        Without `shares_rings` it keeps its own recurrent states until `publish`, so steps may go round the rings.
        """

        def moved(key: StateKey) -> None:
            if self.length and (key.kind == "kv" or shares_rings):
                self._hand_over(slots, key)

        def saved(key: StateKey) -> Any:
            return caches.read(self.cache, key) if self.length and not taken[key] else None

        self.publish()
        self._published = None
        if self._slots:
            slots, self._slots = self._slots, None
            slots.reserve(room, moved)
        else:
            taken = {key: self._taken(key) for key in self._forms}
            slots = Slots({key: state or self._new_state(key) for key, state in taken.items()}, self._batch.stop)
            slots.restore(self._batch, self.length, saved, room, moved)
        self._slots = slots
        self._note_published()
        return slots.states

    @property
    def layout(self) -> tuple[int, ...]:
        """Equal for mirrors of one plan whose states have the same forms."""
        return self._ahead, *(caches.window_of(self.cache, key) for key in self._forms)

    @property
    def own_slots(self) -> Slots | None:
        """If no view of them has been given out."""
        return None if self._has_shared else self._slots

    def reuse(self, slots: Slots) -> None:
        """In place of a first `reserve`, for a blank cache: another's `own_slots`, which have never moved."""
        slots.restore(self._batch, 0, lambda _: None, 0)
        self._slots = slots

    def commit(self, count: int) -> None:
        self.length += count
        self._is_behind = True
        if self._slots:
            self._slots.commit(self._batch, count)

    def is_intact(self) -> bool:
        """Whether the cache still holds what we last put there."""
        return self._published is None or self._tensors_in_cache() == self._published

    def publish(self) -> None:
        """Brings the cache up to the last step that was committed, unless someone else has changed it."""
        if self._slots and self._is_behind and self.is_intact():
            self._published = None  # so that after an interruption, `close` still finishes this
            for key in self._forms:
                self._hand_over(self._slots, key)
            self._count()
            self._is_behind = False
            self._note_published()

    def close(self, is_wanted: bool) -> None:
        """Leaves a cache that `is_wanted` with contiguous tensors, as stock does, if there is memory for a layer's."""
        if is_wanted:
            self.publish()
        has_views = bool(self._written) or self._has_opened
        self._slots, self._written, self._published, self._has_opened = None, {}, None, False
        with contextlib.suppress(torch.OutOfMemoryError):
            for key in self._forms if is_wanted and has_views else ():
                tensors = caches.read(self.cache, key)
                if all(x is not None for x in tensors):
                    caches.write(self.cache, key, [_compact(x) for x in tensors])

    def _fits(self, key: StateKey) -> bool:
        form, tensors = self._forms[key], caches.read(self.cache, key)
        window, own = (caches.window_of(self.cache, key), form.window) if isinstance(form, Heads) else (0, 0)
        if window and (window, self.cache.layers[key.layer].cumulative_length) != (own, self.length):
            return False
        if not self.length:
            return caches.is_blank(self.cache, key) and caches.can_hold(self.cache, key)
        if isinstance(form, Heads):
            return self._are_keys(tensors, form, min(self.length, window - 1) if window else self.length)
        return self._have_form(tensors, form)

    def _are_keys(self, tensors: Any, heads: Any, count: int) -> bool:
        return self._have_form(tensors, StateForm((heads.kv_heads, count, heads.head_dim), self._like.dtype))

    def _have_form(self, tensors: Any, form: StateForm) -> bool:
        expected = (self._batch.stop, *form.shape), form.dtype, self._like.device
        return all(x is not None and (x.shape, x.dtype, x.device) == expected for x in tensors)

    def _taken(self, key: StateKey) -> State | None:
        """The state that `forward` wrote to, if the cache still holds its views."""
        state, *views = self._written.pop(key, (None,))
        return (
            state if state and all(a is b for a, b in zip(views, caches.read(self.cache, key), strict=True)) else None
        )

    def _new_state(self, key: StateKey) -> State:
        form = self._forms[key]
        if isinstance(form, Heads):
            return self._kv_state(key)
        return RingState(form.shape, self._batch.stop, self._ahead, form.dtype, self._like.device)

    def _kv_state(self, key: StateKey) -> KvState:
        heads: Any = self._forms[key]
        window = caches.window_of(self.cache, key)
        return KvState(heads, self._batch.stop, window, self._like.dtype, self._like.device, self._send)

    def _hand_over(self, slots: Slots, key: StateKey) -> None:
        views, self._has_shared = slots.states[key].held(self._batch, self.length), True
        caches.hand_over(self.cache, key, views, self.length)

    def _count(self) -> None:
        """The layers share one tensor, so that one op brings them all up to date."""
        if self._counts is not None:
            self._counts.fill_(self.length)
            return
        layers = [self.cache.layers[key.layer] for key in self._forms if key[1:] == ("conv", 0)]
        if layers := [layer for layer in layers if hasattr(layer, caches.COUNTER)]:
            self._counts = torch.full((len(layers),), self.length, device=self._like.device)
            for layer, count in zip(layers, self._counts.unbind(), strict=True):
                setattr(layer, caches.COUNTER, count)

    def _note_published(self) -> None:
        self._published = self._tensors_in_cache() if self.is_watched else None

    def _tensors_in_cache(self) -> list[Any]:
        tensors = [x for key in self._forms for x in caches.read(self.cache, key)]
        return [x is None or (x.data_ptr(), x.shape, private.writes_to(x)) for x in tensors]


def _compact(x: Tensor) -> Tensor:
    is_compact = x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes()
    return x if is_compact else x.clone(memory_format=torch.contiguous_format)
