"""The scaling of RoPE's frequencies, from a GGUF file's settings and tensors of factors."""

import math

from ...weights.formats.stored import refusal
from .gguf_settings import GgufSettings, Options

ROPE_TENSORS = _DIVISORS, _LONG, _SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
_GAIN = "rope.scaling.attn_factor"  # of the sines and cosines
_UNROTATED = 1e20  # the least divisor that stands for a frequency of 0


def original_length(settings: GgufSettings) -> int:
    return settings.count("rope.scaling.original_context_length", settings.count("context_length"))


def rope_scaling(settings: GgufSettings, truncates: bool = True) -> Options | None:
    """`truncates` says whether YaRN's ramp starts and ends at whole pairs, for a file that does not say."""
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0))
    kind = settings.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise settings.refusal("rope.scaling.type", f"expected none, linear, yarn or longrope, got {kind!r:.40}")
    factor = 1.0 if kind == "none" else factor
    if kind == "yarn" and factor != 1:
        if settings.has(*ROPE_TENSORS):
            raise settings.refusal("rope.scaling.type", "yarn is not supported together with a tensor of factors")
        return _yarn(settings, factor, truncates)

    def divisors(tensor: str) -> list[float]:
        return [factor * divisor for divisor in settings.factors(tensor)]

    if settings.has(_DIVISORS):
        return _from_divisors(settings, divisors(_DIVISORS))
    if settings.has(_LONG, _SHORT):
        return _long_rope(settings, divisors(_LONG), divisors(_SHORT))
    return None if factor == 1 else {"rope_type": "linear", "factor": factor}


def _yarn(settings: GgufSettings, factor: float, truncates: bool) -> Options:
    """`yarn_attn_factor` has no effect in llama.cpp, and nor has the `attn_factor` that it is in transformers."""
    scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_length(settings)}
    for name in "beta_fast", "beta_slow":
        if value := settings.number(f"rope.scaling.yarn_{name}", None):
            scaling[name] = value
    if (gain := settings.number(_GAIN, 1.0)) != 1:
        scaling["attention_factor"] = gain * (1 + 0.1 * math.log(max(factor, 1)))
    if not settings.get("rope.scaling.yarn_truncate", truncates):
        scaling["truncate"] = False
    return scaling


def _long_rope(settings: GgufSettings, long: list[float], short: list[float]) -> Options:
    scaling = {"type": "longrope", "long_factor": long, "short_factor": short}
    length = original_length(settings)
    factor = settings.count("context_length") / length
    if settings.prefix != "phi3":
        gain = settings.number(_GAIN, 1.0)
        return {**scaling, "factor": factor, "original_max_position_embeddings": length, "attention_factor": gain}
    # Phi-3 derives the rest, and in transformers 4 refuses more keys.
    derived = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(length, 2)))
    gain = settings.number(_GAIN, derived)
    return scaling if math.isclose(gain, derived, rel_tol=1e-5) else {**scaling, "attention_factor": gain}


def _from_divisors(settings: GgufSettings, divisors: list[float]) -> Options:
    """Llama 3's scaling, where its published constants give these divisors of the frequencies. Otherwise the list."""
    factor, low, high, length = max(divisors), 1.0, 4.0, 8192
    theta = settings.number("rope.freq_base", 1e4)

    def divisor_at(pair: int) -> float:
        turns = length * theta ** (-pair / len(divisors)) / (2 * math.pi)
        kept = min(max((turns - low) / (high - low), 0), 1)
        return 1 / ((1 - kept) / factor + kept)

    if not all(math.isclose(divisor, divisor_at(pair), rel_tol=1e-4) for pair, divisor in enumerate(divisors)):
        return _long_rope(settings, divisors, divisors)
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": length,
    }


def proportional_rope(settings: GgufSettings) -> Options:
    """Gemma 4 rotates the first pairs of a head, at the frequencies that they would have if all were rotated."""
    divisors = settings.factors(_DIVISORS)
    pairs = divisors.count(1)
    if any(divisor < _UNROTATED for divisor in divisors[pairs:]):
        raise refusal(_DIVISORS, "expected ones, and then the divisors of pairs that are not rotated")
    share = pairs / len(divisors)
    if share * settings.head_dim // 2 < pairs:  # as transformers counts them
        share = math.nextafter(share, 1)
    if settings.get("rope.scaling.type") != "none":
        settings.expect("rope.scaling.factor", 1.0)
    return {"rope_type": "proportional", "partial_rotary_factor": share}
