"""Qwen3.5's multi-token head: loading it, its wiring, and saving it. The heads here are random."""

import copy
import io
from unittest import mock

import pytest
import safetensors.torch
import torch

import xpu_ops
from tests.decode.compare import all_drafts, assert_close, assert_same_output, padded, prompts_through, run
from tests.decode.models import driven, stock_model
from tests.hf.tiny import tiny_model, tokens
from tests.support import CPU
from tests.weights.test_wrappers import tiny_wrapper
from xpu_ops.hf.decoding import engine
from xpu_ops.hf.decoding.head import HeadReader

pytestmark = pytest.mark.filterwarnings("ignore:xpu_ops")
WEIGHTS = "model.safetensors"


def save_with_head(stock, folder):
    """Adds a head under the names of the real checkpoints. Its layer is a scaled copy of the model's full one."""
    stock.save_pretrained(folder)
    tensors, width = safetensors.torch.load_file(folder / WEIGHTS), stock.config.get_text_config().hidden_size
    number = stock.config.get_text_config().layer_types.index("full_attention")
    parts = {name.partition(f".layers.{number}.")[2]: x for name, x in tensors.items() if "visual" not in name}
    head = {f"mtp.layers.0.{name}": x * 0.8 for name, x in parts.items() if name}
    head |= {
        f"mtp.{x}.weight": torch.randn(width) * 0.3 for x in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    head["mtp.fc.weight"] = torch.randn(width, 2 * width) * 0.1
    safetensors.torch.save_file(tensors | head, folder / WEIGHTS, {"format": "pt"})
    return head


@pytest.fixture(scope="module", params=["qwen3_5", "qwen3_5_moe"])
def saved(request, tmp_path_factory):
    stock, folder = stock_model(request.param, CPU), tmp_path_factory.mktemp("head")
    return stock, folder, save_with_head(stock, folder)


@torch.no_grad()
def formula(stock, head, text, drafts):
    """The logits from which the head draws each draft after `text`, from whole sequences and with no cache."""

    def norm(x, name):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (1 + head[f"mtp.{name}.weight"])

    eps, base = stock.config.rms_norm_eps, stock.model
    layer = copy.deepcopy(base.layers[1])
    for parameter in layer.parameters():
        parameter.mul_(0.8)
    ids, hidden = torch.tensor([text[1:]]), base(torch.tensor([text[:-1]])).last_hidden_state
    for draft in drafts:
        x = torch.cat([norm(base.embed_tokens(ids), "pre_fc_norm_embedding"), norm(hidden, "pre_fc_norm_hidden")], -1)
        x, places = x @ head["mtp.fc.weight"].T, torch.arange(ids.shape[1])[None]
        y = layer(x, position_embeddings=base.rotary_emb(x, places.expand(3, 1, -1)), attention_mask=None)
        state = norm(y, "norm")[:, -1:]
        yield stock.lm_head(state)[:, 0]
        ids, hidden = torch.cat([ids, torch.tensor([[draft]])], 1), torch.cat([hidden, state], 1)


@pytest.mark.parametrize("route", ["plan", "forward"])
def test_the_heads_drafts_follow_the_formula_and_leave_the_text(route, saved, device, either_pace):
    stock, folder, head = saved
    model, ids = xpu_ops.load(folder, device=device, draft_head=True), tokens(1, 9, device)
    options, predict, logits = {"do_sample": True, "temperature": 3.0, "top_k": 2}, HeadReader._predict, []

    def noting(*arguments):
        result = predict(*arguments)
        logits.append(result[0].cpu())
        return result

    with all_drafts() as steps, prompts_through(route), mock.patch.object(HeadReader, "_predict", noting):
        got = run(model, {"input_ids": ids}, max_new_tokens=7, **options)
    assert_same_output(got, run(copy.deepcopy(stock).to(device), {"input_ids": ids}, max_new_tokens=7, **options))
    text, expected = got.sequences[0].tolist(), []
    for step in steps:  # each has all the drafts that fit
        expected += formula(stock, head, text[: len(text) - len(step)], step[1:])
    assert len(steps) > 1
    assert_close(torch.cat(logits), torch.cat(expected))


def test_without_being_asked_load_drops_it_and_a_batch_takes_no_drafts(saved, device):
    assert not hasattr(xpu_ops.load(saved[1], device=device), "mtp")
    model = xpu_ops.load(saved[1], device=device, draft_head=True)
    with all_drafts() as steps:
        run(model, padded(device))
        del model.mtp
        run(model, padded(device, 1))
    assert not steps and engine.last_call(model)


def test_saving_keeps_the_head_as_it_was(saved, device, tmp_path):
    xpu_ops.load(saved[1], device=device, draft_head=True).save_pretrained(tmp_path)
    ours, theirs = (safetensors.torch.load_file(folder / WEIGHTS) for folder in (tmp_path, saved[1]))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert type(saved[0]).from_pretrained(tmp_path).config.num_hidden_layers == 2


def test_a_low_bit_head_is_saved_copied_and_pickled(saved, device, tmp_path):
    model = xpu_ops.load(saved[1], device=device, bits=4, draft_head=True)
    assert model.mtp.fc.matrix.bits == model.mtp.layers[0].self_attn.q_proj.matrix.bits == 4
    model.save_pretrained(tmp_path)
    torch.save(model, file := io.BytesIO())
    copies = [xpu_ops.load(tmp_path, device=device, draft_head=True), copy.deepcopy(model)]
    copies.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    drafts = []
    for each in model, *copies, xpu_ops.load(tmp_path, device=device):
        with all_drafts() as steps:
            drafts.append((run(each, padded(device, 1), max_new_tokens=5).sequences.tolist(), steps))
    assert drafts[0][1] and drafts[1:] == [drafts[0]] * 3 + [(drafts[0][0], [])]


def test_the_models_own_methods_work_beside_the_head(saved, device):
    model = xpu_ops.load(saved[1], device=device, draft_head=True)
    model.tie_weights()
    model.enable_input_require_grads()
    model.disable_input_require_grads()
    model.set_attn_implementation("eager")
    model.resize_token_embeddings(160, mean_resizing=False)
    xpu_ops.dequantize(xpu_ops.quantize(model, 8)).to(torch.bfloat16)
    with all_drafts() as steps:
        assert run(model, padded(device, 1), max_new_tokens=4, use_mtp=True).sequences.shape == (1, 13) and steps


@pytest.mark.parametrize("vision", [False, True])
def test_the_head_of_a_wrapper(vision, device, tmp_path):
    stock = driven(tiny_wrapper("qwen3_5"))
    stock.generation_config.eos_token_id = None
    head = save_with_head(stock, tmp_path)
    model = xpu_ops.load(tmp_path, device=device, vision=vision, draft_head=True)
    with all_drafts() as steps, prompts_through("forward"):
        got = run(model, padded(device, 1), max_new_tokens=5)
    assert steps and torch.equal(got.sequences, run(stock.to(device), padded(device, 1), max_new_tokens=5).sequences)
    model.save_pretrained(tmp_path / "again")
    again = safetensors.torch.load_file(tmp_path / "again" / WEIGHTS)
    torch.testing.assert_close({name: x for name, x in again.items() if "mtp" in name}, head, rtol=0, atol=0)


def test_a_head_that_is_missing_or_damaged_is_refused(device, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"is read for Qwen3\.5, and this is a llama model"):
        xpu_ops.load(tmp_path, device=device, draft_head=True)
    save_with_head(stock_model("qwen3_5", CPU), tmp_path)
    whole = safetensors.torch.load((tmp_path / WEIGHTS).read_bytes())
    for tensors, message in [
        ({name: x for name, x in whole.items() if "mtp" not in name}, "it has no head that drafts"),
        ({name: x for name, x in whole.items() if name != "mtp.fc.weight"}, r"mtp\.fc\.weight"),
        ({name: x for name, x in whole.items() if "mtp.layers.0.mlp.up" not in name}, r"mtp\.layers\.0\.mlp\.up_proj"),
        (whole | {"mtp.fc.weight": torch.ones(3, 3)}, r"mtp\.fc\.weight.*expected the shape"),
        (whole | {"mtp.layers.1.input_layernorm.weight": torch.ones(64)}, "several layers"),
    ]:
        safetensors.torch.save_file(tensors, tmp_path / WEIGHTS, {"format": "pt"})
        with pytest.raises(ValueError, match=message):
            xpu_ops.load(tmp_path, device=device, draft_head=True)
