"""Copies of Python functions that differ in a global, a closure cell or a parameter's name. Originals never change."""

import dis
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from ..runtime.private import run_while_tracing
from .forms import Method, Unmatched

_serial = itertools.count()


def code_within(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_within(constant)


def names_used(function: Method) -> set[str]:
    """The global and attribute names in the function under all its decorators, nested functions included."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return {name for each in code_within(code) for name in each.co_names} if code else set()


def globals_used(function: Method, by: str = "LOAD_GLOBAL") -> set[str]:
    """Those of `names_used` that are read as globals, or that another instruction takes."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    instructions = (step for each in code_within(code) for step in dis.get_instructions(each)) if code else ()
    return {step.argval for step in instructions if step.opname == by}


def captured(function: Method) -> Iterator[Any]:
    """The values in a function's closure."""
    return map(_contents, function.__closure__ or ())


def under_hub(function: Any) -> Any:
    """The function behind transformers' wrappers, which may swap it for a Hub kernel or for another package's."""
    if isinstance(function, nn.Module) and hasattr(function, "kernel_layer_name"):
        function = next(filter(inspect.isfunction, captured(type(function).forward)), function)
    if getattr(function, "__globals__", {}).get("__name__") == "transformers.integrations.hub_kernels":
        function = getattr(function, "__wrapped__", function)
    return function


def with_captured(function: Method, old: object, new: object) -> Method:
    """A copy of `function` whose closure holds `new` in place of `old`."""
    cells = tuple(CellType(new) if _contents(cell) is old else cell for cell in function.__closure__ or ())
    copy = _copy(function, function.__globals__, cells)
    if vars(copy).get("__wrapped__") is old:
        vars(copy)["__wrapped__"] = new
    return copy


def with_globals(function: Method, replacements: Mapping[str, object]) -> tuple[Method, Callable[[], None]]:
    """A copy of `function`, decorators and all, that sees `replacements` in place of its module's globals.

    It sees the other globals as they were when the second result was last called.
    """
    inner = getattr(function, "__wrapped__", None)
    if not isinstance(function, FunctionType) or not (inner is None or any(v is inner for v in captured(function))):
        raise Unmatched("its method has a decorator that cannot be copied")
    if inner is not None:
        inner_copy, refresh_inner = with_globals(inner, replacements)
        return with_captured(function, inner, inner_copy), refresh_inner
    if globals_used(function, by="STORE_GLOBAL"):
        raise Unmatched("its method changes a global")
    # Dynamo finds a function's globals by importing their `__name__`, so they must be those of a registered module.
    module_name = next(name for serial in _serial if (name := f"_xpu_ops_globals_{serial}") not in sys.modules)
    module = sys.modules[module_name] = ModuleType(module_name)
    live, own = function.__globals__, vars(module)
    own.update(live, **replacements, __name__=module_name, __spec__=None)
    names = tuple(globals_used(function) - replacements.keys() - {"__name__"})

    @run_while_tracing
    def refresh() -> None:
        for name in names:
            if name in live:
                own[name] = live[name]
            elif name in own:
                own.pop(name, None)

    return _copy(function, own, function.__closure__), refresh


def own_code(function: Method, name: str) -> None:
    """Closures share a code object, and Dynamo counts its recompilations for each one. Stock classes have their own."""
    function.__code__ = function.__code__.replace(co_name=name)


def named_like(method: Method, stock: Method) -> Method:
    """Give the input of a new `method` the name that it has in `stock`, so that calls by keyword still work."""
    code = method.__code__
    argument = list(inspect.signature(stock).parameters)[1]
    if argument not in (*code.co_varnames, *code.co_freevars):
        method.__code__ = code.replace(co_varnames=(code.co_varnames[0], argument, *code.co_varnames[2:]))
    return method


class _Namespace:
    """A dictionary's items as attributes."""


_namespaces: dict[int, _Namespace] = {}  # one for each dictionary, so that equal facts compare equal


def namespace_of(function: Any) -> object:
    """An object whose attributes are the function's globals."""
    module = sys.modules.get(function.__globals__.get("__name__"))
    if type(module) is ModuleType and vars(module) is function.__globals__ and "__getattr__" not in vars(module):
        return module
    return as_attributes(function.__globals__)


def as_attributes(items: dict[str, Any]) -> object:
    namespace = _namespaces.setdefault(id(items), _Namespace())
    namespace.__dict__ = items
    return namespace


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that was never assigned
        return None


def _copy(function: Method, namespace: dict[str, Any], closure: tuple[CellType, ...] | None) -> Method:
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, closure)
    for attribute in ("__kwdefaults__", "__annotations__", "__qualname__", "__module__", "__doc__"):
        setattr(copy, attribute, getattr(function, attribute))
    vars(copy).update(vars(function))
    return copy
