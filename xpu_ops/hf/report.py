"""What `patch` did to a model."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

_NOT_THE_MODEL = (
    "xpu_ops.patch changes the model in place and returns a report: "
    "write `xpu_ops.patch(model)`, not `model = xpu_ops.patch(model)`."
)


@dataclass(frozen=True)
class Entry:
    """One op in one module."""

    op: str
    name: str
    """The module's name in `model.named_modules()`."""
    module_type: str
    detail: str
    """The form that was recognised, or the reason why the module stays stock."""


@dataclass(frozen=True)
class DecodeVerdict:
    """Whether `generate` decodes on the plan, as the model is when this is first read. It is true if so."""

    is_planned: bool
    detail: str
    """What a token takes, or the reason why it goes through the model's own forward."""

    @classmethod
    def deferred(cls, find: Callable[[], "DecodeVerdict"]) -> "DecodeVerdict":
        """It takes the fields of `find()` when one is first read."""
        verdict = object.__new__(cls)
        vars(verdict)["_find"] = find
        return verdict

    if not TYPE_CHECKING:  # which would then accept any attribute

        def __getattr__(self, name: str) -> object:
            if name in ("is_planned", "detail") and (find := vars(self).get("_find")):
                vars(self).update(vars(find()), _find=None)
            return object.__getattribute__(self, name)

    def __reduce__(self) -> tuple[type, tuple[bool, str]]:
        return DecodeVerdict, (self.is_planned, self.detail)

    def __bool__(self) -> bool:
        return self.is_planned

    def __str__(self) -> str:
        return f"{'on' if self else 'not on'} the plan: {self.detail}"


@dataclass(frozen=True, repr=False)
class PatchReport:
    """The modules that now run a kernel, and those that look as if they could but stay stock."""

    ops: tuple[str, ...]
    patched: tuple[Entry, ...]
    skipped: tuple[Entry, ...]
    decode: DecodeVerdict | None = None
    """None unless "decode" is among `ops`."""

    if not TYPE_CHECKING:  # which would then accept any attribute

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"'PatchReport' has no attribute {name!r}. {_NOT_THE_MODEL}")

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"'PatchReport' is not callable. {_NOT_THE_MODEL}")

    def __repr__(self) -> str:
        lines = [f"xpu_ops: {len(self.patched)} patched, {len(self.skipped)} skipped"]
        for op in dict.fromkeys((*self.ops, *(entry.op for entry in self.patched + self.skipped))):
            found = [
                f"{status} {count} x {module_type}: {detail}"
                for status, entries in (("patched", self.patched), ("skipped", self.skipped))
                for (module_type, detail), count in Counter(
                    (entry.module_type, entry.detail) for entry in entries if entry.op == op
                ).items()
            ]
            if op == "decode" and self.decode is not None:
                found = [str(self.decode)]
            lines += [f"  {op:<10} {line}" for line in found or ["not found in this model"]]
        return "\n".join(lines)
