"""`xpu-ops bench decode --steps`: what each kind of step, and a call itself, cost through `generate`."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...decode import Unplannable
from ...engine.drafter import HitRate
from ...engine.lookup import LookupDrafter
from ...engine.pacing import Pacer
from ...engine.speculation import MAX_DRAFTS
from ...hf.decoding import engine
from ...hf.decoding.drafting import DraftRequest, standing_request
from .timer import wait

BATCH_SIZES, PROMPTS = (1, 2, 8, 16, 32), (16, 128)
_ROUNDS, _FEW_TOKENS, _VERIFIED = 5, 4, 8


class _WrongLookup(LookupDrafter):
    """It does a look-up's work, and has drafts on offer at every token. To it, none is ever right."""

    def __init__(self, prompt: list[int]) -> None:
        super().__init__(prompt)
        self._misses = HitRate(0.85)

    def add(self, token: int) -> None:
        super().add(token)
        self._misses.note(False)

    def chances(self, count: int) -> list[float]:
        return [self._misses.value for _ in range(count)]

    def propose(self, count: int) -> list[int]:
        """Tokens that differ, as experts would then be read for each, and none of which is likely."""
        return random.sample(range(64), count)


class _Unpaced(Pacer):
    def best_count(self, chances: list[float]) -> int:
        return len(chances)


def timed_call(model: Any, batch_size: int, prompt: int, **options: Any) -> Callable[[int], float]:
    """A function that generates so many tokens after a random prompt, and gives the seconds that this took."""
    device, vocabulary = model.device, model.config.get_text_config().vocab_size
    ids = torch.randint(3, vocabulary, (batch_size, prompt), generator=torch.Generator().manual_seed(0)).to(device)
    options |= {"input_ids": ids, "attention_mask": torch.ones_like(ids), "eos_token_id": None, "pad_token_id": 0}

    def seconds(count: int) -> float:
        wait(device)
        start = time.perf_counter()
        model.generate(**options, max_new_tokens=count)
        wait(device)
        return time.perf_counter() - start

    return seconds


def measure_steps(model: Any, prompt: int, tokens: int, **options: Any) -> Iterator[tuple[str, float]]:
    """Each figure's name and its milliseconds. A step's time is the slope between a short call and a long one."""

    def medians(seconds: Callable[[int], float], *counts: int) -> list[float]:
        seconds(max(counts))
        if not (verdict := engine.last_call(model)):
            raise RuntimeError(f"bench decode: --steps is for the plan, and the model is {verdict}")
        rounds = [[seconds(count) for count in counts] for _ in range(_ROUNDS)]
        return [1e3 * statistics.median(times) for times in zip(*rounds, strict=True)]

    def step(batch_size: int = 1, least: int = _FEW_TOKENS) -> float:
        few, many = medians(timed_call(model, batch_size, prompt, **options), least, least + tokens)
        return (many - few) / tokens

    steps = {}
    for batch_size in BATCH_SIZES:
        steps[batch_size] = step(batch_size)
        yield f"a step at batch size {batch_size}", steps[batch_size]
    for length in PROMPTS:
        yield f"the first token, for a prompt of {length}", medians(timed_call(model, 1, length, **options), 1)[0]
    first, few = medians(timed_call(model, 1, prompt, **options), 1, _FEW_TOKENS)
    yield "a call, beyond its first token and its steps", few - first - (_FEW_TOKENS - 1) * steps[1]
    (whole,) = medians(timed_call(model, 1, 1, **options), _FEW_TOKENS)
    yield "a call with a prompt of 1, beyond a step for each token", whole - _FEW_TOKENS * steps[1]
    _check_drafts(model)
    with standing_request(model, DraftRequest(_VERIFIED - 1, look_up=_WrongLookup, pacer=_Unpaced)):
        # The last steps of a call take fewer drafts, so both calls have them all.
        yield f"a step that verifies {_VERIFIED} tokens of one sequence", step(least=_VERIFIED + 1)
    with standing_request(model, DraftRequest(MAX_DRAFTS, look_up=_WrongLookup)):
        yield "a token with look-up on, where no draft is ever right", step()


def _check_drafts(model: Any) -> None:
    """`generate` would go on without them, and a plain step would pass for one with drafts."""
    lease = engine.lease(model, 1)
    try:
        lease.check_runs(model)
    except Unplannable as reason:
        raise RuntimeError(f"bench decode: the model verifies no drafts: {reason}") from None
    finally:
        lease.give_back()
