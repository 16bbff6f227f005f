"""GGUF's types of tensor, on seeded blocks, against what the gguf package decodes."""

import numpy as np
import pytest
import torch

from xpu_ops.weights.form import LowBitStack
from xpu_ops.weights.formats.gguf_blocks import describe
from xpu_ops.weights.formats.joining import joined_rows, transposed

gguf = pytest.importorskip("gguf")
Kind = gguf.GGMLQuantizationType


def written(path, name, shape):
    """Returns the tensor, and its values."""
    blocks = gguf.quantize(np.random.default_rng(len(path.name)).standard_normal(shape, np.float32), Kind[name])
    blocks.tofile(path)
    return describe(path.name, path, 0, shape, Kind[name].value), torch.tensor(gguf.dequantize(blocks, Kind[name]))


@pytest.mark.parametrize("interleaves", [False, True])
@pytest.mark.parametrize("name", ["Q4_1", "F32"])
def test_stacks_are_joined(device, tmp_path, name, interleaves):
    tensors, values = zip(*(written(tmp_path / file, name, (3, 4, 64)) for file in ("gate", "up")), strict=True)
    joined = transposed(joined_rows("both", [tensor.stored() for tensor in tensors], interleaves))
    assert joined.shape == (3, 64, 8)
    got = joined.read(device)
    assert isinstance(got, LowBitStack) == (name != "F32")
    got = got.dequantize(torch.float32) if joined.bits else got.mT
    assert torch.equal(got.cpu(), torch.stack(values, 2).flatten(1, 2) if interleaves else torch.cat(values, 1))
