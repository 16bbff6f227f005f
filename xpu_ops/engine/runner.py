"""Queues the steps of many sequences on plans that are bound to one arena."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..decode.arena import Arena
from ..decode.borrowed import BorrowedStep
from ..decode.plan import Plan
from ..decode.plans import chunks_of, size_for
from ..decode.prompts import PromptRule
from ..decode.steps import Context


class Observer(Protocol):
    """Needs the model's last hidden state for each token of a sequence, as a multi-token head does."""

    def observe(self, hidden: Tensor) -> None: ...

    def forward(self, inputs: dict[str, Any]) -> Any: ...


class Forward(Protocol):
    def __call__(self, slot: int, tokens: list[int], past: int, scores_all: bool, observer: Observer | None) -> Tensor:
        """Reads tokens into the arena through the model's own code. If it raises, the slot's state is as it was."""


class Runner:
    """The logits that it gives hold until the next call."""

    def __init__(
        self, step: BorrowedStep, context: Context, arena: Arena, rule: PromptRule, forward: Forward, as_graph: bool
    ) -> None:
        self._step, self._context, self.arena, self.rule = step, context, arena, rule
        self._forward, self._as_graph = forward, as_graph
        self._plans: dict[tuple[int, bool, int | None], Plan] = {}

    def step(self, slots: list[int], positions: list[int], last_tokens: Tensor) -> Plan:
        """One token of each slot: its own of `last_tokens`, on the device."""
        plan = self._plan(size_for(len(slots), 1))
        for slot, position in zip(slots, positions, strict=True):
            self.arena.prepare(slot, position, 1)
        plan.place(slots, positions)
        plan.ids.copy_(last_tokens[plan.tokens.slots])
        return self._replay(plan)

    def verify(self, slot: int, tokens: list[int], past: int) -> Plan:
        """With logits after each token."""
        return self._run(self._plan(size_for(len(tokens)), True), slot, tokens, past)

    def read(self, slot: int, tokens: list[int], past: int, scores_all: bool, observer: Observer | None) -> Tensor:
        """Gives the logits after the last token, or after each."""
        if scores_all or not self.rule.takes(len(tokens), past):
            return self._forward(slot, tokens, past, scores_all, observer)
        chunks = list(chunks_of(len(tokens), 1, self.rule.least, self.rule.most))
        plans = {size: self._plan(size, True, 1) for _, _, size in chunks}  # before any state has changed
        for first, count, size in chunks:
            plan = self._run(plans[size], slot, tokens[first : first + count], past + first, [count - 1])
            if observer and plan.hidden is not None:
                observer.observe(plan.hidden[:count])
        return plan.logits

    def warm_up(self, slots: int, drafts: int) -> None:
        """Records the plans that a request would otherwise wait for, and runs each with idle tokens."""
        plans = [self._plan(size_for(count, 1)) for count in range(1, slots + 1)]
        plans += [self._plan(size_for(count + 1), True) for count in range(1, drafts + 1)]
        plans += [self._plan(size_for(count, self.rule.least), True, 1) for count in range(1, self.rule.most + 1)]
        for plan in dict.fromkeys(plans):
            plan.place([-1], [0], [0] * (len(plan.logits) < len(plan.ids)))
            self._replay(plan)

    def _run(self, plan: Plan, slot: int, tokens: list[int], past: int, picks: Sequence[int] = ()) -> Plan:
        self.arena.prepare(slot, past, len(tokens))
        plan.ids.copy_(torch.tensor(tokens + [0] * (len(plan.ids) - len(tokens)), device="cpu"), non_blocking=True)
        plan.place([slot] * len(tokens), list(range(past, past + len(tokens))), picks)
        return self._replay(plan)

    def _replay(self, plan: Plan) -> Plan:
        self.arena.send()
        plan.replay(self._as_graph)
        return plan

    def _plan(self, count: int, has_runs: bool = False, picks: int | None = None) -> Plan:
        if (key := (count, has_runs, picks)) not in self._plans:
            plan = Plan(self._step.fused(), count, self._context.angle_starts.device, has_runs, picks)
            plan.bind(self._context)
            self._plans[key] = plan
        return self._plans[key]
