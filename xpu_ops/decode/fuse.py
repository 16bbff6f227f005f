"""Fuses a step's graph into few launches. A node gets a buffer only where no kernel can take it along."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from ..ops.matmul import FusedNorm, Weights
from ..runtime.library import kernels
from . import Unplannable
from .graph import Add, Attend, Embed, Gate, Linear, Node, Normalize, RopeTables, Rotate, Scale, Slice
from .steps import AttentionStep, BufferSlice, EmbeddingStep, GluStep, MatmulStep, RowwiseStep, Step

SMALLEST_HEAD, LARGEST_HEAD = kernels.MIN_HEAD_DIM, kernels.MAX_HEAD_DIM


def fuse(nodes: Sequence[Node], logits: Slice) -> list[Step]:
    """`nodes` are in the order of their computation. The last step writes the logits."""
    fuser = _Fuser(nodes, logits.node)
    for node in nodes:  # along the residual stream, which keeps the recursion within one layer
        if isinstance(node, Add) and len(fuser.users[node]) > 1:
            fuser.place(Slice.of(node))
    place = fuser.place(logits)
    if place != (len(fuser.steps) - 1, 0, fuser.steps[-1].width):
        fuser.add(RowwiseStep(place.width, place))
    return fuser.steps


class _Fuser:
    def __init__(self, nodes: Sequence[Node], last: Node) -> None:
        self.steps: list[Step] = []
        self.places: dict[Node, BufferSlice] = {}
        self.users: dict[Node, set[Node]] = defaultdict(set)
        for node in reversed(nodes):
            if node is last or self.users[node]:
                for source in node.inputs():
                    self.users[source.node].add(node)

    def add(self, step: Step) -> BufferSlice:
        self.steps.append(step)
        return BufferSlice(len(self.steps) - 1, 0, step.width)

    def place(self, source: Slice) -> BufferSlice:
        """Where the columns are, once the steps that compute them have been added."""
        if source.node not in self.places:
            self.places[source.node] = self.add(self._step(source.node))
        step, start, _ = self.places[source.node]
        return BufferSlice(step, start + source.start, source.width)

    def _absorbed(self, source: Slice) -> Node | None:
        """The node, if its one user's launch may compute it and keep it to itself."""
        is_free = source.is_whole and len(self.users[source.node]) <= 1 and source.node not in self.places
        return source.node if is_free else None

    def _step(self, node: Node) -> Step:
        if isinstance(node, Embed):
            return EmbeddingStep(node.width, node.matrix)
        if isinstance(node, Attend):
            return self._attention(node)
        if isinstance(node, Rotate) or (isinstance(node, Normalize) and node.group_width != node.width):
            raise Unplannable("it rotates or normalises heads outside attention, or in another order")

        # From the outside in: residual + cap(scale * core).
        width, source = node.width, Slice.of(node)
        core: Node | None = node
        after: dict[str, Any] = {}
        if isinstance(core, Add):
            after["residual"] = self.place(core.earlier)
            source = core.later
            core = self._absorbed(source)
        if isinstance(core, Scale):
            after |= {"scale": core.scale, "cap": core.cap}
            source = core.x
            core = self._absorbed(source)
        if isinstance(core, Linear):
            return self._matmul(width, core, [core.matrix], **after)
        if isinstance(core, Gate) and (halves := self._halves(core)):
            return self._matmul(width, *halves, activation=core.activation, **after)
        if isinstance(core, Gate) and not after:
            return GluStep(width, self.place(core.gate), self.place(core.up), core.activation)
        if isinstance(core, Normalize) and core.group_width == width:
            return RowwiseStep(width, self.place(core.x), core.norm, **after)
        return RowwiseStep(width, self.place(source), **after)

    def _matmul(self, width: int, linear: Linear, matrices: Sequence[Weights], **after: Any) -> MatmulStep:
        source, norm, node = linear.x, None, linear.x.node
        # Each matmul that reads a norm computes it again, which costs less than a launch.
        if isinstance(node, Normalize) and source.width == node.group_width == node.width and node not in self.places:
            source, norm = node.x, node.norm
        x = self.place(source)
        if linear.order is not None or x.start:  # low-bit matmuls need their inputs aligned
            x, norm = self.add(RowwiseStep(x.width, x, norm, linear.order)), None
        return MatmulStep(width, x, matrices, norm, **after)

    def _halves(self, node: Gate) -> tuple[Linear, list[Weights]] | None:
        """The gate's two matrices, which may be the halves of one, if a single launch can read both."""
        gate, up = node.gate.node, node.up.node
        if not (isinstance(gate, Linear) and isinstance(up, Linear) and _kind(gate) == _kind(up)):
            return None
        if any(linear in self.places or self.users[linear] != {node} for linear in (gate, up)):
            return None
        return gate, [_rows(gate.matrix, node.gate), _rows(up.matrix, node.up)]

    def _attention(self, node: Attend) -> AttentionStep:
        heads = node.heads
        if not SMALLEST_HEAD <= heads.head_dim <= LARGEST_HEAD:
            raise Unplannable(f"its heads have {heads.head_dim} features, outside {SMALLEST_HEAD} to {LARGEST_HEAD}")
        q = node.q
        if isinstance(scaled := self._absorbed(q), Scale) and not scaled.cap:
            q, heads = scaled.x, heads._replace(scale=heads.scale * scaled.scale)
        (q, q_norm, rotation), (k, k_norm, k_rotation) = (
            self._before_attention(x, heads.head_dim) for x in (q, node.k)
        )
        if rotation != k_rotation:
            raise Unplannable("it rotates q and k differently")
        self._project_together((q, k, node.v))
        return AttentionStep(
            node.width, self.place(q), self.place(k), self.place(node.v), heads, q_norm, k_norm, rotation
        )

    def _before_attention(self, source: Slice, head_dim: int) -> tuple[Slice, FusedNorm | None, RopeTables | None]:
        norm, rotation = None, None
        if isinstance(node := self._absorbed(source), Rotate) and node.head_dim == head_dim:
            source, rotation = node.x, node.rotation
        if isinstance(node := self._absorbed(source), Normalize) and node.group_width == head_dim:
            source, norm = node.x, node.norm
        return source, norm, rotation

    def _project_together(self, sources: Sequence[Slice]) -> None:
        """Adds one matmul for those of the sources' linear layers that share an input and a form."""
        kinds: dict[Hashable, dict[Linear, None]] = defaultdict(dict)
        for source in sources:
            node = source.node
            while isinstance(node, Normalize):
                node = node.x.node
            if isinstance(node, Linear) and node not in self.places:
                kinds[_kind(node)][node] = None
        for first, *others in kinds.values():
            linears, start = (first, *others), 0
            width = sum(linear.width for linear in linears)
            step = self.add(self._matmul(width, first, [linear.matrix for linear in linears])).step
            for linear in linears:
                self.places[linear] = BufferSlice(step, start, linear.width)
                start += linear.width


def _kind(linear: Linear) -> Hashable:
    """Equal for layers that one launch can compute."""
    _, scales, zeros, offsets, _, bits = linear.matrix
    form = None if scales is None else (bits, scales.shape[1], scales.dtype, zeros is None, offsets is None)
    return linear.x, form, None if linear.order is None else linear.order.data_ptr()


def _rows(matrix: Weights, columns: Slice) -> Weights:
    *planes, bits = matrix
    rows = slice(columns.start, columns.start + columns.width)
    return Weights._make([*(None if plane is None else plane[rows] for plane in planes), bits])
