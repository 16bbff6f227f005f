"""Mends what transformers and torch get wrong on an Intel GPU, for the whole process and only where a fault is present.

The attention of a model is no module of its own, so there is nothing to patch on the model itself. A result that was
right stays as it is.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime.private import run_while_tracing

# oneDNN's attention loses the device with heads of 64 and a mask of rank 4 from these sizes on: pytorch/pytorch#195319.
_UNSAFE_HEAD_DIM, _UNSAFE_QUERIES, _UNSAFE_KEYS = 64, 17, 129
_HAS_UNSAFE_MASKS = torch.__version__ < "2.15"
# Without matrix units it holds all the fp32 scores at once.
_MOST_SCORES = 1 << 26


def install() -> None:
    """It is safe to repeat, and does nothing until transformers' models are imported."""
    if (masking := sys.modules.get("transformers.masking_utils")) is not None:
        _keep_causal_masks(masking)
    if (modeling := sys.modules.get("transformers.modeling_utils")) is not None and torch.version.xpu is not None:
        stock = modeling.ALL_ATTENTION_FUNCTIONS["sdpa"]
        if not hasattr(stock, "is_safe_on_xpu"):
            modeling.AttentionInterface.register("sdpa", safe_attention(stock))


def _keep_causal_masks(masking: Any) -> None:
    """Wherever an XPU is present, transformers 4.57 drops the mask of a prompt that follows cached tokens."""
    stock = getattr(masking, "_ignore_causal_mask_sdpa", None)
    if stock is None or "_is_torch_xpu_available" not in stock.__code__.co_names:
        return
    if list(inspect.signature(stock).parameters)[1:3] != ["query_length", "kv_length"]:
        return

    @functools.wraps(stock)
    def ignores_mask(padding_mask: Any, query_length: int, kv_length: int, *args: Any, **kwargs: Any) -> bool:
        return stock(padding_mask, query_length, kv_length, *args, **kwargs) and query_length in (1, kv_length)

    masking._ignore_causal_mask_sdpa = ignores_mask


def safe_attention(stock: Callable[..., Any]) -> Callable[..., Any]:
    """transformers' `sdpa`, in calls that an Intel GPU survives."""

    @functools.wraps(stock)
    def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
        if not _is_on_xpu(query) or len(args) > 1 or options.get("position_bias") is not None:
            return stock(module, query, key, value, *args, **options)
        mask = args[0] if args else options.pop("attention_mask", None)
        (batch, heads, queries, _), keys = query.shape, key.shape[2]
        if _has_matrix_units(query.device) or batch * heads * queries * keys <= _MOST_SCORES:
            return _with_safe_masks(stock, module, (query, key, value), mask, options), None
        wanted = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        is_causal = wanted and mask is None and queries > 1
        step, parts = max(1, _MOST_SCORES // (batch * heads * keys)), []
        for start in range(0, queries, step):
            end = min(start + step, queries)
            own = mask if mask is None or mask.shape[-2] == 1 else mask[..., start:end, :]
            seen = end if is_causal else keys
            if is_causal:
                own = torch.ones(end - start, seen, dtype=torch.bool, device=query.device).tril(start)
            chunk = query[:, :, start:end], key[:, :, :seen], value[:, :, :seen]
            parts.append(_with_safe_masks(stock, module, chunk, own, options | {"is_causal": False}))
        return torch.cat(parts, 1), None

    vars(attention)["is_safe_on_xpu"] = True
    return attention


def _with_safe_masks(
    stock: Callable[..., Any], module: Any, qkv: tuple[Tensor, ...], mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    """A mask of rank 2 is reported safe, so each sequence gets a call. A mask for each head takes few queries."""
    query, key, value = qkv
    is_large = query.shape[2] >= _UNSAFE_QUERIES and key.shape[2] >= _UNSAFE_KEYS
    if mask is None or mask.dim() < 4 or not (_HAS_UNSAFE_MASKS and query.shape[3] == _UNSAFE_HEAD_DIM and is_large):
        if mask is not None and mask.dim() == 2 and query.shape[2] == 1:  # transformers 5 looks for its heads
            mask = mask[None, None]
        return stock(module, query, key, value, mask, **options)[0]
    mask = mask[..., : key.shape[2]]
    if mask.shape[1] > 1:
        masks = mask.expand(-1, -1, query.shape[2], -1).split(_UNSAFE_QUERIES - 1, 2)
        pairs = zip(query.split(_UNSAFE_QUERIES - 1, 2), masks, strict=True)
        return torch.cat([stock(module, q, key, value, own, **options)[0] for q, own in pairs], 1)
    if len(mask) == 1:
        return stock(module, query, key, value, mask[0, 0], **options)[0]
    sequences = zip(query.split(1), key.split(1), value.split(1), mask[:, 0], strict=True)
    return torch.cat([stock(module, *each, **options)[0] for each in sequences])


def _is_on_xpu(x: Tensor) -> bool:
    return x.device.type == "xpu"


@run_while_tracing
def _has_matrix_units(device: torch.device) -> bool:
    return bool(torch.xpu.get_device_properties(device).has_subgroup_matrix_multiply_accumulate)
