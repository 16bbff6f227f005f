"""Fuses a step's graph into few launches. A node gets a buffer only where no kernel can take it along."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..graph import Angles, Embed, Heads, Node, Position, Stateful, StateKey, Token, View
from ..steps import Buffer, Step
from . import experts, light, matmuls, stateful
from .fuser import Fuser

_LOWERINGS = (stateful.lower, experts.lower, matmuls.lower, light.lower)


class Needs(NamedTuple):
    """What a context must hold."""

    states: dict[StateKey, Heads | stateful.StateForm]
    angles: set[tuple[int, int]]
    reads_ids: bool
    """Whether the step reads the model's position ids, other than for its angles."""
    looks_up_positions: bool
    """Whether a step past the model's longest sequence raises."""


class Fused(NamedTuple):
    steps: list[Step]
    logits: Buffer
    needs: Needs


def fuse(nodes: Sequence[Node], logits: View, dtype: torch.dtype) -> Fused:
    """`nodes` are in the order of their computation, and `dtype` is the model's."""
    fuser = Fuser(nodes, logits.node, dtype, _LOWERINGS)
    # A cache is written before another layer reads it, and the recursion stays within one layer.
    for node in nodes:
        if isinstance(node, Stateful) or light.is_residual(fuser, node):
            fuser.locate(node)
    result = fuser.dense(logits)
    if result.buffer.width != logits.size:
        result = fuser.copy(logits, dtype)
    needs = Needs(
        {node.state: stateful.state_form(node, dtype) for node in nodes if isinstance(node, Stateful)},
        {(node.call, node.result) for node in nodes if isinstance(node, Angles)},
        any(isinstance(node, Position) and node.is_id for node in nodes),
        any(isinstance(node, Embed) and not isinstance(node.ids.node, Token) for node in nodes),
    )
    return Fused(fuser.steps, result.buffer, needs)
