"""What a LoRA adapter does to each of a model's tensors, so that `load` can merge it one matrix at a time.

PEFT does the arithmetic. Its layers sit on a copy of the model whose matrices hold no memory, and each is lent its
real matrix when that is read.
"""

import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...weights.formats.pickles import pickled_tensors_in
from ...weights.formats.safetensors import safetensors_in
from ...weights.formats.stored import CPU, BadCheckpoint, Checkpoint, Stored, refusal
from .sources import Repository

# By a tensor's name in the model: steps that each take its values in fp32 on the CPU, and may overwrite them.
Changes = dict[str, list[Callable[[Tensor], Tensor]]]

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX, _NAME, _TEXT_MODEL = "base_model.model.", "default", "language_model."
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # which leave the base's weights as they are
_UNMERGEABLE = {
    "alora_invocation_tokens": "it applies to only some of the tokens",
    "arrow_config": "it routes tokens between adapters",
    "layer_replication": "it repeats layers of the model",
}
# Any other setting must be at PEFT's default, since a variant may change the base in ways that its merge does not.
_MERGEABLE = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config", "r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "bias", "lora_bias", "modules_to_save", "trainable_token_indices", "init_lora_weights"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "eva_config", "qalora_group_size"),
    *("use_rslora", "use_dora", "use_bdlora", "velora_config", "monteclora_config"),
}
_SKIP_ADVICE = "To train a table or a whole layer, name it in load's skip."


