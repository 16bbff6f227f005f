"""The tensors of one of PyTorch's pickles."""

import pickle
from pathlib import Path

import torch
from torch import Tensor

from .stored import Checkpoint, Stored, check_has_content, refusal


def pickled_tensors_in(path: Path, weights_only: bool) -> Checkpoint:
    check_has_content(path)
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=weights_only, mmap=is_zip)
    except (EOFError, IndexError, KeyError, OSError, RuntimeError, UnicodeDecodeError, pickle.UnpicklingError) as error:
        may_be_sound = weights_only and isinstance(error, pickle.UnpicklingError)
        other = ", or holds more than tensors, which needs weights_only=False" * may_be_sound
        raise refusal(path, f"it is truncated or damaged{other}") from error
    if not isinstance(tensors, dict):
        raise refusal(path, f"expected a state dict, got a {type(tensors).__name__}")
    return {name: _in_memory(tensor) for name, tensor in tensors.items() if isinstance(tensor, Tensor)}


def _in_memory(tensor: Tensor) -> Stored:
    return Stored(tuple(tensor.shape), tensor.dtype, lambda device: tensor.to(device, copy=True), mapped=lambda: tensor)
