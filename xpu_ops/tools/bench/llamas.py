"""Llamas of real shapes with random weights, for timing with no download."""

from typing import Any

import torch

from ...hf.checkpoint.quantizing import Recipe
from .random_weights import random_model

_NAMES = [
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
]
# SmolLM2-135M, Llama 3.2 1B and Llama 3.1 8B, and whether the head is the embedding.
SHAPES = {
    "135m": ((30, 576, 1536, 9, 3, 49152), True),
    "1b": ((16, 2048, 8192, 32, 8, 128256), True),
    "8b": ((32, 4096, 14336, 32, 8, 128256), False),
}


def llama_config(shape: str) -> Any:
    import transformers

    sizes, is_tied = SHAPES[shape]
    return transformers.LlamaConfig(
        **dict(zip(_NAMES, sizes, strict=True)), tie_word_embeddings=is_tied, max_position_embeddings=131072
    )


def random_llama(shape: str, dtype: torch.dtype, device: torch.device, recipe: Recipe | None = None) -> Any:
    return random_model(llama_config(shape), dtype, device, recipe)
