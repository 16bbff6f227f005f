"""What proposes drafts: guesses at the next tokens, which one step of the model then verifies."""

from typing import Protocol


class Drafter(Protocol):
    """It follows one sequence. A wrong draft costs time, and never changes the text."""

    def add(self, token: int) -> None:
        """The sequence has got this token."""

    def chances(self, count: int) -> list[float]:
        """For each draft that it could propose now, up to `count`: how likely it is right, if those before it are."""

    def propose(self, count: int) -> list[int]:
        """At most as many as `chances` gave."""


class HitRate:
    """How often guesses of one kind have been right of late."""

    _FADE, _PRIOR_WEIGHT = 0.95, 3.0

    def __init__(self, prior: float) -> None:
        self._hits, self._guesses = prior * self._PRIOR_WEIGHT, self._PRIOR_WEIGHT
        self.value = prior

    def note(self, is_hit: bool) -> None:
        self._hits, self._guesses = self._FADE * self._hits + is_hit, self._FADE * self._guesses + 1
        self.value = self._hits / self._guesses
