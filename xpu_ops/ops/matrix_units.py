"""Decides whether a device's matrix units serve a matmul."""

import torch

from ..runtime import devices


def serve(where: torch.device, dtype: torch.dtype, bits: int = 0, has_table: bool = False) -> bool:
    """Whether matrix units multiply inputs of this dtype by weights that are stored so."""
    return dtype.itemsize == 2 and devices.open_device(where).has_matrix_units
