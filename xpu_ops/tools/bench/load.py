"""`xpu-ops bench load`: times `load` of a GGUF file beside reading it and copying it to the device, in one run."""

import argparse
import contextlib
import gc
import json
import mmap
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import xpu_ops

from ...weights.formats.gguf_file import read_header
from ...weights.formats.streaming import GPU_PIECE_BYTES
from .. import info, memory, models
from ..flags import output_file
from . import llamas
from .gguf_mixes import MIXES, GgufMix
from .random_gguf import write_random_gguf
from .timer import wait
from .traffic import weight_bytes

COPY, TENSORS, LOAD, FIRST = "read and copy", "tensors alone", "load", "first load"
_ROUNDS, _SAMPLE_S = 3, 0.01


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="of a whole model (default: a random Llama)")
    parser.add_argument("--shape", choices=llamas.SHAPES, help="of the random Llama (default: 135m on cpu, else 1b)")
    dense = [name for name in MIXES if name != "MXFP4"]
    parser.add_argument("--gguf-type", choices=dense, help="its mix of types (default: Q4_K_M)")
    models.add_device_argument(parser)
    parser.add_argument("--json", type=output_file, metavar="FILE", help="write the figures")


def run(arguments: argparse.Namespace) -> None:
    device = models.chosen_device(arguments.device)
    if arguments.file and (arguments.shape or arguments.gguf_type):
        raise ValueError("bench load: --shape and --gguf-type are for a random model, not for a file")
    if arguments.file:
        return _measure(arguments.file, device, arguments.json)
    shape, mix = arguments.shape or ("135m" if device.type == "cpu" else "1b"), arguments.gguf_type or "Q4_K_M"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"random-llama-{shape}-{mix}.gguf")
        write_random_gguf(path, GgufMix(mix, llamas.llama_config(shape)))
        return _measure(path, device, arguments.json)


def _measure(path: Path, device: torch.device, json_file: Path | None) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"bench load: there is no file {path}")
    header = read_header(path)
    if (shards := header.settings.get("split.count") or 1) != 1:
        raise ValueError(f"bench load: expected a whole model in one file, got one of {shards} shards")
    memory.limit_to_free(device)
    setup = {"file": path.name, "bytes": path.stat().st_size, "device": info.describe(device), **info.versions()}
    print(f"{device}: {setup['device']}, torch {setup['torch']}, transformers {setup['transformers']}")
    contenders: dict[str, Callable[[], object]] = {
        COPY: lambda: read_and_copy(path, device),
        TENSORS: lambda: [tensor.stored().read(device) for tensor in header.tensors.values()],
        LOAD: lambda: xpu_ops.load(path, device=device),
    }
    _seconds(contenders[COPY], device)  # brings the file into the system's cache
    sizes = []
    with _watching_memory() as resident:
        first = _seconds(lambda: sizes.append(weight_bytes(xpu_ops.load(path, device=device))), device)
    host = max(0, max(resident) - resident[0] - (sizes[0] if device.type == "cpu" else 0))
    rounds = [{name: _seconds(call, device) for name, call in contenders.items()} for _ in range(_ROUNDS)]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in contenders} | {FIRST: first}

    print(f"{path.name}: {path.stat().st_size / 1e9:.2f} GB in the file, and {sizes[0] / 1e9:.2f} GB on the device\n")
    for name, taken in seconds.items():
        print(f"{name:14}{taken:8.2f} s{taken / seconds[COPY]:7.1f} x")
    print(f"\nThe first load peaks at {host / 1e9:.2f} GB of host memory beyond the weights.")
    if json_file:
        figures = {"setup": setup, "seconds": seconds, "weight_bytes": sizes[0], "host_peak_bytes": host}
        json_file.write_text(json.dumps(figures, indent=1) + "\n")


def read_and_copy(path: Path, device: torch.device) -> torch.Tensor:
    """In one thread. For a GPU, through one pinned buffer."""
    whole = torch.empty(path.stat().st_size, dtype=torch.uint8, device=device)
    buffer = None if whole.is_cpu else torch.empty(GPU_PIECE_BYTES, dtype=torch.uint8, pin_memory=True)
    with path.open("rb") as file:
        for piece in whole.split(GPU_PIECE_BYTES):
            staged = piece if buffer is None else buffer[: len(piece)]
            file.readinto(staged.numpy().data)
            piece.copy_(staged)
    return whole


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    """Each call gets its memory from the driver, as a program's first does."""
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    wait(device)
    start = time.perf_counter()
    result = call()
    wait(device)
    seconds = time.perf_counter() - start
    del result
    return seconds


@contextlib.contextmanager
def _watching_memory() -> Iterator[list[int]]:
    """Samples of the process's resident bytes. The first is from before the block."""

    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    def watch() -> None:
        while not done.wait(_SAMPLE_S):
            samples.append(resident())

    samples, done, watcher = [resident()], threading.Event(), threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()
