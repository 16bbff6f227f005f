"""Making a model of a checkpoint, with one matrix in memory at a time.

transformers builds the model, as it knows how each release names and merges tensors. In place of each matrix it gets a
placeholder, whose memory is never touched. The address of each parameter then shows which matrix belongs there.
"""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ...weights.form import LowBitMatrix
from ...weights.formats.stored import CPU, Checkpoint, Stored, lack_of, refusal
from ...weights.layers import is_transposed
from .matrices import MatrixParameter, find_matrices
from .merging import Changes, changed
from .quantizing import Recipe
from .stacks import join_experts, remember_conversions

_SPACING = 64  # elements between the starts of placeholders
_WORTH_MAPPING = 1 << 18  # elements


def assemble(
    skeleton: Any,
    checkpoint: Checkpoint,
    recipe: Recipe | None,
    device: torch.device,
    dtype: torch.dtype,
    options: dict[str, Any],
    changes: Changes | None = None,
) -> Any:
    """`skeleton` is the model on the meta device, `options` are for `from_pretrained`, and `changes` an adapter's."""
    config, changes = copy.deepcopy(skeleton.config), dict(changes or {})
    conversions = join_experts(skeleton, checkpoint, options.get("key_mapping"))
    _check_against(skeleton, checkpoint)
    _settle_tying(skeleton, config, checkpoint, changes)
    held = _matrix_names(skeleton, checkpoint)
    while True:
        placeholders = _placeholders({name: checkpoint[name] for name in held}, dtype)
        state = {name: placeholders[name] if name in held else _peek(stored) for name, stored in checkpoint.items()}
        names = {tensor.data_ptr(): name for name, tensor in placeholders.items()}
        model, outcome = type(skeleton).from_pretrained(
            None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, **options
        )
        if missing := sorted(outcome["missing_keys"]):
            raise lack_of(missing)
        skip = [*recipe.skip, *dict(model.named_modules()).keys() & recipe.replaced] if recipe else []
        matrices = [(matrix, _placed(matrix, names, checkpoint)) for matrix in find_matrices(model, skip)]
        # Those that transformers merged, cast or has no use for.
        if not (unplaced := held - {name for _, name in matrices}):
            break
        if low_bit := sorted(name for name in unplaced if checkpoint[name].bits):
            raise _no_layer(low_bit[0], config)
        held -= unplaced

    remember_conversions(model, conversions)
    for matrix, name in matrices:
        if name and checkpoint[name].bits and matrix.obstacle:
            raise refusal(name, f"{type(matrix.owner).__name__} cannot hold low-bit weights: {matrix.obstacle}")
    total = sum(checkpoint[name].size for _, name in matrices if name)
    title = "Quantising" if recipe else "Reading"
    with tqdm(total=total, desc=title, unit=" weights", unit_scale=True, disable=not _shows_progress()) as bar:
        for matrix, name in matrices:
            if merged := _take_merged(matrix, checkpoint[name] if name else None, changes):
                fill(matrix, merged, recipe and replace(recipe, casts_first=False), device)
            elif name:
                fill(matrix, checkpoint[name], recipe, device)
            elif recipe:
                recipe.apply(matrix, matrix.parameter, device)
            bar.update(checkpoint[name].size if name else 0)
    state = model.state_dict(keep_vars=True) if changes else {}
    for name, steps in changes.items():
        state[name].data = changed(state[name], steps).to(state[name].dtype)
    return model.to(device)


def _take_merged(matrix: MatrixParameter, stored: Stored | None, changes: Changes) -> Stored | None:
    """The matrix with its changes, if it has any. Without `stored`, the model holds its values already."""
    names = [name for owner in matrix.owners if (name := f"{owner}.{matrix.key}") in changes]
    if not names:
        return None
    if len(set(matrix.owners.values())) > 1:
        raise refusal(names[0], "the adapter cannot be merged, since other layers share this matrix")
    steps = [step for name in names for step in changes.pop(name)]

    def read(device: torch.device) -> Tensor:
        return changed(stored.read(CPU) if stored else matrix.parameter, steps).to(device)

    return Stored(tuple(matrix.parameter.shape), torch.float32, read)


def _shows_progress() -> bool:
    from transformers.utils.logging import is_progress_bar_enabled

    return is_progress_bar_enabled()


def fill(matrix: MatrixParameter, stored: Stored, recipe: Recipe | None, device: torch.device) -> None:
    dtype = matrix.parameter.dtype
    if stored.bits:
        if is_transposed(type(matrix.owner)):
            raise refusal(next(iter(matrix.owners)), "a low-bit checkpoint of Conv1D layers is not supported")
        matrix.replace(stored.read(device).to(dtype))
        return
    # A tensor that will shrink waits on the host, so that it need not fit the device as it is.
    weight = stored.read(CPU if recipe or stored.dtype.itemsize > dtype.itemsize else device)
    if not (recipe and recipe.apply(matrix, weight, device)):
        parameter = nn.Parameter(weight.to(device, dtype), matrix.parameter.requires_grad)
        for owner in matrix.owners.values():
            setattr(owner, matrix.key, parameter)


