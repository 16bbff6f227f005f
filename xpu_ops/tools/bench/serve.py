"""`xpu-ops bench serve`: times the server over HTTP on the loopback address, beside `generate` on the same model."""

import argparse
import importlib.util
import json
import socket
import statistics
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...engine.sizing import Wishes
from ...hf.decoding import engine
from ...hf.serving.service import Service
from .. import info, memory, models
from ..flags import output_file, positive
from . import shapes, vocabulary
from .decode import model_maker
from .steps import timed_call

_SAMPLING = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
_ROUNDS, _WORDS = 3, 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser, default_model=None)
    parser.add_argument("--shape", choices=shapes.NAMES, help="of the random model (default: 135m on cpu, else 1b)")
    parser.add_argument("--clients", type=positive, default=16, metavar="N", help="at once (default: %(default)s)")
    parser.add_argument("--prompt", type=positive, default=128, metavar="N", help="tokens (default: %(default)s)")
    parser.add_argument("--tokens", type=positive, metavar="N", help="of an answer (default: 16 on cpu, else 256)")
    parser.add_argument("--long", type=positive, metavar="N", help="of a long prompt (default: 1000 on cpu, else 8000)")
    parser.add_argument("--no-graph", action="store_true", help="on cuda, replay steps by plain launches, as xpu does")
    parser.add_argument("--json", type=output_file, metavar="FILE", help="write the figures")
    parser.set_defaults(all_matrices=False, gguf_type=None)


def run(arguments: argparse.Namespace) -> None:
    if missing := [name for name in ("fastapi", "uvicorn", "llguidance") if not importlib.util.find_spec(name)]:
        raise RuntimeError(f"bench serve needs the server's packages: pip install {' '.join(missing)}")
    device = models.chosen_device(arguments.device)
    is_cpu = device.type == "cpu"
    sizes = {"prompt": arguments.prompt, "tokens": arguments.tokens or (16 if is_cpu else 256)}
    sizes |= {"long": arguments.long or (1000 if is_cpu else 8000), "clients": arguments.clients}
    if sizes["tokens"] < 2:
        raise ValueError("bench serve: expected at least 2 tokens, as the first comes from the prompt, got 1")
    memory.limit_to_free(device)
    name, make = model_maker(arguments, device)
    model = make(arguments.bits)
    engine.set_launch_mode(model, uses_graph=not arguments.no_graph)
    if arguments.model:
        tokenizer = models.ModelChoice.from_arguments(arguments).tokenizer()
    else:
        tokenizer = vocabulary.random_tokenizer(model.config.get_text_config().vocab_size)
    setup = {"model": name, "device": info.describe(device), **info.versions(), "bits": arguments.bits, **sizes}
    print(f"{device}: {setup['device']}, torch {setup['torch']}, transformers {setup['transformers']}")
    print(f"{name}: {sizes['prompt']} + {sizes['tokens']} tokens, and long prompts of {sizes['long']}\n")
    results = {}
    for figure, value in measure_serving(model, tokenizer, sizes):
        results[figure] = value
        print(f"{figure:52}{value:10.2f}", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps({"setup": setup, "results": results}, indent=1) + "\n")


def measure_serving(model: Any, tokenizer: Any, sizes: dict[str, int]) -> Iterator[tuple[str, float]]:
    """Each figure's name and its value. Every answer is sampled, and runs to its full length, with no drafts."""
    from ...server.hosting import Host
    from ...server.orders import Served

    seconds = timed_call(model, 1, sizes["prompt"], do_sample=True, **_SAMPLING)
    seconds(4)
    yield "generate, tokens/s", sizes["tokens"] / statistics.median(seconds(sizes["tokens"]) for _ in range(_ROUNDS))
    context = max(sizes["long"], sizes["prompt"]) + sizes["tokens"] + 256
    wishes = Wishes(memory.for_states(model.device), context, context)
    with Service(model, wishes) as service, socket.create_server(("127.0.0.1", 0)) as listener:
        if service.refusal:
            raise RuntimeError(f"bench serve: the model is off the plan: {service.refusal}")
        service.warm_up()
        host = Host(Served("bench", service, tokenizer), logs=False)
        settings = {"port": listener.getsockname()[1], "words": vocabulary.words_of(tokenizer, _WORDS)}
        thread = threading.Thread(target=host.serve_on, args=(listener,))
        thread.start()
        try:
            yield from _figures(settings | sizes | {"sampling": _SAMPLING})
        finally:
            host.should_exit = True
            thread.join()


def _figures(settings: dict[str, Any]) -> Iterator[tuple[str, float]]:
    words = [sys.executable, "-I", str(Path(__file__).with_name("clients.py"))]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as clients:
        assert clients.stdin and clients.stdout
        with clients.stdin:
            json.dump(settings, clients.stdin)
        yield from map(json.loads, clients.stdout)
    if clients.returncode:
        raise RuntimeError("bench serve: a client has failed")
