"""A GGUF file's tensors under their names in transformers, as they were before conversion. Nothing is read here."""

import dataclasses
import functools
import re
from typing import Any

import torch
from torch import Tensor

from ...weights.formats.gguf_blocks import GgufTensor
from ...weights.formats.gguf_file import Header
from ...weights.formats.joining import dequantized, joined_rows, transposed
from ...weights.formats.reshaping import cut_rows, scaled
from ...weights.formats.stored import CPU, Checkpoint, Stored, lack_of, refusal
from .gguf_architectures import Architecture
from .gguf_delta_rule import in_grouped_order, split_projections
from .gguf_rope import ROPE_TENSORS

_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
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
_OF_EXPERTS = {
    "ffn_gate_up_exps.weight": "gate_up_proj",
    "ffn_gate_up_exps.bias": "gate_up_proj_bias",
    "ffn_down_exps.weight": "down_proj",
    "ffn_down_exps.bias": "down_proj_bias",
}
_QKV = ("attn_q", "attn_k", "attn_v")
_PARTS = {
    "attn_qkv": _QKV,
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ffn_gate_up_shexp": ("ffn_gate_shexp", "ffn_up_shexp"),
}
_CONVOLUTIONS = ("ssm_conv1d.weight", "shortconv.conv.weight")
_OF_LAYER = re.compile(r"blk\.(0|[1-9]\d{0,8})\.(.+)")

_Tensors = dict[str, GgufTensor]  # of one layer, or of none, by the rest of their names


def checkpoint_of(header: Header, architecture: Architecture, config: Any) -> Checkpoint:
    layers: dict[int | None, _Tensors] = {}
    for name, tensor in header.tensors.items():
        if name not in ROPE_TENSORS:
            layer, rest = (int(found[1]), found[2]) if (found := _OF_LAYER.fullmatch(name)) else (None, name)
            layers.setdefault(layer, {})[rest] = tensor
    drafts = header.settings.get(f"{header.settings['general.architecture']}.nextn_predict_layers")
    for draft in range(drafts if type(drafts) is int else 0):
        layers.pop(config.num_hidden_layers + draft, None)
    checkpoint: Checkpoint = {}
    for layer, tensors in layers.items():
        checkpoint |= _Block(architecture, config, layer).restored(tensors)
    return checkpoint


