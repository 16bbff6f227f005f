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
    const int32_t team = teams.team(item), token = shape.rows.divide(team).quotient;
    const int32_t row = team - token * shape.rows.value;
    const auto start = [&](Steps steps) { return token * steps.token + row * steps.row; };
    const auto each_column = [&](auto load, auto use) {
      if (team >= teams.count) return;
      teams.walk(item, team, [&](const Cell& cell) {
        float values[kColumns];
        cell.each<kColumns>([&](int c) { values[c] = load(cell.column(c)); });
        cell.each<kColumns>([&](int c) { use(cell.column(c), values[c]); });
      });
    };
    x += start(shape.x);
    const auto mean_of = [&](auto function) {
      float sum[1] = {};
      each_column([&](int32_t column) { return float(x[column]); },
                  [&](int32_t, float value) { sum[0] += function(value); });
      sum_team(item, sum);
      return sum[0] * shape.inverse_length;
    };
    float factor = 1, mean = 0;
    if (shape.centers) mean = mean_of([](float value) { return value; });
    if (shape.eps >= 0) {
      factor = sycl::rsqrt(mean_of([&](float value) { return (value - mean) * (value - mean); }) + shape.eps);
    }
    each_column(
        [&](int32_t column) {
          const int32_t from = order ? std::min<uint32_t>(order[column], teams.columns - 1) : column;
          float value = (x[from] - mean) * factor * (gain ? gain[from] + shape.gain_shift : 1.0f);
          if (bias) value += bias[from];
          if (gate) {
            const float z = gate[start(shape.gate) + column];
            value *= z * Silu::at<float, 1>(z).value;
          }
          value = soft_capped<1>(value * shape.scale, shape.cap);
          return shape.outer * (residual ? value + residual[start(shape.residual) + column] : value);
        },
        [&](int32_t column, float value) { y[start(shape.y) + column] = T(value); });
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
