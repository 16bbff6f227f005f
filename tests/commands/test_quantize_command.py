"""`xpu-ops quantize`, and `--merge`."""

import errno
import itertools
import shutil

import pytest
import torch
import transformers

import xpu_ops
from tests.commands.support import TEMPLATE, save_checkpoint, save_gguf, stock_answer
from tests.hf.tiny import tiny_model
from tests.weights.support import assert_same_state, bits_of
from tests.weights.test_saving import before_each_change, contents
from tests.weights.test_wrappers import tiny_wrapper
from xpu_ops import cli
from xpu_ops.tools.bench.timer import peak_bytes
from xpu_ops.tools.models import ModelChoice


@pytest.fixture
def adapter(checkpoint, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("bits", [4, 8])
def test_load_and_the_commands_open_what_it_writes(bits, command, device, tmp_path):
    source, output = save_checkpoint(tmp_path / "source", model=tiny_model("llama").bfloat16()), tmp_path / "new/model"
    status, out, err = command("quantize", source, "--bits", bits, "--output", output)
    assert status == 0 and f"wrote {output}" in out and "Quantising: 100%" in err
    assert_same_state(xpu_ops.load(output, device=device), xpu_ops.load(source, bits=bits, device=device))
    assert xpu_ops.load_tokenizer(output).chat_template == TEMPLATE and not list(output.glob(".*"))
    flags = ("--max-new-tokens=6", "--temperature=0", "--draft=none", "--dtype=bfloat16")
    answer = command("chat", output, *flags, stdin=b"Hi\n")[1]
    assert len(answer) == 7 and answer == command("chat", source, "--bits", bits, *flags, stdin=b"Hi\n")[1]


def test_a_gguf_file_brings_its_tokenizer(command, device, tmp_path):
    path, _ = save_gguf(tmp_path / "model.gguf", type_name="F16")
    assert command("quantize", path, "--bits=8", "--output", tmp_path / "out")[0] == 0
    own, theirs = (xpu_ops.load_tokenizer(source) for source in (tmp_path / "out", path))
    assert (own("a00b").input_ids, own.chat_template) == (theirs("a00b").input_ids, theirs.chat_template)
    assert_same_state(xpu_ops.load(tmp_path / "out", device=device), xpu_ops.load(path, bits=8, device=device))


def test_the_floats_are_never_all_in_memory(command, tmp_path):
    model = tiny_model("llama", num_hidden_layers=24, hidden_size=128, intermediate_size=256)
    arguments = (
        "quantize",
        save_checkpoint(tmp_path / "source", model=model),
        "--bits=4",
        "--output",
        tmp_path / "out",
    )
    peak = peak_bytes(lambda: command(*arguments), torch.device("cpu"))
    # On `cpu` the host holds the model, and the copy of it that is saved.
    assert peak < 2.2 * (tmp_path / "out/model.safetensors").stat().st_size < model.get_memory_footprint() / 2


def test_it_keeps_a_head_that_drafts(command, device, tmp_path):
    from tests.decode.models import stock_model
    from tests.decode.test_draft_head import save_with_head

    model = stock_model("qwen3_5", torch.device("cpu"))
    save_with_head(model, save_checkpoint(tmp_path / "source", model=model))
    assert command("quantize", tmp_path / "source", "--bits=4", "--draft-head", "--output", tmp_path / "out")[0] == 0
    assert "mtp.fc" in bits_of(xpu_ops.load(tmp_path / "out", device=device, draft_head=True))


def test_an_adapter_is_merged(command, adapter, checkpoint, device, tmp_path):
    status, _, err = command("quantize", adapter, "--bits=4", "--output", tmp_path / "out")
    assert status == 1 and "pass --merge" in err and not (tmp_path / "out").exists()
    assert command("quantize", adapter, "--merge", "--bits=4", "--output", tmp_path / "out")[0] == 0
    merged = xpu_ops.load(adapter, bits=4, merge=True, device=device)
    assert_same_state(xpu_ops.load(tmp_path / "out", device=device), merged)
    assert xpu_ops.load_tokenizer(tmp_path / "out").chat_template == TEMPLATE
    expected = stock_answer(checkpoint, device, "Hi", tokens=8, model=merged) + "\n"
    flags = ("--merge", "--bits=4", "--max-new-tokens=8", "--quiet", "--draft", checkpoint)
    assert command("generate", adapter, "Hi", *flags)[:2] == (0, expected)


def test_merge_names_what_it_cannot_do(command, adapter, checkpoint, tmp_path):
    status, _, err = command("generate", checkpoint, "Hi", "--merge")
    assert status == 1 and "there is no adapter to merge" in err
    command("quantize", checkpoint, "--bits=4", "--output", tmp_path / "out")
    settings = adapter / "adapter_config.json"
    settings.write_text(settings.read_text().replace(str(checkpoint), str(tmp_path / "out")))
    status, _, err = command("generate", adapter, "Hi", "--merge")
    assert status == 1 and "original floats" in err and err.count("\n") == 1


def test_an_earlier_output_is_replaced_with_its_template(command, checkpoint, device, tmp_path):
    output = tmp_path / "out"
    assert command("quantize", checkpoint, "--bits=8", "--output", output)[0] == 0
    (output / "notes.txt").write_text("mine")
    source = save_checkpoint(tmp_path / "source", template=None, intermediate_size=64)
    assert command("quantize", source, "--bits=4", "--output", output)[0] == 0
    assert_same_state(xpu_ops.load(output, device=device), xpu_ops.load(source, bits=4, device=device))
    assert xpu_ops.load_tokenizer(output).chat_template is None and (output / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")], ids=repr)
def test_a_failure_leaves_the_folder_as_it_was(error, command, checkpoint, device, tmp_path, monkeypatch):
    """At each step up to the one that completes the save."""
    old, output = tmp_path / "old", tmp_path / "out"
    assert command("quantize", checkpoint, "--bits=8", "--output", old)[0] == 0
    source = save_checkpoint(tmp_path / "source", template=None)
    model, undone = xpu_ops.load(source, bits=4, device=device), 0
    monkeypatch.setattr(ModelChoice, "model", lambda *_, **__: model)
    for failing in itertools.count():
        shutil.rmtree(output, ignore_errors=True)
        shutil.copytree(old, output)
        steps = itertools.count()

        def fail(steps=steps, failing=failing):
            if next(steps) == failing:
                raise error

        with before_each_change(output, fail, spared="os.link"):  # for which it would copy
            status, _, err = command("quantize", source, "--bits=4", "--output", output)
        if contents(output) == contents(old):
            assert status == 130 or (status == 1 and "is as it was: [Errno 28]" in err)
            undone += 1
            continue
        assert status in (0, 130) and xpu_ops.load_tokenizer(output).chat_template is None
        assert_same_state(xpu_ops.load(output, device=device), model)
        if next(steps) <= failing or status:
            break
    assert undone > 15


def test_it_overwrites_only_what_it_wrote(command, checkpoint, adapter, tmp_path):
    (tmp_path / "words").mkdir()
    for name in "file", "words/vocab.json":
        (tmp_path / name).write_text("mine")
    xpu_ops.load(checkpoint, bits=4).save_pretrained(tmp_path / "saved")
    before = contents(checkpoint), contents(tmp_path)
    refusals = dict.fromkeys((checkpoint, tmp_path / "words", tmp_path / "saved"), "did not write")
    refusals |= {adapter: "holds an adapter", tmp_path / "file/below": "a folder", "": "a folder"}
    for output, message in refusals.items():
        status, _, err = command("quantize", checkpoint, "--bits=4", "--output", output)
        assert status == 1 and message in err and err.count("\n") == 1
    assert (contents(checkpoint), contents(tmp_path)) == before


def test_floats_that_were_saved_over_an_output_are_kept(command, checkpoint, tmp_path):
    assert command("quantize", checkpoint, "--bits=4", "--output", tmp_path)[0] == 0
    weights = (save_checkpoint(tmp_path) / "model.safetensors").read_bytes()
    status, _, error = command("quantize", tmp_path, "--bits=4", "--output", tmp_path)
    assert status == 1 and "did not write" in error and (tmp_path / "model.safetensors").read_bytes() == weights


def test_it_runs_again_after_a_kill(command, checkpoint, tmp_path):
    """A copy of the folder at each step is what a kill there would leave."""
    output, copies = tmp_path / "out", []

    def keep():
        if (output / "config.json").exists() and not copies:
            copies.append(shutil.copytree(output, tmp_path / "killed"))

    with before_each_change(output, keep):
        command("quantize", checkpoint, "--bits=4", "--output", output)
    assert not (copies[0] / "tokenizer.json").exists()
    assert command("quantize", checkpoint, "--bits=4", "--output", copies[0])[0] == 0
    assert contents(copies[0]) == contents(output)


def test_it_refuses_a_source_before_it_reads_the_weights(command, checkpoint, adapter, tmp_path, monkeypatch):
    earlier = tmp_path / "earlier"
    command("quantize", checkpoint, "--bits=8", "--output", earlier)
    shutil.copytree(checkpoint, adapter, dirs_exist_ok=True)
    refusals = {earlier: "quantised already", save_gguf(tmp_path / "m.gguf")[0]: "quantised already"}
    refusals |= {adapter: "pass --merge", save_checkpoint(tmp_path / "gpt2", "gpt2"): "Conv1D"}
    before = contents(earlier)
    monkeypatch.delattr(ModelChoice, "model")
    for source, message in refusals.items():
        status, _, err = command("quantize", source, "--bits=4", "--output", earlier)
        assert status == 1 and message in err
    assert contents(earlier) == before


def test_it_reports_what_stays_in_floats(command, tmp_path):
    some = save_checkpoint(tmp_path / "some", intermediate_size=100)
    status, out, _ = command("quantize", some, "--bits=4", "--output", tmp_path / "a")
    assert status == 0 and "12 in 4 bits and 2 in 8 bits\n  2 in floats: " in out
    none = save_checkpoint(tmp_path / "none", hidden_size=72, head_dim=18, intermediate_size=100)
    status, _, err = command("quantize", none, "--bits=4", "--output", tmp_path / "b")
    assert status == 1 and "no matrix" in err and not (tmp_path / "b").exists()


def test_a_vision_tower_keeps_its_preprocessor(command, tmp_path):
    source = save_checkpoint(tmp_path / "source", model=tiny_wrapper("gemma3"))
    (source / "preprocessor_config.json").write_text('{"size": 16}')
    assert command("quantize", source, "--bits=8", "--output", tmp_path / "out")[0] == 0
    assert (tmp_path / "out/preprocessor_config.json").read_text() == '{"size": 16}'


@pytest.mark.parametrize("missing", range(3))
def test_it_needs_its_three_flags(missing, capsys):
    flags = ["--model=m", "--bits=4", "--output=o"]
    name = flags.pop(missing).partition("=")[0]
    with pytest.raises(SystemExit, match="2"):
        cli.main(["quantize", *flags])
    assert f"required: {name}" in capsys.readouterr().err
