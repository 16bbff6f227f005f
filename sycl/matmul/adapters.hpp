// LoRA's second half: what an adapter adds to its matrix's outputs.
#pragma once
#include "problem.hpp"

namespace matmul {

constexpr int kMaxAdapterRank = 256;

// A rank of 0 is no adapter.
struct AdapterShape {
  int32_t rank, inputs_step;
  float scale;
  Flag is_fp32;  // its weights. Otherwise they have x's type.
};
struct AdapterShapes {
  AdapterShape of[kMatrices];
  Flag has_any;
};

// Nothing here is picked or read before the sums are done, so that a launch with no adapters pays no register for them.
struct Adapters {
  const uint8_t* weights[kMatrices];
  const float* inputs[kMatrices];
  const AdapterShapes& shapes;

  template <class T, int Width> float term(int32_t matrix, int32_t input, int32_t output) const {
    const auto pick = [&](auto first, auto second, auto third) {
      return matrix == 2 ? third : matrix == 1 ? second : first;
    };
    const auto field = [&](auto name) { return pick(shapes.of[0].*name, shapes.of[1].*name, shapes.of[2].*name); };
    const int32_t rank = field(&AdapterShape::rank);
    const float* const own_inputs = pick(inputs[0], inputs[1], inputs[2]) + input * field(&AdapterShape::inputs_step);
    const auto product = [&](auto type) {
      constexpr int kBatch = Width > 1 ? 16 : 1;  // of loads that are in flight together
      const auto* const row =
          reinterpret_cast<const TYPE_OF(type)*>(pick(weights[0], weights[1], weights[2])) + int64_t(output) * rank;
      float sum = 0;
      int32_t start = 0;
#pragma nounroll
      for (; start + kBatch <= rank; start += kBatch)
        unrolled<kBatch>([&](int i) { sum = sycl::fma(float((row + start)[i]), (own_inputs + start)[i], sum); });
#pragma unroll 4
      for (; start < rank; ++start) sum = sycl::fma(float(row[start]), own_inputs[start], sum);
      return sum;
    };
    const bool is_fp32 = sizeof(T) == 4 || field(&AdapterShape::is_fp32);
    return field(&AdapterShape::scale) * (is_fp32 ? product(Tag<float>{}) : product(Tag<T>{}));
  }
};

}  // namespace matmul
