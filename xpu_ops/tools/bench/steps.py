"""`xpu-ops bench decode --steps`: what each kind of step, and a call itself, cost through `generate`."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...hf.decoding import engine
from .timer import wait

BATCH_SIZES, PROMPTS = (1, 2, 8, 16, 32), (16, 128)
_ROUNDS, _FEW_TOKENS = 5, 4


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

    def step(batch_size: int = 1, **more: Any) -> float:
        few, many = medians(timed_call(model, batch_size, prompt, **options, **more), _FEW_TOKENS, _FEW_TOKENS + tokens)
        return (many - few) / tokens

    steps = {}
    for batch_size in BATCH_SIZES:
        steps[batch_size] = step(batch_size)
        yield f"a step at batch size {batch_size}", steps[batch_size]
    for length in PROMPTS:
        yield f"the first token, for a prompt of {length}", medians(timed_call(model, 1, length, **options), 1)[0]
    first, few = medians(timed_call(model, 1, prompt, **options), 1, _FEW_TOKENS)
    yield "a call, beyond its first token and its steps", few - first - (_FEW_TOKENS - 1) * steps[1]
