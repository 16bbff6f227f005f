"""What the settings of transformers' `generate` mean for a job."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...decode.sampler import Rules

_TOP_K = 50  # transformers' default
# The settings that change the text, and that only `generate` itself applies, with the values that do nothing.
GENERATE_ONLY: Mapping[str, Any] = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "remove_invalid_values": False,
    "sequence_bias": None,
    "top_h": None,
    "typical_p": 1,
}
_FOR_BEAMS = ("early_stopping", "length_penalty")


class Defaults(NamedTuple):
    """A model's own."""

    rules: Rules
    least_tokens: int
    """Of an answer."""
    bias: Mapping[int, float]
    settings: Mapping[str, Any]


def defaults_of(config: Any) -> Defaults:
    def own(name: str, default: Any) -> Any:
        return default if (value := getattr(config, name, None)) is None else value

    ends = own("eos_token_id", ())
    rules = Rules(
        penalty=float(own("repetition_penalty", 1)),
        stops=(ends,) if isinstance(ends, int) else tuple(ends),
        least_length=own("min_length", 0),
        temperature=float(own("temperature", 1) or 1),
        top_k=max(int(own("top_k", _TOP_K)), 0),
        top_p=float(own("top_p", 1)),
        min_p=float(own("min_p", 0)),
        draws=bool(own("do_sample", False) and own("temperature", 1.0)),
    )
    settings = generate_only(vars(config))
    if watermark := own("watermarking_config", None):
        settings["watermarking_config"] = watermark
    return Defaults(rules, own("min_new_tokens", 0), dict.fromkeys(own("suppress_tokens", ()), -math.inf), settings)


def generate_only(values: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: values[name] for name, idle in GENERATE_ONLY.items() if values.get(name) not in (None, idle, [])}
    if "num_beams" in settings:
        settings |= {name: values[name] for name in _FOR_BEAMS if values.get(name) is not None}
    return settings
