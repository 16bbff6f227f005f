"""The user's build cache. An entry is a folder that is either whole or absent."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable
from pathlib import Path


def root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xpu_ops"
    return Path(os.environ.get("XPU_OPS_CACHE") or default).resolve()


def entry(path: Path, fill: Callable[[Path], None]) -> Path:
    """Returns `path`, first calling `fill` on an empty folder that then becomes it, unless it exists."""
    if not path.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.with_name(f".{path.name}.lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.is_dir():
                draft = path.with_name(f".{path.name}.draft")
                shutil.rmtree(draft, ignore_errors=True)  # left by a killed build
                draft.mkdir()
                try:
                    fill(draft)
                    draft.rename(path)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return path


def prune(folder: Path, keep: int) -> None:
    """Removes all but the `keep` entries of `folder` that were used last."""
    for path in sorted(folder.glob("[!.]*"), key=os.path.getmtime)[:-keep]:
        # Renamed first, so that an interrupted removal leaves no partial entry.
        with contextlib.suppress(OSError):
            shutil.rmtree(path.rename(path.with_name(f".{path.name}.draft")))
            path.with_name(f".{path.name}.lock").unlink()
