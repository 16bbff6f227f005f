"""Chooses the next tokens of a batch in which each sequence has rules of its own."""

import math
import struct
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import devices
from ..runtime.library import kernels
from .readback import Readback
from .sampler import Rules, SamplerResults, SamplerScratch

MAX_ROWS: int = kernels.MAX_SAMPLED_ROWS
_ROW_RULES = struct.Struct("=4f2iQ4i")  # sycl/kernels/sample.cpp's RowRules
_IDLE = _ROW_RULES.pack(1, 1, 1, 0, 0, 0, 0, 0, -1, -1, -1)


class Steering(NamedTuple):
    """What is added to the logits, as OpenAI's API defines it. The penalties count the answer's tokens alone."""

    bias: Mapping[int, float] = {}
    frequency: float = 0.0
    presence: float = 0.0

    @property
    def is_active(self) -> bool:
        return any(self)


class Odds(NamedTuple):
    """Log probabilities, before any rule: of a token, and of the likeliest ones in its place."""

    own: float
    likeliest: list[tuple[int, float]]


class Tally:
    """What a sequence's steering and its least length add to each token's logit."""

    def __init__(self, rules: Rules, steering: Steering, answer: Iterable[int]) -> None:
        self._rules, self._steering, self.counts = rules, steering, Counter(answer)

    def shifts(self, length: int, tokens: Iterable[int] | None = None, drafts: Sequence[int] = ()) -> dict[int, float]:
        """Of these tokens, or of all that have one, after `length` tokens, of which `drafts` are not counted yet."""
        (bias, frequency, presence), rules = self._steering, self._rules
        stops = rules.stops if rules.least_length else ()
        shifts = {}
        for token in {*({*bias, *self.counts} if tokens is None else tokens), *stops}:
            count = self.counts[token] + drafts.count(token)
            shift = bias.get(token, 0.0) - frequency * count - presence * (count > 0)
            shifts[token] = -math.inf if length < rules.least_length and token in stops else shift
        return shifts


class Pick(NamedTuple):
    """A row of logits to choose from."""

    slot: int
    rules: Rules
    position: int
    """Of the token that is chosen."""
    drafts: Sequence[int] = ()
    """Those between the slot's last token and this row."""
    mask: bytes | None = None
    """A bit for each token that may be chosen, in whole 32-bit words."""
    likeliest: int | None = None
    """How many tokens' odds are wanted beside the chosen one's, if any odds are."""


class _Tables(NamedTuple):
    rules: Tensor
    marks: Tensor
    shifts: Tensor
    masks: Tensor


