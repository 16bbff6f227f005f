"""The part of `check` that decodes: tiny models with random weights, against transformers' own forward on the CPU."""

import copy
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import xpu_ops

from ...hf.checkpoint.quantizing import Recipe
from ...hf.checkpoint.sources import is_transformers_4
from ...hf.decoding import engine, seams
from ..bench import decode as bench_decode
from ..bench.llamas import random_llama
from ..formulas import Mismatch, relative_error
from ..memory import free_bytes
from .processes import in_own_process

_FLOATS = (torch.bfloat16, torch.float16)
_TINY = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
_1B_NEEDS = 5 << 30  # bytes, with room for the quantiser
_PROMPT, _CHECKED_TOKENS = 40, 12  # the prompt is long enough for attention to work in several KV splits
_LONG_PROMPT = 160
_TOP_K = 5
_EXPERTS: dict[str, Any] = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_RECURRENT: dict[str, Any] = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
_RECURRENT |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_OTHER_LAYERS: dict[str, tuple[str, Any]] = {
    "experts": ("qwen3_moe", _EXPERTS),
    "recurrent layers": ("qwen3_5_text", _RECURRENT),
}
_FP32_ERROR = 1e-4


def steps(device: torch.device) -> dict[str, Callable[[], str]]:
    found: dict[str, Callable[[], str]] = {"low-bit layers": partial(_low_bit_layers, device)}
    if not importlib.util.find_spec("transformers"):
        return found | {"decoding": lambda: "not run: it needs transformers: pip install 'transformers>=4.57'"}
    found |= {f"decoding in {bits} bits": partial(_logits, bits, device) for bits in (16, 8, 4)}
    found |= {f"decoding with {name}": partial(_other_layers, *model, device) for name, model in _OTHER_LAYERS.items()}
    found["sampling"] = partial(_sampling, device)
    found["a kept cache and a padded batch"] = partial(_long_masks, device)
    return found | {f"speed of decoding in {bits} bits": partial(_speed, bits, device) for bits in (16, 4)}


def _low_bit_layers(device: torch.device) -> str:
    torch.manual_seed(0)
    for dtype, bits in itertools.product(_FLOATS, (8, 4)):
        layers = nn.Sequential(nn.Embedding(64, 256), nn.Linear(256, 96)).to(device, dtype)
        before = [weight.detach().cpu().double() for weight in layers.parameters()]
        reference = _stock(xpu_ops.quantize(layers, bits)).double().requires_grad_(False)
        # The device has also dequantised the reference.
        if not (error := relative_error(list(reference.parameters()), before)) <= 2.5 / 2**bits:
            raise Mismatch(f"in {bits} bits and {dtype}, the weights are off by {error:.2g}")
        for tokens in 1, 5, 37:
            ids = torch.randint(64, (tokens,), device="cpu")
            error = relative_error([layers(ids.to(device)).detach()], [reference(ids)])
            if not error <= torch.finfo(dtype).eps:
                raise Mismatch(f"in {bits} bits and {dtype}, the relative error of {tokens} tokens is {error:.2g}")
    return "ok: look-ups and matmuls in 8 and 4 bits match the dequantised weights"


def _logits(bits: int, device: torch.device) -> str:
    worst = 0.0
    for dtype in _FLOATS:
        model = _tiny_model(bits, dtype, device)
        stock = _stock(model)
        for batch_size in 1, 3:
            result = _generate(model, batch_size, do_sample=False)
            ids, logits = result.sequences.cpu(), torch.stack(result.logits, 1).cpu()
            if not torch.equal(logits.argmax(-1), ids[:, _PROMPT:]):
                raise Mismatch(f"in {dtype}, a greedy token in a batch of {batch_size} does not have the highest logit")
            with torch.no_grad():
                eager, exact = (m(ids[:, :-1]).logits[:, _PROMPT - 1 :] for m in (stock, copy.deepcopy(stock).double()))
            error, allowed = relative_error([logits], [exact]), 2 * relative_error([eager], [exact])
            if not error <= allowed:
                raise Mismatch(f"in {dtype} and a batch of {batch_size}, logits are off by {error:.2g} > {allowed:.2g}")
            worst = max(worst, error / allowed)
    return f"ok: the plan's logits for batches of 1 and 3 in bf16 and fp16, with {worst:.0%} of the allowed error"


def _other_layers(family: str, settings: dict[str, Any], device: torch.device) -> str:
    import transformers

    # Before transformers 5, experts and recurrent states had no form that the plan can follow.
    if family not in transformers.CONFIG_MAPPING or is_transformers_4():
        return f"not run: transformers {transformers.__version__} has no {family} for the plan: upgrade it"
    worst = 0.0
    for bits, dtype in (16, torch.float32), (16, torch.bfloat16), (4, torch.bfloat16):
        model = _tiny_model(bits, dtype, device, family, **settings)
        stock, result = _stock(model), _generate(model, 3, do_sample=False)
        ids, logits = result.sequences[:, :-1].cpu(), torch.stack(result.logits, 1).cpu()
        with torch.no_grad():
            eager, exact = (m(ids).logits[:, _PROMPT - 1 :] for m in (stock, copy.deepcopy(stock).float()))
        errors, eager_errors = ((x - exact).norm(dim=-1) / exact.norm(dim=-1) for x in (logits, eager))
        # In 16 bits, a near tie may send a token to another expert, which would rule anything but a median.
        error, allowed = float(errors.median()), 2 * float(eager_errors.median())
        if dtype == torch.float32:
            error, allowed = float(errors.max()), _FP32_ERROR
        if not error <= allowed:
            form = f"{dtype} and 4 bits" if bits == 4 else dtype
            raise Mismatch(f"in {form}, logits are off by {error:.2g} > {allowed:.2g}")
        worst = max(worst, error / allowed)
    return f"ok: the plan's logits for a {family} in fp32, bf16 and 4 bits, with {worst:.0%} of the allowed error"


