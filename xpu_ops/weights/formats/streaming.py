"""A file's bytes on a device, through a buffer of a fixed size on the host."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from .stored import CPU, refusal

# The CPU's pieces stay in its cache while they are converted. A GPU's hide the cost of each launch.
CPU_PIECE_BYTES, GPU_PIECE_BYTES = 1 << 19, 1 << 25
_THREADS, _LEAST_SHARE = 4, 1 << 21  # one thread copies from the system's cache more slowly than the bus takes it


def read_rows(path: Path, start: int, rows: int, row_bytes: int, device: torch.device) -> Iterator[Tensor]:
    """uint8 [some rows, row_bytes], in turn. A piece may be overwritten by the next."""
    is_cpu = device.type == "cpu"
    step = max(1, min(rows, (CPU_PIECE_BYTES if is_cpu else GPU_PIECE_BYTES) // row_bytes))
    buffer = torch.empty(step * row_bytes, dtype=torch.uint8, device=CPU, pin_memory=not is_cpu)
    with path.open("rb", buffering=0) as file, ThreadPoolExecutor(_THREADS) as pool:

        def fill(share: Tensor, at: int) -> None:
            rest = share.numpy().data
            while rest:
                if not (count := os.preadv(file.fileno(), [rest], at)):
                    raise refusal(path, "the file shrank while it was read")
                rest, at = rest[count:], at + count

        for first in range(0, rows, step):
            piece = buffer[: (rows - first) * row_bytes]
            shares = piece.split(max(_LEAST_SHARE, -(-len(piece) // _THREADS)))
            places = [start + first * row_bytes + share.storage_offset() for share in shares]
            list((pool.map if len(shares) > 1 else map)(fill, shares, places))
            yield piece.view(-1, row_bytes).to(device)


def read_whole(path: Path, start: int, count: int, device: torch.device) -> Tensor:
    whole, done = torch.empty(count, dtype=torch.uint8, device=device), 0
    for piece in read_rows(path, start, count, 1, device):
        whole[done : done + len(piece)] = piece[:, 0]
        done += len(piece)
    return whole
