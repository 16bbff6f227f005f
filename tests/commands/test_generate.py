"""`xpu-ops generate`, and the loading that it shares with `chat` and `serve`."""

import json
import os
import shutil
import subprocess
from unittest import mock

import pytest
import torch
import transformers

import xpu_ops
from tests.commands.support import XPU_OPS, environment, save_checkpoint, save_gguf, stock_answer
from xpu_ops import cli
from xpu_ops.tools.commands import generate


def test_it_reports_streams_and_times(command, checkpoint, device):
    status, out, _ = command("generate", checkpoint, "--max-new-tokens", 5, "Hi")
    report, answer, speeds = out.split("\n\n")
    assert status == 0 and report.startswith("xpu_ops: ") and answer == stock_answer(checkpoint, device, "Hi", tokens=5)
    assert speeds.startswith("stock ") and " tokens/s, patched " in speeds and speeds.endswith("float32, 5 tokens)\n")


@pytest.mark.parametrize("stdin", ["é\nb".encode(), "é\r\nb\r\n".encode("utf-8-sig")], ids=["clean", "windows"])
def test_quiet_answers_standard_input(stdin, command, checkpoint, device):
    with mock.patch.object(generate, "time_variants", side_effect=AssertionError("it times nothing")):
        status, out, _ = command("generate", checkpoint, "--quiet", "--max-new-tokens", 8, stdin=stdin)
    assert (status, out) == (0, stock_answer(checkpoint, device, "é\nb", tokens=8) + "\n")


@pytest.mark.parametrize("options", [{"temperature": 2.0}, {"top_p": 0.9}, {"temperature": 0.5, "top_p": 0.6}], ids=str)
def test_sampling(options, command, checkpoint, device):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint).to(device)
    with mock.patch("xpu_ops.tools.models.ModelChoice.model", return_value=model):  # loading may draw random numbers
        torch.manual_seed(1)
        expected = stock_answer(checkpoint, device, "Hi", tokens=12, model=model, do_sample=True, **options)
        xpu_ops.patch(model)
        torch.manual_seed(1)
        assert command("generate", checkpoint, "--quiet", "--max-new-tokens", 12, *flags, "Hi")[1] == expected + "\n"
    assert expected != stock_answer(checkpoint, device, "Hi", tokens=12)


def test_low_bits_and_their_saved_form(command, checkpoint, device, tmp_path):
    model = xpu_ops.quantize(transformers.AutoModelForCausalLM.from_pretrained(checkpoint).to(device), bits=4)
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(checkpoint).save_pretrained(tmp_path)
    xpu_ops.unpatch(xpu_ops.dequantize(model))
    expected = stock_answer(checkpoint, device, "Hi", tokens=16, model=model)
    assert expected != stock_answer(checkpoint, device, "Hi", tokens=16)
    _, answer, speed = command("generate", checkpoint, "--bits", 4, "--max-new-tokens", 16, "Hi")[1].split("\n\n")
    assert answer == expected and speed.startswith("patched ") and "float32 with 4-bit weights" in speed
    assert command("chat", tmp_path, "--max-new-tokens", 16, stdin=b"Hi")[1] == expected + "\n"


def test_dtype(command, checkpoint):
    assert "bfloat16, 1 tokens" in command("generate", checkpoint, "--dtype=bfloat16", "--max-new-tokens=1", "Hi")[1]


