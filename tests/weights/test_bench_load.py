"""`xpu-ops bench load`, on a tiny shape."""

import json
import mmap
import sys
import time
from unittest import mock

import pytest
import torch

import xpu_ops
from tests.hf.tiny import tokens
from tests.weights.support import low_bit_layers
from xpu_ops import cli
from xpu_ops.tools.bench import llamas
from xpu_ops.tools.bench import load as bench_load
from xpu_ops.tools.bench.gguf_mixes import GgufMix
from xpu_ops.tools.bench.random_gguf import write_random_gguf
from xpu_ops.tools.bench.random_weights import random_model

pytest.importorskip("gguf")


@pytest.fixture(autouse=True)
def _tiny():
    shapes = {"1b": ((2, 256, 288, 4, 1, 256), False), "135m": ((2, 256, 256, 4, 1, 256), True)}
    with mock.patch.dict(llamas.SHAPES, shapes), mock.patch.object(bench_load, "_ROUNDS", 1):
        yield


@pytest.mark.parametrize(("shape", "name"), [("1b", "Q4_K_M"), ("135m", "IQ4_XS")])
def test_a_random_file_loads_as_the_random_model_is_stored(device, tmp_path, shape, name):
    mix = GgufMix(name, llamas.llama_config(shape))
    write_random_gguf(file := tmp_path / "m.gguf", mix)
    loaded, drawn = xpu_ops.load(file, device=device), random_model(mix.config, torch.bfloat16, device, mix=mix)
    ours, theirs = ({key: repr(layer) for key, layer in low_bit_layers(x).items()} for x in (loaded, drawn))
    assert len(ours) == 16 and ours == theirs
    assert loaded(tokens(device=device)).logits.isfinite().all()
    assert bench_load.read_and_copy(file, device).cpu().numpy().tobytes() == file.read_bytes()


@pytest.mark.parametrize("is_given", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_times_a_load(device, tmp_path, is_given):
    write_random_gguf(file := tmp_path / "m.gguf", GgufMix("Q6_K", llamas.llama_config("1b")))
    source = [str(file)] if is_given else ["--shape", "1b", "--gguf-type", "Q6_K"]
    assert cli.main(["bench", "load", *source, "--device", str(device), "--json", str(tmp_path / "x.json")]) == 0
    figures = json.loads((tmp_path / "x.json").read_text())
    assert figures["seconds"].keys() == {"read and copy", "tensors alone", "load", "first load"}
    assert figures["setup"]["bytes"] == file.stat().st_size == pytest.approx(figures["weight_bytes"], rel=0.1)


@pytest.mark.parametrize(
    ("words", "message"),
    [(["none.gguf"], "there is no file"), (["m.gguf", "--shape", "1b"], "not for a file"), ([], "pip install gguf")],
)
def test_mistakes(device, capsys, monkeypatch, words, message):
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert cli.main(["bench", "load", *words, "--device", str(device)]) == 1
    assert message in capsys.readouterr().err


def test_it_sees_memory_that_is_freed_again():
    with bench_load._watching_memory() as resident, mmap.mmap(-1, 1 << 26) as held:  # malloc may reuse its pages
        held.write(bytes(len(held)))
        seen = len(resident)
        while len(resident) < seen + 2:
            time.sleep(0.001)
    assert max(resident) - resident[0] > 1 << 25
