"""`xpu-ops bench decode`: times `generate` on the plan beside the best that a user has without it, in one run."""

import argparse
import contextlib
import dataclasses
import gc
import importlib.util
import json
import re
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

import xpu_ops

from ...hf.checkpoint.matrices import MatrixParameter, find_matrices
from ...hf.checkpoint.quantizing import Recipe
from ...hf.decoding import engine
from ...runtime import gpu_driver, private
from .. import info, memory, models
from ..flags import output_file, positive
from ..memory import free_bytes
from . import shapes, texts
from .gguf_mixes import MIXES, GgufMix
from .int4_peer import use_torch_int4
from .random_weights import layout_of, random_model, with_random_lora, without_matrices
from .steps import measure_steps, timed_call
from .timer import peak_bytes, time_calls
from .traffic import step_bytes, weight_bytes

OURS, PLAIN = "xpu_ops", "xpu_ops, plain launches"
STOCK, COMPILED, INT4 = "stock", "stock, compiled", "torch's 4-bit matmul, compiled"
_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9}
_ROUNDS, _COPY_BYTES = 3, 1 << 29


@dataclasses.dataclass(frozen=True)
class DecodeFigures:
    token_ms: float
    token_bytes: int
    """That a step must move: the weights that it reads, the KV cache at its mean length, and recurrent state."""
    first_token_ms: float
    first_call_s: float
    """What the first call takes beyond a later one."""
    peak_bytes: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser, default_model=None)
    parser.add_argument("--shape", choices=shapes.NAMES, help="of the random model (default: 135m on cpu, else 1b)")
    parser.add_argument("--all-matrices", action="store_true", help="give its head and embedding --bits too, not 8")
    parser.add_argument(
        "--gguf-type", choices=MIXES, help="give it such a GGUF file's mix of types; with --bits, only its experts"
    )
    parser.add_argument("--lora", type=positive, metavar="RANK", help="add a random adapter to its linear layers")
    parser.add_argument("--prompt", type=positive, default=128, metavar="N", help="tokens (default: %(default)s)")
    parser.add_argument("--tokens", type=positive, metavar="N", help="to generate (default: 32 on cpu, else 256)")
    parser.add_argument("--batch-size", "--rows", dest="rows", type=positive, default=1, metavar="N", help="default: 1")
    parser.add_argument("--sample", action="store_true", help="temperature 0.7, top-k 50 and top-p 0.9, not greedy")
    parser.add_argument("--no-peers", action="store_true", help="time xpu_ops alone; compiling takes minutes")
    parser.add_argument(
        "--steps", action="store_true", help="time batches of up to 32, short prompts and drafts, with no peers"
    )
    parser.add_argument("--texts", action="store_true", help="time look-up's drafts on real text; needs --model")
    parser.add_argument("--json", type=output_file, metavar="FILE", help="write the figures")


