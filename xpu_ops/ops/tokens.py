"""The record that tells a decode kernel whose tokens it has. sycl/common/tokens.hpp describes its fields."""

from typing import NamedTuple

from torch import Tensor


class Tokens(NamedTuple):
    slots: Tensor
    positions: Tensor
    has_runs: bool = False
