"""The shapes that `bench decode --shape` takes: the Llamas', and the text models of newer families."""

import copy
from typing import Any

from . import llamas


def _sizes(layers: int, hidden: int, heads: int, kv_heads: int, head_dim: int, vocabulary: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocabulary,
    }


def _gemma(layers: int, hidden: int, intermediate: int, global_kv_heads: int) -> dict[str, Any]:
    return _sizes(layers, hidden, 16, 8, 256, 262144) | {
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * (layers // 6),
        "sliding_window": 1024,
        "intermediate_size": intermediate,
        "global_head_dim": 512,
        "num_global_key_value_heads": global_kv_heads,
        "attention_k_eq_v": True,
        "final_logit_softcapping": 30.0,
    }


_DELTA_RULE = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# Each as a transformers type, and its settings.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3.5-9b": ("qwen3_5_text", _sizes(32, 4096, 16, 4, 256, 248320) | _DELTA_RULE | {"intermediate_size": 12288}),
    "qwen3.6-35b-a3b": (
        "qwen3_5_moe_text",
        _sizes(40, 2048, 16, 2, 256, 248320)
        | _DELTA_RULE
        | {"num_experts": 256, "num_experts_per_tok": 8}
        | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    ),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        _sizes(48, 2048, 32, 4, 128, 151936)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    ),
    "gpt-oss-20b": (
        "gpt_oss",
        _sizes(24, 2880, 64, 8, 64, 201088)
        | {"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 2880},
    ),
    "gemma-4-12b": ("gemma4_unified_text", _gemma(48, 3840, 15360, 1)),
    "gemma-4-26b-a4b": (
        "gemma4_text",
        _gemma(30, 2816, 2112, 2)
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
        | {"hidden_size_per_layer_input": 0},
    ),
}
NAMES = (*llamas.SHAPES, *FAMILIES)


def config_of(shape: str) -> Any:
    import transformers

    if shape in llamas.SHAPES:
        return llamas.llama_config(shape)
    model_type, settings = FAMILIES[shape]
    if model_type not in transformers.CONFIG_MAPPING:
        raise RuntimeError(
            f"the shape {shape} needs a transformers that has {model_type}, and {transformers.__version__} has not: "
            "pip install -U transformers"
        )
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))


def title_of(shape: str) -> str:
    return f"a random Llama of {shape.upper()}" if shape in llamas.SHAPES else f"a random {shape}"
