"""`xpu-ops bench decode`, on a tiny shape."""

import argparse
import json
import re
from unittest import mock

import pytest
import torch
import transformers

import xpu_ops
from tests.commands.support import save_checkpoint
from tests.decode.compare import all_drafts, pair
from tests.hf.tiny import tiny_config, tokens
from tests.support import CPU
from xpu_ops import cli
from xpu_ops.engine.pacing import Pacer
from xpu_ops.hf.checkpoint.matrices import find_matrices
from xpu_ops.hf.checkpoint.quantizing import Recipe
from xpu_ops.hf.decoding.session import Session
from xpu_ops.hf.experts import is_experts
from xpu_ops.tools import memory
from xpu_ops.tools.bench import decode as bench_decode
from xpu_ops.tools.bench import llamas, shapes, steps, texts, traffic
from xpu_ops.tools.bench.gguf_mixes import GgufMix
from xpu_ops.tools.bench.int4_peer import use_torch_int4
from xpu_ops.tools.bench.random_weights import random_model, with_random_lora, without_matrices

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
    frequencies = results["stock"]["token_bytes"] - 4 * (2 * layer + 128 + (256 + 2) * 128 + 2 * 2 * cache)
    assert frequencies in (64, 128) and results["xpu_ops"]["token_bytes"] == results["stock"]["token_bytes"]
    assert results["stock, compiled"] == "did not run: RuntimeError: no compiler"
    out = capsys.readouterr().out
    assert "of limit" in out and re.search(r"\(on the plan: .* launches.*, \d+\.\d a layer\)", out)


def test_it_times_each_kind_of_step(device, tmp_path, capsys):
    verify = mock.patch.object(Session, "verify", autospec=True, side_effect=Session.verify)
    with (
        mock.patch.object(steps, "_ROUNDS", 1),
        mock.patch.object(Pacer, "best_count", return_value=0),
        verify as calls,
    ):
        results = bench(device, tmp_path, "--steps", "--dtype", "float32")
    # Of the two long calls and the short one, which differ by 4 steps of 8 tokens. On a GPU, each call's first step
    # is queued before there is a draft.
    assert [len(call.args[1]) for call in calls.call_args_list].count(8) == (5 + 1 + 5 if device == CPU else 4 + 4)
    assert results["the first token, for a prompt of 16"] > 0 and "a step at batch size 32" in results
    assert capsys.readouterr().out.count(" ms\n") == len(results) == 11


def test_it_gives_no_figure_for_drafts_that_a_model_does_not_take(device):
    model = pair("llama", device, rope_scaling={"rope_type": "dynamic", "factor": 4.0})[1]
    few = mock.patch.multiple(steps, _ROUNDS=1, BATCH_SIZES=(1,), PROMPTS=())
    with few, pytest.raises(RuntimeError, match="verifies no drafts: its RoPE frequencies"):
        list(steps.measure_steps(model, 4, 2))


def test_it_times_drafts_on_texts(device, tmp_path):
    folder, file = save_checkpoint(tmp_path / "model", max_position_embeddings=4096), tmp_path / "figures.json"
    flags = ["--device", str(device), "--model", str(folder), "--texts", "--tokens", "12", "--json", str(file)]
    with mock.patch.object(texts, "_ROUNDS", 1), all_drafts():
        assert cli.main(["bench", "decode", *flags]) == 0
    results = json.loads(file.read_text())["results"]
    assert len(results) == 3 and all(x["tokens"] == 12 and x["is_same_text"] for x in results.values())
    assert all(x["tokens_a_step"] >= 1 and x["drafted_speed"] > 0 for x in results.values())


def test_it_times_a_mix_of_gguf_types(device, tmp_path, capsys):
    with mock.patch.dict(llamas.SHAPES, {"1b": ((2, 256, 256, 4, 1, 256), False)}):
        mixes = ("IQ4_XS", "Q4_K_M")
        small, large = (bench(device, tmp_path, "--no-peers", "--gguf-type", mix)["xpu_ops"] for mix in mixes)
    assert small["token_bytes"] < large["token_bytes"] and capsys.readouterr().out.count("(on the plan") == 2


