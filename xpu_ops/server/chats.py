"""/v1/chat/completions."""

from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

from .answers import CONTENT, ToolCall
from .choices import ChoicesWriter
from .conversations import chat_exchange
from .exchange import Piece
from .orders import Served
from .schemas import ChatFields, read_body


class ChatWriter(ChoicesWriter):
    def __init__(self, served: Served, body: bytes) -> None:
        fields = read_body(ChatFields, body)
        super().__init__(chat_exchange(served, fields), fields, "chatcmpl")
        self._calls = [0] * fields.n

    async def whole(self) -> dict[str, Any]:
        pieces = await self._joined()
        return self._response("chat.completion", await self.exchange.aside(lambda: list(map(self._message, pieces))))

    async def events(self) -> AsyncIterator[dict[str, Any]]:
        kind, unfinished = "chat.completion.chunk", set(range(len(self._calls)))
        for choice in unfinished:
            yield self._chunk(kind, {"index": choice, "delta": {"role": "assistant"}, "finish_reason": None})
        async for piece in self.exchange.pieces():
            if piece.parts or piece.scored:
                yield self._chunk(kind, self._choice(piece, "delta", self._delta(piece), None))
            if piece.finish:
                last = {"index": piece.choice, "delta": {}, "finish_reason": piece.finish}
                yield self._last_chunk(kind, last, unfinished)
        if self._has_usage:
            yield self._response(kind, [])

    def _message(self, piece: Piece) -> dict[str, Any]:
        message = self._delta(piece)
        message = {"role": "assistant", CONTENT: None if "tool_calls" in message else "", **message}
        return self._choice(piece, "message", message, piece.finish)

    def _delta(self, piece: Piece) -> dict[str, Any]:
        texts, calls = defaultdict(list), []
        for part in piece.parts:
            if isinstance(part, ToolCall):
                call = {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.arguments}}
                calls.append(call | {"index": self._calls[piece.choice]} if self.streams else call)
                self._calls[piece.choice] += 1
            else:
                texts[part[0]].append(part[1])
        return {field: "".join(own) for field, own in texts.items()} | ({"tool_calls": calls} if calls else {})

    def _choice(self, piece: Piece, name: str, message: dict[str, Any], finish: str | None) -> dict[str, Any]:
        logprobs = (
            {"content": self.exchange.logprobs(piece.scored), "refusal": None} if self.exchange.is_scored else None
        )
        return {"index": piece.choice, name: message, "logprobs": logprobs, "finish_reason": finish}
