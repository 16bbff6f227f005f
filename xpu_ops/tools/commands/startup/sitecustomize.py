"""Under `xpu-ops run`, Python imports this as it starts. It makes `from_pretrained` patch each model that it returns.

It imports only the standard library until then: the program may have variables to set before torch is imported.
"""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_TARGET = "transformers.modeling_utils"


class _Finder:
    """Leaves finding the module to the other finders, and adds a step after it has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != _TARGET:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        _patch_on_load(module.PreTrainedModel)


def _patch_on_load(base: Any) -> None:
    stock = base.from_pretrained.__func__

    @functools.wraps(stock)
    def from_pretrained(cls: type, *arguments: Any, **options: Any) -> Any:
        loaded = stock(cls, *arguments, **options)
        _patch(loaded[0] if isinstance(loaded, tuple) else loaded)  # a pair under `output_loading_info`
        return loaded

    base.from_pretrained = classmethod(from_pretrained)


def _patch(model: Any) -> None:
    if not importlib.util.find_spec("xpu_ops"):  # the program started the Python of another environment
        print(f"xpu_ops: {type(model).__name__} stays stock, since {sys.executable} lacks xpu_ops", file=sys.stderr)
        return
    import xpu_ops

    report = xpu_ops.patch(model)
    counts = f"{len(report.patched)} patched, {len(report.skipped)} skipped"
    print(f"xpu_ops: {type(model).__name__}: {counts}", file=sys.stderr)


def _run_hidden_sitecustomize() -> None:
    """Takes this folder off the path, and runs the file that Python would have found without it."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize")) and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_hidden_sitecustomize()
