"""Drafts what a smaller model would choose, under the same rules and with the same random numbers."""

from typing import Protocol

import torch
from torch import Tensor

from ..decode.sampler import Progress, Sampler, generator_ahead
from .drafter import HitRate

_PRIOR = 0.7
_FIRST_REST = 16  # tokens without a draft, after which the misses are forgotten. It doubles each time.


class Reader(Protocol):
    """A model that follows a text, and can run ahead of it."""

    sampler: Sampler
    longest: float
    """The most tokens that it can take."""

    def read(self, text: list[int]) -> Tensor:
        """Drops what `step` has added, reads what the text has gained, and gives the logits after it."""

    def step(self) -> Tensor:
        """The logits after one token more: the sampler's."""


class ModelDrafter:
    """It reads the text only when it is asked for drafts, and waits for the device once for all of them."""

    def __init__(self, reader: Reader, prompt: list[int], leader: Sampler) -> None:
        """`leader` chooses the real tokens."""
        self._reader, self._text, self._leader = reader, list(prompt), leader
        self._rate, self._untested = HitRate(_PRIOR), list[int]()
        self._rested, self._longest_rest = 0, _FIRST_REST

    def add(self, token: int) -> None:
        self._text.append(token)
        if self._untested:
            self._rate.note(is_hit := self._untested[0] == token)
            self._untested, self._rested = self._untested[1:] if is_hit else [], 0
        elif (rested := self._rested + 1) < self._longest_rest:
            self._rested = rested
        else:
            self._rate, self._rested, self._longest_rest = HitRate(_PRIOR), 0, 2 * self._longest_rest

    def chances(self, count: int) -> list[float]:
        return [self._rate.value] * int(min(count, self._reader.longest - len(self._text)))

    def propose(self, count: int) -> list[int]:
        reader, length = self._reader, len(self._text)
        sampler = reader.sampler
        sampler.follow(self._leader)
        generator = generator_ahead(sampler.tokens.device) if sampler.rules.takes_noise else None
        drafts = torch.empty(count, 1, dtype=torch.int64, device=sampler.tokens.device)
        for ahead, draft in enumerate(drafts):
            logits = reader.step() if ahead else reader.read(self._text)
            sampler.draw_noise(generator)
            sampler.launch(logits, length + ahead, Progress(length + ahead), None)
            draft.copy_(sampler.tokens)
        self._untested = drafts[:, 0].tolist()
        return list(self._untested)
