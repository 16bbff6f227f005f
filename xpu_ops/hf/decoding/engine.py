"""A model's plans: made on first use, checked against its own forward, and dropped when it changes.

They are kept beside the model, not in it, so copies and pickles leave them out.
"""

import logging
import os
import threading
import weakref
from collections import defaultdict
from typing import Any, NamedTuple

from torch import nn

from ...decode import Unplannable
from ...decode.plan import Plan
from ..report import DecodeVerdict
from .program import AngleCall, trace
from .snapshot import Snapshot
from .trial import NotFinite, tried_plan


class Lease(NamedTuple):
    """A plan for one call's sole use."""

    plan: Plan
    angle_calls: list[AngleCall]
    weights: list[Any]
    pool: list[Plan]
    as_graph: bool
    snapshot: Snapshot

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
                self.idle[batch_size].append(tried_plan(model, program, batch_size))
            except NotFinite:  # the weights may be mended in place, which no snapshot sees
                raise
            except Unplannable as reason:
                self.refusal = str(reason)
            # Only now: a model's first forward may set attributes.
            self.snapshot = Snapshot(model, [call.module for call in self.angle_calls if call.is_per_token])
            weights = self.snapshot.weights_if_unchanged()
        if self.refusal or weights is None or self.snapshot is None:
            raise Unplannable(self.refusal or "it changed while its plan was made")
        return Lease(
            self.idle[batch_size].pop(),
            self.angle_calls,
            weights,
            self.idle[batch_size],
            self.uses_graph,
            self.snapshot,
        )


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
