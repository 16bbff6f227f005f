"""Calls that launch the kernels of low-bit experts. Nothing here may read a result."""

import torch

from tests.support import FLOATS
from xpu_ops.ops.matmul import Weights
from xpu_ops.runtime import devices

CODINGS = (4, False), (4, True), (5, False), (6, False), (8, False)  # the bits, and whether there is a table


def coded(rows, length, bits, has_table):
    codes = torch.zeros(*rows, length * bits // 8, dtype=torch.uint8)
    scales = torch.ones(*rows, length // (16 if bits == 6 else 32)).half()
    return Weights(codes, scales, bits=bits, table=torch.ones(16).half() if has_table else None)


def everything(device):
    matrix = coded((2, 4), 64, 4, False)
    experts, starts = torch.tensor([1]), torch.tensor([0, 0, 1], dtype=torch.int32)
    for dtype in FLOATS:
        band = torch.empty(2, 3, 64, dtype=dtype)
        devices.launch("dequantize_experts", *matrix[:4], experts, starts, band, 4, None, 1)
