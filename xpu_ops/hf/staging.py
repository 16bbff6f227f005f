"""Replaces the checkpoint in a folder, all or nothing.

The new files are written to a hidden staging folder inside it. One rename then puts a config.json in place whose
`transformers_weights` names the staged weights, and from there the folder loads as the new model. The weights are
linked under their usual names, and a last rename drops that setting. An exception undoes the steps in reverse, so a
process that is killed at any point leaves one whole model.
"""

import errno
import fcntl
import json
import os
import re
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

STAGING_PREFIX = ".xpu_ops-saving-"
NAMED_WEIGHTS = "transformers_weights"
_CONFIG = "config.json"
_SHARD = r"-\d{5}-of-\d{5}"

_Undo = list[Callable[[], object]]


@contextmanager
def staged(folder: Path, variant: str | None, outdated: Iterable[str] = ()) -> Iterator[Path]:
    """Gives an empty folder of the same name to write to. Its files replace the checkpoint in `folder` afterwards.

    The old files that `outdated` names go too.
    """
    work = folder / f"{STAGING_PREFIX}{uuid.uuid4().hex}"
    new = work / "new" / (folder.resolve().name or "model")  # `push_to_hub` names its repository after it
    with _undone_on_failure() as undo, ExitStack() as stack:
        _make_folders(folder, undo)
        stack.callback(_remove_unless_in_use, work)
        with _locked(folder):
            new.mkdir(parents=True)
            stack.enter_context(_locked(work))
        yield new
        with _locked(folder):
            if _Commit(folder, work, new, variant).run(outdated):
                _remove_abandoned(folder)


@contextmanager
def _undone_on_failure() -> Iterator[_Undo]:
    """It stops at a step that fails too: the folder is whole after any number of them, but not if one is skipped."""
    steps: _Undo = []
    try:
        yield steps
    except BaseException:
        for step in reversed(steps):
            step()
        raise


class _Commit:
    def __init__(self, folder: Path, work: Path, new: Path, variant: str | None) -> None:
        self.folder, self.work, self.new, self.is_variant = folder, work, new, bool(variant)
        tag = re.escape(f".{variant}") if variant else ""
        self.weights = re.compile(
            rf"(model|pytorch_model)({tag}(\.safetensors)?({_SHARD})?\.(safetensors|bin)"
            rf"|\.(safetensors|bin)\.index{tag}\.json)"
        )
        self.undo: _Undo = []

    def run(self, outdated: Iterable[str]) -> bool:
        """Whether it has replaced a whole checkpoint. In a distributed run, only the main process writes one."""
        names = sorted(str(path.relative_to(self.new)) for path in self.new.rglob("*") if path.is_file())
        configs = [name for name in names if name in (_CONFIG, "adapter_config.json")]
        for name in names:
            _flush(self.new / name)
        weights = [name for name in names if _CONFIG in names and self.weights.fullmatch(name)]
        if weights:
            self._check_neighbours()
        code = [name for name in names if name.endswith(".py")]  # which the new configuration may name
        with _undone_on_failure() as self.undo:
            for name in code:
                self._put(self.new / name, name)
            if weights:
                self._put(self._pointing_config(weights), _CONFIG)
                _flush(self.folder)
                self._replace_weights(weights)
            for name in outdated:
                if name not in names and (self.folder / name).is_file():
                    self._set_aside(self.folder / name)
            for name in [name for name in names if name not in (*weights, *code, *configs)] + configs:
                self._put(self.new / name, name)
            _flush(self.folder)
        return bool(weights)

    def _check_neighbours(self) -> None:
        """Variants share one config.json, and transformers puts an adapter on whatever model lies beside it."""
        if self.is_variant and (self.folder / _CONFIG).is_file():
            old, new = (json.loads((place / _CONFIG).read_bytes()) for place in (self.folder, self.new))
            has_default = any((self.folder / f"model.safetensors{end}").exists() for end in ("", ".index.json"))
            if has_default and old.get("quantization_config") != new.get("quantization_config"):
                raise ValueError(
                    f"save_pretrained: this variant is quantised otherwise than the weights in {self.folder}, "
                    "and one config.json cannot describe both: save it to a folder of its own"
                )
        if (self.folder / "adapter_config.json").exists():
            warnings.warn(
                f"save_pretrained: {self.folder} also holds an adapter, which from_pretrained will apply to this model",
                stacklevel=1,
            )

    def _pointing_config(self, weights: list[str]) -> Path:
        """An index names its shards from the checkpoint's folder, so the staged ones need an index of their own."""
        named, within = self.new / weights[0], self.new.relative_to(self.folder)
        if index := next((name for name in weights if name.endswith(".json")), None):
            content = json.loads((self.new / index).read_bytes())
            content["weight_map"] = {key: str(within / file) for key, file in content["weight_map"].items()}
            named = _write_json(self.new / f"staged.{index.split('.')[1]}.index.json", content)
        config = json.loads((self.new / _CONFIG).read_bytes())
        return _write_json(self.work / _CONFIG, config | {NAMED_WEIGHTS: str(named.relative_to(self.folder))})

    def _replace_weights(self, weights: list[str]) -> None:
        """Old safetensors would hide new weights of any kind. An old pickle beside new safetensors hides nothing."""
        keeps_pickles = any("safetensors" in name for name in weights)
        for old in sorted(self.folder.iterdir()):
            if self.weights.fullmatch(old.name) and not (keeps_pickles and ".bin" in old.name):
                self._set_aside(old)
        for name in weights:
            self.undo.append(partial((self.folder / name).unlink, missing_ok=True))
            _duplicate(self.new / name, self.folder / name)

    def _set_aside(self, old: Path) -> None:
        self.undo.append(partial(_move_if_there, kept := self._spare_path(), old))
        os.replace(old, kept)

    def _put(self, source: Path, name: str) -> None:
        """The name leads to a whole file at every moment. Each undo is noted before its step, in case of Ctrl-C."""
        target = self.folder / name
        _make_folders(target.parent, self.undo)
        if os.path.lexists(target):
            _duplicate(target, kept := self._spare_path())
            self.undo.append(partial(os.replace, kept, target))
        else:
            self.undo.append(partial(target.unlink, missing_ok=True))
        _duplicate(source, spare := self._spare_path())
        if target.is_file() and not target.is_symlink():
            with suppress(PermissionError):
                shutil.copymode(target, spare)
        os.replace(spare, target)

    def _spare_path(self) -> Path:
        return self.work / uuid.uuid4().hex


