"""Drives a plan with flat batches of tokens, as a scheduler would."""

import torch

from xpu_ops.decode.graph import Heads
from xpu_ops.decode.plan import Plan
from xpu_ops.decode.state import KvState, RingState, Slots
from xpu_ops.decode.steps import Context

LONGEST = 64


def angles_of(calls, positions):
    hidden = torch.empty(*positions.shape, 0, device=positions.device)
    return [call(hidden, positions) for call in calls]


class Batch:
    """For an fp32 step of `count` tokens. Up to `ahead` tokens of a slot may be taken back."""

    def __init__(self, fused, calls, device, count, slots, ahead=None):
        def new_state(form):
            if isinstance(form, Heads):
                return KvState(form, slots, form.window, torch.float32, device)
            state = RingState(form.shape, slots, ahead or count, form.dtype, device)
            state.memory.fill_(torch.nan)
            return state

        self.plan, self.count = Plan(fused, count, device, has_runs=True), count
        self.slots = Slots({key: new_state(form) for key, form in fused.needs.states.items()}, slots)
        results = angles_of(calls, torch.arange(LONGEST, device=device)[None])
        angles = {(call, result): results[call][result][0].contiguous() for call, result in fused.needs.angles}
        zeros = torch.zeros(slots, dtype=torch.int32, device=device)
        self.context = Context(self.slots.states, None, angles, zeros, zeros[:, None])
        self.slots.reserve(1)

    def clear(self, slot):
        def empty(key):
            return [torch.zeros_like(x) for x in self.slots.states[key].held(slice(slot, slot + 1), 0)]

        self.slots.restore(slice(slot, slot + 1), 0, empty, 1)

    def step(self, runs, commits=True):
        """`runs` has each slot's ids. Under a negative number they are idle. Gives each one's logits."""
        self.slots.reserve(max(map(len, runs.values())))
        self.plan.bind(self.context)
        lengths = self.slots.lengths
        flat = [(x, slot, lengths[slot] + i) for slot, ids in runs.items() for i, x in enumerate(ids)]
        columns = torch.tensor(flat + [(0, -1, 0)] * (self.count - len(flat))).T
        for target, column in zip((self.plan.ids, *self.plan.tokens[:2]), columns, strict=True):
            target.copy_(column)
        self.plan.logits.fill_(torch.nan)
        self.plan.replay(as_graph=True)
        for slot, ids in runs.items():
            if slot >= 0:
                self.slots.run(slice(slot, slot + 1), len(ids))
                self.slots.commit(slice(slot, slot + 1), len(ids) * commits)
        parts = self.plan.logits[: len(flat)].clone().split([len(ids) for ids in runs.values()])
        return dict(zip(runs, parts, strict=True))
