"""`xpu-ops quantize`: writes a low-bit checkpoint, with its tokenizer."""

import argparse
import dataclasses
import json
import os
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

from ...hf.checkpoint.configs import empty_model
from ...hf.checkpoint.matrices import find_matrices
from ...hf.checkpoint.merging import ADAPTER_CONFIG
from ...hf.checkpoint.sources import Repository
from ...hf.staging import STAGING_PREFIX, staged
from ...weights.form import LowBitMatrix
from ...weights.layers import UNQUANTIZED, is_transposed
from .. import models

_MARKER = "xpu_ops_quantize.json"  # lists the files that the command wrote, and so may replace
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser, is_for_saving=True)
    parser.add_argument("--output", required=True, metavar="FOLDER", help="a new folder, or an earlier output")
    parser.add_argument("--draft-head", action="store_true", help="keep Qwen3.5's multi-token head, for --draft head")


def run(arguments: argparse.Namespace) -> None:
    output, outdated = _checked_output(arguments.output)
    source = models.ModelChoice.from_arguments(arguments)
    if not arguments.dtype:  # the checkpoint must not depend on the device that wrote it
        source = dataclasses.replace(source, dtype=None)
    _check_source(source)
    tokenizer, model = source.tokenizer(), source.model(draft_head=arguments.draft_head)
    summary = _summary(source, model)
    extras = list(filter(None, map(source.find, _PROCESSOR_FILES))) if hasattr(model.config, "vision_config") else []
    try:
        with source.fitting(), staged(output, None, outdated) as new:
            tokenizer.save_pretrained(new)
            model.save_pretrained(new)
            for extra in extras:
                shutil.copyfile(extra, new / extra.name)
            sizes = {str(path.relative_to(new)): path.stat().st_size for path in new.rglob("*") if path.is_file()}
            (new / _MARKER).write_text(json.dumps({"files": sorted(sizes)}, indent=2) + "\n")
    except Exception as error:  # safetensors and tokenizers have types of their own for a full disk
        raise RuntimeError(f"cannot write {output}, which is as it was: {' '.join(str(error).split())}") from error
    print(f"wrote {output}: {sum(sizes.values()) / 1e9:.2f} GB, with {summary}")


def _checked_output(name: str) -> tuple[Path, list[str]]:
    """The folder, and the files of an earlier output there. It is checked before the model is read."""
    output = Path(name).expanduser()
    nearest = next(path for path in (output, *output.absolute().parents) if os.path.lexists(path))
    if not (name and nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ValueError(f"--output: expected a folder that can be written, got {name!r}")
    if (output / ADAPTER_CONFIG).exists():
        raise ValueError(f"--output: {output} holds an adapter: give the model a folder of its own")
    markers = [*output.glob(_MARKER), *output.glob(f"{STAGING_PREFIX}*/new/*/{_MARKER}")]  # or of a killed run
    config = Repository(str(output), {}).read_json("config.json") if markers else None
    is_own = markers and (config is None or "quantization_config" in config)  # floats may have been saved over it
    if not is_own and any(not path.name.startswith(STAGING_PREFIX) for path in output.glob("*")):
        raise ValueError(f"--output: {output} holds files that this command did not write: choose a new folder")
    lists = [(Repository(str(path.parent), {}).read_json(_MARKER) or {}).get("files") for path in markers]
    present = [str(path.relative_to(output)) for path in output.rglob("*") if path.is_file()]
    return output, [file for file in present if any(isinstance(files, list) and file in files for files in lists)]


def _check_source(source: models.ModelChoice) -> None:
    """What would otherwise show only after the weights were read."""
    config = source.config()
    if source.is_adapter() and not source.merge:
        raise ValueError(f"{source.name} holds an adapter: pass --merge to write it and its base as one model")
    if not source.merge and source.is_quantized():
        raise ValueError(
            f"{source.name} is quantised already, and is not rounded again: the commands open it as it is, "
            "or give --model its original in floats"
        )
    try:
        modules = empty_model(config, source.trust_remote_code).modules()
    except NotImplementedError:  # a few constructors read values
        return
    if any(is_transposed(type(module)) for module in modules):
        raise ValueError(
            f"{source.name} has Conv1D layers, which cannot be saved in low bits: pass --bits to the other commands"
        )


def _summary(source: models.ModelChoice, model: Any) -> str:
    counts = Counter(module.bits for module in model.modules() if isinstance(module, LowBitMatrix))
    reasons = Counter(vars(matrix.owner).get(UNQUANTIZED) for matrix in find_matrices(model))
    floats = [f"  {count} in floats: {reason}" for reason, count in reasons.most_common() if reason]
    if not counts:
        raise ValueError(f"no matrix of {source.name} can be quantised. It has {floats[0].strip()}")
    parts = " and ".join(f"{count} in {bits} bits" for bits, count in sorted(counts.items()))
    return "\n".join([f"{sum(counts.values())} low-bit matrices, {parts}", *floats])
