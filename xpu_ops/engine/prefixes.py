"""Gives each sequence its stretch of the pool, and keeps finished ones there for the prompts that start as they do."""

import contextlib
from dataclasses import dataclass, field

import torch

from ..decode.arena import Arena, SavedState
from .sizing import Sizes

_MOST_CHECKPOINTS = 4  # of a sequence: its first, which may end a system prompt, its mark, and its latest


@dataclass(eq=False)
class Passage:
    """A sequence that has a stretch of the pool."""

    tokens: list[int]
    read: int = 0
    """How many tokens the states hold. It may count one that the host has not seen yet."""
    start: int = 0
    capacity: int = 0
    checkpoints: dict[int, SavedState] = field(default_factory=dict)
    """By length, in order."""
    slot: int | None = None
    """None once it has finished."""
    anchor: int = 0
    """A prompt that shares this many tokens goes on from it, and takes its place."""
    mark: int = 0
    """Its job's."""


class Prefixes:
    """The least recently finished go first."""

    def __init__(self, arena: Arena, sizes: Sizes) -> None:
        self._arena, self._sizes = arena, sizes
        self.passages: list[Passage] = []  # the finished ones among them are in the order in which they finished

    def open(self, tokens: list[int], slot: int, capacity: int, reuses: bool) -> Passage | None:
        """With as much of `tokens` read as is known, but not the last. None if the running ones leave no room."""
        if sum(other.capacity for other in self.passages if other.slot is not None) + capacity > self._sizes.pool:
            return None
        source, shared, read = self._best_source(tokens) if reuses else (None, 0, 0)
        inherited = {n: saved for n, saved in source.checkpoints.items() if n <= read} if source else {}
        passage = Passage(tokens, read, checkpoints=inherited)
        takes_over = source is not None and source.slot is None and shared >= source.anchor
        while not takes_over and self._free() < capacity:
            if not (takes_over := (oldest := self._finished()[0]) is source):
                self.drop(oldest)
        passage.slot = slot
        self.passages.append(passage)
        try:
            if source and takes_over:
                passage.start, passage.capacity = source.start, read
                self.drop(source)
            self.grow(passage, capacity)
            if source and not takes_over:
                self._arena.copy(source.start, passage.start, read)
            self._arena.put(slot, passage.start)
            self._arena.restore(slot, read, inherited.get(read))
        except BaseException:
            self.drop(passage)
            raise
        return passage

    def grow(self, passage: Passage, capacity: int) -> bool:
        """False if the other running ones leave no room."""
        finished, more = self._finished(), capacity - passage.capacity
        if self._free() + sum(other.capacity for other in finished) < more:
            return False
        while self._free() < more:
            self.drop(finished.pop(0))
        others = sorted((x for x in self.passages if x is not passage and x.capacity), key=lambda x: x.start)
        starts, ends = [0, *(x.start + x.capacity for x in others)], [*(x.start for x in others), self._sizes.pool]
        gaps = [(start, end) for start, end in zip(starts, ends, strict=True) if end - start >= capacity]
        if passage.capacity and any(start <= passage.start <= end - capacity for start, end in gaps):
            pass
        elif gaps:
            self._move(passage, gaps[0][0])
        else:
            self._compact(passage, others)
        passage.capacity = capacity
        return True

    def checkpoint(self, passage: Passage) -> None:
        """Saves what cannot be cut back to this length, if the budget and the device have room."""
        own, size = passage.checkpoints, self._arena.checkpoint_bytes
        if not size or not passage.read or passage.read in own or passage.slot is None:
            return
        if len(own) >= _MOST_CHECKPOINTS:
            marked = max((length for length in own if length <= passage.mark), default=0)
            del own[next(length for length in list(own)[1:] if length != marked)]
        while self._checkpoint_bytes() + size > self._sizes.checkpoint_bytes:
            if finished := self._finished():
                self.drop(finished[0])
            elif own:
                del own[next(iter(own))]
            else:
                return
        with contextlib.suppress(torch.OutOfMemoryError):
            own[passage.read] = self._arena.save(passage.slot, passage.read)

    def keep(self, passage: Passage, read: int) -> None:
        """It has finished. What steps have read past `read` tokens is taken back."""
        passage.read = read
        self.checkpoint(passage)
        self.drop(passage)
        if self._arena.checkpoint_bytes:
            passage.read = max(passage.checkpoints, default=0)
        if passage.read:
            passage.slot, passage.capacity, passage.tokens = None, passage.read, passage.tokens[: passage.read]
            passage.anchor = min(passage.anchor, passage.read)
            self.passages.append(passage)
            for oldest in self._finished()[: -self._sizes.prefixes]:
                self.drop(oldest)

    def drop(self, passage: Passage) -> None:
        with contextlib.suppress(ValueError):
            self.passages.remove(passage)

    def _finished(self) -> list[Passage]:
        return [passage for passage in self.passages if passage.slot is None]

    def _free(self) -> int:
        return self._sizes.pool - sum(passage.capacity for passage in self.passages)

    def _checkpoint_bytes(self) -> int:
        """Sequences with a common prefix share its checkpoints."""
        distinct = {id(saved): saved for passage in self.passages for saved in passage.checkpoints.values()}
        return sum(part.nbytes for saved in distinct.values() for part in saved)

    def _best_source(self, tokens: list[int]) -> tuple[Passage | None, int, int]:
        """With the tokens that it shares, and how many of those it spares."""
        best: tuple[Passage | None, int, int] = None, 0, 0
        for passage in self.passages:
            shared = shared_length(tokens, passage.tokens)
            read = min(shared, passage.read, len(tokens) - 1)
            if self._arena.checkpoint_bytes:
                read = max((length for length in passage.checkpoints if length <= read), default=0)
            if read and (read, shared) >= (best[2], best[1]):
                best = passage, shared, read
        return best

    def _compact(self, passage: Passage, others: list[Passage]) -> None:
        """Leaves all the free room after `passage`."""
        before = [other for other in others if other.start < passage.start or not passage.capacity]
        start = 0
        for other in (*before, passage):
            self._move(other, start)
            start += other.capacity
        end = self._sizes.pool
        for other in reversed(others[len(before) :]):
            end -= other.capacity
            self._move(other, end)

    def _move(self, passage: Passage, start: int) -> None:
        if start != passage.start:
            self._arena.copy(passage.start, start, min(passage.read, passage.capacity))
            passage.start = start
            if passage.slot is not None:
                self._arena.put(passage.slot, start)


def shared_length(one: list[int], other: list[int]) -> int:
    """Of their common prefix. It compares slices, which is many times faster than a loop over the tokens."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = min((low + high + 1) // 2, 4 * low + 16)
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low
