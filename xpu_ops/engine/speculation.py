"""Gets the logits of several tokens of one sequence from one step, by guessing the tokens.

Each token is still chosen from its own logits, in turn, as it would be without drafts. Where it equals the next draft,
the logits after it are there already. So nothing but the time depends on the drafts.
"""

from time import perf_counter
from typing import Protocol

from torch import Tensor

from ..decode.plan import Plan
from ..decode.sampler import Sampler
from .drafter import Drafter
from .foresight import Foresight
from .pacing import Pacer

MAX_DRAFTS = 15
MAX_RECURRENT_DRAFTS = 7  # each needs a copy of the recurrent states


class Steps(Protocol):
    """Queues a sequence's next step, and commits none of its tokens."""

    def step(self) -> Tensor:
        """The logits after the sampler's token."""

    def verify(self, tokens: list[int]) -> Plan:
        """The plan that has a row of logits after each of these."""


class Speculation:
    """For each token: choose it, with `choose` or else with `sampler`; `add` it; and get the `next_logits`.

    Unless it `waits`, a plain step may be queued before the token is added, in place of `next_logits`.
    """

    def __init__(self, drafter: Drafter, most: int, sampler: Sampler, pacer: Pacer, length: int) -> None:
        """A step takes at most `most` drafts. The sequence has `length` tokens."""
        self.most, self._drafter, self._sampler, self._pacer, self._length = most, drafter, sampler, pacer, length
        self.foresees = False
        """Whether nothing but the sampler's rules, which stay as they are, has a say in the tokens."""
        self.tokens = self.kept = 0
        """How many were added, and how many of those were drafts that spared a step."""
        self._token = self._count = 0  # the last token, and how many drafts after it would pay
        self._size, self._since = 0, 0.0  # of the step that is being timed
        self.forget()

    @property
    def waits(self) -> bool:
        return self._is_hit or self._count > 0

    def forget(self) -> None:
        """The logits of the drafts no longer hold."""
        self._drafts: list[int] = []
        self._logits: tuple[Tensor, ...] = ()
        self._foresight: Foresight | None = None
        self._row, self._is_hit = 0, False

    def choose(self, cached: int) -> bool:
        """Whether the sampler now has the next token, whose position is `cached`."""
        return self._foresight is not None and self._foresight.choose(self._row, cached)

    def add(self, token: int) -> None:
        now = perf_counter()
        if self._size:
            self._pacer.note_step(self._size, now - self._since)
        self._token, self._since = token, now
        self._length, self.tokens = self._length + 1, self.tokens + 1
        self._drafter.add(token)
        if self._drafts[self._row : self._row + 1] == [token]:
            self._row, self._is_hit, self._size, self._count = self._row + 1, True, 0, 0
        else:
            self.forget()
            self._size, self._count = 1, self._pacer.best_count(self._drafter.chances(self.most))

    def next_logits(self, steps: Steps, most: int) -> Tensor:
        """Those after the last token. No more than `most` drafts could be of use."""
        if self._is_hit:
            self.kept += 1
            return self._logits[self._row]
        if (count := min(self._count, most)) <= 0:
            return steps.step()
        start = perf_counter()
        # A prompt may hold ids that stand for an image, and that no step can take.
        drafts = [draft if 0 <= draft < self._sampler.vocabulary else 0 for draft in self._drafter.propose(count)]
        drafting = perf_counter() - start
        self._pacer.note_drafts(count, drafting)
        plan = steps.verify([self._token, *drafts])
        self._drafts, self._logits = drafts, plan.logits.split(1)
        self._size, self._since = len(plan.ids), self._since + drafting
        if self.foresees:
            self._foresight = Foresight(self._sampler, plan.sampler, plan.logits, drafts, self._length)
        return self._logits[0]
