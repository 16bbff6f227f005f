"""Opens a torch device for the kernels, once, and calls them on its current stream."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from . import gpu_driver, private, sycl
from .library import IMAGES, NATIVE, kernels


class Forked(RuntimeError):
    """No kernel can run in this process, as its parent ran one before it forked."""


class Device(kernels.Device):  # type: ignore[name-defined]
    """Has the fields of `Device` in sycl/common/device.hpp, and its `address`."""

    def __init__(self, stream: Callable[[], int]) -> None:
        self.stream = stream  # torch's current one: a sycl::queue* or a CUstream
        self.has_matrix_units = False


# How the allocators of the CPU and of Level Zero say so, in a plain RuntimeError: torch has no type for them.
_OUT_OF_MEMORY = ("can't allocate memory", "OUT_OF_DEVICE_MEMORY", "OUT_OF_HOST_MEMORY")
_opened: dict[torch.device, Device] = {}
_lock = threading.Lock()
_is_forked = False


def launch(entry: str, first: torch.Tensor, *arguments: object) -> None:
    """Calls an entry point of sycl/kernels on the device of `first`."""
    device = _opened.get(first.device) or open_device(first.device, entry)
    getattr(kernels, entry)(device.address, device.stream(), first, *arguments)


def open_device(where: torch.device, op: str = "xpu_ops") -> Device:
    if where.type not in _OPENERS:
        raise ValueError(f"{op}: expected tensors on xpu, cpu or cuda, got {where}")
    refuse_after_fork(op)
    with _lock:
        if where not in _opened:
            _opened[where] = _OPENERS[where.type](where.index)
        return _opened[where]


def is_open(where: torch.device) -> bool:
    return where in _opened


def refuse_after_fork(op: str) -> None:
    if _is_forked:
        raise Forked(
            f"{op}: the parent process ran a kernel before it forked, and its runtime does not survive that. "
            "Start processes with the 'spawn' method, or fork before the first call."
        )


def with_index(where: torch.device) -> torch.device:
    """The device as its tensors name it: a GPU with an index, by default the current one's, and the CPU without."""
    if where.type == "cpu":
        return torch.device("cpu")
    if where.index is None and where.type in _OPENERS:
        return torch.device(where.type, torch.get_device_module(where).current_device())
    return where


def check_errors() -> None:
    """Waits for the GPUs in use, and raises IndexError if a kernel on one met an index that was out of range."""
    for where, device in list(_opened.items()):
        if where.type != "cpu":
            torch.get_device_module(where).synchronize(where)
        kernels.raise_fault(device.address)


def is_available(device: torch.device | str | None = None) -> bool:
    """Whether the kernels can run on `device`, by default the best one present. Opens it, and never raises."""
    try:
        where = find_device(None if device is None else str(device))
        opened = open_device(where)
        # Recording a call builds its kernel, which takes the driver's compiler, and disturbs no stream.
        x = torch.empty(1, dtype=torch.float32, device=where)
        kernels.record(kernels.new_recorder(opened.address), 0, kernels.glu, x, x, x, "silu")
    except Exception:
        return False
    return True


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or any(s in str(error) for s in _OUT_OF_MEMORY)


def is_lost(where: torch.device) -> bool:
    """Whether a GPU has failed for good. It waits for all that is queued there."""
    try:
        torch.get_device_module(where).synchronize(where)
    except RuntimeError:
        return True
    return False


def best_device() -> torch.device:
    return torch.device("xpu" if torch.xpu.is_available() else "cuda" if torch.cuda.is_available() else "cpu")


def find_device(name: str | None) -> torch.device:
    """The device that a user named, with its index, or the best one present. Raises if it is missing."""
    sycl.offer_cpu_driver()  # asking torch+xpu for its devices starts OpenCL
    if not name:
        name = best_device().type
    kind, _, number = name.partition(":")
    if kind not in _OPENERS or not (number or "0").isdecimal():
        raise ValueError(f"expected the device xpu, cuda or cpu, with an optional index as in xpu:1, got {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    count = torch.get_device_module(kind).device_count()
    if int(number or 0) >= count:
        is_hidden = kind == "xpu" and not count and "intel" in gpu_driver.gpus()
        lack = gpu_driver.missing() or gpu_driver.small_bar() if is_hidden else ""
        cause = f", and {lack}" if lack else ""
        raise RuntimeError(f"the device {name} is missing: torch {torch.__version__} sees {count} of that type{cause}")
    return torch.device(kind, int(number or 0))


def _call(function: Any, *arguments: object) -> None:
    function.restype = ctypes.c_char_p
    if error := function(*arguments):
        raise RuntimeError(error.decode(errors="replace"))


def _open_sycl(queue: Callable[[], int], sub_group: int = 0, *, is_inline: bool = False) -> Device:
    runtime, device = sycl.load(), Device(queue)
    device.sub_group, device.is_inline = sub_group, is_inline
    options = runtime.level_zero_options.encode()
    _call(
        runtime.launcher.xpu_ops_open, ctypes.c_void_p(device.address), ctypes.c_void_p(queue()), bytes(IMAGES), options
    )
    has_units = ctypes.c_bool()
    _call(runtime.launcher.xpu_ops_find_matrix_units, ctypes.byref(has_units), ctypes.c_void_p(queue()))
    device.has_matrix_units = has_units.value
    return device


def _open_xpu(index: int) -> Device:
    # Every stream of a torch device is an in-order queue in the same context.
    return _open_sycl(private.raw_stream("xpu", index))


def _open_cpu(_: int | None) -> Device:
    runtime, queue = sycl.load(), ctypes.c_void_p()
    try:
        sycl.prepare_cpu_driver()
        _call(runtime.launcher.xpu_ops_cpu_queue, ctypes.byref(queue))
    except (OSError, RuntimeError) as error:
        raise RuntimeError(f"xpu_ops found no SYCL CPU device: {error} {sycl.advice(runtime.library)}") from None
    address = queue.value or 0
    device = _open_sycl(lambda: address, is_inline=True)
    device.is_synchronous = True
    return device


def _open_cuda(index: int) -> Device:
    device = Device(private.raw_stream("cuda", index))
    _call(
        ctypes.CDLL(str(NATIVE / "libcuda_launcher.so")).xpu_ops_open,
        ctypes.c_void_p(device.address),
        index,
        bytes(IMAGES),
    )
    device.has_matrix_units = True  # at the least compute capability that the launcher takes
    return device


_OPENERS: dict[str, Callable[[Any], Device]] = {"xpu": _open_xpu, "cpu": _open_cpu, "cuda": _open_cuda}


def _after_fork() -> None:
    global _is_forked
    _is_forked = _is_forked or bool(_opened) or _lock.locked()
    _opened.clear()


os.register_at_fork(after_in_child=_after_fork)