def _peek(stored: Stored) -> Tensor:
    return stored.mapped() if stored.mapped and stored.size >= _WORTH_MAPPING else stored.read(CPU)


def _placeholders(matrices: Checkpoint, dtype: torch.dtype) -> dict[str, Tensor]:
    largest = max((stored.size for stored in matrices.values()), default=0)
    arena = torch.empty(largest + _SPACING * len(matrices), dtype=dtype, device=CPU)
    return {
        name: arena[_SPACING * number :][: stored.size].view(stored.shape)
        for number, (name, stored) in enumerate(matrices.items())
    }


def _placed(matrix: MatrixParameter, names: dict[int, str], checkpoint: Checkpoint) -> str | None:
    """The tensor whose placeholder, whole and as it was, has become this parameter."""
    parameter = matrix.parameter
    name = names.get(parameter.data_ptr())
    return name if name and parameter.shape == checkpoint[name].shape and parameter.is_contiguous() else None


def _own_name(name: str, skeleton: Any, known: Any) -> str | None:
    """A base model's checkpoint lacks the prefix."""
    return next((own for own in (name, f"{skeleton.base_model_prefix}.{name}") if own in known), None)


def _check_against(skeleton: Any, checkpoint: Checkpoint) -> None:
    """What can be refused before anything is allocated."""
    expected = skeleton.state_dict()
    own_names = {name: _own_name(name, skeleton, expected) for name in checkpoint}
    for name, own in own_names.items():
        stored = checkpoint[name]
        if own and expected[own].shape != stored.shape:
            shapes = f"{list(expected[own].shape)}, but it has {list(stored.shape)}"
            raise refusal(name, f"the model's configuration gives it the shape {shapes}")
        if own and expected[own].is_floating_point() and not stored.dtype.is_floating_point and stored.shape[1:]:
            raise refusal(name, f"expected floating-point weights, got {stored.dtype}")
    # Names may differ, and a model may compute a few tensors itself. But not half of them.
    if sum(p.numel() for p in skeleton.parameters()) > 2 * sum(stored.size for stored in checkpoint.values()):
        present = set(own_names.values())
        raise lack_of([name for name, _ in skeleton.named_parameters() if name not in present])


def _no_layer(name: str, config: Any) -> ValueError:
    return refusal(name, f"it is low-bit, but a {config.model_type} model has no linear layer for it")


def _matrix_names(skeleton: Any, checkpoint: Checkpoint) -> set[str]:
    """The tensors that look as if they will be the weight of a linear layer or an embedding, or a stack of experts."""
    matrices = find_matrices(skeleton)
    known = {f"{owner}.{matrix.key}" for matrix in matrices if not matrix.obstacle for owner in matrix.owners}
    shapes = {tuple(matrix.parameter.shape) for matrix in matrices if not matrix.obstacle}
    held = set()
    for name, stored in checkpoint.items():
        is_layer = name.endswith(".weight") and ".experts." not in name
        may_be_renamed = stored.shape in shapes and (is_layer or len(stored.shape) == 3)
        if stored.dtype.is_floating_point and (_own_name(name, skeleton, known) or may_be_renamed):
            held.add(name)
        elif stored.bits:
            raise _no_layer(name, skeleton.config)
    return held


def _settle_tying(skeleton: Any, config: Any, checkpoint: Checkpoint, changes: Changes) -> None:
    """Leaves one tensor for each set of tied ones, since transformers would compare their placeholders.

    An adapter changes each layer on its own, so it unties them.
    """
    for matrix in find_matrices(skeleton):
        if len(matrix.owners) == 1:
            continue
        found = {(own := f"{owner}.{matrix.key}"): _stored_name(own, checkpoint) for owner in matrix.owners}
        names = list(dict.fromkeys(filter(None, found.values())))
        if names and matrix.is_table and changes.keys() & found:
            checkpoint |= {own: checkpoint[names[0]] for own, name in found.items() if not name}
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        elif len(names) > 1 and _are_same(checkpoint[name] for name in names):
            for name in names[1:]:
                del checkpoint[name]
        elif len(names) > 1:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False


def _stored_name(name: str, checkpoint: Checkpoint) -> str | None:
    """Where releases of transformers differ, it is in what comes before a layer's own name."""
    alike = [other for other in checkpoint if other.split(".")[-2:] == name.split(".")[-2:]]
    return name if name in alike else alike[0] if len(alike) == 1 else None


def _are_same(tensors: Iterable[Stored]) -> bool:
    def planes(stored: Stored) -> list[Tensor]:
        value = stored.read(CPU)
        return list(value.buffers()) if isinstance(value, LowBitMatrix) else [value]

    first, *others = tensors
    if any((other.shape, other.bits) != (first.shape, first.bits) for other in others):
        return False
    own = planes(first)
    return all(len(theirs := planes(other)) == len(own) and all(map(torch.equal, own, theirs)) for other in others)
