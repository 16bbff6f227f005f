"""What the layers keep of each sequence between its tokens. A slot is the room for one sequence.

A step finds each state by its token's position, and writes only past the slot's length. So a token is committed by
counting it, and taken back by counting down, as far as the states still reach.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Protocol

import torch
from torch import Tensor

from .graph import Heads, StateKey

_LEAST_GROWTH = 256  # tokens


def room_after(length: int) -> int:
    """How many tokens to make room for. In proportion to the length, so that copying stays linear in all."""
    return max(_LEAST_GROWTH, length // 8)


class State(Protocol):
    """One layer's, for all slots. `slots` are neighbours that have the same `length`."""

    memory: Tensor

    def reserve(self, lengths: Sequence[int], room: int) -> bool:
        """Makes room for this many tokens after each slot's length. Returns whether the memory has moved."""

    def held(self, slots: slice, length: int) -> Sequence[Tensor]:
        """Views of the state after `length` tokens, in the form of transformers' cache."""

    def restore(self, slots: slice, lengths: Sequence[int], tensors: Sequence[Tensor], room: int) -> None:
        """Copies in what `held` gave, at the slots' length, with room for more tokens."""

    def shortest(self, slot: int, furthest: int) -> int:
        """The least length whose state is still here, once steps have run up to the length `furthest`."""


Sender = Callable[[tuple[int, ...]], Tensor]


def sender_to(device: torch.device) -> Sender:
    """Gives numbers as int32 on the device. Layers that share it, and have the same numbers, share one copy."""
    return functools.lru_cache(4)(
        lambda numbers: torch.tensor(numbers, dtype=torch.int32, device="cpu").to(device, non_blocking=True)
    )


class KvState:
    """Keys and values. With a `window`, a slot drops the older tokens whenever the memory moves."""

    memory: Tensor
    starts: Tensor

    def __init__(
        self,
        heads: Heads,
        slots: int,
        window: int,
        dtype: torch.dtype,
        device: torch.device,
        send: Sender | None = None,
    ) -> None:
        """It has no memory until `reserve` or `restore`."""
        self._heads, self._window, self._firsts, self._capacity = heads, window, [0] * slots, 0
        self._dtype, self._device, self._send = dtype, device, send or sender_to(device)

    def kept(self, length: int) -> int:
        return min(length, self._window - 1) if self._window else length

    def reserve(self, lengths: Sequence[int], room: int) -> bool:
        if all(length - first + room <= self._capacity for length, first in zip(lengths, self._firsts, strict=True)):
            return False
        self._move(lengths, max(map(self.kept, lengths)) + room)
        self._send_starts()
        return True

    def held(self, slots: slice, length: int) -> Sequence[Tensor]:
        kept = self.kept(length)
        return self._part(self.memory, slots, length - kept - self._firsts[slots.start], kept).unbind()

    def restore(self, slots: slice, lengths: Sequence[int], tensors: Sequence[Tensor], room: int) -> None:
        length, count = lengths[slots.start], slots.stop - slots.start
        if (needed := self.kept(length) + room) > self._capacity:
            others = [*lengths[: slots.start], *[0] * count, *lengths[slots.stop :]]
            self._move(others, needed)
        self._firsts[slots] = [length - self.kept(length)] * count
        self._send_starts()
        for target, source in zip(self.held(slots, length), tensors, strict=True):
            target.copy_(source)

    def shortest(self, slot: int, furthest: int) -> int:
        return self._firsts[slot] and self._firsts[slot] + self._window - 1

    def _move(self, lengths: Sequence[int], capacity: int) -> None:
        heads = self._heads
        memory = _empty((2, heads.kv_heads, len(lengths) * capacity, heads.head_dim), self._dtype, self._device)
        for slots, (length, first) in _runs(zip(lengths, self._firsts, strict=True)):
            if kept := self.kept(length):
                self._part(memory, slots, 0, kept).copy_(self._part(self.memory, slots, length - kept - first, kept))
        self.memory, self._capacity, self._firsts = memory, capacity, [length - self.kept(length) for length in lengths]

    def _part(self, memory: Tensor, slots: slice, start: int, count: int) -> Tensor:
        """As [2, slots, kv_heads, count, head_dim]."""
        halves, heads, token, _ = memory.stride()
        slot = heads // len(self._firsts)
        shape = (2, slots.stop - slots.start, self._heads.kv_heads, count, token)
        return memory.as_strided(shape, (halves, slot, heads, token, 1), slots.start * slot + start * token)

    def _send_starts(self) -> None:
        self.starts = self._send(tuple([slot * self._capacity - first for slot, first in enumerate(self._firsts)]))


