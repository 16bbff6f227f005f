"""`xpu-ops run`: becomes a new Python, which finds startup/sitecustomize.py first on its path.

The program so gets its own `__main__`, signals and exit status, imports torch when it chooses to, and hands the hook on
to the processes that it starts.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn

_STARTUP = Path(__file__).with_name("startup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the program and its arguments")


def run(arguments: argparse.Namespace) -> NoReturn:
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        raise ValueError("run: expected a script, or -m and a module, got neither")
    if not arguments.is_module and not os.path.exists(program[0]):
        raise FileNotFoundError(f"run: {program[0]!r} does not exist: give a Python script's path, or -m and a module")
    path = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, "-m" if arguments.is_module else "--", *program]
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": path})
