"""Decides whether a device's matrix units serve a matmul.

Intel's matrix instruction could only be emulated in our tests. So before a kernel with it first serves, its results
on a small input are compared with the vector kernel's, on the device itself.
"""

import os
import threading
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..runtime import devices
from ..runtime.library import kernels
from .matmul import Weights, matmul

SWITCH = "XPU_OPS_NO_MATRIX_UNITS"

# Ragged for every mapping, and with a number of tokens for each size of block.
_OUTPUTS, _LENGTH, _TOKENS = 45, 640, (5, 13, 37)
_MOST_ERROR = 0.05  # of the results' root mean square. Rounding stays under 0.02.


@dataclass
class _Verdicts:
    refusal: str = ""
    passed: set[tuple[torch.dtype, int, bool]] = field(default_factory=set)


_verdicts: weakref.WeakKeyDictionary[devices.Device, _Verdicts] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def serve(where: torch.device, dtype: torch.dtype, bits: int = 0, has_table: bool = False) -> bool:
    """Whether matrix units multiply inputs of this dtype by weights that are stored so.

    The first call for each kind waits for the device. Within a graph's capture it cannot, and says no.
    """
    if dtype.itemsize != 2 or refusal(where):
        return False
    device, kind = devices.open_device(where), (dtype, bits, has_table)
    verdicts = _verdicts[device]
    if kind not in verdicts.passed and not _is_capturing(where):
        with _lock:
            if kind not in verdicts.passed and not verdicts.refusal:
                if fault := _compare(device, where, *kind):
                    verdicts.refusal = fault
                    message = f"xpu_ops: vector kernels serve in place of the matrix units of {where}, because {fault}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
                else:
                    verdicts.passed.add(kind)
    return kind in verdicts.passed


def refusal(where: torch.device) -> str:
    """Why they serve nothing on this device, as far as is known."""
    device = devices.open_device(where)
    if not device.has_matrix_units:
        return "the device has no matrix units"
    if os.environ.get(SWITCH, "0") not in ("", "0"):
        return f"{SWITCH} is set"
    return _verdicts.setdefault(device, _Verdicts()).refusal


def _is_capturing(where: torch.device) -> bool:
    return bool(getattr(torch.get_device_module(where), "is_current_stream_capturing", bool)())


def _compare(device: devices.Device, where: torch.device, dtype: torch.dtype, bits: int, has_table: bool) -> str:
    """Returns what went wrong, if anything did."""
    generator = torch.Generator().manual_seed(0)

    def launch(entry: str, *arguments: object) -> None:
        getattr(kernels, entry)(device.address, device.stream(), *arguments)

    def product(x: Tensor, weights: Weights, on_units: bool) -> Tensor:
        y = x.new_full((len(x), _OUTPUTS), torch.nan)
        matmul(launch, x, [weights], y, on_units=on_units)
        return y.cpu().float()

    x = torch.randn(max(_TOKENS), _LENGTH, generator=generator, device="cpu").to(where, dtype)
    for weights in random_matrices(_OUTPUTS, _LENGTH, x, bits, has_table, generator):
        expected = product(x, weights, on_units=False)
        for tokens in _TOKENS:
            try:
                found = product(x[:tokens], weights, on_units=True)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                return f"their kernel does not run: {error}"
            if not (found - expected[:tokens]).abs().max() <= _MOST_ERROR * expected.square().mean().sqrt():
                stored = f"{bits or 16}-bit weights"
                return f"their results differ from the vector kernel's, for {dtype} inputs and {stored}"
    return ""


def random_matrices(
    outputs: int, length: int, like: Tensor, bits: int, has_table: bool, generator: torch.Generator
) -> Iterator[Weights]:
    """One for each main loop of the kernel that takes such weights, beside inputs like this."""

    def numbers(*shape: int, size: float) -> Tensor:
        return (size * torch.randn(shape, generator=generator, device="cpu")).to(like)

    if not bits:
        yield Weights(numbers(outputs, length, size=0.1))
        return
    codes = torch.randint(256, (outputs, length * bits // 8), generator=generator, dtype=torch.uint8, device="cpu")
    plain = Weights(codes.to(like.device), bits=bits, table=numbers(kernels.TABLE_SIZE, size=4) if has_table else None)
    if bits != 6:
        yield plain._replace(scales=numbers(outputs, length // 32, size=2**-bits))
    groups = length // (32 if bits == 5 else 16)
    offsets = None if has_table or bits == 6 else numbers(outputs, groups, size=0.5)
    yield plain._replace(scales=numbers(outputs, groups, size=2**-bits), offsets=offsets)
