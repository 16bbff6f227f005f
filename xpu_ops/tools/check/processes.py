"""Runs a check in a process of its own, where a crash or a lost device cannot take the report with it."""

import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

_SECONDS = 600


class ProcessRun(NamedTuple):
    results: list[str]
    """Of the stages that it completed."""
    failure: str
    """How it ended, or empty if it ran to its end."""


def in_own_process(stages: Callable[[torch.device], Iterator[str]], device: torch.device) -> ProcessRun:
    """`stages` is a global function that yields a result after each stage."""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as results:
        code = f"import sys; from {__name__} import _run; _run(*sys.argv[1:])"
        command = [sys.executable, "-c", code, f"{stages.__module__}:{stages.__name__}", str(device), results.name]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(command, env=environment, capture_output=True, errors="replace", timeout=_SECONDS)
        failure = f"ended with the status {done.returncode}: {done.stderr.strip()[-400:]}" if done.returncode else ""
        return ProcessRun([json.loads(line) for line in results], failure)


def _run(stages: str, device: str, file: str) -> None:
    with Path(file).open("w", encoding="utf-8") as results:
        for result in pkgutil.resolve_name(stages)(torch.device(device)):
            print(json.dumps(result), file=results, flush=True)
