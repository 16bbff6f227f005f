"""One layer's keys and values, with room for tokens to come."""

import torch
from torch import Tensor

_LEAST_GROWTH = 256  # tokens


def room_after(length: int) -> int:
    """How many tokens to make room for. In proportion to the length, so that copying stays linear in all."""
    return max(_LEAST_GROWTH, length // 8)


class LayerCache:
    """A copy of the last of `length` tokens, given as [rows, kv_heads, tokens, features], in one allocation."""

    def __init__(self, keys: Tensor, values: Tensor, length: int, room: int) -> None:
        batch_size, heads, tokens, head_dim = keys.shape
        self.first_token = length - tokens
        self.memory = keys.new_empty((2, batch_size, heads, tokens + room, head_dim))
        self.copies = torch.stack((keys, values), out=self.memory.narrow(3, 0, tokens)).unbind()

    def between(self, first: int, end: int) -> tuple[Tensor, ...]:
        """Views of the keys and the values of those tokens."""
        return self.memory.narrow(3, first - self.first_token, end - first).unbind()
