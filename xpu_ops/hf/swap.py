"""Changing one module's class to a patched subclass, and back.

The class is the only thing that changes. Parameters, buffers, children and hooks stay the same objects, other
instances of the stock class never notice, and copies of the module are patched as it is.
"""

import copyreg
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, SupportsIndex

from torch import nn
from torch.nn.utils import parametrize

from . import workarounds
from .facts import guard_of
from .forms import Form, Unmatched
from .forwards import hub_forward, redirect
from .functions import own_code

_ORIGIN = "_xpu_ops_origin"  # on a patched class: (stock class, form)
_OVERRIDDEN = "_xpu_ops_overridden"  # on a patched class: the stock methods that it stands in for
_HUB_FORWARD = "_xpu_ops_hub_forward"  # on a patched module: the Hub kernel that it ran before

_classes: dict[object, type[nn.Module]] = {}
# What to call with a module that a pickle or a copy brings, and that is stale. The probes are a layer above this file.
on_stale_load: list[Callable[[nn.Module], None]] = []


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


def is_stale(module: nn.Module) -> bool:
    """Whether a patched module's code or settings are no longer those that it was probed with."""
    stock, form = getattr(type(module), _ORIGIN)
    return form.is_guarded and not (_is_current(type(module)) and guard_of(stock, form).holds(module))


def plan_patch(module: nn.Module, form: Form) -> Swap:
    if parametrize.is_parametrized(module):
        raise Unmatched("its weight is parametrized")
    stock = type(module)
    cls = _patched_class(stock, form)
    if cls.forward is stock.forward:
        return Swap(module, cls, {})
    hub = hub_forward(module)
    attributes = redirect(module, hub.__func__ if hub else stock.forward, cls.forward)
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
    attributes = redirect(module, patched.forward, forward)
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
    """Pickles name this function."""
    if (stock, form) not in _classes or not _is_current(_classes[stock, form]):
        workarounds.install()
        _classes[stock, form] = _subclass(stock, form)
    return _classes[stock, form]


def _is_current(cls: type) -> bool:
    """Other libraries assign to a class's methods."""
    stock, _ = getattr(cls, _ORIGIN)
    return all(getattr(stock, name, None) == method for name, method in getattr(cls, _OVERRIDDEN).items())


@functools.cache
def _metaclass(of_stock: Any) -> type:
    """pickle finds a class by its name, which leads to the stock one. Only a metaclass can tell it otherwise."""

    def reduce(cls: type) -> Any:
        return (_patched_class, vars(cls)[_ORIGIN]) if _ORIGIN in vars(cls) else cls.__qualname__

    metaclass = type("Patched", (of_stock,), {})
    copyreg.pickle(metaclass, reduce)
    return metaclass


def _subclass(stock: type[nn.Module], form: Form) -> type[nn.Module]:
    def reduce_ex(self: nn.Module, protocol: SupportsIndex) -> Any:
        reduced = stock.__reduce_ex__(self, protocol)
        return (_revive, (stock, form), *reduced[2:]) if type(self) is cls else reduced

    def setstate(self: nn.Module, state: Any) -> None:
        """Facts are about one process's code, so a loaded module is probed again."""
        stock.__setstate__(self, state)
        if is_stale(self):
            for renew in on_stale_load:
                renew(self)

    methods = form.methods(stock)
    for name, method in methods.items():
        own_code(method, f"{stock.__name__}_{name}")
    namespace: dict[str, Any] = {
        **methods,
        _OVERRIDDEN: {name: getattr(stock, name, None) for name in methods},
        _ORIGIN: (stock, form),
        "__reduce_ex__": reduce_ex,
        "__setstate__": setstate,
        # transformers and Accelerate find modules by the names of their classes.
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
    }
    if hasattr(stock, "kernel_layer_name"):
        # Otherwise every `train()` and `eval()` puts the Hub's kernel back over ours.
        namespace["kernel_layer_name"] = _Absent()
    cls = _metaclass(stock.__class__)(stock.__name__, form.bases(stock), namespace)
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
