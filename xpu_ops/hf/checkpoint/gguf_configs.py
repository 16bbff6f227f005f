"""A transformers configuration from a GGUF header.

transformers' own reading drops settings that change the results, such as the scaling of Llama 3.1's frequencies.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ...weights.formats.gguf_file import Header
from ...weights.formats.stored import CPU, refusal
from .gguf_generation import token_ids

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_REQUIRED: Any = object()

_Options = dict[str, Any]


class _Settings:
    """The numbers under the architecture's name."""

    def __init__(self, header: Header) -> None:
        self.header, self.prefix = header, header.settings["general.architecture"]
        self.width, self.heads = self.count("embedding_length"), self.count("attention.head_count")
        self.layers = self.count("block_count")
        self.head_dim = self.count("attention.key_length", self.width // self.heads)
        self.rotated = self.count("rope.dimension_count", self.head_dim)

    def number(self, key: str, default: Any = _REQUIRED, kinds: tuple[type, ...] = (int, float)) -> Any:
        value = self.header.settings.get(f"{self.prefix}.{key}")
        if value in (None, 0) and default is not _REQUIRED:
            return default
        if type(value) not in kinds or not 0 < value < math.inf:  # type: ignore[operator]
            raise refusal(f"{self.prefix}.{key}", f"expected a positive {kinds[-1].__name__}, got {str(value)[:40]}")
        return float(value) if float in kinds else value  # type: ignore[arg-type]

    def count(self, key: str, default: Any = _REQUIRED) -> Any:
        return self.number(key, default, (int,))

    def has(self, tensor: str) -> bool:
        return tensor in self.header.tensors

    def factors(self, tensor: str) -> list[float]:
        place = self.header.tensors.get(tensor)
        if not place or place.shape != (self.rotated // 2,) or place.type.bits:
            raise refusal(tensor, f"expected {self.rotated // 2} floating-point factors")
        return place.stored().read(CPU).tolist()


@dataclass(frozen=True)
class Architecture:
    model_type: str
    options: Callable[[_Settings], _Options] = lambda _: {}
    """Those of its configuration that not every architecture has."""
    interleaves: bool = False
    """Whether the rows of q and k were reordered."""
    norms_hold_one: bool = False
    names: dict[str, str] = field(default_factory=dict)
    """Of those tensors of a layer that have another name than in Llama."""


def _biases(settings: _Settings) -> _Options:
    return {"attention_bias": settings.has("blk.0.attn_q.bias"), "mlp_bias": settings.has("blk.0.ffn_up.bias")}


def _granite(settings: _Settings) -> _Options:
    return {
        **_biases(settings),
        "attention_multiplier": settings.number("attention.scale", settings.head_dim**-0.5),
        "embedding_multiplier": settings.number("embedding_scale", 1.0),
        "residual_multiplier": settings.number("residual_scale", 1.0),
        "logits_scaling": settings.number("logit_scale", 1.0),
    }


def _gemma(settings: _Settings, layers_of_27b: int) -> _Options:
    """No file holds the queries' scale. Only the 27B models do not take it from the size of a head."""
    is_27b = settings.layers == layers_of_27b
    return {
        "query_pre_attn_scalar": settings.width // settings.heads if is_27b else settings.head_dim,
        "attn_logit_softcapping": settings.number("attn_logit_softcapping", None),
        "final_logit_softcapping": settings.number("final_logit_softcapping", None),
    }


def _gemma2(settings: _Settings) -> _Options:
    return {**_gemma(settings, 46), "sliding_window": settings.count("attention.sliding_window", 4096)}


def _gemma3(settings: _Settings) -> _Options:
    window = settings.count("attention.sliding_window", None)
    return {
        **_gemma(settings, 62),
        **({"sliding_window": window} if window else {"layer_types": ["full_attention"] * settings.layers}),
        "rope_theta": settings.number("rope.freq_base", 1e6),
        "rope_local_base_freq": settings.number("rope.freq_base_swa", 1e4),
    }


def _phi3(settings: _Settings) -> _Options:
    return {
        "sliding_window": settings.count("attention.sliding_window", None),
        "partial_rotary_factor": settings.rotated / settings.head_dim,
        "original_max_position_embeddings": _original_length(settings),
    }


_FOUR_NORMS = {"ffn_norm": "pre_feedforward_layernorm"}
_ARCHITECTURES = {
    "llama": Architecture("llama", _biases, interleaves=True),
    "smollm3": Architecture("smollm3", _biases, interleaves=True),
    "granite": Architecture("granite", _granite, interleaves=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3", lambda settings: {"attention_bias": settings.has("blk.0.attn_q.bias")}),
    "olmo2": Architecture("olmo2"),
    "gemma": Architecture("gemma", norms_hold_one=True),
    "gemma2": Architecture("gemma2", _gemma2, norms_hold_one=True, names=_FOUR_NORMS),
    "gemma3": Architecture("gemma3_text", _gemma3, norms_hold_one=True, names=_FOUR_NORMS),
    "phi3": Architecture("phi3", _phi3, names={"ffn_up": "mlp.gate_up_proj"}),
}


def architecture_of(header: Header) -> Architecture:
    name = header.settings.get("general.architecture")
    if not isinstance(name, str) or name not in _ARCHITECTURES:
        raise refusal("general.architecture", f"expected one of {', '.join(_ARCHITECTURES)}, got {name!r}")
    return _ARCHITECTURES[name]


def config_of(header: Header, architecture: Architecture) -> Any:
    from transformers import AutoConfig

    settings = _Settings(header)
    if not settings.has("token_embd.weight"):
        raise refusal("token_embd.weight", "the checkpoint lacks this tensor")
    if settings.layers > len(header.tensors):
        raise refusal(f"{settings.prefix}.block_count", f"{settings.layers} layers in {len(header.tensors)} tensors")
    if settings.count("expert_count", 0):
        raise refusal(f"{settings.prefix}.expert_count", "a GGUF model with experts is not supported")
    table = header.tensors["token_embd.weight"]
    is_low_bit = any(place.type.bits for place in header.tensors.values())
    options = {
        "dtype": torch.bfloat16 if is_low_bit else table.type.dtype,
        "vocab_size": table.shape[0],
        "hidden_size": settings.width,
        "intermediate_size": settings.count("feed_forward_length"),
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": settings.count("attention.head_count_kv", settings.heads),
        "head_dim": settings.head_dim,
        "max_position_embeddings": settings.count("context_length"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "rope_theta": settings.number("rope.freq_base", 1e4),
        "tie_word_embeddings": not settings.has("output.weight"),
        **token_ids(header),
        **architecture.options(settings),
    }
    if settings.rotated != settings.head_dim and "partial_rotary_factor" not in options:
        raise refusal(f"{settings.prefix}.rope.dimension_count", f"expected a whole head of {settings.head_dim}")
    if settings.count("attention.sliding_window", None) and "sliding_window" not in options:
        raise refusal(f"{settings.prefix}.attention.sliding_window", "this architecture with a window is not supported")
    if scaling := _rope_scaling(settings, options["rope_theta"]):
        options["rope_scaling"] = scaling
    return AutoConfig.for_model(architecture.model_type, **options)


def _original_length(settings: _Settings) -> int:
    return settings.count("rope.scaling.original_context_length", settings.count("context_length"))


def _rope_scaling(settings: _Settings, theta: float) -> _Options | None:
    frequencies, long, short = ROPE_TENSORS
    if settings.has(frequencies):
        return _from_divisors(settings, settings.factors(frequencies), theta)
    if settings.has(long) or settings.has(short):
        return _long_rope(settings, settings.factors(long), settings.factors(short))
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0))
    kind = settings.header.settings.get(key := f"{settings.prefix}.rope.scaling.type", "linear")
    if kind == "none" or (kind in ("linear", "yarn") and factor == 1):
        return None
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    if kind != "yarn":
        raise refusal(key, f"expected none, linear or yarn, got {kind!r}")
    names = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "attention_factor": "yarn_attn_factor"}
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": _original_length(settings),
        **{own: value for own, name in names.items() if (value := settings.number(f"rope.scaling.{name}", None))},
    }


def _long_rope(settings: _Settings, long: list[float], short: list[float]) -> _Options:
    scaling = {"type": "longrope", "long_factor": long, "short_factor": short}
    if settings.prefix == "phi3":  # it derives the rest, and in transformers 4 refuses more keys
        return scaling
    return {
        **scaling,
        "factor": settings.count("context_length") / _original_length(settings),
        "original_max_position_embeddings": _original_length(settings),
        "attention_factor": settings.number("rope.scaling.attn_factor", 1.0),
    }


def _from_divisors(settings: _Settings, divisors: list[float], theta: float) -> _Options:
    """Llama 3's scaling, where its published constants give these divisors of the frequencies. Otherwise the list."""
    factor, low, high, length = max(divisors), 1.0, 4.0, 8192
    if not all(0 < divisor < math.inf for divisor in divisors):
        raise refusal(ROPE_TENSORS[0], "expected positive factors")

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
