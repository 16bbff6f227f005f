"""The fusion calls of `ipex.llm.functional` and `ipex.llm.modules`, with IPEX's signatures, on our kernels.

It neither needs nor imports IPEX.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .ops import rms_norm as _norm
from .ops.checks import INDICES, check_choice, check_integer, check_rows, check_tensor, shape_error
from .ops.glu import glu, glu_into
from .ops.rope import rope, rotate
from .ops.rope_frequencies import rope_tables

__all__ = [
    "RMSNorm",
    "RotaryEmbedding",
    "add_rms_norm",
    "gelu_mul",
    "rms_norm",
    "rotary_embedding",
    "rotary_embedding_batched",
    "silu_and_mul",
    "silu_mul",
]

_FORM = "olmo"  # IPEX rounds once, to the input's dtype


def rotary_embedding(
    query: Tensor,
    key: Tensor,
    sin: Tensor,
    cos: Tensor,
    rotary_dim: int,
    rotary_half: bool,
    position_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotates `query` and `key`, of shape [batch, seq, heads, dim] or [tokens, heads, dim], in place.

    Tables with a head axis are per token, as on IPEX's XPU back end, and `position_ids` is ignored. Others are as on
    its CPU back end: their rows are indexed by `position_ids`, where a single id is the first token's position.
    """
    op = "ipex.rotary_embedding"
    for name, tensor in (("query", query), ("sin", sin), ("cos", cos)):
        check_rows(op, name, tensor)
    _check_rotary_dim(op, rotary_dim, cos)
    if query.dim() not in (3, 4):
        raise shape_error(op, "query", "[batch, seq, heads, dim] or [tokens, heads, dim]", query)
    order, layout = "thd" if query.dim() == 3 else "bshd", "half" if rotary_half else "interleaved"

    has_head_axis = cos.dim() == 4 or (
        cos.dim() == 3 and (cos.shape[1] == 1 or cos.stride(1) == 0) and cos.shape[0] in (1, query.shape[-3])
    )
    if not has_head_axis:
        cos, sin = (table.reshape(-1, table.shape[-1])[:, : rotary_dim // 2] for table in (cos, sin))
        rope(query, key, cos, sin, **_placed(op, position_ids), layout=layout, order=order, inplace=True)
        return query, key
    for table in cos, sin:
        is_shared = table.dim() == cos.dim() and (table.shape[-2] == 1 or table.stride(-2) == 0)
        if not is_shared or table.shape[-1] not in (rotary_dim, rotary_dim // 2):
            raise shape_error(op, "tables", f"[..., seq, 1, {rotary_dim} or {rotary_dim // 2}]", table)
    cos, sin, full_width = cos[..., 0, :], sin[..., 0, :], cos.shape[-1] == rotary_dim
    return rotate(query, key, cos, sin, order=order, layout=layout, full_width=full_width, inplace=True, op=op)


def rotary_embedding_batched(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rot_dim: int,
    offsets: Tensor | None = None,
) -> None:
    """vLLM's call, in place. `query` and `key` are [*positions.shape, heads * head_size], or have the heads apart.

    A row of `cos_sin_cache` is rot_dim / 2 cosines, then as many sines. `offsets` adds to each token's position.
    """
    op = "ipex.rotary_embedding_batched"
    check_tensor(op, "positions", positions, INDICES)
    check_rows(op, "cos_sin_cache", cos_sin_cache)
    _check_rotary_dim(op, rot_dim, cos_sin_cache)
    if cos_sin_cache.dim() != 2 or cos_sin_cache.shape[1] != rot_dim:
        raise shape_error(op, "cos_sin_cache", f"[rows, {rot_dim}]", cos_sin_cache)
    if offsets is not None:
        check_tensor(op, "offsets", offsets, INDICES)
        if offsets.numel() != positions.numel():
            raise shape_error(op, "offsets", str(list(positions.shape)), offsets)
        positions = positions + offsets.reshape(positions.shape)

    def by_head(name: str, x: Tensor) -> Tensor:
        check_rows(op, name, x)
        return _split_heads(op, name, x, head_size) if x.dim() == positions.dim() + 1 else x

    rope(
        by_head("query", query),
        None if key is None else by_head("key", key),
        *cos_sin_cache.chunk(2, -1),
        positions=positions,
        layout="half" if is_neox else "interleaved",
        order="thd" if positions.dim() == 1 else "bshd",
        inplace=True,
    )


def rms_norm(hidden_states: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _norm.rms_norm(hidden_states, weight, eps, form=_FORM)


def add_rms_norm(
    residual: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, add_back: bool = False
) -> Tensor:
    """Normalises `x + residual`. With `add_back` the sum is left in `residual`."""
    if bias is not None:
        raise NotImplementedError("ipex.add_rms_norm: expected no bias, got one; add it to the result")
    if residual is None:
        return rms_norm(x, weight, eps)
    if add_back:
        return _norm.rms_norm_into_residual(x, residual, weight, eps, _FORM)
    return _norm.add_rms_norm(x, residual, weight, eps, form=_FORM)[0]


def silu_mul(x: Tensor, y: Tensor, out: Tensor | None = None) -> Tensor:
    return _gated(x, y, out, "silu")


def silu_and_mul(x: Tensor, out: Tensor | None = None) -> Tensor:
    """The first half of each row gates the second."""
    check_rows("ipex.silu_and_mul", "x", x)
    half, odd = divmod(x.shape[-1], 2)
    if odd:
        raise shape_error("ipex.silu_and_mul", "x", "[..., 2 n]", x)
    return _gated(x[..., :half], x[..., half:], out, "silu")


def gelu_mul(x: Tensor, y: Tensor, out: Tensor | None = None, approximate: str = "none") -> Tensor:
    check_choice("ipex.gelu_mul", "approximate", approximate, ("none", "tanh"))
    return _gated(x, y, out, "gelu_tanh" if approximate == "tanh" else "gelu")


class RMSNorm(nn.Module):
    apply_function = staticmethod(rms_norm)

    def __init__(self, hidden_size: int, eps: float = 1e-6, weight: Tensor | None = None) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size)) if weight is None else weight

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class RotaryEmbedding(nn.Module):
    """Holds its tables in fp32. `extra_rope_config` is a model's `rope_scaling`; `backbone` changes nothing."""

    apply_function = staticmethod(rotary_embedding)

    def __init__(
        self,
        max_position_embeddings: int,
        pos_embd_dim: int,
        base: float = 10000,
        backbone: str | None = None,
        extra_rope_config: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.max_position_embeddings, self.pos_embd_dim, self.base = max_position_embeddings, pos_embd_dim, base
        self.model_backbone, self.extra_rope_config = backbone, extra_rope_config
        self._tables: dict[tuple[torch.device, bool], tuple[Tensor, Tensor]] = {}

    def forward(
        self,
        x: Tensor,
        position_ids: Tensor,
        num_head: int,
        head_dim: int,
        offset: int,
        rotary_ndims: int,
        seq_len: int | None = None,
        num_concats: int | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        """Returns the rotated `x` as [batch, seq, heads, head_dim]; `offset` is 1 or rotary_ndims / 2.

        With `num_concats` of 2 or 3, `x` packs `num_head` query heads, the keys and the values, and each is returned.
        """
        op = "ipex.RotaryEmbedding"
        check_rows(op, "x", x)
        cos, sin = self._tables_for(x.device, seq_len or 0)
        _check_rotary_dim(op, rotary_ndims, cos)
        if offset not in (1, rotary_ndims // 2) or num_concats not in (None, 2, 3):
            raise ValueError(
                f"{op}: expected an offset of 1 or {rotary_ndims // 2} and num_concats of None, 2 or 3, "
                f"got {offset} and {num_concats}"
            )
        heads = x if x.dim() == 4 else _split_heads(op, "x", x, head_dim)
        parts: tuple[Tensor, ...] = (heads,)
        if num_concats:
            each, extra = divmod(heads.shape[-2] - num_head, num_concats - 1)
            if each <= 0 or extra:
                raise shape_error(op, "x", f"[batch, seq, ({num_head} + {num_concats - 1} n) * {head_dim}]", x)
            parts = heads.split([num_head, *[each] * (num_concats - 1)], -2)
        query, key = rope(
            parts[0],
            parts[1] if num_concats else None,
            *(table[:, : rotary_ndims // 2] for table in (cos, sin)),
            **_placed(op, position_ids),
            layout="interleaved" if offset == 1 else "half",
            order="bshd",
        )
        return query if key is None else (query, key, *(values.contiguous() for values in parts[2:]))

    def _tables_for(self, device: torch.device, seq_len: int) -> tuple[Tensor, Tensor]:
        parameters = {"max_position_embeddings": self.max_position_embeddings, **(self.extra_rope_config or {})}
        length, is_short = max(self.max_position_embeddings, seq_len), False
        if "long_factor" in parameters:  # Phi-3's scaling, whose older name is "su"
            parameters["rope_type"] = "longrope"
            trained = parameters.get("original_max_position_embeddings", length)
            if is_short := seq_len <= trained:
                length = trained
        held = self._tables.get((device, is_short))
        if held is None or len(held[0]) < length:
            length = max(length, 0 if held is None else 2 * len(held[0]))  # so that decoding on stays linear
            with torch.inference_mode(False):
                held = rope_tables(length, self.pos_embd_dim, self.base, rope_parameters=parameters, device=device)
            self._tables[device, is_short] = held
        return held


def _gated(x: Tensor, y: Tensor, out: Tensor | None, activation: str) -> Tensor:
    return glu(x, y, activation) if out is None else glu_into(out, x, y, activation)


def _placed(op: str, position_ids: Tensor | None) -> dict[str, Any]:
    """`rope`'s arguments for IPEX's position ids."""
    if position_ids is None:
        return {}
    check_tensor(op, "position_ids", position_ids, INDICES)
    return {"offset": position_ids.reshape(1)} if position_ids.numel() == 1 else {"positions": position_ids}


def _split_heads(op: str, name: str, x: Tensor, head_size: int) -> Tensor:
    check_integer(op, "the head size", head_size)
    if head_size <= 0 or x.shape[-1] % head_size:
        raise shape_error(op, name, f"[..., heads * {head_size}]", x)
    return x.unflatten(-1, (x.shape[-1] // head_size, head_size))


def _check_rotary_dim(op: str, rotary_dim: int, table: Tensor) -> None:
    check_integer(op, "the rotary dimension", rotary_dim)
    if not 0 < rotary_dim <= 2 * table.shape[-1] or rotary_dim % 2:
        raise ValueError(f"{op}: expected an even rotary dimension from 2 to {2 * table.shape[-1]}, got {rotary_dim}")
