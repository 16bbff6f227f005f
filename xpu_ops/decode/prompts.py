"""Which prompts are read faster by plans than by the model's own forward, and in what chunks."""

from typing import NamedTuple

import torch

from ..ops import matrix_units
from ..ops.matmul import MAX_TOKENS, VECTOR_TOKENS, Weights
from .fuse import Fused
from .graph import found_in
from .steps import OnUnits


class PromptRule(NamedTuple):
    """A forward costs its host about the same for any short prompt, and a plan's cost grows with each token."""

    longest: int
    """The tokens of all sequences at which the two cost the same, with nothing in the KV cache."""
    least: int
    """A smaller plan is no faster."""
    most: int
    """Nor is a larger one, for each token."""

    def takes(self, tokens: int, past: int) -> bool:
        return tokens * (1 + past / _PAST_AS_DEAR) <= self.longest


# Each token of a step reads the KV cache for itself. At this length that costs about as much as its matmuls.
_PAST_AS_DEAR = 2048


def rule_for(fused: Fused, device: torch.device) -> PromptRule:
    """On an H100 the forward of the Llama 8B takes 24 ms, and each step of 128 tokens 15. In 4 bits it is 40 and 12.

    Without matrix units a step reads the weights once for each `VECTOR_TOKENS`. On a Xeon core, with the Llama of 135M
    in fp32, a forward costs more than one such step and less than two, or more than two with low-bit weights.
    """
    forms = set(found_in(tuple(fused.steps), OnUnits))
    is_low_bit = any(form.bits for form in forms)
    steps = 4 if is_low_bit else 2
    if device.type == "cpu":
        return PromptRule(steps // 2 * VECTOR_TOKENS, 2, VECTOR_TOKENS)
    suit_units = all(map(matrix_units.suit, found_in(tuple(fused.steps), Weights)))
    if suit_units and all(matrix_units.serve(device, fused.logits.dtype, *form) for form in forms):
        return PromptRule((3 if is_low_bit else 1) * MAX_TOKENS, VECTOR_TOKENS, MAX_TOKENS)
    return PromptRule(steps * VECTOR_TOKENS, 2, VECTOR_TOKENS)
