"""Turns tokens into text as they come, and ends the text at a stop string."""

from collections.abc import Sequence
from typing import Any

_CONTEXT = 4  # tokens of a prompt, which decide whether its continuation starts with a space


class Detokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self.backend = tokenizer.backend_tokenizer if tokenizer.is_fast else _backend_for(tokenizer)
        added = tokenizer.added_tokens_decoder.items()
        self.special: dict[int, str] = {number: token.content for number, token in added if token.special}


class TextStream:
    """A character that takes several tokens comes with the last. Special tokens are left out, but for those `shown`."""

    _held: list[int]

    def __init__(self, detokenizer: Detokenizer, prompt: Sequence[int] = (), shown: Sequence[int] = ()) -> None:
        self._backend, self._special, self._shown = detokenizer.backend, detokenizer.special, shown
        self._restart()
        for token in prompt[-_CONTEXT:]:
            self.add(token)
        if self._held:
            self._restart()

    def add(self, token: int) -> str:
        if token in self._special and token not in self._shown:
            return ""
        self._held.append(token)
        try:
            text = self._stream.step(self._backend, token)
        except Exception:  # its only type. Byte tokens that form no character have spoilt those before them.
            text = self.flush()
            self._stream.step(self._backend, token)  # or the next one would lose its space, as a text's first does
        if text is not None:
            self._held = []
        return text or ""

    def flush(self) -> str:
        """What has been held back, with U+FFFD for a character that is not whole."""
        text = str(self._backend.decode(self._held, skip_special_tokens=False))
        self._restart()
        return text

    def _restart(self) -> None:
        from tokenizers.decoders import DecodeStream

        self._stream, self._held = DecodeStream(skip_special_tokens=False), []


class StopStrings:
    """Holds back the end of the text while it may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self.has_stopped = stops, "", False

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        if self.has_stopped:
            return ""
        text = self._held + text
        if places := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self._held, self.has_stopped = "", True
            return text[: min(places)]
        starts = (n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self._stops))
        cut = next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _backend_for(tokenizer: Any) -> Any:
    """`DecodeStream` takes no tokenizer that is written in Python, but it takes a decoder that is."""
    from tokenizers import Tokenizer, decoders, models

    class Decoder:
        def decode_chain(self, numbers: list[str]) -> list[str]:
            return [tokenizer.decode(list(map(int, numbers)), clean_up_tokenization_spaces=False)]

    backend = Tokenizer(models.WordLevel({str(number): number for number in range(len(tokenizer))}, "0"))
    backend.decoder = decoders.Decoder.custom(Decoder())
    return backend
