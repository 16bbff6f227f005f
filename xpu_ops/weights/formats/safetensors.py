"""The tensors of a safetensors file."""

import functools
import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .stored import Checkpoint, Stored, check_extent, check_has_content, read_bytes, refusal

_MAX_HEADER = 100_000_000  # bytes: the format's own limit
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def safetensors_in(path: Path) -> Checkpoint:
    """Reads the header itself: the library's errors do not say which tensor is at fault."""
    if size := path.stat().st_size:
        check_has_content(path)
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, _MAX_HEADER):
            raise refusal(path, f"it is truncated, or no safetensors file: a header of {length} bytes in {size}")
        try:
            header = dict(json.loads(file.read(length)))
        except (ValueError, TypeError, RecursionError) as error:
            raise refusal(path, f"its header is no JSON object: {error}") from None
    header.pop("__metadata__", None)

    @functools.cache
    def opened() -> Any:
        from safetensors import safe_open

        return safe_open(path, "pt")

    def describe(name: str, entry: Any) -> Stored:
        try:
            kind, shape, (start, end) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
            is_sound = all(type(number) is int and number >= 0 for number in (*shape, start, end))
        except (KeyError, TypeError, ValueError):
            is_sound = False
        if not is_sound:
            raise refusal(name, f"its entry in the header of {path} is damaged")
        if kind not in _DTYPES:
            raise refusal(name, f"its type {kind} is not supported")
        dtype = _DTYPES[kind]
        if math.prod(shape) * dtype.itemsize != end - start:
            raise refusal(name, f"the shape {list(shape)} of {kind} does not fill its {end - start} bytes")
        check_extent(path, name, 8 + length + end, size)
        extents.append((start, end, name))

        def read(device: torch.device) -> Tensor:
            return read_bytes(path, 8 + length + start, end - start).view(dtype).view(shape).to(device)

        return Stored(shape, dtype, read, mapped=lambda: opened().get_tensor(name))

    extents: list[tuple[int, int, str]] = []
    checkpoint = {name: describe(name, entry) for name, entry in header.items()}
    reached = 0
    for start, end, name in sorted(extents):
        if start != reached:
            raise refusal(name, f"in {path} it does not begin where the tensor before it ends")
        reached = end
    if 8 + length + reached != size:
        raise refusal(path, f"its tensors end at byte {8 + length + reached}, and it has {size}")
    return checkpoint
