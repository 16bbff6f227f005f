"""`save_pretrained` that is all or nothing, and that writes low-bit layers as compressed-tensors' integers."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.private import HAS_ADAPTER
from ..weights.experts import LowBitExperts
from ..weights.form import LowBitMatrix
from ..weights.formats import compressed_tensors
from ..weights.layers import LOADS_LOW_BITS, LowBitLayer, dequantize_entries, is_transposed
from .saving_experts import split_experts
from .staging import staged


def take_over_saving(model: nn.Module) -> None:
    """An attribute of the instance hides the class's method, and outlasts `patch`, `unpatch`, copies and pickles."""
    vars(model)["save_pretrained"] = functools.partial(save_pretrained, model)


def restore_saving(model: nn.Module) -> None:
    if getattr(vars(model).get("save_pretrained"), "func", None) is save_pretrained:
        del vars(model)["save_pretrained"]


def safe_method(stock: Any) -> Callable[..., Any]:
    """`save_pretrained` for the patched subclass of `stock`."""

    @functools.wraps(stock.save_pretrained)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _save(stock.save_pretrained, self, args, kwargs)

    vars(method)["saves_safely"] = True
    return method


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Pickles name this function."""
    method = type(model).save_pretrained
    return method(model, *args, **kwargs) if hasattr(method, "saves_safely") else _save(method, model, args, kwargs)


def _save(stock: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    layers = {} if getattr(model, HAS_ADAPTER, False) else _layers(model)
    if not layers and _is_one_of_several_processes():  # which may each write their own shards to the one folder
        return stock(model, *args, **kwargs)
    folder, options = _arguments(stock, model, args, kwargs)
    if layers and not options.get("is_main_process", True):  # transformers 4 would write weights with no configuration
        return None
    config = saved_config = model.config
    if layers:
        saved_config = copy.deepcopy(config)
        options["state_dict"], saved_config.quantization_config = _compressed(model, layers, options.get("state_dict"))

    def write(**changes: Any) -> Any:
        # A caller's `save_function` may write later, or elsewhere.
        with nullcontext(folder) if "save_function" in options else staged(folder, options.get("variant")) as new:
            try:
                model.config = saved_config
                state = {"state_dict": dict(options["state_dict"])} if layers else {}  # which transformers empties
                return stock(model, str(new), **options | state | changes)
            finally:
                model.config = config

    if options.get("push_to_hub"):  # an upload that fails must not take the folder's new files with it
        write(push_to_hub=False)
    return write()


def _is_one_of_several_processes() -> bool:
    group = torch.distributed
    return group.is_available() and group.is_initialized() and group.get_world_size() > 1


def _arguments(
    stock: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Path, dict[str, Any]]:
    """The folder, and the other arguments by name."""
    signature = inspect.signature(stock)
    signature.bind(model, *args, **kwargs)
    kinds = {parameter.name: parameter.kind for parameter in signature.parameters.values()}
    names = [name for name, kind in kinds.items() if kind is inspect.Parameter.POSITIONAL_OR_KEYWORD]
    if inspect.Parameter.VAR_POSITIONAL in kinds.values():
        from transformers import PreTrainedModel  # to which a subclass hands them on

        names += list(inspect.signature(PreTrainedModel.save_pretrained).parameters)[len(names) :]
    _, first, *others = names
    options = dict(zip((first, *others), args, strict=False)) | kwargs
    if (folder := options.pop(first)) == "":
        raise FileNotFoundError("save_pretrained: expected a folder, got an empty name")
    if Path(folder).is_file():
        raise NotADirectoryError(f"save_pretrained: expected a folder, got the file {folder}")
    return Path(folder), options


def _compressed(
    model: Any, modules: dict[str, nn.Module], given: Mapping[str, Tensor] | None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The state dict to write, and its `quantization_config`."""
    layers = {name: module for name, module in modules.items() if isinstance(module, LowBitLayer)}
    if given:
        given = dict(given)
        for name, module in model.named_modules():
            if LOADS_LOW_BITS in vars(module):
                dequantize_entries(module, given, f"{name}.")
    matrices = _matrices_in(given, layers) if given else {name: layer.matrix for name, layer in layers.items()}
    for name, layer in layers.items():
        if reason := _obstacle(name, layer) or compressed_tensors.obstacle(matrices[name]):
            raise ValueError(
                f"save_pretrained: compressed-tensors cannot hold {name} exactly: {reason}. "
                "Keep the checkpoint that it came from, or call xpu_ops.dequantize(model) first."
            )
    state = {key: x for key, x in (given or model.state_dict()).items() if key.rpartition(".matrix.")[0] not in layers}
    stacks = split_experts(model, state)
    # transformers cannot load an embedding, or tie a head, that has no `weight`. So those are not packed.
    tables = {layer.matrix: name for name, layer in reversed(layers.items()) if isinstance(layer, nn.Embedding)}
    unpacked = {name for name, layer in layers.items() if layer.matrix in tables}
    for name, layer in layers.items():
        tensors = compressed_tensors.tensors_of(matrices[name], name not in unpacked)
        if tables.get(layer.matrix, name) != name and getattr(model.config, "tie_word_embeddings", False):
            del tensors["weight"]
        state |= {f"{name}.{key}": value for key, value in tensors.items()}
    if wider := [name for name, x in (matrices | stacks).items() if compressed_tensors.saved_bits(x) > x.bits]:
        warnings.warn(
            f"xpu_ops: compressed-tensors has no codes of 5 or 6 bits and no tables, so {wider[0]} and others like it "
            "are saved exactly, but in 8 bits. They then load in 8 bits: keep the file that they came from.",
            stacklevel=1,
        )
    return state, compressed_tensors.settings_of(matrices | stacks, unpacked)


