"""compressed-tensors' integers, which is also the format that models are saved in.

- "pack-quantized": int32 `weight_packed` [N, K * bits / 32] holds unsigned codes from each word's low end, and
  `weight_shape` holds N and K. `weight_zero_point` is packed along N.
- "int-quantized": `weight` and `weight_zero_point` are int8, and signed.

`weight_scale` is [N, K / g], and the optional `weight_g_idx` gives each column's group.
"""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...ops.checks import FLOATS, INDICES
from ..form import LowBitMatrix, by_pieces, middle, pack, unpack
from .stored import (
    CPU,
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
    words_of,
)

METHOD = "compressed-tensors"
_PACKED, _BYTES = "pack-quantized", "int-quantized"


def convert(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
    schemes = [_checked_scheme(group, settings) for group in (settings.get("config_groups") or {}).values()]
    for key in ("kv_cache_scheme", "transform_config"):
        if settings.get(key):
            raise refusal("quantization_config", f"{key} is not supported")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise refusal("quantization_config", f"the sparsity format {sparsity!r} is not supported")
    for layer in dict.fromkeys([*layers_with(checkpoint, "weight_packed"), *layers_with(checkpoint, "weight_scale")]):
        if f"{layer}.weight_packed" in checkpoint or f"{layer}.weight" in checkpoint:
            checkpoint[f"{layer}.weight"] = _matrix(checkpoint, layer, schemes)
        else:  # a tied head repeats the embedding's scales
            for key in ("weight_scale", "weight_zero_point"):
                checkpoint.pop(f"{layer}.{key}", None)


def _checked_scheme(group: Mapping[str, Any], settings: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(group, Mapping):
        raise refusal("quantization_config", f"expected each of config_groups to give its scheme, got {group!r}")
    scheme, kind = group.get("weights") or {}, group.get("format") or settings.get("format")
    for key, got, expected in (
        ("format", kind, (_PACKED, _BYTES)),
        ("type", scheme.get("type", "int"), ("int",)),
        ("num_bits", scheme.get("num_bits", 8), (4, 8)),
        ("strategy", scheme.get("strategy") or "group", ("group", "channel")),
    ):
        if got not in expected:
            raise refusal("quantization_config", f"expected the {key} {' or '.join(map(str, expected))}, got {got!r}")
    if group.get("input_activations") or group.get("output_activations"):
        raise refusal("quantization_config", "quantised activations are not supported")
    return {"num_bits": 8, **scheme, "format": kind}


def _matrix(checkpoint: Checkpoint, layer: str, schemes: list[Mapping[str, Any]]) -> Stored:
    if is_packed := (name := f"{layer}.weight_packed") in checkpoint:
        rows, columns = take(checkpoint, f"{layer}.weight_shape", INDICES, (2,)).read(CPU).tolist()
        if min(rows, columns) <= 0:
            raise refusal(f"{layer}.weight_shape", f"expected positive sizes, got {[rows, columns]}")
        weight = take(checkpoint, name, (torch.int32,), (rows, None))
        schemes = [s for s in schemes if s["format"] == _PACKED and s["num_bits"] * columns == weight.shape[1] * 32]
    else:
        weight = take(checkpoint, name := f"{layer}.weight", (torch.int8,), (None, None))
        rows, columns = weight.shape
        schemes = [scheme for scheme in schemes if scheme["format"] == _BYTES]
    if not schemes:
        raise refusal(name, f"the shape {list(weight.shape)} fits no scheme for weights of {[rows, columns]}")
    scales = take(checkpoint, f"{layer}.weight_scale", FLOATS, (rows, None))
    bits, groups = max(scheme["num_bits"] for scheme in schemes), scales.shape[1]
    schemes = [scheme for scheme in schemes if groups * _group_size(scheme, columns) == columns]
    if not schemes:
        raise refusal(f"{layer}.weight_scale", f"its {groups} groups for {columns} weights fit no scheme's group_size")
    check_form(name, bits, columns, groups)
    points = g_idx = None
    if (key := f"{layer}.weight_zero_point") in checkpoint or not any(s.get("symmetric", True) for s in schemes):
        in_bytes = key in checkpoint and checkpoint[key].dtype == torch.int8  # early releases never packed them
        height = rows if in_bytes else -(-rows * bits // 32)
        points = take(checkpoint, key, (torch.int32, torch.int8), (height, groups))
    if (key := f"{layer}.weight_g_idx") in checkpoint or all(s.get("actorder") == "group" for s in schemes):
        g_idx = take(checkpoint, key, INDICES, (columns,))

    def read(device: torch.device) -> LowBitMatrix:
        order = order_of(f"{layer}.weight_g_idx", g_idx.read(device), groups) if g_idx else None

        def repack(part: Tensor) -> dict[str, Tensor]:
            codes = fields_of(part, bits) if is_packed else part.view(torch.uint8) + middle(bits) & 2**bits - 1
            return {"codes": pack(codes if order is None else codes.index_select(1, order), bits)}

        short, zeros = short_scales(f"{layer}.weight_scale", scales.read(device)), None
        if points and points.dtype == torch.int8:
            zeros = points.read(device).to(short.dtype) + middle(bits)
        elif points:
            zeros = fields_of(points.read(device).T, bits).T[:rows].to(short.dtype)
        codes = by_pieces(repack, weight.read(CPU), device)["codes"]
        return LowBitMatrix(bits, codes, short, zeros=zeros, order=order)

    return grouped((rows, columns), scales, read, bits)


def _group_size(scheme: Mapping[str, Any], columns: int) -> int:
    size = scheme.get("group_size") or -1
    return columns if size < 0 else min(size, columns)


def obstacle(matrix: LowBitMatrix) -> str | None:
    """Why the format cannot hold this matrix exactly."""
    if matrix.offsets is not None:
        return "its groups have offsets, as GGUF's Q4_1, Q5_1, Q4_K and Q5_K do"
    if matrix.order is not None:
        return "its columns are in an order of their own (desc_act), which the library no longer reads"
    if matrix.table is not None and not torch.equal(matrix.table, matrix.table.round().clamp(-128, 127)):
        return "its codes stand for values that are no 8-bit integers"
    return None


def saved_bits(matrix: LowBitMatrix) -> int:
    """Codes with high bits or a table are saved as 8-bit ones."""
    return 4 if matrix.bits == 4 and matrix.table is None else 8


def tensors_of(matrix: LowBitMatrix, is_packed: bool) -> dict[str, Tensor]:
    """On the CPU."""
    bits = saved_bits(matrix)

    def convert(plane: Tensor) -> dict[str, Tensor]:
        codes = unpack(plane, matrix.bits)
        if matrix.table is not None:
            codes = (matrix.table.to(CPU, torch.int16) + middle(8)).to(torch.uint8)[codes.int()]
        elif matrix.bits != bits:
            codes += matrix.raised_in_bytes
        return {"weight_packed": words_of(codes, bits)} if is_packed else {"weight": _signed(codes, bits)}

    tensors = {**by_pieces(convert, matrix.codes, CPU), "weight_scale": matrix.scales.to(CPU, copy=True)}
    if is_packed:
        tensors["weight_shape"] = torch.tensor(matrix.shape, device=CPU)
    if matrix.zeros is not None:
        points = matrix.zeros.to(CPU, torch.uint8)
        padded = functional.pad(points.T, (0, -matrix.shape[0] % (32 // bits)))
        tensors["weight_zero_point"] = words_of(padded, bits).T.contiguous() if is_packed else _signed(points, bits)
    return tensors


def _signed(codes: Tensor, bits: int) -> Tensor:
    return (codes - middle(bits)).view(torch.int8)


def settings_of(matrices: Mapping[str, LowBitMatrix], unpacked: Container[str]) -> dict[str, Any]:
    """The `quantization_config` for these layers, by name or by a pattern that begins with "re:"."""
    targets: dict[tuple[str, int, int | None, bool, bool], list[str]] = {}
    for name, matrix in matrices.items():
        kind = _BYTES if name in unpacked else _PACKED
        group_size = matrix.group_size if matrix.scales.shape[-1] > 1 else None
        is_pattern = name.startswith("re:")  # transformers takes the group that has patterns for the experts'
        targets.setdefault((kind, saved_bits(matrix), group_size, matrix.zeros is None, is_pattern), []).append(name)
    groups = [
        {
            "targets": names,
            "format": kind,
            "weights": {
                "type": "int",
                "num_bits": bits,
                "symmetric": is_symmetric,
                "strategy": "group" if group_size else "channel",
                "group_size": group_size,
            },
        }
        for (kind, bits, group_size, is_symmetric, _), names in targets.items()
    ]
    kinds = {kind for kind, *_ in targets}
    return {
        "quant_method": METHOD,
        "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": [],
    }
