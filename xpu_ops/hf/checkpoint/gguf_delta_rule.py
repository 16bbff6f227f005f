"""The tensors of Qwen3.5's recurrent layers, as they were before conversion to GGUF.

Several value heads share a key head. transformers keeps those together, and GGUF has each key head's first value head,
then each one's second, and so on.
"""

from typing import Any

import torch
from torch import Tensor

from ...weights.formats.gguf_blocks import GgufTensor
from ...weights.formats.reshaping import cut_rows, with_columns
from ...weights.formats.stored import CPU, Stored, refusal


def split_projections(tensors: dict[str, GgufTensor], config: Any) -> None:
    """Later converters merge those that read the same input. The layer's `attn_qkv` becomes `ssm_qkv`."""
    heads = config.linear_num_value_heads
    values = heads * config.linear_value_head_dim
    if whole := tensors.pop("attn_qkv_gate.weight", None):
        tensors |= cut_rows(whole, {"attn_qkv.weight": whole.shape[0] - values, "attn_gate.weight": values})
    if whole := tensors.pop("ssm_beta_alpha.weight", None):
        tensors |= cut_rows(whole, {"ssm_beta.weight": heads, "ssm_alpha.weight": heads})
    for name in [name for name in tensors if name.startswith("attn_qkv.")]:
        tensors[name.replace("attn", "ssm")] = tensors.pop(name)


def in_grouped_order(stem: str, tensor: GgufTensor, config: Any) -> Stored | None:
    """None for a tensor that has nothing for each value head."""
    key_heads, heads, size = config.linear_num_key_heads, config.linear_num_value_heads, config.linear_value_head_dim

    def order(size: int, length: int) -> Tensor:
        """The value heads come last, after any queries and keys."""
        first, places = length - heads * size, torch.arange(length, device=CPU)
        return torch.cat((places[:first], places[first:].view(-1, key_heads, size).transpose(0, 1).flatten()))

    def logarithms(decays: Tensor) -> Tensor:
        if not (decays <= 0).all():
            raise refusal(tensor.name, "expected negative numbers")
        return decays[order(1, heads)].float().neg().log()

    if tensor.name.endswith(".scale"):
        return None
    if stem == "ssm_a":
        return tensor.stored(logarithms)
    if stem in ("ssm_alpha", "ssm_beta", "ssm_dt"):
        return tensor.stored(lambda rows: rows[order(1, heads)])
    if stem in ("ssm_qkv", "ssm_conv1d", "attn_gate"):
        return tensor.stored(lambda rows: rows[order(size, len(rows))])
    if stem == "ssm_out":
        return with_columns(tensor.stored(), lambda: order(size, heads * size))
    return None
