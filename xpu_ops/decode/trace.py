"""Learns the graph of a decode step by running a model's own code on stand-ins.

Weights are CPU tensors of one repeated element, and an op that the graph knows returns zeros without computing. So a
trace reads no weight and starts no kernel, while masks and positions are real. Tensors are followed by their storage,
which makes every view free. Any other use of a weight or an activation ends the trace.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.matmul import FusedNorm, Weights
from ..runtime.private import TorchDispatchMode, schema_of
from . import Unplannable
from .graph import Add, Attend, Embed, Gate, Heads, Linear, Node, Normalize, RopeTables, Rotate, Scale, Slice, Table
from .masks import Masks

BATCH_SIZE = 2  # with one, a mix-up of rows and columns would not show

# They keep the values and their order, whether or not they copy.
_COPIES = {
    "aten::" + name
    for name in ["clone", "contiguous", "reshape", "flatten", "to", "type_as", "_to_copy", "_unsafe_view"]
}
_LITERALS = {"aten::lift_fresh", "aten::lift_fresh_copy"}
_SHAPING = _COPIES | _LITERALS | {"aten::" + name for name in ["cat", "stack", "matmul", "bmm", "repeat_interleave"]}


class _Weight(NamedTuple):
    real: Tensor


class _Angles(NamedTuple):
    call: int
    result: int
    tensor: Tensor


class _Cached(NamedTuple):
    """A layer's keys or values, after the new token's were added. Each element is the number of its KV head."""

    layer: int
    k: Slice
    v: Slice
    kv_heads: int
    is_keys: bool


class _Scores(NamedTuple):
    """Attention that is spelled out, from the product of q and k until that with v."""

    q: Slice
    keys: _Cached
    scale: float = 1.0
    cap: float = 0.0
    window: int | None = None  # until the mask is added
    is_normalized: bool = False


class Tracer(TorchDispatchMode):
    """Use it in inference mode, where `linear` and attention arrive whole."""

    def __init__(self, dtype: torch.dtype, masks: Masks) -> None:
        super().__init__()
        self.dtype, self.masks = dtype, masks
        self.nodes: list[Node] = []
        self.ids = torch.zeros(BATCH_SIZE, 1, dtype=torch.int64, device="cpu")
        self.mixes_positions = False
        """Whether, since it was last cleared, an op has run that may make one position's result depend on another."""
        self._known: dict[int, tuple[Any, Tensor]] = {}  # by storage. The tensor keeps the address taken.
        self._constants: dict[int, Tensor] = {}

    def close(self) -> None:
        """Lets go of the real weights, which cycles of references would keep until the next collection."""
        self.nodes, self._known = [], {}

    def stand_in(self, real: Tensor) -> Tensor:
        one = torch.zeros((), dtype=real.dtype, device="cpu")
        return self._mark(one.expand(real.shape), _Weight(real))

    def constant(self, tensor: Tensor) -> Tensor:
        """Says that a CPU tensor's values are the same at every step."""
        self._constants[_address(tensor)] = tensor
        return tensor

    def angles(self, call: int, result: int, tensor: Tensor) -> None:
        self._mark(tensor, _Angles(call, result, tensor))

    def cache(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """What a cache returns for a layer's new [rows, kv_heads, 1, features] key and value."""
        if k.dim() != 4 or k.shape != v.shape or k.shape[2] != 1:
            raise Unplannable("its keys and values differ in shape")
        numbers = torch.arange(k.shape[1], device="cpu").view(-1, 1, 1).expand(k.shape)
        keys = _Cached(layer, self.slice(k), self.slice(v), k.shape[1], True)
        return self._mark(numbers.to(k.dtype), keys), self._mark(numbers.to(v.dtype), keys._replace(is_keys=False))

    def slice(self, tensor: Any) -> Slice:
        """The columns that an activation holds."""
        whole = self._meaning(tensor)
        if not isinstance(whole, Slice):
            raise Unplannable("it mixes an activation with a tensor that the plan cannot follow")
        start, width = int(tensor.storage_offset()), tensor.numel() // BATCH_SIZE
        is_rows = tensor.dim() > 1 and tensor.shape[0] == BATCH_SIZE and tensor.stride(0) == whole.width
        if not (is_rows and start + width <= whole.width and _is_dense(tensor.shape[1:], tensor.stride()[1:])):
            raise Unplannable("it reorders the features of an activation")
        return Slice(whole.node, whole.start + start, width)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op.name().partition(".")[0]
        values = [*args, *kwargs.values()]
        tensors = [x for v in values for x in (v if isinstance(v, (list, tuple)) else [v]) if isinstance(x, Tensor)]
        meanings = [meaning for meaning in map(self._meaning, tensors) if meaning is not None]
        if name == "aten::dropout" and not (args[1] and args[2]):
            return args[0]
        if not meanings and op.namespace == "aten":
            self.mixes_positions |= not (op.is_view or torch.Tag.pointwise in op.tags or name in _SHAPING)
            result = op(*args, **kwargs)
            if name in _LITERALS or (name in _COPIES and _address(args[0]) in self._constants):
                self.constant(result)
            return result
        if name in _COPIES:
            return self._copy(op, args, kwargs)
        if op.is_view:
            return op(*args, **kwargs)
        handler: Callable[..., Any] | None = getattr(self, "_on_" + name.replace("::", "_"), None)
        if handler is None:
            raise Unplannable(f"the plan does not know its op {name}")
        schema = schema_of(op).arguments
        named = {a.name: a.default_value for a in schema} | {a.name: x for a, x in zip(schema, args, strict=False)}
        named |= kwargs
        if "self" in named:
            named["x"] = named.pop("self")
        return handler(**named)

    def _meaning(self, tensor: Any) -> Any:
        return self._known.get(_address(tensor), (None,))[0] if isinstance(tensor, Tensor) else None

    def _mark(self, tensor: Tensor, meaning: Any) -> Tensor:
        self._known[_address(tensor)] = meaning, tensor
        return tensor

    def _result(self, node: Node, shape: Any, dtype: torch.dtype) -> Tensor:
        self.nodes.append(node)
        return self._mark(torch.zeros(shape, dtype=dtype, device="cpu"), Slice.of(node))

    def _copy(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        source, meaning = args[0], self._meaning(args[0])
        if isinstance(meaning, _Weight) and source.dim() > 1:
            raise Unplannable("it converts or reshapes a matrix in each step")
        result = op(*args, **kwargs)
        if meaning is None or _address(result) == _address(source):
            return result
        if isinstance(meaning, (_Weight, _Angles)) or result.dtype not in (self.dtype, torch.float32):
            raise Unplannable("it converts a weight, a table or an activation to another dtype")
        return self._mark(result.contiguous(), self.slice(source) if isinstance(meaning, Slice) else meaning)

    def _weight(self, stand_in: Tensor | None, dtype: torch.dtype | None = None) -> Any:
        if stand_in is None:
            return None
        meaning = self._meaning(stand_in)
        if not isinstance(meaning, _Weight) or meaning.real.shape != stand_in.shape:
            raise Unplannable("it computes a weight, or takes a part of one")
        if dtype not in (None, stand_in.dtype):
            raise Unplannable(f"it has weights in both {dtype} and {stand_in.dtype}")
        if not meaning.real.is_contiguous():
            raise Unplannable("a weight is not contiguous")
        return meaning.real.detach().view(stand_in.dtype)

    def _low_bit(self, codes: Tensor, scales: Tensor, zeros: Any, offsets: Any, bits: int, **_: Any) -> Weights:
        codes, scales, zeros, offsets = map(self._weight, (codes, scales, zeros, offsets))
        return Weights(codes, scales, zeros, offsets, None, bits)

    def _embed(self, ids: Tensor, matrix: Weights, width: int) -> Tensor:
        if _address(ids) != _address(self.ids) or ids.numel() != BATCH_SIZE:
            raise Unplannable("it looks up something other than the token")
        return self._result(Embed(width, matrix), (*ids.shape, width), self.dtype)

    def _linear(self, x: Tensor, matrix: Weights, bias: Tensor | None, order: Tensor | None = None) -> Tensor:
        source, width = self.slice(x), matrix.weight.shape[0]
        if source.width != x.shape[-1]:
            raise Unplannable("it applies a linear layer to each head")
        node = Linear(width, source, matrix._replace(bias=self._weight(bias, self.dtype)), self._weight(order))
        return self._result(node, (*x.shape[:-1], width), x.dtype)

    def _on_xpu_ops_embedding(self, weight: Tensor, ids: Tensor, start: int, scale: float, **_: Any) -> Tensor:
        if start or scale != 1:
            raise Unplannable("its embedding is a shard")
        return self._embed(ids, Weights(self._weight(weight, self.dtype)), weight.shape[1])

    def _on_xpu_ops_low_bit_embedding(self, ids: Tensor, dtype: torch.dtype, **planes: Any) -> Tensor:
        if dtype != self.dtype:
            raise Unplannable(f"it has weights in both {self.dtype} and {dtype}")
        matrix = self._low_bit(**planes)
        return self._embed(ids, matrix, matrix.weight.shape[1] * 8 // matrix.bits)

    def _on_aten_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None, **_: Any) -> Tensor:
        return self._linear(input, Weights(self._weight(weight, self.dtype)), bias)

    def _on_xpu_ops_low_bit_linear(self, x: Tensor, order: Any, bias: Any, **planes: Any) -> Tensor:
        return self._linear(x, self._low_bit(**planes), bias, order)

    def _on_xpu_ops_rms_norm(self, x: Tensor, residual: Any, weight: Any, eps: float, form: str, **_: Any) -> Any:
        if residual is not None or not eps >= 0:
            raise Unplannable("its norm has a residual or a negative epsilon")
        source, norm = self.slice(x), FusedNorm(self._weight(weight, self.dtype), eps, float(form == "gemma"))
        return self._result(Normalize(source.width, source, norm, x.shape[-1]), x.shape, x.dtype), None

    def _on_xpu_ops_glu(self, gate: Tensor, up: Tensor, activation: str, **_: Any) -> Tensor:
        source = self.slice(gate)
        return self._result(Gate(source.width, source, self.slice(up), activation), gate.shape, gate.dtype)

    def _on_xpu_ops_rope(self, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, **options: Any) -> Any:
        if any(options.get(name) is not None for name in ("positions", "offsets")) or options["offset"]:
            raise Unplannable("it indexes its rotary tables itself")
        tables = self._table(cos), self._table(sin)
        rotation = RopeTables(*tables, options["layout"], options["full_width"], options["clockwise"])

        def rotated(x: Tensor) -> Tensor:
            source = self.slice(x)
            node = Rotate(source.width, source, rotation, x.shape[-1])
            return self._result(node, x.shape, options["dtype"] or x.dtype)

        return rotated(q), None if k is None else rotated(k)

    def _table(self, view: Tensor) -> Table:
        angles = self._meaning(view)
        if isinstance(angles, _Angles) and angles.tensor.shape[:-1] == view.shape[:-1] == (BATCH_SIZE, 1):
            whole = angles.tensor
            if (view.dtype, view.stride(0), view.stride(-1), whole.stride(-1)) == (whole.dtype, whole.stride(0), 1, 1):
                start = int(view.storage_offset() - whole.storage_offset())
                return Table(angles.call, angles.result, start, view.shape[-1])
        raise Unplannable("its rotary tables do not come straight from a module that takes the positions")

    def _number(self, value: Any) -> float:
        if not isinstance(value, Tensor):
            return float(value)
        if value.numel() != 1 or _address(value) not in self._constants:
            raise Unplannable("it multiplies an activation by a tensor")
        return float(value)

    def _scaled(self, x: Tensor, change: Callable[[float, float], tuple[float, float]]) -> Tensor:
        """`change` takes and gives a scale and a cap."""
        scores = self._meaning(x)
        if isinstance(scores, _Scores) and scores.window is None:
            scale, cap = change(scores.scale, scores.cap)
            return self._mark(torch.zeros_like(x), scores._replace(scale=scale, cap=cap))
        source, before = self.slice(x), (1.0, 0.0)
        if isinstance(node := source.node, Scale) and source.is_whole:
            source, before = node.x, (node.scale, node.cap)
        return self._result(Scale(source.width, source, *change(*before)), x.shape, x.dtype)

    def _on_aten_mul(self, x: Tensor, other: Any) -> Tensor:
        x, other = (other, x) if self._meaning(x) is None else (x, other)
        factor = self._number(other)
        return self._scaled(x, lambda scale, cap: (scale * factor, cap * factor))

    def _on_aten_div(self, x: Tensor, other: Any, rounding_mode: str | None = None) -> Tensor:
        if rounding_mode:
            raise Unplannable("it rounds a quotient")
        return self._on_aten_mul(x, 1 / self._number(other))

    def _on_aten_tanh(self, x: Tensor) -> Tensor:
        def capped(scale: float, cap: float) -> tuple[float, float]:
            if cap:
                raise Unplannable("it applies tanh twice")
            return scale, 1.0

        return self._scaled(x, capped)

    def _on_aten_add(self, x: Tensor, other: Any, alpha: float) -> Tensor:
        scores = self._meaning(x)
        if alpha == 1 and isinstance(scores, _Scores) and scores.window is None and self._meaning(other) is None:
            return self._mark(torch.zeros_like(x), scores._replace(window=self.masks.window(other)))
        a, b = self.slice(x), self.slice(other)
        if alpha != 1 or x.shape != other.shape:
            raise Unplannable("it adds activations of different shapes")
        a, b = sorted((a, b), key=lambda source: self.nodes.index(source.node))
        return self._result(Add(a.width, a, b), x.shape, torch.result_type(x, other))

    def _cached(self, tensor: Tensor, heads: int, is_keys: bool) -> _Cached:
        """Checks that `tensor` is [rows, heads, 1, features], where neighbouring heads share a KV head."""
        cached = self._meaning(tensor)
        if isinstance(cached, _Cached) and cached.is_keys == is_keys and heads % cached.kv_heads == 0:
            expected = torch.arange(cached.kv_heads, device="cpu").repeat_interleave(heads // cached.kv_heads)
            expected = expected.view(-1, 1, 1).expand(BATCH_SIZE, heads, 1, cached.k.width // cached.kv_heads)
            if torch.equal(tensor, expected.to(tensor.dtype)):
                return cached
        raise Unplannable("its attention does not read the cache as it is")

    def _attend(self, scores: _Scores, values: _Cached, shape: Any, dtype: torch.dtype) -> Tensor:
        keys = scores.keys
        if values.layer != keys.layer or scores.window is None:
            raise Unplannable("its attention does not read the cache as it is")
        heads = Heads(keys.layer, keys.kv_heads, shape[-1], scores.window, scores.scale, scores.cap)
        return self._result(Attend(scores.q.width, scores.q, keys.k, keys.v, heads), shape, dtype)

    def _on_aten_scaled_dot_product_attention(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        if options["dropout_p"] or options["is_causal"] or query.dim() != 4 or query.shape[1] % key.shape[1]:
            raise Unplannable("its attention has dropout, or is not one token's")
        scale = query.shape[-1] ** -0.5 if options["scale"] is None else options["scale"]
        keys, values = self._cached(key, key.shape[1], True), self._cached(value, key.shape[1], False)
        scores = _Scores(self.slice(query), keys, scale, window=self.masks.window(options["attn_mask"]))
        return self._attend(scores, values, query.shape, query.dtype)

    def _on_aten_matmul(self, x: Tensor, other: Tensor) -> Tensor:
        scores = self._meaning(x)
        if x.dim() != 4 or not isinstance(self._meaning(other), _Cached):
            raise Unplannable("the plan does not know its op aten::matmul, outside attention")
        if isinstance(scores, _Scores) and scores.is_normalized:
            values = self._cached(other, x.shape[1], False)
            return self._attend(scores, values, (*x.shape[:-1], other.shape[-1]), x.dtype)
        keys = self._cached(other.transpose(-1, -2), x.shape[1], True)
        return self._mark(x.new_zeros(*x.shape[:-1], 1), _Scores(self.slice(x), keys))

    def _on_aten_softmax(self, x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
        scores = self._meaning(x)
        if not isinstance(scores, _Scores) or scores.is_normalized or scores.window is None or dim not in (-1, 3):
            raise Unplannable("the plan does not know its op aten::softmax, outside attention")
        return self._mark(torch.zeros_like(x, dtype=dtype), scores._replace(is_normalized=True))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() or -id(tensor)


def _is_dense(sizes: Any, strides: Any) -> bool:
    step = 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if size != 1 and stride != step:
            return False
        step *= size
    return True
