"""Reads what `generate` would give to `forward`, and refuses what a plan would not compute alike."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...decode import Unplannable
from . import seams

# What the inputs may hold beside those that the plan reads: each has no bearing on the last token's logits.
_HARMLESS = {"use_cache", "logits_to_keep", "cache_position", "return_dict", "tokenizer"}
# Older releases keep passing the shapes of the prompt's images, without their pixels.
_IMAGE_SHAPES = {"image_sizes", "image_grid_thw", "video_grid_thw", "image_position_ids", "video_position_ids"}
_ENCODED = "mm_encoder_outputs"  # by modality
_MODALITIES = "mm_token_type_ids"  # 0 for text, as each new token is


class NewTokens(NamedTuple):
    """It waits for the device only in `first_positions`."""

    ids: Tensor
    positions: Tensor
    mask: Tensor | None
    modalities: Tensor | None

    @classmethod
    def of(cls, model: Any, inputs: dict[str, Any], cache: Any, cached: int, shape: tuple[int, int]) -> "NewTokens":
        """For ids of this shape, after `cached` tokens. Raises `Unplannable`."""
        inputs = {name: value for name, value in inputs.items() if _counts(name, value, is_prompt=shape[1] > 1)}
        ids, positions, mask = (inputs.pop(name, None) for name in ("input_ids", "position_ids", "attention_mask"))
        if inputs.pop(seams.cache_name(inputs), None) is not cache or ids is None or ids.shape != shape:
            raise Unplannable("for one step, it drops its cache or takes more than one token")
        if unknown := inputs.keys() - _HARMLESS - _IMAGE_SHAPES - {_MODALITIES}:
            raise Unplannable(f"its forward gets {', '.join(sorted(unknown))}")
        if positions is None:
            if any(seams.SHIFT_OF_CALL in vars(module) for module in (model, *model.children())):
                raise Unplannable("its forward shifts the positions itself")
            positions = torch.arange(cached, cached + shape[1], device=ids.device)[None]
        if positions.shape[-2:] not in (shape, (1, shape[1])) or (
            mask is not None and mask.shape != (shape[0], cached + shape[1])
        ):
            raise Unplannable("its positions or its mask are not one for each token")
        return cls(ids, positions, mask, inputs.get(_MODALITIES))

    @classmethod
    def of_prompt(cls, model: Any, inputs: dict[str, Any], cache: Any, cached: int, batch_size: int) -> "NewTokens":
        """Its ids, unlike a later token's, are the caller's own. Raises `Unplannable`."""
        new = cls.of(model, inputs, cache, cached, (batch_size, inputs["input_ids"].shape[1]))
        if not {new.ids.dtype, new.positions.dtype} <= {torch.int32, torch.int64}:
            raise Unplannable("its ids or its positions are neither int32 nor int64")
        if isinstance(inputs.get("logits_to_keep"), Tensor):
            raise Unplannable("it names the tokens whose logits it wants")
        return new

    def first_positions(self, reads_ids: bool) -> Tensor:
        """As [batch, 1], if the tokens are text at consecutive positions. `reads_ids` is the plan's need."""
        positions, (batch_size, length) = self.positions, self.ids.shape
        if self.modalities is not None and bool(self.modalities[:, -length:].any()):
            raise Unplannable("its next token is no text")
        if positions.dim() != 2:
            # M-RoPE's last three axes are time, height and width. For text they are equal, and an image shifts them.
            if positions.dim() != 3 or reads_ids or not bool((positions[-3:] == positions[-1]).all()):
                raise Unplannable("its positions have several axes that differ")
            positions = positions[-1]
        if length > 1 and any(row != list(range(row[0], row[0] + length)) for row in positions.tolist()):
            raise Unplannable("its positions are not consecutive")
        return positions[:, :1].expand(batch_size, 1)


def _counts(name: str, value: Any, is_prompt: bool) -> bool:
    if value is False:  # `is_causal`, say, has a bearing only on several tokens
        return is_prompt and not name.startswith("output_")
    if name == _ENCODED and isinstance(value, dict):
        return any(each is not None for each in value.values())
    return value is not None
