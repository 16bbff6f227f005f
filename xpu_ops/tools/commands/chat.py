"""`xpu-ops chat`: a conversation that keeps its cache. Only the answers go to standard output."""

import argparse
import contextlib
import copy
import inspect
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

from ...hf.decoding.criteria import HostCriterion
from .. import models
from ..memory import RECURRENT_STATES, states_of
from . import drafts, prompts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt (default: the model's)")
    prompts.add_arguments(parser, max_new_tokens=1024, default_sampling="the model's")
    drafts.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    prompts.check_text("the system prompt", arguments.system or "")
    source = models.ModelChoice.from_arguments(arguments)
    context, tokenizer = prompts.context_length(source.config()), source.tokenizer()
    if not tokenizer.chat_template:
        raise ValueError(f"{source.name} has no chat template: use its instruct version, or `xpu-ops generate`")
    history = History(tokenizer, arguments.system, context)
    history.prompt_for("Hello", room=1)  # a system prompt that cannot work fails before the weights load
    model, drafting = drafts.load(source, arguments.draft)
    speaker = Speaker(models.stop_at_eos(model, tokenizer), tokenizer, prompts.sampling(arguments) | drafting)

    is_terminal = prompts.standard_input().isatty()
    if is_terminal:
        prompts.note(f"{source.name} on {source.device}. Ctrl-C stops an answer, and Ctrl-D ends the chat")
    for line in _typed_lines() if is_terminal else sys.stdin or ():
        if not (message := line.strip()):
            continue
        try:
            prompts.check_text("each line", message)
            # Old turns make way early enough for an answer of some length.
            ids = history.prompt_for(message, room=min(arguments.max_new_tokens, max(context // 4, 1)))
        except ValueError as error:
            if not is_terminal:
                raise
            prompts.note(str(error))
            continue
        with source.fitting():
            history.add(message, speaker.answer(ids, arguments.max_new_tokens, context))


class History:
    """The turns that fit in the model's context."""

    def __init__(self, tokenizer: Any, system: str | None, context: int) -> None:
        self.tokenizer, self.context = tokenizer, context
        self.opening: prompts.Messages = [] if system is None else [{"role": "system", "content": system}]
        self.turns: prompts.Messages = []

    def prompt_for(self, message: str, room: int) -> list[int]:
        """The tokens of the chat up to `message`, less the oldest turns where they leave no `room` to answer."""
        for first in range(0, len(self.turns) + 1, 2):
            messages = [*self.opening, *self.turns[first:], {"role": "user", "content": message}]
            ids = prompts.encode_chat(self.tokenizer, messages)
            if len(ids) + room <= self.context:
                break
        if len(ids) >= self.context:
            raise ValueError(
                f"the message and the system prompt have {len(ids)} tokens, and the model's context holds "
                f"{self.context}: shorten them"
            )
        if first:
            forgotten = "turn" if first == 2 else f"{first // 2} turns"
            prompts.note(f"the context of {self.context} tokens is full: forgetting the oldest {forgotten}")
            del self.turns[:first]
        return ids

    def add(self, message: str, answer: str) -> None:
        self.turns += [{"role": "user", "content": message}, {"role": "assistant", "content": answer}]


class Speaker:
    """Streams answers, and reads only the part of each prompt that its cache does not hold."""

    def __init__(self, model: Any, tokenizer: Any, options: dict[str, Any]) -> None:
        self.model, self.tokenizer, self.options = model, tokenizer, options
        # transformers renamed the argument during version 5.
        self.cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self.cache: Any = None
        self.cached: list[int] = []
        self.can_extend: bool | None = None  # a cache, by several tokens at once

    def answer(self, ids: list[int], max_new_tokens: int, context: int) -> str:
        from transformers import StoppingCriteriaList

        from .streamer import AnswerStreamer

        cache = self._take_cache(ids)
        inputs = torch.tensor([ids], device=self.model.device)
        with AnswerMonitor() as monitor:
            output = self.model.generate(
                input_ids=inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=min(max_new_tokens, context - len(ids)),
                pad_token_id=self.tokenizer.eos_token_id,
                streamer=AnswerStreamer(self.tokenizer),
                stopping_criteria=StoppingCriteriaList([monitor]),
                return_dict_in_generate=True,
                **self.options,
                **({} if cache is None else {self.cache_name: cache}),
            )
        tokens = output.sequences[0].tolist()
        self._keep(output.cache if hasattr(output, "cache") else output.past_key_values, tokens)

        count = len(tokens) - len(ids)
        remarks = [f"{count} token{'s' * (count != 1)}", *monitor.speed()]
        if monitor.is_interrupted:
            remarks.append("stopped")
        elif len(tokens) >= context:
            remarks.append(f"the context of {context} tokens is full")
        elif count == max_new_tokens:
            remarks.append("the most that --max-new-tokens allows")
        prompts.note(", ".join(remarks))
        return str(self.tokenizer.decode(tokens[len(ids) :], skip_special_tokens=True))

    def _keep(self, cache: Any, tokens: list[int]) -> None:
        """If it is sure to take several tokens more."""
        from transformers import DynamicCache

        if self.model.generation_config.cache_implementation or not isinstance(cache, DynamicCache):
            return
        layers = getattr(cache, "layers", ())
        lengths = {layer.get_seq_length() for layer in layers if getattr(layer, "keys", None) is not None}
        if hasattr(cache, "conv_states") or lengths != {len(tokens) - 1}:
            return
        if self.can_extend is None:
            self.can_extend = not _is_recurrent(cache) or self._continues_its_state(tokens[-3:])
        if self.can_extend:
            self.cache, self.cached = cache, tokens[:-1]

    @torch.no_grad()
    def _continues_its_state(self, tokens: list[int]) -> bool:
        """Some releases of transformers start a recurrent layer afresh whenever it gets more than one token."""
        ids = torch.tensor([tokens], device=self.model.device)
        cache = self.model(input_ids=ids, use_cache=True)[self.cache_name]

        def logits(changed: str = "") -> torch.Tensor:
            own = copy.deepcopy(cache)
            for state in _states(own, changed):
                state += 1
            return self.model(input_ids=ids, use_cache=True, **{self.cache_name: own}).logits

        unchanged = logits()
        return not any(torch.equal(logits(name), unchanged) for name in RECURRENT_STATES if _states(cache, name))

    def _take_cache(self, ids: list[int]) -> Any:
        """The cache, cut back to what it shares with `ids`, or None.

        A template may rewrite earlier turns, and an answer's text may come back as other tokens.
        """
        cache, cached = self.cache, self.cached
        self.cache, self.cached = None, []
        pairs = list(zip(cached, ids[:-1], strict=False))  # the last token is read anew, for its logits
        shared = next((index for index, (old, new) in enumerate(pairs) if old != new), len(pairs))
        if not shared or (shared < len(cached) and _is_recurrent(cache)):  # such a state cannot go back
            return None
        if shared < len(cached):
            try:
                cache.crop(shared - len(cached))
            except (RuntimeError, ValueError):  # a sliding window that has moved on cannot go back
                return None
        return cache


def _is_recurrent(cache: Any) -> bool:
    return any(_states(cache, name) for name in RECURRENT_STATES)


def _states(cache: Any, name: str) -> list[torch.Tensor]:
    return [state for layer in cache.layers for state in states_of(layer, name)]


class AnswerMonitor(HostCriterion):
    """A stopping criterion that times the tokens, and ends the answer after Ctrl-C.

    An exception would leave the cache with a token in some layers and not in others.
    """

    def __init__(self) -> None:
        self.is_interrupted = False
        self.times: list[float] = []

    def __enter__(self) -> "AnswerMonitor":
        self.handler = signal.signal(signal.SIGINT, lambda *_: setattr(self, "is_interrupted", True))
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGINT, self.handler)

    def __call__(self, input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        self.times.append(time.perf_counter())
        return torch.full(input_ids.shape[:1], self.is_interrupted, device=input_ids.device)

    def speed(self) -> list[str]:
        """From the second token on: the first waits for the prompt, and the second may wait for the decode plan."""
        times = self.times[1:]
        return [f"{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"] if len(times) > 1 else []


def _typed_lines() -> Iterator[str]:
    can_edit = sys.stdout.isatty()  # otherwise `input` would write its prompt among the answers
    if can_edit:
        with contextlib.suppress(ModuleNotFoundError):
            import readline  # noqa: F401 - gives `input` line editing and a history
    while True:
        try:
            if not can_edit:
                print("> ", end="", file=sys.stderr, flush=True)
            line = input("> " if can_edit else "")
        except KeyboardInterrupt:
            print(file=sys.stderr)
            prompts.note("Ctrl-D ends the chat")
        except EOFError:
            print(file=sys.stderr)
            return
        else:
            yield line
