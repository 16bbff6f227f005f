"""`load`: a patched model from a plain or a low-bit checkpoint."""

import copy
import functools
import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from ...ops.checks import FLOATS
from ...runtime.devices import find_device
from ...weights.formats.stored import BadCheckpoint, Checkpoint, refusal
from ..patching import patch_unreported
from ..staging import NAMED_WEIGHTS
from .assembly import assemble
from .configs import (
    empty_model,
    empty_model_as_saved,
    generation_settings_in_config,
    read_config,
    read_generation_settings,
)
from .draft_head import add_head, take_head
from .gguf_models import check_names, read_gguf
from .merging import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    check_mergeable,
    check_vocabulary,
    low_bit_base,
    plan_merge,
    read_adapter,
    saved_modules,
)
from .names import locate, locate_base, name_of
from .quantizing import Recipe, checked_skip, settle
from .sources import Repository, WeightFiles, read_checkpoint

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}
_WEIGHTS_FILE = re.compile(r"(model|pytorch_model)\b.*\.(safetensors|bin)")
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
# Those of from_pretrained's options that have no meaning here, and what to do instead.
_REFUSED = {
    "load_in_4bit": "pass bits=4",
    "load_in_8bit": "pass bits=8",
    "load_in_low_bit": "pass bits=4 or bits=8",
    "quantization_config": "pass bits=4 or bits=8",
    **dict.fromkeys(
        ("state_dict", "output_loading_info", "ignore_mismatched_sizes", "tp_plan", "distributed_config"),
        "call from_pretrained, and then xpu_ops.patch or xpu_ops.quantize",
    ),
}


def load(
    source: str | os.PathLike[str],
    *,
    bits: int | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    vision: bool = False,
    draft_head: bool = False,
    merge: bool = False,
    skip: Iterable[str] | str = (),
    **options: Any,
) -> Any:
    """Load a language model, and return it patched. Low-bit weights stay low-bit, and are not rounded again.

    It reads plain, GPTQ, AWQ, AutoRound, compressed-tensors and GGUF checkpoints.

    Args:
        source: A name on the Hugging Face Hub, a folder or a GGUF file. `NAME:Q4_K_M` or `NAME:FILE.gguf` picks one
            of the GGUF files under a name or in a folder.
        bits: 4 or 8, to quantise a plain checkpoint as `quantize` does, one tensor at a time.
        device: The default is the best one present.
        dtype: Of the activations, and of what stays in floating point. The default is the checkpoint's.
        vision: Keep the vision tower of a checkpoint that would otherwise load as its text model alone.
        draft_head: Keep the multi-token head of a Qwen3.5 checkpoint, as `model.mtp`. `generate` then drafts with it.
        merge: Add a LoRA adapter to its base's original floats as they are read, before `bits` rounds them.
        skip: With `bits`, the modules to leave in floats, as for `quantize`.
        options: As for `from_pretrained`, such as `gguf_file`, `revision` and `attn_implementation`. A pickle is
            loaded only with `use_safetensors=False`, and a repository's code runs only with `trust_remote_code=True`.
    """
    if not isinstance(source, (str, os.PathLike)):
        hint = " (for a model in memory, call xpu_ops.quantize)" if isinstance(source, torch.nn.Module) else ""
        raise TypeError(f"load: expected source to be a name or a path, got {type(source).__name__}{hint}")
    if (skip := checked_skip("load", skip)) and bits is None:
        raise ValueError("load: expected bits beside skip, which names the modules that bits leaves in floats")
    recipe = None if bits is None else Recipe(bits, skip=skip)
    if recipe:
        recipe.check("load")
    for option, advice in _REFUSED.items():
        if options.pop(option, None):
            raise TypeError(f"load: {option} is not supported: {advice}")
    where = _device(device, options.pop("device_map", None))
    legacy_dtype = options.pop("torch_dtype", None)
    chosen = _dtype(dtype or legacy_dtype)
    try:
        import transformers  # noqa: F401
    except ModuleNotFoundError:
        raise RuntimeError("load needs transformers: pip install 'transformers>=4.57'") from None
    with torch.inference_mode(False), torch.no_grad():
        repository = locate(os.fspath(source), options)
        options |= {"vision": vision, "draft_head": draft_head}
        model = (_load_merged if merge else _load)(repository, recipe, where, chosen, options)
    settle(model)
    patch_unreported(model)
    return model


