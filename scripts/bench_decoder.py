"""Times a whole Llama stock, patched, and with Liger's patch where that is installed, in one run.

On a GPU the model is a 1B shape with random weights. On `cpu` it is SmolLM2-135M-Instruct.
"""

import argparse
import copy
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from transformers.models.llama import modeling_llama

import xpu_ops
from xpu_ops.runtime.devices import find_device
from xpu_ops.tools.generate import time_variants
from xpu_ops.tools.info import hardware
from xpu_ops.tools.streams import graph_type

TOKENS, PROMPT = 64, 32


def load(device: torch.device, dtype: str) -> Any:
    if device.type == "cpu":
        return transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype)
    config = transformers.LlamaConfig(
        num_hidden_layers=16,
        hidden_size=2048,
        intermediate_size=8192,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=4096,
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def variants(stock: Any, device: torch.device) -> dict[str, tuple[Any, dict[str, Any]]]:
    """Each variant's model, and the globals of transformers' Llama module that it needs: Liger patches those."""

    def twin() -> Any:  # on the same weights, so that their place in memory favours no variant
        return copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})

    plain = dict(vars(modeling_llama))
    found = {"stock": (stock, plain), "xpu_ops": (twin(), plain)}
    xpu_ops.patch(found["xpu_ops"][0])
    if device.type != "cpu" and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        model = twin()
        apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=False)
        found["Liger"] = (model, dict(vars(modeling_llama)))
        vars(modeling_llama).update(plain)
    return found


def captured_step(model: Any, ids: torch.Tensor) -> Callable[[], None]:
    """Captures one decode step on a static cache, and checks its replays against the same steps run eagerly."""
    module, token = torch.get_device_module(ids.device), ids[:, -1:].clone()
    position = torch.full_like(token, PROMPT)
    caches = [transformers.StaticCache(model.config, max_cache_len=2048) for _ in range(2)]

    def step(cache: Any) -> torch.Tensor:
        return model(token, position_ids=position, past_key_values=cache, cache_position=position[0]).logits

    for cache in caches:
        model(ids, past_key_values=cache)
        step(cache)
    graph = graph_type(ids.device)()
    with module.graph(graph):
        logits = step(caches[0])
    for _ in range(4):
        position += 1
        graph.replay()
        torch.testing.assert_close(logits, step(caches[1]), rtol=0, atol=0)
        token.copy_(logits.argmax(-1))

    def replay(kept: object = (caches, logits, token, position)) -> None:  # the graph uses their memory
        for _ in range(TOKENS):
            graph.replay()

    return replay


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    arguments = parser.parse_args()
    device = find_device(arguments.device)
    torch.manual_seed(0)
    models = variants(load(device, arguments.dtype).eval(), device)
    batch = torch.randint(1000, (1, 512) if device.type == "cpu" else (4, 2048), device=device)
    prompt, current = batch[:1, :PROMPT], ["stock"]
    print(f"{hardware(device)}, {arguments.dtype}, torch {torch.__version__}, transformers {transformers.__version__}")

    def switch(name: str) -> None:
        current[0] = name
        vars(modeling_llama).update(models[name][1])

    def report(title: str, names: list[str], work: Callable[[str], Any], rounds: int, steps: int) -> None:
        rounds *= 4 if device.type == "cpu" else 1  # its times scatter by more than the variants differ
        seconds = time_variants(
            {name: partial(switch, name) for name in names}, lambda: work(current[0]), device, rounds
        )
        parts = [
            f"{name} {1e3 * taken / steps:.2f} ms ({seconds['stock'] / taken:.2f}x)" for name, taken in seconds.items()
        ]
        print(f"{title}: {', '.join(parts)}", flush=True)

    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    options["attention_mask"] = torch.ones_like(prompt)  # type: ignore[assignment]
    report("generate, each token", [*models], lambda name: models[name][0].generate(prompt, **options), 5, TOKENS)
    report(f"prefill of {list(batch.shape)}", [*models], lambda name: models[name][0](batch, logits_to_keep=1), 15, 1)
    if graph_type(device):
        switch("stock")
        replays = {name: captured_step(models[name][0], prompt) for name in ("stock", "xpu_ops")}
        report("decode step in a graph", [*replays], lambda name: replays[name](), 5, TOKENS)


if __name__ == "__main__":
    main()
