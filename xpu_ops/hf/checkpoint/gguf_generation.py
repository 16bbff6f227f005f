"""What a GGUF file says about generating."""

import math
import warnings
from collections.abc import Callable
from typing import Any

from ...weights.formats.gguf_file import Header
from .gguf_vocabulary import Vocabulary

_SAMPLING = "general.sampling."
# Each key's name in transformers, and its nearest value that transformers takes.
_FILTERS: dict[str, tuple[str, Callable[[float], float]]] = {
    "temp": ("temperature", float),
    "top_k": ("top_k", lambda value: max(int(value), 0)),
    "top_p": ("top_p", lambda value: min(max(value, 0.0), 1.0)),
    "min_p": ("min_p", lambda value: min(max(value, 0.0), 1.0)),
}
_OTHER_SAMPLERS = ("mirostat", "xtc_probability")


def generation_settings(header: Header) -> dict[str, Any]:
    """The arguments of a `GenerationConfig`."""
    vocabulary = _vocabulary(header)
    banned = [number for number in vocabulary.array("suppress_tokens", int) if 0 <= number < vocabulary.rows]
    return _named_ids(vocabulary) | _sampling(header) | ({"suppress_tokens": banned} if banned else {})


def token_ids(header: Header) -> dict[str, Any]:
    return _named_ids(_vocabulary(header))


def _vocabulary(header: Header) -> Vocabulary:
    return Vocabulary(header.settings, rows=header.tensors["token_embd.weight"].shape[0])


def _named_ids(vocabulary: Vocabulary) -> dict[str, Any]:
    ends = vocabulary.ends()
    return {
        "bos_token_id": vocabulary.id_of("bos"),
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
        "pad_token_id": vocabulary.id_of("padding"),
    }


def _sampling(header: Header) -> dict[str, Any]:
    """The converter copies these from generation_config.json, so one that is missing keeps transformers' default."""
    given = {
        key.removeprefix(_SAMPLING): float(f"{value:.7g}")  # 0.6 in fp32 is 0.60000002
        for key, value in header.settings.items()
        if key.startswith(_SAMPLING) and isinstance(value, (int, float)) and math.isfinite(value)
    }
    for key in _OTHER_SAMPLERS:
        if given.get(key, 0) > 0:
            warnings.warn(f"xpu_ops: {_SAMPLING}{key} is ignored: transformers has no such sampler", stacklevel=1)
    settings: dict[str, Any] = {}
    if given.keys() & _FILTERS.keys() and given.get("temp", 1) > 0:
        settings = {name: nearest(given[key]) for key, (name, nearest) in _FILTERS.items() if key in given}
        settings["do_sample"] = True
    if given.get("penalty_repeat", 0) > 0 and given.get("penalty_last_n") != 0:
        settings["repetition_penalty"] = given["penalty_repeat"]
    return settings
