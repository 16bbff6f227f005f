"""The ids of a call's sequences so far."""

import torch
from torch import Tensor


class Text:
    """Joining a token to the ids takes a launch, so that is put off until someone reads them."""

    def __init__(self, prompt: Tensor) -> None:
        self.length = prompt.shape[1]
        self._ids = prompt
        self._unjoined: list[list[int]] = []
        self._newest: Tensor | None = None

    def add(self, tokens: Tensor, last_tokens: list[int]) -> None:
        """`tokens` hold their values until the next call. `last_tokens` are the values that the last call's had."""
        if self._newest is not None:
            self._unjoined.append(last_tokens)
        self._newest = tokens
        self.length += 1

    @property
    def ids(self) -> Tensor:
        if self._newest is not None:
            earlier = [torch.tensor(self._unjoined, device=self._ids.device).T] if self._unjoined else []
            self._ids = torch.cat([self._ids, *earlier, self._newest[:, None]], -1)
            self._unjoined, self._newest = [], None
        return self._ids
