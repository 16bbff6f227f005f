"""`xpu-ops serve`: checks what it can, takes the port, loads the model and offers it."""

import argparse
import importlib.util
import ipaddress
import os
import signal
import socket
import sys

from .. import models
from . import drafts, prompts, services

KEY_VARIABLE = "XPU_OPS_API_KEY"
_PACKAGES = ("transformers", "fastapi", "uvicorn", "llguidance")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help=f"which clients must send (default: ${KEY_VARIABLE}, or none)")
    parser.add_argument(
        "--allow-origin",
        action="append",
        default=[],
        metavar="URL",
        help="a web page that may call it, or *; repeat it",
    )
    parser.add_argument("--served-name", metavar="NAME", help="what requests call the model (default: as in --model)")
    services.add_arguments(parser, has_slots=True)
    drafts.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if missing := lacking_packages():
        raise RuntimeError(f"serve needs {', '.join(missing)}: pip install {' '.join(missing)}")
    key = os.environ.get(KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise ValueError(f"serve: expected printable ASCII with no space around it as --api-key or {KEY_VARIABLE}")
    source = models.ModelChoice.from_arguments(arguments)
    # Uvicorn stops, and then raises the signal again. By default that would skip Python's own clean-up.
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with _listen(arguments.host, arguments.port) as listener:
            _serve(arguments, source, listener, key)
    finally:
        signal.signal(signal.SIGTERM, handler)


def lacking_packages() -> list[str]:
    return [name for name in _PACKAGES if not importlib.util.find_spec(name)]


def _serve(arguments: argparse.Namespace, source: models.ModelChoice, listener: socket.socket, key: str | None) -> None:
    from ...server.hosting import Host
    from ...server.orders import Served

    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if ":" in host else host
    prompts.note(f"loading {source.name} on {source.device}, to serve it at http://{address}:{port}/v1")
    if not key and not ipaddress.ip_address(host).is_loopback:
        prompts.note(f"warning: anyone who reaches {address} can use this server: set --api-key or {KEY_VARIABLE}")
    longest, tokenizer = services.longest_context(source, arguments.context), source.tokenizer()
    with services.running(source, tokenizer, arguments, longest) as service:
        served = Served(arguments.served_name or source.name, service, tokenizer)
        with source.fitting():
            service.warm_up()
        pool = "" if service.scheduler is None else f", and a KV cache of {service.scheduler.sizes.pool} in all"
        prompts.note(f"ready: {service.slots} at a time, with a context of {service.context} tokens{pool}")
        Host(served, key, [origin.rstrip("/") for origin in arguments.allow_origin]).serve_on(listener)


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
