"""The `xpu-ops` command."""

import argparse
import dataclasses
import importlib.util
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from . import __version__
from .tools import info, memory, models
from .tools.bench import decode as bench_decode
from .tools.bench import load as bench_load
from .tools.bench import ops as bench
from .tools.bench import report as bench_report
from .tools.bench import serve as bench_serve
from .tools.bench.workloads import OPS, WORKLOADS
from .tools.check import report as check
from .tools.commands import chat, generate, quantize, run, serve
from .tools.flags import output_file

# Each of these modules has `add_arguments(parser)` and `run(arguments)`.
_TOOLS = (
    ("chat", chat, "talk with a model"),
    ("serve", serve, "offer a model through the OpenAI API"),
    ("run", run, "run a Python program, and patch each model that it loads"),
    ("generate", generate, "stream text from a patched model, and time it"),
    ("quantize", quantize, "write a model in 4 or 8 bits, with its tokenizer"),
    ("bench decode", bench_decode, "time generated tokens beside stock, compiled stock and the bandwidth limit"),
    ("bench load", bench_load, "time the loading of a GGUF file beside reading it and copying it to the device"),
    ("bench serve", bench_serve, "time the server over HTTP, for one client and for many"),
)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    try:
        status = arguments.run(arguments) or 0
        sys.stdout.flush()  # here, where a closed pipe is caught
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        return 128 + signal.SIGPIPE
    except (OSError, RuntimeError, ValueError) as error:
        print(f"xpu-ops: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parse(words: Sequence[str]) -> argparse.Namespace:
    if (command := " ".join(words[:2])) in (
        "bench decode",
        "bench load",
        "bench serve",
    ):  # `bench` itself takes the names of ops
        words = [command, *words[2:]]
    return _parser().parse_args(words)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="xpu-ops", description="SYCL kernels that speed up LLMs on Intel GPUs.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    device = argparse.ArgumentParser(add_help=False)
    models.add_device_argument(device)

    for name, tool, summary in _TOOLS:
        command = commands.add_parser(name, help=summary)
        tool.add_arguments(command)
        command.set_defaults(run=tool.run)

    command = commands.add_parser("info", help="show versions and devices, and what to do about anything missing")
    command.set_defaults(run=lambda _: print(info.report()))

    command = commands.add_parser("bench", parents=[device], help="time the ops beside their peers and a copy")
    command.add_argument("ops", nargs="*", type=_op, metavar="OP", help=f"{', '.join(OPS)} (default: all)")
    command.add_argument("--json", type=output_file, metavar="FILE", help="write the figures")
    command.add_argument("--plot", type=_chart, metavar="FILE", help="draw a .png, .svg or .pdf; needs matplotlib")
    command.set_defaults(run=_bench)

    command = commands.add_parser("check", parents=[device], help="test every op on a device, and print a report")
    command.set_defaults(run=_check)
    return parser


def _bench(arguments: argparse.Namespace) -> None:
    device = models.chosen_device(arguments.device)
    memory.limit_to_free(device)
    setup = {str(device): info.describe(device), **info.versions()}
    print(f"{device}: {setup[str(device)]}, torch {setup['torch']}\n")
    results = []
    with tqdm([w for w in WORKLOADS if w.op in (arguments.ops or OPS)], leave=False) as progress:
        for workload in progress:
            progress.set_description(workload.title)
            results.append(bench.measure(workload, device))
            progress.write(bench_report.table(results[-1]) + "\n")
            if arguments.json:  # after each result, so that an interrupted run keeps what it has
                document = {"setup": setup, "results": [dataclasses.asdict(result) for result in results]}
                arguments.json.write_text(json.dumps(document, indent=1) + "\n")
    if arguments.plot:
        bench_report.plot(results, info.hardware(device), arguments.plot)


def _check(arguments: argparse.Namespace) -> int:
    report, passed = check.check(models.chosen_device(arguments.device))
    print(report)
    return 0 if passed else 1


def _op(text: str) -> str:
    if text not in OPS:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(OPS)}, got {text!r}")
    return text


def _chart(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"expected a .png, .svg or .pdf file, got {text!r}")
    if not importlib.util.find_spec("matplotlib"):
        raise argparse.ArgumentTypeError("it needs matplotlib: pip install matplotlib")
    return output_file(text)
