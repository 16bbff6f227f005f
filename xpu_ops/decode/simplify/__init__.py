"""Rewrites runs of light nodes as the larger nodes that tuned kernels compute. What no rule matches stays as it is."""

from collections.abc import Sequence

import torch

from ..graph import Node, View, mapped, needed_by
from . import experts, layers, light
from .matching import Rule, Usage

# A pass sees who uses each node once the passes before it are done.
_PASSES = (light.RULES, layers.RULES, (experts.whole_experts,), (experts.shared_expert,))


def simplify(nodes: Sequence[Node], result: View, dtype: torch.dtype) -> tuple[list[Node], View]:
    """The nodes are in the order of their computation, before and after. Their own fields may change."""
    for rules in _PASSES:
        nodes, result = _rewritten(needed_by(result.node, nodes), result, rules, dtype)
    return needed_by(result.node, nodes), result


def _rewritten(nodes: list[Node], result: View, rules: Sequence[Rule], dtype: torch.dtype) -> tuple[list[Node], View]:
    usage, replaced, order = Usage.of(nodes, result.node, dtype), dict[Node, Node](), dict[Node, None]()

    def renewed(view: View) -> View:
        return view._replace(node=replaced[view.node])

    for old in nodes:
        vars(old).update({name: mapped(value, View, renewed) for name, value in vars(old).items()})
        node = old
        while new := next(filter(None, (rule(node, usage) for rule in rules)), None):
            node = new
        if node is not old:
            order |= dict.fromkeys(view.node for view in node.inputs())  # a rule may make one of them too
            usage.users[node] |= usage.users[old]
        replaced[old], order[node] = node, None
    return list(order), renewed(result)
