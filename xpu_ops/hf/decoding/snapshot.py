"""Notices any change to a model that could change what its decode step computes, or where its weights are.

Each `generate` asks, and a model has hundreds of modules. So the snapshot keeps the model's own dictionaries, and
every loop over them runs in C.
"""

import copy
import sys
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime import private
from ..swap import form_of, is_stale
from . import seams

_PLAIN = (bool, int, float, str, type(None))
MOST_SCALES = 4096  # elements of a tensor whose values are compared
_form = attrgetter("dtype", "shape")


class Snapshot:
    """Modules in `volatile` may change their own attributes and buffers.

    It keeps no module and no replaced tensor alive, and lets go of everything once one of the modules has gone.
    """

    def __init__(self, model: nn.Module, volatile: Collection[nn.Module] = ()) -> None:
        everyone = list(model.modules())
        modules = [module for module in everyone if not any(module is other for other in volatile)]
        self._kept: _Kept | None = _Kept(everyone, modules)
        own = weakref.ref(self)

        def let_go(_: object) -> None:
            if snapshot := own():
                snapshot._kept = None

        self._everyone = [weakref.ref(module, let_go) for module in everyone]
        self._patched = list({type(m): weakref.ref(m) for m in modules if form_of(m)}.values())
        # A bound method, say, may lead back to a module. Attributes beside one are compared by their addresses.
        self._entangled = [weakref.ref(module) for module in modules if not _is_detached(module)]
        self._state = self._read(self._kept)[0]

    def weights_if_unchanged(self) -> list[Any] | None:
        """The storages of the model's tensors. Whoever holds them may replay a plan, whatever another thread does."""
        if (kept := self._kept) is None:
            return None
        try:
            if kept.tables != kept.copies:
                return None
            state, storages = self._read(kept)
            return storages if state == self._state else None
        except (RuntimeError, TypeError, ValueError):  # an attribute has become an array, or a module is going
            return None

    def _read(self, kept: "_Kept") -> tuple[list[Any], list[Any]]:
        tensors = _tensors_in(kept.tensor_tables)
        others = kept.other_tables + [_lasting(vars(module())) for module in self._entangled]
        state: list[Any] = [
            [type(module()) for module in self._everyone],
            list(map(len, others)),
            list(map(id, _values_of(others))),
            list(map(type, tensors)),
            list(map(len, kept.tensor_tables)),
            [seams.attention_functions(config) for config in kept.configs],
            [is_stale(m) for ref in self._patched if (m := ref()) is not None and form_of(m)],  # one for each class
        ]
        try:
            state += [list(map(read, tensors)) for read in (Tensor.data_ptr, Tensor.is_contiguous, _form)]
            storages = list(map(Tensor.untyped_storage, tensors))
            state.append(_bytes_of(_tensors_in(kept.buffer_tables) + kept.attribute_tensors()))  # last, as it waits
            return state, storages
        except RuntimeError:  # a wrapped tensor, with which the model has no plan
            return state, []


class _Kept:
    """`tables` are live and `copies` as they were. The other tables hold modules and tensors, and are not copied."""

    def __init__(self, everyone: list[nn.Module], modules: list[nn.Module]) -> None:
        self.tensor_tables = [read(m) for m in modules for read in (private.parameters_of, private.buffers_of)]
        self.other_tables = [*map(private.children_of, modules), *chain(*map(private.forward_hooks_of, everyone))]
        self.buffer_tables = list(filter(None, map(private.buffers_of, modules)))
        self._attributes = [weakref.ref(x) for m in modules for x in vars(m).values() if type(x) is Tensor]
        self.configs = list({id(c): c for module in modules if (c := vars(module).get("config")) is not None}.values())

        classes = {base for module in modules for base in type(module).__mro__[:-1]}
        files = {sys.modules.get(type(module).__module__) for module in modules} - {None, sys.modules["__main__"]}
        shallow: list[Mapping[str, Any]] = [*map(vars, filter(_is_detached, modules)), *map(vars, (*classes, *files))]
        attributes = [value for module in modules for value in vars(module).values()]
        own = [x for module in modules for name, x in vars(module).items() if name not in _TORCH_ATTRIBUTES]
        settings = [x for x in own if type(x) in (list, dict, set) and not any(True for _ in _objects_in(x))]
        deep = [*settings, *(getattr(config, "__dict__", {}) for config in self.configs)]
        self.tables = [*shallow, *deep]
        self.copies = [*map(dict, shallow), *copy.deepcopy(deep, {id(x): x for x in _objects_in(deep)})]
        self._numbers = [x for x in attributes if isinstance(x, _PLAIN)]  # so that no other takes their addresses

    def attribute_tensors(self) -> list[Tensor]:
        return [x for reference in self._attributes if (x := reference()) is not None]


def _bytes_of(tensors: list[Tensor]) -> list[bytes]:
    """A plan may hold the value of a scale and not its address, and a write through `.data` shows in nothing else."""
    alike = defaultdict(list)
    for x in tensors:
        if x.dim() <= 1 and x.is_floating_point() and x.numel() <= MOST_SCALES and not x.is_meta:
            alike[x.device, x.dtype].append(x if x.dim() else x[None])
    return [bytes(torch.cat(parts).detach().view(torch.uint8).tolist()) for parts in alike.values()]


def _values_of(tables: list[dict[Any, Any]]) -> Iterator[Any]:
    return chain.from_iterable(map(dict.values, filter(None, tables)))


def _tensors_in(tables: list[dict[Any, Any]]) -> list[Tensor]:
    return [x for x in _values_of(tables) if x is not None]


def _is_detached(module: nn.Module) -> bool:
    """Whether its attributes, apart from torch's own tables, lead to no module and no tensor."""
    state = vars(module)
    own = [state[name] for name in state.keys() - _TORCH_ATTRIBUTES - {"config"}]
    return seams.SHIFT_OF_CALL not in state and all(isinstance(x, (type, torch.dtype)) for x in _objects_in(own))


def _lasting(attributes: dict[str, Any]) -> dict[str, Any]:
    return attributes | {seams.SHIFT_OF_CALL: None} if seams.SHIFT_OF_CALL in attributes else attributes


def _objects_in(value: Any) -> Iterable[Any]:
    """What containers hold besides plain values."""
    if isinstance(value, (list, tuple, set, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _objects_in(item)
    elif not isinstance(value, _PLAIN):
        yield value


_TORCH_ATTRIBUTES = vars(nn.Module()).keys()
