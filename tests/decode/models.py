"""Tiny models with every kind of layer that their checkpoints have, and values that reach each clamp and gate."""

import copy
import functools

import pytest
import torch
import transformers

import xpu_ops
from tests.hf.tiny import tiny_model

_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4, "head_dim": 32}
_DELTA |= {"linear_value_head_dim": 32}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3}
_GEMMA = {"sliding_window": 5, "global_head_dim": 32, "final_logit_softcapping": 2.0}
_K_AS_V = _GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_SHARED = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SHARED |= {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32, "use_double_wide_mlp": True}
MODELS = {
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA | _EXPERTS),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "gpt_oss": ("gpt_oss", {"sliding_window": 5, "num_local_experts": 8, "num_experts_per_tok": 3}),
    "gemma4_12b": ("gemma4_unified_text", _K_AS_V),
    "gemma4_26b": ("gemma4_text", _K_AS_V | {"enable_moe_block": True, "hidden_size_per_layer_input": 0}),
    "gemma4_e4b": ("gemma4_text", _GEMMA | _SHARED),
    "lfm2": ("lfm2", {"conv_bias": True, "block_multiple_of": 32}),
    "granitemoe": ("granitemoe", {"residual_multiplier": 0.4, "embedding_multiplier": 3.0, "logits_scaling": 2.0}),
    "layer_norm": ("stablelm", {"use_qkv_bias": True, "use_parallel_residual": True}),
    "ungated": ("starcoder2", {"sliding_window": 5}),
}
# Before transformers 5, experts and recurrent states had no common form.
_ON_ANY_RELEASE = ("layer_norm", "ungated")
# By the end of its name: the first and the last of a vector's values, which are shuffled.
_RANGES = {
    "A_log": (-6, 3),
    "dt_bias": (-8, 22),
    "sinks": (-8, 12),
    "per_expert_scale": (-1, 2),
    "router.scale": (0.2, 30),
    "router.bias": (-1, 1),
    "e_score_correction_bias": (-0.3, 0.3),
}
_FACTORS = {"gate_up_proj_bias": 50, "in_proj_b.weight": 5, "shared_expert_gate.weight": 5}

each_model = pytest.mark.parametrize("name", MODELS)


def is_plannable(name):
    is_recent = not transformers.__version__.startswith("4.")
    return MODELS[name][0] in transformers.CONFIG_MAPPING and (is_recent or name in _ON_ANY_RELEASE)


def stock_model(name, device, dtype=torch.float32):
    if not is_plannable(name):
        pytest.skip(f"the plan cannot follow {name} in this transformers")
    return copy.deepcopy(_built(name)).to(device, dtype)


def twins(name, device):
    """A stock model, and its patched copy."""
    model = stock_model(name, device)
    xpu_ops.patch(model)
    return stock_model(name, device), model


@functools.cache
def shared_twins(name, device):
    """For tests that change neither. A plan is then made only once."""
    return twins(name, device)


@functools.cache
def _built(name):
    model = tiny_model(MODELS[name][0], **MODELS[name][1])
    model.generation_config.eos_token_id = None
    return driven(model)


@torch.no_grad()
def driven(model):
    """Draws what a new model leaves at 0 or 1."""
    generator = torch.Generator().manual_seed(2)
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        if ends := next((ends for end, ends in _RANGES.items() if name.endswith(end)), None):
            x.copy_(torch.linspace(*ends, len(x))[torch.randperm(len(x), generator=generator)])
        elif name.endswith("layer_scalar"):
            x.uniform_(0.3, 1.7, generator=generator)
        elif name.endswith(".bias"):
            x.normal_(std=0.3, generator=generator)
        x.mul_(next((factor for end, factor in _FACTORS.items() if name.endswith(end)), 1))
    return model
