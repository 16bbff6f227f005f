"""A language model's head, in floats or low bits: its logits, and its gradients as sums in fp32."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .low_bit import Coding, Planes, dense_planes, dequantized_pieces, multiply, piece_bytes
from .operator import Launch

HEAD_TENSORS = ("weight", "bias", "scales", "zeros", "offsets", "order", "table")


class OutputHead(NamedTuple):
    """logits = softcap * tanh((x @ weight.T + bias) / softcap), in `dtype`. A `softcap` of 0 is none.

    With `bits`, `weight` holds the codes, and the planes are those of weights/form.py.
    """

    weight: Tensor
    bias: Tensor | None
    scales: Tensor | None
    zeros: Tensor | None
    offsets: Tensor | None
    order: Tensor | None
    table: Tensor | None
    dtype: torch.dtype
    bits: int
    softcap: float

    def logits(self, launch: Launch, x: Tensor, out: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.dtype).contiguous()
        if self.bits:
            planes, coding = self._stored()
            multiply(launch, x if self.order is None else x.index_select(1, self.order), planes, bias, coding, out)
        else:
            for part, piece in self._pieces(launch, x):
                if bias is None:
                    torch.mm(x, piece.T, out=out[:, part])
                else:
                    torch.addmm(bias[part], x, piece.T, out=out[:, part])
        return out.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else out

    def through_softcap(self, grad: Tensor, logits: Tensor) -> None:
        """Makes `grad` the gradient of the logits before the cap. It overwrites `logits`."""
        if self.softcap:
            torch.ops.aten.tanh_backward.grad_input(grad, logits.div_(self.softcap), grad_input=grad)

    def input_gradient(self, launch: Launch, grad: Tensor) -> Tensor:
        """grad @ weight, in fp32."""
        columns = self._stored()[1].columns(self.weight) if self.bits else self.weight.shape[1]
        total = grad.new_empty((len(grad), columns), dtype=torch.float32)
        for number, (part, piece) in enumerate(self._pieces(launch, grad)):
            add_product(total, grad[:, part], piece, is_first=number == 0)
        return total if self.order is None else total.index_select(1, self.order.argsort())

    def _stored(self) -> tuple[Planes, Coding]:
        return dense_planes(self.weight, self.scales, self.zeros, self.offsets), Coding(self.bits, self.table).dense()

    def _pieces(self, launch: Launch, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The matrix in `dtype`, with no copy of the whole."""
        if self.bits:
            return dequantized_pieces(launch, *self._stored(), like)
        if self.weight.dtype == self.dtype:
            return iter([(slice(None), self.weight)])
        return ((part, self.weight[part].to(self.dtype)) for part in row_slices(self.weight, like.element_size()))


def row_slices(matrix: Tensor, element_size: int) -> Iterator[slice]:
    """Of as many rows as a temporary tensor may have, in whole tiles for torch's matmul."""
    step = max(1, piece_bytes(matrix) // max(1, matrix.shape[1] * element_size * 128)) * 128
    return (slice(first, first + step) for first in range(0, len(matrix), step))


def add_product(total: Tensor, a: Tensor, b: Tensor, is_first: bool) -> None:
    """total += a @ b, where `total` is in fp32. The first product overwrites it."""
    beta = 0 if is_first else 1
    if a.dtype == torch.float32:
        total.addmm_(a, b, beta=beta)
    elif _has_wide_matmul(a.device):
        torch.addmm(total, a, b, out_dtype=torch.float32, beta=beta, out=total)
    else:
        for part in row_slices(total, total.element_size()):
            (total[part].copy_ if is_first else total[part].add_)(torch.mm(a[part], b))


@functools.cache
def _has_wide_matmul(device: torch.device) -> bool:
    """Whether this torch adds a 16-bit product to an fp32 matrix in one kernel there."""
    x, total = (torch.zeros(8, 8, dtype=dtype, device=device) for dtype in (torch.bfloat16, torch.float32))
    try:
        torch.addmm(total, x, x, out_dtype=torch.float32, out=total)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # NotImplementedError too
        return False
    return True
