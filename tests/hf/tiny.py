"""Tiny random models of any transformers type, for the tests and the support table."""

import contextlib
import copy
import inspect
import warnings
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY = 128
LAYERS = 2
_MAX_PARAMETERS = 40_000_000

# Each size under all the names that configurations give it. A configuration gets those that it has.
_SIZES: list[tuple[Any, str]] = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab"),
    (LAYERS, "num_hidden_layers num_layers n_layer n_layers depth"),
    (64, "hidden_size n_embd d_model embed_dim embedding_size lru_width"),
    (96, "intermediate_size ffn_hidden_size intermediate_size_mlp shared_intermediate_size dense_intermediate_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size"),
    (4, "num_attention_heads n_head n_heads num_heads"),
    (2, "num_key_value_heads num_global_key_value_heads"),
    (16, "head_dim kv_channels global_head_dim v_head_dim index_head_dim hidden_size_per_layer_input"),
    (8, "rotary_dim qk_rope_head_dim qk_nope_head_dim laurel_rank"),
    (32, "q_lora_rank kv_lora_rank o_lora_rank"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num index_n_heads"),
    (1, "index_kv_heads"),
    (2, "num_experts_per_tok moe_k moe_topk top_k_experts"),
    (1, "n_group topk_group first_k_dense_replace n_shared_experts num_dense_layers"),
    (0, "num_kv_shared_layers pad_token_id"),
    (1, "bos_token_id"),
    (2, "eos_token_id"),
    (256, "max_position_embeddings n_positions original_max_position_embeddings"),
    (16, "linear_key_head_dim linear_value_head_dim mamba_d_state mamba_d_head mamba_chunk_size"),
    (2, "linear_num_key_heads linear_num_value_heads"),
    (8, "mamba_n_heads"),
    (128, "mamba_d_ssm"),
]
_SMALL = {name: size for size, names in _SIZES for name in names.split()}

# What the rules above do not settle.
_SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "blt_global_transformer": {"hidden_size": 128},
    "blt_local_decoder": {"hidden_size_global": 128},
    "blt_local_encoder": {"hidden_size_global": 128},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "gemma3n_text": {"activation_sparsity_pattern": [0.95, 0.0]},
    "granitemoehybrid": {"position_embedding_type": "rope", "layer_types": ["mamba", "attention"]},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "lfm3": {"layer_types": ["conv", "full_attention"]},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "qwen2_vl_text": {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 2, 4]}},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "use_mem_rope": True, "use_mamba_kernels": False},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type: str, **settings: Any) -> Any:
    cls = transformers.CONFIG_MAPPING[model_type]
    return cls(**_shrunk(cls, settings))


def tiny_model(model_type: str, **settings: Any) -> Any:
    """A causal LM in fp32 and eval mode, whose weights are large enough for every op to move the logits."""
    auto = transformers.AutoModelForCausalLM
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        auto = transformers.AutoModelForImageTextToText
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        # A few constructors read values, and cannot be sized up on the meta device.
        with torch.device("meta"), contextlib.suppress(NotImplementedError):
            if auto.from_config(tiny_config(model_type, **settings)).num_parameters() > _MAX_PARAMETERS:
                raise ValueError("it does not shrink to a tiny model")
        torch.default_generator.manual_seed(0)
        model = auto.from_config(tiny_config(model_type, **settings)).float().eval()
        _randomize(model)
    return model


def tokens(batch: int = 2, length: int = 9, device: torch.device | str = "cpu") -> torch.Tensor:
    return torch.randint(3, VOCABULARY - 8, (batch, length), generator=torch.Generator().manual_seed(1)).to(device)


def _shrunk(cls: Any, settings: dict[str, Any]) -> dict[str, Any]:
    settings = {**copy.deepcopy(_SPECIAL.get(cls.model_type, {})), **settings}
    accepted = inspect.signature(cls.__init__).parameters
    arguments = {name: size for name, size in _SMALL.items() if name in accepted}
    if "kv_lora_rank" in accepted:  # latent attention has as many keys as queries, and derives its head size
        arguments["num_key_value_heads"] = _SMALL["num_attention_heads"]
        arguments.pop("head_dim", None)
    if "layer_types" in accepted:  # two layers cut from a hybrid's long pattern might hold no attention
        kinds = list(dict.fromkeys(cls().layer_types or ()))
        if len(kinds) == LAYERS:
            arguments["layer_types"] = kinds
    arguments |= settings
    for name, sub_cls in cls.sub_configs.items():
        if name != "text_config" and "text_config" in cls.sub_configs and getattr(cls(), name) is None:
            continue  # an optional tower
        if sub_cls is transformers.AutoConfig:
            sub_cls = type(getattr(cls(), name))
        if hasattr(sub_cls, "sub_configs"):
            arguments[name] = _shrunk(sub_cls, settings.get(name, {}))
    return arguments


@torch.no_grad()
def _randomize(model: nn.Module) -> None:
    """Stock initialisation leaves norm weights at 1 and attention nearly uniform, which would hide a wrong form."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=0.12)
        elif "norm" in name or "ln_" in name:
            parameter.add_(0.3 * torch.randn_like(parameter))