def _device(device: torch.device | str | None, device_map: Any) -> torch.device:
    if isinstance(device_map, dict):
        if len(set(device_map.values())) != 1:
            raise ValueError(f"load: expected one device for the whole model, got the device_map {device_map}")
        device_map = next(iter(device_map.values()))
    named = device_map if device is None else device
    if isinstance(named, int):
        named = f"{find_device(None).type}:{named}"
    return find_device(None if named in (None, "auto") else str(named))


def _dtype(dtype: object) -> torch.dtype | None:
    if dtype in (None, "auto"):
        return None
    if (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
        raise ValueError(f"load: expected dtype to be one of {', '.join(_DTYPES)}, got {dtype!r}")
    return _DTYPES[name]


def _load(
    source: Repository,
    recipe: Recipe | None,
    device: torch.device,
    dtype: torch.dtype | None,
    options: dict[str, Any],
    to_merge: Repository | None = None,
) -> Any:
    options = {key: value for key, value in options.items() if value is not None}
    adapter = None if to_merge or "gguf_file" in options else source.read_json(ADAPTER_CONFIG)
    if adapter and not _holds_weights(source):
        return _load_with_adapter(source, adapter, recipe, device, dtype, options)
    if adapter:
        warnings.warn(
            f"xpu_ops.load: {source.name} holds a model and an adapter, and only the model is loaded. "
            "To apply the adapter too, as from_pretrained does, call the model's load_adapter with this folder. "
            "merge=True merges it into the base that it names.",
            stacklevel=3,
        )
    trusts, vision = bool(options.pop("trust_remote_code", False)), bool(options.pop("vision"))
    wants_head = bool(options.pop("draft_head"))
    weights_only = options.pop("weights_only", True)
    pickles = options.pop("use_safetensors", None) is False or not weights_only
    variant, generation = options.pop("variant", None), options.pop("generation_config", None)
    implementations = {key: options.pop(key) for key in _IMPLEMENTATIONS if key in options}
    config = options.pop("config", None)

    own_generation: dict[str, Any] | None
    if file := options.pop("gguf_file", None):
        own_config, checkpoint, own_generation = read_gguf(source, file)
        config = _overridden(config or own_config, source, trusts, options)
    else:
        config = _overridden(config or source.name, source, trusts, options)
        settings = vars(config).pop("quantization_config", None)
        settings = settings or vars(config.get_text_config()).pop("quantization_config", None)
        settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
        if settings and to_merge:  # before the download
            raise low_bit_base(source.name)
        named = vars(config).pop(NAMED_WEIGHTS, None)
        checkpoint = read_checkpoint(source, settings, WeightFiles(named, variant, pickles, weights_only))
        own_generation = read_generation_settings(source, named)
    head_tensors = take_head(checkpoint, config, source.name, wants_head, is_gguf=bool(file))
    if stored_bits := {stored.bits for stored in checkpoint.values()} - {0}:
        if to_merge:
            raise low_bit_base(source.name)
        if recipe and recipe.bits != (4 if 4 in stored_bits else 8):  # bits=8 also takes codes of 5 and 6 bits
            raise refusal(source.name, f"it has {min(stored_bits)} bits already, and is not rounded again: drop bits")
        if recipe and recipe.skip:
            raise refusal(source.name, "it is quantised already, so no module can stay in floats: drop skip")
        recipe = None
    layers = getattr(config.get_text_config(), "num_hidden_layers", 0)
    if isinstance(layers, int) and layers > len(checkpoint):
        raise refusal(source.name, f"its configuration has {layers} layers, but it holds {len(checkpoint)} tensors")

    dtype = dtype or own_dtype(config, checkpoint)
    options = {"use_kernels": False, **options, **implementations}  # the Hub's kernels are remote code
    skeleton = None
    try:
        build = functools.partial(empty_model, config, trusts, vision=vision, **implementations)
        skeleton, changes = build(), None
        if file:
            check_names(skeleton, checkpoint)
        if to_merge:
            skeleton, changes = plan_merge(to_merge, read_adapter(to_merge, pickles), config, checkpoint, build)
        model = assemble(skeleton, dict(checkpoint), recipe, device, dtype, options, changes)
    except BadCheckpoint:
        # Nothing else opens it as it is: its vision tower is low-bit too, say, or it has another head.
        saved = empty_model_as_saved(config) if stored_bits and not (file or vision) else None
        if saved is None or type(saved) is type(skeleton):
            raise
        model = assemble(saved, checkpoint, recipe, device, dtype, options)
    if wants_head:
        add_head(model, head_tensors, recipe and replace(recipe, skip=()), device, dtype, options)
    model.config.name_or_path = source.name
    model.name_or_path = name_of(source, file) if file else source.name  # PEFT records it as an adapter's base
    if model.can_generate():
        _set_generation(model, source, generation or own_generation, has_config_file=not file)
        if trusts and source.find("custom_generate/generate.py"):
            own = model.load_custom_generate(source.name, trust_remote_code=True, **source.options)
            model.generate = functools.partial(own, model=model)
    return model


def _set_generation(model: Any, source: Repository, settings: Any, has_config_file: bool) -> None:
    import transformers

    if settings is None and has_config_file and (older := generation_settings_in_config(source, model.config)):
        settings = model.generation_config.to_diff_dict() | older | {"_from_model_config": True}
    if settings and isinstance(settings, dict):
        settings = transformers.GenerationConfig.from_dict(settings)
        settings._original_object_hash = hash(settings)  # as `from_pretrained` does: only so do dubious ones save again
    if settings:
        model.generation_config = settings


def _overridden(config: Any, source: Repository, trusts: bool, options: dict[str, Any]) -> Any:
    """The configuration, given as an object or by its source, with those options that it has taken out of `options`."""
    import transformers

    if isinstance(config, str) and config == source.name:
        return read_config(source, trusts, options)
    if isinstance(config, (str, os.PathLike)):
        config = transformers.AutoConfig.from_pretrained(config, trust_remote_code=trusts)
    config = copy.deepcopy(config)
    for key in [key for key in options if hasattr(config, key)]:
        setattr(config, key, options.pop(key))
    return config


def own_dtype(config: Any, checkpoint: Checkpoint) -> torch.dtype:
    if named := _DTYPES.get(str(config.dtype).removeprefix("torch.")):
        return named
    floats = (stored for stored in checkpoint.values() if stored.dtype in FLOATS)
    largest = max(floats, key=lambda stored: stored.size, default=None)
    return largest.dtype if largest else torch.float32


def _holds_weights(source: Repository) -> bool:
    """Of a model. Trainers may save its configuration alone beside an adapter."""
    config = source.read_json("config.json")
    return config is not None and (NAMED_WEIGHTS in config or any(map(_WEIGHTS_FILE.fullmatch, source.files())))


def _base_of(source: Repository, adapter: dict[str, Any], options: dict[str, Any]) -> Repository:
    base = locate_base(source, adapter, options)
    if not options.get("gguf_file") and base.find(ADAPTER_CONFIG) and not _holds_weights(base):
        raise refusal(source.name, f"its base {base.name} is an adapter too: save that one merged, and name the result")
    return base


def _load_merged(
    source: Repository, recipe: Recipe | None, device: torch.device, dtype: torch.dtype | None, options: dict[str, Any]
) -> Any:
    if not (adapter := None if options.get("gguf_file") else source.read_json(ADAPTER_CONFIG)):
        raise refusal(source.name, f"there is no adapter to merge, as it has no {ADAPTER_CONFIG}: drop merge")
    check_mergeable(source, adapter)
    # A model beside the adapter may have it merged already, so it is the base only if the adapter names no other.
    is_beside = adapter.get("base_model_name_or_path") in (None, "", source.name) and _holds_weights(source)
    base = source if is_beside else _base_of(source, adapter, options)
    options["generation_config"] = options.get("generation_config") or read_generation_settings(source, None)
    model = _load(base, recipe, device, dtype, options, to_merge=source)
    # An adapter that is trained on this model must not record the base, which lacks this one.
    model.name_or_path = model.config.name_or_path = source.name
    return model


def _load_with_adapter(
    source: Repository,
    adapter: dict[str, Any],
    recipe: Recipe | None,
    device: torch.device,
    dtype: torch.dtype | None,
    options: dict[str, Any],
) -> Any:
    allows_pickles = options.get("use_safetensors") is False
    if not allows_pickles:
        source.require(ADAPTER_WEIGHTS)
    tensors = read_adapter(source, allows_pickles)
    if recipe and adapter.get("modules_to_save"):
        recipe = replace(recipe, replaced=saved_modules(tensors))
    model = _load(_base_of(source, adapter, options), recipe, device, dtype, options)
    check_vocabulary(source, tensors, model)
    model.load_adapter(source.name, adapter_kwargs=dict(source.options))
    return model
