"""Chooses the next tokens on the device, and hands them to the host without stopping the queue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.checks import shape_error
from ..runtime import devices
from ..runtime.library import kernels
from .readback import Readback

MAX_VOCABULARY: int = kernels.MAX_VOCABULARY


@dataclass(frozen=True)
class Rules:
    """In the order in which they apply. The defaults do nothing."""

    penalty: float = 1.0
    stops: tuple[int, ...] = ()
    least_length: int = 0
    """No stop token is chosen for a sequence that is shorter."""
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    draws: bool = False
    """Otherwise the highest score wins."""
    spared: tuple[int, ...] = (0,)
    """The first tokens of the prompt, for each sequence or for all, that the penalty leaves out."""
    seed: int = -1
    """Unless it is negative, a draw follows from it and from the position, and torch's generator has no part."""

    @property
    def takes_noise(self) -> bool:
        return self.draws and self.seed < 0


class Progress(NamedTuple):
    cached: int
    """The tokens in the KV cache."""
    finished: int = 0
    """A bit for each sequence that gets `pad`, which is not negative."""
    pad: int = 0
    bans_stops: bool = False


# sycl/kernels/sample.cpp reads the fields of these records, and of the two above, by name.
class SamplerScratch(NamedTuple):
    scores: Tensor
    noise: Tensor | None
    marks: Tensor | None
    combs: Tensor
    writes_scores: bool


class SamplerResults(NamedTuple):
    tokens: Tensor
    host_tokens: int
    positions: Tensor | None


class Sampler:
    """It writes the ids and the positions of a batch's tokens, or of some: slots with other rules take another."""

    def __init__(self, tokens: Tensor, positions: Tensor, vocabulary: int) -> None:
        self.tokens, self.positions, self.vocabulary = tokens, positions, vocabulary
        batch_size, device = len(tokens), tokens.device
        self._scores, self._noise = torch.empty(2, batch_size, vocabulary, dtype=torch.float32, device=device)
        self._combs = torch.empty(batch_size, 3, -(-vocabulary // kernels.COMB_TEETH), dtype=torch.int32, device=device)
        self.stream: torch.Stream | None = None
        self._on_host = Readback(batch_size, device)
        self._given: list[int] | None = None
        self.rules = Rules()
        self._marks: Tensor | None = None

    @property
    def is_asynchronous(self) -> bool:
        return not self.tokens.is_cpu

    def another(self) -> "Sampler":
        """One of the same shape, that writes to no plan."""
        return Sampler(torch.zeros_like(self.tokens), torch.zeros_like(self.positions), self.vocabulary)

    def join_stream(self) -> None:
        """Goes on on the current stream, after whatever it left queued on another."""
        device = self.tokens.device
        if device.type != "cpu":
            stream = torch.get_device_module(device).current_stream(device)
            if self.stream is not None and stream != self.stream:
                stream.wait_stream(self.stream)
            self.stream = stream

    def begin(self, rules: Rules, prompt: Tensor) -> None:
        """Starts a sequence on the current stream."""
        device = self.tokens.device
        self.join_stream()
        self.rules, self._marks = rules, None
        if rules.penalty != 1 or rules.stops:
            batch_size, vocabulary = self._scores.shape
            marks = torch.zeros(batch_size, vocabulary + 1, dtype=torch.uint8, device=device)
            if rules.penalty != 1:  # spared tokens, and ids that have no logit, go to the spare column
                spared = torch.tensor(rules.spared, device=device)[:, None]
                ids = prompt.long().masked_fill(torch.arange(prompt.shape[1], device=device) < spared, vocabulary)
                marks.scatter_(1, ids.clamp(max=vocabulary), kernels.MARK_SEEN)
            for stop in rules.stops:
                if 0 <= stop < vocabulary:
                    marks[:, stop].bitwise_or_(kernels.MARK_STOP)
            self._marks = marks[:, :vocabulary].contiguous()

    def follow(self, leader: "Sampler", drafts: Sequence[int] = ()) -> None:
        """Takes over the rules and the past of the leader's one sequence. Row i has seen the first i drafts too."""
        self.rules, self.stream, self._marks = leader.rules, leader.stream, None
        if leader._marks is not None:
            self._marks = leader._marks.repeat(len(self.tokens), 1)
            for row, draft in enumerate(drafts if self.rules.penalty != 1 else (), 1):
                self._marks[row:, draft : draft + 1].bitwise_or_(kernels.MARK_SEEN)

    def accept(self, token: int, cached: int) -> None:
        """Does all that `choose` would for one sequence, whose token is known."""
        self.draw_noise()
        self.tokens.fill_(token)
        self.positions.fill_(cached)
        if self._marks is not None and self.rules.penalty != 1:
            self._marks[0, token].bitwise_or_(kernels.MARK_SEEN)
        self._given = [token]

    def set(self, tokens: Tensor, cached: int) -> None:
        """Takes tokens that were chosen elsewhere."""
        self.tokens.copy_(tokens)
        self.positions.fill_(cached)
        self._given = tokens.tolist()

    def choose(self, logits: Tensor, length: int, progress: Progress, scores: Tensor | None) -> None:
        """Queues the choice for sequences of `length`. `scores`, if given, gets the logits after the rules."""
        self.draw_noise()
        self.launch(logits, length, progress, scores)

    def draw_noise(self, generator: torch.Generator | None = None, row: int | None = None) -> None:
        """torch.multinomial draws the same numbers, so a seed gives its tokens and leaves the same random state."""
        if self.rules.takes_noise:
            noise = self._noise if row is None else self._noise[row : row + 1]
            noise.exponential_() if generator is None else noise.exponential_(generator=generator)

    def launch(self, logits: Tensor, length: int, progress: Progress, scores: Tensor | None) -> None:
        """`choose`, with the noise that was drawn last."""
        rules = self.rules
        if logits.shape != self._scores.shape:
            raise shape_error("sample", "scores", str(list(self._scores.shape)), logits)
        noise = self._noise if rules.takes_noise else None
        progress = progress._replace(bans_stops=True) if length < rules.least_length else progress
        work = SamplerScratch(
            self._scores if scores is None else scores, noise, self._marks, self._combs, scores is not None
        )
        results = SamplerResults(self.tokens, self._on_host.memory.data_ptr(), self.positions)
        devices.launch("sample", logits, rules, progress, work, results)
        self._on_host.mark(self.stream)
        self._given = None

    def read(self) -> list[int]:
        """Waits for the last choice, and for nothing that was queued after it."""
        if self._given is not None:
            return self._given
        if -1 in (tokens := self.read_unchecked()):
            raise RuntimeError("sample: expected scores to draw a token from, got a row with inf or nan, or all -inf")
        return tokens

    def read_unchecked(self) -> list[int]:
        """What the last launch chose, with -1 for a row that has nothing to draw from."""
        return self._on_host.read()


def random_state(device: torch.device) -> Tensor:
    """Of the device's default generator."""
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def generator_ahead(device: torch.device) -> torch.Generator:
    """It gives the numbers that the default one will give next, and leaves that one as it is."""
    return torch.Generator(device).set_state(random_state(device))
