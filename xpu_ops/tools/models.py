"""The flags that name a model, and loading it with one line for each ordinary mistake."""

import argparse
import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import xpu_ops

from ..hf.checkpoint import names, sources
from ..hf.checkpoint.configs import auto_class_of, empty_model, read_config
from ..hf.checkpoint.gguf_models import read_gguf
from ..hf.checkpoint.loading import own_dtype
from ..hf.checkpoint.quantizing import Recipe
from ..runtime.devices import find_device, is_out_of_memory
from ..weights.formats.stored import Checkpoint, LoadError
from . import memory
from .info import hardware, why_no_xpu

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LEAST_CONTEXT = 2048  # tokens that must fit beside the weights
_DTYPES = ("bfloat16", "float16", "float32")


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", help="xpu, cuda or cpu, or with an index (default: the best present)")


def add_arguments(
    parser: argparse.ArgumentParser, default_model: str | None = DEFAULT_MODEL, is_for_saving: bool = False
) -> None:
    parser.add_argument(
        "--model",
        default=default_model,
        required=is_for_saving,
        metavar="NAME_OR_FOLDER",
        help="a Hub name, a folder, a GGUF file, NAME:Q4_K_M or NAME:FILE.gguf"
        + ("" if is_for_saving else f" (default: {default_model or 'a random Llama'})"),
    )
    parser.add_argument(
        "--bits", type=int, choices=(4, 8), required=is_for_saving, help="quantise the weights while loading"
    )
    parser.add_argument("--merge", action="store_true", help="add a LoRA adapter to its base's floats while loading")
    on_cpu = "" if is_for_saving else "float32 on cpu, else "
    parser.add_argument("--dtype", choices=_DTYPES, help=f"default: {on_cpu}the checkpoint's")
    add_device_argument(parser)
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that a checkpoint brings")


def chosen_device(name: str | None) -> torch.device:
    """`find_device`, with the cure where there is no Intel GPU to be had."""
    try:
        return find_device(name)
    except RuntimeError as error:
        if name and name.startswith("xpu") and not torch.xpu.device_count():
            raise RuntimeError(f"the device {name} is missing: {why_no_xpu()}") from None
        raise RuntimeError(f"{error}. `xpu-ops info` lists the devices") from None


