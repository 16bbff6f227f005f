"""Makes a launch into a differentiable PyTorch operator, with a short path for plain eager calls.

This file alone decides how a call is served:

    plain tensors, unwatched             the body, directly or through an autograd function
    traced, wrapped, lazy or vmapped     the torch.library operator, whose dispatcher hands the body plain tensors
    tangents, torch.func's derivatives   NotImplementedError
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.profiler import record_function

from ..runtime import devices, private
from ..runtime.private import has_dispatch_mode, has_dual_level, is_jit_tracing, is_profiling, is_transformed

# An op's body: body(launch, *arguments) allocates the outputs, calls launch(entry, ...) and returns them.
Body = Callable[..., Any]
Launch = Callable[..., None]

_library = torch.library.Library("xpu_ops", "FRAGMENT")
_Parameter = torch.nn.Parameter
_PLAIN, _PLAIN_WITH_GRAD, _OTHER = range(3)


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether nothing traces, transforms or wraps these tensors, and their memory holds their values as they are.

    The first is not None. Whether they have memory at all is left to the binding, which looks at it anyway.
    """
    return _kind(tensors) != _OTHER


def _kind(tensors: tuple[Any, ...]) -> int:
    if is_dynamo_compiling() or has_dispatch_mode() or is_transformed() or is_jit_tracing():
        return _OTHER
    kind, is_recording = _PLAIN, is_grad_enabled()
    for x in tensors:
        if x is not None:
            if (type(x) is not Tensor and type(x) is not _Parameter) or x.is_neg():
                return _OTHER
            if is_recording and x.requires_grad:
                kind = _PLAIN_WITH_GRAD
    return _OTHER if tensors[0].is_meta or (has_dual_level() and _has_tangent(tensors)) else kind


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def can_write(out: Tensor, like: Tensor, *inputs: Tensor | None) -> bool:
    """Whether a kernel may write its contiguous result, of `like`'s dtype, straight into `out`, which has its shape."""
    if not (out.dtype is like.dtype and out.is_contiguous()):
        return False
    storage = out.untyped_storage()
    for x in inputs:
        if x is not None and x.untyped_storage() is storage:
            return False
    return like.untyped_storage() is not storage


def no_launch(*arguments: object) -> None:
    """The `launch` that a body gets for fake and meta tensors, whose values it cannot read."""