def _sampling(device: torch.device) -> str:
    result = _generate(_tiny_model(16, torch.bfloat16, device), 3, do_sample=True, top_k=_TOP_K, output_scores=True)
    logits, scores = (torch.stack(x, 1).cpu() for x in (result.logits, result.scores))
    kept = logits >= logits.topk(_TOP_K).values[..., -1:]
    drawn = result.sequences[:, _PROMPT:, None].cpu()
    if not torch.equal(scores.isfinite(), kept) or not kept.gather(-1, drawn).all():
        raise Mismatch(f"it does not draw among the top {_TOP_K}")
    if torch.equal(drawn[..., 0], logits.argmax(-1)):
        raise Mismatch("it always draws the likeliest token")
    return f"ok: draws among the top {_TOP_K}"


def _long_masks(device: torch.device) -> str:
    """In a process of its own: torch's attention is reported to lose an Intel GPU on these shapes."""
    results, failure = in_own_process(_long_mask_stages, device)
    if failure:
        raise Mismatch(f"{'a padded batch' if results else 'a second turn on a kept cache'} {failure}")
    return f"ok: {' and '.join(results)}, past {_LONG_PROMPT} tokens"


def _long_mask_stages(device: torch.device) -> Iterator[str]:
    from transformers import DynamicCache

    model = _tiny_model(16, torch.bfloat16, device)
    stock, ids = _stock(model), torch.randint(model.config.vocab_size, (2, _LONG_PROMPT + _PROMPT), device="cpu")

    def compare(logits: Tensor, text: Tensor) -> None:
        eager, exact = (m(text[None]).logits[0, -1] for m in (stock, copy.deepcopy(stock).double()))
        if not (error := relative_error([logits.cpu()], [exact])) <= (allowed := 3 * relative_error([eager], [exact])):
            raise Mismatch(f"its logits are off by {error:.2g}, and {allowed:.2g} is allowed")

    with torch.no_grad():
        kept = {seams.cache_parameter(model): DynamicCache(config=model.config)}
        turns = [model(turn.to(device), **kept).logits for turn in ids[:1].split(_LONG_PROMPT, 1)]
        compare(turns[-1][0, -1], ids[0])
        yield "a second turn"
        mask = torch.ones_like(ids)
        mask[1, :_PROMPT] = 0
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        compare(model(**{name: x.to(device) for name, x in inputs.items()}).logits[1, -1], ids[1, _PROMPT:])
        yield "a padded batch"


def _speed(bits: int, device: torch.device) -> str:
    bandwidth = bench_decode.copy_speed(device)
    shape = "1b" if (free_bytes(device) or 0) > _1B_NEEDS else "135m"
    model = random_llama(shape, torch.bfloat16, device, None if bits == 16 else Recipe(bits))
    figures = bench_decode.measure(model, 1, _PROMPT, 16 if device.type == "cpu" else 128, do_sample=False)
    _require_plan(model)
    speed = 1e3 * figures.token_bytes / figures.token_ms
    return (
        f"{1e3 / figures.token_ms:.0f} tokens/s on a Llama of {shape.upper()}: {speed / 1e9:.0f} GB/s, "
        f"{speed / bandwidth:.0%} of the bandwidth that a copy reaches ({bandwidth / 1e9:.0f} GB/s)"
    )


def _tiny_model(bits: int, dtype: torch.dtype, device: torch.device, family: str = "llama", **settings: Any) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    # Weights of this spread make every op move the logits.
    settings |= {"num_hidden_layers": 2, "vocab_size": 1024, "initializer_range": _TINY["hidden_size"] ** -0.5}
    config = AutoConfig.for_model(family, **_TINY, **settings)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).to(device, dtype).eval()
    xpu_ops.patch(model if bits == 16 else xpu_ops.quantize(model, bits))
    return model


def _stock(model: nn.Module) -> nn.Module:
    """A copy on the CPU that runs none of our kernels."""
    stock = xpu_ops.dequantize(copy.deepcopy(model)).cpu()
    xpu_ops.unpatch(stock)
    return stock


def _generate(model: Any, batch_size: int, **options: Any) -> Any:
    ids = torch.randint(model.config.vocab_size, (batch_size, _PROMPT), device="cpu").to(model.device)
    options |= {"attention_mask": torch.ones_like(ids), "eos_token_id": None, "pad_token_id": 0}
    options |= {"max_new_tokens": _CHECKED_TOKENS, "return_dict_in_generate": True, "output_logits": True}
    result = model.generate(ids, **options)
    _require_plan(model)
    return result


def _require_plan(model: nn.Module) -> None:
    if not (verdict := engine.last_call(model)):
        raise Mismatch(f"it decodes without the plan: {verdict.detail if verdict is not None else 'it is not patched'}")
