"""Hands a request's jobs to the engine, and gives their answers piece by piece on the event loop."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple, TypeVar

from ..decode.picker import Odds
from ..engine.jobs import Update
from .answers import Part
from .orders import Order, Served

Result = TypeVar("Result")
_LEAST_LOGPROB = -9999.0  # as OpenAI writes an impossible token's: JSON has no infinity


class Piece(NamedTuple):
    """What a token, or the end, adds to one choice."""

    choice: int
    parts: list[Part]
    scored: list[tuple[int, Odds]]
    finish: str
    """In a choice's last piece: "stop", "length" or "tool_calls"."""


class Courier:
    """Carries updates from the engine's thread. It wakes the loop once for all that arrive while the loop is busy."""

    def __init__(self) -> None:
        self._loop, self._is_awake = asyncio.get_running_loop(), False
        self._letters: deque[tuple[asyncio.Queue[tuple[int, Update]], int, Update]] = deque()

    def post(self, inbox: "asyncio.Queue[tuple[int, Update]]", choice: int, update: Update) -> None:
        self._letters.append((inbox, choice, update))
        if not self._is_awake:
            self._is_awake = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody waits
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_awake = False
        while self._letters:
            inbox, choice, update = self._letters.popleft()
            inbox.put_nowait((choice, update))


class Exchange:
    """`n` of the orders in a row share a prompt."""

    def __init__(self, served: Served, orders: list[Order], n: int) -> None:
        self.served, self.orders, self._n = served, orders, n
        self._inbox: asyncio.Queue[tuple[int, Update]] = asyncio.Queue()
        self._tokens = self._reasoning = 0
        self.is_scored = orders[0].job.likeliest is not None

    async def aside(self, work: Callable[[], Result]) -> Result:
        """Writing out many logprobs takes seconds, in which the loop must serve the other streams."""
        return await asyncio.to_thread(work) if self.is_scored else work()

    def start(self, courier: Courier) -> None:
        for choice, order in enumerate(self.orders):
            order.job.listener = functools.partial(courier.post, self._inbox, choice)
            self.served.service.submit(order.job)

    def cancel(self) -> None:
        for order in self.orders:
            order.job.is_cancelled = True

    async def pieces(self) -> AsyncIterator[Piece]:
        """Raises what a job has failed with."""
        unfinished = set(range(len(self.orders)))
        while unfinished:
            choice, update = await self._inbox.get()
            if choice in unfinished:
                piece = self._piece(choice, update)
                if piece.finish:
                    unfinished.remove(choice)
                yield piece

    def usage(self) -> dict[str, Any]:
        firsts = [order.job for order in self.orders[:: self._n]]
        prompt = sum(len(job.prompt) for job in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._tokens,
            "total_tokens": prompt + self._tokens,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached for job in firsts)},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning},
        }

    def logprob(self, token: int, value: float) -> dict[str, Any]:
        data = self.served.grammars.bytes_of(token)
        return {"token": data.decode(errors="replace"), "logprob": max(_LEAST_LOGPROB, value), "bytes": list(data)}

    def logprobs(self, scored: list[tuple[int, Odds]]) -> list[dict[str, Any]]:
        return [
            self.logprob(token, odds.own) | {"top_logprobs": [self.logprob(*other) for other in odds.likeliest]}
            for token, odds in scored
        ]

    def _piece(self, choice: int, update: Update) -> Piece:
        (job, stream, answer), (token, odds, finish, error) = self.orders[choice], update
        if error:
            raise error
        parts, scored = [], []
        self._tokens += token is not None
        if token is not None and token not in job.rules.stops:
            parts, scored = answer.add(stream.add(token)), [(token, odds)] if odds else []
            self._reasoning += answer.is_reasoning
        if finish and not answer.is_over:
            rest = stream.flush()
            parts += answer.add(rest.rstrip("\ufffd") if finish == "length" else rest)
        if answer.is_over:
            job.is_cancelled, finish = True, "stop"
        if finish:
            parts += answer.end(finish == "length")
        return Piece(choice, parts, scored, "tool_calls" if finish == "stop" and answer.calls else finish)
