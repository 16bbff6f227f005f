"""Llamas of real shapes with random weights, for timing with no download."""

from typing import Any

import torch
from torch import nn

from ...hf import patch
from ...hf.checkpoint.matrices import find_matrices
from ...hf.checkpoint.quantizing import Recipe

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


def empty_llama(shape: str, dtype: torch.dtype) -> Any:
    """On the meta device."""
    import transformers

    sizes, is_tied = SHAPES[shape]
    config = transformers.LlamaConfig(
        **dict(zip(_NAMES, sizes, strict=True)), tie_word_embeddings=is_tied, max_position_embeddings=131072
    )
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@torch.no_grad()
def random_llama(shape: str, dtype: torch.dtype, device: torch.device, recipe: Recipe | None = None) -> Any:
    """Patched. With a recipe, no more than one matrix at a time exists in floating point."""
    model, generator = empty_llama(shape, dtype), torch.Generator(device).manual_seed(0)
    for matrix in find_matrices(model, []):
        weight = torch.empty_like(matrix.parameter, device=device).normal_(std=0.02, generator=generator)
        if not (recipe and recipe.apply(matrix, weight, device)):
            torch.utils.swap_tensors(matrix.parameter, nn.Parameter(weight))
    for parameter in model.parameters():
        if parameter.is_meta:  # a norm's
            torch.utils.swap_tensors(parameter, nn.Parameter(torch.ones_like(parameter, device=device)))
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    patch(model)
    return model
