"""docs/fine-tuning.md, from its first line to the chat's answer."""

import os
import subprocess
from unittest import mock

import pytest
import safetensors.torch

import xpu_ops
from tests.commands.support import save_checkpoint
from tests.pages import code_blocks, commands_in
from tests.support import ROOT

PAGE, MODEL = ROOT / "docs" / "fine-tuning.md", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a{% endif %}"
)


@pytest.mark.parametrize("model", ["tiny", pytest.param(MODEL, marks=[pytest.mark.slow, pytest.mark.hub])])
def test_the_page_runs(model, command, device, tmp_path, monkeypatch):
    pytest.importorskip("trl")
    monkeypatch.chdir(tmp_path)
    name = str(save_checkpoint(tmp_path / model, template=TEMPLATE)) if model == "tiny" else model
    code = "".join(code_blocks(PAGE, "python")).replace('"xpu"', f'"{device}"').replace(MODEL, name)
    try:
        with mock.patch.dict(os.environ, CI="1"):  # under which TRL sends no telemetry. The trainer sets more.
            exec(compile(code, PAGE.name, "exec"), namespace := {})
            assert 0 < namespace["distiller"].evaluate(namespace["distiller"].train_dataset)["eval_loss"] < 1
    finally:
        pytest.importorskip("accelerate.state").AcceleratorState._reset_state(reset_partial_state=True)
    for folder in "adapter", "distilled":
        tensors = safetensors.torch.load_file(f"{folder}/adapter_model.safetensors")
        assert len(tensors) >= 28 and all(x.any() and x.isfinite().all() for x in tensors.values())

    for feeder, (verb, *flags) in commands_in(*code_blocks(PAGE, "sh")):
        stdin = subprocess.check_output(["sh", "-c", feeder or "true"])
        status, answer, _ = command(verb, "", *flags, *["--max-new-tokens=12"] * (verb == "chat"), stdin=stdin)
        assert status == 0
    assert "Pip" in answer if model == MODEL else answer.strip()
    assert xpu_ops.patch(xpu_ops.load("merged", device=device)).decode
