"""Steps for the layers that keep a state: attention, short convolutions and the delta rule."""

import functools
from typing import Any, NamedTuple

import torch

from ...ops.attention import KvCache, Projections, Rope, Scoring
from ...ops.matmul import FusedNorm
from ...ops.recurrent import DeltaInputs, Filter
from ...runtime.library import kernels
from .. import Unplannable
from ..graph import Attend, DeltaRule, Heads, Node, Normalize, RopeTables, Rotate, Scale, ShortConv, Stateful, View
from ..steps import TOKENS, Context, Given, Partials, Place
from .fuser import Fuser


class StateForm(NamedTuple):
    """Of one sequence's state."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def state_form(node: Any, dtype: torch.dtype) -> Heads | StateForm:
    if isinstance(node, ShortConv):
        return StateForm((node.width, node.kept), dtype)
    if isinstance(node, DeltaRule):
        return StateForm((node.v.shape[-2], node.k.shape[-1], node.v.shape[-1]), torch.float32)
    return node.heads


def lower(fuser: Fuser, node: Node) -> Place | None:
    if not isinstance(node, Stateful):
        return None
    y, key = Place.new(fuser.dtype, node.width), node.state
    states = Given(lambda context, _: context.states[key].memory)
    if isinstance(node, Attend):
        _attention(fuser, node, y)
    elif isinstance(node, ShortConv):
        fuser.add("short_conv", fuser.dense(node.x), y, TOKENS, Filter(node.weight, node.bias, node.activation), states)
    elif isinstance(node, DeltaRule):
        q, k, v = (fuser.rows(x, x.shape[-1]) for x in (node.q, node.k, node.v))
        decay, beta = (fuser.dense(x, torch.float32, fuser.dtype) for x in (node.decay, node.beta))
        inputs = DeltaInputs._make((k, v, decay, beta, node.normalizes, node.rate, node.bias))
        fuser.add("delta_rule_step", q, y, TOKENS, inputs, states)
    return y


def _attention(fuser: Fuser, node: Attend, y: Place) -> None:
    heads, key, length = node.heads, node.state, node.heads.head_dim
    if not kernels.MIN_HEAD_DIM <= length <= kernels.MAX_HEAD_DIM:
        raise Unplannable(f"its heads have {length} features, outside {kernels.MIN_HEAD_DIM} to {kernels.MAX_HEAD_DIM}")
    q, scale = node.q, heads.scale
    if (scaled := fuser.absorbed(q, Scale)) and not scaled.cap:
        q, scale = scaled.x, scale * scaled.scale
    k, rotations = node.k, [fuser.absorbed(x, Rotate) for x in (q, node.k) if x]
    tables = rotations[0] and rotations[0].tables
    if all(x and x.x.shape[-1] == length and x.tables == tables for x in rotations):
        q, k = (*(x and x.x for x in rotations), None)[:2]  # type: ignore[assignment]
    else:
        tables = None
    sources, norms = zip(*(_behind_norm(fuser, x, length) for x in (q, k, node.v)), strict=True)
    q_rows, k_rows, v_rows, gate = (x and fuser.rows(x, length) for x in (*sources, node.gate))
    cache = Given(lambda context, _: KvCache(context.states[key].memory, context.states[key].starts, context.mask))
    scoring, partials = Scoring(scale, heads.window, heads.cap, node.sinks), Partials(q.size // length, length)
    projections = Projections._make((k_rows, v_rows, *norms, gate))
    fuser.add(
        "attention", q_rows, y, TOKENS, projections, cache, tables and _rope(tables), scoring, partials, launches=2
    )


def _behind_norm(fuser: Fuser, x: View | None, head_dim: int) -> tuple[View | None, FusedNorm | None]:
    norm = fuser.absorbed(x, Normalize)
    return (norm.x, norm.norm) if norm and norm.x.shape[-1] == head_dim and fuser.is_plain_norm(norm) else (x, None)


def _rope(tables: RopeTables) -> Given:
    views: Any = tables[:2]
    return _rope_in(tuple(((x.node.call, x.node.result), x.offset, x.size) for x in views), tables[2:])


@functools.cache
def _rope_in(columns: tuple[tuple[tuple[int, int], int, int], ...], layout: tuple[str, bool, bool]) -> Given:
    """Layers that rotate alike share it, so a plan reads it once."""

    def read(context: Context, _: object) -> Rope:
        cos, sin = (context.angles[key][:, first : first + size] for key, first, size in columns)
        return Rope(cos, sin, context.angle_starts, *layout)

    return Given(read)
