// From the work-items' sums to y.
#pragma once
#include "../common/activations.hpp"
#include "../common/cap.hpp"
#include "adapters.hpp"

namespace matmul {

constexpr int kQuad = 4;       // lanes that every sub-group has
constexpr int kMaxParts = 32;  // sub-groups in a work-group

// A work-item's sub-group within its work-group, and its place in that.
struct Part {
  int32_t number, place, in_team, in_group;

  explicit Part(Item item) {
    const uint32_t size = item.get_sub_group().get_max_local_range()[0], bits = sycl::ctz(size);
    in_team = item.get_local_range(1) >> bits;
    in_group = in_team * item.get_local_range(0);
    number = item.get_local_id(0) * in_team + (item.get_local_id(1) >> bits);
    place = item.get_local_id(1) & (size - 1);
  }
};

// Sums each value over the sub-group, and calls `keep(v, sum)` for value v in one lane. In the first two rounds a lane
// hands half of its values to its neighbour, which leaves a quarter of the shuffles.
template <int Count, class Keep> void fold(Item item, const Part& part, float (&values)[Count], Keep keep) {
  static_assert(Count % kQuad == 0);
  const sycl::sub_group sub_group = item.get_sub_group();
  unrolled<2>([&](int round) {
    const bool is_upper = part.place >> round & 1;
    unrolled<Count / 2>([&](int v) {
      if (v >= Count / 2 >> round) return;
      const float lower = values[2 * v], upper = values[2 * v + 1];
      const float other = sycl::permute_group_by_xor(sub_group, is_upper ? lower : upper, 1 << round);
      values[v] = (is_upper ? upper : lower) + other;
    });
  });
  unrolled<4>([&](int round) {
    if (uint32_t(kQuad) << round >= sub_group.get_max_local_range()[0]) return;
    unrolled<Count / kQuad>(
        [&](int v) { values[v] += sycl::permute_group_by_xor(sub_group, values[v], kQuad << round); });
  });
  if (part.place < kQuad) unrolled<Count / kQuad>([&](int v) { keep(v * kQuad + part.place, values[v]); });
}

template <class T, int Width> float activated(float x, Activation activation) {
  if (activation == Activation::None) return x;
  if (activation == Activation::Silu) return x * Silu::at<T, Width>(x).value;
  return x * (activation == Activation::Gelu ? Gelu::at<T, Width>(x) : GeluTanh::at<T, Width>(x)).value;
}

// One of a team's outputs for one row of x. It reads what it adds early, so that those loads hide behind the weights'.
template <class T> struct Result {
  int32_t input, number, output;
  float biases[2] = {}, residual = 0;
  bool exists;

  Result(int32_t input, int32_t number, const Share<T>& share, const T* residuals, const Shape& shape)
      : input(input), number(number), output(share.first_output + number) {
    exists = input < shape.inputs && number < share.count(shape) && output < share.outputs;
    if (!exists) return;
    unrolled<2>([&](int half) {
      if (share.halves[half].bias) biases[half] = share.halves[half].bias[output];
    });
    if (residuals) residual = residuals[input * shape.residual_step + share.y_start + output];
  }

  // `sums[part][place(half, row)]` are the sub-groups' products, and `sums[part][squares]` their sums of squares of x.
  // A team's sub-groups share each product. So they do the squares if `teams_square`; else all the work-group's do.
  template <int Width, class Sums, class Place>
  void store(T* y, const Sums& sums, Place place, int32_t squares, bool teams_square, const Part& part, int32_t line,
             const Share<T>& share, const Adapters& adapters, const Shape& shape) const {
    if (!exists) return;
    const auto total = [&](int32_t first, int32_t count, int32_t at) {
      float sum = sums[first][at];
      if constexpr (Width > 1) {
#pragma nounroll
        for (int32_t other = 1; other < count; ++other) sum += sums[first + other][at];
      }
      return sum;
    };
    const float factor =
        shape.is_normed
            ? sycl::rsqrt(total(0, teams_square ? part.in_team : part.in_group, squares) * shape.inverse_length +
                          shape.eps)
            : 1.0f;
    const auto product = [&](bool is_up) {
      const bool half = is_up || number >= shape.half_rows;
      const int32_t row = output - (half ? share.first_rows[1] : share.first_rows[0]);
      return total(line * part.in_team, part.in_team, place(half, row));
    };
    finish<Width>(y, product, factor, share, adapters, shape);
  }

  // `factor * product(is_up)` is the product with the output's row of W, or of U.
  template <int Width, class Product>
  void finish(T* y, Product product, float factor, const Share<T>& share, const Adapters& adapters,
              const Shape& shape) const {
    float added[2] = {biases[0], biases[1]};
    if (adapters.shapes.has_any) {
      const int32_t matrix =
          (share.y_start >= shape.outputs[0]) + (share.y_start >= shape.outputs[0] + shape.outputs[1]);
#pragma nounroll
      for (int32_t half = 0; half <= shape.is_gated; ++half) {
        const float term = adapters.term<T, Width>(matrix + half, input, output);
        added[0] += half ? 0 : term, added[1] += half ? term : 0;
      }
    }
    float value = activated<T, Width>(sycl::fma(product(false), factor, added[0]), shape.activation);
    if (shape.is_gated) value *= sycl::fma(product(true), factor, added[1]);
    value = soft_capped<Width>(value * shape.scale, shape.cap);
    y[input * shape.y_step + share.y_start + output] = T(value + residual);
  }
};

}  // namespace matmul
