"""Runs Intel's two mappings on the CPU device, with shuffles in place of the matrix instruction."""

import functools
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest

from scripts.builder import cache, images, native, toolchain
from tests.support import CPU, ROOT
from xpu_ops.runtime import devices
from xpu_ops.runtime.library import IMAGES

SOURCE = ROOT / "sycl/kernels/matrix_units.cpp"


@functools.cache
def emulating_images():
    """The package's images, but for those with the instruction. No wheel holds these."""
    try:
        tools = toolchain.find_toolchain()
    except toolchain.BuildError as error:
        pytest.skip(f"the emulation needs the compiler: {error}")

    def build(folder):
        for image in IMAGES.glob("*.spv"):
            shutil.copy(image, folder)
        images.compile_spirv(tools, SOURCE, folder, "-DXPU_OPS_EMULATE_MATRIX_UNITS")
        images.write_checksums(folder)

    key = native.output_key(tools.identity() + (IMAGES / "checksums").read_text(), images.compile_spirv, SOURCE)
    outputs = cache.root() / "outputs" / "emulation"
    folder = cache.entry(outputs / key, build)
    cache.prune(outputs, native.OUTPUTS_KEPT)
    return folder


def open_with_units(lanes, folder):
    with mock.patch.object(devices, "IMAGES", folder):
        device = devices._open_sycl(devices.open_device(CPU).stream, lanes)
    device.is_synchronous = device.is_gpu = device.has_matrix_units = True
    device.max_group = device.resident_items = 1024
    return device


@functools.cache
def emulating_device(lanes):
    return open_with_units(lanes, emulating_images())


@contextmanager
def emulated(lanes):
    with mock.patch.dict(devices._opened, {CPU: emulating_device(lanes)}):
        yield
