"""Calls that launch the kernels of low-bit experts. Nothing here may read a result."""

import torch

from tests.support import FLOATS
from xpu_ops.runtime import devices


def everything(device):
    codes, scales = torch.zeros(2, 4, 32, dtype=torch.uint8), torch.ones(2, 4, 2, dtype=torch.float16)
    experts, starts = torch.tensor([1]), torch.tensor([0, 0, 1], dtype=torch.int32)
    for dtype in FLOATS:
        band = torch.empty(2, 3, 64, dtype=dtype)
        devices.launch("dequantize_experts", codes, scales, None, None, experts, starts, band, 4, 1)