def define(
    schema: str,
    body: Body,
    *,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    by_copy: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Registers torch.ops.xpu_ops.<name> and returns the function to call it by.

    The schema lists its tensors first, but for one with the default None, which must be of the same kind as another and
    has no gradient. The fake kernel is `body` with a launch that does nothing, so its shapes and strides are the real
    ones. `save(ctx, inputs, output)` and `backward(ctx, *grads)` are as in
    torch.library.register_autograd, except that `backward` may leave out trailing Nones.

    An op may change the arguments that its schema marks as `Tensor(a!)`. It then has no `backward`. Calls that
    autograd, a transform or torch.export must follow go to `by_copy(*arguments)`, which does the same with other ops
    and `copy_`. Without that function they are refused, except under torch.export.
    """
    op = _Operator(schema, body)
    return op.changing(by_copy) if op.changed else op.functional(save, backward)


def keep_formula(output: Tensor, formula: Callable[..., Tensor], *options: object) -> None:
    """Lets `formula(*saved_tensors, *options)`, in PyTorch, give the derivatives of `output` that no kernel does."""
    if not is_dynamo_compiling() and isinstance(node := output.grad_fn, torch.autograd.function.FunctionCtx):
        node.formula = formula, options


def formula_gradients(ctx: Any, grad: Tensor) -> list[Tensor | None] | None:
    """The saved tensors' gradients by the kept formula, if there is one and the backward is being recorded."""
    if not (torch.is_grad_enabled() and hasattr(ctx, "formula")):
        return None
    # Views, so that each is a variable of its own even where one was computed from another.
    inputs = [x.view_as(x) if needs_grad(x) else x for x in ctx.saved_tensors]
    wanted = [x for x in inputs if needs_grad(x)]
    formula, options = ctx.formula
    found = iter(torch.autograd.grad(formula(*inputs, *options), wanted, grad, create_graph=True))
    return [next(found) if needs_grad(x) else None for x in inputs]


class _Operator:
    def __init__(self, schema: str, body: Body) -> None:
        signature, _, results = schema.partition("->")
        self.name, _, parameters = signature.partition("(")
        marks = re.findall(r"Tensor(\(\w+!\))?(?!\? \w+=None)", parameters)
        self.body, self.tensor_count = body, len(marks)
        self.changed = [position for position, mark in enumerate(marks) if mark]
        self.can_jit_trace = "?" not in results and not self.changed
        # torch keeps the operators of an earlier import of this package, which serve as well.
        self.is_new = not hasattr(torch.ops.xpu_ops, self.name)
        if self.is_new:
            _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
            _library.impl(self.name, self._real, "CompositeExplicitAutograd")
            torch.library.register_fake(f"xpu_ops::{self.name}", lambda *given: self._fake(*given), lib=_library)
        self.registered = getattr(torch.ops.xpu_ops, self.name).default

    def functional(self, save: Callable[..., None] | None, backward: Callable[..., Any] | None) -> Callable[..., Any]:
        name, body, count, registered = self.name, self.body, self.tensor_count, self.registered
        can_jit_trace = self.can_jit_trace

        def gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            if backward is None:
                order = "second derivative" if name.endswith("_backward") else "derivative"
                raise NotImplementedError(f"{name}: this op has no {order}")
            found = backward(ctx, *grads)
            return (*found, *[None] * (len(ctx.needs_input_grad) - len(found)))

        def forward(ctx: Any, *arguments: Any) -> Any:
            output = self._profiled(arguments) if is_profiling() else body(devices.launch, *arguments)
            if save:
                save(ctx, arguments, output)
            return output

        if self.is_new:
            torch.library.register_autograd(registered, gradients, setup_context=save, lib=_library)
            torch.library.register_vmap(registered, self._each_of_batch, lib=_library)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
        apply = private.plain_apply(type(name.title().replace("_", ""), (torch.autograd.Function,), methods))

        def call(*arguments: Any) -> Any:
            tensors = arguments[:count]
            if (kind := _kind(tensors)) != _OTHER:
                try:
                    if kind == _PLAIN_WITH_GRAD:
                        return apply(*arguments)
                    return self._profiled(arguments) if is_profiling() else body(devices.launch, *arguments)
                except (ValueError, RuntimeError, BufferError):
                    if _have_memory(tensors):
                        raise
                _check_layouts(name, tensors)
            _check_transforms(name, can_jit_trace)
            return registered(*arguments)

        return call

    def changing(self, by_copy: Callable[..., Any] | None) -> Callable[..., Any]:
        name, body, count, registered = self.name, self.body, self.tensor_count, self.registered
        changed = self.changed

        def call(*arguments: Any) -> Any:
            tensors = arguments[:count]
            if (kind := _kind(tensors)) == _PLAIN:
                try:
                    output = self._profiled(arguments) if is_profiling() else body(devices.launch, *arguments)
                    return self._mark_changed(arguments, output)
                except (ValueError, RuntimeError, BufferError):
                    if _have_memory(tensors) or by_copy is None:
                        raise
            elif kind == _OTHER and not needs_grad(*tensors) and (not by_copy or _can_trace_a_change(tensors, changed)):
                _check_transforms(name, False)
                return registered(*arguments)
            if by_copy is None:
                raise NotImplementedError(f"{name}: this op changes an argument, and has no derivative")
            return by_copy(*arguments)

        return call

    def _profiled(self, arguments: tuple[Any, ...]) -> Any:
        with record_function(f"xpu_ops::{self.name}"):
            return self.body(devices.launch, *arguments)

    def _mark_changed(self, arguments: tuple[Any, ...], output: Any) -> Any:
        for position in self.changed:
            if arguments[position] is not None:
                private.increment_version((arguments[position],))
        return output

    def _real(self, *arguments: Any) -> Any:
        if has_dual_level():  # a traced graph does not pass through `call`
            _check_transforms(self.name)
        if not self.changed:
            return self.body(devices.launch, *arguments)
        if needs_grad(*arguments[: self.tensor_count]):
            raise NotImplementedError(f"{self.name}: this graph was traced without gradients; trace it again")
        return self._mark_changed(arguments, self.body(devices.launch, *arguments))

    def _fake(self, *arguments: Any) -> Any:
        if has_dual_level():
            _check_transforms(self.name)
        return self.body(no_launch, *arguments)

    def _each_of_batch(self, info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Any, Any]:
        """The rule for torch.vmap: one call for each element."""
        if info.batch_size == 0:
            raise NotImplementedError(f"{self.name}: expected vmap over at least one element, got none")
        results = [
            self.registered(*[x if at is None else x.select(at, i) for x, at in zip(arguments, axes, strict=True)])
            for i in range(info.batch_size)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        stacked = tuple(None if each[0] is None else torch.stack(each) for each in zip(*results, strict=True))
        return stacked, tuple(None if y is None else 0 for y in stacked)


def _has_tangent(tensors: tuple[Tensor | None, ...]) -> bool:
    return any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def _have_memory(tensors: tuple[Tensor | None, ...]) -> bool:
    """False for autograd's lazy zeros, for sparse tensors, and for wrappers that look like any Tensor."""
    try:
        for x in tensors:
            if x is not None:
                x.data_ptr()
    except RuntimeError:
        return False
    return not any(x is not None and private.is_lazy_zero(x) for x in tensors)


def _can_trace_a_change(tensors: tuple[Any, ...], changed: list[int]) -> bool:
    if torch.compiler.is_exporting() or is_transformed():  # an exported program may be trained later
        return False
    for position in changed:
        # Inductor loses the offset of a changed view where shapes are dynamic, and the op would write elsewhere.
        if tensors[position] is not None and private.is_view(tensors[position]):
            return False
    # The dispatcher resolves no lazy bit of an argument that changes.
    return is_dynamo_compiling() or not (is_jit_tracing() or any(x is not None and x.is_neg() for x in tensors))


def _check_layouts(name: str, tensors: tuple[Tensor | None, ...]) -> None:
    for x in tensors:
        if x is not None and x.layout != torch.strided:
            raise TypeError(f"{name}: expected strided tensors, got one of {x.layout}")
        if x is not None and private.is_autograd_batch(x):
            raise NotImplementedError(f"{name}: this op takes no batched gradients, except through torch.vmap")


@private.run_while_tracing
def _refusal(can_jit_trace: bool) -> str:
    """Why a registered op cannot serve here, or nothing. It would drop a tangent without a word."""
    if has_dual_level():
        return "this op has no forward-mode derivative"
    if private.func_differentiates():
        return "torch.func cannot differentiate this op; use torch.autograd"
    if not can_jit_trace and is_jit_tracing():
        return "torch.jit.trace cannot record this op; use torch.export"
    return ""


def _check_transforms(name: str, can_jit_trace: bool = True) -> None:
    if refusal := _refusal(can_jit_trace):
        raise NotImplementedError(f"{name}: {refusal}")
