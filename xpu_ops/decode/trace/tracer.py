"""The dispatch mode that sees each op of the step, and hands it to what records it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime.private import TorchDispatchMode, schema_of
from .. import Unplannable
from ..graph import Angles, Node, Position, Token, Weight
from .attention import AttentionFollower
from .layers import NOT_RUN
from .light import HANDLERS
from .masks import Masks
from .recurrent import RecurrentFollower
from .values import BATCH_SIZE, Held, Large, StandIns, address, zeros


def _aten(names: str) -> set[str]:
    return {f"aten::{name}" for name in names.split()}


# They keep the values and their order, whether or not they copy.
_COPIES = _aten("clone contiguous reshape reshape_as flatten to type_as _to_copy _unsafe_view")
# They read only the shape and the dtype of their tensor.
_LIKES = _aten("zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty")
_LITERALS = _aten("lift_fresh lift_fresh_copy")
_SHAPING = _COPIES | _LITERALS | _aten("cat stack matmul bmm repeat_interleave copy_ where arange")
_TRANSPOSES = _aten("t numpy_T mT")
_CHANGES_WEIGHT = "it changes a weight or a buffer in each step"
_RENAMED = {"self": "x", "values": "source"}


class Tracer(TorchDispatchMode):
    """Use it in inference mode, where `linear` and attention arrive whole.

    An op that it cannot record goes into `missing`, and the step runs on, so that one trace shows all that is missing.
    """

    def __init__(self, masks: Masks) -> None:
        super().__init__()
        self.values, self.masks = StandIns(), masks
        self.mixes_positions = False
        """Whether, since it was last cleared, an op has run that may make one position's result depend on another."""
        self.kept: set[int] = set()
        """The storages of real tensors that outlive the step."""
        self.start()

    def start(self) -> None:
        """Forgets the last step's activations."""
        self.values.nodes = [node for node in self.values.nodes if isinstance(node, Weight)]
        self.attention, self.recurrent = AttentionFollower(self.values, self.masks), RecurrentFollower(self.values)
        self.missing: dict[str, None] = {}
        self.written: set[int] = set()
        """Those of the kept storages that the step has written to."""
        self.ids = self.values.result(Token(1, torch.int64), (BATCH_SIZE, 1))
        self.positions = torch.full((BATCH_SIZE, 1), 5, dtype=torch.int64, device="cpu")
        # For each real tensor that follows from the position: what records it, should it ever meet an activation.
        self._pasts: dict[int, tuple[Callable[[], Tensor], Tensor]] = {}
        self._remember(self.positions, lambda: self.values.result(Position(1, torch.int64, True), (BATCH_SIZE, 1)))

    def close(self) -> None:
        """Lets go of the real weights, which cycles of references would keep until the next collection."""
        vars(self.values).clear()

    def angles(self, call: int, result: int, tensor: Any) -> None:
        is_table = isinstance(tensor, Tensor) and tensor.shape[:-1] == (BATCH_SIZE, 1) and tensor.is_floating_point()
        if is_table and tensor.is_contiguous() and not tensor.storage_offset():
            node = self.values.add(Angles(tensor.shape[-1], tensor.dtype, call, result))
            self.values.mark(tensor, Held(node, 0, node.width, True))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.name().partition(".")[0]
        if name == "aten::dropout" and not (args[1] and args[2]):
            return args[0]
        tensors = _tensors_in(args, kwargs)
        meanings = [meaning for meaning in map(self.values.meaning, tensors) if meaning is not None]
        if name in _LIKES:
            return self.values.constant(op(*args, **kwargs))
        if not meanings and op.namespace == "aten":
            return self._run_real(op, name, args, kwargs, tensors)
        try:
            return self._record(op, name, args, kwargs)
        except Unplannable as reason:
            self.missing[str(reason)] = None
        return self._unknown(op, args, kwargs)

    def _run_real(self, op: Any, name: str, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        values = self.values
        self.mixes_positions |= not (op.is_view or torch.Tag.pointwise in op.tags or name in _SHAPING)
        is_constant = name in _LITERALS or all(address(x) in values.constants for x in tensors)
        is_known = all(address(x) in values.constants or address(x) in self._pasts for x in tensors)
        result = op(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags or not isinstance(result, Tensor):
            return result
        if schema_of(op).is_mutable:
            self.written |= {address(result)} & self.kept
            if not is_constant:
                values.constants.pop(address(result), None)
                self._pasts.pop(address(result), None)
        elif is_constant and self._is_cache_position(result):
            position = Position(1, torch.int64, False)
            self._remember(result, lambda: values.result(position, result.shape, is_batched=False))
        elif is_constant:
            values.constant(result)
        elif is_known and address(result) not in self._pasts and result.is_contiguous():
            self._remember(result, lambda: self._record(op, name, args, kwargs).contiguous())
        return result

    def _is_cache_position(self, x: Tensor) -> bool:
        """The model has made it from the cache's length, which no other number of the trace equals."""
        return x.dtype == torch.int64 and x.numel() == 1 and int(x) == self.masks.length - 1

    def _remember(self, real: Tensor, record: Callable[[], Tensor]) -> None:
        self._pasts[address(real)] = functools.cache(record), real

    def _symbolic(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(map(self._symbolic, value))
        if isinstance(value, Tensor) and self.values.meaning(value) is None and address(value) in self._pasts:
            return self._pasts[address(value)][0]().as_strided(value.shape, value.stride(), value.storage_offset())
        return value

    def _record(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name in _COPIES or op.is_view:
            return self._copy(op, name, (self._symbolic(args[0]), *args[1:]), kwargs)
        schema = schema_of(op).arguments
        given = {a.name: a.default_value for a in schema} | {a.name: x for a, x in zip(schema, args, strict=False)}
        given = {_RENAMED.get(key, key): value for key, value in (given | kwargs).items()}
        meanings = list(map(self.values.meaning, _tensors_in(args, kwargs)))
        for follower in self.attention, self.recurrent:
            if (result := follower.follow(name, given, meanings)) is not None:
                return result
        is_in_place = schema_of(op).is_mutable
        plain_name = name.removesuffix("_") if is_in_place else name
        if plain_name not in HANDLERS and plain_name != "aten::copy":
            raise Unplannable(f"the plan does not know its op {name}")
        given = {key: self._symbolic(value) for key, value in given.items()}
        if plain_name == "aten::copy":
            return self._overwrite(args[0], self.values.map("copy", args[0], given["src"]))
        if is_in_place:
            return self._overwrite(args[0], HANDLERS[plain_name](self.values, args[0], **given))
        if "out" in given or (
            op.namespace == "aten" and name not in NOT_RUN and any(type(m) is Large for m in meanings)
        ):
            raise Unplannable("it computes a weight, or takes a part of one")
        is_run = op.namespace == "aten" and name not in NOT_RUN
        return HANDLERS[name](self.values, op(*args, **kwargs) if is_run else None, **given)

    def _overwrite(self, target: Tensor, result: Tensor) -> Tensor:
        """From here on the target's storage, and so each of its views, holds the result."""
        held = self.values.meaning(target)
        if address(target) in self.kept or (isinstance(held, Held) and isinstance(held.node, Weight)):
            raise Unplannable(_CHANGES_WEIGHT)
        if not target.is_contiguous() or target.nbytes != target.untyped_storage().nbytes():
            raise Unplannable("it writes to a part of an activation")
        self.values.constants.pop(address(target), None)
        return self.values.mark(target, self.values.meaning(result))

    def _copy(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        values, source = self.values, args[0]
        meaning = values.meaning(source)
        if isinstance(meaning, Large):
            return self._of_large(op, name, args, kwargs, meaning)
        result = op(*args, **kwargs)
        if not isinstance(result, Tensor) or address(result) == address(source):
            if isinstance(result, Tensor) and result.dtype != source.dtype:
                raise Unplannable("it reads the bits of an activation")
            return result
        if meaning is None:  # a real tensor, which takes an activation's dtype or shape
            return values.constant(result) if address(source) in values.constants else result
        if not isinstance(meaning, Held):
            return values.mark(result.contiguous(), meaning)
        like, view = source.to(result.dtype), values.view(source, meaning.is_batched)
        if result.dtype == torch.bool and source.dtype != torch.bool:
            return values.map("ne", like, source, 0).view(result.shape)
        if source.is_floating_point() and not result.is_floating_point():
            return values.map("trunc", like, source).view(result.shape)
        if not view.is_dense or source.is_floating_point() != result.is_floating_point():
            return values.map("copy", like, source).view(result.shape)
        return values.mark(
            zeros(result.shape, result.dtype), Held(view.node, view.offset, view.size, meaning.is_batched)
        )

    def _of_large(self, op: Any, name: str, args: Any, kwargs: Any, matrix: Large) -> Tensor:
        source = args[0]
        if source.dim() == 2 and name in _TRANSPOSES:
            return self.values.mark(
                zeros((), source.dtype).expand(source.shape[::-1]), Large(matrix.real, not matrix.is_transposed)
            )
        if name in _aten("to type_as _to_copy detach alias contiguous"):
            dtype = op(zeros((), source.dtype), *args[1:], **kwargs).dtype
            return self.values.mark(zeros((), dtype).expand(source.shape), matrix)
        raise Unplannable("it computes a weight, or takes a part of one")

    def _unknown(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Stand-ins for the results, if their shapes follow from the arguments' alone."""

        def on_meta(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return type(value)(map(on_meta, value))
            return torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, Tensor) else value

        def stand_in(y: Any) -> Any:
            if not isinstance(y, Tensor):
                return y
            if y.numel() > 1 << 22:
                return self.values.mark(zeros((), y.dtype).expand(y.shape), Large(y))
            is_batched = y.numel() % BATCH_SIZE == 0
            return self.values.result(Node(y.numel() // (1 + is_batched), y.dtype), y.shape, is_batched)

        try:
            result = op(*on_meta(args), **{key: on_meta(value) for key, value in kwargs.items()})
        except Exception:
            raise Unplannable(self.refusal()) from None
        if schema_of(op).is_mutable:
            return args[0]
        return type(result)(map(stand_in, result)) if isinstance(result, (list, tuple)) else stand_in(result)

    def refusal(self) -> str:
        """All that is missing, or nothing."""
        if self.written:
            self.missing[_CHANGES_WEIGHT] = None
        prefix = "the plan does not know its op "
        ops = [
            reason.removeprefix(prefix) for reason in self.missing if reason.startswith(prefix) and "," not in reason
        ]
        others = [reason for reason in self.missing if reason.removeprefix(prefix) not in ops]
        listed = [f"{prefix.rstrip()}{'s' * (len(ops) > 1)} {', '.join(ops)}"] if ops else []
        return "; ".join([*listed, *others[: 2 - len(listed)]])


def _tensors_in(args: Any, kwargs: Any) -> list[Tensor]:
    values = [*args, *kwargs.values()]
    return [x for v in values for x in (v if isinstance(v, (list, tuple)) else [v]) if isinstance(x, Tensor)]
