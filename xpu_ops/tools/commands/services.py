"""What `chat` and `serve` share: the engine's flags, and starting it on the model that the flags name."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

from ...decode.picker import MAX_ROWS
from ...engine.sizing import DEFAULT_SLOTS, Wishes
from ...hf.serving.service import Service
from .. import memory, models
from ..flags import positive
from . import drafts, prompts


def add_arguments(parser: argparse.ArgumentParser, has_slots: bool) -> None:
    parser.add_argument(
        "--context",
        type=positive,
        metavar="N",
        help="the most tokens of a prompt and its answer (default: the model's, or as many as fit)",
    )
    if has_slots:
        summary = f"how many answers run at once, up to {MAX_ROWS} (default: {DEFAULT_SLOTS}, or as many as fit)"
        parser.add_argument("--slots", type=_slots, metavar="N", help=summary)


def longest_context(source: models.ModelChoice, asked: int | None) -> int:
    """The model's own, which is checked before its weights are loaded."""
    longest = prompts.context_length(source.config())
    if asked and not 2 <= asked <= longest:
        raise ValueError(
            f"--context: expected 2 to {longest} tokens, which is the context of {source.name}, got {asked}"
        )
    return longest


@contextlib.contextmanager
def running(
    source: models.ModelChoice, tokenizer: Any, arguments: argparse.Namespace, longest: int, **wishes: int
) -> Iterator[Service]:
    model, request = drafts.load(source, arguments.draft)
    wanted = Wishes(memory.for_states(source.device), longest, arguments.context, vars(arguments).get("slots"))
    with source.fitting():
        service = Service(models.stop_at_eos(model, tokenizer), wanted._replace(**wishes), request)
    with service:
        if service.refusal:
            how = "is off the engine's decode plan, and answers one request at a time through generate"
            prompts.note(f"{source.name} {how}: {service.refusal}")
        yield service


def _slots(text: str) -> int:
    if positive(text) > MAX_ROWS:
        raise argparse.ArgumentTypeError(f"expected at most {MAX_ROWS}, got {text!r}")
    return int(text)