def run(arguments: argparse.Namespace) -> None:
    device = models.chosen_device(arguments.device)
    tokens = arguments.tokens or (32 if device.type == "cpu" and not arguments.texts else 256)
    if tokens < 2:
        raise ValueError("bench decode: expected at least 2 tokens, as the first comes from the prompt, got 1")
    if arguments.model and (arguments.shape or arguments.all_matrices):
        raise ValueError("bench decode: --shape and --all-matrices are for a random model, not for --model")
    if arguments.merge and not arguments.model:
        raise ValueError("bench decode: --merge is for an adapter that --model names")
    if arguments.model and arguments.gguf_type:
        raise ValueError("bench decode: --gguf-type is for a random model: give --model the file itself")
    if (arguments.steps or arguments.texts) and arguments.rows > 1:
        raise ValueError("bench decode: --steps and --texts have batch sizes of their own: leave out --batch-size")
    if arguments.texts and (arguments.steps or not arguments.model):
        raise ValueError("bench decode: --texts needs --model, as random weights repeat themselves, and no --steps")
    if arguments.lora and not importlib.util.find_spec("peft"):
        raise RuntimeError("bench decode: --lora needs PEFT: pip install peft")
    memory.limit_to_free(device)
    name, make = model_maker(arguments, device)
    if arguments.lora:
        name, plain = f"{name}, with LoRA of rank {arguments.lora}", make
        make = lambda bits: with_random_lora(plain(bits), arguments.lora)  # noqa: E731
    speed = copy_speed(device)
    setup = {"model": name, "device": info.describe(device), **info.versions(), "copy GB/s": round(speed / 1e9, 1)}
    setup |= {key: getattr(arguments, key) for key in ("bits", "lora", "prompt", "rows", "sample")} | {"tokens": tokens}
    print(f"{device}: {setup['device']}, torch {setup['torch']}, transformers {setup['transformers']}")
    sizes = f"up to {tokens}" if arguments.texts else f"{arguments.rows} x ({arguments.prompt} + {tokens})"
    print(f"{name}: {sizes} tokens. A copy moves {speed / 1e9:.0f} GB/s.\n")
    results: dict[str, Any] = {}
    search = _SAMPLING if arguments.sample else {"do_sample": False}

    def report(name: str, figures: Any, line: str) -> None:
        results[name] = figures
        print(line, flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps({"setup": setup, "results": results}, indent=1) + "\n")

    if arguments.steps:
        for name, milliseconds in measure_steps(make(arguments.bits), arguments.prompt, tokens, **search):
            report(name, milliseconds, f"{name:56}{milliseconds:9.3f} ms")
        return
    if arguments.texts:
        tokenizer = models.ModelChoice.from_arguments(arguments).tokenizer()
        model = models.stop_at_eos(make(arguments.bits), tokenizer)
        print(texts.HEADING)
        for task, gains in texts.measure_texts(model, tokenizer, tokens, **search):
            report(task, dataclasses.asdict(gains), f"{task:14}{gains}")
        return
    print(f"{'':33}ms a token  tokens/s    GB/s of limit  first token      peak  warm-up")
    for contender, setting in _contenders(arguments, device, make):
        try:
            with setting as (model, options):
                figures = measure(model, arguments.rows, arguments.prompt, tokens, **options, **search)
                del model
            report(contender, dataclasses.asdict(figures), f"{contender:32}{_row(figures, arguments.rows, speed)}")
        except Exception as error:
            if contender in (OURS, PLAIN):
                raise
            cause = str(error).strip().partition("\n")[0]
            if device.type == "xpu" and contender != STOCK and not gpu_driver.has_headers():
                cause += ". Triton needs Level Zero's headers: apt install libze-dev"
            line = f"did not run: {type(error).__name__}: {cause}"
            report(contender, line, f"{contender:32}{line}")


