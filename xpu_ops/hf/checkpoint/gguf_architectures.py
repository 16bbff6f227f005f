"""GGUF's architectures: the transformers model that each stands for, its settings and the names of its tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ...weights.formats.gguf_file import Header
from ...weights.formats.stored import refusal
from .gguf_rope import original_length, proportional_rope, rope_scaling
from .gguf_settings import GgufSettings, Options
from .sources import is_transformers_4

_FULL, _SLIDING = "full_attention", "sliding_attention"
_KV_HEADS, _WINDOW, _PATTERN = "attention.head_count_kv", "attention.sliding_window", "attention.sliding_window_pattern"
_SIGMOID = 2  # as an `expert_gating_func`


@dataclass(frozen=True)
class Architecture:
    model_type: str
    options: Callable[[GgufSettings], Options] = lambda _: {}
    """Those of its configuration that are not as in every architecture. They may name another `model_type`."""
    names: dict[str, str] = field(default_factory=dict)
    """Of the tensors that Llama lacks or names otherwise. A key may leave out `.weight` and `.bias`."""
    experts: str | None = None
    """The module of a layer that holds them."""
    interleaves: bool = False
    """Whether the rows of q and k were reordered."""
    norms_hold_one: bool = False
    overflows_half: bool = False
    """Whether its activations pass float16's range."""


def _attention_bias(settings: GgufSettings) -> Options:
    return {"attention_bias": settings.has(*(f"attn_{part}.bias" for part in ("q", "k", "v", "qkv", "output")))}


def _biases(settings: GgufSettings) -> Options:
    return {**_attention_bias(settings), "mlp_bias": settings.has("ffn_gate.bias", "ffn_up.bias", "ffn_down.bias")}


def _experts(settings: GgufSettings, total: str = "num_experts", used: str = "num_experts_per_tok") -> Options:
    options = {total: settings.count("expert_count"), used: settings.count("expert_used_count")}
    if options[used] > options[total]:
        raise settings.refusal("expert_used_count", f"expected at most {options[total]}, got {options[used]}")
    return options


def _expert_width(settings: GgufSettings) -> int:
    """Older files give only the width of all the chosen experts together."""
    shared_out = settings.count("feed_forward_length", 0) // settings.count("expert_used_count")
    return settings.count("expert_feed_forward_length", *([shared_out] if shared_out else []))


def _windows(settings: GgufSettings, period: int) -> Options:
    """The last layer of each period sees the whole context, unless the file has a pattern of its own."""
    if isinstance(settings.get(_PATTERN), list):
        slides = settings.by_layer(_PATTERN)
    else:
        period = settings.count(_PATTERN, period)
        slides = [(layer + 1) % period for layer in range(settings.layers)]
    return {"layer_types": [_SLIDING if each else _FULL for each in slides]}


def _smollm3(settings: GgufSettings) -> Options:
    key = "attention.rope_pattern"
    pattern = {"no_rope_layers": [int(each) for each in settings.by_layer(key)]} if settings.get(key) else {}
    return {**_biases(settings), **pattern}


def _granite(settings: GgufSettings) -> Options:
    settings.expect("rope.scaling.finetuned", True)  # Granite's switch for RoPE
    return {
        **_biases(settings),
        "attention_multiplier": settings.number("attention.scale", settings.head_dim**-0.5),
        "embedding_multiplier": settings.number("embedding_scale", 1.0),
        "residual_multiplier": settings.number("residual_scale", 1.0),
        "logits_scaling": settings.number("logit_scale", 1.0),
    }


def _granite_moe(settings: GgufSettings) -> Options:
    options = {**_granite(settings), **_experts(settings, "num_local_experts")}
    if shared := settings.count("expert_shared_feed_forward_length", 0):
        options |= {"model_type": "granitemoeshared", "shared_intermediate_size": shared}
    return options


def _olmo2(settings: GgufSettings) -> Options:
    """With a window it is OLMo 3, whose sliding layers do not scale their frequencies."""
    if not (window := settings.count(_WINDOW, None)):
        return {}
    options = {"model_type": "olmo3", "sliding_window": window, **_windows(settings, 4)}
    if is_transformers_4():
        return options
    plain = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base", 1e4)}
    return {**options, "rope_parameters": {_SLIDING: plain, _FULL: plain | (rope_scaling(settings) or {})}}