@dataclass(frozen=True)
class ModelChoice:
    """A model as the flags give it."""

    name: str
    bits: int | None
    dtype: torch.dtype | None
    device: torch.device
    trust_remote_code: bool
    merge: bool = False

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> "ModelChoice":
        """Refuses what it can before any download."""
        if not importlib.util.find_spec("transformers"):
            raise RuntimeError("this command needs transformers: pip install 'transformers>=4.57'")
        device = chosen_device(arguments.device)
        dtype = getattr(torch, arguments.dtype) if arguments.dtype else torch.float32 if device.type == "cpu" else None
        source = cls(arguments.model, arguments.bits, dtype, device, arguments.trust_remote_code, arguments.merge)
        source.check_files()
        hardware(device)  # raises for a device that does not work
        return source

    def config(self) -> Any:
        """The configuration, which is that of a causal language model that may fit."""
        config, checkpoint = self._described()
        if not _is_causal(config):
            kind = (config.architectures or [config.model_type])[0]
            raise ValueError(
                f"{self.name} is a {kind}, not a causal language model: use one such as {DEFAULT_MODEL}, "
                "or `xpu-ops run` with a script of your own"
            )
        weights = cache = 0
        # Settings that give no estimate are left to `load`, which takes them or names what is wrong.
        with self._reading("configuration"), contextlib.suppress(AttributeError, TypeError):
            weights, dtype = self._weight_bytes(config, checkpoint)
            cache = memory.cache_bytes(config, dtype, _LEAST_CONTEXT)
        if weights and weights + cache > (present := memory.room(self.device)):
            raise RuntimeError(
                f"{self.name} does not fit: its weights take {weights / 1e9:.1f} GB and the KV cache of "
                f"{_LEAST_CONTEXT} tokens {cache / 1e9:.1f} GB, and {self.device} has room for {present / 1e9:.1f} GB; "
                + self._shrink(is_low_bit=bool(checkpoint or _quantization_of(config)))
            )
        return config

    def _described(self) -> tuple[Any, Checkpoint]:
        """The configuration, and the tensors of a GGUF file."""
        with self._reading("configuration"):
            where, options = self._location()
            source = _holder_of("config.json", where, options)
            if "gguf_file" in options:
                return read_gguf(source, options["gguf_file"])[:2]
            return read_config(source, self.trust_remote_code, {}), {}

    def is_adapter(self) -> bool:
        with self._reading("configuration"):
            where, options = self._location()
            return "gguf_file" not in options and bool(_repository(where, options).find("adapter_config.json"))

    def is_quantized(self) -> bool:
        config, checkpoint = self._described()
        return bool(_quantization_of(config)) or any(stored.bits for stored in checkpoint.values())

    def find(self, file: str) -> Path | None:
        """One of its files, or of an adapter's base."""
        with self._reading(file):
            where, options = self._location()
            holder = _holder_of(file, where, options)
            return None if "gguf_file" in options else holder.find(file)

    def tokenizer(self) -> Any:
        with self._reading("tokenizer"):
            where, options = self._location()
            return xpu_ops.load_tokenizer(where, **options)

    def model(self, draft_head: bool = False) -> Any:
        memory.limit_to_free(self.device)
        with self.fitting(), self._reading("weights"):
            where, options = self._location()
            if not (self.bits or self.merge) and "gguf_file" not in options and not _is_readable(where, options):
                if draft_head:
                    raise ValueError("a head that drafts needs a format that `xpu_ops.load` reads")
                return self._through_transformers(where, options)
            options["use_safetensors"] = False  # allows a pytorch_model.bin too, of which torch reads only tensors
            options |= {"draft_head": draft_head, "merge": self.merge}
            return xpu_ops.load(where, bits=self.bits, device=self.device, dtype=self.dtype, **options)

    def _through_transformers(self, where: str, options: dict[str, Any]) -> Any:
        """For a format such as bitsandbytes or FP8, which its own library runs. Its other layers are patched."""
        model = auto_class_of(self._described()[0]).from_pretrained(where, dtype=self.dtype or "auto", **options)
        xpu_ops.patch(model.to(self.device).eval())
        return model

    @contextlib.contextmanager
    def fitting(self) -> Iterator[None]:
        """Turns running out of memory into advice."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise RuntimeError(f"{self.name} does not fit in the memory of {self.device}: {self._shrink()}") from None

    def _shrink(self, is_low_bit: bool = False) -> str:
        return "try a smaller model or a shorter text" if is_low_bit or self.bits == 4 else "try --bits 4"

    def _location(self) -> tuple[str, dict[str, Any]]:
        """The arguments of `from_pretrained`."""
        where, options = self._located
        return where, {"trust_remote_code": self.trust_remote_code} | options

    @functools.cached_property
    def _located(self) -> tuple[str, dict[str, Any]]:
        """The folder or the name, with its GGUF file or its commit. With that, no cached file asks the Hub again."""
        options: dict[str, Any] = {}
        source = names.locate(self.name, options)
        if file := options.get("gguf_file"):
            return source.name, {"gguf_file": file}
        config = None if os.path.exists(source.name) else source.find("config.json")
        return source.name, {"revision": config.parent.name} if config and config.parts[-3] == "snapshots" else {}

    def check_files(self, flag: str = "--model") -> None:
        where, choice = names.split_name(self.name)
        path, expected = Path(where), f"give {flag} a checkpoint's folder, a .gguf file or a Hub name"
        if where and not names.is_path(where):
            return
        if not where or not path.exists():
            raise FileNotFoundError(f"{self.name!r} does not exist: {expected}")
        if path.is_file() and names.is_gguf(path):
            return
        if not path.is_dir():
            raise ValueError(f"{self.name} is a file, and not a .gguf one: {expected}")
        if choice:
            return
        if not any((path / name).exists() for name in ("config.json", "adapter_config.json")):
            if ggufs := sorted(path.glob("*.gguf")):
                raise ValueError(f"{self.name} has no config.json: name its file, as in {flag} {ggufs[0]}")
            raise ValueError(f"{self.name} {'has no config.json' if any(path.iterdir()) else 'is empty'}: {expected}")

    def _weight_bytes(self, config: Any, checkpoint: Checkpoint) -> tuple[int, torch.dtype]:
        """What the weights will take in memory, or 0 if that is not known, and the activations' dtype."""
        dtype, settings = self.dtype or own_dtype(config, checkpoint), _quantization_of(config)
        if any(stored.bits for stored in checkpoint.values()):
            return sum(stored.low_bit_bytes or stored.size * dtype.itemsize for stored in checkpoint.values()), dtype
        if not sources.is_readable(settings):
            return 0, dtype
        sources.check_method(settings)
        try:
            empty = empty_model(config, self.trust_remote_code)
        except NotImplementedError:  # a few constructors read values
            return 0, dtype
        bits_of = (
            memory.stored_bits(settings) if settings else Recipe(self.bits).bits_of if self.bits else lambda _: None
        )
        return memory.weight_bytes(empty, dtype, bits_of), dtype

    @contextlib.contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        """A damaged or missing file comes as any kind of exception, from several libraries, and in many lines."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = (
                " ".join((error.cause if isinstance(error, LoadError) else str(error)).split()) or type(error).__name__
            )
            if isinstance(error, ValueError) and self._withholds_code(part):
                message = f"{self.name} brings code of its own: read it, then pass --trust-remote-code"
            elif isinstance(error, sources.MissingWeights):
                message = f"{self.name} has no weights: it needs a model.safetensors, or a .gguf file named in --model"
            elif isinstance(error, OSError) and part == "configuration" and self._is_plain_hub_name():
                message = f"{self.name} is no folder here, and the Hub did not give it: check the name. {cause}"
            else:
                message = f"cannot load the {part} of {self.name}: {cause}"
            raise RuntimeError(message) from error

    def _is_plain_hub_name(self) -> bool:
        where, choice = names.split_name(self.name)
        return not os.path.exists(where) and (not choice or choice.lower().endswith(".gguf"))

    def _withholds_code(self, part: str) -> bool:
        """Whether the part is of a class that only the checkpoint's own code has, and that code may not run."""
        import transformers

        where, choice = names.split_name(self.name)
        if self.trust_remote_code or choice or os.path.isfile(where):
            return False
        file = "tokenizer_config.json" if part == "tokenizer" else "config.json"
        try:
            settings = _holder_of(file, where, {}).read_json(file) or {}
        except (OSError, ValueError):
            return False
        if part == "tokenizer":
            is_known = hasattr(transformers, str(settings.get("tokenizer_class")))
        else:
            is_known = settings.get("model_type") in transformers.CONFIG_MAPPING
        return bool(settings.get("auto_map")) and not is_known


