"""What the responses of chats and of completions have in common."""

import secrets
import time
from typing import Any

from .errors import RequestError
from .exchange import Exchange, Piece
from .schemas import CommonFields


class ChoicesWriter:
    def __init__(self, exchange: Exchange, fields: CommonFields, prefix: str) -> None:
        self.exchange, self.streams, self._has_usage = exchange, fields.stream, fields.stream_options.include_usage
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head["model"] = exchange.served.name

    def failure(self, error: RequestError) -> dict[str, Any]:
        return error.body()

    def _response(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {**self._head, "object": kind, "choices": choices, "usage": self.exchange.usage()}

    def _chunk(self, kind: str, choice: dict[str, Any]) -> dict[str, Any]:
        return {**self._head, "object": kind, "choices": [choice], **({"usage": None} if self._has_usage else {})}

    def _last_chunk(self, kind: str, choice: dict[str, Any], unfinished: set[int]) -> dict[str, Any]:
        """Of a choice. Unless the usage gets a chunk of its own, the last choice's has it."""
        unfinished.remove(choice["index"])
        return self._chunk(kind, choice) if unfinished or self._has_usage else self._response(kind, [choice])

    async def _joined(self) -> list[Piece]:
        """One piece for each choice."""
        joined = [Piece(choice, [], [], "") for choice in range(len(self.exchange.orders))]
        async for choice, parts, scored, finish in self.exchange.pieces():
            joined[choice].parts.extend(parts)
            joined[choice].scored.extend(scored)
            joined[choice] = joined[choice]._replace(finish=finish)
        return joined
