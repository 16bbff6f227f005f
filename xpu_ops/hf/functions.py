"""Copies of Python functions that differ in a global, a closure cell or a parameter's name. Originals never change."""

import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from .forms import Method, Unmatched

_serial = itertools.count()


def names_used(function: Method) -> set[str]:
    """The global and attribute names in the function under all its decorators, nested functions included."""

    def walk(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from walk(constant)

    code = getattr(inspect.unwrap(function), "__code__", None)
    return set(walk(code)) if code else set()


def captured(function: Method) -> Iterator[Any]:
    """The values in a function's closure."""
    return map(_contents, function.__closure__ or ())


def with_captured(function: Method, old: object, new: object) -> Method:
    """A copy of `function` whose closure holds `new` in place of `old`."""
    cells = tuple(CellType(new) if _contents(cell) is old else cell for cell in function.__closure__ or ())
    copy = _copy(function, function.__globals__, cells)
    if vars(copy).get("__wrapped__") is old:
        vars(copy)["__wrapped__"] = new
    return copy


def with_globals(function: Method, replacements: Mapping[str, object]) -> Method:
    """A copy of `function`, decorators and all, that sees `replacements` in place of its module's globals."""
    inner = getattr(function, "__wrapped__", None)
    if not isinstance(function, FunctionType) or not (inner is None or any(v is inner for v in captured(function))):
        raise Unmatched("its method has a decorator that cannot be copied")
    if inner is not None:
        return with_captured(function, inner, with_globals(inner, replacements))
    # Dynamo finds a function's globals by importing their `__name__`, so they must be those of a registered module.
    name = f"_xpu_ops_globals_{next(_serial)}"
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(function.__globals__, **replacements, __name__=name, __spec__=None)
    return _copy(function, vars(module), function.__closure__)


def named_like(method: Method, stock: Method) -> Method:
    """Give the input of a new `method` the name that it has in `stock`, so that calls by keyword still work."""
    code = method.__code__
    argument = list(inspect.signature(stock).parameters)[1]
    if argument not in (*code.co_varnames, *code.co_freevars):
        method.__code__ = code.replace(co_varnames=(code.co_varnames[0], argument, *code.co_varnames[2:]))
    return method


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
