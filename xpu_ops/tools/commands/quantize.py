"""`xpu-ops quantize`: writes a low-bit checkpoint, with its tokenizer."""

import argparse
import dataclasses
import os
from pathlib import Path

from ...hf.checkpoint.merging import ADAPTER_CONFIG
from ...hf.checkpoint.sources import Repository
from ...hf.staging import staged
from ...weights.formats import compressed_tensors
from .. import models

# An earlier checkpoint's would be read beside the new ones.
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser, is_for_saving=True)
    parser.add_argument("--output", required=True, metavar="FOLDER", help="a new folder, or an earlier output")
    parser.add_argument("--draft-head", action="store_true", help="keep Qwen3.5's multi-token head, for --draft head")


def run(arguments: argparse.Namespace) -> None:
    output = _checked_output(arguments.output)
    source = models.ModelChoice.from_arguments(arguments)
    if not arguments.dtype:  # the checkpoint must not depend on the device that wrote it
        source = dataclasses.replace(source, dtype=None)
    source.config()  # refuses one that does not fit
    if source.is_adapter() and not source.merge:
        raise ValueError(f"{source.name} is an adapter: pass --merge to write it and its base as one model")
    tokenizer, model = source.tokenizer(), source.model(draft_head=arguments.draft_head)
    try:
        with source.fitting(), staged(output, None, outdated=_TOKENIZER_FILES) as new:
            tokenizer.save_pretrained(new)
            model.save_pretrained(new)
            size = sum(path.stat().st_size for path in new.rglob("*") if path.is_file())
    except Exception as error:  # safetensors and tokenizers have types of their own for a full disk
        raise RuntimeError(f"cannot write {output}, which is as it was: {' '.join(str(error).split())}") from error
    print(f"wrote {output}: {size / 1e9:.2f} GB, with {arguments.bits}-bit weights")


def _checked_output(name: str) -> Path:
    """Before the model is read, which takes minutes. Floats cannot be had again from what would replace them."""
    output = Path(name).expanduser()
    nearest = next(path for path in (output, *output.absolute().parents) if os.path.lexists(path))
    if not (name and nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ValueError(f"--output: expected a folder that can be written, got {name!r}")
    if (output / ADAPTER_CONFIG).exists():
        raise ValueError(f"--output: {output} holds an adapter: give the model a folder of its own")
    config = Repository(str(output), {}).read_json("config.json") if output.is_dir() else None
    settings = (config or {}).get("quantization_config")
    is_own = isinstance(settings, dict) and settings.get("quant_method") == compressed_tensors.METHOD
    if not is_own and (config is not None or any(output.glob("model*.safetensors"))):
        raise ValueError(f"--output: {output} holds a model of another format, which would be lost: choose another")
    return output
