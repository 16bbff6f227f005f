"""A traced step that keeps no weight alive, from which plans of other sizes can be made later."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .fuse import Fused
from .graph import mapped
from .steps import Constant


class _Weak(NamedTuple):
    storage: Any
    dtype: torch.dtype
    layout: tuple[Any, ...]

    def tensor(self) -> Tensor:
        if (storage := self.storage()) is None:
            raise ReferenceError("a weight of the traced step has gone")
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.layout)


class BorrowedStep:
    def __init__(self, fused: Fused) -> None:
        self._storages: list[Any] = []
        self._addresses: list[int] = []

        def weak(x: Tensor | Constant) -> _Weak | Constant:
            if isinstance(x, Constant):
                return x
            self._storages.append(weakref.ref(x.untyped_storage()))
            self._addresses.append(x.untyped_storage().data_ptr())
            return _Weak(self._storages[-1], x.dtype, (x.storage_offset(), x.shape, x.stride()))

        self._fused = fused._replace(steps=[mapped(step, (Tensor, Constant), weak) for step in fused.steps])

    def weights(self) -> list[Any] | None:
        """All the storages that it reads, if each is where it was. Whoever holds them may replay its plans."""
        storages = [reference() for reference in self._storages]
        return storages if [x is not None and x.data_ptr() for x in storages] == self._addresses else None

    def fused(self) -> Fused:
        return self._fused._replace(steps=[mapped(step, _Weak, _Weak.tensor) for step in self._fused.steps])
