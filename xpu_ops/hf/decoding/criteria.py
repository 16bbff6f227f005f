"""A call's stopping criteria: on the host where they need only the tokens and the length, and else in torch."""

from typing import Any

import torch
from torch import Tensor

from ...decode.readback import Readback
from . import seams
from .processors import token_ids


class HostCriterion:
    """A base for our own criteria that read nothing but the shape of the ids, and that change nothing."""


class Criteria:
    def __init__(self, criteria: Any, batch_size: int, device: torch.device, may_change: bool) -> None:
        """`may_change` says whether a processor or a criterion has the caller's own code."""
        import transformers as t

        self.pads_finished = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self.max_length: int | None = criteria.max_length
        by_token = [c for c in criteria if seams.is_unchanged(c, t.EosTokenCriteria)]
        self._by_shape = [
            c
            for c in criteria
            if isinstance(c, HostCriterion) or seams.is_unchanged(c, t.MaxLengthCriteria, t.MaxTimeCriteria)
        ]
        self.run_in_torch = may_change or len(by_token) + len(self._by_shape) < len(criteria)
        """Whether one is unknown. It may then look at anything and change it, so all run in their own order."""
        self._criteria = criteria
        self._stops = {stop for criterion in by_token for stop in token_ids(criterion.eos_token_id)}
        self._nothing = torch.zeros((), dtype=torch.int64, device="cpu")
        self._verdicts = Readback(batch_size, device) if self.run_in_torch else None

    def queue(self, ids: Tensor, scores: Any, stream: torch.Stream | None) -> None:
        """Runs them in torch. Their verdicts reach the host without a wait for whatever is queued next."""
        if self._verdicts:
            self._verdicts.memory.copy_(self._criteria(ids, scores).long(), non_blocking=True)
            self._verdicts.mark(stream)

    def stopped(self, tokens: list[int], length: int, scores: Any) -> int:
        """A bit for each sequence that stops with these tokens."""
        if self._verdicts:
            done = self._verdicts.read()
        else:
            shape = self._nothing.expand(1, length)
            stops_all = any([bool(criterion(shape, scores)) for criterion in self._by_shape])  # noqa: C419 - each runs
            done = [stops_all or token in self._stops for token in tokens]
        return sum(is_done << index for index, is_done in enumerate(done))