def stop_at_eos(model: Any, tokenizer: Any) -> Any:
    """Returns the model, which now stops at the tokenizer's EOS too. A fine-tune often changes only that one."""
    own = model.generation_config.eos_token_id
    ends = [own] if isinstance(own, int) else list(own or ())
    if tokenizer.eos_token_id not in (None, *ends):
        model.generation_config.eos_token_id = [*ends, tokenizer.eos_token_id]
    return model


def _repository(where: str, options: dict[str, Any]) -> sources.Repository:
    return sources.Repository(where, {name: value for name, value in options.items() if name == "revision"})


def _holder_of(file: str, where: str, options: dict[str, Any]) -> sources.Repository:
    """`where`, or the base model of a PEFT adapter that lacks the file. A base that is a GGUF file joins `options`."""
    source = _repository(where, options)
    adapter = None if "gguf_file" in options or source.find(file) else source.read_json("adapter_config.json")
    return names.locate_base(source, adapter, options) if adapter else source


def _is_readable(where: str, options: dict[str, Any]) -> bool:
    config = _repository(where, options).read_json("config.json")
    return sources.is_readable((config or {}).get("quantization_config"))


def _is_causal(config: Any) -> bool:
    import transformers

    if "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return True
    # transformers would load each of these, with a random head or without its encoder.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    has_other_head = any(name.endswith(("Classification", "QuestionAnswering")) for name in config.architectures or ())
    is_other = is_encoder or has_other_head or config.is_encoder_decoder
    generates = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return any(type(config) in mapping for mapping in generates) and not is_other


def _quantization_of(config: Any) -> Any:
    return getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