class _Block:
    """One layer, or with None what is outside the layers."""

    def __init__(self, architecture: Architecture, config: Any, layer: int | None) -> None:
        self.architecture, self.config, self.layer = architecture, config, layer
        self.in_file, self.in_model = ("", "") if layer is None else (f"blk.{layer}.", f"model.layers.{layer}.")
        self.names = _NAMES | architecture.names
        if architecture.experts:
            self.names |= {name: f"{architecture.experts}.{key}" for name, key in _OF_EXPERTS.items()}
        kinds = dict(enumerate(getattr(config, "layer_types", None) or ()))
        self.is_recurrent = layer is not None and kinds.get(layer) == "linear_attention"
        self.is_gpt_oss = config.model_type == "gpt_oss"  # whose experts are transposed, with gate and up in turn

    def restored(self, tensors: _Tensors) -> Checkpoint:
        tensors = {name: _in_shape(name, tensor) for name, tensor in tensors.items()}
        if self.is_recurrent:
            split_projections(tensors, self.config)
        elif "attn_qkv" not in self.names:
            self._split_qkv(tensors)
        self._drop_unused(tensors)
        parts = {name: self._stored(name, tensor) for name, tensor in tensors.items()}
        self._apply_scales(parts)
        self._add_optional(parts)
        self._join(parts)
        checkpoint: Checkpoint = {}
        for name, stored in parts.items():
            if (own := self._name_in_model(name)) in checkpoint:
                raise refusal(self.in_file + name, f"another tensor of the file is {own} already")
            checkpoint[own] = transposed(stored) if self.is_gpt_oss and len(stored.shape) == 3 else stored
        return checkpoint

    def _name_in_model(self, name: str) -> str:
        stem, _, kind = name.rpartition(".")
        if name in self.names:
            return self.in_model + self.names[name]
        if stem in self.names and kind in ("weight", "bias"):
            return f"{self.in_model}{self.names[stem]}.{kind}"
        raise refusal(self.in_file + name, f"a {self.config.model_type} model has no such tensor")

    def _split_qkv(self, tensors: _Tensors) -> None:
        """The output projection has a column for each query, which the configuration gives less simply."""
        for kind in "weight", "bias":
            if f"attn_qkv.{kind}" not in tensors or "attn_output.weight" not in tensors:
                continue
            whole, has_gates = tensors.pop(f"attn_qkv.{kind}"), "attn_gate" in self.names
            queries = tensors["attn_output.weight"].shape[-1] * (1 + has_gates)
            keys = (whole.shape[0] - queries) // 2
            tensors |= cut_rows(whole, {f"{stem}.{kind}": keys for stem in _QKV} | {f"attn_q.{kind}": queries})

    def _drop_unused(self, tensors: _Tensors) -> None:
        """A layer that shares an earlier one's KV cache may have projections for a cache all the same."""
        first_to_share = self.config.num_hidden_layers - getattr(self.config, "num_kv_shared_layers", 0)
        shares = self.layer in range(first_to_share, self.config.num_hidden_layers)
        for name in list(tensors):
            stem, _, kind = name.rpartition(".")
            # An input's scale is for hardware that rounds the activations too.
            if kind == "input_scale" or (shares and stem in ("attn_k", "attn_v", "attn_k_norm")):
                del tensors[name]

    def _stored(self, name: str, tensor: GgufTensor) -> Stored:
        stem = name.partition(".")[0]
        if self.is_recurrent and (stored := in_grouped_order(stem, tensor, self.config)):
            return stored
        if self.architecture.interleaves and stem in ("attn_q", "attn_k") and not name.endswith(".scale"):
            heads = self.config.num_attention_heads if stem == "attn_q" else self.config.num_key_value_heads
            return tensor.stored(functools.partial(_in_halves, heads=heads))
        if self.architecture.norms_hold_one and stem.endswith("norm") and stem != "ssm_norm":
            return tensor.stored(lambda weight: weight.float() - 1)
        # A router is no linear layer in the model.
        return dequantized(tensor.stored()) if stem == "ffn_gate_inp" else tensor.stored()

    def _apply_scales(self, parts: Checkpoint) -> None:
        """NVFP4 has a factor for each whole matrix, in a tensor of its own."""
        for name in [name for name in parts if name.endswith(".scale") and name not in self.names]:
            if (weight := name.removesuffix("scale") + "weight") in parts:
                parts[weight] = scaled(self.in_file + name, parts[weight], parts.pop(name))

    def _add_optional(self, parts: Checkpoint) -> None:
        """llama.cpp runs without any one of these."""
        config = self.config
        biased = [*_QKV] * (config.model_type == "qwen2")
        biased += [*_QKV, "attn_output"] * getattr(config, "attention_bias", False)
        biased += ["ffn_gate", "ffn_up", "ffn_down"] * getattr(config, "mlp_bias", False)
        for stem in biased:
            if weight := parts.get(f"{stem}.weight"):
                parts.setdefault(f"{stem}.bias", _filled(weight.shape[0], 0))
        if self.layer is not None and "layer_output_scale.weight" in self.names:
            parts.setdefault("layer_output_scale.weight", _filled(1, 1))
        if (down := parts.get("ffn_down_exps.weight")) and "ffn_down_exps.scale" in self.names:
            parts.setdefault("ffn_down_exps.scale", _filled(down.shape[0], 1))

    def _join(self, parts: Checkpoint) -> None:
        for stem, stems in _PARTS.items():
            for kind in "weight", "bias":
                whole, names = f"{stem}.{kind}", [f"{each}.{kind}" for each in stems]
                if not (self.names.keys() & {stem, whole} and parts.keys() & names):
                    continue
                if whole in parts:
                    raise refusal(self.in_file + whole, "the file holds both it and its parts")
                if missing := [name for name in names if name not in parts]:
                    raise lack_of([self.in_file + missing[0]])
                join = joined_rows if kind == "weight" else _joined_biases
                parts[whole] = join(self.in_file + names[0], [parts.pop(name) for name in names], self.is_gpt_oss)


def _in_shape(name: str, tensor: GgufTensor) -> GgufTensor:
    """With the axes of length 1 that transformers has. ggml does not tell them from none."""
    shape, is_stack = tensor.shape, name.endswith("_exps.weight")
    if name in _CONVOLUTIONS and len(shape) == 2:
        shape = (shape[0], 1, shape[1])
    elif name == "ffn_gate_inp_shexp.weight" and len(shape) == 1:
        shape = (1, *shape)
    elif name.endswith("norm.weight") and set(shape[:-1]) == {1}:
        shape = shape[-1:]
    if (is_stack or tensor.type.bits) and len(shape) != 2 + is_stack:
        kind = "stack of matrices" if is_stack else "matrix"
        raise refusal(tensor.name, f"expected a {kind} of {tensor.type.name}, got the shape {list(tensor.shape)}")
    return dataclasses.replace(tensor, shape=shape)


def _in_halves(rows: Tensor, heads: int) -> Tensor:
    """llama.cpp rotates neighbouring rows of a head, and transformers its two halves."""
    return rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).reshape(rows.shape)


def _filled(length: int, value: float) -> Stored:
    return Stored((length,), torch.float32, lambda device: torch.full((length,), float(value), device=device))


def _joined_biases(name: str, parts: list[Stored], interleaves: bool) -> Stored:
    def as_column(part: Stored) -> Stored:
        return Stored((*part.shape, 1), part.dtype, lambda device: part.read(CPU)[..., None].to(device))

    columns = joined_rows(name, [as_column(dequantized(part)) for part in parts], interleaves)
    return Stored(columns.shape[:-1], columns.dtype, lambda device: columns.read(device)[..., 0])
