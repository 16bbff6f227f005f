"""Drafts for a sequence that has the engine to itself. In a batch, the rows that drafts would take have work."""

import contextlib
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from ..decode.plans import size_for
from ..decode.sampler import Rules
from .drafter import Drafter
from .pacing import Pacer
from .runner import Observer


class DraftSource(NamedTuple):
    open: Callable[[list[int], Rules, contextlib.ExitStack], tuple[Drafter, Observer | None]]
    pacer: Callable[[], Pacer]
    observes: bool
    """Whether its drafters want to see the prompt being read."""


class Solo:
    def __init__(self, source: DraftSource, tokens: list[int], rules: Rules, most: int) -> None:
        self._stack, self._most, self._pacer = contextlib.ExitStack(), most, source.pacer()
        self._drafter, self.observer = source.open(tokens, rules, self._stack)
        self.count = 0
        """How many drafts would pay after the last token that was added."""
        self._since: float | None = None

    def add(self, tokens: list[int], drafts: int) -> None:
        """What a step with so many drafts has given."""
        now = perf_counter()
        if self._since is not None:
            self._pacer.note_step(size_for(drafts + 1, 1), now - self._since)
        self._since = now
        for token in tokens:
            self._drafter.add(token)
        self.count = self._pacer.best_count(self._drafter.chances(self._most))

    def propose(self, most: int) -> list[int]:
        if (count := min(self.count, most)) <= 0:
            return []
        start = perf_counter()
        drafts = self._drafter.propose(count)
        self._since = perf_counter()
        self._pacer.note_drafts(count, self._since - start)
        return drafts

    def close(self) -> None:
        self._stack.close()
