"""A decode step, recorded for one number of tokens, with the memory that its launches share."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import matrix_units
from ..ops.attention import partials_shape
from ..ops.matmul import Weights
from ..ops.tokens import Tokens
from ..runtime.recording import Recording
from .fuse import Fused
from .graph import found_in, mapped, table_of
from .sampler import Sampler
from .steps import IDS, Buffer, Constant, Context, Given, OnUnits, Partials, Place, Step


class Plan:
    """Its input is a flat batch of tokens on the device: `ids`, and the slots and positions in `tokens`.

    At first token i is of slot i. With `has_runs`, a slot may have several. Once it is bound, a plan holds the
    addresses of the model's matrices, and does not keep them alive. It serves one call at a time.
    """

    def __init__(self, fused: Fused, count: int, device: torch.device, has_runs: bool = False) -> None:
        self.needs = fused.needs
        self.ids = torch.zeros(count, dtype=torch.int64, device=device)
        slots = torch.arange(count, dtype=torch.int32, device=device)
        self.tokens = Tokens(slots, torch.zeros_like(slots), has_runs)
        self._memory = _allocate(fused.steps, fused.logits, self.ids)
        self.logits = self._memory[fused.logits]
        self.sampler = Sampler(self.ids, self.tokens.positions, fused.logits.width)
        shapes = [partials_shape(count, *heads) for heads in found_in(tuple(fused.steps), Partials)]
        self._partials = torch.empty(max(shapes, default=(0,)), dtype=torch.float32, device=device)
        self._constants: list[Tensor] = []
        self._recording = Recording(device)
        steps = _with_shared_tables(fused.steps)
        self._unrecorded = [step._replace(arguments=mapped(step.arguments, _OURS, self._own)) for step in steps]
        self._movable: list[tuple[int, Step]] = []

    @property
    def launches(self) -> int:
        return self._recording.launches

    def bind(self, context: Context) -> None:
        """The caller keeps the context's tensors alive while it replays. A first call that raises spoils the plan."""

        def arguments(step: Step) -> Any:
            return mapped(step.arguments, Given, lambda given: given.read(context, self.tokens))

        for number, step in self._movable:
            self._recording.replace(number, step.entry, *arguments(step))
        for step in self._unrecorded:
            number = self._recording.add(step.entry, *arguments(step))
            if any(found_in(step.arguments, Given)):
                self._movable.append((number, step))
        self._unrecorded = []

    def replay(self, as_graph: bool) -> None:
        """Queues the step from the tokens to `logits`. Only cuda has graphs."""
        self._recording.replay(as_graph)

    def _own(self, wanted: Place | Constant | Partials | OnUnits) -> Tensor | bool:
        if isinstance(wanted, OnUnits):
            return len(self.ids) > 1 and matrix_units.serve(self.ids.device, self.logits.dtype, *wanted)
        if isinstance(wanted, Partials):
            return self._partials
        if isinstance(wanted, Constant):
            self._constants.append(wanted.tensor.to(self.ids.device, copy=True))
            return self._constants[-1]
        rows = self._memory[wanted.buffer]
        return rows.as_strided((len(rows), *wanted.shape), (rows.shape[1], *wanted.strides), wanted.offset)


_OURS = (Place, Constant, Partials, OnUnits)


def _with_shared_tables(steps: Sequence[Step]) -> list[Step]:
    """A kernel waits for its table of codes before it reads a weight. One that all launches share stays in cache."""
    firsts: dict[Any, Tensor | None] = {}

    def share(matrix: Weights) -> Weights:
        return matrix._replace(table=firsts.setdefault(table_of(matrix), matrix.table))

    return [step._replace(arguments=mapped(step.arguments, Weights, share)) for step in steps]


def _allocate(steps: Sequence[Step], result: Buffer, ids: Tensor) -> dict[Buffer, Tensor]:
    """Memory that no later step reads is used again, so the layers share a few buffers."""
    used = [dict.fromkeys(place.buffer for place in found_in(step.arguments, Place)) for step in steps]
    last_use = {buffer: number for number, buffers in enumerate(used) for buffer in buffers} | {IDS: -1, result: -1}
    free: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)
    memory = {IDS: ids[:, None]}
    for number, buffers in enumerate(used):
        for new in (buffer for buffer in buffers if buffer not in memory):
            unused = free[new.width, new.dtype]
            memory[new] = unused.pop() if unused else ids.new_empty(len(ids), new.width, dtype=new.dtype)
        for done in (buffer for buffer in buffers if last_use[buffer] == number):
            free[done.width, done.dtype].append(memory[done])
    return memory