def test_a_pickled_checkpoint_and_an_adapter(command, checkpoint, device, tmp_path):
    peft = pytest.importorskip("peft")
    pickled = shutil.copytree(checkpoint, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    torch.save(model.state_dict(), pickled / "pytorch_model.bin")
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    for folder, stock in (pickled, None), (tmp_path / "adapter", adapted.to(device).get_base_model()):
        expected = stock_answer(checkpoint, device, "Hi", tokens=8, model=stock)
        assert command("generate", folder, "--quiet", "--max-new-tokens", 8, "Hi")[1] == expected + "\n"


def test_a_gguf_file_brings_its_tokenizer_and_template(command, device, tmp_path):
    path, pieces = save_gguf(tmp_path / "tiny.gguf")
    ids = torch.tensor([[pieces.index(piece) for piece in ("<s>", "u", "H", "i", "</s>", "<s>", "a")]], device=device)
    output = xpu_ops.load(path, device=device, dtype=torch.float32).generate(ids, max_new_tokens=8)
    expected = "".join(pieces[token] for token in output[0, 7:]) + "\n"
    for name in path, f"{tmp_path}:tiny.gguf":
        assert command("chat", name, "--dtype=float32", "--max-new-tokens", 8, stdin=b"Hi")[:2] == (0, expected)


def test_a_model_without_a_template_stops_at_its_context(command, tmp_path):
    save_checkpoint(tmp_path, "gpt2", template=None, n_positions=16)
    status, out, err = command("generate", tmp_path, "--quiet", "0123456789")
    assert (status, len(out)) == (0, 7) and "the context of 16 tokens is full" in err
    assert_refused(command("generate", tmp_path, "0123456789" * 2), "has 20 tokens, and the model's context holds 16")
    assert_refused(command("chat", tmp_path), "has no chat template: use its instruct version")


def assert_refused(result, message):
    status, out, err = result
    lines = [line for line in err.splitlines() if line.strip() and "%|" not in line]  # without progress bars
    assert (status, out, len(lines)) == (1, "", 1) and lines[0].startswith("xpu-ops: ") and message in lines[0], err


@pytest.mark.parametrize(
    ("stdin", "message"),
    [(b" \n", "got an empty one"), ("Hi".encode("utf-16"), "in UTF-8"), ("é".encode("cp1252"), "in UTF-8")],
)
def test_a_bad_prompt(stdin, message, command, checkpoint):
    assert_refused(command("generate", checkpoint, stdin=stdin), message)


@pytest.mark.parametrize("name", ["generate", "chat"])
def test_a_wrong_path(name, command, tmp_path):
    assert_refused(command(name, tmp_path, stdin=b"Hi"), "is empty: give --model a checkpoint's folder")
    for missing in tmp_path / "gone", tmp_path / "gone.gguf", "./gone", "gone.gguf", "a/b/gone", "":
        assert_refused(command(name, missing, stdin=b"Hi"), "does not exist: give --model")
    (tmp_path / "model.bin").touch()
    assert_refused(command(name, tmp_path, stdin=b"Hi"), "has no config.json")
    assert_refused(command(name, tmp_path / "model.bin", stdin=b"Hi"), "is a file, and not a .gguf one")
    (tmp_path / "model.gguf").touch()
    assert_refused(command(name, tmp_path, stdin=b"Hi"), f"as in --model {tmp_path}/model.gguf")
    assert_refused(command(name, tmp_path / "model.gguf", stdin=b"Hi"), "cannot load the configuration of")


def test_a_name_that_is_neither_a_folder_nor_on_the_hub(command):
    with mock.patch("transformers.utils.cached_file", side_effect=OSError("Not found.\nSorry.")):
        assert_refused(command("generate", "my/model", "Hi"), "my/model is no folder here, and the Hub did not give it")


HUGE = {"hidden_size": 2**18, "intermediate_size": 2**20, "num_hidden_layers": 4}
CUSTOM = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}}


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"model_type": "t5"}, [], "is a t5, not a causal language model: use one such as"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, [], "is a BertModel, not a causal"),
        ({"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]}, [], "not a causal"),
        ({"model_type": "llama", **HUGE}, [], "GB; try --bits 4"),
        ({"model_type": "llama", **HUGE}, ["--bits", 4], "GB; try a smaller model"),
        (CUSTOM | {"model_type": "llama", "hidden_act": "swiglu"}, [], "knows no hidden_act 'swiglu'"),
        (CUSTOM, [], "read it, then pass --trust-remote-code"),
    ],
)
def test_a_model_that_cannot_serve_is_refused_by_its_configuration(config, flags, message, command, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_refused(command("generate", tmp_path, *flags, "Hi"), message)


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("tokenizer*", os.remove, "tokenizer"),
        ("*.safetensors", os.remove, "has no weights"),
        ("*.safetensors", lambda path: os.truncate(path, 5000), "cannot load the weights of"),
        ("config.json", lambda path: os.truncate(path, 50), "cannot load the configuration of"),
    ],
)
def test_a_damaged_checkpoint(pattern, damage, message, command, checkpoint, tmp_path):
    for path in shutil.copytree(checkpoint, tmp_path / "copy").glob(pattern):
        damage(path)
    assert_refused(command("generate", tmp_path / "copy", "Hi"), message)


@pytest.mark.parametrize("target", ["xpu_ops.load", "transformers.GenerationMixin.generate"])
def test_running_out_of_memory(target, command, checkpoint, device):
    with mock.patch(target, side_effect=lambda *_, **__: torch.empty(2**60, dtype=torch.uint8, device=device)):
        assert_refused(command("generate", checkpoint, "--quiet", "Hi"), f"in the memory of {device}: try --bits 4")


@pytest.mark.skipif(torch.version.xpu is not None, reason="needs a torch without XPU")
def test_xpu_on_a_torch_without_it(command, checkpoint):
    assert_refused(command("chat", checkpoint, "--device", "xpu"), "no XPU support. For it: pip install")


@pytest.mark.parametrize(
    "flag", ["--temperature=-1", "--temperature=nan", "--top-p=0", "--top-p=x", "--bits=3", "--max-new-tokens=0"]
)
def test_a_bad_flag(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["generate", flag, "Hi"])
    assert f"error: argument {flag.partition('=')[0]}" in capsys.readouterr().err


def test_a_closed_pipe_ends_quietly(checkpoint, device):
    reader, writer = os.pipe()
    os.close(reader)
    words = [*XPU_OPS, "generate", "--quiet", "--model", checkpoint, "--device", str(device), "Hi"]
    quiet = environment() | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
    done = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE, text=True, env=quiet, timeout=600, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


def test_a_format_that_load_does_not_read_goes_through_transformers(command, checkpoint, device, tmp_path):
    """transformers passes over a method that it does not know, so this needs no other library."""
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "another"}}))
    status, out, _ = command("generate", folder, "--quiet", "--max-new-tokens", 5, "Hi")
    assert (status, out) == (0, stock_answer(checkpoint, device, "Hi", tokens=5) + "\n")
