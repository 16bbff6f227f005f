"""AWQ's GEMM form: int32 `qweight` [K, N / 8] and `qzeros` [K / g, N / 8], and `scales` [K / g, N]."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...ops.checks import FLOATS
from ..form import LowBitMatrix, by_pieces, pack
from .gptq import check_groups, check_unrotated
from .stored import Checkpoint, Stored, check_form, fields_of, grouped, layers_with, refusal, short_scales, take


def convert(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
    check_unrotated(settings)
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if version != "gemm" or settings.get("backend") == "llm-awq":
        raise refusal("quantization_config", f"expected AutoAWQ's version gemm, got {version!r}")
    convert_layers(checkpoint, settings)


def convert_layers(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
    if (bits := settings.get("bits", 4)) != 4:
        raise refusal("quantization_config", f"expected AWQ of 4 bits, got {bits}")
    for layer in layers_with(checkpoint, "qweight"):
        checkpoint[f"{layer}.weight"] = _matrix(checkpoint, layer, settings)
    for activation in layers_with(checkpoint, "scales"):
        raise refusal(f"{activation}.scales", "AWQ's scaled activations are not supported")


def _fields(words: Tensor) -> Tensor:
    """A word holds its even outputs in its low half, and its odd ones in its high half."""
    return fields_of(words, 4).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)


def _matrix(checkpoint: Checkpoint, layer: str, settings: Mapping[str, Any]) -> Stored:
    qweight = take(checkpoint, f"{layer}.qweight", (torch.int32,), (None, None))
    columns, rows = qweight.shape[0], qweight.shape[1] * 8
    scales = take(checkpoint, f"{layer}.scales", FLOATS, (None, rows))
    groups = scales.shape[0]
    qzeros = take(checkpoint, f"{layer}.qzeros", (torch.int32,), (groups, rows // 8))
    check_groups(layer, None if settings.get("extra_config") else settings.get("group_size"), columns, groups)
    check_form(f"{layer}.qweight", 4, columns, groups)

    def read(device: torch.device) -> LowBitMatrix:
        short = short_scales(f"{layer}.scales", scales.read(device)).T
        zeros = _fields(qzeros.read(device)).T.to(short.dtype)
        planes = by_pieces(lambda codes: {"codes": pack(codes, 4)}, _fields(qweight.read(device)).T, device)
        return LowBitMatrix(4, planes["codes"], short, zeros=zeros)

    return grouped((rows, columns), scales, read, 4)
