import dataclasses
import json
import re
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

from tests.decode.models import is_plannable
from tests.support import ROOT
from xpu_ops import cli
from xpu_ops.hf.decoding import trial
from xpu_ops.ops.matmul import Epilogue
from xpu_ops.runtime import devices, recording
from xpu_ops.tools.bench import decode as bench_decode
from xpu_ops.tools.bench import llamas, timer
from xpu_ops.tools.bench import ops as bench
from xpu_ops.tools.bench.workloads import WORKLOADS
from xpu_ops.tools.check import decode as check_decode
from xpu_ops.tools.check import report as check
from xpu_ops.tools.formulas import Mismatch

SMALL = [dataclasses.replace(w, rows=min(w.rows, 8), cpu_rows=min(w.rows, 8)) for w in WORKLOADS]


@pytest.fixture
def wrong_glu():
    launch = devices.launch

    def swapping(entry, *arguments):
        launch(entry, *((arguments[1], arguments[0], *arguments[2:]) if entry == "glu" else arguments))

    with mock.patch.object(devices, "launch", swapping):
        yield


def test_info_runs_as_a_module(device):
    done = subprocess.run(
        [sys.executable, "-m", "xpu_ops", "info"], capture_output=True, text=True, cwd=ROOT, check=True
    )
    lines = dict(line.split(None, 1) for line in done.stdout.splitlines())
    assert lines["torch"] == torch.__version__ and "driver" in lines[str(device)]
    assert torch.xpu.is_available() or "Intel GPU" in lines["xpu"]


def test_check_passes(device, capsys, monkeypatch):
    for shape in "135m", "1b":
        monkeypatch.setitem(llamas.SHAPES, shape, ((2, 256, 512, 4, 2, 1024), True))
    monkeypatch.setattr(bench_decode, "_COPY_BYTES", 1 << 20)
    monkeypatch.setattr(timer, "_FLUSH_BYTES", 1 << 20)
    with mock.patch.object(check, "WORKLOADS", SMALL):
        assert cli.main(["check", "--device", str(device)]) == 0
    report = capsys.readouterr().out
    assert report.startswith("## xpu-ops check: passed") and "of a copy's speed" in report
    assert all(f"| {workload.op} | ok" in report for workload in WORKLOADS)
    assert all(f"| {name} | ok" in report for name in ("low-bit layers", "decoding in 4 bits", "sampling"))
    verdict = "ok" if is_plannable("qwen3_5") else "not run: transformers"
    assert all(f"| decoding with {name} | {verdict}" in report for name in ("experts", "recurrent layers"))
    assert "| a kept cache and a padded batch | ok: a second turn and a padded batch, past 160 tokens |" in report
    assert len(re.findall(r"tokens/s on a Llama of .*% of the bandwidth", report)) == 2


def test_check_notices_a_plan_that_is_a_little_off(device, monkeypatch):
    """By less than the plan's own trial allows."""
    record = recording.record

    def scaling(entry, *arguments, **where):
        if entry == "matmul":
            epilogue = arguments[4] or Epilogue()
            arguments = (*arguments[:4], epilogue._replace(scale=epilogue.scale * 1.02), *arguments[5:])
        record(entry, *arguments, **where)

    monkeypatch.setattr(recording, "record", scaling)
    with pytest.raises(Mismatch, match="logits are off by"):
        check_decode.steps(device)["decoding in 4 bits"]()


@pytest.mark.skipif(not is_plannable("qwen3_5"), reason="this transformers has no such model")
@pytest.mark.parametrize("name", ["experts", "recurrent layers"])
def test_check_notices_other_layers_that_are_a_little_off(name, device, monkeypatch):
    record = recording.record

    def scaling(entry, *arguments, **where):
        if entry == "experts_down":
            arguments = (*arguments[:5], 1.01, *arguments[6:])
        if entry == "rowwise":  # the gated norm
            arguments = (*arguments[:3], arguments[3]._replace(scale=1.01))
        record(entry, *arguments, **where)

    monkeypatch.setattr(recording, "record", scaling)
    monkeypatch.setattr(trial, "_compare", lambda *_: (0, 0))
    with pytest.raises(Mismatch, match=r"in torch\.float32, logits are off by"):
        check_decode.steps(device)[f"decoding with {name}"]()


