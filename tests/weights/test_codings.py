"""Codes of 5 and 6 bits, and codes that index a table: from the op to the plan and to a saved folder."""

import pickle

import pytest
import torch

import xpu_ops
from tests.decode.compare import assert_planned, padded, pair
from tests.hf.tiny import tiny_model, tokens
from tests.support import each_float, poisoned, same_bits
from tests.weights.support import OTHER_FORMS, each_other_form, random_matrix, stock_twin
from tests.weights.test_experts import needs_fused_experts
from xpu_ops.ops.low_bit import low_bit_linear
from xpu_ops.weights.form import LowBitMatrix, LowBitStack, pack, unpack

WIDE = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 32}


def recoded(model, forms):
    """Quantises the model, and gives its matrices these forms in turn, with random weights."""
    xpu_ops.quantize(model, 4)
    owners = [
        (m, name) for m in model.modules() for name, child in m.named_children() if isinstance(child, LowBitMatrix)
    ]
    for number, (owner, name) in enumerate(owners):
        old = getattr(owner, name)
        matrix = random_matrix(old.shape[:-1].numel(), old.shape[-1], **forms[number % len(forms)])[0]
        for plane in filter(torch.is_tensor, (matrix.scales, matrix.offsets)):
            plane /= 8
        matrix = LowBitStack.of([matrix], *old.shape[:2]) if isinstance(old, LowBitStack) else matrix
        setattr(owner, name, matrix.to(old.codes.device, old.dtype))
    return model


def assert_follows_its_weights(model, device):
    stock = stock_twin(model)
    for inputs in {"input_ids": tokens(1, 3, device)}, padded(device):
        assert_planned(stock, model, inputs)


@each_other_form
def test_packing_loses_nothing(form):
    matrix = random_matrix(3, 256, **form)[0]
    codes = unpack(matrix.codes, matrix.bits)
    assert codes.shape == (3, 256) and codes.max() == 2**matrix.bits - 1
    assert torch.equal(pack(codes, matrix.bits), matrix.codes)


@each_float
@each_other_form
def test_dequantizing_rounds_once(form, dtype, device, mapping):
    for rows, columns in (3, 128), (9, 640), (2, 8320):
        matrix, values = random_matrix(rows, columns, **form)
        with poisoned():
            assert same_bits(matrix.to(device).dequantize(dtype), values.float().to(dtype))


@each_other_form
@pytest.mark.parametrize("count", [2, 20])
def test_the_product_has_two_derivatives(form, count, device):
    matrix, values = random_matrix(40, 128, **form)
    x = torch.randn(count, 128, device=device, requires_grad=True)
    y = low_bit_linear(x, *matrix.to(device).planes, None, None, matrix.bits, matrix.table)
    (grad,) = torch.autograd.grad(y.square().sum() / 2, x, create_graph=True)
    (second,) = torch.autograd.grad(grad.sum(), x)
    square = (values.T @ values).to(x)
    for got, expected in (y, x @ values.to(x).T), (grad, x @ square), (second, square.sum(0).expand_as(x)):
        assert (got - expected).abs().max() <= 1e-5 * expected.abs().max()


def test_opcheck_with_a_table(device):
    matrix = random_matrix(40, 64, 4, has_table=True)[0].to(device)
    x, ids = torch.randn(2, 5, 64, device=device, requires_grad=True), torch.tensor([[3, 1]], device=device)
    ops = torch.ops.xpu_ops
    torch.library.opcheck(ops.low_bit_linear.default, (x, *matrix.planes, None, None, 4, matrix.table))
    torch.library.opcheck(ops.low_bit_embedding.default, (ids, *matrix.planes, 4, torch.float32, matrix.table))


