"""`xpu-ops chat`: a conversation on the server's engine. Only the answers go to standard output."""

import argparse
import contextlib
import dataclasses
import queue
import re
import secrets
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from ...decode.picker import Steering
from ...engine.jobs import Job, Update
from ...hf.serving.service import Service
from ...server.answers import CONTENT, REASONING, Answer, Expected, Part
from ...server.detokenizing import Detokenizer, TextStream
from ...server.errors import RequestError
from ...server.histories import Message
from ...server.templates import ChatTemplate, Prompt
from .. import models
from ..flags import whole
from . import drafts, prompts, services, terminal

_HELP = "Alt-Enter starts a new line, /clear forgets the turns, /think on or off switches reasoning, and /bye ends"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt (default: the model's)")
    prompts.add_arguments(parser, max_new_tokens=1024, default_sampling="the model's")
    parser.add_argument("--top-k", type=whole, metavar="K", help="sample from the K likeliest tokens, or 0 for all")
    parser.add_argument("--seed", type=whole, metavar="N", help="with which sampled answers repeat")
    parser.add_argument(
        "--think", action=argparse.BooleanOptionalAction, help="whether the model reasons first (default: its own way)"
    )
    services.add_arguments(parser, has_slots=False)
    drafts.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    prompts.check_text("the system prompt", arguments.system or "")
    if is_terminal := prompts.standard_input().isatty():
        terminal.check_packages()
    source = models.ModelChoice.from_arguments(arguments)
    longest, tokenizer = services.longest_context(source, arguments.context), source.tokenizer()
    if not tokenizer.chat_template:
        raise ValueError(f"{source.name} has no chat template: use its instruct version, or `xpu-ops generate`")
    history = History(ChatTemplate(tokenizer), arguments.system, arguments.context or longest)
    history.switch_thinking(arguments.think)
    history.prompt_for("Hello", room=1)  # a system prompt that cannot work fails before the weights load
    with services.running(source, tokenizer, arguments, longest, slots=1, prefixes=1) as service:
        history.context, speaker = service.context, Speaker(service, history.template, arguments, is_terminal)
        if is_terminal:
            prompts.note(
                f"{source.name} on {source.device}. Ctrl-C stops an answer, Ctrl-D ends the chat, /help tells more"
            )
        for line in _after_commands(terminal.typed_messages(), history) if is_terminal else sys.stdin or ():
            if not (message := line.strip()):
                continue
            try:
                prompts.check_text("each line", message)
                # Old turns make way early enough for an answer of some length.
                prompt = history.prompt_for(message, min(arguments.max_new_tokens, max(history.context // 4, 1)))
            except ValueError as error:
                if not is_terminal:
                    raise
                prompts.note(str(error))
                continue
            with source.fitting():
                history.turns += [{"role": "user", "content": message}, speaker.answer(prompt)]


class History:
    """The turns that fit in the context."""

    def __init__(self, template: ChatTemplate, system: str | None, context: int) -> None:
        self.template, self.context = template, context
        self.opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[Message] = []
        self._variables: dict[str, Any] = {}

    def switch_thinking(self, thinks: bool | None) -> None:
        self._variables = self.template.variables_for(None, thinks)
        if thinks is not None and not self.template.has_switch:
            prompts.note("the model's chat template has no switch for reasoning")

    def prompt_for(self, message: str, room: int) -> Prompt:
        """The chat up to `message`, less the oldest turns where they leave no `room` to answer."""
        for first in range(0, len(self.turns) + 1, 2):
            messages = [*self.opening, *self.turns[first:], {"role": "user", "content": message}]
            try:
                prompt = self.template.prompt(messages, (), self._variables)
            except RequestError as error:
                raise ValueError(error.problem + ("; try without --system" if self.opening else "")) from None
            if len(prompt.ids) + room <= self.context:
                break
        if len(prompt.ids) >= self.context:
            raise ValueError(
                f"the message and the system prompt have {len(prompt.ids)} tokens, and the model's context holds "
                f"{self.context}: shorten them"
            )
        if first:
            forgotten = "turn" if first == 2 else f"{first // 2} turns"
            prompts.note(f"the context of {self.context} tokens is full: forgetting the oldest {forgotten}")
            del self.turns[:first]
        return prompt


def _after_commands(messages: Iterable[str], history: History) -> Iterator[str]:
    """A message that is one word after a slash is meant as a command. A path such as /etc/hosts is none."""
    for message in messages:
        words = message.split()
        if words == ["/bye"]:
            return
        if words == ["/clear"]:
            history.turns = []
            prompts.note("the turns so far are forgotten")
        elif words in (["/think", "on"], ["/think", "off"]):
            history.switch_thinking(words[1] == "on")
        elif len(words) == 1 and re.fullmatch(r"/[a-z?]+", words[0]):
            prompts.note(_HELP)
        else:
            yield message


class Speaker:
    """Streams answers. If it `parts_reasoning`, that goes to standard error, and otherwise it is part of the answer."""

    def __init__(
        self, service: Service, template: ChatTemplate, arguments: argparse.Namespace, parts_reasoning: bool
    ) -> None:
        self._service, self._most, self._seed = service, arguments.max_new_tokens, arguments.seed
        self._template, self._detokenizer = template if parts_reasoning else None, Detokenizer(template.tokenizer)
        given = {name: x for name in ("temperature", "top_k", "top_p") if (x := getattr(arguments, name)) is not None}
        given = {"draws": False} if arguments.temperature == 0 else given and given | {"draws": True}
        self._rules = dataclasses.replace(service.defaults.rules, **given)

    def answer(self, prompt: Prompt) -> Message:
        defaults, length = self._service.defaults, len(prompt.ids)
        least = max(self._rules.least_length, defaults.least_tokens and length + defaults.least_tokens)
        seed = secrets.randbits(63) if self._seed is None else self._seed % (1 << 63)
        rules = dataclasses.replace(self._rules, seed=seed, least_length=least)
        updates: queue.SimpleQueue[Update] = queue.SimpleQueue()
        limit = min(self._most, self._service.context - length)
        job = Job(prompt.ids, limit, rules, updates.put, Steering(defaults.bias), mark=prompt.mark)
        job.settings = defaults.settings
        answer = Answer(Expected(), self._template, prompt.text)
        shown = self._template.tokens_to_parse() if self._template and answer.is_parsed else ()
        stream, texts, times = TextStream(self._detokenizer, (), shown), {CONTENT: "", REASONING: ""}, []
        with _interruptible(job, updates):
            self._service.submit(job)
            update = Update()
            while not update.finish and not job.is_cancelled:
                update = updates.get()
                if update.error:
                    raise update.error
                if update.token is not None:
                    times.append(time.perf_counter())
                    _show(answer.add(stream.add(update.token)), texts)
            _show([*answer.add(stream.flush()), *answer.end()], texts)
            is_interrupted = job.is_cancelled
        print(flush=True)

        remarks = [f"{len(times)} token{'s' * (len(times) != 1)}"]
        if len(times) > 2:  # the first waits for the prompt, and the second may wait for its plan
            remarks.append(f"{(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s")
        if is_interrupted:
            remarks.append("stopped")
        elif length + len(times) >= self._service.context:
            remarks.append(f"the context of {self._service.context} tokens is full")
        elif len(times) == self._most:
            remarks.append("the most that --max-new-tokens allows")
        prompts.note(", ".join(remarks))
        return {"role": "assistant", CONTENT: ""} | {field: text for field, text in texts.items() if text}


def _show(parts: list[Part], texts: dict[str, str]) -> None:
    for field, text, *_ in parts:
        if field == CONTENT and texts[REASONING] and not texts[CONTENT]:
            print("\n", file=sys.stderr, flush=True)
        texts[field] += text
        if field == REASONING:
            print(f"\033[2m{text}\033[0m" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)
        else:
            print(text, end="", flush=True)


@contextlib.contextmanager
def _interruptible(job: Job, updates: "queue.SimpleQueue[Update]") -> Iterator[None]:
    """Ctrl-C ends the answer, and not the chat."""

    def interrupt(*_: object) -> None:
        job.is_cancelled = True
        updates.put(Update())

    handler = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        job.is_cancelled = True
        signal.signal(signal.SIGINT, handler)
