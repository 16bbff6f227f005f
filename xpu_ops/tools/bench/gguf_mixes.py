"""The type that llama.cpp's quantiser gives each matrix, for random models that stand for a GGUF file."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...hf.checkpoint.matrices import MatrixParameter
from ...weights.formats.gguf_types import TYPES, GgufType
from ...weights.formats.layouts import Layout

# The type of most matrices.
MIXES = {"Q4_K_M": "Q4_K", "Q5_K_M": "Q5_K", "Q6_K": "Q6_K", "IQ4_XS": "IQ4_XS", "MXFP4": "MXFP4"}
_IN_SHORT_ROWS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}  # of no whole blocks
_BY_NAME = {kind.name: kind for kind in TYPES.values()}


@dataclass(frozen=True)
class GgufMix:
    """As with an importance matrix, and without the rules for single models."""

    name: str
    config: Any
    experts_only: bool = False

    def layout_of(self, matrix: MatrixParameter) -> Layout | None:
        kind = self.type_of(matrix)
        return kind.layout.fitted(matrix.as_rows(matrix.parameter).shape[-1]) if kind and kind.layout else None

    def type_of(self, matrix: MatrixParameter) -> GgufType | None:
        """None for a matrix that the mix leaves."""
        if matrix.obstacle or matrix.exemption or (self.experts_only and not matrix.is_stack):
            return None
        kind, columns = _BY_NAME[self._in_long_rows(matrix)], matrix.as_rows(matrix.parameter).shape[-1]
        if columns % kind.block_weights:
            kind = _BY_NAME[_IN_SHORT_ROWS.get(kind.name, kind.name)]
        return None if columns % kind.block_weights else kind

    def _in_long_rows(self, matrix: MatrixParameter) -> str:
        if self.name == "MXFP4":
            return "MXFP4" if matrix.is_stack else "Q8_0"
        if matrix.is_table:
            is_head = any(isinstance(owner, nn.Linear) for owner in matrix.owners.values())
            return "Q6_K" if is_head else MIXES[self.name]
        found = re.search(r"\.(\d+)\..*\b(v|down)_proj\b", f"{next(iter(matrix.owners))}.{matrix.key}")
        if found and self.name.endswith("_M") and _takes_more_bits(int(found[1]), self.config.num_hidden_layers):
            return "Q6_K"
        shares_values = self.config.num_attention_heads >= 4 * self.config.num_key_value_heads
        return "Q5_K" if found and found[2] == "v" and self.name == "IQ4_XS" and shares_values else MIXES[self.name]


def _takes_more_bits(layer: int, layers: int) -> bool:
    """The first and the last eighth of the layers, and every third between them."""
    middle = range(layers // 8, 7 * layers // 8)
    return layer not in middle or layer in middle[2::3]
