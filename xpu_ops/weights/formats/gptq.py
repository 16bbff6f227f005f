"""GPTQ. int32 `qweight` [K * bits / 32, N] and `qzeros` [K / g, N * bits / 32] fill from each word's low end.

`scales` is [K / g, N], and the optional `g_idx` [K] gives each column's group. Version 1 stores each zero less 1.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...ops.checks import FLOATS, INDICES
from ..form import LowBitMatrix, by_pieces, middle, pack
from .stored import (
    Checkpoint,
    Stored,
    check_form,
    fields_of,
    grouped,
    layers_with,
    order_of,
    refusal,
    short_scales,
    take,
)

_VERSIONS = {"gptq": 1, "gptq_v2": 2}


def convert(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
    check_unrotated(settings)
    kind = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if settings.get("is_marlin_format"):
        kind = "marlin"
    if kind not in _VERSIONS:
        raise refusal("quantization_config", f"expected the GPTQ format gptq or gptq_v2, got {kind!r}")
    convert_layers(checkpoint, settings, _VERSIONS[kind])


def check_unrotated(settings: Mapping[str, Any]) -> None:
    """GPTQModel's own layers then rotate their inputs."""
    if rotation := settings.get("rotation"):
        raise refusal("quantization_config", f"the rotation {rotation!r} is not supported")


def _borrows(settings: Mapping[str, Any]) -> bool:
    """GPTQModel takes the ones from a whole word at once, so a zero of 0 borrows from the next row's."""
    meta = settings.get("meta")
    return isinstance(meta, Mapping) and "gptqmodel" in str(meta.get("quantizer")).lower()


def convert_layers(checkpoint: Checkpoint, settings: Mapping[str, Any], version: int) -> None:
    for layer in layers_with(checkpoint, "qweight"):
        checkpoint[f"{layer}.weight"] = _matrix(checkpoint, layer, settings, version)


def _matrix(checkpoint: Checkpoint, layer: str, settings: Mapping[str, Any], version: int) -> Stored:
    qweight = take(checkpoint, f"{layer}.qweight", (torch.int32,), (None, None))
    rows = qweight.shape[1]
    scales = take(checkpoint, f"{layer}.scales", FLOATS, (None, rows))
    groups = scales.shape[0]
    qzeros = take(checkpoint, f"{layer}.qzeros", (torch.int32,), (groups, None))
    # Layers may differ from the settings, and from each other.
    has_overrides = bool(settings.get("dynamic") or settings.get("extra_config"))
    bits = settings.get("bits") or 4
    if has_overrides and qzeros.shape[1] != _words(rows, bits):
        bits = 8 if qzeros.shape[1] == _words(rows, 8) else qzeros.shape[1] * 32 // rows
    if bits not in (4, 8):
        raise refusal(f"{layer}.qweight", f"expected 4 or 8 bits, got {bits}")
    if qzeros.shape[1] != _words(rows, bits):
        expected = [groups, _words(rows, bits)]
        raise refusal(f"{layer}.qzeros", f"expected the shape {expected} for {bits} bits, got {list(qzeros.shape)}")
    columns = qweight.shape[0] * 32 // bits
    check_groups(layer, None if has_overrides else settings.get("group_size"), columns, groups)
    check_form(f"{layer}.qweight", bits, columns, groups)
    has_order = f"{layer}.g_idx" in checkpoint or (settings.get("desc_act") and not settings.get("static_groups"))
    g_idx = take(checkpoint, f"{layer}.g_idx", INDICES, (columns,)) if has_order else None

    def read(device: torch.device) -> LowBitMatrix:
        order = order_of(f"{layer}.g_idx", g_idx.read(device), groups) if g_idx else None

        def repack(words: Tensor) -> dict[str, Tensor]:
            codes = fields_of(words, bits)
            return {"codes": pack(codes if order is None else codes.index_select(1, order), bits)}

        zeros = fields_of(words := qzeros.read(device), bits).T[:rows]
        if version == 1:
            if settings.get("sym", True) and bool((zeros == middle(bits)).all()):
                raise refusal(
                    f"{layer}.qzeros",
                    f"symmetric GPTQ stores its zeros as {middle(bits) - 1}, but these are {middle(bits)}. "
                    'If the file is GPTQ v2, set "checkpoint_format": "gptq_v2" in its quantization_config',
                )
            if _borrows(settings):
                zeros = fields_of(words + 0xFFFFFFFF // (2**bits - 1), bits).T[:rows]
            else:
                zeros = zeros + 1 & 2**bits - 1  # a zero of 0 was stored as all ones
        short = short_scales(f"{layer}.scales", scales.read(device)).T
        codes = by_pieces(repack, qweight.read(device).T, device)["codes"]
        return LowBitMatrix(bits, codes, short, zeros=zeros.to(short.dtype), order=order)

    return grouped((rows, columns), scales, read, bits)


def _words(rows: int, bits: int) -> int:
    """The last one is padded for a layer with few outputs, such as a router."""
    return -(-rows * bits // 32)


def check_groups(layer: str, group_size: object, columns: int, groups: int) -> None:
    """A last group that is short could pass for even groups of another size."""
    if isinstance(group_size, int) and groups * (min(group_size, columns) if group_size > 0 else columns) != columns:
        raise refusal(
            f"{layer}.scales", f"its {groups} groups of {group_size} do not make up rows of {columns} weights"
        )
