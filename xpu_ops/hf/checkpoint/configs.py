"""A checkpoint's configuration and settings for generation, and the empty model that they describe."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ...weights.formats.stored import LoadError, MissingFile, refusal
from ..staging import STAGING_PREFIX
from .sources import Repository

_CONFIG, _GENERATION = "config.json", "generation_config.json"


def read_config(source: Repository, trust_remote_code: bool, options: dict[str, Any]) -> Any:
    """Takes the options that are settings of the configuration out of `options`."""
    import transformers

    if (settings := source.read_json(_CONFIG)) is None:
        files = ", ".join(sorted(path.name for path in Path(source.name).glob("*.gguf")))
        raise MissingFile(f"{source.name} has no {_CONFIG}" + f"; pass gguf_file, of {files}" * bool(files))
    with tempfile.TemporaryDirectory() as folder, _blaming(settings):
        where, hub, path = source.name, source.options, source.require(_CONFIG)
        if json.detect_encoding(path.read_bytes()) != "utf-8":  # which alone transformers reads
            where, hub = folder, {}
            Path(folder, _CONFIG).write_text(json.dumps(settings), encoding="utf-8")
            for code in path.parent.glob("*.py"):
                Path(folder, code.name).symlink_to(code.absolute())
        config, unused = transformers.AutoConfig.from_pretrained(
            where, return_unused_kwargs=True, trust_remote_code=trust_remote_code, **hub, **options
        )
    config.name_or_path = source.name
    for key in options.keys() - unused.keys():
        del options[key]
    return config


def auto_class_of(config: Any, vision: bool = False) -> Any:
    """The class that builds the language model: with its vision tower, if that is asked for or there is no other."""
    import transformers

    own = getattr(config, "auto_map", None) or {}
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or "AutoModelForImageTextToText" in own
    if vision and not (sees or getattr(config, "vision_config", None)):
        raise refusal(_CONFIG, f"a {config.model_type} model has no vision tower: drop vision")
    if config.is_encoder_decoder and not (vision and sees):
        return transformers.AutoModelForSeq2SeqLM
    has_text_model = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in own
    is_wrapper = sees and (vision or not has_text_model)
    return transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM


def empty_model(config: Any, trust_remote_code: bool, vision: bool = False, **implementations: Any) -> Any:
    """The language model, on the meta device."""
    auto = auto_class_of(config, vision)
    with torch.device("meta"), _blaming(config.to_dict()):
        return auto.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code, **implementations)


def empty_model_as_saved(config: Any) -> Any:
    """The model of the class that wrote the checkpoint, on the meta device. None if transformers lacks that class."""
    import transformers

    cls = getattr(transformers, str((config.architectures or [""])[0]), None)
    if not (isinstance(cls, type) and isinstance(config, getattr(cls, "config_class", None) or ())):
        return None
    with torch.device("meta"), _blaming(config.to_dict()):
        return cls(copy.deepcopy(config))


def read_generation_settings(source: Repository, named_weights: object) -> dict[str, Any] | None:
    """None if the file is missing or empty. After a save that was killed, they are those beside the staged weights."""
    is_staged = isinstance(named_weights, str) and named_weights.startswith(STAGING_PREFIX)
    file = str(Path(str(named_weights)).with_name(_GENERATION)) if is_staged else _GENERATION
    path = source.find(file)
    if not (path and path.read_bytes().decode("utf-8-sig", "replace").strip()):
        return None
    return source.read_json(file) or {}


def generation_settings_in_config(source: Repository, config: Any) -> dict[str, Any]:
    """Those of an older config.json, which transformers 5 leaves out of the configuration."""
    import transformers

    names = transformers.GenerationConfig().to_dict().keys() - vars(config).keys()
    settings = source.read_json(_CONFIG) or {}
    return {key: settings[key] for key in names if settings.get(key) is not None and not key.startswith("_")}


@contextlib.contextmanager
def _blaming(settings: Mapping[str, Any]) -> Iterator[None]:
    """A model's code meets a bad setting with whatever exception it happens to cause."""
    try:
        yield
    except (ImportError, LoadError, NotImplementedError, OSError):
        raise
    except Exception as error:
        if isinstance(error, KeyError) and error.args and (key := _key_of(error.args[0], settings)):
            raise refusal(_CONFIG, f"this transformers knows no {key} {error.args[0]!r}") from error
        cause = " ".join(str(error).split())
        kind = "" if type(error) is ValueError else f"transformers cannot build it: {type(error).__name__}: "
        raise refusal(_CONFIG, kind + cause) from error


def _key_of(value: object, settings: Mapping[str, Any]) -> str | None:
    for key, own in settings.items():
        if found := _key_of(value, own) if isinstance(own, Mapping) else key if own == value else None:
            return found
    return None