def check_mergeable(source: Repository, settings: Mapping[str, Any]) -> None:
    """What the adapter's settings alone refuse."""
    if (kind := settings.get("peft_type")) != "LORA":
        raise _cannot(source, f"only LoRA is merged, and it is {kind}")
    if (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise _cannot(source, f"init_lora_weights={start!r} may have changed the weights that it was trained on")
    defaults = _peft().LoraConfig().to_dict()
    for key, value in settings.items():
        if value and key not in _MERGEABLE and value != defaults.get(key):
            raise _cannot(source, _UNMERGEABLE.get(key, f"its setting {key} is not known to merge correctly"))


def low_bit_base(base: str) -> BadCheckpoint:
    return refusal(
        base,
        "merging needs the base's original floats, and this base is quantised: most of an adapter's change is below "
        "half a step, and would be rounded away. Load the adapter unmerged, or name the original checkpoint as "
        f"base_model_name_or_path in its {ADAPTER_CONFIG}",
    )


def read_adapter(source: Repository, allows_pickles: bool) -> Checkpoint:
    """Its tensors, without PEFT's prefix."""
    if allows_pickles and not source.find(ADAPTER_WEIGHTS) and (pickle := source.find("adapter_model.bin")):
        tensors = pickled_tensors_in(pickle, True)
    else:
        tensors = safetensors_in(source.require(ADAPTER_WEIGHTS))
    # After a resize, PEFT writes a table to save three times: under its name, and as both halves of its wrapper.
    repeats = re.compile(r"\.(modules_to_save|original_module)(?=\.)")
    return {
        key.removeprefix(_PREFIX): stored
        for key, stored in tensors.items()
        if (plain := repeats.sub("", key)) == key or plain not in tensors
    }


def saved_modules(tensors: Checkpoint) -> tuple[str, ...]:
    """The names that a model may have for the modules whose weights the adapter holds in floats."""
    names = [key.removesuffix(".weight") for key in tensors if key.endswith(".weight")]
    return *names, *(name.replace(_TEXT_MODEL, "") for name in names)


def plan_merge(
    source: Repository, tensors: Checkpoint, config: Any, checkpoint: Checkpoint, build: Callable[..., Any]
) -> tuple[Any, Changes]:
    """The model on the meta device, as `build` makes it of `config`, and the changes to its tensors.

    Where the adapter brings tables of another vocabulary, this resizes `config` and `checkpoint`.
    """
    skeleton = build()
    before = skeleton.state_dict()
    if size := _other_vocabulary(tensors, skeleton):
        config.get_text_config().vocab_size = size
        skeleton = build()
    own = skeleton.state_dict()
    if any(_TEXT_MODEL in name for name in own) or not any(_TEXT_MODEL in key for key in tensors):
        changes = _changes(source, tensors, skeleton)
    else:  # it was trained on the whole model, of which only the text model is loaded
        whole = _changes(source, tensors, build(vision=True))
        if stray := [name for name in whole if _TEXT_MODEL in name and name.replace(_TEXT_MODEL, "") not in own]:
            raise _cannot(source, f"the text model has no {stray[0]}: pass vision=True")
        changes = {short: steps for name, steps in whole.items() if (short := name.replace(_TEXT_MODEL, "")) in own}
    for name in [name for name in own if own[name].shape != before[name].shape]:
        if getattr(changes.get(name, [None])[0], "func", None) is not _replaced:
            raise _cannot(source, f"it has a vocabulary of {size} tokens, but does not hold the whole of {name}")
        for key, stored in checkpoint.items():
            if _ending(key) == _ending(name) and stored.shape == before[name].shape:
                checkpoint[key] = Stored(tuple(own[name].shape), stored.dtype, partial(_blank, own[name].shape))
    return skeleton, changes


def check_vocabulary(source: Repository, tensors: Checkpoint, model: Any) -> None:
    """For an adapter that is to run unmerged."""
    table = model.get_input_embeddings()
    name = next(f"{name}.weight" for name, module in model.named_modules() if module is table)
    for key, stored in tensors.items():
        if _ending(key) == _ending(name) and stored.shape[0] != table.weight.shape[0]:
            sizes = f"{stored.shape[0]} tokens, and its base {table.weight.shape[0]}"
            raise refusal(source.name, f"the adapter has a vocabulary of {sizes}: pass merge=True, or --merge")


def _unwrapped(key: str) -> str:
    """The model's own name for a tensor inside one of PEFT's layers."""
    return key.replace(".token_adapter.base_layer.", ".").replace(".base_layer.", ".")


def _ending(name: str) -> list[str]:
    """Where releases of transformers differ, it is in what comes before a layer's own name."""
    return _unwrapped(name).split(".")[-2:]


def _blank(shape: torch.Size, device: torch.device) -> Tensor:
    return torch.zeros((), device=device).expand(shape)


def _other_vocabulary(tensors: Checkpoint, skeleton: Any) -> int | None:
    table = skeleton.get_input_embeddings().weight
    name = next(name for name, parameter in skeleton.named_parameters() if parameter is table)
    shapes = (stored.shape for key, stored in tensors.items() if _ending(key) == _ending(name))
    return next((shape[0] for shape in shapes if shape[1:] == table.shape[1:] and shape[0] != len(table)), None)


def _changes(source: Repository, tensors: Checkpoint, skeleton: Any) -> Changes:
    peft, changes = _peft(), defaultdict(list, _whole_tensors(tensors, skeleton))
    state = {
        key: _finite(key, stored)
        for key, stored in tensors.items()
        if _unwrapped(key) not in changes and ".matrix." not in key
    }
    twin = _hollow(skeleton)
    names = {module: name for name, module in twin.named_modules()}
    try:
        config = peft.PeftConfig.from_peft_type(**source.read_json(ADAPTER_CONFIG) or {})
        to_save, config.modules_to_save = config.modules_to_save, None  # those were among the whole tensors
        with torch.random.fork_rng(devices=[]):
            peft.inject_adapter_in_model(config, twin, _NAME)
        outcome = peft.set_peft_model_state_dict(twin, state, _NAME)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise _cannot(source, f"it does not fit its base: {' '.join(str(error).split())[:400]}") from error
    # After a resize, PEFT saves a tied head's trained tokens a second time.
    tied = tuple(f"{place}." for place, layer in twin.named_modules() if getattr(layer, "tied_adapter", None))
    if unused := [key for key in outcome.unexpected_keys if not key.startswith(tied)]:
        raise _cannot(source, f"a {type(skeleton).__name__} has no place for its tensor {unused[0]}")
    # PEFT saves a low-bit layer's codes, beside an adapter on a table and for a module to save.
    frozen = [key.removesuffix(".matrix.codes") for key in tensors if key.endswith(".matrix.codes")]
    frozen = [name for name in frozen if to_save and not name.endswith(".base_layer")]
    if frozen:
        _warn(f"{frozen[0]} is among its modules_to_save, but was low-bit and did not train. {_SKIP_ADVICE}")

    own = dict(twin.named_parameters())  # with one name for a tensor that tied layers share
    missing = [key for key in outcome.missing_keys if _NAME in key.split(".") and key in own]
    for place, layer in twin.named_modules():
        if not isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer):
            continue
        base, key = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
        if (name := names.get(base)) is None:
            raise _cannot(source, f"it has several kinds of adapter on one layer, at {place}")
        if lacking := [each for each in missing if each.startswith(f"{place}.")]:
            if to_save and (f"{name}.{key}" in tensors or name in frozen):  # a module to save gets no LoRA
                continue
            raise _cannot(source, f"it lacks the tensor {lacking[0].replace(f'.{_NAME}', '')}")
        if getattr(layer, "tied_adapter", None):
            _warn(f"its trained tokens go into the tied {name} too, which a low-bit one did not see. {_SKIP_ADVICE}")
        changes[f"{name}.{key}"].append(partial(_merged, layer, key))
        if getattr(layer, "lora_bias", {}).get(_NAME):
            if getattr(base, "bias", None) is None:
                raise _cannot(source, f"it has lora_bias, and {name} has no bias to add that to")
            changes[f"{name}.bias"].append((layer.lora_B[_NAME].bias * layer.scaling[_NAME]).add)
    return dict(changes)


