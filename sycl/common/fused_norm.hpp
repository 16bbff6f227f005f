// An RMS norm that a kernel applies on its way. Python gives None for no norm.
#pragma once
#include "entry.hpp"

struct FusedNorm {
  Tensor gain;  // may be None. The norm multiplies by `gain + shift`.
  double eps = -1, shift = 0;
  XPU_OPS_FIELDS(gain, eps, shift);
};
