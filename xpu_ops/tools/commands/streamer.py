"""Printing an answer as it comes. Importing this needs transformers."""

from typing import Any

from torch import Tensor
from transformers import TextStreamer

from ...hf.decoding.loop import HostStreamer


class AnswerStreamer(TextStreamer, HostStreamer):
    """Keeps the indentation of each line.

    Older releases of transformers decode each line as a new text, from whose start SentencePiece takes a space.
    """

    token_cache: list[int]

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)

    def put(self, value: Tensor) -> None:
        is_prompt, earlier = self.next_tokens_are_prompt, list(self.token_cache)
        super().put(value)
        if not is_prompt and len(self.token_cache) <= len(earlier):  # a line has ended
            tokens = [*earlier, *value.flatten().tolist()]
            last = next(token for token in reversed(tokens) if self._text([token]))
            self.token_cache, self.print_len = [last], len(self._text([last]))

    def _text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, **self.decode_kwargs))
