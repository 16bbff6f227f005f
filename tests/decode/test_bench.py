"""`xpu-ops bench decode`, on a tiny shape."""

import argparse
import json
from unittest import mock

import pytest
import torch

import xpu_ops
from tests.hf.tiny import tokens
from tests.support import CPU
from xpu_ops import cli
from xpu_ops.hf.checkpoint.quantizing import Recipe
from xpu_ops.tools.bench import decode as bench_decode
from xpu_ops.tools.bench import llamas
from xpu_ops.tools.bench.int4_peer import use_torch_int4

SIZES = (2, 128, 256, 4, 2, 256)


@pytest.fixture(autouse=True)
def _tiny():
    with (
        mock.patch.dict(llamas.SHAPES, {"1b": (SIZES, False), "135m": (SIZES, True)}),
        mock.patch.object(bench_decode, "_COPY_BYTES", 1 << 20),
    ):
        yield


def bench(device, tmp_path, *flags):
    file = tmp_path / "figures.json"
    common = ["--device", str(device), "--shape", "1b", "--prompt", "4", "--tokens", "4", "--json", str(file)]
    assert cli.main(["bench", "decode", *common, *flags]) == 0
    return json.loads(file.read_text())["results"]


def test_it_counts_what_a_step_reads_and_survives_a_peer(device, tmp_path, capsys):
    real = bench_decode.measure

    def measure(*arguments, **options):
        if "cache_implementation" in options:
            raise RuntimeError("no compiler\nhere")
        return real(*arguments, **options)

    with mock.patch.object(bench_decode, "measure", measure):
        results = bench(device, tmp_path, "--dtype", "float32", "--rows", "2")
    layer, cache = 2 * 128 * 128 + 2 * 64 * 128 + 3 * 256 * 128 + 2 * 128, 2 * 64 * 6
    frequencies = results["stock"]["token_bytes"] - 4 * (2 * layer + 128 + 256 * 128 + 2 * 2 * cache)
    assert frequencies in (64, 128) and results["xpu_ops"]["token_bytes"] == results["stock"]["token_bytes"]
    assert results["stock, compiled"] == "did not run: RuntimeError: no compiler"
    out = capsys.readouterr().out
    assert "of limit" in out and "not on the plan" not in out


@pytest.mark.slow
def test_every_peer_runs(device, tmp_path):
    results = bench(device, tmp_path, "--bits", "4", "--dtype", "bfloat16", "--all-matrices")
    assert len(results) == 4 + (device.type == "cuda") and all(isinstance(x, dict) for x in results.values())


def test_the_4_bit_peer_has_our_weights(device):
    model = llamas.random_llama("135m", torch.bfloat16, device, Recipe(4, table_bits=4))
    assert xpu_ops.patch(model).decode
    with torch.no_grad():
        expected = model(tokens(device=device)).logits
        torch.testing.assert_close(use_torch_int4(model)(tokens(device=device)).logits, expected, rtol=0, atol=0.03)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--tokens", "1"], "expected at least 2 tokens"), (["--model", "a/b", "--shape", "1b"], "not for --model")],
)
def test_mistakes(flags, message, device, capsys):
    assert cli.main(["bench", "decode", "--device", str(device), *flags]) == 1
    assert message in capsys.readouterr().err


def test_on_xpu_the_compiled_peer_is_compiled_by_any_transformers():
    model = llamas.random_llama("135m", torch.float32, CPU)
    arguments = argparse.Namespace(bits=None, no_peers=False)
    with (
        dict(bench_decode._contenders(arguments, torch.device("xpu"), lambda _: model))["stock, compiled"] as (
            _,
            options,
        ),
        mock.patch.object(type(model), "get_compiled_call", return_value=model) as compiled,
    ):
        model.generate(tokens(), max_new_tokens=2, **options)
    assert compiled.called
