"""A GGUF file, or a set of shards, as a transformers checkpoint."""

import re
from pathlib import Path
from typing import Any

from ...weights.formats.gguf_blocks import GgufTensor
from ...weights.formats.gguf_file import Header, read_header
from ...weights.formats.stored import Checkpoint, lack_of, refusal
from .gguf_architectures import architecture_of
from .gguf_configs import config_of
from .gguf_generation import generation_settings
from .gguf_tensors import checkpoint_of
from .sources import Repository

_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_PROJECTOR = "a vision or audio projector (mmproj)"
_COMPANIONS = {
    "mmproj": _PROJECTOR,
    "projector": _PROJECTOR,
    "adapter": "an adapter",
    "imatrix": "an importance matrix",
}


def read_gguf(source: Repository, file: str) -> tuple[Any, Checkpoint, dict[str, Any]]:
    """The configuration, the tensors, and the settings for generation. `file` may be any of a set of shards."""
    header = merged_header(source, str(file))
    architecture = architecture_of(header)
    config = config_of(header, architecture)
    return config, checkpoint_of(header, architecture, config), generation_settings(header)


def check_names(skeleton: Any, checkpoint: Checkpoint) -> None:
    """The tensors have the model's own names, so one too many or too few shows before anything is read."""
    config, expected = skeleton.config, skeleton.state_dict().keys()
    if extra := sorted(checkpoint.keys() - expected):
        raise refusal(extra[0], f"the {config.model_type} model that the file describes has no such tensor")
    tied = {"lm_head.weight"} if config.tie_word_embeddings else set()
    if missing := sorted(expected - checkpoint.keys() - tied):
        raise lack_of(missing)


def merged_header(source: Repository, file: str) -> Header:
    """The settings of the first shard, with the tensors of all."""
    header, name = read_header(source.require(file)), Path(file).name
    if (count := header.settings.get("split.count") or 1) != 1:
        if type(count) is not int or not (found := _SHARD.search(file)) or int(found[1]) != count:
            raise refusal(name, f"it is one of {count!r:.20} shards, whose names must end in -00001-of-N.gguf")
        files = [_SHARD.sub(f"-{number:05}-of-{count:05}.gguf", file) for number in range(1, count + 1)]
        header = _merged({each: header if each == file else read_header(source.require(each)) for each in files})
    is_projector = header.settings.get("general.architecture") == "clip"
    if kind := _PROJECTOR if is_projector else _COMPANIONS.get(str(header.settings.get("general.type"))):
        raise refusal(name, f"it is {kind}, and no language model: pass the GGUF file of the model that it belongs to")
    return header


def _merged(shards: dict[str, Header]) -> Header:
    first = next(iter(shards.values()))
    tensors: dict[str, GgufTensor] = {}
    for number, (file, shard) in enumerate(shards.items()):
        if (own := shard.settings.get("split.no", number)) != number:
            raise refusal(Path(file).name, f"expected split.no to be {number}, got {own!r:.20}: it is another shard")
        if twice := sorted(shard.tensors.keys() & tensors.keys()):
            raise refusal(twice[0], f"{Path(file).name} and an earlier shard both hold it: they are of different sets")
        tensors |= shard.tensors
    if (expected := first.settings.get("split.tensors.count", len(tensors))) != len(tensors):
        cause = f"expected {expected!r:.20} tensors, but the shards hold {len(tensors)}: they are of different sets"
        raise refusal("split.tensors.count", cause)
    return Header(first.settings, tensors)
