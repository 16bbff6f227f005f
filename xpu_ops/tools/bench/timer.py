"""The one timer: warm-up, a cold cache, medians, and contenders interleaved."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Call = Callable[[], Any]

_FLUSH_BYTES = 256 << 20  # more than any cache
_ROUNDS = {"cpu": 9, "cuda": 25, "xpu": 25}
_BATCH_SECONDS, _LARGEST_BATCH = 0.005, 100  # a longer batch would fill the device's queue, and wait
_RESOLUTION_SECONDS = 1e-7


@dataclass(frozen=True)
class Timing:
    device_us: float
    host_us: float  # until the call returns; on `cpu` that is all of it, with a warm cache


def wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def time_calls(calls: Mapping[str, Call], device: torch.device) -> dict[str, Timing]:
    """The calls have run once already."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device).zero_
    flush_seconds = min(_device_seconds(flush, device) for _ in range(3))
    batches = {name: _batch_size(call, device) for name, call in calls.items()}
    tick = None if device.type == "cpu" else torch.empty(1, device=device).zero_
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(_ROUNDS[device.type]), calls.items()):
        host = _host_seconds(call, device, batches[name])
        # On a GPU the flushes outlast the call's host time, so that the device never idles within the call.
        for _ in range(1 if device.type == "cpu" else min(32, 2 + math.ceil(2 * host / flush_seconds))):
            flush()
        seconds = _net_seconds(call, tick, device) if tick else _host_seconds(call, device, 1)
        samples[name].append((seconds, host))
    return {
        name: Timing(*(1e6 * statistics.median(column) for column in zip(*rows, strict=True)))
        for name, rows in samples.items()
    }


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most memory that the call holds at once, its results included."""
    if device.type == "cpu":
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            call()
        changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        changes.sort(key=lambda event: event.start_ns())
        return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))
    module = torch.get_device_module(device)
    before = module.memory_allocated(device)
    module.reset_peak_memory_stats(device)
    call()
    return module.max_memory_allocated(device) - before


def _batch_size(call: Call, device: torch.device) -> int:
    seconds = min(_device_seconds(call, device) for _ in range(2))
    return max(1, min(_LARGEST_BATCH, int(_BATCH_SECONDS / max(seconds, 1e-9))))


def _host_seconds(call: Call, device: torch.device, count: int) -> float:
    wait(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def _device_seconds(call: Call, device: torch.device) -> float:
    return _host_seconds(call, device, 1) if device.type == "cpu" else _intervals([call], device)[0]


def _net_seconds(call: Call, tick: Call, device: torch.device) -> float:
    """Less what events themselves take around a tiny kernel, which is reported to be about 120 us on an Arc B580."""
    # The first tick takes up what the earlier work leaves behind.
    _, alone, together = _intervals([tick, tick, lambda: (tick(), call())], device)
    return max(together - alone, _RESOLUTION_SECONDS)


def _intervals(calls: Sequence[Call], device: torch.device) -> list[float]:
    """The device's seconds for each call, with no wait between them."""
    module = torch.get_device_module(device)
    stream = module.current_stream(device)
    events = [module.Event(enable_timing=True) for _ in range(len(calls) + 1)]
    events[0].record(stream)
    for call, end in zip(calls, events[1:], strict=True):
        call()
        end.record(stream)
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events)]
