"""Models with random weights, for timing with no download."""

import statistics
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ...hf import patch
from ...hf.checkpoint.matrices import MatrixParameter, find_matrices
from ...hf.checkpoint.quantizing import Recipe
from ...weights.form import LowBitMatrix, middle
from ...weights.formats.layouts import Layout
from .gguf_mixes import GgufMix

# Of a matrix's outputs over its inputs. At 1, attention soon makes all tokens alike, and they choose the same experts.
_GAIN = 0.25
_USUAL_STD = 0.02


def without_matrices(config: Any, dtype: torch.dtype) -> Any:
    """Its matrices are on the meta device. Its vectors and buffers are on the CPU, as the model initialises them."""
    import transformers

    def leave_out(module: nn.Module, name: str, parameter: Tensor) -> Any:
        return nn.Parameter(parameter.to("meta")) if parameter.dim() > 1 and not parameter.is_meta else None

    with register_module_parameter_registration_hook(leave_out), torch.device("cpu"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@torch.no_grad()
def random_model(
    config: Any, dtype: torch.dtype, device: torch.device, recipe: Recipe | None = None, mix: GgufMix | None = None
) -> Any:
    """Patched. A matrix that the mix or the recipe would round is drawn as codes, and never exists as floats."""
    model, generator = without_matrices(config, dtype), torch.Generator(device).manual_seed(0)

    def draw(parameter: Tensor, std: float) -> None:
        values = torch.empty_like(parameter, device=device).normal_(std=std, generator=generator)
        torch.utils.swap_tensors(parameter, nn.Parameter(values))

    for matrix in find_matrices(model):
        if layout := layout_of(matrix, dtype, recipe, mix):
            matrix.replace(_random_codes(matrix, layout, generator))
        else:
            draw(matrix.parameter, _std_of(matrix))
    for parameter in model.parameters():
        if parameter.is_meta:  # the biases of experts
            draw(parameter, _USUAL_STD)
    if hasattr(model.base_model.layers[0], "post_feedforward_layernorm"):
        # Gemma's blocks end in norms, which undo the matrices' gain. A rounding error would then grow with each layer.
        for name, parameter in model.named_parameters():
            if name.endswith(("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")):
                parameter.mul_(_GAIN**3)
    patch(model.to(device))
    return model


def layout_of(matrix: MatrixParameter, dtype: torch.dtype, recipe: Recipe | None, mix: GgufMix | None) -> Layout | None:
    if mix and (layout := mix.layout_of(matrix)):
        return layout
    if not (recipe and recipe.bits_of(matrix)):
        return None
    scale_dtype = torch.float16 if dtype == torch.float16 else torch.bfloat16
    return Layout(recipe.code_bits(matrix), recipe.group_size, scale_dtype=scale_dtype)


def _std_of(matrix: MatrixParameter) -> float:
    if not matrix.is_table:
        return _GAIN * matrix.as_rows(matrix.parameter).shape[-1] ** -0.5
    is_head = any(isinstance(owner, nn.Linear) for owner in matrix.owners.values())
    return _USUAL_STD if is_head else 1.0


def _random_codes(matrix: MatrixParameter, layout: Layout, generator: torch.Generator) -> LowBitMatrix:
    *rows, columns = matrix.as_rows(matrix.parameter).shape
    bits, dtype, device = layout.bits, matrix.parameter.dtype, generator.device
    codes = torch.empty(*rows, columns * bits // 8, dtype=torch.uint8, device=device)
    codes.view(torch.int64).random_(-(2**63), None, generator=generator)
    scales = torch.empty(*rows, columns // layout.group_size, dtype=layout.scale_dtype, device=device)
    spread = statistics.pstdev(layout.table) if layout.table else 2**bits / 12**0.5
    scales.normal_(std=_std_of(matrix) / spread, generator=generator)
    offsets = {"offsets": scales * -middle(bits)} if layout.has_offsets else {}
    return layout.matrix({"codes": codes, "scales": scales, **offsets}).to(dtype)


def with_random_lora(model: Any, rank: int) -> Any:
    """Gives each linear layer but the head an unmerged adapter that is not zero, in fp32 as PEFT makes them."""
    import peft

    head = model.get_output_embeddings()
    names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and layer is not head]
    config = peft.LoraConfig(r=rank, target_modules=names, init_lora_weights=False)
    model = peft.get_peft_model(model, config).get_base_model().eval()
    patch(model)
    return model
