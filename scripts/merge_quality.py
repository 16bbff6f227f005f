"""How much of a short QLoRA run's drop in loss each way to merge its adapter keeps. It needs PEFT.

The text is Python's language reference, from pydoc. The loss is on windows that training did not see, in fp32.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))

import xpu_ops
from xpu_ops.runtime.devices import find_device

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW, HELD_OUT = 256, 8  # tokens; windows


@torch.no_grad()
def loss_of(model: Any, windows: Tensor) -> float:
    return sum(model.eval()(ids, labels=ids).loss.item() for ids in windows.split(1)) / len(windows)


def losses(name: str, steps: int, rate: float, device: torch.device) -> dict[str, float]:
    def load(source: str, **options: Any) -> Any:
        return xpu_ops.load(source, device=device, dtype=torch.float32, **options)

    torch.manual_seed(0)
    text = "\n".join(dict.fromkeys("\n".join(topics.values()).split("\n\n")))  # topics repeat each other's paragraphs
    windows = torch.tensor(xpu_ops.load_tokenizer(name)(text, verbose=False).input_ids).unfold(0, WINDOW, WINDOW)
    windows = windows[torch.randperm(len(windows))].to(device)
    held_out, seen = windows[:HELD_OUT], windows[HELD_OUT:]
    model = peft.get_peft_model(load(name, bits=4), peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    found = {"The base in 4 bits": loss_of(model, held_out)}
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], rate)
    for step in range(steps):
        ids = seen[step % len(seen)][None]
        model.train()(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    found["With the adapter, unmerged"] = loss_of(model, held_out)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        found["`merge=True, bits=4`"] = loss_of(load(folder, bits=4, merge=True), held_out)
        found["`merge=True, bits=8`"] = loss_of(load(folder, bits=8, merge=True), held_out)
    rounded_twice = xpu_ops.quantize(xpu_ops.dequantize(model).merge_and_unload(), 4)
    return found | {"Merged into the 4-bit weights, and rounded again": loss_of(rounded_twice, held_out)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=30, help=f"of {WINDOW} tokens each")
    parser.add_argument("--rate", type=float, default=2e-4, help="AdamW's learning rate")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    found = losses(arguments.model, arguments.steps, arguments.rate, find_device(arguments.device))
    before, after, *_ = found.values()
    print("| Model | Loss | Share of the drop |\n|---|---|---|")
    for name, loss in found.items():
        print(f"| {name} | {loss:.3f} | {(before - loss) / (before - after):.0%} |")


if __name__ == "__main__":
    main()
