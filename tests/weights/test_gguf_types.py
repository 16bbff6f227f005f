"""GGUF's types of tensor, on seeded blocks, against what the gguf package decodes."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from xpu_ops.ops.low_bit import low_bit_linear
from xpu_ops.weights.formats import gguf_grids, streaming
from xpu_ops.weights.formats.gguf_blocks import describe
from xpu_ops.weights.formats.gguf_types import TYPES
from xpu_ops.weights.formats.joining import joined_rows, transposed

gguf = pytest.importorskip("gguf")
NUMBERS = {kind.name: number for number, kind in TYPES.items()}
LOW_BIT = [kind.name for kind in TYPES.values() if kind.bits]
# Where a block has its float16 factors, if not at its start.
FACTORS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,), "NVFP4": ()}
FACTORS |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))


def written(path, name, shape, is_exact=True):
    """Returns the tensor, and its values. With `is_exact`, factors are powers of two, so that no product is rounded."""
    if name not in gguf.GGMLQuantizationType.__members__:
        pytest.skip(f"this gguf has no {name}")
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(list(path.name.encode()))
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(np.prod(shape) // weights, size), dtype=np.uint8)

    def factors():
        mantissas = random.choice([-1.0, 1.0], len(blocks)) * (1 if is_exact else random.uniform(1, 2, len(blocks)))
        return np.ldexp(mantissas, -random.integers(8, 16, len(blocks))).astype(np.float16)[:, None].view(np.uint8)

    if name == "F32":
        blocks = random.standard_normal(shape, np.float32).view(np.uint8)
    elif name == "MXFP4":
        blocks[:, 0] = random.integers(110, 130, len(blocks))
    elif name == "IQ1_M":
        halves = factors().repeat(2, 1) << np.array([4, 0, 4, 0], np.uint8)
        blocks[:, 49::2] = blocks[:, 49::2] & 0x0F | halves & 0xF0
    else:
        for at in FACTORS.get(name, (0,)):
            blocks[:, at : at + 2] = factors()
    path.write_bytes(b"pad" + blocks.tobytes())
    values = gguf.quants.dequantize(blocks.reshape(*shape[:-1], -1), kind)
    return describe(path.name, path, 3, shape, kind.value), torch.tensor(values)


def values_of(stored, device):
    got = stored.read(device)
    if not stored.bits:
        return got.cpu()
    assert got.bits == stored.bits
    assert stored.low_bit_bytes == sum(plane.nbytes for name, plane in got.named_buffers() if name != "table")
    return got.dequantize(torch.float32).cpu()


def test_we_read_every_type_that_the_package_decodes():
    for kind, (weights, size) in gguf.GGML_QUANT_SIZES.items():
        try:
            gguf.quants.dequantize(np.zeros((1, size), np.uint8), kind)
        except NotImplementedError:
            with pytest.raises(ValueError, match=f"one: its type {kind.name} is not supported"):
                describe("one", Path(), 0, (weights,), kind.value)
        else:
            tensor = describe("one", Path(), 0, (weights,), kind.value)
            assert (tensor.type.name, tensor.bytes) == (kind.name, size)


@pytest.mark.parametrize("shape", [(1, 256), (3, 40, 512)], ids=["one block", "stack"])
@pytest.mark.parametrize("name", LOW_BIT)
def test_blocks_decode_exactly(device, tmp_path, name, shape):
    tensor, values = written(tmp_path / "one", name, shape)
    assert torch.equal(values_of(tensor.stored(), device), values)


@pytest.mark.parametrize("name", LOW_BIT)
def test_a_matrix_with_any_factors_multiplies_on_the_kernels(device, tmp_path, name):
    tensor, values = written(tmp_path / "one", name, (24, 512), is_exact=False)
    matrix = tensor.stored().read(device)
    for tokens in (1, 5, 12):
        x = torch.randn(tokens, 512)
        got = low_bit_linear(x.to(device), *matrix.planes, None, None, matrix.bits, matrix.table).cpu()
        assert (got - x @ values.T).norm() <= 1e-3 * (x @ values.T).norm()


@pytest.mark.parametrize("name", ["Q5_0", "Q5_1"])
def test_five_bits_in_short_rows_take_eight(device, tmp_path, name):
    tensor, values = written(tmp_path / "one", name, (5, 96))
    assert tensor.stored().bits == 8 and torch.equal(values_of(tensor.stored(), device), values)


def test_every_scale_of_mxfp4(device, tmp_path):
    blocks = np.full((256, 17), 0x91, np.uint8)
    blocks[:, 0] = range(256)
    blocks.tofile(path := tmp_path / "one")
    matrix = describe("one", path, 0, (255, 32), NUMBERS["MXFP4"]).stored().read(device)
    assert matrix.scales.cpu().flatten().tolist() == [2.0 ** (exponent - 128) for exponent in range(255)]
    with pytest.raises(ValueError, match="one: its scales hold NaN"):
        describe("one", path, 0, (256, 32), NUMBERS["MXFP4"]).stored().read(device)


@pytest.mark.parametrize("name", LOW_BIT)
def test_a_type_stays_near_its_size(device, tmp_path, name):
    tensor, _ = written(tmp_path / "one", name, (64, 1024))
    in_memory = sum(plane.nbytes for plane in tensor.stored().read(device).buffers())
    in_file, bits = (8 * size / (64 * 1024) for size in (tensor.bytes, in_memory))
    assert bits <= (6 if in_file < 4 else 1.15 * in_file)
    page = (Path(__file__).parents[2] / "docs" / "gguf.md").read_text(encoding="utf-8")
    row = re.search(rf"^\| [\w, ]*\b{name}\b[\w, ]* \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|", page, re.MULTILINE)
    assert list(map(float, row.groups())) == pytest.approx([in_file, bits, bits / in_file], abs=0.01)


@pytest.mark.parametrize("name", ["Q6_K", "F32"])
def test_a_tensor_is_read_in_pieces_and_by_several_threads(device, tmp_path, monkeypatch, name):
    for key, value in {"CPU_PIECE_BYTES": 1000, "GPU_PIECE_BYTES": 1000, "_LEAST_SHARE": 100}.items():
        monkeypatch.setattr(streaming, key, value)
    tensor, values = written(tmp_path / "one", name, (3, 5, 256))
    assert torch.equal(values_of(tensor.stored(), device), values)
    assert torch.equal(values_of(tensor.stored(lambda rows: rows.flip(1)), device), values.flip(1))
    tensor.path.write_bytes(tensor.path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="the file shrank"):
        tensor.stored().read(device)


def test_only_grids_need_the_package(device, tmp_path, monkeypatch):
    tensors = {name: written(tmp_path / name, name, (2, 256))[0] for name in LOW_BIT if name != "NVFP4"}
    monkeypatch.setitem(sys.modules, "gguf", None)
    gguf_grids._grid.cache_clear()
    for name, tensor in tensors.items():
        if re.match("IQ[123]", name):
            with pytest.raises(RuntimeError, match=f"{name} need the gguf package: pip install gguf"):
                tensor.stored().read(device)
        else:
            assert tensor.stored().read(device).shape == (2, 256)


@pytest.mark.parametrize("interleaves", [False, True])
@pytest.mark.parametrize(
    ("gate", "up", "bits"),
    [
        ("Q4_K", "Q4_K", 4),
        ("MXFP4", "MXFP4", 4),
        ("IQ2_XXS", "IQ2_S", 4),
        ("Q4_0", "Q4_K", 4),
        ("Q2_K", "Q3_K", 4),
        ("TQ2_0", "Q3_K", 4),
        ("Q4_K", "Q5_K", 5),
        ("MXFP4", "Q5_0", 5),
        ("IQ3_S", "Q4_K", 5),
        ("Q4_0", "Q6_K", 6),
        ("Q4_K", "Q6_K", 8),
        ("IQ4_XS", "Q5_K", 8),
        ("IQ3_XXS", "IQ2_XS", 8),
        ("F32", "F32", 0),
        ("Q8_0", "F32", 0),
    ],
)
def test_stacks_are_joined_with_the_same_values(device, tmp_path, gate, up, bits, interleaves):
    files = {"gate": gate, "up": up}
    tensors, values = zip(*(written(tmp_path / file, name, (3, 4, 256)) for file, name in files.items()), strict=True)
    joined = transposed(joined_rows("both", [tensor.stored() for tensor in tensors], interleaves))
    assert (joined.shape, joined.bits) == ((3, 256, 8), bits)
    got = values_of(joined, device) if bits else values_of(joined, device).mT
    assert torch.equal(got, torch.stack(values, 2).flatten(1, 2) if interleaves else torch.cat(values, 1))


def test_matrices_of_different_heights_follow_each_other(device, tmp_path):
    (a, first), (b, second) = written(tmp_path / "a", "Q4_K", (6, 256)), written(tmp_path / "b", "Q6_K", (2, 256))
    assert torch.equal(values_of(joined_rows("both", [a.stored(), b.stored()]), device), torch.cat((first, second)))
    with pytest.raises(ValueError, match=r"both: its parts do not fit together: \[6, 256\], \[2, 256\]"):
        joined_rows("both", [a.stored(), b.stored()], interleaves=True)