def changed(values: Tensor, steps: list[Callable[[Tensor], Tensor]]) -> Tensor:
    """A new tensor, in fp32."""
    values = values.detach().to(CPU, torch.float32, copy=True)
    for step in steps:
        values = step(values)
    return values


def _peft() -> Any:
    try:
        import peft
    except ModuleNotFoundError:
        raise RuntimeError("merging an adapter needs PEFT: pip install peft") from None
    return peft


def _cannot(source: Repository, reason: str) -> BadCheckpoint:
    return refusal(source.name, f"this adapter cannot be merged: {reason}")


def _warn(message: str) -> None:
    warnings.warn(f"xpu_ops.load: in this adapter, {message}", stacklevel=1)


def _whole_tensors(tensors: Checkpoint, skeleton: Any) -> Changes:
    """Those that replace one of the model's, such as trained biases."""
    own, direct, through_ties = skeleton.state_dict(keep_vars=True), Changes(), Changes()
    for key, stored in tensors.items():
        if (name := _unwrapped(key)) not in own:
            continue
        if own[name].shape != stored.shape:
            raise refusal(name, f"the adapter's has the shape {list(stored.shape)}, not {list(own[name].shape)}")
        direct[name] = [partial(_replaced, key, stored)]
        if name != key:  # a module to save is a copy, which no longer is tied
            through_ties |= {other: list(direct[name]) for other in own if own[other] is own[name]}
    return through_ties | direct


def _finite(key: str, stored: Stored) -> Tensor:
    if not (values := stored.read(CPU).float()).isfinite().all():
        raise refusal(key, "this tensor of the adapter holds NaN or infinity")
    return values


def _replaced(key: str, stored: Stored, _: Tensor) -> Tensor:
    return _finite(key, stored)


def _hollow(skeleton: Any) -> Any:
    """On the CPU, since PEFT moves an adapter to its layer's device. Each matrix is one number, repeated."""
    twin = copy.deepcopy(skeleton)
    for parameter in twin.parameters():
        zeros = torch.zeros(parameter.shape if parameter.dim() < 2 else (), dtype=torch.float32, device=CPU)
        torch.utils.swap_tensors(parameter, nn.Parameter(zeros.expand(parameter.shape)))
    return twin


def _merged(layer: Any, key: str, values: Tensor) -> Tensor:
    base = layer.get_base_layer()
    setattr(base, key, nn.Parameter(values, requires_grad=False))
    layer.merge()
    values = getattr(base, key).data
    setattr(base, key, None)
    return values
