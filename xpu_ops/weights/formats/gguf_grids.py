"""GGUF's IQ1, IQ2 and IQ3 types. A block names points of a grid, of 4 or 8 weights each, and gives them signs.

A grid has at most 8 levels. A code is the number of a level, with the sign in its fourth bit.
"""

import functools

import torch
from torch import Tensor

from .gguf_fields import Decoded, fields, half_at, viewed, word_fields

_IQ1, _IQ2, _IQ3_XXS, _IQ3_S = (-1, 0, 1), (8, 25, 43), (*range(4, 60, 8), 62), tuple(range(1, 16, 2))


def _table(plus: list[int], minus: list[int]) -> tuple[int, ...]:
    return tuple(value for half in (plus, minus) for value in half + [0] * (8 - len(half)))


# IQ1's sign is that of an eighth, which it adds to the level.
IQ1_TABLE = _table([8 * level + 1 for level in _IQ1], [8 * level - 1 for level in _IQ1])
IQ2_TABLE, IQ3_XXS_TABLE, IQ3_S_TABLE = (_table([*x], [-level for level in x]) for x in (_IQ2, _IQ3_XXS, _IQ3_S))


@functools.cache
def _grid(name: str, levels: tuple[int, ...], device: torch.device) -> Tensor:
    """Each point as one integer, with a code in each of its bytes."""
    try:
        from gguf import quants
    except ModuleNotFoundError:
        raise RuntimeError(f"load: tensors of the type {name} need the gguf package: pip install gguf") from None
    kind = getattr(quants, name)
    kind.init_grid()
    codes = [[levels.index(value) for value in point] for point in kind.grid.reshape(kind.grid_shape).tolist()]
    grid = torch.tensor(codes, dtype=torch.uint8, device=device)
    return grid.view(torch.int64 if grid.shape[1] == 8 else torch.int32)[:, 0]


def _codes(name: str, levels: tuple[int, ...], points: Tensor, signs: Tensor) -> Tensor:
    """`signs` has a byte for each 8 weights."""
    codes = _grid(name, levels, points.device).index_select(0, points.flatten().int())
    return codes.view(torch.uint8).view(len(points), -1) | fields(signs.to(torch.uint8), 1) << 3


def _with_parity(signs: Tensor) -> Tensor:
    """Seven signs are stored, and the eighth makes the number of minuses even."""
    odd = signs ^ signs >> 4
    odd = odd ^ odd >> 2
    return signs | ((odd ^ odd >> 1) & 1) << 7


def _scales(factor: Tensor, steps: Tensor, divisor: int) -> Tensor:
    return (factor.float() * (2 * steps + 1) / divisor).half()


def iq1_s(blocks: Tensor) -> Decoded:
    words = viewed(blocks[:, 34:], torch.int16)
    points, signs = blocks[:, 2:34] | word_fields(words, 3) << 8, (words >> 15 & 255).repeat_interleave(4, 1)
    return {"codes": _codes("IQ1_S", _IQ1, points, signs), "scales": _scales(half_at(blocks, 0), words >> 12 & 7, 8)}


def iq1_m(blocks: Tensor) -> Decoded:
    """The block's factor is spread over the highest four bits of the words that hold its groups' scales."""
    high, spread = fields(blocks[:, 32:48], 4), blocks[:, 49::2]
    factor = viewed(spread[:, 0::2] >> 4 | spread[:, 1::2] & 0xF0, torch.float16)
    codes = _codes("IQ1_M", _IQ1, blocks[:, :32] | (high & 7).int() << 8, (high >> 3) * 255)
    return {"codes": codes, "scales": _scales(factor, word_fields(viewed(blocks[:, 48:], torch.int16), 3), 8)}


def _signs_and_scales(blocks: Tensor, octets: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
    """Each four of `octets` hold the signs and the scale of a group."""
    words = viewed(octets, torch.int32).flatten(1)
    return _with_parity(word_fields(words, 7)), _scales(half_at(blocks, 0), words >> 28 & 15, divisor)


def iq2_xxs(blocks: Tensor) -> Decoded:
    points, rest = blocks[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    signs, scales = _signs_and_scales(blocks, rest, 8)
    return {"codes": _codes("IQ2_XXS", _IQ2, points, signs), "scales": scales}


def iq2_xs(blocks: Tensor) -> Decoded:
    words = viewed(blocks[:, 2:66], torch.int16)
    codes = _codes("IQ2_XS", _IQ2, words & 511, _with_parity(words >> 9 & 127))
    return {"codes": codes, "scales": _scales(half_at(blocks, 0), fields(blocks[:, 66:], 4), 8)}


def iq2_s(blocks: Tensor) -> Decoded:
    codes = _codes("IQ2_S", _IQ2, blocks[:, 2:34] | fields(blocks[:, 66:74], 2).int() << 8, blocks[:, 34:66])
    return {"codes": codes, "scales": _scales(half_at(blocks, 0), fields(blocks[:, 74:], 4), 8)}


def iq3_xxs(blocks: Tensor) -> Decoded:
    signs, scales = _signs_and_scales(blocks, blocks[:, 66:], 4)
    return {"codes": _codes("IQ3_XXS", _IQ3_XXS, blocks[:, 2:66], signs), "scales": scales}


def iq3_s(blocks: Tensor) -> Decoded:
    codes = _codes("IQ3_S", _IQ3_S, blocks[:, 2:66] | fields(blocks[:, 66:74], 1).int() << 8, blocks[:, 74:106])
    return {"codes": codes, "scales": _scales(half_at(blocks, 0), fields(blocks[:, 106:], 4), 1)}
