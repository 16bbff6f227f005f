"""A Llama's GGUF file with random weights, for timing a load with no download."""

import math
from pathlib import Path
from typing import Any

import torch

from ...hf.checkpoint.matrices import find_matrices
from .gguf_mixes import GgufMix
from .random_weights import without_matrices

_BYTE_LIMIT = 32  # any two such bytes are a small, finite float16, so they serve for every field of a block
_MERGES_PER_TOKEN = 2  # as in Llama 3, whose header takes a good part of a load


def write_random_gguf(path: Path, mix: GgufMix) -> None:
    """It holds one tensor at a time."""
    try:
        import gguf
    except ModuleNotFoundError:
        raise RuntimeError("bench load: a random file needs the gguf package: pip install gguf") from None
    import numpy as np

    model, writer = without_matrices(mix.config, torch.float32), gguf.GGUFWriter(path, "llama")
    _add_settings(writer, mix.config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, mix.config.num_hidden_layers)
    kinds = {id(matrix.parameter): mix.type_of(matrix) for matrix in find_matrices(model)}
    random, rows = np.random.default_rng(0), []
    for name, parameter in model.named_parameters():
        own = kinds.get(id(parameter))
        kind, (*outer, columns) = gguf.GGMLQuantizationType[own.name if own else "F32"], parameter.shape
        row_bytes = gguf.quant_shape_to_byte_shape([columns], kind)[0]
        row = random.integers(_BYTE_LIMIT, size=row_bytes, dtype=np.uint8) if own else np.ones(columns, np.float32)
        rows.append((row, count := math.prod(outer)))
        in_file = names.get_name(name, (".weight",)) or name
        writer.add_tensor_info(in_file, (*outer, len(row)), row.dtype, count * row_bytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for row, count in rows:
        writer.write_tensor_data(np.tile(row, count))
    writer.close()


def _add_settings(writer: Any, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_token_list([f"t{number}" for number in range(config.vocab_size)])
    writer.add_token_merges([f"t {number}" for number in range(config.vocab_size)] * _MERGES_PER_TOKEN)
    writer.add_eos_token_id(config.eos_token_id)
