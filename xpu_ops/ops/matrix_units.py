"""Decides whether a device's matrix units serve a matmul.

Intel's matrix instruction could only be emulated in our tests. So before a kernel with it first serves, its results
on a small input are compared with the vector kernel's, on the device itself.
"""

import os
import threading
import warnings
import weakref
from dataclasses import dataclass, field

import torch

from ..runtime import devices
from .first_use import Kind, fault_of
from .matmul import Weights

SWITCH = "XPU_OPS_NO_MATRIX_UNITS"


@dataclass
class _Verdicts:
    fault: str = ""
    passed: set[Kind] = field(default_factory=set)


_verdicts: weakref.WeakKeyDictionary[devices.Device, _Verdicts] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def serve(
    where: torch.device, dtype: torch.dtype, bits: int = 0, has_table: bool = False, is_stack: bool = False
) -> bool:
    """Whether matrix units multiply inputs of this dtype by weights that are stored so, or by a stack of experts.

    The first call for each kind waits for the device. Within a graph's capture it cannot, and says no.
    """
    if dtype.itemsize != 2 or why_unused(where) or (is_stack and not serve(where, dtype, bits, has_table)):
        return False
    verdicts, kind = _verdicts_on(where), Kind(dtype, bits, has_table, is_stack)
    if kind not in verdicts.passed and not is_capturing(where):
        with _lock:
            if kind not in verdicts.passed and not verdicts.fault:
                verdicts.fault = fault_of(where, kind)
                if verdicts.fault:
                    message = f"xpu_ops: vector kernels serve in place of the matrix units of {where}, because"
                    warnings.warn(f"{message} {verdicts.fault}", RuntimeWarning, stacklevel=2)
                else:
                    verdicts.passed.add(kind)
    return kind in verdicts.passed and not verdicts.fault


def suit(weights: Weights) -> bool:
    """Asked to use them for a matrix that does not, or for a stack of such, the matmul takes its vector kernels."""
    rows, row_bytes = weights.weight.shape[-2], weights.weight.shape[-1] * weights.weight.itemsize
    group_size = 32  # where any would do
    if weights.scales is not None and weights.bits < 8:
        group_size = row_bytes * 8 // weights.bits // weights.scales.shape[-1]
    return (group_size == 16 or group_size % 32 == 0) and rows * row_bytes < 1 << 32


def take(x: torch.Tensor, weights: Weights) -> bool:
    return suit(weights) and serve(x.device, x.dtype, weights.bits, weights.table is not None)


def why_unused(where: torch.device) -> str:
    """Why they are not even tried on this device."""
    if not devices.open_device(where).has_matrix_units:
        return "the device has no matrix units"
    return f"{SWITCH} is set" if os.environ.get(SWITCH, "0") not in ("", "0") else ""


def fault(where: torch.device) -> str:
    """What a first use on this device has found."""
    return _verdicts_on(where).fault


def _verdicts_on(where: torch.device) -> _Verdicts:
    device = devices.open_device(where)
    return _verdicts.get(device) or _verdicts.setdefault(device, _Verdicts())


def is_capturing(where: torch.device) -> bool:
    return bool(getattr(torch.get_device_module(where), "is_current_stream_capturing", bool)())
