"""A GGUF file as a transformers checkpoint: its tensors under their names there, as they were before conversion."""

import functools
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from ...weights.formats.gguf_file import Header, read_header
from ...weights.formats.stored import Checkpoint, refusal
from .gguf_configs import ROPE_TENSORS, Architecture, architecture_of, config_of
from .gguf_generation import generation_settings
from .sources import Repository

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_INNER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def read_gguf(source: Repository, file: str) -> tuple[Any, Checkpoint, dict[str, Any]]:
    """The configuration, the tensors, and the settings for generation. `file` may be any of a set of shards."""
    header = merged_header(source, str(file))
    architecture = architecture_of(header)
    config = config_of(header, architecture)
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    checkpoint: Checkpoint = {}
    for name, tensor in header.tensors.items():
        if name in ROPE_TENSORS:
            continue
        own_name, stem = _renamed(name, architecture)
        if tensor.type.bits and len(tensor.shape) != 2:
            raise refusal(name, f"expected a matrix of {tensor.type.name}, got the shape {list(tensor.shape)}")
        if architecture.interleaves and stem in heads:
            stored = tensor.stored(functools.partial(_in_halves, heads=heads[stem]))
        elif architecture.norms_hold_one and stem.endswith("norm"):
            stored = tensor.stored(lambda weight: weight.float() - 1)
        else:
            stored = tensor.stored()
        checkpoint[own_name] = stored
    return config, checkpoint, generation_settings(header)


def merged_header(source: Repository, file: str) -> Header:
    count = int(found[1]) if (found := _SHARD.search(file)) else 1
    files = [_SHARD.sub(f"-{number:05}-of-{count:05}.gguf", file) for number in range(1, max(count, 1) + 1)]
    first, *others = (read_header(source.require(name)) for name in files)
    if (expected := first.settings.get("split.count") or 1) != count:
        raise refusal(Path(file).name, f"it is one of {expected} shards, whose names must end in -00001-of-N.gguf")
    for header in others:
        first.tensors.update(header.tensors)
    return first


def _renamed(name: str, architecture: Architecture) -> tuple[str, str]:
    """Also returns the name's stem."""
    layer, stem, kind = found.groups() if (found := _NAME.fullmatch(name)) else (None, "", "")
    names = {**_INNER, **architecture.names} if layer else _OUTER
    if stem not in names:
        raise refusal(name, f"a dense {architecture.model_type} model has no such tensor")
    return f"model.layers.{layer}.{names[stem]}.{kind}" if layer else f"{names[stem]}.{kind}", stem


def _in_halves(rows: Tensor, heads: int) -> Tensor:
    """llama.cpp rotates neighbouring rows of a head, and transformers its two halves."""
    return rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).reshape(rows.shape)
