"""`xpu-ops serve`: checks what it can, takes the port, and hands over to transformers' server."""

import argparse
import importlib.util
import socket
from importlib import metadata

from .. import models

# The first release whose server takes its models from a loader that can be replaced.
OLDEST_TRANSFORMERS = (5, 26)
_PACKAGES = ("transformers", "fastapi", "uvicorn", "openai")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    if lacking := what_is_lacking():
        raise RuntimeError(f"serve needs {lacking}: pip install 'transformers>=5.26' fastapi openai uvicorn")
    source = models.ModelChoice.from_arguments(arguments)
    with _listen(arguments.host, arguments.port) as listener:
        from .server import Server

        Server(source, listener)


def what_is_lacking() -> str | None:
    if missing := [name for name in _PACKAGES if not importlib.util.find_spec(name)]:
        return ", ".join(missing)
    version = metadata.version("transformers")
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TRANSFORMERS:
        return f"a transformers newer than {version}"
    return None


def _listen(host: str, port: int) -> socket.socket:
    """Before the model loads: a port that is taken fails at once, and an early client waits in line."""
    if not host.strip():  # to `bind` that would mean every address
        raise ValueError("serve: expected an address for --host, got an empty one")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}. Try another --port or --host") from None


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, got {text!r}")
    return int(text)
