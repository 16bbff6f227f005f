"""A decode step, recorded for one batch size, with the memory that its launches share."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.library import kernels
from ..runtime.recording import Recording
from .cache import LayerCache
from .sampler import Sampler
from .steps import AttentionStep, BufferSlice, Context, EmbeddingStep, Step


class Plan:
    """It holds the addresses of the model's matrices, and does not keep them alive. It serves one call at a time."""

    def __init__(self, steps: Sequence[Step], batch_size: int, dtype: torch.dtype, device: torch.device) -> None:
        self._buffers = _allocate(steps, batch_size, dtype, device)
        self.logits = self._buffers[-1]
        self.sampler = Sampler(batch_size, self.logits.shape[1], device)
        attentions = [step for step in steps if isinstance(step, AttentionStep)]
        self.layers = [step.heads for step in sorted(attentions, key=lambda step: step.heads.layer)]
        self.tables = {table for step in attentions if step.rotation for table in step.rotation[:2]}
        widest = max(
            step.width // step.heads.head_dim * (step.heads.head_dim + kernels.KV_SPLIT_STATISTICS)
            for step in attentions
        )
        self._partials = torch.empty(
            batch_size, kernels.KV_SPLITS_MERGED_AT_ONCE, widest, dtype=torch.float32, device=device
        )
        self._recording = Recording(device)
        self._attentions: list[tuple[int, AttentionStep, list[Tensor]]] = []

        def empty(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        # Stands in until the first `bind`.
        nothing = [empty(batch_size, heads.kv_heads, 0, heads.head_dim) for heads in self.layers]
        caches = [LayerCache(keys, keys, 0, 1) for keys in nothing]
        context = Context(caches, None, {table: empty(batch_size, 1, table.width).float() for table in self.tables}, 0)
        for step, y in zip(steps, self._buffers, strict=True):
            if isinstance(step, EmbeddingStep):
                step.record_for(self._add, self.sampler.tokens, y)
            elif isinstance(step, AttentionStep):
                tensors = [*map(self._read, (step.q, step.k, step.v)), y]
                number = self._recording.add("attention", *self._attention_arguments(step, tensors, context))
                self._attentions.append((number, step, tensors))
            else:
                step.record(self._add, self._read, y)

    @property
    def launches(self) -> int:
        return self._recording.launches

    def bind(self, context: Context) -> None:
        """The caller keeps the context's tensors alive while it replays."""
        for number, step, tensors in self._attentions:
            self._recording.replace(number, "attention", *self._attention_arguments(step, tensors, context))

    def replay(self, as_graph: bool) -> None:
        """Queues the step from the sampler's tokens, at its position, to `logits`. Only cuda has graphs."""
        self._recording.replay(as_graph)

    def _add(self, entry: str, first: Tensor, *arguments: object) -> None:
        self._recording.add(entry, first, *arguments)

    def _read(self, place: BufferSlice | None) -> Any:
        return place and self._buffers[place.step][:, place.start : place.start + place.width]

    def _attention_arguments(self, step: AttentionStep, tensors: list[Tensor], context: Context) -> tuple[Tensor, ...]:
        return step.arguments(tensors, self.sampler.position, self._partials, context)


def _allocate(steps: Sequence[Step], batch_size: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """A buffer for each step. One that no later step reads is used again, so the layers share a few."""
    last_reader = {place.step: number for number, step in enumerate(steps) for place in step.places()}
    free: dict[int, list[Tensor]] = defaultdict(list)
    buffers: list[Tensor] = []
    for number, step in enumerate(steps):
        unused = free[step.width]
        buffers.append(unused.pop() if unused else torch.empty(batch_size, step.width, dtype=dtype, device=device))
        for done in {place.step for place in step.places() if last_reader[place.step] == number}:
            free[steps[done].width].append(buffers[done])
    return buffers