def test_check_notices_wrongly_dequantized_weights(device, monkeypatch):
    launch = devices.launch

    def scaling(entry, *arguments):
        launch(entry, *((arguments[0], arguments[1] * 1.02, *arguments[2:]) if entry == "dequantize" else arguments))

    monkeypatch.setattr(devices, "launch", scaling)
    with pytest.raises(Mismatch, match="the weights are off by"):
        check_decode.steps(device)["low-bit layers"]()


def test_check_notices_decoding_without_the_plan(device):
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        outcome = check._attempt("sampling", check_decode.steps(device)["sampling"])
    assert not outcome.passed and "decodes without the plan" in outcome.detail


def test_check_says_that_decoding_needs_transformers(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    found = {name: step() for name, step in check_decode.steps(device).items()}
    assert found.pop("low-bit layers").startswith("ok")
    assert found == {"decoding": "not run: it needs transformers: pip install 'transformers>=4.57'"}


def test_check_fails_on_a_wrong_result(device, capsys, wrong_glu, monkeypatch):
    monkeypatch.setattr(check_decode, "steps", lambda _: {})
    with mock.patch.object(check, "WORKLOADS", [w for w in SMALL if w.op in ("glu", "rms_norm") and not w.variant]):
        assert cli.main(["check", "--device", str(device)]) == 1
    report = capsys.readouterr().out
    assert "| glu | **FAILED**: Mismatch" in report and "| rms_norm | ok" in report


def test_bench_writes_its_figures(device, tmp_path, capsys):
    paths = tmp_path / "figures.json", tmp_path / "chart.png"
    with mock.patch.object(cli, "WORKLOADS", [w for w in SMALL if w.passes == "forward"]):
        assert cli.main(["bench", "rms_norm", "--device", str(device), f"--json={paths[0]}", f"--plot={paths[1]}"]) == 0
    results = json.loads(paths[0].read_text())["results"]
    assert [result["title"] for result in results] == ["rms_norm", "rms_norm, one token"]
    assert results[0]["figures"].keys() >= {"xpu_ops", "eager", "built-in", "compile", "copy"}
    assert results[0]["figures"]["xpu_ops"]["peak_bytes"] == 8 * 4096 * 2
    assert results[0]["figures"]["copy"]["peak_bytes"] == 0 and "built-in" not in results[0]["notes"]
    assert paths[1].read_bytes().startswith(b"\x89PNG") and "of copy" in capsys.readouterr().out


def test_bench_times_no_wrong_result(device, wrong_glu):
    with pytest.raises(RuntimeError, match="glu: our result is off"):
        bench.measure(next(w for w in SMALL if w.op == "glu"), device)


def test_bench_fits_a_small_memory(device):
    workload = next(w for w in SMALL if w.op == "glu")

    def make(rows, *rest):
        if rows > 2:
            raise torch.OutOfMemoryError
        return workload.make(rows, *rest)

    assert bench.measure(dataclasses.replace(workload, make=make), device, peers=()).rows == 2


@pytest.mark.hub
def test_generate(device, capsys):
    assert (
        cli.main(["generate", "--device", str(device), "--max-new-tokens", "10", "What is the capital of France?"]) == 0
    )
    printed = capsys.readouterr().out
    assert "Paris" in printed and "rope" in printed and printed.count("tokens/s") == 2


@pytest.mark.parametrize(
    "arguments", [["bench", "softmax"], ["bench", "--plot", "a.txt"], ["bench", "--json", "no/a"], []]
)
def test_bad_arguments_are_refused_at_once(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert "error:" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"), [("xpu:99", "the device xpu:99 is missing"), ("tpu", "expected the device")]
)
def test_a_missing_device_fails(name, message, capsys):
    assert cli.main(["check", "--device", name]) == 1
    assert message in capsys.readouterr().err


def test_a_missing_device_fails_the_suite():
    command = [sys.executable, "-m", "pytest", "--device", "xpu:99", "tests/test_glu.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "xpu:99 is missing" in done.stderr
