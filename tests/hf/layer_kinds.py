"""Tiny models that have every kind of layer that their type's real checkpoints have."""

import contextlib
from typing import Any

import torch
import transformers

from tests.hf.tiny import tiny_config, tiny_model

_SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_GEMMA_4 = _SHARING | {"attention_k_eq_v": True, "use_double_wide_mlp": True}
_GEMMA_4_EXPERTS = _GEMMA_4 | {"enable_moe_block": True}
# What two layers of a type's defaults leave out. Gemma 4's checkpoints have more than its defaults do.
_SETTINGS: dict[str, dict[str, Any]] = {
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "flint": {"mlp_only_layers": [0]},
    "gemma4": {"text_config": _GEMMA_4_EXPERTS},
    "gemma4_text": _GEMMA_4_EXPERTS,
    "gemma4_unified": {"text_config": _GEMMA_4},
    "gemma4_unified_text": _GEMMA_4,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"mlp_only_layers": [0]},
    "lara_mini": {"num_hidden_layers": 3, "layer_types": ["linear_attention", "sliding_attention", "full_attention"]},
    "lfm3": {"num_hidden_layers": 3, "layer_types": ["conv", "sliding_attention", "full_attention"]},
    "llama4": {"text_config": {"no_rope_layer_interval": 2}},
    "llama4_text": {"no_rope_layer_interval": 2},
    "mimo_v2_flash": {"v_head_dim": 8},
    "qwen3_5": {"text_config": {"linear_num_value_heads": 4}},
    "qwen3_5_moe": {"text_config": {"linear_num_value_heads": 4}},
    "qwen3_5_moe_text": {"linear_num_value_heads": 4},
    "qwen3_5_text": {"linear_num_value_heads": 4},
    "qwen3_next": {"linear_num_value_heads": 4},
    "smollm3": {"no_rope_layer_interval": 2},
}
_PER_LAYER = ("layer_types", "mlp_layer_types", "no_rope_layers")


def model_with_every_layer(model_type: str) -> Any:
    return tiny_model(model_type, **_SETTINGS.get(model_type, {}))


def missing_kinds(model_type: str) -> set[str]:
    """The modules' classes and the layers' kinds that the type's default model has, and the tiny one lacks."""
    with contextlib.suppress(AttributeError, KeyError, TypeError):  # some defaults make no model
        tiny = _kinds(tiny_config(model_type, **_SETTINGS.get(model_type, {})))
        return _kinds(transformers.CONFIG_MAPPING[model_type]()) - tiny
    return set()


def _kinds(config: Any) -> set[str]:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    text = config.get_text_config()
    listed = {f"{name}: {kind}" for name in _PER_LAYER for kind in getattr(text, name, None) or ()}
    return listed | {type(module).__name__ for module in model.modules()}
