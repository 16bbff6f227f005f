// What a decode step does to a row where no product can take it along:
//   y = residual + cap(scale * n[order])        n = x, or its RMS norm
// Each part is optional. A team takes a row, an element at a time: the few rows are in the cache.
#include "../common/cap.hpp"
#include "../common/fused_norm.hpp"
#include "../common/reduce.hpp"

namespace rowwise {

constexpr int kColumns = 8;

struct Shape {
  int64_t x_step, residual_step, y_step;
  float inverse_length, eps, gain_shift, scale, cap;
};

template <class T> struct Rowwise {
  static void run(Item item, const T* x, const T* gain, const int32_t* order, const T* residual, T* y, Shape shape,
                  Teams<kColumns> teams) {
    const int32_t row = teams.team(item);
    const auto each_column = [&](auto load, auto use) {
      if (row >= teams.count) return;
      teams.walk(item, row, [&](const Cell& cell) {
        float values[kColumns];
        cell.each<kColumns>([&](int c) { values[c] = load(cell.column(c)); });
        cell.each<kColumns>([&](int c) { use(cell.column(c), values[c]); });
      });
    };
    x += row * shape.x_step;
    float factor = shape.scale;
    if (shape.eps >= 0) {
      float squares[1] = {};
      each_column([&](int32_t column) { return float(x[column]); },
                  [&](int32_t, float value) { squares[0] = sycl::fma(value, value, squares[0]); });
      sum_team(item, squares);
      factor *= sycl::rsqrt(squares[0] * shape.inverse_length + shape.eps);
    }
    each_column(
        [&](int32_t column) {
          const int32_t from = order ? std::min<uint32_t>(order[column], teams.columns - 1) : column;
          const float value =
              soft_capped<1>(x[from] * factor * (gain ? gain[from] + shape.gain_shift : 1.0f), shape.cap);
          return residual ? value + residual[row * shape.residual_step + column] : value;
        },
        [&](int32_t column, float value) { y[row * shape.y_step + column] = T(value); });
  }
};

// x, `residual` and y are [tokens, n]. `order` is a contiguous int32 permutation. A `cap` of 0 is none.
void rowwise(Queue& queue, const Tensor& x, const Output& y, const FusedNorm& norm, const Tensor& order, double scale,
             double cap, const Tensor& residual) {
  if (order && (order.dtype != DType::Int32 || order.stride(-1) > 1)) {
    throw std::invalid_argument("expected a contiguous int32 order");
  }
  Shape shape{};
  shape.x_step = x.stride(-2);
  shape.residual_step = residual.stride(-2);
  shape.y_step = y.stride(-2);
  shape.inverse_length = 1.0 / x.size(-1);
  shape.eps = norm.eps;
  shape.gain_shift = norm.shift;
  shape.scale = scale;
  shape.cap = cap;
  const auto teams = Teams<kColumns>::of(queue, x.size(-2), x.size(-1));
  with_float(x.dtype, [&](auto type) {
    using T = TYPE_OF(type);
    launch<Rowwise<T>>(queue, teams.grid(), x.as<const T>(), norm.gain.as<const T>(), order.as<const int32_t>(),
                       residual.as<const T>(), y.as<T>(), shape, teams);
  });
}
XPU_OPS_EXPORT(rowwise);

}  // namespace rowwise
