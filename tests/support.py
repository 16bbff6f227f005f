"""What the tests share."""

import functools
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

import xpu_ops
from xpu_ops.runtime import devices

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def name_of(value):
    return str(value).removeprefix("torch.")


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 removed TorchScript")
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=name_of)


@contextmanager
def count_launches():
    """Counts the calls of the native library, by entry point."""
    counts, launch = Counter(), devices.launch

    def counting(entry, *arguments):
        counts[entry] += 1
        launch(entry, *arguments)

    with mock.patch.object(devices, "launch", counting):
        yield counts


@functools.cache
def queued_cpu(sub_group=0):
    """The CPU device behind the SYCL launcher, which serves xpu."""
    device = devices._open_sycl(devices.open_device(CPU).stream, sub_group)
    device.is_synchronous = True
    return device


@contextmanager
def as_gpu(sub_group=8, max_group=1024, is_gpu=True):
    """Makes the CPU device take a GPU's kernels and grids: by default, an Arc's."""
    device = queued_cpu(sub_group)
    device.is_gpu, device.max_group, device.resident_items = is_gpu, max_group, 1024
    with mock.patch.dict(devices._opened, {CPU: device}):
        yield


@contextmanager
def poisoned():
    """Fills each new floating-point tensor with NaN, and each integer one with its largest value."""
    was_on = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on)


@contextmanager
def raises_index_error(match):
    """On a GPU the error comes from a later call, or from check_errors."""
    with pytest.raises(IndexError, match=match):
        yield
        xpu_ops.check_errors()


def assert_rounded(actual, exact, terms=None, units=1):
    """Within `units` in the last place of the float64 result, plus fp32's error on `terms`, which may cancel."""
    info = torch.finfo(actual.dtype)
    assert actual.shape == exact.shape
    allowed = units * info.eps * exact.abs().clamp(min=info.smallest_normal)
    if terms is not None:
        allowed = allowed + 2 * torch.finfo(torch.float32).eps * terms
    excess = (actual.detach().to(exact.device).double() - exact).abs() / allowed
    assert bool((excess <= 1).all()), f"{excess.max():.3g} times the allowed error"


def assert_as_good(actual, eager, exact):
    """For reductions: at most twice eager PyTorch's error.

    By luck that error can be below the result's own rounding, and for a lone fp32 sum below that of its last additions.
    """
    assert (actual.shape, actual.dtype) == (eager.shape, eager.dtype)
    error, eager_error = (torch.linalg.vector_norm(x.detach().cpu().double() - exact) for x in (actual, eager))
    roundings = 3 if actual.numel() == 1 and actual.dtype == torch.float32 else 1
    rounding = roundings * torch.finfo(actual.dtype).eps / 2 * torch.linalg.vector_norm(exact)
    assert error <= 2 * max(eager_error, rounding), f"error {error:.3g}, eager {eager_error:.3g}"


def same_bits(a, b):
    def as_bytes(x):
        return x.detach().resolve_conj().contiguous().flatten().cpu().view(torch.uint8)

    return (a.shape, a.dtype) == (b.shape, b.dtype) and (a.numel() == 0 or torch.equal(as_bytes(a), as_bytes(b)))


def in_float64(tensors):
    return [x.detach().cpu().double() for x in tensors]


def run_python(code, *arguments, **options):
    """Runs `code` in a new interpreter, and returns what it printed. It must exit cleanly."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=600, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
