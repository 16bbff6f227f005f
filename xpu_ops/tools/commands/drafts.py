"""The `--draft` flag of `chat`, `serve` and `generate`."""

import argparse
import dataclasses
from typing import Any

import xpu_ops

from ...engine.lookup import LookupDrafter
from ...engine.speculation import MAX_DRAFTS
from ...hf.decoding.drafting import DraftRequest, set_standing_request
from ..models import ModelChoice

_WAYS = ("lookup", "head", "none")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--draft",
        metavar="WAY",
        help="what guesses the next tokens, for speed: lookup, in the text so far; head, Qwen3.5's own; a smaller "
        "model's name or folder; or none, with which 16-bit answers repeat exactly (default: lookup)",
    )


def load(source: ModelChoice, way: str | None) -> tuple[Any, DraftRequest | None]:
    """The model, and its drafts. A draft model that cannot work fails before any weights are loaded."""
    draft = None if way is None or way in _WAYS else _draft_model(source, way)
    model = source.model(draft_head=way == "head")
    if way == "none":
        return model, None
    # transformers' own loop for drafts samples other tokens, and refuses some models.
    if way and not (verdict := xpu_ops.patch(model).decode):
        raise ValueError(f"--draft needs the decode plan, and {source.name} is {verdict}")
    if draft:
        return model, DraftRequest(MAX_DRAFTS, draft.model())
    return model, DraftRequest(MAX_DRAFTS, look_up=None if way == "head" else LookupDrafter)


def options_for(model: Any, request: DraftRequest | None) -> dict[str, Any]:
    """Those of `generate`."""
    if (
        request and request.look_up
    ):  # for `prompt_lookup_num_tokens`, transformers 4 would make a KV cache without windows
        set_standing_request(model, request)
    return {"assistant_model": request.assistant} if request and request.assistant else {}


def _draft_model(source: ModelChoice, name: str) -> ModelChoice:
    """It is loaded as it is stored."""
    draft = dataclasses.replace(source, name=name, bits=None, merge=False)
    draft.check_files("--draft")
    own, theirs = (choice.config().get_text_config().vocab_size for choice in (draft, source))
    if own != theirs:
        raise ValueError(
            f"--draft: expected a model with the vocabulary of {source.name}, of {theirs} tokens, but {name} has {own}"
        )
    return draft
