"""`xpu-ops generate`: streams a patched model's text, then compares its speed with the stock model's."""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

import xpu_ops

from ...hf.swap import form_of
from ...weights.form import LowBitMatrix
from .. import models
from ..bench.timer import wait
from ..info import hardware
from . import drafts, prompts

_TIMED_TOKENS, _ROUNDS = 32, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="default: standard input")
    models.add_arguments(parser)
    prompts.add_arguments(parser, max_new_tokens=96, default_sampling="0")
    drafts.add_arguments(parser)
    parser.add_argument("--quiet", action="store_true", help="print the answer alone, and time nothing")


def run(arguments: argparse.Namespace) -> None:
    prompt = _read_prompt(arguments.prompt)
    source = models.ModelChoice.from_arguments(arguments)
    context, tokenizer = prompts.context_length(source.config()), source.tokenizer()
    if tokenizer.chat_template:
        ids = prompts.encode_chat(tokenizer, [{"role": "user", "content": prompt}])
    else:
        ids = tokenizer(prompt)["input_ids"]
    if len(ids) >= context:
        raise ValueError(f"the prompt has {len(ids)} tokens, and the model's context holds {context}: shorten it")
    limit = min(arguments.max_new_tokens, context - len(ids))

    from .streamer import AnswerStreamer

    model, request = drafts.load(source, arguments.draft)
    drafting = drafts.options_for(model, request)
    model, inputs = models.stop_at_eos(model, tokenizer), torch.tensor([ids], device=source.device)
    options = {"input_ids": inputs, "attention_mask": torch.ones_like(inputs), "pad_token_id": tokenizer.eos_token_id}
    options |= prompts.sampling(arguments) or {"do_sample": False}
    if not arguments.quiet:
        print(xpu_ops.patch(model), end="\n\n", flush=True)
    with source.fitting():
        streamer = AnswerStreamer(tokenizer)
        if model.generate(**options, **drafting, max_new_tokens=limit, streamer=streamer).shape[1] >= context:
            prompts.note(f"the context of {context} tokens is full")
        if not arguments.quiet:
            print(f"\n{_speeds(model, options, drafting, min(limit, _TIMED_TOKENS), source.device)}")


def _read_prompt(prompt: str | None) -> str:
    if prompt is None:
        stream = prompts.standard_input()
        if stream.isatty():
            raise ValueError("generate: expected a prompt, as an argument or from a pipe; or try `xpu-ops chat`")
        prompt = stream.read().removesuffix("\n")
    if not prompt.strip():
        raise ValueError("generate: expected a prompt, got an empty one")
    prompts.check_text("the prompt", prompt)
    return prompt


def _speeds(model: Any, options: dict[str, Any], drafting: dict[str, Any], tokens: int, device: torch.device) -> str:
    def generate(count: int) -> None:
        model.generate(**options, **drafting if form_of(model) else {}, min_new_tokens=count, max_new_tokens=count)

    def patch() -> None:
        xpu_ops.patch(model)
        generate(min(tokens, 3))  # makes the decode plan, which `unpatch` drops

    # Without the patch, low-bit layers would still run our kernels: that is no stock model to compare with.
    bits = min((module.bits for module in model.modules() if isinstance(module, LowBitMatrix)), default=None)
    switches = {"patched": patch} if bits else {"stock": lambda: xpu_ops.unpatch(model), "patched": patch}
    seconds = time_variants(switches, lambda: generate(tokens), device, _ROUNDS)
    speeds = ", ".join(f"{variant} {tokens / taken:.1f} tokens/s" for variant, taken in seconds.items())
    precision = str(model.dtype).removeprefix("torch.") + (f" with {bits}-bit weights" if bits else "")
    return f"{speeds} ({hardware(device)}, {precision}, {tokens} tokens)"


def time_variants(
    switches: Mapping[str, Callable[[], Any]], work: Callable[[], Any], device: torch.device, rounds: int
) -> dict[str, float]:
    """The median wall time of `work` after each switch, interleaved, with one more round first to warm up."""
    samples: dict[str, list[float]] = {variant: [] for variant in switches}
    for _ in range(1 + rounds):
        for variant, switch in switches.items():
            switch()
            wait(device)
            start = time.perf_counter()
            work()
            wait(device)
            samples[variant].append(time.perf_counter() - start)
    return {variant: statistics.median(times[1:]) for variant, times in samples.items()}
