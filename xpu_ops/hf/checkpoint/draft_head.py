"""The multi-token head in Qwen3.5's checkpoints, which transformers drops: one more decoder layer, and what feeds it.

It becomes a text model of one layer, with the checkpoint's own names. So it is copied, moved and saved with its model.
"""

import copy
import re
from typing import Any

import torch
from torch import nn

from ...weights.formats.stored import CPU, BadCheckpoint, Checkpoint, Stored, lack_of, refusal
from ..decoding.head import HEAD, MARK
from .assembly import assemble, fill
from .configs import empty_model
from .matrices import find_matrices
from .quantizing import Recipe

_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text")
_NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden")


def take_head(checkpoint: Checkpoint, config: Any, source: str, is_wanted: bool, is_gguf: bool) -> Checkpoint:
    """Takes the head's tensors out of the checkpoint, and gives them without their prefix."""
    family = config.get_text_config().model_type
    names = [name for name in checkpoint if name.startswith(f"{HEAD}.") and family in _FAMILIES]
    tensors = {name.removeprefix(f"{HEAD}."): checkpoint.pop(name) for name in names}
    refusals = {
        f"a head that drafts is read for Qwen3.5, and this is a {family} model": family not in _FAMILIES,
        "a head that drafts is not read from GGUF files": is_gguf,
        f"it has no head that drafts, whose tensors' names start with {HEAD}": not tensors,
        "its head has several layers, and only one is supported": any(x.startswith("layers.1.") for x in tensors),
    }
    for reason, holds in refusals.items():
        if is_wanted and holds:
            raise refusal(source, reason)
    return tensors


def add_head(
    model: Any,
    tensors: Checkpoint,
    recipe: Recipe | None,
    device: torch.device,
    dtype: torch.dtype,
    options: dict[str, Any],
) -> None:
    """`options` are for `from_pretrained`."""
    config = copy.deepcopy(model.config.get_text_config())
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    # It uses the model's embedding and output layer, so its own get one token and are dropped.
    config.vocab_size, config.tie_word_embeddings = 1, False
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    width = config.hidden_size
    shapes = {"fc.weight": (width, 2 * width), "norm.weight": (width,)} | {f"{x}.weight": (width,) for x in _NORMS}
    for name, shape in shapes.items():
        if name not in tensors:
            raise lack_of([f"{HEAD}.{name}"])
        if tensors[name].shape != shape:
            raise refusal(f"{HEAD}.{name}", f"expected the shape {list(shape)}, got {list(tensors[name].shape)}")

    row = Stored((1, width), dtype, lambda where: torch.zeros(1, width, dtype=dtype, device=where))
    own = {f"model.{name}": stored for name, stored in tensors.items() if name.startswith(("layers.", "norm."))}
    own |= {"model.embed_tokens.weight": row, "lm_head.weight": row}
    try:
        head = assemble(empty_model(config, False), own, recipe, device, dtype, options).model
    except BadCheckpoint as error:
        raise BadCheckpoint(re.sub(r"^model\.", f"{HEAD}.", error.cause)) from None
    head.embed_tokens = None
    for name in _NORMS:
        setattr(head, name, norm := copy.deepcopy(head.norm))
        norm.weight.copy_(tensors[f"{name}.weight"].read(CPU))
    holder = nn.ModuleDict({"fc": nn.Linear(2 * width, width, bias=False, device="meta", dtype=dtype)})
    fill(find_matrices(holder)[0], tensors["fc.weight"], recipe, device)
    head.fc = holder["fc"]
    vars(head)[MARK] = True
    model.add_module(HEAD, head.eval())