class RingState:
    """A convolution's window or a recurrent matrix. The state after p tokens is the copy number `p % copies`."""

    def __init__(self, shape: Sequence[int], slots: int, ahead: int, dtype: torch.dtype, device: torch.device) -> None:
        """`ahead` is the most tokens of a slot that may be taken back."""
        self.memory = _empty((slots, ahead + 1, *shape), dtype, device)

    def reserve(self, lengths: Sequence[int], room: int) -> bool:
        return False

    def held(self, slots: slice, length: int) -> Sequence[Tensor]:
        return (self.memory[slots, length % self.memory.shape[1]],)

    def restore(self, slots: slice, lengths: Sequence[int], tensors: Sequence[Tensor], room: int) -> None:
        self.held(slots, lengths[slots.start])[0].copy_(tensors[0])

    def shortest(self, slot: int, furthest: int) -> int:
        return furthest + 1 - self.memory.shape[1]


class Slots:
    """All the layers' states. `moved` is told of each one that moves, and lets go of its old memory before the next."""

    def __init__(self, states: Mapping[StateKey, State], count: int) -> None:
        self.states, self.lengths = states, [0] * count
        self._furthest, self._restored = [0] * count, [0] * count

    def reserve(self, room: int, moved: Callable[[StateKey], object] = id) -> None:
        """Room for this many tokens in each slot. Only the committed ones are sure to be kept."""
        for key, state in self.states.items():
            if state.reserve(self.lengths, room):
                moved(key)

    def run(self, slots: slice, count: int = 1) -> None:
        """Notes that a step has been queued for the next `count` tokens of these slots."""
        for slot in range(slots.start, slots.stop):
            self._furthest[slot] = max(self._furthest[slot], self.lengths[slot] + count)

    def commit(self, slots: slice, count: int = 1) -> None:
        self.lengths[slots] = [length + count for length in self.lengths[slots]]

    def take_back(self, slot: int, count: int) -> None:
        """Of the committed tokens. One that is not committed needs no taking back."""
        reach = (state.shortest(slot, self._furthest[slot]) for state in self.states.values())
        most = self.lengths[slot] - max(self._restored[slot], *reach)
        if not 0 <= count <= most:
            raise ValueError(f"expected to take back at most {most} tokens, got {count}")
        self.lengths[slot] -= count

    def held(self, slots: slice, key: StateKey) -> Sequence[Tensor]:
        return self.states[key].held(slots, self.lengths[slots.start])

    def save(self, slots: slice) -> dict[StateKey, list[Tensor]]:
        return {
            key: [x.clone(memory_format=torch.contiguous_format) for x in self.held(slots, key)] for key in self.states
        }

    def restore(
        self,
        slots: slice,
        length: int,
        saved: Callable[[StateKey], Sequence[Tensor] | None],
        room: int,
        moved: Callable[[StateKey], object] = id,
    ) -> None:
        """Gives the slots to other sequences. Nothing of their last owners is read again.

        `saved` gives None for a state that holds the sequences already, as a new one does if they have no token.
        """
        for numbers in self.lengths, self._furthest, self._restored:
            numbers[slots] = [length] * (slots.stop - slots.start)
        for key, state in self.states.items():
            if (tensors := saved(key)) is not None:
                state.restore(slots, self.lengths, tensors, room)
            elif not state.reserve(self.lengths, room):
                continue
            moved(key)


def _empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """torch counts the writes to it, even in inference mode. Our kernels' do not count, so a caller's show."""
    if not torch.is_inference_mode_enabled():
        return torch.empty(shape, dtype=dtype, device=device)
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device=device)


def _runs(values: Iterable[tuple[int, int]]) -> Iterator[tuple[slice, tuple[int, int]]]:
    start = 0
    for value, run in groupby(values):
        slots = slice(start, start := start + len(list(run)))
        yield slots, value