@pytest.mark.parametrize(
    ("mix", "wide", "layers", "bits"),
    [
        ("Q4_K_M", ("v_proj", "down_proj"), [0, 1, 2, 3, 6, 9, 12, 15, 18, 21, 24, 27, 28, 29, 30, 31], 6),
        ("IQ4_XS", ("v_proj",), range(32), 5),
    ],
)
def test_a_mix_gives_more_bits_where_llama_cpp_does(mix, wide, layers, bits):
    config = shapes.config_of("8b")
    matrices = find_matrices(without_matrices(config, torch.bfloat16))
    got = {next(iter(m.owners)): GgufMix(mix, config).layout_of(m).bits for m in matrices}
    assert got.pop("lm_head") == 6 and got.pop("model.embed_tokens") == 4
    assert got == {name: bits if name.endswith(wide) and int(name.split(".")[2]) in layers else 4 for name in got}


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="its experts are no stacks")
@pytest.mark.parametrize(("recipe", "bits"), [(None, 8), (Recipe(4), 4)])
def test_experts_in_mxfp4(device, recipe, bits):
    config = tiny_config("gpt_oss")
    model = random_model(config, torch.bfloat16, device, recipe, GgufMix("MXFP4", config, bool(recipe)))
    layer = model.model.layers[0]
    assert layer.mlp.experts.up_stack.table[7] == 12 and layer.self_attn.q_proj.matrix.bits == bits
    assert xpu_ops.patch(model).decode and model(tokens(device=device)).logits.isfinite().all()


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
    [
        (["--steps", "--rows", "2"], "leave out --batch-size"),
        (["--texts"], "--texts needs --model"),
        (["--tokens", "1"], "expected at least 2 tokens"),
        (["--model", "a/b", "--shape", "1b"], "not for --model"),
        (["--model", "a/b", "--gguf-type", "Q6_K"], "give --model the file itself"),
        (["--gguf-type", "MXFP4"], "MXFP4 is for experts"),
        (["--gguf-type", "Q6_K", "--bits", "4"], "with --bits, --gguf-type is for experts"),
    ],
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


def require(shape):
    if transformers.__version__.startswith("4."):
        pytest.skip("its experts are MLPs, and it lacks most of these types")
    return shapes.FAMILIES[shape][0]


@pytest.mark.parametrize(
    ("shape", "gigabytes"), list(zip(shapes.FAMILIES, (6.1, 20, 17.5, 12.3, 7.2, 14.6), strict=True))
)
def test_what_each_shape_takes_in_4_bits(shape, gigabytes):
    require(shape)
    model = without_matrices(shapes.config_of(shape), torch.bfloat16)
    assert 0.95 < memory.weight_bytes(model, torch.bfloat16, Recipe(4).bits_of) / 1e9 / gigabytes < 1.05


@pytest.mark.parametrize("shape", ["qwen3.6-35b-a3b", "qwen3-30b-a3b", "gpt-oss-20b", "gemma-4-26b-a4b"])
def test_random_routers_spread_their_choices(shape, device):
    extra = {"enable_moe_block": True, "hidden_size_per_layer_input": 0} if "gemma" in shape else {}
    config = tiny_config(require(shape), num_hidden_layers=12, layer_types=None, hidden_size=128, **extra)
    model, counts = random_model(config, torch.float16, device, Recipe(4)), []
    for experts in filter(is_experts, model.modules()):
        experts.register_forward_pre_hook(lambda _, args: counts.append(args[1].flatten().bincount(minlength=4)))
    with torch.no_grad():
        assert model(tokens(1, 64, device)).logits.isfinite().all()
    assert len(counts) == 12 and torch.stack(counts).float().std() < 12  # each has 32 on average; 32 is a collapse
    assert not any(x.is_meta for x in (*model.parameters(), *model.buffers()))


def test_a_step_reads_the_chosen_experts_and_moves_recurrent_state_twice(device):
    model = random_model(tiny_config(require("qwen3.6-35b-a3b")), torch.float32, device, Recipe(8))
    experts, table = 2 * 4 * 3 * 32 * 64 * 17 // 16, 128 * 64 * 17 // 16
    others, state = traffic.weight_bytes(model) - experts - table, 4 * (2 * (96 * 4 + 2 * 16 * 16) + 2 * 32 * 10)
    assert traffic.step_bytes(model, 1, 10) == others + experts // 2 + table // 128 + state
    assert traffic.step_bytes(model, 2, 10) == others + experts * 3 // 4 + table // 64 + 2 * state


def test_another_family_with_an_adapter(device, tmp_path, capsys):
    pytest.importorskip("peft")
    config = tiny_config(require("qwen3.6-35b-a3b"))
    model, ids = random_model(config, torch.float32, device, Recipe(4)), tokens(device=device)
    plain = model(ids).logits
    assert not torch.allclose(with_random_lora(model, 2)(ids).logits, plain, atol=1e-3)
    assert not any(hasattr(module, "parameter_name") for module in model.modules())  # no adapter on the experts
    with mock.patch.object(shapes, "config_of", return_value=config):
        results = bench(device, tmp_path, "--shape", "qwen3.6-35b-a3b", "--bits", "4", "--lora", "2", "--no-peers")
    assert results["xpu_ops"]["token_bytes"] > 0
    assert re.search(r"a random qwen3.6-35b-a3b, \w+, with LoRA of rank 2", capsys.readouterr().out)