def test_what_no_kernel_reads_is_refused():
    def make(bits, columns, group, **planes):
        scales = torch.ones(2, columns // group).half()
        planes = {name: scales if value is True else value for name, value in planes.items()}
        return LowBitMatrix(bits, torch.zeros(2, columns * bits // 8, dtype=torch.uint8), scales, **planes)

    table = torch.ones(16).half()
    for arguments, planes, message in (
        ((5, 64, 32), {}, r"codes of shape \[rows, a multiple of 80\]"),
        ((6, 32, 16), {}, r"codes of shape \[rows, a multiple of 48\]"),
        ((5, 128, 16), {}, "5-bit codes in groups of a multiple of 32"),
        ((6, 64, 32), {}, "6-bit codes in groups of 16"),
        ((6, 64, 16), {"offsets": True}, "6-bit codes in groups of 16, with no zeros or offsets"),
        ((8, 64, 32), {"table": table}, "a table only beside 4-bit codes"),
        ((4, 64, 32), {"table": table, "zeros": True}, "a table only beside 4-bit codes with no zeros"),
        ((4, 96, 48), {"table": table}, "groups of 16, or of a multiple of 32"),
        ((4, 64, 32), {"table": table[:8]}, r"table of shape \[16\]"),
    ):
        with pytest.raises(ValueError, match=f"LowBitMatrix: expected {message}"):
            make(*arguments, **planes)


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen2_moe", marks=needs_fused_experts)])
@pytest.mark.parametrize("forms", [OTHER_FORMS, OTHER_FORMS[2:3], OTHER_FORMS[3:4]], ids=["mixed", "6 bits", "table"])
def test_the_plan_reads_them(family, forms, device):
    model = pair(family, device, shared_expert_intermediate_size=128, **WIDE)[1]
    assert_follows_its_weights(recoded(model, forms), device)


def test_a_table_that_changes_no_longer_shares_a_launch(device):
    model = recoded(pair("llama", device, **WIDE)[1], OTHER_FORMS[3:4])
    assert_follows_its_weights(model, device)
    for layer in model.model.layers[0].self_attn.k_proj, model.model.layers[0].mlp.up_proj:
        layer.matrix.table.data.neg_()
    assert_follows_its_weights(model, device)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_they_save_as_bytes_and_pickle_as_they_are(family, tmp_path, device):
    forms = [form for form in OTHER_FORMS if "shift" not in form] + [{"bits": 5, "shift": "zeros"}]
    model, ids = recoded(tiny_model(family, **WIDE).to(device), forms), tokens(1, 12, device)
    with pytest.warns(UserWarning, match="saved exactly, but in 8 bits"):
        model.save_pretrained(tmp_path)
    expected = model(ids).logits
    torch.testing.assert_close(xpu_ops.load(tmp_path, device=device)(ids).logits, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, expected)


def test_a_table_of_fractions_is_not_saved(tmp_path):
    model = recoded(tiny_model("llama", **WIDE), OTHER_FORMS[3:4])
    model.lm_head.matrix.table /= 3
    with pytest.raises(ValueError, match="cannot hold lm_head exactly: its codes stand for values that are no 8-bit"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("form", OTHER_FORMS[:3], ids=str)
def test_a_state_dict_with_the_codes_in_bytes_loads(form, device):
    (matrix, _), (source, values) = random_matrix(4, 128, **form), random_matrix(4, 128, **form)
    raised = 0 if "shift" in form else 128 - 2 ** (matrix.bits - 1)
    state = source.state_dict() | {"codes": unpack(source.codes, matrix.bits) + raised}
    assert torch.equal(LowBitMatrix(8, **state).to(device).dequantize(torch.float32).cpu(), values.float())
    matrix.to(device).load_state_dict(state)
    assert matrix.bits == form["bits"] and torch.equal(matrix.dequantize(torch.float32).cpu(), values.float())
    state["codes"][0, 0] = 255
    with pytest.raises(RuntimeError, match="size mismatch for codes"):
        matrix.load_state_dict(state)


def test_codes_and_their_table_stay_together(device):
    plain, indexing, other = (random_matrix(4, 64, 4, has_table=has)[0].to(device) for has in (False, True, True))
    other.table.neg_()
    for parts in (indexing, other), (indexing, plain), (plain, indexing):
        with pytest.raises(ValueError, match="expected matrices that all have the same table"):
            LowBitStack.of(parts, 2, 4)
    for target, source in (plain, indexing), (indexing, plain):
        before = target.dequantize()
        with pytest.raises(RuntimeError, match="codes index a table in only one"):
            target.load_state_dict(source.state_dict(), strict=False)
        assert torch.equal(target.dequantize(), before)


def test_a_model_with_tables_is_planned_on_the_meta_device():
    assert xpu_ops.patch(recoded(tiny_model("llama", **WIDE), OTHER_FORMS[3:4]).to("meta")).decode


def test_scales_may_start_anywhere(device):
    source, values = random_matrix(4, 128, 6, group=16)
    scales = torch.cat((source.scales.new_zeros(1), source.scales.flatten())).to(device)[1:].view(4, -1)
    matrix, x = LowBitMatrix(6, source.codes.to(device), scales), torch.randn(1, 128, device=device)
    torch.testing.assert_close(low_bit_linear(x, *matrix.planes, None, None, 6), x @ values.to(x).T)
