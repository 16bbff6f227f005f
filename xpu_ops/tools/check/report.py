"""`xpu-ops check`: runs every op and the decoder on a device against a CPU reference, and writes a report."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import xpu_ops

from .. import info
from ..bench import ops as bench
from ..bench.timer import wait
from ..bench.workloads import WORKLOADS, Contest, Workload
from ..formulas import Mismatch, as_list, relative_error, with_gradients
from . import decode as check_decode
from .matmuls import which_serve
from .processes import in_own_process
from .streams import on_side_stream, replayed, why_no_graphs

_ROWS = 37
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_NO_STREAMS, _NO_GRAPHS = "not run: the CPU device has no streams", "not run: this torch has no graphs here"


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool
    detail: str


def check(device: torch.device) -> tuple[str, bool]:
    """Returns the report in Markdown, and whether everything passed."""
    description = info.describe(device)
    each_job, each_op = _each_job(), _each_op()
    steps: dict[str, Callable[[], str]] = {title: partial(_values, w, device) for title, w in each_job.items()}
    steps["index out of range"] = partial(_index_error, device)
    steps["side stream"] = (
        partial(_elsewhere, on_side_stream, each_op, device) if device.type != "cpu" else lambda: _NO_STREAMS
    )
    steps["graph replay"] = partial(_graphs, device) if device.type != "cpu" else lambda: _NO_GRAPHS
    steps |= {f"speed of {w.op}": partial(_speed, w, device) for w in each_op}
    steps["matrix units"] = partial(which_serve, device)
    steps |= check_decode.steps(device)

    outcomes = [_attempt(name, step) for name, step in tqdm(steps.items(), desc="check", leave=False)]
    failures = sum(not outcome.passed for outcome in outcomes)
    lines = [f"## xpu-ops check: {f'{failures} FAILED' if failures else 'passed'}", "", f"- {device}: {description}"]
    lines += [f"- {name}: {version}" for name, version in info.versions().items()]
    lines += ["", "| Check | Result |", "|---|---|"]
    for outcome in outcomes:
        detail = " ".join(outcome.detail.split()).replace("|", "\\|")
        lines.append(f"| {outcome.name} | {detail if outcome.passed else f'**FAILED**: {detail}'} |")
    return "\n".join(lines), not failures


def _each_job() -> dict[str, Workload]:
    """The first workload of each kind, by title: it is checked in both directions anyway."""
    found: dict[str, Workload] = {}
    for workload in WORKLOADS:
        if workload.rows > 1:
            found.setdefault(replace(workload, passes="forward").title, workload)
    return found


def _each_op() -> list[Workload]:
    """Of those that are our kernels alone. The speed and the bits of torch's matmul are not ours to judge."""
    return [workload for title, workload in _each_job().items() if title == workload.op and not workload.has_matmuls]


def _attempt(name: str, step: Callable[[], str]) -> Outcome:
    try:
        return Outcome(name, True, step())
    except Exception as error:  # the report is most needed when something breaks
        return Outcome(name, False, f"{type(error).__name__}: {error}")


def _differentiable(workload: Workload, device: torch.device, dtype: torch.dtype) -> tuple[Contest, list[Tensor]]:
    torch.manual_seed(0)
    job = workload.make(_ROWS, device, dtype)
    # A loss gets a large gradient, as from a loss scaler, so that its inputs' stay normal numbers in fp16.
    outputs = as_list(job.eager(*job.inputs, *job.constants))
    return job, [torch.randn_like(y) if y.dim() else torch.full_like(y, 32768) for y in outputs]


def _run(
    function: Callable[..., Any], constants: Sequence[Tensor], grads: Sequence[Tensor], *inputs: Tensor
) -> list[Tensor]:
    return with_gradients(lambda *leaves: function(*leaves, *constants), inputs, grads)


def _misaligned(x: Tensor) -> Tensor:
    """The same values one element further on in memory, which makes a GPU take its narrow kernels."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def _values(workload: Workload, device: torch.device) -> str:
    worst = 0.0
    for dtype in _DTYPES:
        job, grads = _differentiable(workload, device, dtype)
        inputs, constants = (
            [x.cpu().double() if x.is_floating_point() else x.cpu() for x in xs] for xs in (job.inputs, job.constants)
        )
        exact = _run(job.eager, constants, grads, *inputs)
        # One fp32 sign that rounding flips, of the millions in the loss from logits, would show in its gradient.
        least = 2e-3 if workload.variant == "from logits" else 1e-5 if workload.has_matmuls else 1e-6
        allowed = max(torch.finfo(dtype).eps, least)
        for move in (Tensor.detach, _misaligned):
            error = relative_error(_run(job.ours, job.constants, [*map(move, grads)], *map(move, job.inputs)), exact)
            if not error <= allowed:
                raise Mismatch(f"in {dtype} the relative error is {error:.2g}, and {allowed:.2g} is allowed")
            worst = max(worst, error / allowed)
    return f"ok: values and gradients in fp32, fp16 and bf16, with {worst:.0%} of the allowed error"


def _index_error(device: torch.device) -> str:
    try:
        xpu_ops.embedding(torch.tensor([4], device=device), torch.zeros(4, 8, device=device))
        xpu_ops.check_errors()
    except IndexError:
        return "ok: raises IndexError"
    raise Mismatch("no IndexError was raised")


def _elsewhere(run_there: Callable[..., list[Tensor]], workloads: Sequence[Workload], device: torch.device) -> str:
    for workload in workloads:
        job, grads = _differentiable(workload, device, workload.dtype)
        run = partial(_run, job.ours, job.constants, grads)
        if not all(map(torch.equal, run(*job.inputs), run_there(run, job.inputs))):
            raise Mismatch(f"{workload.op} gave another result than on the default stream")
    return "ok: every op gives the same bits"


def _graphs(device: torch.device) -> str:
    """In a process of its own: a wait after a replay is reported to crash on Battlemage, and would take the report."""
    results, failure = in_own_process(_graph_stages, device)
    if not results:
        return f"not run: a graph of torch's own ops {failure}"
    if why_not := results[0]:
        return f"not run: {why_not}"
    if failure:
        raise Mismatch(f"a graph of our ops {failure}")
    return results[1]


def _graph_stages(device: torch.device) -> Iterator[str]:
    why_not = why_no_graphs(device)
    wait(device)
    yield why_not
    if not why_not:
        yield _elsewhere(replayed, _each_op(), device)


def _speed(workload: Workload, device: torch.device) -> str:
    rows = workload.cpu_rows // 2 if device.type == "cpu" else None
    ours = bench.measure(workload, device, peers=(), rows=rows).figures[bench.OURS]
    return f"{ours.gigabytes_per_second:.0f} GB/s, {ours.share_of_copy:.0%} of a copy's speed"