def _gemma(settings: GgufSettings, layers_of_27b: int) -> Options:
    """No file holds the queries' scale. Only the 27B models do not take it from the size of a head."""
    is_27b = settings.layers == layers_of_27b
    return {"query_pre_attn_scalar": settings.width // settings.heads if is_27b else settings.head_dim}


def _gemma2(settings: GgufSettings) -> Options:
    """The first files lack the caps and the window."""
    return {
        **_gemma(settings, 46),
        **_windows(settings, 2),
        "sliding_window": settings.count(_WINDOW, 4096),
        "attn_logit_softcapping": settings.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": settings.number("final_logit_softcapping", 30.0),
    }


def _gemma3(settings: GgufSettings) -> Options:
    window = settings.count(_WINDOW, None)
    settings.ignore("attn_logit_softcapping")  # some files have Gemma 2's, which llama.cpp does not apply
    kinds = (
        {"sliding_window": window, **_windows(settings, 6)} if window else {"layer_types": [_FULL] * settings.layers}
    )
    return {
        **_gemma(settings, 62),
        **kinds,
        "final_logit_softcapping": settings.number("final_logit_softcapping", None),
        # The inner names are Ollama's.
        "rope_theta": settings.number("rope.freq_base", settings.number("rope.global.freq_base", 1e6)),
        "rope_local_base_freq": settings.number("rope.freq_base_swa", settings.number("rope.local.freq_base", 1e4)),
    }


def _gemma4(settings: GgufSettings) -> Options:
    """`settings.head_dim` is that of the layers that see the whole context."""
    kinds = _windows(settings, 6)["layer_types"]
    if kinds[-1] != _FULL:
        raise settings.refusal(_PATTERN, "expected the last layer to see the whole context")
    if (own := settings.layers - settings.count("attention.shared_kv_layers", 0)) <= max(map(kinds.index, kinds)):
        raise settings.refusal("attention.shared_kv_layers", "it leaves no layer of some kind with a KV cache to share")
    head_dim = settings.count("attention.key_length_swa")
    settings.expect("attention.value_length_swa", head_dim)
    settings.expect("rope.dimension_count_swa", head_dim)

    counts = settings.by_layer(_KV_HEADS, settings.heads)
    kv_heads = {
        kind: settings.same(_KV_HEADS, [count for count, each in zip(counts, kinds, strict=True) if each == kind])
        for kind in kinds
    }
    widths = settings.by_layer("feed_forward_length")
    width = settings.same("feed_forward_length", widths[:own])
    first_full = f"blk.{kinds.index(_FULL)}"
    per_layer = settings.header.tensors.get("per_layer_token_embd.weight")
    options = {
        "layer_types": kinds,
        "sliding_window": settings.count(_WINDOW),
        "head_dim": head_dim,
        "global_head_dim": settings.head_dim,
        "num_key_value_heads": kv_heads.get(_SLIDING, kv_heads[_FULL]),
        "num_global_key_value_heads": kv_heads[_FULL],
        "attention_k_eq_v": not settings.has(f"{first_full}.attn_v.weight", f"{first_full}.attn_qkv.weight"),
        "num_kv_shared_layers": settings.layers - own,
        "intermediate_size": width,
        "use_double_wide_mlp": widths[-1] == 2 * width,
        "hidden_size_per_layer_input": settings.count("embedding_length_per_layer_input", 0),
        **({"vocab_size_per_layer_input": per_layer.shape[0]} if per_layer else {}),
        "final_logit_softcapping": settings.number("final_logit_softcapping", None),
        "rope_parameters": {
            _SLIDING: {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 1e4)},
            _FULL: {**proportional_rope(settings), "rope_theta": settings.number("rope.freq_base", 1e6)},
        },
    }
    if not settings.has("ffn_gate_inp.weight"):
        settings.ignore("expert_count", "expert_used_count")  # a dense model's config may have them
        return options
    experts = _experts(settings, used="top_k_experts")
    return {**options, **experts, "enable_moe_block": True, "moe_intermediate_size": _expert_width(settings)}


def _phi3(settings: GgufSettings) -> Options:
    return {
        "sliding_window": settings.count(_WINDOW, None),
        "partial_rotary_factor": settings.rotated / settings.head_dim,
        "original_max_position_embeddings": original_length(settings),
    }


def _qwen_experts(settings: GgufSettings) -> Options:
    width = _expert_width(settings)
    dense = settings.count("feed_forward_length", width)
    return {**_experts(settings), "moe_intermediate_size": width, "intermediate_size": dense}


def _qwen3_moe(settings: GgufSettings) -> Options:
    return {**_attention_bias(settings), **_qwen_experts(settings), "norm_topk_prob": True}


