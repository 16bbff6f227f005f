"""Runs a module's own Python code so that nothing it depends on goes unseen.

The code gets proxies for its arguments, for `self`, and for its globals and closures. Each value that it reads
becomes a fact, which a patched module checks again on every call. So a branch that was not taken here is not taken
later either. Whatever cannot be made a fact raises `Unmatched`, and the module stays stock.
"""

import builtins
import copy
import dis
import functools
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..facts import Facts, Missing, Setting, Shared
from ..forms import Method, Unmatched
from ..functions import as_attributes, code_within, namespace_of
from .proxies import OPS, Proxy, Values, Watched, behind, real, refuse, run_op

_PLAIN = (type(None), type(...), bool, int, float, str, torch.dtype, torch.Size)
_BUILTINS = "abs all any bool enumerate float int len list max min range reversed slice sum tuple zip"
_TORCH_HOMES = ("torch", "torch.functional", "torch.nn.functional", torch.nn.functional.gelu.__module__)
# Instructions whose effects no proxy sees. An exception handler would hide that a call raised.
_UNSEEN = {
    "IMPORT_NAME": "imports",
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "changes a global"),
    **dict.fromkeys(("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"), "has a `try` or a `with`"),
    **dict.fromkeys(("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"), "has a `match`"),
}
# The path from a module to one of its settings: the name of a child or None, and then names of attributes.
Place = tuple[str | None, tuple[str, ...]]


class CodeWatcher:
    """Collects the facts of any number of runs. With `has_rank` the code may know the rank of its tensors."""

    def __init__(self, facts: Facts, *, has_rank: bool = False) -> None:
        self.facts, self.has_rank = facts, has_rank
        self._objects: dict[int, Proxy] = {}  # one for each, so that `is` keeps its meaning
        self._copies: dict[Method, Method] = {}
        self._lent: list[tuple[Any, Any]] = []  # what the code could change, and a copy of it

    def run(self, function: Any, *args: Any) -> Any:
        """The result of `function`, or None if it raises. Arguments are tensors, plain values and proxies."""
        try:
            result = self.call(function, *[self._lend(x) if _is_tensor(x) else x for x in args])
            if not all(torch.equal(x, was) if _is_tensor(x) else x == was for x, was in self._lent):
                refuse("changes an input or a setting")
            return real(result)
        except Unmatched:
            raise
        except Exception:
            return None
        finally:
            self._lent.clear()

    def module(self, module: nn.Module, answers: Mapping[str, Any], child: str | None = None) -> Proxy:
        """Stands for `module`, or for the module's `child`. `answers` replace some attributes, and make no facts."""
        given = {name: self._lend(x, is_weight=True) if _is_tensor(x) else x for name, x in answers.items()}
        self._objects[id(module)] = Proxy(_Object(self, module, child or "self", (child, ()), given))
        return self._objects[id(module)]

    def tensor(self, x: Tensor) -> Proxy:
        return Proxy(Values(x, self.has_rank))

    def read(self, owner: object, name: str, label: str, place: Place | None = None) -> Any:
        """What the code gets for an attribute, or `Missing`. `place` is the owner's, if it belongs to the module."""
        value = getattr(owner, name, Missing)
        if _is_tensor(value):
            refuse(f"reads the tensor {label}")
        is_plain = value is Missing or _is_plain(value)
        expected = copy.deepcopy(value) if is_plain else value
        if place is None:
            is_fixed = _is_of_torch(owner) and isinstance(value, (ModuleType, torch.dtype))
            if not (is_fixed or isinstance(owner, MethodType)):  # a method would keep its module alive
                self.facts.add(Shared(owner, name, expected))
        elif is_plain and type(owner) is functools.partial and name == "args":
            self.facts.add(Setting(place[0], (*place[1], name), expected, "items"))
        elif is_plain or isinstance(value, (FunctionType, BuiltinFunctionType, ModuleType, type)):
            self.facts.add(Setting(place[0], (*place[1], name), expected))
            place = None
        elif isinstance(value, MethodType) and name not in getattr(owner, "__dict__", (name,)):
            self.facts.add(Shared(type(owner), name, getattr(type(owner), name, Missing)))
            self.facts.add(Setting(place[0], (*place[1], "__dict__"), name, "lacks"))
            place = None
        elif isinstance(value, MethodType):
            place = place[0], (*place[1], name)  # its function and its object are read in turn
        else:
            place = place[0], (*place[1], name)
            self.facts.add(Setting(*place, type(value), "type"))
        return self._stand_in(value, label, place)

    def owner_of(self, method: MethodType, place: Place | None) -> Any:
        """The object that `method` is bound to: nearly always the module."""
        if id(method.__self__) in self._objects:
            return self._objects[id(method.__self__)]
        return self.read(method, "__self__", method.__name__, place)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not inspect.isfunction(function):
            refuse("is not a Python function")
        if function not in self._copies:
            self._copies[function] = self._copy(function)
        return self._copies[function](*args, **kwargs)

    def _lend(self, x: Tensor, is_weight: bool = False) -> Proxy:
        self._lent.append((x := x.clone(), x.clone()))
        return Proxy(Values(x, self.has_rank, is_weight))

    def _stand_in(self, value: Any, label: str, place: Place | None = None) -> Any:
        if value is Missing:
            return value
        if _is_plain(value):
            self._lent.append((lent := copy.deepcopy(value), value))
            return lent
        if _is_tensor(value):
            refuse(f"reads the tensor {label}")
        if id(value) not in self._objects:  # the proxy keeps the value, and so its id
            self._objects[id(value)] = Proxy(_Object(self, value, label, place, {}))
        return self._objects[id(value)]

    def _copy(self, function: Any) -> Method:
        code = function.__code__
        if unseen := _unseen_in(code):
            refuse(unseen)
        cells = tuple(
            CellType(self.read(cell, "cell_contents", name)) if _is_filled(cell) else CellType()
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        )
        defaults = tuple(self._stand_in(value, "a default") for value in function.__defaults__ or ())
        copied = FunctionType(code, {"__builtins__": _Globals(self, function)}, None, defaults, cells)
        copied.__kwdefaults__ = {name: self._stand_in(x, name) for name, x in (function.__kwdefaults__ or {}).items()}
        return copied


