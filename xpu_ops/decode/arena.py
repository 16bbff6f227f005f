"""The states of sequences that come and go, in memory that never moves, so that plans are bound once.

Layers that keep all their keys share a pool of tokens, of which a sequence has one stretch. Sliding and recurrent
layers have a fixed room for each slot. Their state cannot be cut back, so it is saved in checkpoints.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.matmul import MAX_TOKENS
from .fuse.stateful import StateForm
from .graph import StateKey

_SLACK = 2 * MAX_TOKENS  # tokens that a window takes before it is moved back
_LARGEST_BLOCK = 2 << 30  # bytes. Arc A-series refuses an allocation of 4 GiB.
_LONGEST_MOVE = 128  # tokens that pass through a temporary, where a stretch overlaps its new place

SavedState = list[Tensor]


class KvForm(NamedTuple):
    kv_heads: int
    head_dim: int
    window: int
    """0 if the layer keeps all its keys."""
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return 2 * self.kv_heads * self.head_dim * self.dtype.itemsize


Forms = Mapping[StateKey, KvForm | StateForm]


def token_bytes(forms: Forms) -> int:
    """Of the pool."""
    return sum(form.token_bytes for form in forms.values() if isinstance(form, KvForm) and not form.window)


def slot_bytes(forms: Forms, copies: int, slack: int = _SLACK) -> int:
    """With this many copies of each recurrent state."""
    rings = sum(math.prod(form.shape) * form.dtype.itemsize for form in forms.values() if isinstance(form, StateForm))
    windows = [form for form in forms.values() if isinstance(form, KvForm) and form.window]
    return copies * rings + sum((form.window + slack) * form.token_bytes for form in windows)


class _Layer(NamedTuple):
    memory: Tensor
    starts: Tensor | None


class Arena:
    """Layers of one form lie in a few blocks, so that a copy is one op for each block."""

    def __init__(self, forms: Forms, slots: int, pool: int, copies: int, device: torch.device) -> None:
        """Up to `copies - 1` tokens of a slot can be taken back."""
        self.forms, self._copies = forms, copies
        windows = sorted({0, *(form.window for form in forms.values() if isinstance(form, KvForm))})
        # By window and slot: where position 0 is, or would be.
        self._starts = {window: [0] * slots for window in windows}
        self._sent, self._is_sent = torch.zeros(len(windows), slots, dtype=torch.int32, device=device), True
        self._blocks: list[tuple[KvForm | StateForm, Tensor]] = []
        self.layers: dict[StateKey, _Layer] = {}
        alike = defaultdict(list)
        for key, form in forms.items():
            alike[form].append(key)
        shape: tuple[int, ...]
        for form, keys in alike.items():
            if isinstance(form, KvForm):
                tokens = slots * (form.window + _SLACK) if form.window else pool
                shape, starts = (2, form.kv_heads, tokens, form.head_dim), self._sent[windows.index(form.window)]
            else:
                shape, starts = (slots, copies, *form.shape), None
            most = max(_LARGEST_BLOCK // (math.prod(shape) * form.dtype.itemsize), 1)
            for some in (keys[first : first + most] for first in range(0, len(keys), most)):
                block = torch.empty((len(some), *shape), dtype=form.dtype, device=device)
                self._blocks.append((form, block))
                self.layers |= {key: _Layer(memory, starts) for key, memory in zip(some, block, strict=True)}
        self.checkpoint_bytes = slot_bytes(forms, 1, 0)
        """At most. It is 0 where any prefix of a sequence can be gone on from."""

    def put(self, slot: int, start: int) -> None:
        """The slot's stretch of the pool starts here."""
        self._starts[0][slot], self._is_sent = start, False

    def copy(self, source: int, target: int, count: int) -> None:
        """Tokens of the pool."""
        for form, block in self._blocks:
            if isinstance(form, KvForm) and not form.window:
                _move(block, source, target, count)

    def prepare(self, slot: int, length: int, count: int) -> None:
        """For a step of up to `MAX_TOKENS` tokens after `length`. Call `send` before it."""
        for window, starts in self._starts.items():
            if window and starts[slot] + length + count > (slot + 1) * (window + _SLACK):
                kept, old = min(length, window - 1), starts[slot]
                self._rewind(window, slot, length)
                for form, block in self._blocks:
                    if isinstance(form, KvForm) and form.window == window:
                        _move(block, old + length - kept, starts[slot] + length - kept, kept)

    def send(self) -> None:
        if not self._is_sent:
            self._sent.copy_(torch.tensor([*self._starts.values()], dtype=torch.int32, device="cpu"), non_blocking=True)
            self._is_sent = True

    def held(self, slot: int, key: StateKey, length: int) -> Sequence[Tensor]:
        """Views of a layer's state after `length` tokens, in the form of transformers' cache."""
        return self._part(self.forms[key], self.layers[key].memory[None], slot, length).unbind(1)

    def save(self, slot: int, length: int) -> SavedState:
        return [part.clone(memory_format=torch.contiguous_format) for part in self._uncuttable(slot, length)]

    def restore(self, slot: int, length: int, checkpoint: SavedState | None = None) -> None:
        """Without a checkpoint, the caller fills the views that `held` gives of the sliding and recurrent layers."""
        for window in filter(None, self._starts):
            self._rewind(window, slot, length)
        for part, saved in zip(self._uncuttable(slot, length), checkpoint or (), strict=bool(checkpoint)):
            part.copy_(saved)

    def _rewind(self, window: int, slot: int, length: int) -> None:
        self._starts[window][slot] = slot * (window + _SLACK) - length + min(length, window - 1)
        self._is_sent = False

    def _uncuttable(self, slot: int, length: int) -> Iterator[Tensor]:
        for form, block in self._blocks:
            if isinstance(form, StateForm) or form.window:
                yield self._part(form, block, slot, length)

    def _part(self, form: KvForm | StateForm, block: Tensor, slot: int, length: int) -> Tensor:
        """As [layers, tensors of a layer, ...]."""
        if isinstance(form, StateForm):
            return block[:, slot, length % self._copies, None]
        kept = min(length, form.window - 1) if form.window else length
        return block.narrow(-2, self._starts[form.window][slot] + length - kept, kept)


def _move(block: Tensor, source: int, target: int, count: int) -> None:
    if abs(source - target) >= count:
        block.narrow(-2, target, count).copy_(block.narrow(-2, source, count))
        return
    for first in sorted(range(0, count, _LONGEST_MOVE), reverse=target > source):
        size = min(_LONGEST_MOVE, count - first)
        block.narrow(-2, target + first, size).copy_(block.narrow(-2, source + first, size).clone())
