"""What `bench` times and `check` checks. A new op adds one function and its lines in WORKLOADS."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import xpu_ops

from .. import formulas

EPS = 1e-5


@dataclass(frozen=True)
class Contest:
    """Each contender is a function of `inputs` and then `constants`, which get no gradient."""

    inputs: list[Tensor]
    constants: list[Tensor]
    ours: Callable[..., Any]
    eager: Callable[..., Any]
    liger: Callable[[], Callable[..., Any]] | None  # imports it
    # The least traffic: each tensor read once and each result written once.
    forward_bytes: int
    backward_bytes: int
    built_in: Callable[..., Any] | None = None  # torch's own op, where `eager` is a model's formula instead
    unfused: Callable[..., Any] | None = None  # torch's matmuls, and then our op on their results
    reference: Callable[..., Any] | None = None  # `eager` in less memory, for the check in fp32
    liger_computes: str = ""  # where Liger has only a related op


@dataclass(frozen=True)
class Workload:
    op: str
    variant: str
    make: Callable[..., Contest]  # from (rows, device, dtype)
    rows: int  # on a GPU
    cpu_rows: int  # still far more than any cache holds
    passes: str = "forward"  # or "backward", or "both"
    dtype: torch.dtype = torch.bfloat16
    has_matmuls: bool = False  # which bound its time, as its bytes do not

    @property
    def title(self) -> str:
        passes = {"forward": "", "backward": "backward", "both": "forward and backward"}[self.passes]
        return ", ".join(filter(None, (self.op, self.variant, passes)))


def _liger(name: str) -> Any:
    return getattr(importlib.import_module("liger_kernel.transformers.functional"), name)


def _heads(rows: int, device: torch.device, dtype: torch.dtype, dim: int) -> list[Tensor]:
    """32 + 8 heads, transposed as attention has them."""
    return [torch.randn(1, rows, heads, dim, device=device, dtype=dtype).transpose(1, 2) for heads in (32, 8)]


def _rope_job(heads: list[Tensor], constants: list[Tensor], ours: Any, eager: Any, liger: Any = None) -> Contest:
    moved = 2 * sum(x.nbytes for x in heads) + sum(x.nbytes for x in constants)
    return Contest(heads, constants, ours, lambda q, k, *rest: (eager(q, *rest), eager(k, *rest)), liger, moved, moved)


def llama_rope(rows: int, device: torch.device, dtype: torch.dtype, dim: int = 128) -> Contest:
    tables = [table.repeat(1, 1, 2) for table in xpu_ops.rope_tables(rows, dim, device=device, dtype=dtype)]
    heads, liger = _heads(rows, device, dtype, dim), partial(_liger, "liger_rope")
    return _rope_job(heads, tables, xpu_ops.apply_rotary_pos_emb, formulas.rotate_full_width, liger)


def table_rope(rows: int, device: torch.device, dtype: torch.dtype, layout: str, rotary: int) -> Contest:
    tables = list(xpu_ops.rope_tables(rows, rotary, device=device, dtype=dtype))
    ours, eager = partial(xpu_ops.rope, layout=layout), partial(formulas.rope, layout=layout)
    return _rope_job(_heads(rows, device, dtype, 128), tables, ours, eager)


def computed_rope(rows: int, device: torch.device, dtype: torch.dtype) -> Contest:
    frequencies = (1.0 / 10000.0 ** (torch.arange(0, 128, 2) / 128)).to(device)

    def eager(x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, :, None].float() * frequencies.to(x.device)
        return formulas.rope(x, angles.cos().to(x.dtype), angles.sin().to(x.dtype))

    positions = torch.arange(rows, device=device)[None]
    return _rope_job(_heads(rows, device, dtype, 128), [positions], xpu_ops.apply_fast_rope_embedding, eager)


def _torch_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def _liger_norm(name: str) -> Callable[..., Any]:
    return partial(_liger(name), eps=EPS)


def rms_norm(rows: int, device: torch.device, dtype: torch.dtype) -> Contest:
    x, weight = (torch.randn(shape, device=device, dtype=dtype) for shape in ((rows, 4096), (4096,)))
    ours, eager = partial(xpu_ops.rms_norm, eps=EPS), partial(formulas.rms_norm, eps=EPS)
    return Contest(
        [x, weight], [], ours, eager, partial(_liger_norm, "liger_rms_norm"), 2 * x.nbytes, 3 * x.nbytes, _torch_norm
    )


def add_rms_norm(rows: int, device: torch.device, dtype: torch.dtype) -> Contest:
    inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in ((rows, 4096), (rows, 4096), (4096,))]
    ours, eager = partial(xpu_ops.add_rms_norm, eps=EPS), partial(formulas.add_rms_norm, eps=EPS)
    moved = 4 * inputs[0].nbytes

    def built_in(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return _torch_norm(total, weight), total

    return Contest(inputs, [], ours, eager, partial(_liger_norm, "liger_fused_add_rms_norm"), moved, moved, built_in)


def glu(rows: int, device: torch.device, dtype: torch.dtype, activation: str = "silu") -> Contest:
    gate, up = (torch.randn(rows, 14336, device=device, dtype=dtype) for _ in range(2))
    ours, eager = partial(xpu_ops.glu, activation=activation), partial(formulas.glu, activation=activation)
    peer = {"silu": "liger_swiglu", "gelu_tanh": "liger_geglu"}.get(activation)
    return Contest([gate, up], [], ours, eager, partial(_liger, peer) if peer else None, 3 * up.nbytes, 5 * up.nbytes)


def embedding(rows: int, device: torch.device, dtype: torch.dtype, zipf: bool = False) -> Contest:
    vocabulary = max(1, 128256 * rows // 16384)
    weight = torch.randn(vocabulary, 4096, device=device, dtype=dtype)
    odds = 1 / (1 + torch.randperm(vocabulary)) if zipf else torch.ones(vocabulary)
    ids = torch.multinomial(odds, rows, replacement=True).to(device)

    def liger() -> Callable[..., Any]:
        return importlib.import_module("liger_kernel.ops.experimental.embedding").LigerEmbeddingFunction.apply

    ours, eager = (lambda weight, ids: xpu_ops.embedding(ids, weight)), (lambda weight, ids: F.embedding(ids, weight))
    looked_up = rows * weight[0].nbytes
    return Contest([weight], [ids], ours, eager, liger, 2 * looked_up, looked_up + weight.nbytes)


def tvd(rows: int, device: torch.device, dtype: torch.dtype) -> Contest:
    p, q = (torch.randn(rows, 32000, device=device).softmax(-1).to(dtype) for _ in range(2))
    return Contest(
        [p],
        [q],
        xpu_ops.tvd_loss,
        formulas.tvd,
        lambda: partial(_liger("liger_tvd"), reduction="batchmean"),
        2 * p.nbytes,
        p.nbytes,
    )


def tvd_from_logits(rows: int, device: torch.device, dtype: torch.dtype) -> Contest:
    p, q = (torch.randn(rows, 128256, device=device, dtype=dtype) for _ in range(2))
    ours, eager = partial(xpu_ops.tvd_loss, from_logits=True), partial(formulas.tvd, from_logits=True)
    return Contest([p], [q], ours, eager, None, 2 * p.nbytes, 3 * p.nbytes)


def linear_tvd(rows: int, device: torch.device, dtype: torch.dtype, is_frozen: bool = False) -> Contest:
    """The teacher's logits are the student's and about +-1, so that no rounding turns the sign of a difference."""
    vocabulary, width = max(2, 151936 * rows // 8192), 2048
    their_x, their_weight = (torch.randn(count, 2 * width, device=device, dtype=dtype) for count in (rows, vocabulary))
    their_weight.mul_(width**-0.5)[:, width:].mul_(0.05)
    their_x[:, -1], their_weight[0::2, -1], their_weight[1::2, -1] = 1, 1, -1
    tensors = [their_x[:, :width].contiguous(), their_weight[:, :width].contiguous(), their_x, their_weight]

    def unfused(x: Tensor, weight: Tensor, their_x: Tensor, their_weight: Tensor) -> Tensor:
        return xpu_ops.tvd_loss(F.linear(x, weight), F.linear(their_x, their_weight), from_logits=True)

    def reference(x: Tensor, weight: Tensor, their_x: Tensor, their_weight: Tensor) -> Tensor:
        total = partial(checkpoint, formulas.linear_tvd, reduction="sum", use_reentrant=False)
        pairs = zip(x.split(256), their_x.split(256), strict=True)
        return torch.stack([total(own, weight, theirs, their_weight) for own, theirs in pairs]).sum() / rows

    trained = 1 if is_frozen else 2
    return Contest(
        tensors[:trained],
        tensors[trained:],
        xpu_ops.linear_tvd_loss,
        formulas.linear_tvd,
        partial(_liger, "liger_fused_linear_jsd"),
        sum(x.nbytes for x in tensors),
        sum(x.nbytes for x in tensors[:trained]),
        unfused=unfused,
        reference=reference,
        liger_computes="the Jensen-Shannon divergence",
    )


WORKLOADS = (
    Workload("rope", "", llama_rope, 16384, 4096),
    Workload("rope", "", llama_rope, 16384, 4096, "backward"),
    Workload("rope", "interleaved", partial(table_rope, layout="interleaved", rotary=128), 16384, 4096),
    Workload("rope", "64 of 128", partial(table_rope, layout="half", rotary=64), 16384, 4096),
    *(Workload("rope", f"dim {dim}", partial(llama_rope, dim=dim), 16384, 8192) for dim in (64, 80, 96, 256)),
    Workload("rope", "no table", computed_rope, 16384, 4096),
    Workload("rope", "one token", llama_rope, 1, 1),
    Workload("rms_norm", "", rms_norm, 16384, 8192),
    Workload("rms_norm", "", rms_norm, 16384, 8192, "both"),
    Workload("rms_norm", "one token", rms_norm, 1, 1),
    Workload("add_rms_norm", "", add_rms_norm, 16384, 8192),
    Workload("add_rms_norm", "", add_rms_norm, 16384, 8192, "both"),
    Workload("glu", "", glu, 16384, 2048),
    Workload("glu", "", glu, 16384, 2048, "both"),
    Workload("glu", "gelu", partial(glu, activation="gelu"), 16384, 2048),
    Workload("glu", "gelu_tanh", partial(glu, activation="gelu_tanh"), 16384, 2048),
    Workload("embedding", "", embedding, 16384, 8192),
    Workload("embedding", "", embedding, 16384, 4096, "both"),
    Workload("embedding", "Zipf ids", partial(embedding, zipf=True), 16384, 4096, "both"),
    Workload("tvd", "", tvd, 4096, 1024, dtype=torch.float32),
    Workload("tvd", "", tvd, 4096, 1024, "both", torch.float32),
    Workload("tvd", "from logits", tvd_from_logits, 4096, 256, "both"),
    Workload("linear_tvd", "", linear_tvd, 8192, 64, "both", has_matmuls=True),
    Workload("linear_tvd", "frozen head", partial(linear_tvd, is_frozen=True), 8192, 64, "both", has_matmuls=True),
)
OPS = tuple(dict.fromkeys(workload.op for workload in WORKLOADS))
