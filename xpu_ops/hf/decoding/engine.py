"""A model's plans: made on first use, checked against its own forward, and dropped when it changes.

They are kept beside the model, not in it, so copies and pickles leave them out.
"""

import logging
import os
import threading
import weakref
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import nn

from ...decode import Unplannable
from ...decode.plan import Plan
from ..report import DecodeVerdict
from . import seams
from .program import AngleCall, Program, angles_kept, trace
from .session import Session
from .snapshot import Snapshot

# Of the logits' size. The two sides round in different places, and a deep model amplifies that. The trace is what
# makes a plan right; this catches a model whose step depends on something that a trace cannot see.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.2}
_TRIAL_TOKENS = 6


class Lease(NamedTuple):
    """A plan for one call's sole use."""

    plan: Plan
    angle_calls: list[AngleCall]
    weights: list[Any]
    pool: list[Plan]
    as_graph: bool

    def give_back(self) -> None:
        self.pool.append(self.plan)


class _Engine:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.snapshot: Snapshot | None = None
        self.refusal = ""
        self.angle_calls: list[AngleCall] = []
        self.idle: dict[int, list[Plan]] = defaultdict(list)  # by batch size
        self.uses_graph = True
        self.last_call: DecodeVerdict | None = None

    def lease(self, model: Any, batch_size: int) -> Lease:
        weights = self.snapshot.weights_if_unchanged() if self.snapshot else None
        if weights is None:
            self.snapshot, self.refusal, self.angle_calls, self.idle = None, "", [], defaultdict(list)
        if not self.refusal and not self.idle[batch_size]:
            try:
                program = trace(model)
                self.angle_calls = program.angle_calls
                self.idle[batch_size].append(_checked_plan(model, program, batch_size))
            except Unplannable as reason:
                self.refusal = str(reason)
            # Only now: a model's first forward may set attributes.
            self.snapshot = Snapshot(model, [call.module for call in self.angle_calls if call.is_per_token])
            weights = self.snapshot.weights_if_unchanged()
        if self.refusal or weights is None:
            raise Unplannable(self.refusal or "it changed while its plan was made")
        return Lease(self.idle[batch_size].pop(), self.angle_calls, weights, self.idle[batch_size], self.uses_graph)


_engines: weakref.WeakKeyDictionary[nn.Module, _Engine] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_engines.clear)


def lease(model: nn.Module, batch_size: int) -> Lease:
    """Raises `Unplannable`."""
    engine = _engine_of(model)
    with engine.lock:
        return engine.lease(model, batch_size)


def set_launch_mode(model: nn.Module, *, uses_graph: bool) -> None:
    """Without a graph, cuda replays a step by plain launches, as xpu always does."""
    _engine_of(model).uses_graph = uses_graph


def note_call(model: nn.Module, refusal: Exception | str | None) -> None:
    """Keeps whether the current `generate` runs on the plan, and logs the reason if not."""
    _engine_of(model).last_call = DecodeVerdict(refusal is None, str(refusal or ""))
    if refusal is not None:
        logging.getLogger("xpu_ops").info("%s decodes without the plan: %s", type(model).__name__, refusal)


def last_call(model: nn.Module) -> DecodeVerdict | None:
    """Whether its last `generate` ran on the plan. None if no call has reached the patched loop."""
    return _engine_of(model).last_call


def _engine_of(model: nn.Module) -> _Engine:
    return _engines.get(model) or _engines.setdefault(model, _Engine())


def forget(model: nn.Module) -> None:
    _engines.pop(model, None)


def _checked_plan(model: Any, program: Program, batch_size: int) -> Plan:
    from transformers import DynamicCache

    # Later calls may be outside inference mode, and must be able to write the plan's memory.
    with torch.inference_mode(False), torch.no_grad(), angles_kept(program.angle_calls):
        try:
            plan = Plan(program.steps, batch_size, program.dtype, program.device)
        except ValueError as refusal:
            raise Unplannable(f"a kernel does not take its shapes: {refusal}") from refusal
        numbers = torch.arange(batch_size * _TRIAL_TOKENS, device=program.device).view(batch_size, -1)
        ids = (numbers * 37 + 11) % model.get_input_embeddings().num_embeddings
        cache = DynamicCache(config=model.config)
        options = {seams.cache_parameter(model): cache, "use_cache": True}
        model(input_ids=ids[:, :-1], **options)

        positions = torch.full_like(ids[:, -1:], _TRIAL_TOKENS - 1)
        plan.sampler.set(ids[:, -1], _TRIAL_TOKENS - 1)
        Session(plan, program.angle_calls, cache, positions, None, 1).step(as_graph=True)
        expected = model(input_ids=ids[:, -1:], **options).logits[:, -1].float()
        error = float(torch.linalg.vector_norm(plan.logits - expected))
        size = float(torch.linalg.vector_norm(expected))
    is_coarse = program.dtype == torch.float32 and _has_coarse_matmuls(program.device)
    if not error <= _TOLERANCES[torch.bfloat16 if is_coarse else program.dtype] * size:
        raise Unplannable(f"a trial step's logits differ from its own by {error:.2g} in {size:.2g}")
    return plan


def _has_coarse_matmuls(device: torch.device) -> bool:
    """Whether torch has been allowed to round the operands of fp32 products."""
    x = torch.full((64, 64), 1 + 2**-15, dtype=torch.float32, device=device)
    return bool((x @ torch.eye(64, dtype=torch.float32, device=device) != x).any())
