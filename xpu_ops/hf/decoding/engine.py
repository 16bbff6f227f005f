"""A model's plans: made on first use, checked against its own forward, and dropped when it changes.

They are kept beside the model, not in it, so copies and pickles leave them out.
"""

import logging
import os
import threading
import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...decode import Unplannable, prompts
from ...decode.borrowed import BorrowedStep
from ...decode.plan import Plan
from ...decode.plans import Plans
from ...runtime import private
from ..report import DecodeVerdict
from . import seams
from .mirror import Mirror
from .program import Program, trace
from .session import Session
from .snapshot import Snapshot
from .trial import NotFinite, check_plans

_MOST_IDLE = 64  # sequences, in the batch sizes whose plans are kept. Each takes 10 bytes for each token id.


class _Traced:
    """What all the plans of an unchanged model share."""

    def __init__(self, program: Program) -> None:
        self.step = BorrowedStep(program.fused)
        self.program = program._replace(fused=program.fused._replace(steps=[]))
        self.prompt_rule = prompts.rule_for(program.fused, program.device)
        self.idle: dict[int, list[Plans]] = {}  # by batch size, from the least recently used
        self.runs_refusal: str | None = None  # until they are tried
        self.step_costs: dict[int, float] = {}  # a `Pacer`'s

    def pool(self, batch_size: int) -> list[Plans]:
        self.idle[batch_size] = self.idle.pop(batch_size, [])
        while sum(self.idle) > _MOST_IDLE:
            del self.idle[next(iter(self.idle))]
        return self.idle[batch_size]


class ModelChanged(Exception):
    """A lease's plans are not those of the model as it is now."""


@dataclass
class Lease:
    """Plans for one call's sole use. Until it `is_confirmed` they are safe to run, and their results may be wrong."""

    plans: Plans
    traced: _Traced
    weights: list[Any]
    pool: list[Plans]
    as_graph: bool
    snapshot: Snapshot
    is_confirmed: bool = True

    @property
    def plan(self) -> Plan:
        return self.plans.single

    def confirm(self) -> None:
        """Raises `ModelChanged`."""
        if not self.is_confirmed and self.snapshot.weights_if_unchanged() is None:
            raise ModelChanged
        self.is_confirmed = True

    def session(self, mirror: Mirror, positions: Tensor, mask: Tensor | None, steps: int) -> Session:
        return Session(self.plans, self.traced.program.angle_calls, mirror, positions, mask, steps, self.as_graph)

    def check_runs(self, model: Any) -> None:
        """Raises `Unplannable` unless a step may take several tokens of a sequence."""
        traced = self.traced
        if any(call.is_per_token for call in traced.program.angle_calls):
            raise Unplannable("its RoPE frequencies depend on the length of the text")
        if traced.runs_refusal is None:
            self.confirm()
            try:
                check_plans(model, traced.program, self.plans, has_runs=True)
                traced.runs_refusal = ""
            except NotFinite:
                raise
            except Unplannable as reason:
                traced.runs_refusal = str(reason)
        if traced.runs_refusal:
            raise Unplannable(traced.runs_refusal)

    def give_back(self) -> None:
        self.pool.append(self.plans)


class _Engine:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.snapshot: Snapshot | None = None
        self.refusal = ""
        self.traced: _Traced | None = None
        self.uses_graph = True
        self.last_call: DecodeVerdict | None = None
        self.tokens_a_step = 1.0

    def unconfirmed_lease(self, model: Any, batch_size: int) -> Lease | None:
        if self.refusal or not (self.snapshot and self.traced and (pool := self.traced.pool(batch_size))):
            return None
        if not pool[-1].single.sampler.is_asynchronous or model.device != self.traced.program.device:
            return None
        if (weights := self.traced.step.weights()) is None:
            return None
        return Lease(pool.pop(), self.traced, weights, pool, self.uses_graph, self.snapshot, is_confirmed=False)

    def lease(self, model: Any, batch_size: int) -> Lease:
        weights = self.snapshot.weights_if_unchanged() if self.snapshot else None
        if weights is None or (self.traced and self.traced.step.weights() is None):
            self.snapshot, self.refusal, self.traced = None, "", None
        if not self.refusal and not (self.traced and self.traced.pool(batch_size)):
            try:
                self._add_plans(model, batch_size)
            except NotFinite:  # the weights may be mended in place, which no snapshot sees
                raise
            except Unplannable as reason:
                self.refusal = str(reason)
            # Only now: a model's first forward may set attributes.
            calls = self.traced.program.angle_calls if self.traced else []
            self.snapshot = Snapshot(model, [call.module for call in calls if call.is_per_token])
            weights = self.snapshot.weights_if_unchanged()
        if self.refusal or weights is None or self.snapshot is None or self.traced is None:
            raise Unplannable(self.refusal or "it changed while its plan was made")
        pool = self.traced.pool(batch_size)
        return Lease(pool.pop(), self.traced, weights, pool, self.uses_graph, self.snapshot)

    def _add_plans(self, model: Any, batch_size: int) -> None:
        traced = self.traced = self.traced or _Traced(trace(model))
        plans = Plans(traced.step, batch_size, traced.program.device)
        check_plans(model, traced.program, plans)
        traced.pool(batch_size).append(plans)


_engines: weakref.WeakKeyDictionary[nn.Module, _Engine] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_engines.clear)


def check_model(model: nn.Module) -> None:
    """Raises `Unplannable` for what a snapshot of the model does not cover."""
    seams.check(seams.stock_class(model))
    seams.check_methods(model)
    if missing := private.missing_for_plan():
        raise Unplannable(f"this release of torch lacks a name that the plan needs for {missing}")
    if private.has_global_hooks():
        raise Unplannable("a hook is set on all modules")


def lease(model: nn.Module, batch_size: int, is_in_haste: bool = False) -> Lease:
    """Raises `Unplannable`. In haste it may be unconfirmed: comparing a model with its snapshot takes a millisecond
    or two, in which a GPU can read the prompt.
    """
    engine = _engine_of(model)
    with engine.lock:
        return (is_in_haste and engine.unconfirmed_lease(model, batch_size)) or engine.lease(model, batch_size)


def set_launch_mode(model: nn.Module, *, uses_graph: bool) -> None:
    """Without a graph, cuda replays a step by plain launches, as xpu always does."""
    _engine_of(model).uses_graph = uses_graph


def note_call(model: nn.Module, refusal: Exception | str | None) -> None:
    """Keeps whether the current `generate` runs on the plan, and logs the reason if not."""
    engine = _engine_of(model)
    engine.last_call, engine.tokens_a_step = DecodeVerdict(refusal is None, str(refusal or "")), 1.0
    if refusal is not None:
        note(model, "decodes without the plan", refusal)


def note(model: nn.Module, what: str, reason: Exception | str) -> None:
    logging.getLogger("xpu_ops").info("%s %s: %s", type(model).__name__, what, reason)


def note_drafts(model: nn.Module, tokens: int, steps: int) -> None:
    _engine_of(model).tokens_a_step = tokens / steps


def tokens_a_step(model: nn.Module) -> float:
    """What its last `generate` kept, which is 1 without drafts."""
    return _engine_of(model).tokens_a_step


def last_call(model: nn.Module) -> DecodeVerdict | None:
    """Whether its last `generate` ran on the plan. None if no call has reached the patched loop."""
    return _engine_of(model).last_call


def _engine_of(model: nn.Module) -> _Engine:
    return _engines.get(model) or _engines.setdefault(model, _Engine())


def forget(model: nn.Module) -> None:
    _engines.pop(model, None)
