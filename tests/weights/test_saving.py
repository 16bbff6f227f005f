"""A save is all or nothing, whatever stops it."""

import errno
import itertools
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import xpu_ops
from tests.hf.tiny import tiny_model, tokens
from tests.support import run_python
from tests.weights.support import assert_same_state

transformers = pytest.importorskip("transformers")

SINGLE, SHARDED = "1GB", "40KB"
CHANGES_TO_FILES = ("open", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir")
observers = []
sys.addaudithook(lambda event, arguments: observers and event in CHANGES_TO_FILES and observers[0](event, arguments))


@contextmanager
def before_each_change(folder, action, spared=None):
    """Calls `action` before each step that writes, renames or deletes something within the folder."""

    def observe(event, arguments):
        is_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not is_read and event != spared and str(arguments[0]).startswith(str(folder)):
            observers.clear()
            action()
            observers.append(observe)

    observers.append(observe)
    try:
        yield
    finally:
        observers.clear()


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def weight_files(folder):
    return {path.name for path in folder.iterdir() if "safetensors" in path.name}


def write_old(folder, size):
    old = tiny_model("llama")
    old.generation_config.max_new_tokens = 3
    old.save_pretrained(folder, max_shard_size=size)
    (folder / "notes").mkdir()
    (folder / "notes/model.safetensors").write_text("mine")
    (folder / "tokenizer.json").write_text("{}")
    return old


def new_model(device, bits):
    """It differs from the old one in its configuration, its weights and its settings for generation."""
    model = tiny_model("llama", intermediate_size=64).to(device)
    model.generation_config.max_new_tokens = 5
    xpu_ops.patch(xpu_ops.quantize(model, bits) if bits else model)
    return model


each_kind_of_save = pytest.mark.parametrize(
    ("before", "after", "bits"),
    [(SHARDED, SINGLE, 4), (SINGLE, SHARDED, 4), (SINGLE, SINGLE, 8), (SHARDED, SHARDED, None)],
)


@each_kind_of_save
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")], ids=repr)
def test_a_failure_at_any_step_leaves_the_folder_as_it_was(device, tmp_path, before, after, bits, error):
    write_old(tmp_path, before)
    model, expected = new_model(device, bits), contents(tmp_path)
    undone = 0
    for failing in itertools.count():
        steps = itertools.count()

        def fail(steps=steps, failing=failing):
            if next(steps) == failing:
                raise error

        try:
            with before_each_change(tmp_path, fail, spared="os.link"):  # for which it would copy
                model.save_pretrained(tmp_path, max_shard_size=after)
        except type(error):
            if contents(tmp_path) == expected:
                undone += 1
                continue
            assert isinstance(error, KeyboardInterrupt)  # which came once the save was done, among the deletions
            break
        if next(steps) <= failing:
            break
        # The error did no harm, as when a folder that exists is made.
        assert_same_state(xpu_ops.load(tmp_path, device=device), model)
        shutil.rmtree(tmp_path)
        write_old(tmp_path, before)
    assert undone > 8
    assert_same_state(xpu_ops.load(tmp_path, device=device), model)


@each_kind_of_save
@pytest.mark.parametrize("has_links", [True, False])
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(device, tmp_path, before, after, bits, has_links):
    folder, model, states = tmp_path / "model", new_model(device, bits), []
    old = write_old(folder, before)

    def copy_as_it_is():
        files = {name: content for name, content in contents(folder).items() if content}
        visible = {name: content for name, content in files.items() if not name.startswith(".")}
        if not states or visible != states[-1][0]:
            states.append((visible, shutil.copytree(folder, tmp_path / f"killed-{len(states)}")))

    link = os.link if has_links else mock.Mock(side_effect=PermissionError)
    with before_each_change(folder, copy_as_it_is), mock.patch.object(os, "link", link):
        model.save_pretrained(folder, max_shard_size=after)
    is_new = []
    for _, killed in states:
        loaded = xpu_ops.load(killed, device=device)
        is_new.append(loaded.generation_config.max_new_tokens == 5)
        assert_same_state(loaded, model if is_new[-1] else old)
        if not bits:
            assert_same_state(transformers.AutoModelForCausalLM.from_pretrained(killed), loaded)
    assert is_new == sorted(is_new) and is_new.count(True) > 2 and not is_new[0]

    halfway = states[is_new.index(True)][1]
    model.save_pretrained(halfway, max_shard_size=after)
    assert contents(halfway) == contents(folder)


FULL_DISK = """
import resource, signal, sys, xpu_ops

model = xpu_ops.load(sys.argv[1], bits=4, device="cpu")
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
try:
    model.save_pretrained(sys.argv[1])
except Exception as error:
    print(error)
"""


def test_a_disk_that_fills_up_under_the_only_weights(tmp_path):
    write_old(tmp_path, SHARDED)
    expected = contents(tmp_path)
    assert "too large" in run_python(FULL_DISK, tmp_path)
    assert contents(tmp_path) == expected


def test_settings_that_transformers_will_not_write_change_nothing(device, tmp_path):
    write_old(tmp_path / "old", SHARDED)
    model, expected = xpu_ops.load(tmp_path / "old", bits=4, device=device), contents(tmp_path)
    model.generation_config.do_sample, model.generation_config.temperature = False, 0.5
    for folder in "old", "new/deeper":
        with pytest.raises(ValueError, match="temperature"):
            model.save_pretrained(tmp_path / folder)
    assert contents(tmp_path) == expected and not hasattr(model.config, "quantization_config")


@each_kind_of_save
def test_a_save_replaces_the_weights_and_keeps_the_rest(device, tmp_path, before, after, bits):
    folder, model = tmp_path / "model", new_model(device, bits)
    write_old(folder, before).save_pretrained(tmp_path / "other", variant="fp16", max_shard_size=SHARDED)
    for name in weight_files(tmp_path / "other"):
        shutil.copy(tmp_path / "other" / name, folder)
    theirs = {name: content for name, content in contents(folder).items() if "fp16" in name or "notes" in name}
    model.save_pretrained(tmp_path / "alone", max_shard_size=after)
    model.save_pretrained(str(folder), max_shard_size=after)
    assert contents(folder) == contents(tmp_path / "alone") | theirs | {"tokenizer.json": b"{}"}
    assert_same_state(xpu_ops.load(folder, device=device), model)


def test_a_variant_and_the_current_folder(device, tmp_path, monkeypatch):
    model = new_model(device, 4)
    monkeypatch.chdir(tmp_path)
    model.save_pretrained(save_directory=".", variant="q4")
    model.save_pretrained(".", variant="q4", max_shard_size=SHARDED)
    assert "model.q4.safetensors" not in weight_files(tmp_path)
    assert_same_state(xpu_ops.load(".", device=device, variant="q4"), model)
    with pytest.raises(NotADirectoryError, match="expected a folder"):
        model.save_pretrained("config.json")


def test_links_into_the_hubs_cache_are_replaced_and_not_written_through(device, tmp_path):
    write_old(tmp_path / "blobs", SINGLE)
    expected, model = contents(tmp_path / "blobs"), new_model(device, 4)
    shutil.copytree(tmp_path / "blobs", tmp_path / "snapshot", copy_function=os.symlink)
    model.save_pretrained(tmp_path / "snapshot")
    assert contents(tmp_path / "blobs") == expected
    assert_same_state(xpu_ops.load(tmp_path / "snapshot", device=device), model)


def test_saves_at_the_same_time_leave_one_whole_model(device, tmp_path):
    models = [new_model(device, bits) for bits in (4, 8, 4, 8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda model: model.save_pretrained(tmp_path, max_shard_size=SHARDED), models))
    for model in models[:2]:
        model.save_pretrained(tmp_path, is_main_process=False)
        loaded = xpu_ops.load(tmp_path, device=device)
        assert_same_state(loaded, models[loaded.model.layers[0].mlp.up_proj.matrix.bits == 8])
    assert not list(tmp_path.glob(".*"))


def test_a_part_that_was_quantized_alone_is_saved_as_such(device, tmp_path):
    model = new_model(device, None)
    xpu_ops.quantize(model.model.layers[1])
    model.save_pretrained(tmp_path)
    assert_same_state(xpu_ops.load(tmp_path, device=device), model)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_state_dict_is_saved_whole(device, tmp_path, is_tied):
    a, b = (tiny_model("llama", tie_word_embeddings=is_tied).to(device) for _ in range(2))
    for parameter in a.parameters():
        parameter.data.mul_(1.5)
    a, b = xpu_ops.quantize(a, group_size=16), xpu_ops.quantize(b)
    b.save_pretrained(tmp_path, state_dict=a.state_dict())
    loaded, ids = xpu_ops.load(tmp_path, device=device), tokens(device=device)
    assert_same_state(loaded, a)
    assert torch.equal(loaded(ids).logits, a(ids).logits)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda model: model, "is low-bit only in the model"),
        (lambda model: xpu_ops.quantize(model, 8, skip="k_proj"), "has another shape or number of bits"),
        (lambda model: xpu_ops.quantize(model), "k_proj is low-bit only in the state_dict"),
        (lambda model: xpu_ops.quantize(model, skip="k_proj"), "lm_head is tied only in the model"),
        (lambda model: xpu_ops.quantize(model, skip="k_proj").model.norm, "is missing from the state_dict"),
    ],
)
def test_a_state_dict_of_another_form_is_refused(tmp_path, make, cause):
    model = xpu_ops.quantize(tiny_model("llama", tie_word_embeddings=True), skip="k_proj")
    other = make(tiny_model("llama", tie_word_embeddings="tied" not in cause))
    with pytest.raises(ValueError, match=cause):
        model.save_pretrained(tmp_path / "new", state_dict=other.state_dict())
    assert not contents(tmp_path)


