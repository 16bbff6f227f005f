"""Calls that between them launch every kernel of the recurrent layers. Nothing here may read a result."""

import itertools

import torch

from tests.support import FLOATS
from xpu_ops.ops.glu import ACTIVATIONS
from xpu_ops.ops.recurrent import causal_conv, delta_rule


def everything(device):
    for dtype, activation in itertools.product(FLOATS, ("", *ACTIVATIONS)):
        x = torch.ones(1, 3, 4, dtype=dtype, device=device)
        causal_conv(x, x.new_ones(4, 4), None, activation)
    for dtype, (batch, dim) in itertools.product(FLOATS, [(1, 32), (1024, 32), (1, 19)]):
        x = torch.ones(batch, 3, 2, dim, dtype=dtype, device=device)
        gate = x.new_zeros(batch, 3, 2)
        delta_rule(x, x, x, gate, gate, None, True)
