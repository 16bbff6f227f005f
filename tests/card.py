"""Stands where torch+xpu would: dpctl owns the queues, the contexts and the USM device memory."""

import ctypes
import functools
import zlib
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from unittest import mock

import torch

from scripts.builder import cache, toolchain
from tests.support import CPU
from xpu_ops.runtime import devices, sycl


class Card:
    """A SYCL device, opened as `xpu:1` is. Nothing waits, and kernels see only USM memory."""

    def __init__(self, dpctl, context, sycl_device):
        self.dpctl, self.memory, self.pending, self.holds_values = dpctl, {}, [], sycl_device.is_cpu
        self.queues = [dpctl.SyclQueue(context, sycl_device, property="in_order") for _ in range(2)]
        self.current, self.asked = self.queues[0], set()
        self.device = self.open()

    def open(self):
        def raw_stream(index):
            self.asked.add(index)
            return self.current.addressof_ref()

        with mock.patch.object(torch._C, "_xpu_getCurrentRawStream", raw_stream, create=True):
            device = devices._OPENERS["xpu"](1)
        device.is_gpu |= self.holds_values  # the CPU device passes for one
        return device

    def mirror(self, x):
        """`x` in USM device memory, at the same offset. A storage is copied there when it is first seen."""
        if isinstance(x, tuple):  # a record, or a list of them
            return getattr(x, "_make", tuple)(map(self.mirror, x))
        if not torch.is_tensor(x) or not x.numel():
            return x
        storage = x.untyped_storage()
        if storage.data_ptr() not in self.memory:
            usm = self.allocate(storage.nbytes())
            if self.holds_values:
                ctypes.memmove(usm.data_ptr(), storage.data_ptr(), storage.nbytes())
            self.memory[storage.data_ptr()] = storage, usm
        usm = self.memory[storage.data_ptr()][1]
        return usm.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())

    def mirror_call(self, first, *arguments):
        first = self.mirror(first)
        first.new_empty = lambda size, dtype: self.allocate(size)  # where the binding gets its scratch memory
        return first, *map(self.mirror, arguments)

    def allocate(self, size):
        usm = self.dpctl.memory.MemoryUSMDevice(max(size, 8), alignment=64, queue=self.current)
        self.pending.append(usm)
        return torch.frombuffer((ctypes.c_char * max(size, 8)).from_address(usm._pointer), dtype=torch.uint8)

    @contextmanager
    def serving(self):
        """Ops on CPU tensors run on this card. Their results arrive with `fetch`."""

        def launch(entry, *arguments):
            real_launch(entry, *self.mirror_call(*arguments))

        real_launch = devices.launch
        with mock.patch.dict(devices._opened, {CPU: self.device}), mock.patch.object(devices, "launch", launch):
            yield

    def fetch(self, tensors):
        self.current.wait()
        return [self.mirror(x).clone() for x in tensors]

    def reset(self):
        self.current.wait()
        self.current = self.queues[0]
        self.memory.clear(), self.pending.clear()

    def begin_graph(self):
        """Records what the current queue gets from now on. The result is false if the runtime has no graphs here."""
        return ctypes.c_void_p(_graphs().begin(ctypes.c_void_p(self.current.addressof_ref())))

    def replay_graph(self, graph):
        _graphs().replay(graph, ctypes.c_void_p(self.current.addressof_ref()))


@functools.cache
def _graphs():
    """graph.cpp, built against the runtime in use."""
    source, runtime = Path(__file__).with_name("graph.cpp"), sycl.load().library
    command = ("g++", "-std=c++17", "-w", "-shared", "-fPIC", f"-I{runtime.parents[1]}/include", source, runtime)
    name = f"{metadata.version('intel-sycl-rt')}-{zlib.crc32(source.read_bytes()):08x}"
    folder = cache.entry(
        cache.root() / "outputs/graph" / name, lambda to: toolchain.run(*command, "-o", to / "graph.so")
    )
    graphs = ctypes.CDLL(str(folder / "graph.so"))
    graphs.begin.restype = ctypes.c_void_p
    return graphs
