"""Calls that launch each kernel of the experts, the matrix units and the thin matmul. None may read a result."""

import itertools

import torch

from tests.dry_run.weights_calls import CODINGS, coded
from tests.support import FLOATS
from xpu_ops.ops.expert_matmul import Choice, ExpertGate, Router, Stack
from xpu_ops.ops.matmul import Weights
from xpu_ops.runtime import devices


def experts(dtypes=FLOATS, on_units=False):
    choice = Choice(torch.zeros(2, 2, dtype=torch.int32), torch.ones(2, 2))
    for dtype, coding in itertools.product(dtypes, ("dense", "transposed", *CODINGS)):
        weights = coded((3, 128), 128, *coding) if coding in CODINGS else Weights(torch.ones(3, 128, 128, dtype=dtype))
        x, h = torch.ones(2, 128, dtype=dtype), torch.ones(2, 2, 128, dtype=dtype)
        stack = Stack(weights, coding == "transposed")
        devices.launch(
            "experts_up", x, h, stack, choice, Router(x[:, :3]), ExpertGate("silu", False), None, (), on_units
        )
        devices.launch("experts_down", h, x, stack, choice, None, 1.0, None, on_units)


def on_matrix_units():
    experts((torch.bfloat16, torch.float16), on_units=True)


def thin_matmuls():
    for inputs, weights, length in itertools.product(FLOATS, FLOATS, (64, 38)):
        if inputs == weights or torch.float32 in (inputs, weights):
            x, matrix = torch.ones(1, length, dtype=inputs), Weights(torch.ones(4, length, dtype=weights))
            devices.launch("thin_matmul", x, torch.empty(1, 4), (matrix,), None)


def everything(device):
    experts(), thin_matmuls()
    device.is_gpu = False  # a GPU seldom takes the narrow kernels, but they are shipped
    try:
        experts()
    finally:
        device.is_gpu = True
