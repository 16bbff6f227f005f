"""Traces one decode step of a transformers model, on a copy of its modules that holds stand-ins."""

from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...decode import Unplannable
from ...decode.fuse import Fused, fuse
from ...decode.graph import Attend, Embed, Node, Stateful, TopK, View, needed_by
from ...decode.sampler import MAX_VOCABULARY
from ...decode.simplify import simplify
from ...decode.trace.masks import Masks
from ...decode.trace.tracer import Tracer
from ...ops.checks import FLOATS
from ...runtime import private
from .. import fallback
from ..probe.probing import in_isolation
from . import caches, seams
from .angles import AngleCall
from .twin import twin_of

_LONGEST_TRACE = 1 << 17  # tokens, for a model that states no window
_LONGEST_WINDOW = 1 << 21  # a trace has masks of that length


class Graph(NamedTuple):
    nodes: list[Node]
    logits: View
    angle_calls: list[AngleCall]
    dtype: torch.dtype
    device: torch.device


class Program(NamedTuple):
    fused: Fused
    angle_calls: list[AngleCall]
    dtype: torch.dtype
    device: torch.device
    outline: list[Any]
    """Each node's kind and numbers."""
    has_choices: bool
    """Whether it takes a top-k, as a router does."""

    @property
    def launches(self) -> int:
        """At most."""
        return sum(step.launches for step in self.fused.steps)


def trace(model: Any, length: int | None = None) -> Program:
    """Raises `Unplannable`. It reads no weight, starts no kernel and leaves the model as it is.

    The step follows `length` tokens: by default more than any window holds.
    """
    graph = graph_of(model, length)
    has_choices = any(isinstance(node, TopK) for node in graph.nodes)
    try:
        nodes, logits = simplify(graph.nodes, graph.logits, graph.dtype)
        fused = fuse(nodes, logits, graph.dtype)
    except RecursionError:
        raise Unplannable("its step has too long a chain of small ops") from None
    outline = [(type(x), [n for n in vars(x).values() if isinstance(n, float)]) for x in nodes]
    return Program(fused, graph.angle_calls, graph.dtype, graph.device, outline, has_choices)


def graph_of(model: Any, length: int | None = None) -> Graph:
    return in_isolation(_graph_of, model, length)


def _graph_of(model: Any, length: int | None) -> Graph:
    fallback.trial.refusal = Unplannable
    device, config = _check_modules(model), model.config.get_text_config()
    window = getattr(config, "sliding_window", None) or 0
    if window > _LONGEST_WINDOW:
        raise Unplannable(f"its window is past {_LONGEST_WINDOW} tokens")
    longest = min(getattr(config, "max_position_embeddings", None) or 0, _LONGEST_TRACE)
    tracer = Tracer(Masks(length or max(longest, window) + 11))
    calls: list[AngleCall] = []
    try:
        with torch.inference_mode():
            logits = _run(model, tracer, calls)
        nodes = needed_by(logits.node, tracer.values.nodes)
    except Unplannable as reason:
        raise Unplannable(tracer.refusal() or str(reason)) from None
    except Exception as error:  # foreign code, on stand-ins
        raise Unplannable(tracer.refusal() or f"its step could not be traced ({type(error).__name__})") from error
    finally:
        tracer.close()

    attends = [node for node in nodes if isinstance(node, Attend)]
    written = sorted(node.state.layer for node in attends if node.k)
    if not attends or written != sorted(tracer.attention.updated) or len(set(written)) < len(written):
        raise Unplannable("it has no attention, or a layer does not write its KV cache once")
    if any(node.heads.window not in (0, window) or node.heads.window == 1 for node in attends):
        raise Unplannable("its attention has a window that its configuration does not state")
    if len({(node.state, node.heads[:3]) for node in attends}) > len(written):
        raise Unplannable("layers that share a KV cache have different windows")
    recurrent = sorted(node.state for node in nodes if isinstance(node, Stateful) and not isinstance(node, Attend))
    if not recurrent == sorted(tracer.recurrent.updated) == sorted(tracer.recurrent.known):
        raise Unplannable("a layer does not write its recurrent state once")
    if logits.size > MAX_VOCABULARY:
        raise Unplannable(f"its vocabulary is past {MAX_VOCABULARY}")
    # An adapter's fp32 weights may come first, and so be what `model.dtype` tells.
    if (dtype := next((node.dtype for node in nodes if isinstance(node, Embed)), None)) not in FLOATS:
        raise Unplannable(f"its weights are {dtype}" if dtype else "it has no embedding")
    return Graph(nodes, logits, calls, dtype, device)


def _run(model: Any, tracer: Tracer, calls: list[AngleCall]) -> View:
    twin, cache = twin_of(model, tracer, calls), _cache(model, tracer)

    def step() -> Tensor:
        inputs = {"attention_mask": tracer.masks.padding.long(), "position_ids": tracer.positions, "use_cache": True}
        with tracer:
            return twin(input_ids=tracer.ids, **inputs, **{seams.cache_parameter(model): cache}).logits

    if any(hasattr(layer, "conv_states") for layer in cache.layers):
        step()  # as a prompt of one token, which gives the recurrent states their shapes
        tracer.start()
        calls.clear()
        for key in caches.recurrent_keys(cache):
            caches.write(cache, key, [tracer.recurrent.state(key, *caches.read(cache, key))])
    logits = step()
    if reason := tracer.refusal():
        raise Unplannable(reason)
    return tracer.values.view(logits)


def _check_modules(model: Any) -> torch.device:
    if getattr(model.config, "is_encoder_decoder", False):
        raise Unplannable("it is an encoder-decoder")
    for name, module in model.named_modules():
        subject = name or "the model"
        if hasattr(module, "base_layer") and hasattr(module, "parameter_name"):  # PEFT's `target_parameters`
            raise Unplannable(f"{subject} has an adapter on a parameter")
        if private.ACCELERATE_HOOK in vars(module):
            raise Unplannable(f"{subject} is offloaded or dispatched by Accelerate")
        if not all(seams.is_output_recorder(x) for hooks in private.forward_hooks_of(module) for x in hooks.values()):
            raise Unplannable(f"{subject} has a hook")
        if _has_other_forward(module):
            raise Unplannable(f"{subject} has had its forward replaced or compiled")
    weights = [*model.parameters(), *(buffer for buffer in model.buffers() if buffer.dim() > 1)]
    if odd := next((type(x).__name__ for x in weights if type(x) not in (Tensor, nn.Parameter)), None):
        raise Unplannable(f"it has a weight that is a {odd}")
    places = {weight.device for weight in weights}
    if len(places) != 1 or (device := min(places, key=str)).type not in ("xpu", "cuda", "cpu", "meta"):
        raise Unplannable(f"its weights are on {' and '.join(sorted(map(str, places))) or 'no device'}")
    return device


def _has_other_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    is_own = forward is None or forward == MethodType(type(module).forward, module)  # as transformers 4 leaves it
    return not is_own or private.is_compiled(module)


def _cache(model: Any, tracer: Tracer) -> Any:
    """It gives masks the whole length, and attention a single key."""
    from transformers import DynamicCache

    length = tracer.masks.length

    class TracedCache(DynamicCache):
        def get_seq_length(self, *_: Any, **__: Any) -> int:
            return length - 1

        def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
            return length, 0

        def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
            return tracer.attention.cache(layer_idx, key_states, value_states)

    cache = TracedCache(config=model.config)
    caches.check_layers(cache)
    return cache