def _qwen3_5(settings: GgufSettings) -> Options:
    """The keys of a recurrent layer are named as in Mamba."""
    period = settings.count("full_attention_interval", 4)
    recurs = [(layer + 1) % period for layer in range(settings.layers)]
    if settings.get(key := "attention.recurrent_layers") is not None:
        recurs = settings.by_layer(key)
    key_heads, value_heads = settings.count("ssm.group_count"), settings.count("ssm.time_step_rank")
    if value_heads % key_heads or settings.count("ssm.inner_size") % value_heads:
        raise settings.refusal("ssm.time_step_rank", "expected a multiple of group_count that divides inner_size")
    rope = {
        **(rope_scaling(settings) or {"rope_type": "default"}),
        "rope_theta": settings.number("rope.freq_base", 1e4),
        "partial_rotary_factor": settings.rotated / settings.head_dim,
    }
    sections = settings.get("rope.dimension_sections")  # of an image's axes: in text, all have one position
    if isinstance(sections, list) and len(sections) >= 3 and all(type(each) is int for each in sections):
        rope |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    return {
        "layer_types": ["linear_attention" if each else _FULL for each in recurs],
        "linear_conv_kernel_dim": settings.count("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": settings.count("ssm.state_size"),
        "linear_value_head_dim": settings.count("ssm.inner_size") // value_heads,
        "partial_rotary_factor": rope["partial_rotary_factor"],
        "rope_parameters": rope,
    }


def _qwen3_5_moe(settings: GgufSettings) -> Options:
    experts = _qwen_experts(settings)
    shared = settings.count("expert_shared_feed_forward_length", experts["intermediate_size"])
    return {**_qwen3_5(settings), **experts, "shared_expert_intermediate_size": shared}


def _gpt_oss(settings: GgufSettings) -> Options:
    """It was trained with a ramp between fractions of pairs, which most files do not record."""
    scaling = rope_scaling(settings, truncates=False) or {"rope_type": "default"}
    return {
        **_experts(settings, "num_local_experts"),
        **_windows(settings, 2),
        "attention_bias": True,
        "intermediate_size": _expert_width(settings),
        "sliding_window": settings.count(_WINDOW),
        "rope_parameters": {**scaling, "rope_theta": settings.number("rope.freq_base", 1e4)},
    }


def _lfm2(settings: GgufSettings) -> Options:
    """A layer with no KV heads is a convolution."""
    kv_heads = settings.by_layer(_KV_HEADS, settings.heads)
    if settings.count(_WINDOW, settings.count("context_length")) < settings.count("context_length"):
        raise settings.refusal(_WINDOW, "this architecture with a window is not supported")
    return {
        "layer_types": [_FULL if count else "conv" for count in kv_heads],
        "num_key_value_heads": settings.same(_KV_HEADS, [count for count in kv_heads if count] or [settings.heads]),
        "norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": settings.count("shortconv.l_cache"),
        "conv_bias": settings.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(settings: GgufSettings) -> Options:
    settings.expect("expert_gating_func", _SIGMOID)
    return {
        **_lfm2(settings),
        **_experts(settings),
        "moe_intermediate_size": _expert_width(settings),
        "num_dense_layers": settings.count("leading_dense_block_count", 0),
    }


_FOUR_NORMS = {"ffn_norm": "pre_feedforward_layernorm"}
_GEMMA4 = {
    **_FOUR_NORMS,
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_GPT_OSS = {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"}
_GRANITE_MOE = {
    "ffn_gate_inp": "block_sparse_moe.router",
    "ffn_gate_up_shexp": "shared_mlp.input_linear",
    "ffn_down_shexp": "shared_mlp.output_linear",
}
_LFM2 = {
    "token_embd_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.out_proj": "conv.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_down": "feed_forward.w2",
    "ffn_up": "feed_forward.w3",
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
_PHI3 = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_QWEN3_5 = {
    "ssm_qkv": "linear_attn.in_proj_qkv",  # a recurrent layer's attn_qkv
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
ARCHITECTURES = {
    "llama": Architecture("llama", _biases, interleaves=True),
    "smollm3": Architecture("smollm3", _smollm3, interleaves=True),
    "granite": Architecture("granite", _granite, interleaves=True),
    "granitemoe": Architecture("granitemoe", _granite_moe, _GRANITE_MOE, "block_sparse_moe.experts", interleaves=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3", _attention_bias),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe, {"ffn_gate_inp": "mlp.gate"}, "mlp.experts"),
    "qwen35": Architecture("qwen3_5_text", _qwen3_5, _QWEN3_5, norms_hold_one=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen3_5_moe, _QWEN3_5, "mlp.experts", norms_hold_one=True),
    "olmo2": Architecture("olmo2", _olmo2),
    "gemma": Architecture("gemma", norms_hold_one=True),
    "gemma2": Architecture("gemma2", _gemma2, _FOUR_NORMS, norms_hold_one=True, overflows_half=True),
    "gemma3": Architecture("gemma3_text", _gemma3, _FOUR_NORMS, norms_hold_one=True, overflows_half=True),
    "gemma4": Architecture("gemma4_text", _gemma4, _GEMMA4, "experts", overflows_half=True),
    "phi3": Architecture("phi3", _phi3, _PHI3),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, _GPT_OSS, "mlp.experts", overflows_half=True),
    "lfm2": Architecture("lfm2", _lfm2, _LFM2),
    "lfm2moe": Architecture("lfm2_moe", _lfm2_moe, _LFM2, "feed_forward.experts"),
}


def architecture_of(header: Header) -> Architecture:
    name = header.settings.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise refusal("general.architecture", f"expected one of {', '.join(ARCHITECTURES)}, got {name!r:.40}")
    return ARCHITECTURES[name]
