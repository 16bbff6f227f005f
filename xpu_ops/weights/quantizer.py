"""Rounds a matrix to 4 or 8 bits, with no calibration data. Each group gets a signed scale, and no zero."""

import torch
from torch import Tensor

from .form import LowBitMatrix, LowBitStack, by_pieces, middle, pack, row_pieces

# The codes, of -8 to 7, at which a 4-bit group's largest weight is tried. Q4_0 always takes -8.
_PEAK_CODES = (-8.0, -8.9, -8.6, -8.3, -7.7, -7.4, -7.1, -6.8, 7.3, 6.9)


def quantize_matrix(
    weight: Tensor,
    bits: int,
    group_size: int,
    device: torch.device,
    dtype: torch.dtype | None = None,
    casts: bool = True,
) -> LowBitMatrix | None:
    """The matrix of `weight.to(device, dtype)`, without that copy. None if a weight is not finite.

    Without `casts`, the codes are those of the weights as they are.
    """
    dtype = dtype or weight.dtype
    planes = _planes(weight, bits, group_size, device, dtype, casts)
    return LowBitMatrix(bits, **planes).to(dtype) if planes["scales"].isfinite().all() else None


def quantize_stack(
    weight: Tensor, bits: int, group_size: int, device: torch.device, dtype: torch.dtype, casts: bool = True
) -> LowBitStack | None:
    """As `quantize_matrix`, for `weight` [E, N, K] with any strides."""
    experts, rows, columns = weight.shape
    pieces = (weight[part].to(device).flatten(0, 1) for part in row_pieces(experts, rows * columns, device))
    planes = (_planes(piece, bits, group_size, device, dtype, casts) for piece in pieces)
    stack = LowBitStack.of((LowBitMatrix(bits, **each) for each in planes), experts, rows)
    return stack.to(dtype) if stack.scales.isfinite().all() else None


def _planes(
    weight: Tensor, bits: int, group_size: int, device: torch.device, dtype: torch.dtype, casts: bool
) -> dict[str, Tensor]:
    # A library that loads the saved model in the weights' dtype then keeps the scales exact.
    scale_dtype = torch.float16 if dtype == torch.float16 else torch.bfloat16

    def convert(rows: Tensor) -> dict[str, Tensor]:
        groups = (rows.to(dtype) if casts else rows).float().reshape(-1, group_size)
        low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
        peak = torch.where(high > -low, high, low)
        ideal = _searched_scales(groups, peak) if bits == 4 else peak / -middle(bits)
        scales = ideal.to(scale_dtype)
        codes = _nearest(groups / _nonzero(scales.float()), bits).add_(middle(bits)).to(torch.uint8)
        return {"codes": pack(codes.view(rows.shape), bits), "scales": scales.view(rows.shape[0], -1)}

    return by_pieces(convert, weight.detach(), device)


def _searched_scales(groups: Tensor, peak: Tensor) -> Tensor:
    """Rounds each group in several ways, fits a scale to each by least squares, and keeps the best fit.

    The error of a large weight counts for more: such weights tend to meet the inputs that matter.
    """
    x = groups / _nonzero(peak)  # in [-1, 1], so that no sum overflows
    importance = x.square()
    importance += importance.mean(1, keepdim=True)
    weighted = importance * x
    best, best_gain = torch.zeros_like(peak), torch.zeros_like(peak)
    for peak_code in _PEAK_CODES:
        codes = _nearest(x * peak_code, 4)
        overlap = (weighted * codes).sum(1, keepdim=True)
        scale = overlap / codes.square_().mul_(importance).sum(1, keepdim=True)
        gain = scale * overlap  # by which the weighted squared error falls; NaN for a group of zeros
        is_better = gain > best_gain
        best, best_gain = torch.where(is_better, scale, best), torch.where(is_better, gain, best_gain)
    return best * peak


def _nearest(steps: Tensor, bits: int) -> Tensor:
    return steps.round_().clamp_(-middle(bits), middle(bits) - 1)


def _nonzero(divisor: Tensor) -> Tensor:
    return divisor.masked_fill(divisor == 0, 1)
