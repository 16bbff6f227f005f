"""The part of `check` that says which kernels multiply several tokens, and times both kinds."""

import itertools
from functools import partial

import torch

from ...ops import matrix_units
from ...ops.first_use import Kind, random_matrices
from ...ops.matmul import matmul
from ...runtime import devices
from ..bench.timer import time_calls
from ..formulas import Mismatch

_CODINGS = (0, False), (4, False), (4, True), (5, False), (6, False), (8, False)  # the bits; whether there is a table
_GPU_SHAPE, _CPU_SHAPE = (14336, 4096), (1024, 1024)
_TOKENS = (2, 8, 32)


def which_serve(device: torch.device) -> str:
    reason = matrix_units.why_unused(device)
    each = itertools.product((torch.bfloat16, torch.float16), _CODINGS)
    if not reason and not all(
        matrix_units.serve(device, dtype, *coding, is_stack=coding == (4, False)) for dtype, coding in each
    ):
        raise Mismatch(f"vector kernels serve in their place, because {matrix_units.fault(device)}")
    shape = _CPU_SHAPE if device.type == "cpu" else _GPU_SHAPE
    x = torch.randn(max(_TOKENS), shape[1], device=device).bfloat16()
    weights = next(random_matrices(shape[:1], x, Kind(x.dtype, 4), torch.Generator()))
    kinds = {"vector kernels": False} if reason else {"matrix units": True, "vector kernels": False}
    calls = {
        f"{kind} {tokens}": partial(
            matmul, devices.launch, x[:tokens], [weights], x.new_empty(tokens, shape[0]), on_units=on_units
        )
        for kind, on_units in kinds.items()
        for tokens in _TOKENS
    }
    for call in calls.values():
        call()
    timings = time_calls(calls, device)
    figures = {kind: ", ".join(f"{timings[f'{kind} {n}'].device_us:.0f}" for n in _TOKENS) for kind in kinds}
    times = (f"{kind} take {each} us" for kind, each in figures.items())
    verdict = f"vector kernels serve, because {reason}" if reason else "ok: they serve"
    return f"{verdict}. For {', '.join(map(str, _TOKENS))} tokens by 4-bit {list(shape)}, {' and '.join(times)}"
