"""The peak of torch's memory on a GPU, in a QLoRA step that distils a 4-bit teacher. It needs PEFT.

The models are Llamas with random weights. The peak includes them, and the optimizer's state from a first step.
"""

import argparse
import sys
from pathlib import Path

import peft
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

import xpu_ops
from xpu_ops.hf.checkpoint.quantizing import Recipe
from xpu_ops.runtime.devices import find_device
from xpu_ops.tools.bench.llamas import SHAPES, random_llama
from xpu_ops.tools.bench.timer import peak_bytes
from xpu_ops.tools.info import hardware


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", choices=SHAPES, default="8b")
    parser.add_argument("--student", choices=SHAPES, default="1b")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    if (device := find_device(arguments.device)).type == "cpu":
        parser.error("expected a GPU, whose allocator counts the models too")
    teacher, student = (
        random_llama(shape, torch.bfloat16, device, Recipe(4)) for shape in (arguments.teacher, arguments.student)
    )
    peft.get_peft_model(student, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([parameter for parameter in student.parameters() if parameter.requires_grad])
    ids = torch.randint(student.config.vocab_size, (1, arguments.tokens), device=device)

    def step(is_chunked: bool) -> None:
        with torch.autocast(device.type, torch.bfloat16):
            with torch.no_grad():
                theirs = teacher.model(ids, use_cache=False).last_hidden_state
            own = student.model(ids, use_cache=False).last_hidden_state
            if is_chunked:
                loss = xpu_ops.linear_tvd_loss(own, student.lm_head, theirs, teacher.lm_head)
            else:
                loss = xpu_ops.tvd_loss(student.lm_head(own), teacher.lm_head(theirs), from_logits=True)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def peak(is_chunked: bool) -> str:
        step(is_chunked)
        held = torch.get_device_module(device).memory_allocated(device)
        return f"{(held + peak_bytes(lambda: step(is_chunked), device)) / 1e9:.2f}"

    print(f"{hardware(device)}, {arguments.tokens} tokens\n")
    print("| Peak, in GB | `linear_tvd_loss` | Both logits and `tvd_loss` |\n|---|---|---|")
    student.gradient_checkpointing_enable({"use_reentrant": False})
    print(f"| With gradient checkpointing | {peak(True)} | {peak(False)} |", flush=True)
    student.gradient_checkpointing_disable()
    print(f"| Without | {peak(True)} | {peak(False)} |")


if __name__ == "__main__":
    main()
