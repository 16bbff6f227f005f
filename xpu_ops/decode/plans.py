"""The plans of one traced step that serve one batch of sequences, each made when it is first wanted."""

from collections.abc import Iterator
from typing import Any

import torch

from .borrowed import BorrowedStep
from .plan import Plan


class Plans:
    """`single` takes one token of each sequence. They serve one call at a time, on one stream."""

    def __init__(self, step: BorrowedStep, batch_size: int, device: torch.device) -> None:
        self._step, self._device = step, device
        self.single = self._new(batch_size)
        self._with_runs: dict[tuple[int, int | None], Plan] = {}
        self.spare: Any = None
        """What the last call has left for the next, such as states that the plans are still bound to."""

    def with_runs(self, count: int, picks: int | None = None) -> Plan:
        """Bind it at once: until then it keeps the weights alive."""
        if (count, picks) not in self._with_runs:
            self._with_runs[count, picks] = self._new(count, True, picks)
        return self._with_runs[count, picks]

    def discard(self, plan: Plan) -> None:
        self._with_runs = {key: other for key, other in self._with_runs.items() if other is not plan}

    def _new(self, count: int, has_runs: bool = False, picks: int | None = None) -> Plan:
        # Later calls may be outside inference mode, and must be able to write the plan's memory.
        with torch.inference_mode(False):
            return Plan(self._step.fused(), count, self._device, has_runs, picks)


def size_for(count: int, least: int = 2) -> int:
    """Plans with runs come in powers of two, and idle tokens fill them up."""
    return max(least, 1 << (count - 1).bit_length())


def chunks_of(length: int, batch_size: int, least: int, most: int) -> Iterator[tuple[int, int, int]]:
    """For each step that reads `length` tokens of each sequence: its first, how many, and the size of its plan."""
    widest = max(most // batch_size, 1)
    for first in range(0, length, widest):
        width = min(widest, length - first)
        yield first, width, size_for(width * batch_size, least)