def _make_folders(folder: Path, undo: _Undo) -> None:
    for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
        undo.append(partial(_remove_if_empty, missing))
        missing.mkdir(exist_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _move_if_there(source: Path, target: Path) -> None:
    if os.path.lexists(source):
        os.replace(source, target)


def _duplicate(source: Path, target: Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # exFAT and many network drives have no hard links
        shutil.copy2(source, target, follow_symlinks=False)
        if not target.is_symlink():
            _flush(target)


def _write_json(path: Path, content: object) -> Path:
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")
    _flush(path)
    return path


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _flush(path: Path) -> None:
    """A full disk may show only now, and a rename must not reach the disk before the bytes that it names."""
    with _opened(path) as descriptor:
        _where_supported(partial(os.fsync, descriptor))


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[bool]:
    """Gives whether it holds the lock."""
    with _opened(folder) as descriptor:
        yield _where_supported(partial(fcntl.flock, descriptor, fcntl.LOCK_EX | flags))


def _where_supported(call: Callable[[], object]) -> bool:
    """Some network file systems neither lock nor flush a folder."""
    try:
        call()
    except OSError as error:
        if error.errno not in (errno.EBADF, errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        return False
    return True


def _remove_abandoned(folder: Path) -> None:
    """The staging folders of saves that were killed. A save that still runs holds the lock on its own."""
    for work in folder.glob(f"{STAGING_PREFIX}*"):
        with suppress(OSError), _locked(work, fcntl.LOCK_NB) as is_abandoned:
            if is_abandoned:
                _remove_unless_in_use(work)


def _remove_unless_in_use(work: Path) -> None:
    """config.json still names the staged weights if the undoing failed too, or after a kill."""
    config = work.with_name(_CONFIG)
    if not (config.is_file() and work.name.encode() in config.read_bytes()):
        try:
            shutil.rmtree(work, ignore_errors=True)
        except KeyboardInterrupt:  # deleting old weights takes a while
            shutil.rmtree(work, ignore_errors=True)
            raise
