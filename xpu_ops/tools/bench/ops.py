"""`xpu-ops bench`: checks and times ours, the peers and a copy of the same bytes, in one run."""

import contextlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..formulas import as_list, relative_error
from ..memory import free_bytes
from .timer import Call, peak_bytes, time_calls
from .workloads import Contest, Workload

OURS, COPY = "xpu_ops", "copy"
PEERS = ("eager", "built-in", "unfused", "compile", "Liger")
_TRIAL_ROWS = 64
_MEMORY_SHARE = 0.5  # of what is free, for ours and the reference. The peers and the timer need the rest.


@dataclass(frozen=True)
class Figures:
    device_us: float
    host_us: float
    gigabytes_per_second: float
    share_of_copy: float
    peak_bytes: int


@dataclass
class Result:
    title: str
    dtype: str
    rows: int
    bytes: int
    figures: dict[str, Figures] = field(default_factory=dict)  # by contender
    notes: dict[str, str] = field(default_factory=dict)  # why a peer is missing, or how far off its result is


def measure(workload: Workload, device: torch.device, peers: Sequence[str] = PEERS, rows: int | None = None) -> Result:
    """Raises if our result is wrong. A peer that fails gets a note. A device with little memory gets fewer rows."""
    rows = _rows_that_fit(workload, device, rows or (workload.cpu_rows if device.type == "cpu" else workload.rows))
    while rows > 1:
        with contextlib.suppress(torch.OutOfMemoryError):
            return _measure(workload, device, peers, rows)
        rows //= 2
    return _measure(workload, device, peers, rows)


def _rows_that_fit(workload: Workload, device: torch.device, rows: int) -> int:
    """Judged from a small trial, since Battlemage is reported to lose the device when its memory runs out."""
    if rows > _TRIAL_ROWS and (free := free_bytes(device)) is not None:
        row_bytes = peak_bytes(lambda: _checked_calls(workload, device, (), _TRIAL_ROWS), device) / _TRIAL_ROWS
        while rows > 1 and rows * row_bytes > _MEMORY_SHARE * free:
            rows //= 2
    return rows


def _checked_calls(
    workload: Workload, device: torch.device, peers: Sequence[str], rows: int
) -> tuple[Result, dict[str, Call]]:
    torch.manual_seed(0)
    job = workload.make(rows, device, workload.dtype)
    moved = (workload.passes != "backward") * job.forward_bytes + (workload.passes != "forward") * job.backward_bytes
    result = Result(workload.title, str(workload.dtype).removeprefix("torch."), rows, moved)
    reference = job.reference or job.eager
    grads = [torch.randn_like(y) for y in as_list(reference(*job.inputs, *job.constants))]

    def prepare(function: Callable[..., Any], change: Callable[[Tensor], Tensor] = Tensor.detach) -> Call:
        tensors = ([change(x) if x.is_floating_point() else x for x in xs] for xs in (job.inputs, job.constants, grads))
        return _as_call(function, workload.passes, *tensors)

    expected = as_list(prepare(reference, Tensor.float)())
    allowed = max(2 * torch.finfo(workload.dtype).eps, 1e-5)
    calls = {OURS: prepare(job.ours)}
    if not (error := relative_error(as_list(calls[OURS]()), expected)) <= allowed:
        raise RuntimeError(f"{workload.title}: our result is off by {error:.2g} of the reference, past {allowed:.2g}")
    for peer in peers:
        try:
            if function := _peer(peer, job, device):
                call = prepare(function, Tensor.clone if peer == "Liger" else Tensor.detach)  # it overwrites inputs
                error = relative_error(as_list(call()), expected)
                if peer == "Liger" and job.liger_computes:
                    result.notes[peer] = f"it computes {job.liger_computes}"
                elif not error <= allowed:
                    result.notes[peer] = f"its result is off by {error:.2g}"
                calls[peer] = call
        except Exception as failure:
            result.notes[peer] = f"did not run: {type(failure).__name__}: {str(failure).strip().partition(chr(10))[0]}"
    return result, calls


def _measure(workload: Workload, device: torch.device, peers: Sequence[str], rows: int) -> Result:
    result, calls = _checked_calls(workload, device, peers, rows)
    # An elementwise kernel, since torch may give a plain copy to a copy engine. Its target is mapped already.
    source, target = (torch.rand(result.bytes // 8, device=device) for _ in range(2))
    calls[COPY] = lambda: torch.neg(source, out=target)
    calls[COPY]()
    timings = time_calls(calls, device)
    for name, timing in timings.items():
        speed, share = result.bytes / timing.device_us / 1e3, timings[COPY].device_us / timing.device_us
        result.figures[name] = Figures(timing.device_us, timing.host_us, speed, share, peak_bytes(calls[name], device))
    return result


def _peer(name: str, job: Contest, device: torch.device) -> Callable[..., Any] | None:
    if name == "eager":
        return job.eager
    if name == "built-in":
        return job.built_in
    if name == "unfused":
        return job.unfused
    if name == "compile":
        torch.compiler.reset()
        return torch.compile(job.eager, fullgraph=True, dynamic=False)
    return job.liger() if job.liger and device.type != "cpu" and importlib.util.find_spec("liger_kernel") else None


def _as_call(
    function: Callable[..., Any], passes: str, inputs: list[Tensor], constants: list[Tensor], grads: list[Tensor]
) -> Callable[[], Any]:
    if passes == "forward":
        return lambda: function(*inputs, *constants)
    leaves = [x.detach().requires_grad_() for x in inputs]
    if passes == "backward":
        outputs = as_list(function(*leaves, *constants))
        return lambda: torch.autograd.grad(outputs, leaves, grads, retain_graph=True)

    def both() -> list[Tensor]:
        outputs = as_list(function(*leaves, *constants))
        return [y.detach() for y in outputs] + list(torch.autograd.grad(outputs, leaves, grads))

    return both
