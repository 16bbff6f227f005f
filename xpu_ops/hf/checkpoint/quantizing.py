"""`quantize` and `dequantize`."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn

from ...ops.checks import check_integer
from ...ops.low_bit import BITS, GROUP_STEP
from ...weights.experts import LowBitExperts, make_experts_ordinary
from ...weights.form import LowBitMatrix, misfit
from ...weights.layers import UNQUANTIZED, LowBitLayer, forget_quantization, make_ordinary
from ...weights.quantizer import quantize_matrix, quantize_stack
from ..patching import patch, require_module
from ..saving import restore_saving, take_over_saving
from ..swap import form_of, plan_unpatch
from .matrices import MatrixParameter, find_matrices

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class Recipe:
    bits: int
    group_size: int = 32
    table_bits: int = 8
    """For the head and the embedding."""
    casts_first: bool = True
    """Whether wider weights are first rounded to the model's dtype, as `quantize` would find them."""
    skip: tuple[str, ...] = ()
    """For `load`: patterns of modules to leave in floats, each of which must match."""
    replaced: tuple[str, ...] = ()
    """For `load`: modules whose weights an unmerged adapter brings. Those that the model has stay in floats."""

    def check(self, function: str) -> None:
        check_integer(function, "bits", self.bits)
        check_integer(function, "group_size", self.group_size)
        if self.bits not in BITS:
            raise ValueError(f"{function}: expected bits to be 4 or 8, got {self.bits}")
        if self.group_size <= 0 or self.group_size % GROUP_STEP:
            raise ValueError(
                f"{function}: expected group_size to be a positive multiple of {GROUP_STEP}, got {self.group_size}"
            )

    def bits_of(self, matrix: MatrixParameter) -> float | None:
        """What a weight will take, with its share of a scale. None if it stays in floating point."""
        return None if self._reason_to_leave(matrix) else self.code_bits(matrix) + 16 / self.group_size

    def code_bits(self, matrix: MatrixParameter) -> int:
        return self.table_bits if matrix.is_table else self.bits

    def _reason_to_leave(self, matrix: MatrixParameter) -> str | None:
        return (
            matrix.obstacle or matrix.exemption or misfit(matrix.as_rows(matrix.parameter).shape[-1], self.group_size)
        )

    def apply(self, matrix: MatrixParameter, weight: Tensor, device: torch.device) -> bool:
        """Gives the matrix's layers `weight` in low bits, on `device`. Where it cannot, it notes why."""
        dtype, reason = matrix.parameter.dtype, self._reason_to_leave(matrix)
        if not reason and weight.is_meta:
            reason = "its weight is on the meta device"
        if not reason:
            bits, rounding = self.code_bits(matrix), quantize_stack if matrix.is_stack else quantize_matrix
            if rounded := rounding(matrix.as_rows(weight), bits, self.group_size, device, dtype, self.casts_first):
                matrix.replace(rounded)
                return True
        matrix.leave(reason or "it holds NaN or infinity")
        return False


def quantize(model: Model, bits: int = 4, *, group_size: int = 32, skip: Iterable[str] | str = ()) -> Model:
    """Round `model`'s linear layers and experts to low bits, in place, and patch it. It needs no calibration data.

    The head and the embedding take 8 bits, and stay tied. A matrix that cannot be quantised stays as it is, and
    `patch(model)` reports why. One that is low-bit already is not rounded again.

    Args:
        model: A transformers model, or any other module.
        bits: 4 or 8.
        group_size: The weights that share a scale: a multiple of 16.
        skip: Modules to leave, with all that they hold. Each is some parts of a dotted name, such as "lm_head" or
            "layers.0.mlp", and may have wildcards.

    Returns:
        `model`.
    """
    return quantize_by(Recipe(bits, group_size), model, skip)


def quantize_by(recipe: Recipe, model: Model, skip: Iterable[str] | str = ()) -> Model:
    require_module("quantize", model)
    recipe.check("quantize")
    matrices = find_matrices(model, checked_skip("quantize", skip))
    try:
        with torch.inference_mode(False), torch.no_grad():
            done = [recipe.apply(matrix, matrix.parameter, matrix.parameter.device) for matrix in matrices]
    finally:  # after an interrupt, each layer is whole, and a second call does the rest
        settle(model)
    if not any(done):
        _explain_no_change(model, recipe.bits, matrices)
    patch(model)
    return model


def checked_skip(function: str, skip: Iterable[str] | str) -> tuple[str, ...]:
    names = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{function}: expected skip to be a list of names, got {skip!r}")
    return names


def settle(model: nn.Module) -> None:
    """Keeps the methods of each transformers model within `model` working, now that its layers may be low-bit."""
    for module in reversed(list(model.modules())):
        if hasattr(type(module), "save_pretrained") and hasattr(type(module), "config_class"):
            matrix = next((inner for inner in module.modules() if isinstance(inner, LowBitMatrix)), None)
            if matrix is not None:
                take_over_saving(module)
                if next(module.parameters(), None) is None:  # OLMo's norms have none
                    matrix.add_marker()


def _explain_no_change(model: nn.Module, bits: int, matrices: list[MatrixParameter]) -> None:
    present = {module.bits for module in model.modules() if isinstance(module, LowBitMatrix)}
    if present and bits != min(present):
        raise ValueError(
            f"quantize: expected weights to round to {bits} bits, got a model that has {min(present)} bits already"
        )
    if not present:
        reason = vars(matrices[-1].owner)[UNQUANTIZED] if matrices else "it has none"
        warnings.warn(f"xpu_ops.quantize: no matrix of this model was quantised: {reason}", stacklevel=4)


def dequantize(model: Model) -> Model:
    """Give `model` ordinary layers back, in place, and return it. They keep the rounding, and a patch stays."""
    require_module("dequantize", model)
    tied: dict[int, list[LowBitLayer]] = {}
    for module in model.modules():
        if isinstance(module, LowBitLayer):
            tied.setdefault(id(module.matrix), []).append(module)
    # Under an adapter they are frozen, as the other weights are.
    requires_grad = all(parameter.requires_grad for parameter in model.parameters() if parameter.numel())
    with torch.inference_mode(False), torch.no_grad():
        for layers in tied.values():
            make_ordinary(layers, requires_grad)
        for experts in [module for module in model.modules() if isinstance(module, LowBitExperts)]:
            if form := form_of(experts):
                plan_unpatch(experts).apply()
            make_experts_ordinary(experts, requires_grad)
            if form:
                patch(experts, ops=form.op)
    if any(map(form_of, model.modules())):
        for layer in chain(*tied.values()):
            if isinstance(layer, nn.Embedding):
                patch(layer, ops="embedding")
    for module in model.modules():
        forget_quantization(module)
        restore_saving(module)
    return model