class _Globals(dict[str, Any]):
    """Serves as a function's builtins, beside empty globals, so that Python asks it for every global name."""

    def __init__(self, watcher: CodeWatcher, function: Any) -> None:
        self.watcher, self.namespace = watcher, namespace_of(function)

    def __missing__(self, name: str) -> Any:
        if (value := self.watcher.read(self.namespace, name, name)) is not Missing:
            return value
        if name in _BUILTINS.split():
            return getattr(builtins, name)
        if name in _OWN_BUILTINS:
            return _OWN_BUILTINS[name]
        if isinstance(error := getattr(builtins, name, None), type) and issubclass(error, Exception):
            return error
        refuse(f"calls {name}")


class _Object(Watched):
    """Anything else: a module, a config, a class, a function."""

    def __init__(
        self, watcher: CodeWatcher, value: Any, label: str, place: Place | None, answers: dict[str, Any]
    ) -> None:
        super().__init__(value, label)
        self.watcher, self.place, self.answers = watcher, place, answers

    def attribute(self, name: str) -> Any:
        if name in self.answers:
            return self.answers[name]
        label = name if self.label == "self" else f"{self.label}.{name}"
        if (value := self.watcher.read(self.value, name, label, self.place)) is Missing:
            raise AttributeError(label)
        return value

    def call(self, *args: Any, **kwargs: Any) -> Any:
        function, watcher = self.value, self.watcher
        if isinstance(function, MethodType):
            return self.attribute("__func__")(watcher.owner_of(function, self.place), *args, **kwargs)
        if type(function) is functools.partial:
            return self.attribute("func")(*self.attribute("args"), *args, **{**self.attribute("keywords"), **kwargs})
        name = getattr(function, "__name__", self.label)
        if isinstance(function, BuiltinFunctionType) and function.__self__ is math:
            return function(*args, **kwargs)
        if not _is_of_torch(function):
            return watcher.call(function, *args, **kwargs) if inspect.isfunction(function) else super().call()
        if function.__module__ in _TORCH_HOMES and name in OPS and not hasattr(function, "__wrapped__"):
            return run_op(name, function, watcher.has_rank, args, kwargs)
        return super().call()

    def operate(self, name: str, *args: Any) -> Any:
        if name == "getitem" and self.place is None and type(self.value) is dict and type(key := args[0]) is str:
            if (value := self.watcher.read(as_attributes(self.value), key, f"{self.label}[{key!r}]")) is Missing:
                raise KeyError(key)
            return value
        return super().operate(name, *args)


class Child(Watched):
    """A child that the patched module will call as stock does. The code may call it, and learn nothing else."""

    def __init__(self, name: str, answer: Callable[[Any], Any]) -> None:
        super().__init__(answer, name)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not isinstance(behind(args[0]), Values):
            refuse(f"gives {self.label} more than a tensor")
        return self.value(args[0])


def _is_tensor(x: Any) -> bool:
    return issubclass(type(x), Tensor)


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return type(value) in _PLAIN


def _is_of_torch(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return isinstance(name, str) and name.partition(".")[0] == "torch"


def _is_filled(cell: CellType) -> bool:
    try:
        return cell.cell_contents is not Missing
    except ValueError:  # a variable that was never assigned
        return False


@functools.cache
def _unseen_in(outermost: CodeType) -> str | None:
    for code in code_within(outermost):
        for instruction in dis.get_instructions(code):
            if instruction.opname in _UNSEEN:
                return _UNSEEN[instruction.opname]
            if instruction.opname in ("STORE_DEREF", "DELETE_DEREF") and instruction.argval in outermost.co_freevars:
                return "changes a closure"
    return None


def _isinstance(x: Any, kinds: Any) -> bool:
    classes = tuple(
        behind(kind).value if behind(kind) else kind for kind in (kinds if type(kinds) is tuple else [kinds])
    )
    watched = behind(x)
    if watched is None or isinstance(watched, _Object):
        return isinstance(x if watched is None else watched.value, classes)
    if isinstance(watched, Values) and set(classes) <= {Tensor, tuple, list}:
        return Tensor in classes
    refuse(f"asks for the type of {watched.label}")


def _super(*given: Any) -> Proxy:
    frame = sys._getframe(1)
    cls, this = given or (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
    own = behind(cls)
    classes = type(behind(this).value).__mro__
    return Proxy(_Super(own.watcher, this, classes[classes.index(own.value) + 1 :]))


class _Super(Watched):
    def __init__(self, watcher: CodeWatcher, this: Proxy, classes: tuple[type, ...]) -> None:
        super().__init__(this, "super()")
        self.watcher, self.classes = watcher, classes

    def attribute(self, name: str) -> Any:
        owner = next(cls for cls in self.classes if name in vars(cls))
        if not inspect.isfunction(method := vars(owner)[name]):
            return super().attribute(name)
        self.watcher.read(owner, name, name)
        return functools.partial(self.watcher.call, method, self.value)


_OWN_BUILTINS: dict[str, Any] = {"getattr": getattr, "hasattr": hasattr, "isinstance": _isinstance, "super": _super}
