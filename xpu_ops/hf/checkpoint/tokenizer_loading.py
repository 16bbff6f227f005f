"""`load_tokenizer`: the tokenizer of whatever `load` takes."""

import os
from typing import Any

from ...weights.formats.stored import MissingFile
from .configs import read_config
from .gguf_models import merged_header
from .names import locate, locate_base
from .sources import Repository

_FOR_WEIGHTS = (
    *("bits", "device", "device_map", "dtype", "torch_dtype", "vision", "variant", "use_safetensors", "weights_only"),
    *("attn_implementation", "experts_implementation", "generation_config", "use_kernels", "merge", "skip"),
)


def load_tokenizer(source: str | os.PathLike[str], **options: Any) -> Any:
    """Return a model's transformers tokenizer, with its chat template.

    That of a GGUF file is built from the file's header, and gives the ids that llama.cpp gives.

    Args:
        source: As for `load`. An adapter without a tokenizer has its base model's.
        options: As for `AutoTokenizer.from_pretrained`, such as `gguf_file`, `revision` and `padding_side`. A
            repository's code runs only with `trust_remote_code=True`. `load`'s own arguments have no effect.
    """
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"load_tokenizer: expected source to be a name or a path, got {type(source).__name__}")
    try:
        import transformers  # noqa: F401
    except ModuleNotFoundError:
        raise RuntimeError("load_tokenizer needs transformers: pip install 'transformers>=4.57'") from None
    options = {key: value for key, value in options.items() if key not in _FOR_WEIGHTS}
    return _tokenizer_of(locate(os.fspath(source), options), options)


def _tokenizer_of(source: Repository, options: dict[str, Any]) -> Any:
    import transformers

    from .gguf_tokenizer import FROM_GGUF, build_tokenizer

    adapter = None if options.get("gguf_file") else source.read_json("adapter_config.json")
    if adapter and not source.find("tokenizer_config.json"):
        return _tokenizer_of(locate_base(source, adapter, options), options)
    trusts, config = bool(options.pop("trust_remote_code", False)), options.pop("config", None)
    if file := options.pop("gguf_file", None):
        return build_tokenizer(merged_header(source, str(file)).settings, **options)
    settings = source.read_json("tokenizer_config.json")
    if settings is None and not source.find("config.json"):
        raise MissingFile(f"{source.name} has no tokenizer_config.json. For a GGUF file add its type: NAME:Q4_K_M")
    if settings and settings.get(FROM_GGUF):  # beside some models, `AutoTokenizer` would rebuild it with other rules
        return transformers.PreTrainedTokenizerFast.from_pretrained(source.name, **source.options, **options)
    # transformers 5 chooses the class by the configuration, which it reads only in plain UTF-8.
    holder = locate_base(source, adapter, {}) if adapter and not source.find("config.json") else source
    if config or holder.find("config.json"):
        options["config"] = config or read_config(holder, trusts, {})
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        source.name, trust_remote_code=trusts, **source.options, **options
    )
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers 5 makes of a folder without one
        raise MissingFile(f"{source.name} has no tokenizer: save one there with tokenizer.save_pretrained")
    return tokenizer
