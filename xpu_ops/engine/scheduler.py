"""Continuous batching: jobs join and leave between steps, and a prompt is read in chunks between the others' tokens.

A step is queued before the host has seen the tokens that it takes. The host then reads those, and works out the
stops, the penalties and the masks of the next choice while the device runs the step.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ..decode.picker import Odds, Pick, Picker, odds_of
from ..decode.state import room_after
from ..runtime import devices
from .jobs import Job, Update
from .prefixes import Passage, Prefixes, shared_length
from .runner import Runner
from .sizing import Sizes
from .solo import DraftSource, Solo

# Tokens of a chunk. On an H100 a forward costs its host about as much as 512 tokens of an 8B model cost the device.
_CHUNK_ALONE, _CHUNK_IN_COMPANY, _CHUNK_SCORED = 2048, 512, 128
_MOST_SCORES = 1 << 25  # a chunk's tokens times those that they attend to: torch's attention may hold as many a head
_REWRITTEN = 8  # tokens at a prompt's end that a chat template may write differently in the next turn
_WORTH_SAVING = 16  # tokens


@dataclass(eq=False)
class _Run:
    job: Job
    tokens: list[int]
    passage: Passage = field(default_factory=lambda: Passage([]))
    slot: int = -1
    marks: list[int] = field(default_factory=list)
    """The lengths still to come at which a checkpoint is due."""
    chunk: int = _CHUNK_ALONE
    is_reading: bool = True

    @property
    def end(self) -> int:
        """Its greatest length."""
        return len(self.job.prompt) + self.job.limit


class _Choice(NamedTuple):
    """One that is queued: the run of each row, or the one run that has drafts."""

    runs: list[_Run | None]
    drafts: list[int]


class Scheduler:
    def __init__(self, runner: Runner, picker: Picker, sizes: Sizes, drafts: DraftSource | None) -> None:
        self.runner, self.sizes, self.prefixes = runner, sizes, Prefixes(runner.arena, sizes)
        self._picker, self._drafts = picker, drafts
        self._waiting: deque[_Run] = deque()
        self._running: list[_Run] = []  # the oldest first
        self._choice: _Choice | None = None
        self._solo: Solo | None = None
        self._is_oldests_turn = False
        self.is_lost = False

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, job: Job) -> None:
        self._waiting.append(_Run(job, list(job.prompt)))

    def tick(self) -> None:
        try:
            self._drop_cancelled()
            self._admit()
            if reading := [run for run in self._running if run.is_reading]:
                # A short prompt does not wait for a long one, and a long one is not starved.
                self._is_oldests_turn = not self._is_oldests_turn
                shortest = min(reading, key=lambda run: len(run.tokens) - run.passage.read)
                self._read(reading[0] if self._is_oldests_turn else shortest)
            self._step()
        except Exception as error:  # in work that they share, after which no state can be trusted
            self._choice = None
            for run in list(self._running) or [self._waiting.popleft() for _ in range(bool(self._waiting))]:
                self._fail(run, error)
            self.prefixes.passages.clear()
            self.is_lost = devices.is_lost(self._picker.tokens.device)

    def _drop_cancelled(self) -> None:
        if any(run.job.is_cancelled for run in self._waiting):
            self._waiting = deque(run for run in self._waiting if not run.job.is_cancelled)
        if any(run.job.is_cancelled for run in self._running):
            self._collect()
            for run in [run for run in self._running if run.job.is_cancelled]:
                self._leave(run)

    def _admit(self) -> None:
        for run in list(self._waiting) if len(self._running) < self.sizes.slots else ():
            free = set(range(self.sizes.slots)) - {other.slot for other in self._running}
            if free and self._is_being_read(run):
                continue
            if not free or not self._open(run, min(free)):
                return

    def _is_being_read(self, run: _Run) -> bool:
        """Whether another job is about to have read much of its prompt, as with several answers to one request."""
        return any(
            shared_length(run.tokens, other.tokens) > max(other.passage.read, len(run.tokens) // 2, _WORTH_SAVING)
            for other in self._running
            if other.is_reading and not run.job.scores_prompt
        )

    def _open(self, run: _Run, slot: int) -> bool:
        job, length = run.job, len(run.tokens)
        is_new = length == len(job.prompt)
        capacity = min(length + room_after(length), run.end)
        if not (passage := self.prefixes.open(run.tokens, slot, capacity, not (job.scores_prompt and is_new))):
            return False
        if self._solo and self._solo.observer:  # it cannot do without the steps that it would miss
            self._end_solo()
        elif self._solo:
            self._solo.pause()
        self._waiting.remove(run)
        self._running.append(run)
        run.passage, run.slot, run.is_reading, run.marks = passage, slot, True, []
        passage.anchor, passage.mark = len(job.prompt) - _REWRITTEN, job.mark
        if is_new:
            job.cached, job.prompt_odds = passage.read, []
        for mark in sorted({job.mark, passage.anchor}) if self.runner.arena.checkpoint_bytes else ():
            if max([passage.read, *run.marks]) + _WORTH_SAVING <= mark < length:
                run.marks.append(mark)
        self._picker.begin(slot, job.rules, job.steering, run.tokens, len(job.prompt))
        return True

    def _read(self, run: _Run) -> None:
        self._collect()
        job, passage, past = run.job, run.passage, run.passage.read
        scores = job.scores_prompt and len(run.tokens) == len(job.prompt)
        is_alone = all(other.is_reading for other in self._running)
        most = _CHUNK_SCORED if scores else _CHUNK_ALONE if is_alone else _CHUNK_IN_COMPANY
        count = min(most, run.chunk, max(_MOST_SCORES // (past + most), 1))
        end = min([past + count, len(run.tokens), *run.marks])
        solo = self._solo_for(run) if self._drafts and self._drafts.observes else None
        try:
            logits = self.runner.read(run.slot, run.tokens[past:end], past, scores, solo.observer if solo else None)
        except Exception as error:
            # Only a forward is sure to have left the state as it was.
            is_intact = not solo and (scores or not self.runner.rule.takes(end - past, past))
            if is_intact and devices.is_out_of_memory(error) and end - past > 1:
                run.chunk = (end - past) // 2
            else:
                self._fail(run, error)
            return
        passage.read = end
        if run.marks[:1] == [end]:
            self.prefixes.checkpoint(passage)
            del run.marks[0]
        try:
            if scores and (following := run.tokens[past + 1 : end + 1]):
                job.prompt_odds += odds_of(logits[: len(following)], following, job.likeliest or 0)
        except Exception as error:
            return self._fail(run, error)
        if end == run.end:
            self._leave(run)
            job.listener(Update(finish="length"))
        elif end == len(run.tokens):
            run.is_reading = False
            self._choose(logits[-1:], [run], [])

    def _step(self) -> None:
        solo = None
        for run in self._running[:1]:
            # Only a drafter that observes is made before the first token, which would wait for it.
            has_begun = len(run.tokens) > len(run.job.prompt) or (self._drafts and self._drafts.observes)
            solo = self._solo_for(run) if has_begun and not run.is_reading else None
        drafts: list[int] = []
        if solo and solo.count:
            run = self._running[0]
            self._collect()
            drafts = solo.propose(run.end - len(run.tokens) - 1) if self._running else []
        for run in self._steppers():
            self._make_room(run, len(drafts) + 1)
        if not (runs := self._steppers()):
            return self._collect()
        reads = [run.passage.read for run in runs]
        if drafts:
            plan = self.runner.verify(runs[0].slot, [runs[0].tokens[-1], *drafts], reads[0])
        else:
            plan = self.runner.step([run.slot for run in runs], reads, self._picker.tokens)
        for run in runs:
            run.passage.read += 1
        self._collect()
        self._choose(plan.logits, runs, drafts)
        if drafts:
            self._collect()
        if solo and solo.observer and plan.hidden is not None:
            solo.observer.observe(plan.hidden[: runs[0].passage.read - reads[0]])

    def _steppers(self) -> list[_Run]:
        """Those that may need a token after the one that they have been given, or are about to be."""
        return [run for run in self._running if not run.is_reading and run.passage.read + 1 < run.end]

    def _make_room(self, run: _Run, count: int) -> None:
        """If the pool is full, the newest job goes back to the head of the queue, and later reads its text again."""
        passage = run.passage
        while run.slot >= 0 and passage.read + count > passage.capacity:
            if self.prefixes.grow(passage, min(passage.read + count + room_after(passage.read), run.end)):
                return
            if self._choice:
                self._collect()
            else:
                self._waiting.appendleft(newest := self._running[-1])
                self._leave(newest)

    def _choose(self, logits: Tensor, runs: list[_Run], drafts: list[int]) -> None:
        picks: list[Pick | None] = []
        for run in runs:
            job = run.job
            try:
                masks = job.constraint.masks(drafts) if job.constraint and run.slot >= 0 else [None] * (len(drafts) + 1)
            except Exception as error:
                self._fail(run, error)
            if run.slot < 0:
                picks.append(None)
                continue
            drafts = drafts[: len(masks) - 1]
            for ahead, mask in enumerate(masks):
                picks.append(Pick(run.slot, job.rules, len(run.tokens) + ahead, drafts[:ahead], mask, job.likeliest))
        if any(picks):
            if failure := self._picker.pick(logits, picks):
                for run in [run for run in runs if run.slot >= 0 and run.job.likeliest is not None]:
                    self._fail(run, failure)
            self._choice = _Choice([run if run.slot >= 0 else None for run in runs], drafts)

    def _collect(self) -> None:
        """Waits for the choice that is queued, and hands out its tokens."""
        if not self._choice:
            return
        (runs, drafts), self._choice = self._choice, None
        tokens, odds = self._picker.read()
        for row, run in enumerate(runs):
            if run is None:
                continue
            count = 1 + shared_length(tokens, drafts)
            for ahead in range(count):
                if run.slot >= 0:
                    run.passage.read += ahead > 0
                    self._accept(run, tokens[row + ahead], odds[row + ahead] if odds else None)
            if self._solo and self._solo.tokens is run.tokens and self._running == [run]:
                self._solo.follow(len(drafts))
            if count > 1 and run.slot >= 0:
                self._picker.tokens[run.slot].fill_(run.tokens[-1])

    def _accept(self, run: _Run, token: int, odds: Odds | None) -> None:
        job = run.job
        try:
            if token < 0:
                raise RuntimeError("no token can be chosen: the logits are not finite, or the rules ban them all")
            if job.constraint and token not in job.rules.stops:
                job.constraint.add(token)
        except Exception as error:
            return self._fail(run, error)
        run.tokens.append(token)
        self._picker.note(run.slot, token, len(run.tokens))
        finish = "stop" if token in job.rules.stops else "length" if len(run.tokens) == run.end else ""
        odds = None if odds is None or job.likeliest is None else Odds(odds.own, odds.likeliest[: job.likeliest])
        job.listener(Update(token, odds, finish))
        if finish:
            self._leave(run)

    def _solo_for(self, run: _Run) -> Solo | None:
        """The last one is kept through a short request beside its own, as making one reads the whole text."""
        if not self._drafts or self._running != [run]:
            return None
        if self._solo is None or self._solo.tokens is not run.tokens:
            self._end_solo()
            self._solo = Solo(self._drafts, run.tokens, run.job.rules, self.sizes.drafts)
        return self._solo

    def _end_solo(self) -> None:
        solo, self._solo = self._solo, None
        if solo:
            solo.close()

    def _leave(self, run: _Run) -> None:
        # The state after the last token of a prompt is kept too, where nothing was generated.
        self.prefixes.keep(run.passage, min(run.passage.read, len(run.tokens) - (not run.is_reading)))
        self._release(run)

    def _fail(self, run: _Run, error: Exception) -> None:
        self.prefixes.drop(run.passage)
        self._release(run)
        run.job.listener(Update(error=error))

    def _release(self, run: _Run) -> None:
        if self._solo and self._solo.tokens is run.tokens:
            self._end_solo()
        run.slot = -1
        if run in self._running:
            self._running.remove(run)