class Picker:
    """`pick` and `read` take turns, on one stream."""

    def __init__(self, slots: int, most_drafts: int, vocabulary: int, device: torch.device) -> None:
        self._slots, self._vocabulary, self._device = slots, vocabulary, device
        self.tokens = torch.zeros(slots + most_drafts + 1, dtype=torch.int64, device=device)
        """Each slot's last token. The rows after drafts have the places that follow, here and in the tables."""
        rows, combs = max(slots, most_drafts + 1), -(-vocabulary // kernels.COMB_TEETH)
        self._rules_bytes, self._mask_bytes = MAX_ROWS * _ROW_RULES.size, combs * kernels.COMB_TEETH // 8
        size = self._rules_bytes + rows * self._mask_bytes
        self._staged = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=device.type != "cpu")
        self._bytes, self._sent = self._staged.numpy().data, torch.zeros_like(self._staged, device=device)
        marks = torch.empty(slots + most_drafts, vocabulary, dtype=torch.uint8, device=device)
        self._tables = _Tables(
            self._sent[: self._rules_bytes].view(MAX_ROWS, -1),
            marks,
            torch.empty_like(marks, dtype=torch.float32),
            self._sent[self._rules_bytes :].view(rows, -1),
        )
        scores = torch.empty(MAX_ROWS, vocabulary, dtype=torch.float32, device=device)
        peaks = torch.empty(MAX_ROWS, 3, combs, dtype=torch.int32, device=device)
        self._scratch, self._on_host = SamplerScratch(scores, None, None, peaks, False), Readback(MAX_ROWS, device)
        self._results = SamplerResults(self.tokens, self._on_host.memory.data_ptr(), None)
        self._tallies: list[Tally | None] = [None] * slots
        # Writes to the tables that wait for the next `pick`, by their flat index.
        self._seen: list[int] = []
        self._shifted: dict[int, float] = {}
        self._odds: tuple[Tensor, ...] = ()

    def begin(self, slot: int, rules: Rules, steering: Steering, tokens: Sequence[int], prompt_length: int) -> None:
        """Gives the slot to a sequence."""
        self._flush()
        self._tallies[slot] = None
        if rules.penalty != 1 or rules.least_length or steering.is_active:
            self._tables.marks[slot].zero_()
            self._tables.shifts[slot].zero_()
            tally = self._tallies[slot] = Tally(rules, steering, tokens[prompt_length:])
            self._write(slot, set(tokens), tally.shifts(len(tokens)))

    def note(self, slot: int, token: int, length: int) -> None:
        """The slot's sequence has got this token, and now has this length."""
        if tally := self._tallies[slot]:
            tally.counts[token] += 1
            self._write(slot, [token], tally.shifts(length, [token]))

    def pick(self, logits: Tensor, picks: Sequence[Pick | None]) -> Exception | None:
        """Queues the choice. A row with None, or with no pick, is idle. Gives the error if odds find no memory."""
        self._flush()
        records, targets, masks = [], [], 0
        for row in picks:
            if row is None:
                records.append(_IDLE)
                targets.append(0)
                continue
            place, rules = self._slots + len(row.drafts) - 1 if row.drafts else row.slot, row.rules
            tally = self._tallies[row.slot]
            if tally and row.drafts:
                for table in self._tables.marks, self._tables.shifts:
                    table[place].copy_(table[row.slot])
                self._write(place, row.drafts, tally.shifts(row.position, row.drafts, row.drafts))
            if row.mask is not None:
                first = self._rules_bytes + masks * self._mask_bytes
                self._bytes[first : first + self._mask_bytes] = row.mask[: self._mask_bytes]
                masks += 1
            floats = rules.penalty, 1 / rules.temperature, rules.top_p, rules.min_p
            choice = min(rules.top_k, self._vocabulary), rules.draws, max(rules.seed, 0), row.position
            tables = place if tally else -1, -1 if row.mask is None else masks - 1
            records.append(_ROW_RULES.pack(*floats, *choice, *tables, place))
            targets.append(place)
        self._flush()
        self._bytes[: len(records) * _ROW_RULES.size] = b"".join(records)
        size = self._rules_bytes + masks * self._mask_bytes
        self._sent[:size].copy_(self._staged[:size], non_blocking=True)
        logits = logits[: len(picks)]
        devices.launch("sample_each", logits, self._tables, self._scratch, self._results)
        self._odds = ()
        try:
            if wanted := [row.likeliest for row in picks if row and row.likeliest is not None]:
                self._odds = queue_odds(logits, self.tokens[self._send(targets, torch.int64)], max(wanted))
        except (MemoryError, RuntimeError) as error:
            if not devices.is_out_of_memory(error):
                raise
            return error
        finally:
            self._on_host.mark(None)
        return None

    def read(self) -> tuple[list[int], list[Odds]]:
        """Waits for the last choice alone. A row whose logits are not finite has -1. Odds are for all rows or none."""
        tokens = self._on_host.read()
        return tokens, read_odds(self._odds) if self._odds else []

    def _write(self, place: int, seen: Iterable[int], shifts: Mapping[int, float]) -> None:
        first, count = place * self._vocabulary, self._vocabulary
        self._seen += [first + token for token in seen if 0 <= token < count]
        self._shifted.update({first + token: shift for token, shift in shifts.items() if 0 <= token < count})

    def _flush(self) -> None:
        seen, shifted, self._seen, self._shifted = self._seen, self._shifted, [], {}
        if seen or shifted:
            marked, places = self._send([*seen, *shifted], torch.int64).split([len(seen), len(shifted)])
            self._tables.marks.view(-1).index_fill_(0, marked, kernels.MARK_SEEN)
            self._tables.shifts.view(-1).index_copy_(0, places, self._send([*shifted.values()], torch.float32))

    def _send(self, values: Sequence[float], dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype, device="cpu").to(self._device, non_blocking=True)


def queue_odds(logits: Tensor, tokens: Tensor, likeliest: int) -> tuple[Tensor, ...]:
    """Of a token for each row. They are on the host once the stream has got this far."""
    logs = logits.log_softmax(-1, dtype=torch.float32)
    results = logs.gather(1, tokens[:, None])[:, 0], *logs.topk(min(likeliest, logs.shape[1]))
    return tuple(x.to("cpu", non_blocking=True) for x in results)


def read_odds(queued: tuple[Tensor, ...]) -> list[Odds]:
    rows = zip(*(x.tolist() for x in queued), strict=True)
    return [Odds(own, list(zip(tokens, values, strict=True))) for own, values, tokens in rows]


def odds_of(logits: Tensor, tokens: Sequence[int], likeliest: int) -> list[Odds]:
    """It waits for the device."""
    queued = queue_odds(logits, torch.tensor(tokens, dtype=torch.int64, device=logits.device), likeliest)
    if not logits.is_cpu:
        torch.get_device_module(logits.device).current_stream(logits.device).synchronize()
    return read_odds(queued)
