"""Calls that between them launch every shipped kernel. Nothing here may read a result."""

import itertools
from functools import partial

import torch

import xpu_ops
from tests.dry_run import kernels_calls, recurrent_calls, weights_calls
from tests.dry_run.weights_calls import CODINGS, coded
from tests.support import CPU, FLOATS
from xpu_ops.decode.fuse.records import Afterwards, RowNorm
from xpu_ops.decode.picker import Pick, Picker
from xpu_ops.decode.sampler import Progress, Rules, Sampler
from xpu_ops.ops.attention import KvCache, Projections, Scoring, partials_shape
from xpu_ops.ops.low_bit import low_bit_embedding
from xpu_ops.ops.matmul import FusedNorm, Weights, matmul
from xpu_ops.ops.recurrent import DeltaInputs, Filter
from xpu_ops.ops.rope import rotate
from xpu_ops.ops.tokens import Tokens
from xpu_ops.runtime import devices
from xpu_ops.tools.formulas import as_list

WIDE, NARROW = 64, 38  # lengths that packs divide, and do not


def both_ways(function, *inputs):
    leaves = [x.requires_grad_() for x in inputs]
    outputs = as_list(function(*leaves))
    torch.autograd.grad(outputs, leaves, [torch.ones_like(y) for y in outputs])


def rope():
    def heads(dtype, dim):
        return [torch.ones(1, count, 3, dim, dtype=dtype) for count in (2, 1)]

    fp32, positions = torch.float32, torch.arange(3)[None]
    for dtype, dim in itertools.product(FLOATS, (WIDE, NARROW)):
        types = {(dtype, dtype, dtype), (dtype, fp32, dtype), (dtype, fp32, fp32), (fp32, fp32, dtype)}
        for (source, table, result), layout in itertools.product(types, ("half", "interleaved", "deinterleave")):
            cos = torch.ones(3, dim // 2, dtype=table)
            both_ways(partial(rotate, cos=cos, sin=cos, layout=layout, dtype=result), *heads(source, dim))
        for family in "llama", "gptj":
            computed = partial(xpu_ops.apply_fast_rope_embedding, position_ids=positions, model_family=family)
            both_ways(computed, *heads(dtype, dim))


def rms_norm():
    for dtype, length, form in itertools.product(FLOATS, (WIDE, NARROW, 40000, 40001), ("llama", "olmo")):
        for weight in {dtype, torch.float32}:
            inputs = torch.ones(2, length, dtype=dtype), torch.ones(length, dtype=weight)
            both_ways(partial(xpu_ops.rms_norm, eps=1e-6, form=form), *inputs)


def glu():
    for dtype, length, activation in itertools.product(FLOATS, (WIDE, NARROW), ("silu", "gelu", "gelu_tanh")):
        both_ways(partial(xpu_ops.glu, activation=activation), *(torch.ones(2, length, dtype=dtype) for _ in range(2)))


def embedding(dtypes=FLOATS):
    ids = torch.zeros(5000, dtype=torch.int64)  # enough for the sort to merge
    for dtype, length in itertools.product(dtypes, (WIDE, NARROW + 1)):
        both_ways(partial(xpu_ops.embedding, ids), torch.ones(4, length, dtype=dtype))


def tvd():
    options = itertools.product(FLOATS, FLOATS, (WIDE, NARROW), ("sum", "none"), (False, True), (0, 1))
    for p, q, length, reduction, from_logits, shift in options:
        loss = partial(xpu_ops.tvd_loss, reduction=reduction, from_logits=from_logits)
        inputs = [torch.ones(2 * length + shift, dtype=dtype)[shift:].view(2, length) for dtype in (p, q)]
        outputs = loss(*(x.requires_grad_() for x in inputs))
        grad = outputs.new_ones(outputs.numel() + shift)[shift:].view(outputs.shape)
        torch.autograd.grad(outputs, inputs, grad)


def dequantize():
    for dtype, coding in itertools.product(FLOATS, CODINGS):
        matrix = coded((4,), 2 * WIDE, *coding)
        low_bit_embedding(torch.tensor([1]), *matrix[:4], matrix.bits, dtype, matrix.table)


def matmuls():
    for dtype, rows, length, coding in itertools.product(FLOATS, (1, 2, 5), (2 * WIDE, 1 << 16), (None, *CODINGS)):
        x, y = torch.ones(rows, length, dtype=dtype), torch.empty(rows, 8, dtype=dtype)
        matrix = coded((8,), length, *coding) if coding else Weights(torch.ones(8, length, dtype=dtype))
        matmul(devices.launch, x, [matrix], y)


def attention():
    zero = torch.zeros(1, dtype=torch.int32)
    for dtype, features, heads in itertools.product(FLOATS, (256, NARROW), (1, 8)):
        q, y = torch.ones(2, 1, heads, features, dtype=dtype)
        kv, new = KvCache(torch.ones(2, 1, 9, features, dtype=dtype), zero), Projections(q[:, :1], q[:, :1])
        partials = torch.empty(partials_shape(1, heads, features))
        devices.launch("attention", q, y.flatten(1), Tokens(zero, zero), new, kv, None, Scoring(1.0), partials)


def rowwise():
    for dtype in FLOATS:
        x, y = torch.ones(2, 2, 1, WIDE, dtype=dtype)
        devices.launch("rowwise", x, y, RowNorm(FusedNorm(None, 1e-6)), Afterwards())


def row_program():
    zero, program = torch.zeros(1, dtype=torch.int32), torch.zeros(1, 24, dtype=torch.int32)  # it loads nothing
    devices.launch("row_program", torch.empty(1, 1), program, Tokens(zero, zero), zero, (torch.ones(1, 1),))


def recurrent_steps():
    zero = torch.zeros(1, dtype=torch.int32)
    for dtype in FLOATS:
        x, y = torch.ones(2, 1, 32, dtype=dtype)
        windows, matrices, gate = x.new_zeros(1, 2, 32, 4), torch.zeros(1, 2, 1, 32, 32), x[:, :1]
        devices.launch("short_conv", x, y, Tokens(zero, zero), Filter(x.new_ones(32, 4)), windows)
        inputs = DeltaInputs(x[None], x[None], gate, gate, True)
        devices.launch("delta_rule_step", x[None], y, Tokens(zero, zero), inputs, matrices)


def sample():
    for dtype, draws in itertools.product(FLOATS, (False, True)):
        sampler = Sampler(torch.zeros(2, dtype=torch.int64), torch.zeros(2, dtype=torch.int32), 1000)
        sampler.begin(Rules(draws=draws), torch.zeros(2, 1, dtype=torch.int64))
        sampler.choose(torch.ones(2, 1000, dtype=dtype), 1, Progress(1), None)
        picks = [Pick(0, Rules(draws=draws, seed=1), 1, mask=bytes(128)), None]
        Picker(2, 0, 1000, CPU).pick(torch.ones(2, 1000, dtype=dtype), picks)


def everything(device):
    rope(), rms_norm(), glu(), tvd(), dequantize(), matmuls(), attention(), rowwise(), row_program(), sample()
    recurrent_steps(), recurrent_calls.everything(CPU)
    kernels_calls.everything(device), weights_calls.everything(device)
    if device.has_matrix_units:
        kernels_calls.on_matrix_units()
    embedding((*FLOATS, torch.float64) if device.has_fp64 else FLOATS)
    device.is_gpu = False  # a GPU seldom or never takes these ops' narrow kernels, but they are shipped
    try:
        dequantize(), matmuls()
    finally:
        device.is_gpu = True