def _matrices_in(state: Mapping[str, Tensor], layers: dict[str, LowBitLayer]) -> dict[str, LowBitMatrix]:
    """The low-bit matrices that a caller's state dict holds for these layers. One of tied layers may stand for all."""

    def mismatch(name: str, cause: str) -> ValueError:
        return ValueError(
            f"save_pretrained: expected a state_dict that is quantised as the model is, but {name} {cause}"
        )

    planes: dict[str, dict[str, Tensor]] = {}
    for key, tensor in state.items():
        name, _, plane = key.rpartition(".matrix.")
        if plane == "codes" and name and name not in layers:
            raise mismatch(name, "is low-bit only in the state_dict")
        if key.endswith(".weight") and key.removesuffix(".weight") in layers:
            raise mismatch(key.removesuffix(".weight"), "is low-bit only in the model")
        if name in layers and plane != "marker":
            planes.setdefault(name, {})[plane] = tensor
    found: dict[LowBitMatrix, dict[str, Tensor]] = {}
    for name, own in planes.items():
        first = found.setdefault(layers[name].matrix, own)
        if first is not own and (first.keys() != own.keys() or not all(torch.equal(first[k], own[k]) for k in own)):
            raise mismatch(name, "is tied only in the model")
    matrices = {}
    for name, layer in layers.items():
        own = found.get(layer.matrix, {})
        if not {"codes", "scales"} <= own.keys():
            raise mismatch(name, "is missing from the state_dict")
        own = own | {"codes": layer.matrix.narrowed(own["codes"])}
        if own["codes"].shape != layer.matrix.codes.shape:
            raise mismatch(name, "has another shape or number of bits")
        matrices[name] = LowBitMatrix(layer.matrix.bits, **own)
    return matrices


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, (LowBitLayer, LowBitExperts))}


def _obstacle(name: str, layer: LowBitLayer) -> str | None:
    if is_transposed(layer.stock_class):
        return "it is a Conv1D"
    if name.endswith(".base_layer"):
        return "an adapter wraps it; PEFT's own save_pretrained writes the adapter"
    return None
