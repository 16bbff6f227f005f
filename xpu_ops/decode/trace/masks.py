"""Reads a layer's window from the attention mask that a traced step gives it."""

import torch
from torch import Tensor

from .. import Unplannable


class Masks:
    """Two sequences of `length` tokens, with the new one. The second has padding, and a hole near its end."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.padding = torch.ones(2, length, dtype=torch.bool, device="cpu")
        self.padding[1, :3] = self.padding[1, -2] = False
        self._read: dict[int, tuple[int, Tensor]] = {}

    def window(self, mask: object) -> int:
        """The number of last tokens that `mask` shows, or 0 for all. It must hide nothing else but the padding."""
        if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.shape[0] != len(self.padding):
            raise Unplannable("its attention takes no mask for each sequence")
        address = mask.data_ptr()
        if address not in self._read:
            self._read[address] = self._window(mask), mask
        return self._read[address][0]

    def _window(self, mask: Tensor) -> int:
        if mask.shape[-1] == 1:  # cut to the traced cache's one key
            mask = mask.as_strided((*mask.shape[:-1], self.length), (*mask.stride()[:-1], 1))
        shown = mask
        if mask.dtype != torch.bool:
            shown = mask == 0
            if not (shown | (mask <= torch.finfo(mask.dtype).min)).all():
                raise Unplannable("it adds a bias to its attention scores")
        window = int(shown[0, 0, 0].sum())
        expected = self.padding.clone()
        expected[:, : self.length - window] = False
        if shown.shape[-1] != self.length or not torch.equal(shown, expected[:, None, None].expand(shown.shape)):
            raise Unplannable("its attention mask is more than padding and a window")
        return window % self.length
