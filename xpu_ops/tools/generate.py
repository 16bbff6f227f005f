"""`xpu-ops generate`: streams a patched model's text, then compares its speed with the stock model's."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

import xpu_ops

from .info import hardware
from .timer import wait

_TIMED_TOKENS, _ROUNDS = 32, 3


def generate(name: str, prompt: str, device: torch.device, max_new_tokens: int) -> None:
    try:
        import transformers
    except ModuleNotFoundError:
        raise RuntimeError("generate needs transformers: pip install 'transformers>=4.57'") from None
    if not prompt.strip():
        raise ValueError("generate: expected a prompt, got an empty one")
    where = hardware(device)  # a device that does not work fails here, before any download
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    dtype = torch.float32 if device.type == "cpu" else "auto"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    options = {name: inputs[name].to(device) for name in ("input_ids", "attention_mask")}
    options |= {"do_sample": False, "pad_token_id": tokenizer.eos_token_id}

    print(xpu_ops.patch(model), end="\n\n", flush=True)
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**options, max_new_tokens=max_new_tokens, streamer=streamer)

    tokens = min(max_new_tokens, _TIMED_TOKENS)
    seconds = time_variants(
        {"stock": lambda: xpu_ops.unpatch(model), "patched": lambda: xpu_ops.patch(model)},
        lambda: model.generate(**options, min_new_tokens=tokens, max_new_tokens=tokens),
        device,
        _ROUNDS,
    )
    speeds = ", ".join(f"{variant} {tokens / taken:.1f} tokens/s" for variant, taken in seconds.items())
    print(f"\n{speeds} ({where}, {str(model.dtype).removeprefix('torch.')}, {tokens} tokens)")


def time_variants(
    switches: Mapping[str, Callable[[], Any]], work: Callable[[], Any], device: torch.device, rounds: int
) -> dict[str, float]:
    """The median wall time of `work` after each switch, interleaved, with one more round first to warm up."""
    samples: dict[str, list[float]] = {variant: [] for variant in switches}
    for _ in range(1 + rounds):
        for variant, switch in switches.items():
            switch()
            wait(device)
            start = time.perf_counter()
            work()
            wait(device)
            samples[variant].append(time.perf_counter() - start)
    return {variant: statistics.median(times[1:]) for variant, times in samples.items()}
