"""The clients of `bench serve`. This runs as a script, in a process of its own, so that the server keeps its own
interpreter. It reads its settings from standard input, and prints each figure as a line of JSON."""

import http.client
import itertools
import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

_ROUNDS, _FRAME, _MESSAGE, _SHORT_ANSWER = 3, 16, 32, 64  # the last three in tokens; the second is the template's
_ITEM = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "count": {"type": "integer", "minimum": 0, "maximum": 9999},
        "state": {"enum": ["open", "closed"]},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
    },
    "required": ["name", "count", "state", "tags"],
    "additionalProperties": False,
}
_FORMAT = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": _ITEM, "minItems": 200}}}


class Timed(NamedTuple):
    text: str
    tokens: int
    start: float
    times: list[float]
    """Of the chunks with text."""


class Clients:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._chance = settings, random.Random(0)
        self._words: dict[str, int] = settings["words"]

    def message(self, tokens: int) -> dict[str, str]:
        return {"role": "user", "content": "".join(self._chance.choices(list(self._words), k=max(tokens, 1)))}

    def ask(self, messages: list[Any] | None = None, until: Callable[[], bool] = bool, **fields: Any) -> Timed:
        own = self._settings
        body = {"messages": messages or [self.message(own["prompt"] - _FRAME)], "max_tokens": own["tokens"]}
        data = json.dumps(body | own["sampling"] | {"stream": True, "ignore_eos": True} | fields).encode()
        connection, start = http.client.HTTPConnection("127.0.0.1", own["port"]), time.perf_counter()
        texts, times, tokens = [], [], 0
        connection.request("POST", "/v1/chat/completions", data)
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read().decode())
        for line in response:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                if "error" in chunk:
                    raise RuntimeError(chunk["error"]["message"])
                if text := chunk["choices"][0]["delta"].get("content"):
                    texts.append(text)
                    times.append(time.perf_counter())
                tokens = chunk.get("usage", {}).get("completion_tokens", 0)
            if times and until():
                break
        connection.close()
        return Timed("".join(texts), tokens, start, times)

    def speed(self, count: int) -> dict[str, float]:
        with ThreadPoolExecutor(count) as pool:
            start = time.perf_counter()
            tokens = sum(answer.tokens for answer in pool.map(lambda _: self.ask(), range(count)))
            return {f"{count} client{'s' * (count > 1)}, tokens/s": tokens / (time.perf_counter() - start)}

    def turns(self) -> dict[str, float]:
        """A real model's answer comes back as the same tokens. The bias towards whole words sees to that here."""
        bias = dict.fromkeys(itertools.islice(self._words.values(), 16), 100)
        messages = [self.message(self._settings["long"])]
        first = self.ask(messages, max_tokens=min(_SHORT_ANSWER, self._settings["tokens"]), logit_bias=bias)
        turns = {"a first turn": first}
        # A template that drops the reasoning rewrites the answer, which must then be read again.
        for name, answer in ("a second turn", first.text), ("one with a rewritten answer", "." + first.text):
            later = [{"role": "assistant", "content": answer}, self.message(_MESSAGE)]
            turns[name] = self.ask(messages + later, max_tokens=1, logit_bias=bias)
        return {f"the first token of {name}, ms": 1e3 * (each.times[0] - each.start) for name, each in turns.items()}

    def pause(self) -> dict[str, float]:
        with ThreadPoolExecutor(1) as pool:
            long: list[Any] = []

            def has_ended() -> bool:
                if not long:
                    long.append(pool.submit(self.ask, [self.message(self._settings["long"])], max_tokens=1))
                return bool(long[0].done())

            times = self.ask(until=has_ended, max_tokens=self._settings["long"]).times
            long[0].result()
        pauses = [after - before for before, after in itertools.pairwise([*times, time.perf_counter()])]
        return {"the longest pause beside a long prompt, ms": 1e3 * max(pauses)}

    def schema(self) -> dict[str, float]:
        answers = {"a free token, ms": self.ask(), "a token under a schema, ms": self.ask(response_format=_FORMAT)}
        return {name: 1e3 * (x.times[-1] - x.times[0]) / (x.tokens - 1) for name, x in answers.items()}


def main() -> None:
    settings = json.load(sys.stdin)
    clients = Clients(settings)
    clients.ask(max_tokens=4)
    speeds = [lambda count=count: clients.speed(count) for count in dict.fromkeys((1, settings["clients"]))]
    for measure in (*speeds, clients.turns, clients.pause, clients.schema):
        rounds = [measure() for _ in range(_ROUNDS)]
        for name in rounds[0]:
            print(json.dumps([name, statistics.median(each[name] for each in rounds)]), flush=True)


if __name__ == "__main__":
    main()
