"""Writes a transformers model as llama.cpp's converter arranges it, with the gguf package and its table of names.

test_llama_cpp.py has the files of the converter itself.
"""

import re

import numpy as np
import pytest
import torch

from tests.hf.tiny import tokens

gguf = pytest.importorskip("gguf")
Kind = gguf.GGMLQuantizationType

# What the package's table does not settle, by the end of transformers' name.
_NAMES = {
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "expert_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "shared_mlp.input_linear.weight": "ffn_gate_up_shexp.weight",
    "shared_mlp.output_linear.weight": "ffn_down_shexp.weight",
}
_NEVER_ROUNDED = re.compile(r".*(\.bias|conv(1d)?\.weight|ffn_gate_inp(_shexp)?\.weight)")
_MERGED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def write(path, model, architecture, kind=Kind.F32, settings=None, tensors=None, kinds=None, merges=False, **options):
    """Gives `model` the weights that the file means.

    `settings` are those beyond a Llama's, and `tensors` are extra ones. In both, None drops one. `kinds` has the
    types of the tensors that are not of `kind`, by their stems.
    """
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (_common_settings(model.config) | (settings or {})).items():
        if value is not None:
            key = key.removeprefix("/") if key.startswith("/") else f"{architecture}.{key}"
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_token_list([f"t{number}" for number in range(100)] + ["<|eot_id|>"])
    writer.add_eos_token_id(2)
    written = dict(_tensors(model, architecture, kind, kinds or {}))
    if merges:
        _merge(written)
    for name, values in (tensors or {}).items():
        written[name] = values if values is None else (np.asarray(values, np.float32), Kind.F32)
    for name, entry in written.items():
        if entry:
            writer.add_tensor(name, np.ascontiguousarray(entry[0]), raw_dtype=entry[1])
    finish(writer)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def assert_computes_as(model, meant):
    ids = tokens(1, 70)
    torch.testing.assert_close(model(ids.to(model.device)).logits.cpu(), meant(ids).logits, atol=2e-4, rtol=2e-4)


def _common_settings(config):
    own = vars(config)  # Gemma 4 refuses to give what differs between its layers
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": own.get("intermediate_size"),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": own["num_key_value_heads"],
        "attention.key_length": own.get("head_dim", 16),
        "attention.layer_norm_rms_epsilon": own.get("rms_norm_eps") or config.norm_eps,
    }


def _tensors(model, architecture, kind, kinds):
    (number,) = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    for own, tensor in model.state_dict().items():
        if own == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        end = next((name for end, name in _NAMES.items() if own.endswith(end)), None)
        whole = f"blk.{own.split('.')[2]}.{end}" if end else table.get_name(own, (".weight", ".bias"))
        flat = tensor.numpy().reshape(-1)
        for name, places in _arranged(whole, np.arange(flat.size).reshape(tensor.shape), architecture, model.config):
            values, own_kind = flat[places], kinds.get(name.split(".")[-2])
            if name.endswith("ssm_a"):
                values = -np.exp(values)
            elif name.endswith("norm.weight") and "ssm" not in name:
                values = values + (architecture in ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe"))
            if values.ndim == 1 or name.endswith(".bias") or (_NEVER_ROUNDED.fullmatch(name) and own_kind is None):
                yield name, (values, Kind.F32)
                continue
            own_kind = kind if own_kind is None else own_kind
            blocks = gguf.quantize(values, own_kind)
            flat[places] = gguf.dequantize(blocks, own_kind)
            yield name, (blocks, own_kind)


def _arranged(name, x, architecture, config):
    """The file's tensors that hold the elements of one of the model's."""
    if architecture == "gpt-oss" and name.endswith("_exps.weight"):
        x = x.swapaxes(1, 2)
    if "gate_up" in name:
        parts = (x[:, ::2], x[:, 1::2]) if architecture == "gpt-oss" else np.split(x, 2, -2)
        return zip((name.replace("gate_up", "gate"), name.replace("gate_up", "up")), parts, strict=True)
    if architecture in ("llama", "granite", "granitemoe", "smollm3") and re.search(r"attn_[qk]\.", name):
        heads = config.num_attention_heads if "attn_q" in name else config.num_key_value_heads
        x = x.reshape(heads, 2, -1, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
    if architecture.startswith("qwen35"):
        x = _tiled(name, x, config)
    return [(name, x.squeeze() if "conv" in name or "gate_inp_shexp" in name else x)]


def _tiled(name, x, config):
    def tile(rows):
        groups = config.linear_num_key_heads
        return rows.reshape(groups, config.linear_num_value_heads // groups, -1).swapaxes(0, 1).reshape(rows.shape)

    keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    if re.search("attn_qkv|ssm_conv1d", name):
        return np.concatenate((x[:keys], tile(x[keys:])))
    if "ssm_out" in name:
        return tile(x.T).T
    return tile(x) if re.search("attn_gate|ssm_(a|beta|dt)", name) else x


def _merge(written):
    for whole, stems in _MERGED.items():
        for first in [name for name in written if f".{stems[0]}." in name]:
            names = [first.replace(stems[0], stem) for stem in stems]
            if all(name in written for name in names) and not first.endswith("exps.bias"):
                if whole == "ffn_gate_up_exps" and first.replace("weight", "bias") in written:
                    continue  # gpt-oss's are never merged
                parts, (kind, *_) = zip(*map(written.pop, names), strict=True)
                written[first.replace(stems[0], whole)] = np.concatenate(parts, int("exps" in whole)), kind
