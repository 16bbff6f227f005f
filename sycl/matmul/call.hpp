// A matmul, once it is checked.
#pragma once
#include "adapters.hpp"
#include "weights.hpp"

namespace matmul {

using Matrices = std::array<Weights, kMatrices>;

struct Call {
  Tensor x, gain, residual, y;
  Matrices matrices;
  Shape shape;
  AdapterShapes adapters;
};

// Gives each matrix its work-groups of `teams` teams, and returns how many there are.
inline uint32_t divide_among_groups(Shape& shape, uint32_t teams) {
  uint32_t groups = 0;
  for (int m = 0; m < kMatrices; ++m) {
    shape.first_group[m] = groups;
    groups += ceil_div(shape.outputs[m], Share<float>::count(shape) * teams);
  }
  return groups;
}

}  // namespace matmul
