"""A transformers configuration from a GGUF header.

transformers' own reading drops settings that change the results, such as the scaling of Llama 3.1's frequencies.
"""

from typing import Any

import torch

from ...weights.formats.gguf_file import Header
from ...weights.formats.stored import lack_of, refusal
from .gguf_architectures import Architecture
from .gguf_generation import token_ids
from .gguf_rope import rope_scaling
from .gguf_settings import GgufSettings, Options
from .sources import is_transformers_4


def config_of(header: Header, architecture: Architecture) -> Any:
    import transformers

    if "token_embd.weight" not in header.tensors:
        raise lack_of(["token_embd.weight"])
    settings = GgufSettings(header)
    if not architecture.experts and settings.count("expert_count", 0):
        raise settings.refusal("expert_count", "this architecture with experts is not supported")
    options = _options(settings, architecture)
    settings.check_the_rest()
    model_type, version = options.pop("model_type"), transformers.__version__
    # Before 5, each family kept its experts in a way of its own.
    if model_type not in transformers.CONFIG_MAPPING or (architecture.experts and is_transformers_4()):
        cause = f"{settings.prefix} needs a later transformers than {version}: pip install --upgrade transformers"
        raise refusal("general.architecture", cause)
    try:
        return transformers.AutoConfig.for_model(model_type, **options)
    except Exception as error:  # its checks raise several kinds
        cause = " ".join(str(error).split())
        raise refusal(f"{settings.prefix}.*", f"transformers {version} refuses these settings: {cause}") from error


def _options(settings: GgufSettings, architecture: Architecture) -> Options:
    options = {
        "model_type": architecture.model_type,
        "dtype": _dtype(settings.header, architecture),
        "vocab_size": settings.header.tensors["token_embd.weight"].shape[0],
        "hidden_size": settings.width,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "head_dim": settings.head_dim,
        "max_position_embeddings": settings.count("context_length"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": not settings.has("output.weight"),
        **token_ids(settings.header),
        **architecture.options(settings),
    }
    # In an architecture that has given one of these, it may differ between layers, or be missing.
    if "intermediate_size" not in options:
        options["intermediate_size"] = settings.count("feed_forward_length")
    if "num_key_value_heads" not in options:
        options["num_key_value_heads"] = settings.count("attention.head_count_kv", settings.heads)
    if "rope_parameters" not in options:
        options.setdefault("rope_theta", settings.number("rope.freq_base", 1e4))
        if scaling := rope_scaling(settings):
            options["rope_scaling"] = scaling
    if settings.rotated != settings.head_dim and "partial_rotary_factor" not in options:
        raise settings.refusal("rope.dimension_count", f"expected a whole head of {settings.head_dim}")
    if not (kv_heads := options["num_key_value_heads"]) or settings.heads % kv_heads:
        raise settings.refusal("attention.head_count_kv", f"expected a divisor of {settings.heads}, got {kv_heads}")
    return options


def _dtype(header: Header, architecture: Architecture) -> torch.dtype:
    """llama.cpp's activations are float32, whatever the weights are. Only bfloat16 has that range in 16 bits."""
    dtype = header.tensors["token_embd.weight"].type.dtype
    is_low_bit = any(place.type.bits for place in header.tensors.values())
    return torch.bfloat16 if is_low_bit or (dtype == torch.float16 and architecture.overflows_half) else dtype
