"""A batch's plans at work on one `DynamicCache`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...decode import Unplannable
from ...decode.plan import Plan
from ...decode.plans import Plans, chunks_of, size_for
from ...decode.state import Slots, room_after
from ...decode.steps import Context
from .angles import AngleCall, remember_angles
from .mirror import Mirror

# Making a sequence's states and binding plans to them takes a millisecond or two, which counts in a short call.
_MOST_SPARE_BYTES = 128 << 20


class _Spare(NamedTuple):
    """The states of one sequence that began at position 0, for the next such sequence."""

    layout: tuple[object, ...]
    room: int
    slots: Slots
    context: Context
    bound: list[Plan]


class Session:
    """`positions` are those of the next token, as [batch, 1]. At most `steps` more tokens will come."""

    def __init__(
        self,
        plans: Plans,
        calls: list[AngleCall],
        mirror: Mirror,
        positions: Tensor,
        mask: Tensor | None,
        steps: int,
        as_graph: bool = True,
    ) -> None:
        mirror.open()
        self._plans, self._plan, self._calls, self.mirror, self._as_graph = plans, plans.single, calls, mirror, as_graph
        self._plan.tokens.positions.fill_(self.length)
        self._shifts = positions - self.length
        self._mask = None if mask is None else mask.to(positions.device).ne(0).to(torch.uint8).contiguous()
        self._last = self.length + steps
        self._end = self.length  # of the room in the states
        self._context: Context | None = None
        self._bound: list[Plan] = []
        self._spare: _Spare | None = plans.spare
        plans.spare, self._is_reusable = None, False
        self._is_per_token = any(call.is_per_token for call in calls)
        self._undo: Callable[[], None] | None = None
        self._latest, self._row = self._plan, 0  # where the next token to be committed is
        self.observer: Callable[[Tensor], None] | None = None
        """Gets `Plan.hidden` for the tokens of one sequence that are committed."""

    @property
    def length(self) -> int:
        return self.mirror.length

    def step(self) -> Tensor:
        """Queues the step of the tokens in the single plan's sampler, and gives its logits.

        Until `commit`, nothing that the caller can see has changed for good.
        """
        if self._is_per_token:
            self._undo = remember_angles(self._calls)
        if not self.reserve(1) and self._is_per_token and self._context:
            for key, angles in self._angles(1).items():
                self._context.angles[key].copy_(angles)
            self._context.angle_starts.copy_(self._plan.tokens.slots - self.length)
        return self._replay(self._plan)

    def verify(self, tokens: list[int]) -> Plan:
        """Queues a step of these tokens of the one sequence. Each that is wanted is committed in turn."""
        self.reserve(len(tokens))
        plan = self._bind(self._plans.with_runs(size_for(len(tokens))))
        ids = torch.tensor(tokens + [0] * (len(plan.ids) - len(tokens)), device="cpu")
        plan.ids.copy_(ids, non_blocking=True)
        plan.place([0] * len(tokens), list(range(self.length, self.length + len(tokens))))
        self._replay(plan)
        return plan

    def read(self, ids: Tensor, least: int, most: int) -> Tensor:
        """Commits all of `ids`, [batch, length], in steps of `least` to `most` tokens. Gives the last ones' logits."""
        batch_size, length = ids.shape
        chunks = list(chunks_of(length, batch_size, least, most))
        self.reserve(length, shares_rings=False)
        plans = {size: self._bind(self._plans.with_runs(size, batch_size)) for _, _, size in chunks}
        for first, width, size in chunks:
            plan, count, start = plans[size], batch_size * width, self.length + first
            if count < size:
                plan.ids.zero_()
            plan.ids[:count].view(batch_size, width).copy_(ids[:, first : first + width])
            slots = [slot for slot in range(batch_size) for _ in range(width)]
            plan.place(slots, [*range(start, start + width)] * batch_size, range(width - 1, count, width))
            self._replay(plan)
            self._show(count)
        self.mirror.commit(length)
        return plan.logits

    def commit(self) -> None:
        self._undo = None
        self.mirror.commit(1)
        self._show(1)

    def close(self, is_cache_wanted: bool) -> None:
        """The mirror stays open."""
        if self._is_reusable and not is_cache_wanted and self._context and (slots := self.mirror.own_slots):  # noqa: SIM102
            if sum(state.memory.nbytes for state in slots.states.values()) <= _MOST_SPARE_BYTES:
                self._plans.spare = _Spare(self._layout, self._end, slots, self._context, self._bound)
        if self._undo:
            self._undo()
        self._context = self._undo = None

    def reserve(self, count: int, shares_rings: bool = True) -> bool:
        """Makes room for this many tokens more. Returns whether the states have moved."""
        if self.length + count <= self._end:
            return False
        room = room_for(self.length, count, self._last)
        self._is_reusable = self._starts_afresh()
        if self._is_reusable and self._takes_spare(room):
            return True
        self._context, self._bound, self._spare = None, [], None
        states = self.mirror.reserve(room, shares_rings)
        rows = 1 if self._is_per_token else room
        tables = {key: x.to(torch.float32, copy=True) for key, x in self._angles(rows).items()}
        starts = self._plan.tokens.slots * rows - self.length
        self._context = Context(states, self._mask, tables, starts, self._shifts.int())
        self._end = self.length + room
        return True

    @property
    def _layout(self) -> tuple[object, ...]:
        """Memory stays on the stream that it was allocated on."""
        return self._plan.sampler.stream, *self.mirror.layout

    def _starts_afresh(self) -> bool:
        is_plain = len(self._shifts) == 1 and self._mask is None and not self._is_per_token
        return is_plain and not self.length and not int(self._shifts)

    def _takes_spare(self, room: int) -> bool:
        spare, self._spare = self._spare, None
        if not spare or spare.room < room or spare.layout != self._layout:
            return False
        self.mirror.reuse(spare.slots)
        self._end, self._context, self._bound = spare.room, spare.context, spare.bound
        return True

    def _replay(self, plan: Plan) -> Tensor:
        self._bind(plan).replay(self._as_graph)
        self._latest, self._row = plan, 0
        return plan.logits

    def _show(self, count: int) -> None:
        if self.observer and self._latest.hidden is not None:
            self.observer(self._latest.hidden[self._row : self._row + count])
        self._row += count

    def _bind(self, plan: Plan) -> Plan:
        if plan not in self._bound and self._context:
            try:
                plan.bind(self._context)
            except BaseException as error:
                self._plans.discard(plan)
                if isinstance(error, ValueError):
                    raise Unplannable(f"a kernel does not take its shapes: {error}") from error
                raise
            self._bound.append(plan)
        return plan

    def _angles(self, count: int) -> dict[tuple[int, int], Tensor]:
        """The model's own, for the next `count` tokens of each sequence in turn."""
        like = self._plan.logits
        positions = self._shifts + torch.arange(self.length, self.length + count, device=like.device)
        hidden = like.new_empty((len(like), count, 0))
        results = [call(hidden, positions) for call in self._calls]
        return {
            (call, result): results[call][result].flatten(0, 1).contiguous() for call, result in self._plan.needs.angles
        }


def room_for(length: int, count: int, last: int) -> int:
    """For `count` tokens after `length`, and for more, but not past the `last` length that is expected."""
    room = count - 1 + room_after(length)
    return max(count, min(room, last - length)) if last > length else room
