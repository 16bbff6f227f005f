"""What a LoRA adapter does to each of a model's tensors, so that `load` can merge it one matrix at a time.

PEFT does the arithmetic. Its layers sit on a copy of the model whose matrices hold no memory, and each is lent its
real matrix when that is read.
"""

import copy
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


def check_mergeable(source: Repository, settings: Mapping[str, Any]) -> None:
    """What the adapter's settings alone refuse."""
    if (kind := settings.get("peft_type")) != "LORA":
        raise _cannot(source, f"only LoRA is merged, and it is {kind}")
    if (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise _cannot(source, f"init_lora_weights={start!r} may have changed the weights that it was trained on")
    for key, reason in _UNMERGEABLE.items():
        if settings.get(key):
            raise _cannot(source, reason)


def low_bit_base(base: str) -> BadCheckpoint:
    return refusal(
        base,
        "merging needs the base's original floats, and this base is quantised: most of an adapter's change is below "
        "half a step, and would be rounded away. Load the adapter unmerged, or name the original checkpoint as "
        f"base_model_name_or_path in its {ADAPTER_CONFIG}",
    )


def read_changes(source: Repository, skeleton: Any, with_vision: Callable[[], Any], allows_pickles: bool) -> Changes:
    """`skeleton` is the base model on the meta device, and `with_vision` builds it with its vision tower."""
    if allows_pickles and not source.find(ADAPTER_WEIGHTS) and (pickle := source.find("adapter_model.bin")):
        tensors = pickled_tensors_in(pickle, True)
    else:
        tensors = safetensors_in(source.require(ADAPTER_WEIGHTS))
    own = skeleton.state_dict()
    if any(_TEXT_MODEL in name for name in own) or not any(_TEXT_MODEL in key for key in tensors):
        return _changes(source, tensors, skeleton)
    # It was trained on the whole model, of which only the text model is loaded.
    whole = _changes(source, tensors, with_vision())
    if stray := [name for name in whole if _TEXT_MODEL in name and name.replace(_TEXT_MODEL, "") not in own]:
        raise _cannot(source, f"the text model has no {stray[0]}: pass vision=True")
    return {short: steps for name, steps in whole.items() if (short := name.replace(_TEXT_MODEL, "")) in own}


def _changes(source: Repository, tensors: Checkpoint, skeleton: Any) -> Changes:
    try:
        import peft
    except ModuleNotFoundError:
        raise RuntimeError("merging an adapter needs PEFT: pip install peft") from None
    changes: Changes = defaultdict(list)
    state = _take_whole_tensors(tensors, skeleton, changes)

    twin = _hollow(skeleton)
    names = {module: name for name, module in twin.named_modules()}
    try:
        config = peft.PeftConfig.from_peft_type(**source.read_json(ADAPTER_CONFIG) or {})
        config.modules_to_save = None  # those were among the whole tensors
        with torch.random.fork_rng(devices=[]):
            peft.inject_adapter_in_model(config, twin, _NAME)
        outcome = peft.set_peft_model_state_dict(twin, state, _NAME)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise _cannot(source, f"it does not fit its base: {' '.join(str(error).split())[:400]}") from error
    if unused := outcome.unexpected_keys:
        raise _cannot(source, f"a {type(skeleton).__name__} has no place for its tensor {unused[0]}")
    own = dict(twin.named_parameters())  # with one name for a tensor that tied layers share
    if missing := [key for key in outcome.missing_keys if _NAME in key.split(".") and key in own]:
        raise _cannot(source, f"it lacks the tensor {missing[0].replace(f'.{_NAME}', '')}")

    for layer in twin.modules():
        if isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer):
            base, key = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
            changes[f"{names[base]}.{key}"].append(partial(_merged, layer, key))
            if getattr(layer, "lora_bias", {}).get(_NAME):
                if getattr(base, "bias", None) is None:
                    raise _cannot(source, f"it has lora_bias, and {names[base]} has no bias to add that to")
                changes[f"{names[base]}.bias"].append((layer.lora_B[_NAME].bias * layer.scaling[_NAME]).add)
    return dict(changes)


def changed(values: Tensor, steps: list[Callable[[Tensor], Tensor]]) -> Tensor:
    """A new tensor, in fp32."""
    values = values.detach().to(CPU, torch.float32, copy=True)
    for step in steps:
        values = step(values)
    return values


def _cannot(source: Repository, reason: str) -> BadCheckpoint:
    return refusal(source.name, f"this adapter cannot be merged: {reason}")


def _take_whole_tensors(tensors: Checkpoint, skeleton: Any, changes: Changes) -> dict[str, Tensor]:
    """Notes those that replace one of the model's, such as trained biases, and returns the adapter's own."""
    own, state = skeleton.state_dict(keep_vars=True), {}
    for key, stored in tensors.items():
        name = key.removeprefix(_PREFIX).replace(".base_layer.", ".")
        if name in own:
            if own[name].shape != stored.shape:
                shapes = f"{list(stored.shape)}, and the base's {list(own[name].shape)}"
                raise refusal(
                    name, f"the adapter's has the shape {shapes}: resize the base, save it, and train on that"
                )
            is_shared = ".base_layer." in key  # a module to save is a copy, which no longer is tied
            for tied in [other for other in own if own[other] is own[name]] if is_shared else [name]:
                changes[tied] = [partial(_replaced, key, stored)]
        elif ".matrix." not in name:  # beside an adapter on a low-bit table, PEFT saves that table's codes
            state[key.removeprefix(_PREFIX)] = _finite(key, stored)
    return state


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
