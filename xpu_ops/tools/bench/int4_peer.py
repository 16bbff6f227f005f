"""torch's own 4-bit matmul, which torchao and gpt-fast run, as a peer in `bench decode`."""

import torch
from torch import Tensor, nn

from ...hf.checkpoint.quantizing import dequantize
from ...runtime.private import int4_matmul
from ...weights.form import LowBitMatrix, LowBitStack, unpack
from ...weights.layers import LowBitLinear


class _Int4Linear(nn.Module):
    def __init__(self, matrix: LowBitMatrix, bias: Tensor | None) -> None:
        super().__init__()
        if any(plane is not None for plane in (matrix.zeros, matrix.offsets, matrix.order, matrix.table)):
            raise NotImplementedError("this peer takes symmetric groups in their order, with no table")
        pack, self.matmul = int4_matmul(matrix.codes.device.type)
        self.group_size, self.bias = matrix.group_size, bias
        self.codes = nn.Buffer(pack(unpack(matrix.codes, 4)))
        scales = matrix.scales.T.to(matrix.dtype)
        self.groups = nn.Buffer(torch.stack([scales, torch.zeros_like(scales)], -1))

    def forward(self, x: Tensor) -> Tensor:
        y = self.matmul(x.flatten(0, -2), self.codes, self.group_size, self.groups).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


def use_torch_int4(model: nn.Module) -> nn.Module:
    """The same codes and scales. torch has no such embedding or 8-bit matmul, so those go back to floating point."""
    if any(isinstance(module, LowBitStack) for module in model.modules()):
        raise NotImplementedError("torch has no 4-bit matmul for experts")
    for name, layer in list(model.named_modules()):
        if isinstance(layer, LowBitLinear) and layer.matrix.bits == 4:
            model.set_submodule(name, _Int4Linear(layer.matrix, layer.bias))
    return dequantize(model)
