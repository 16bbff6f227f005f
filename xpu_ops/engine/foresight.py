"""Chooses the token after each position of a verifying step at once, so that the host waits once for all of them."""

import torch
from torch import Tensor

from ..decode.sampler import Progress, Sampler, generator_ahead, random_state


class Foresight:
    """Row i of `logits` follows the first i drafts, after `length` tokens. `sampler` has a row for each."""

    def __init__(self, leader: Sampler, sampler: Sampler, logits: Tensor, drafts: list[int], length: int) -> None:
        self._leader, self._sampler = leader, sampler
        self._states: list[Tensor] = []  # of the default generator, before each token
        self._count = len(drafts) + 1
        if length < leader.rules.least_length:  # one launch bans the stop tokens in all rows or in none
            self._count = min(self._count, leader.rules.least_length - length)
        sampler.follow(leader, drafts)
        if leader.rules.draws:
            generator = generator_ahead(logits.device)
            for row in range(self._count):
                self._states.append(generator.get_state())
                sampler.draw_noise(generator, row)
        sampler.launch(logits, length, Progress(0), None)
        self._tokens: list[int] | None = None

    def choose(self, row: int, cached: int) -> bool:
        """Leaves the leader as its own choice from this row would. If it cannot, it does nothing and returns False."""
        if self._tokens is None:
            self._tokens = self._sampler.read_unchecked()
        if row >= self._count or self._tokens[row] < 0:
            return False
        if self._states and not torch.equal(self._states[row], random_state(self._leader.tokens.device)):
            return False  # another thread has drawn these numbers
        self._leader.accept(self._tokens[row], cached)
        return True
