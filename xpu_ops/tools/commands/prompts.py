"""What `generate` and `chat` share: the sampling flags, reading text, and the room that a prompt leaves."""

import argparse
import io
import math
import sys
from typing import Any, TextIO

from ..flags import positive

Messages = list[dict[str, str]]


def add_arguments(parser: argparse.ArgumentParser, max_new_tokens: int, default_sampling: str) -> None:
    parser.add_argument(
        "--max-new-tokens", type=positive, default=max_new_tokens, metavar="N", help="default: %(default)s"
    )
    parser.add_argument(
        "--temperature",
        type=_temperature,
        metavar="T",
        help=f"0 takes the likeliest token (default: {default_sampling})",
    )
    parser.add_argument("--top-p", type=_share, metavar="P", help="sample from the likeliest tokens that add up to P")


def sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    """`generate`'s options for the flags: none where none is given."""
    if arguments.temperature == 0:
        return {"do_sample": False}
    given = {name: value for name in ("temperature", "top_p") if (value := getattr(arguments, name)) is not None}
    return given and given | {"do_sample": True}


def standard_input() -> TextIO:
    """A file or a pipe is read as UTF-8, with or without a byte order mark, and with any line ends."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        if sys.stdin.isatty():
            sys.stdin.reconfigure(errors="surrogateescape")
        else:
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    return sys.stdin or io.StringIO()


def check_text(name: str, text: str) -> None:
    if any(character == "\0" or "\ud800" <= character <= "\udfff" for character in text):
        raise ValueError(f"expected {name} in UTF-8, got other bytes: convert it, for example with iconv")


def encode_chat(tokenizer: Any, messages: Messages) -> list[int]:
    from jinja2 import TemplateError

    try:
        return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"])
    except TemplateError as error:
        raise ValueError(f"the model's chat template refuses these messages: {error}") from None


def context_length(config: Any) -> int:
    """The most tokens that a prompt and its answer may have together."""
    config = config.get_text_config()
    length = getattr(config, "max_position_embeddings", None) or sys.maxsize
    scaling = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if (scaling.get("rope_type") or scaling.get("type")) in ("dynamic", "yarn"):  # these reach past the stated length
        trained = scaling.get("original_max_position_embeddings") or length
        return max(length, int(trained * (scaling.get("factor") or 1)))
    return length


def note(text: str) -> None:
    """Tells the user something that is no part of an answer."""
    print(f"[{text}]", file=sys.stderr, flush=True)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _temperature(text: str) -> float:
    if not (_number(text) == 0 or 1e-5 <= _number(text) < math.inf):  # a smaller one can overflow the logits
        raise argparse.ArgumentTypeError(f"expected 0, or a number from 0.00001 up, got {text!r}")
    return float(text)


def _share(text: str) -> float:
    if not 0 < _number(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected a number above 0 and up to 1, got {text!r}")
    return float(text)
