// What a decode step does to a row where no matmul can take it along:
//   y = outer * (residual + cap(scale * n[order] * silu(gate)))        n = x, its RMS norm, or its LayerNorm
// Each part is optional. A team takes a row, an element at a time: the few rows are in the cache.
#include "../common/activations.hpp"
#include "../common/cap.hpp"
#include "../common/fused_norm.hpp"
#include "../common/reduce.hpp"

namespace rowwise {

constexpr int kColumns = 8;

struct Steps {
  int64_t token, row;

  static Steps of(const Tensor& x) { return {x.stride(-3), x.stride(-2)}; }
};

struct Shape {
  Steps x, gate, residual, y;
  Divisor rows;  // of a token
  float inverse_length, eps, gain_shift, scale, cap, outer;
  int32_t centers;
};

template <class T> struct Rowwise {
  static void run(Item item, const T* x, const T* gain, const T* bias, const int32_t* order, const T* gate,
                  const T* residual, T* y, Shape shape, Teams<kColumns> teams) {
    // A team past the last one reads that one's row, and writes nothing.
    const auto [token, row] = shape.rows.divide(std::min(teams.team(item), teams.count - 1));
    const auto start = [token = token, row = row](Steps steps) { return token * steps.token + row * steps.row; };
    x += start(shape.x);
    const auto mean_of = [&](auto function) {
      float sum[1] = {};
      teams.walk(item, 0, [&](const Cell& cell) {
        float values[kColumns];
        cell.each<kColumns>([&](int c) { values[c] = x[cell.column(c)]; });
        cell.each<kColumns>([&](int c) { sum[0] += function(values[c]); });
      });
      sum_team(item, sum);
      return sum[0] * shape.inverse_length;
    };

    float factor = 1, mean = 0;
#pragma nounroll
    for (int32_t first = 0; first < teams.columns; first += kColumns * teams.lanes) {
      // All loads start before any is used, and before the sums: their latency is most of the kernel's time.
      const Cell cell = teams.cell(item, 0, first);
      int32_t from[kColumns];
      T values[kColumns], gains[kColumns], biases[kColumns], gates[kColumns], residuals[kColumns];
      unrolled<kColumns>([&](int c) { from[c] = std::min(cell.column(c), teams.columns - 1); });
      const auto load = [&](T(&into)[kColumns], const T* source) {
        unrolled<kColumns>([&](int c) { into[c] = source[from[c]]; });
      };
      if (gate) load(gates, gate + start(shape.gate));
      if (residual) load(residuals, residual + start(shape.residual));
      if (order) unrolled<kColumns>([&](int c) { from[c] = std::min<uint32_t>(order[from[c]], teams.columns - 1); });
      load(values, x);
      if (gain) load(gains, gain);
      if (bias) load(biases, bias);

      if (first == 0 && shape.centers) mean = mean_of([](float value) { return value; });
      if (first == 0 && shape.eps >= 0) {
        factor = sycl::rsqrt(mean_of([&](float value) { return (value - mean) * (value - mean); }) + shape.eps);
      }
      float results[kColumns];
      const auto change = [&](auto function) {
        unrolled<kColumns>([&](int c) { results[c] = function(c, results[c]); });
      };
      unrolled<kColumns>([&](int c) { results[c] = (values[c] - mean) * factor; });
      if (gain) change([&](int c, float value) { return value * (gains[c] + shape.gain_shift); });
      if (bias) change([&](int c, float value) { return value + biases[c]; });
      if (gate) change([&](int c, float value) { return value * gates[c] * Silu::at<float, 1>(gates[c]).value; });
      change([&](int, float value) { return value * shape.scale; });
      if (shape.cap != 0) change([&](int, float value) { return soft_capped<1>(value, shape.cap); });
      if (residual) change([&](int c, float value) { return value + residuals[c]; });
      if (teams.team(item) < teams.count) {
        cell.each<kColumns>([&](int c) { y[start(shape.y) + cell.column(c)] = T(shape.outer * results[c]); });
      }
    }
  }
};

struct RowNorm {
  FusedNorm norm;
  bool centers;  // whether the row's mean is taken off first
  Tensor bias;
  XPU_OPS_FIELDS(norm, centers, bias);
};

struct Afterwards {
  Tensor order;  // a contiguous int32 permutation
  Tensor gate;
  double scale = 1, cap = 0;  // a cap of 0 is none
  Tensor residual;
  double outer = 1;
  XPU_OPS_FIELDS(order, gate, scale, cap, residual, outer);
};

// x, y, the gate and the residual are [tokens, rows, n].
void rowwise(Queue& queue, const Tensor& x, const Output& y, const RowNorm& norm, const Afterwards& after) {
  const Tensor &order = after.order, &gain = norm.norm.gain;
  if (order && (order.dtype != DType::Int32 || order.stride(-1) > 1)) {
    throw std::invalid_argument("expected a contiguous int32 order");
  }
  for (const Tensor* each : {static_cast<const Tensor*>(&y), &gain, &norm.bias, &after.gate, &after.residual}) {
    if (*each && (each->dtype != x.dtype || each->size(-1) != x.size(-1))) {
      throw std::invalid_argument("expected rows of one length and one dtype");
    }
  }
  if (x.elements() == 0) return;
  Shape shape{Steps::of(x), Steps::of(after.gate), Steps::of(after.residual), Steps::of(y), Divisor::of(x.size(-2))};
  shape.inverse_length = 1.0 / x.size(-1);
  shape.eps = norm.norm.eps;
  shape.gain_shift = norm.norm.shift;
  shape.scale = after.scale;
  shape.cap = after.cap;
  shape.outer = after.outer;
  shape.centers = norm.centers;
  const auto teams = Teams<kColumns>::of(queue, x.rows(), x.size(-1));
  with_float(x.dtype, [&](auto type) {
    using T = TYPE_OF(type);
    launch<Rowwise<T>>(queue, teams.grid(), x.as<const T>(), gain.as<const T>(), norm.bias.as<const T>(),
                       order.as<const int32_t>(), after.gate.as<const T>(), after.residual.as<const T>(), y.as<T>(),
                       shape, teams);
  });
}
XPU_OPS_EXPORT(rowwise);

}  // namespace rowwise
