"""Makes a launch into a differentiable PyTorch operator, with a short path for plain eager calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ..runtime import devices

# An op's body: body(launch, *arguments) allocates the outputs, calls launch(entry, ...) and returns them.
Body = Callable[..., Any]
Launch = Callable[..., None]

_library = torch.library.Library("xpu_ops", "DEF")
_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transformed = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing


def is_plain(first: Tensor, *others: Tensor | None) -> bool:
    """Whether nothing traces, transforms or wraps these tensors, so that a kernel may be launched on them directly."""
    if is_compiling() or _dispatch_modes() or _is_transformed() or _is_jit_tracing():
        return False
    return type(first) in _PLAIN and _PLAIN.issuperset(map(type, others)) and not first.is_meta


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def can_write(out: Tensor, like: Tensor, *inputs: Tensor | None) -> bool:
    """Whether a kernel may write its contiguous result, of `like`'s shape and dtype, straight into `out`."""
    return (
        is_plain(out, like, *inputs)
        and not needs_grad(out, like, *inputs)
        and (out.shape, out.dtype) == (like.shape, like.dtype)
        and out.is_contiguous()
        and not any(x is not None and x.untyped_storage() is out.untyped_storage() for x in (like, *inputs))
    )


def define(
    schema: str, body: Body, *, save: Callable[..., None] | None = None, backward: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Registers torch.ops.xpu_ops.<name> and returns the function to call it by.

    The schema lists its tensors first. The fake kernel is `body` with a launch that does nothing, so its shapes and
    strides are the real ones. `save(ctx, inputs, output)` and `backward(ctx, *grads)` are as in
    torch.library.register_autograd, except that `backward` may leave out trailing Nones.
    """
    name, _, parameters = schema.partition("->")[0].partition("(")
    tensor_count = parameters.count("Tensor")

    def run(*arguments: Any) -> Any:
        return body(devices.launch, *arguments)

    def gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if backward is None:
            raise NotImplementedError(f"{name}: this op has no second derivative")
        found = backward(ctx, *grads)
        return (*found, *[None] * (len(ctx.needs_input_grad) - len(found)))

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = body(devices.launch, *arguments)
        if save:
            save(ctx, arguments, output)
        return output

    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(name, run, "CompositeExplicitAutograd")
    registered = getattr(torch.ops.xpu_ops, name).default
    torch.library.register_fake(registered, lambda *arguments: body(lambda *_: None, *arguments), lib=_library)
    torch.library.register_autograd(registered, gradients, setup_context=save, lib=_library)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)

    def call(*arguments: Any) -> Any:
        tensors = arguments[:tensor_count]
        if not is_plain(*tensors):
            return registered(*arguments)
        if needs_grad(*tensors) or forward_ad._current_level >= 0:  # the Function refuses a tangent
            return function.apply(*arguments)
        return body(devices.launch, *arguments)

    return call
