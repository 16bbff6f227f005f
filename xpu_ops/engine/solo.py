"""Drafts for a sequence that has the engine to itself. In a batch, the rows that drafts would take have work."""

import contextlib
import logging
from collections.abc import Callable, Iterator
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
    """It follows `tokens`, which grow. If its drafter fails, the sequence goes on without drafts."""

    def __init__(self, source: DraftSource, tokens: list[int], rules: Rules, most: int) -> None:
        self.tokens, self._known, self._most = tokens, len(tokens), most
        self._stack, self._pacer = contextlib.ExitStack(), source.pacer()
        self._drafter: Drafter | None = None
        self.observer: Observer | None = None
        self.count = 0
        """How many drafts would pay after the last token that it has seen."""
        self._since: float | None = None
        with self._trying():
            self._drafter, self.observer = source.open(tokens, rules, self._stack)

    def pause(self) -> None:
        """Other sequences share the steps from now on."""
        self.count, self._since = 0, None

    def follow(self, drafts: int) -> None:
        """A step with so many drafts has given its tokens."""
        now = perf_counter()
        if self._since is not None:
            self._pacer.note_step(size_for(drafts + 1, 1), now - self._since)
        if self._drafter:
            for token in self.tokens[self._known :]:
                self._drafter.add(token)
            self._since, self._known = now, len(self.tokens)
            self.count = self._pacer.best_count(self._drafter.chances(self._most))

    def propose(self, most: int) -> list[int]:
        if self._drafter and (count := min(self.count, most)) > 0:
            with self._trying():
                start = perf_counter()
                drafts = self._drafter.propose(count)
                self._since = perf_counter()
                self._pacer.note_drafts(count, self._since - start)
                return drafts
        return []

    def close(self) -> None:
        self._drafter = self.observer = None
        self.pause()
        self._stack.close()

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logging.getLogger("xpu_ops").warning("an answer goes on without drafts: %s", error)
            self.close()
