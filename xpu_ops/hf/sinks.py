"""A long prompt's attention with sinks. transformers has only the eager form, which holds all the scores at once.

A sink is one more key, whose value is zero. It and the queries get a few more features, whose product is its score.
"""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .forms import Method
from .forwards import is_bare

_EAGER = "eager_attention_forward"
_MOST_SCORES = 1 << 27  # in one call: without matrix units, torch's attention holds them all
_STEP = 8  # features and keys: torch's fused kernels take multiples of it


def sink_replacements(namespace: object) -> dict[str, Method]:
    """What to put in the place of a model file's globals. Empty unless its eager attention is one with sinks."""
    stock = getattr(namespace, _EAGER, None)
    if stock is None or not _has_plain_sinks(stock):
        return {}

    def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
        current = getattr(namespace, _EAGER)
        is_long = not torch.compiler.is_compiling() and query.shape[:3].numel() * key.shape[2] > _MOST_SCORES
        is_usual = (
            mask is not None and getattr(module, "sinks", None) is not None and value.shape[-1] == query.shape[-1]
        )
        if not (is_long and is_usual) or current is not stock or _needs_the_scores(module, options):
            return current(module, query, key, value, mask, **options)
        return _attend(query, key, value, mask, module.sinks, options["scaling"]), None

    return {_EAGER: attention}


def _needs_the_scores(module: Any, options: dict[str, Any]) -> bool:
    is_asked = options.get("output_attentions") or getattr(module.config, "output_attentions", False)
    return bool(is_asked or torch.is_grad_enabled() or options.get("dropout") or not is_bare(module))


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, sinks: Tensor, scale: float) -> Tensor:
    """Takes [batch, heads, tokens, features] and an additive mask. Returns [batch, tokens, heads, features]."""
    (batch, heads, queries, features), keys = query.shape, key.shape[2]
    more_keys, more_features = _STEP - keys % _STEP, _STEP + -features % _STEP
    query = functional.pad(query, (0, more_features))
    key, value = (functional.pad(x.to(query.dtype), (0, more_features, 0, more_keys)) for x in (key, value))
    score = sinks.float()[:, None] / scale
    query[..., features] = rounded = score.to(query.dtype)
    query[..., features + 1] = score - rounded  # so that 16 bits lose nothing of it
    key[:, :, keys, features : features + 2] = 1
    key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    result, step = query.new_empty(batch, queries, heads, features), max(1, _MOST_SCORES // (batch * heads * keys))
    mask = mask[..., :keys].expand(-1, -1, queries, -1)
    for first in range(0, queries, step):
        part = slice(first, first + step)
        own = functional.pad(mask[:, :, part].to(query.dtype), (0, more_keys), value=-torch.inf)
        own[..., keys] = 0
        y = functional.scaled_dot_product_attention(query[:, :, part], key, value, own, scale=scale)
        result[:, part] = y[..., :features].transpose(1, 2)
    return result


@functools.cache
def _has_plain_sinks(eager: Method) -> bool:
    """Whether it computes what `_attend` does. Some scores are large, so that a cap would show."""
    if "sinks" not in getattr(getattr(eager, "__code__", None), "co_names", ()):
        return False
    generator = torch.Generator("cpu").manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        query, mask, sinks = (
            noise(2, 4, 6, 8) * torch.logspace(-1, 2, 6, dtype=torch.float32, device="cpu")[:, None],
            noise(2, 1, 6, 9),
            noise(4),
        )
        key, value = noise(2, 2, 2, 9, 8)
        module = SimpleNamespace(sinks=sinks, num_key_value_groups=2, training=False)
        try:
            expected = eager(module, query, key, value, mask, scaling=0.3, dropout=0.0, s_aux=sinks)[0]
        except (AttributeError, TypeError, RuntimeError):  # it reads more than the sinks
            return False
        got = _attend(query, key, value, mask, sinks, 0.3)
        return got.shape == expected.shape and torch.allclose(got, expected, rtol=0, atol=1e-4)
