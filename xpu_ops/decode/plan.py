"""A decode step, recorded for one number of tokens, with the memory that its launches share."""

import functools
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
from .picking import buffers_of, hidden_of, with_picks
from .sampler import Sampler
from .steps import IDS, PICKS, Buffer, Constant, Context, Given, OnUnits, Partials, Place, Step


class Plan:
    """Its input is a flat batch of tokens on the device: `ids`, and the slots and positions in `tokens`.

    At first token i is of slot i. With `has_runs`, a slot may have several. Once it is bound, a plan holds the
    addresses of the model's matrices, and does not keep them alive. It serves one call at a time.

    With `picks`, only so many tokens get logits: those that `place` names.
    """

    def __init__(
        self, fused: Fused, count: int, device: torch.device, has_runs: bool = False, picks: int | None = None
    ) -> None:
        hidden = hidden_of(fused.steps)
        fused = fused if picks is None else with_picks(fused, count)
        self.needs = fused.needs
        self.ids = torch.zeros(count, dtype=torch.int64, device=device)
        self._numbers = torch.tensor([*range(count), *[0] * (count + (picks or 0))], dtype=torch.int32, device=device)
        self.tokens = Tokens(self._numbers[:count], self._numbers[count : 2 * count], has_runs)
        results = [fused.logits, *([hidden.buffer] if hidden else [])]
        self._memory = _allocate(fused.steps, results, self.ids, self._numbers[2 * count :])
        self.logits = self._memory[fused.logits]
        self.hidden = self._at(hidden) if hidden else None
        """For each token, the input of the model's last norm, if that is at hand."""
        shapes = [partials_shape(count, *heads) for heads in found_in(tuple(fused.steps), Partials)]
        self._partials = torch.empty(max(shapes, default=(0,)), dtype=torch.float32, device=device)
        self._constants: list[Tensor] = []
        self._recording = Recording(device)
        steps = _with_shared_tables(fused.steps)
        self._unrecorded = list(map(self._with_own_memory, steps))
        self._movable: list[tuple[int, Step, list[int]]] = []  # each with the places of its arguments that move

    @functools.cached_property
    def sampler(self) -> Sampler:
        """It chooses the tokens of the next step, where each has logits."""
        with torch.inference_mode(False):
            return Sampler(self.ids, self.tokens.positions, self.logits.shape[1])

    @property
    def launches(self) -> int:
        return self._recording.launches

    def bind(self, context: Context) -> None:
        """The caller keeps the context's tensors alive while it replays. A first call that raises spoils the plan."""
        read = functools.cache(lambda given: given.read(context, self.tokens))

        def arguments(step: Step, places: list[int]) -> list[Any]:
            values = list(step.arguments)
            for place in places:
                values[place] = mapped(values[place], Given, read)
            return values

        for number, step, places in self._movable:
            self._recording.replace(number, step.entry, *arguments(step, places))
        for step in self._unrecorded:
            places = [place for place, value in enumerate(step.arguments) if any(found_in(value, Given))]
            number = self._recording.add(step.entry, *arguments(step, places))
            if places:
                self._movable.append((number, step, places))
        self._unrecorded = []

    def place(self, slots: list[int], positions: list[int], picks: Sequence[int] = ()) -> None:
        """Queues the copy of the first tokens' slots and positions. The other tokens are idle."""
        idle = len(self.ids) - len(slots)
        # An idle token's position is still looked up, where a model has embeddings of positions.
        numbers = [*slots, *[-1] * idle, *positions, *positions[:1] * idle, *picks]
        self._numbers.copy_(torch.tensor(numbers, dtype=torch.int32, device="cpu"), non_blocking=True)

    def replay(self, as_graph: bool) -> None:
        """Queues the step from the tokens to `logits`. Only cuda has graphs."""
        self._recording.replay(as_graph)

    def _with_own_memory(self, step: Step) -> Step:
        count = max((len(self._memory[buffer]) for buffer in buffers_of([step])), default=0)
        return step._replace(arguments=mapped(step.arguments, _OURS, functools.partial(self._own, count)))

    def _own(self, count: int, wanted: Place | Constant | Partials | OnUnits) -> Tensor | bool:
        if isinstance(wanted, OnUnits):
            return count > 1 and matrix_units.serve(self.ids.device, self.logits.dtype, *wanted)
        if isinstance(wanted, Partials):
            return self._partials
        if isinstance(wanted, Constant):
            self._constants.append(wanted.tensor.to(self.ids.device, copy=True))
            return self._constants[-1]
        return self._at(wanted)

    def _at(self, place: Place) -> Tensor:
        rows = self._memory[place.buffer]
        offset = rows.storage_offset() + place.offset
        return rows.as_strided((len(rows), *place.shape), (rows.shape[1], *place.strides), offset)


_OURS = (Place, Constant, Partials, OnUnits)


def _with_shared_tables(steps: Sequence[Step]) -> list[Step]:
    """A kernel waits for its table of codes before it reads a weight. One that all launches share stays in cache."""
    firsts: dict[Any, Tensor | None] = {}

    def share(matrix: Weights) -> Weights:
        return matrix._replace(table=firsts.setdefault(table_of(matrix), matrix.table))

    return [step._replace(arguments=mapped(step.arguments, Weights, share)) for step in steps]


def _allocate(steps: Sequence[Step], results: Sequence[Buffer], ids: Tensor, picks: Tensor) -> dict[Buffer, Tensor]:
    """Memory that no later step reads is used again, so the layers share a few buffers."""
    used = [buffers_of([step]) for step in steps]
    memory = {IDS: ids[:, None], PICKS: picks[:, None]}
    last_use = {buffer: number for number, buffers in enumerate(used) for buffer in buffers}
    last_use |= dict.fromkeys((*memory, *results), -1)
    free: dict[tuple[int, torch.dtype, bool], list[Tensor]] = defaultdict(list)
    for number, buffers in enumerate(used):
        for new in (buffer for buffer in buffers if buffer not in memory):
            unused, rows = free[new.width, new.dtype, new.is_picked], len(picks if new.is_picked else ids)
            memory[new] = unused.pop() if unused else ids.new_empty(rows, new.width, dtype=new.dtype)
        for done in (buffer for buffer in buffers if last_use[buffer] == number):
            free[done.width, done.dtype, done.is_picked].append(memory[done])
    return memory