def measure(model: Any, batch_size: int, prompt: int, tokens: int, **options: Any) -> DecodeFigures:
    """A token's time is that of a whole call less that of a call for one token."""
    device, seconds = model.device, timed_call(model, batch_size, prompt, **options)
    first_call = seconds(tokens)
    whole, first = map(statistics.median, zip(*[(seconds(tokens), seconds(1)) for _ in range(_ROUNDS)], strict=True))
    peak = peak_bytes(lambda: seconds(2 if device.type == "cpu" else tokens), device)  # the CPU's count is slow
    read = step_bytes(model, batch_size, prompt + tokens // 2)
    return DecodeFigures(
        1e3 * (whole - first) / (tokens - 1), read, 1e3 * first, first_call - whole, weight_bytes(model) + peak
    )


def copy_speed(device: torch.device) -> float:
    """Bytes read and written in a second."""
    source = torch.rand(min(_COPY_BYTES, (free_bytes(device) or 1 << 40) // 4) // 4, device=device)
    target = torch.neg(source)
    return 2e6 * source.nbytes / time_calls({"": lambda: torch.neg(source, out=target)}, device)[""].device_us


def model_maker(arguments: argparse.Namespace, device: torch.device) -> tuple[str, Callable[[int | None], Any]]:
    """The model's name, and what makes it, patched, in a number of bits."""
    source = models.ModelChoice.from_arguments(
        argparse.Namespace(**{**vars(arguments), "model": arguments.model or "random"})
    )

    def loaded(bits: int | None) -> Any:
        own = dataclasses.replace(source, bits=bits)
        own.config()  # refuses one that does not fit
        return own.model()

    if arguments.model:
        return arguments.model, loaded
    shape, dtype = arguments.shape or ("135m" if device.type == "cpu" else "1b"), source.dtype or torch.bfloat16
    config = shapes.config_of(shape)
    mix = GgufMix(arguments.gguf_type, config, bool(arguments.bits)) if arguments.gguf_type else None
    if mix and (mix.experts_only or mix.name == "MXFP4") and not _has_experts(config, dtype):
        subject = "with --bits, --gguf-type" if arguments.bits else "MXFP4"
        raise ValueError(f"bench decode: {subject} is for experts, and the shape {shape} has none")

    def made(bits: int | None) -> Any:
        recipe = Recipe(bits, table_bits=bits if arguments.all_matrices else 8) if bits else None

        def bits_of(matrix: MatrixParameter) -> float | None:
            return layout.bits_per_weight if (layout := layout_of(matrix, dtype, recipe, mix)) else None

        needed = memory.weight_bytes(without_matrices(config, dtype), dtype, bits_of)
        if needed > (free := free_bytes(device) or needed):
            raise RuntimeError(
                f"its weights take {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free: try --bits 4"
            )
        return random_model(config, dtype, device, recipe, mix)

    title = shapes.title_of(shape) + (f" {'with experts ' * mix.experts_only}in {mix.name}" if mix else "")
    return f"{title}, {str(dtype).removeprefix('torch.')}", made


def _has_experts(config: Any, dtype: torch.dtype) -> bool:
    return any(matrix.is_stack for matrix in find_matrices(without_matrices(config, dtype)))


def _contenders(
    arguments: argparse.Namespace, device: torch.device, make: Callable[[int | None], Any]
) -> Iterator[tuple[str, Any]]:
    """Each name, with a context that gives its model and its options. One model at a time is in memory."""
    held: dict[int | None, Any] = {}
    compiled: dict[str, Any] = {"cache_implementation": "static"}

    @contextlib.contextmanager
    def setting(bits: int | None, change: Callable[[Any], object], options: dict[str, Any]) -> Iterator[Any]:
        if bits not in held:
            held.clear()
            gc.collect()
            held[bits] = make(bits)
        change(held[bits])
        yield held[bits], dict(options)

    def check_plan(model: Any) -> None:
        if not (verdict := xpu_ops.patch(model).decode):
            print(f"({verdict})")
        elif launches := re.search(r"(\d+) launches", verdict.detail):
            layers = model.config.get_text_config().num_hidden_layers
            print(f"({verdict}, {int(launches[1]) / layers:.1f} a layer)")

    def compile_anywhere(model: Any) -> None:
        """`generate` compiles by itself on a GPU, though transformers 4.57 has to be told that xpu is one."""
        from transformers import CompileConfig

        xpu_ops.unpatch(model)
        torch.compiler.reset()
        if device.type == "xpu":
            model.generation_config.compile_config = CompileConfig()
            setattr(model.generation_config.compile_config, private.COMPILES_ANYWHERE, True)
        if device.type == "cpu":
            model.forward = torch.compile(type(model).forward.__get__(model))

    yield OURS, setting(arguments.bits, check_plan, {})
    if device.type == "cuda":
        yield PLAIN, setting(arguments.bits, lambda model: engine.set_launch_mode(model, uses_graph=False), {})
    if arguments.no_peers:
        return
    if arguments.bits == 4:
        yield INT4, setting(4, lambda model: compile_anywhere(use_torch_int4(model)), compiled)
    yield STOCK, setting(None, lambda model: xpu_ops.unpatch(xpu_ops.dequantize(model)), {})
    yield COMPILED, setting(None, compile_anywhere, compiled)


def _row(figures: DecodeFigures, batch_size: int, copy_speed: float) -> str:
    speed = 1e3 * figures.token_bytes / figures.token_ms
    return (
        f"{figures.token_ms:11.3f}{1e3 * batch_size / figures.token_ms:10.1f}{speed / 1e9:8.0f}"
        f"{speed / copy_speed:9.0%}"
        f"{figures.first_token_ms:10.1f} ms{figures.peak_bytes / 1e9:7.2f} GB{figures.first_call_s:7.1f} s"
    )