def test_whatever_a_subclass_writes_is_kept(device, tmp_path):
    class Own(transformers.LlamaForCausalLM):
        def save_pretrained(self, output_dir, *args, **kwargs):
            super().save_pretrained(os.path.join(output_dir, "llm"), *args, **kwargs)
            torch.save({}, os.path.join(output_dir, "head.pt"))

    xpu_ops.patch(model := Own(tiny_model("llama").config))
    model.save_pretrained(output_dir=tmp_path)
    assert (tmp_path / "head.pt").exists()
    assert_same_state(xpu_ops.load(tmp_path / "llm", device=device), model)


def test_a_file_system_that_neither_locks_nor_flushes_and_a_files_mode(device, tmp_path):
    write_old(tmp_path, SHARDED)
    (tmp_path / "config.json").chmod(0o600)
    model, refusal = new_model(device, 4), mock.Mock(side_effect=OSError(errno.ENOSYS, "Not implemented"))
    with mock.patch("fcntl.flock", refusal), mock.patch("os.fsync", refusal):
        model.save_pretrained(tmp_path)
    assert_same_state(xpu_ops.load(tmp_path, device=device), model)
    assert (tmp_path / "config.json").stat().st_mode & 0o777 == 0o600 and not list(tmp_path.glob(".*"))


def test_a_variant_that_would_spoil_the_weights_beside_it_is_refused(device, tmp_path):
    write_old(tmp_path, SINGLE)
    expected = contents(tmp_path)
    with pytest.raises(ValueError, match="save it to a folder of its own"):
        xpu_ops.load(tmp_path, bits=4, device=device).save_pretrained(tmp_path, variant="q4")
    assert contents(tmp_path) == expected


def test_an_adapter_in_the_folder_is_kept_and_named(device, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="also holds an adapter"):
        new_model(device, None).save_pretrained(tmp_path)
    assert (tmp_path / "adapter_config.json").exists()


def test_an_upload_that_fails_leaves_the_local_save(device, tmp_path):
    stock_save = transformers.PreTrainedModel.save_pretrained

    def offline(self, save_directory, push_to_hub=False, **options):
        stock_save(self, save_directory, **options)
        if push_to_hub:
            raise ConnectionError

    with mock.patch.object(transformers.PreTrainedModel, "save_pretrained", offline), pytest.raises(ConnectionError):
        (model := new_model(device, 4)).save_pretrained(tmp_path, push_to_hub=True)
    assert_same_state(xpu_ops.load(tmp_path, device=device), model)
