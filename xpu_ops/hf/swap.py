"""Changing one module's class to a patched subclass, and back.

The class is the only thing that changes. Parameters, buffers, children and hooks stay the same objects, other
instances of the stock class never notice, and copies of the module are patched as it is.
"""

import warnings
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, SupportsIndex

from torch import nn
from torch.nn.utils import parametrize

from .forms import Form, Method, Unmatched
from .functions import captured, with_captured

_ORIGIN = "_xpu_ops_origin"  # on a patched class: (stock class, form)
_HUB_FORWARD = "_xpu_ops_hub_forward"  # on a patched module: the Hub kernel that it ran before
_MAX_WRAPPERS = 8

_classes: dict[object, type[nn.Module]] = {}


@dataclass(frozen=True)
class Swap:
    """A change to one module, worked out but not yet made."""

    module: nn.Module
    cls: type[nn.Module]
    attributes: dict[str, Any]
    """Instance attributes to set. None deletes one."""

    def apply(self) -> None:
        self.module.__class__ = self.cls
        state = vars(self.module)
        # Some torch releases check a compiled module's class only once its dictionary has changed.
        state[_ORIGIN] = None
        del state[_ORIGIN]
        for name, value in self.attributes.items():
            if value is None:
                state.pop(name, None)
            else:
                state[name] = value

    def inverse(self) -> "Swap":
        return Swap(self.module, type(self.module), {name: vars(self.module).get(name) for name in self.attributes})


def form_of(module: nn.Module) -> Form | None:
    """The form that the module is patched with."""
    origin = getattr(type(module), _ORIGIN, None)
    return origin[1] if origin else None


def runs_class_forward(module: nn.Module) -> bool:
    """Whether calling the module reaches its class's `forward`, or a Hub kernel that stands for it."""
    forward = type(module).forward
    return _hub_forward(module) is not None or _redirect(module, forward, forward) is not None


def plan_patch(module: nn.Module, form: Form) -> Swap:
    if parametrize.is_parametrized(module):
        raise Unmatched("its weight is parametrized")
    stock = type(module)
    cls = _patched_class(stock, form)
    if cls.forward is stock.forward:
        return Swap(module, cls, {})
    hub = _hub_forward(module)
    attributes = _redirect(module, hub.__func__ if hub else stock.forward, cls.forward)
    if attributes is None:
        raise Unmatched("something else has replaced this module's forward")
    return Swap(module, cls, {**attributes, _HUB_FORWARD: hub})


def plan_unpatch(module: nn.Module) -> Swap:
    patched = type(module)
    cls = _without_patch(patched)
    if cls.forward is patched.forward:
        return Swap(module, cls, {})
    # A pickle stores a bound method by name, so it brings a Hub kernel back as the class's own forward.
    hub = vars(module).get(_HUB_FORWARD)
    forward = hub.__func__ if hub and hub.__func__ is not patched.forward else cls.forward
    attributes = _redirect(module, patched.forward, forward)
    if attributes is None:
        warnings.warn(
            f"xpu_ops.unpatch: something has replaced the forward of a {cls.__name__} since it was patched, "
            "and may still call the kernel",
            RuntimeWarning,
            stacklevel=3,
        )
    return Swap(module, cls, {**(attributes or {}), _HUB_FORWARD: None})


class _Absent:
    """Hides an inherited class attribute from `hasattr`."""

    def __get__(self, instance: object, owner: type | None = None) -> None:
        raise AttributeError("a module that xpu_ops has patched takes no Hub kernel")


def _patched_class(stock: type[nn.Module], form: Form) -> type[nn.Module]:
    key = (stock, stock.forward, form)  # other libraries assign to a class's `forward`
    if key not in _classes:
        _classes[key] = _subclass(stock, form)
    return _classes[key]


def _subclass(stock: type[nn.Module], form: Form) -> type[nn.Module]:
    def reduce_ex(self: nn.Module, protocol: SupportsIndex) -> Any:
        reduced = stock.__reduce_ex__(self, protocol)
        return (_revive, (stock, form), *reduced[2:]) if type(self) is cls else reduced

    namespace: dict[str, Any] = {
        **form.methods(stock),
        _ORIGIN: (stock, form),
        "__reduce_ex__": reduce_ex,
        # transformers and Accelerate find modules by the names of their classes.
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
    }
    if hasattr(stock, "kernel_layer_name"):
        # Otherwise every `train()` and `eval()` puts the Hub's kernel back over ours.
        namespace["kernel_layer_name"] = _Absent()
    cls = type(stock.__name__, form.bases(stock), namespace)
    return cls


def _revive(stock: type[nn.Module], form: Form) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(_patched_class(stock, form))


def _without_patch(cls: type) -> Any:
    """FSDP2 and parametrizations put a class of their own on top of ours. That one stays."""
    if _ORIGIN in vars(cls):
        return vars(cls)[_ORIGIN][0]
    if not hasattr(cls, _ORIGIN):
        return cls
    return type(cls.__name__, tuple(map(_without_patch, cls.__bases__)), dict(vars(cls)))


def _forward_slot(module: nn.Module) -> str | None:
    """The instance attribute that hides the class's forward. Accelerate's hook looks `_old_forward` up on each call."""
    return next((name for name in ("_old_forward", "forward") if name in vars(module)), None)


def _hub_forward(module: nn.Module) -> MethodType | None:
    slot = _forward_slot(module)
    forward = vars(module)[slot] if slot and "_kernel_repo" in vars(module) else None
    return forward if isinstance(forward, MethodType) else None


def _redirect(module: nn.Module, old: Method, new: Method) -> dict[str, Any] | None:
    """The instance attributes that make the module call `new` where it calls `old`; None if it does not call `old`."""

    def rebuilt(value: object, depth: int) -> Method | None:
        if isinstance(value, MethodType) and value.__self__ is module and value.__func__ is old:
            return MethodType(new, module)
        if isinstance(value, FunctionType) and depth:  # tensor parallelism's wrapper holds the bound method
            for inner in captured(value):
                if replacement := rebuilt(inner, depth - 1):
                    return with_captured(value, inner, replacement)
        return None

    slot = _forward_slot(module)
    if slot is None:
        return {}
    forward = rebuilt(vars(module)[slot], _MAX_WRAPPERS)
    return None if forward is None else {slot: forward}
