// RMSNorm, with an optional residual added first:  n = x / sqrt(mean(x^2) + eps),  y = n * (shift + weight).
// The backward recomputes the mean, which costs no memory traffic, so the forward saves nothing:
//   dx = (g w - n mean(g w n)) / sqrt(mean(x^2) + eps)        dweight = sum over rows of g n
//
// A team takes a row. One that fits in a span is read once; a longer one again, from the cache.
#include "../common/reduce.hpp"

constexpr int kColumns = 4;

struct NormShape {
  Teams<kColumns> teams;
  Strides x, residual, grad;  // in the backward, `residual` is that of the gradient of x + residual
  int32_t rows, rows_per_team;
  float length, eps, shift;
  bool round_first;  // n is rounded to x's type before it is multiplied

  float inverse_root(float sum_of_squares) const { return 1 / sycl::sqrt(sum_of_squares / length + eps); }
};

// shift + weight, for a work-item's column c. Without a weight it is 1.
template <class Weight, int Width> Pack<float, Width> gains(const Weight* weight, float shift, int32_t column) {
  if (!weight) return make_pack<float, Width>([](int) { return 1.0f; });
  const auto stored = Pack<Weight, Width>::load(weight + column * Width);
  return make_pack<float, Width>([&](int i) { return stored[i] + shift; });
}

template <class T, class Weight, class Y, int Width> struct RmsNorm {
  static void run(Item item, const T* x, const T* residual, const Weight* weight, Y* y, T* sum, NormShape shape) {
    const int32_t row = shape.teams.team(item);
    const bool is_live = row < shape.rows;
    Pack<T, Width> held[kColumns];
    float squares[1] = {};
    if (is_live) {
      x += shape.x.offset(row);
      shape.teams.walk(item, row, [&](const Cell& cell) {
        load_cell(held, x, cell);
        if (residual) {
          Pack<T, Width> added[kColumns];
          load_cell(added, residual + shape.residual.offset(row), cell);
          cell.each<kColumns>([&](int c) {
            held[c] = make_pack<T, Width>([&](int i) { return held[c][i] + added[c][i]; });
            held[c].store(sum + cell.row_start(Width) + cell.column(c) * Width);
          });
        }
        float span = 0;
        cell.each<kColumns>(
            [&](int c) { unrolled<Width>([&](int i) { span = sycl::fma(held[c][i], held[c][i], span); }); });
        squares[0] += span;
      });
    }
    sum_team(item, squares);
    if (!is_live) return;

    const float scale = shape.inverse_root(squares[0]);
    shape.teams.walk(item, row, [&](const Cell& cell) {
      if (!shape.teams.is_one_span()) load_cell(held, residual ? sum + cell.row_start(Width) : x, cell);
      cell.each<kColumns>([&](int c) {
        const auto gain = gains<Weight, Width>(weight, shape.shift, cell.column(c));
        make_pack<Y, Width>([&](int i) {
          const float normed = held[c][i] * scale;
          return (shape.round_first ? float(T(normed)) : normed) * gain[i];
        }).store(y + cell.row_start(Width) + cell.column(c) * Width);
      });
    });
  }
};

// A team takes rows_per_team rows in turn, and sums their share of the weight's gradient into its row of `shares`.
template <class T, class Weight, class Y, int Width> struct RmsNormBackward {
  static void run(Item item, const Y* grad, const T* sum_grad, const T* x, const Weight* weight, T* x_grad,
                  float* shares, NormShape shape) {
    const int32_t team = shape.teams.team(item);
    const bool is_one_span = shape.teams.is_one_span();
    Pack<T, Width> held[kColumns];
    Pack<Y, Width> g[kColumns];
    Pack<float, Width> share[kColumns] = {};
    for (int32_t turn = 0; turn < shape.rows_per_team; ++turn) {
      const int32_t row = team * shape.rows_per_team + turn;
      const auto load = [&](const Cell& cell) {
        load_cell(held, x + shape.x.offset(row), cell);
        load_cell(g, grad + shape.grad.offset(row), cell);
      };
      float sums[2] = {};  // of x^2, and of g w x
      if (row < shape.rows) {
        shape.teams.walk(item, row, [&](const Cell& cell) {
          load(cell);
          float squares = 0, products = 0;
          cell.each<kColumns>([&](int c) {
            const auto gain = gains<Weight, Width>(weight, shape.shift, cell.column(c));
            unrolled<Width>([&](int i) {
              squares = sycl::fma(held[c][i], held[c][i], squares);
              products = sycl::fma(g[c][i] * gain[i], held[c][i], products);
            });
          });
          sums[0] += squares, sums[1] += products;
        });
      }
      sum_team(item, sums);
      if (row >= shape.rows) continue;

      const float scale = shape.inverse_root(sums[0]), mean = sums[1] * scale / shape.length;
      const bool is_last = turn + 1 == shape.rows_per_team || row + 1 == shape.rows;
      shape.teams.walk(item, row, [&](const Cell& cell) {
        if (!is_one_span) load(cell);
        cell.each<kColumns>([&](int c) {
          const int32_t at = cell.column(c) * Width;
          const auto gain = gains<Weight, Width>(weight, shape.shift, cell.column(c));
          Pack<T, Width> added{};
          if (sum_grad) added = added.load(sum_grad + shape.residual.offset(row) + at);
          make_pack<T, Width>([&](int i) {
            return sycl::fma(sycl::fma(held[c][i] * scale, -mean, g[c][i] * gain[i]), scale, added[i]);
          }).store(x_grad + cell.row_start(Width) + at);
          if (!shares) return;
          float* const stored = shares + int64_t(team) * cell.end * Width + at;
          if (!is_one_span) share[c] = turn ? share[c].load(stored) : Pack<float, Width>{};
          share[c] =
              make_pack<float, Width>([&](int i) { return sycl::fma(g[c][i], held[c][i] * scale, share[c][i]); });
          if (!is_one_span || is_last) share[c].store(stored);
        });
      });
    }
  }
};

// Sums the teams' shares. A work-group takes kLanes columns, and each of its lines every height-th share.
template <class Weight> struct SumShares {
  static constexpr int kLanes = 16, kMaxHeight = kMaxGroup / kLanes;

  static void run(Item item, const float* shares, Weight* weight_grad, int32_t count, int32_t length) {
    auto& lines = *sycl::ext::oneapi::group_local_memory_for_overwrite<float[kMaxHeight][kLanes]>(item.get_group());
    const int32_t line = item.get_local_id(0), height = item.get_local_range(0), lane = item.get_local_id(1);
    const int32_t column = item.get_group(1) * kLanes + lane;
    LongSum sum;
    for (int32_t first = line; column < length && first < count; first += kColumns * height) {
      float batch[kColumns] = {};
      const Cell cell{column, first, height, count};
      cell.each<kColumns>([&](int c) { batch[c] = shares[int64_t(cell.column(c)) * length + column]; });
      unrolled<kColumns>([&](int c) { sum.add(batch[c]); });
    }
    lines[line][lane] = sum.total;
    sycl::group_barrier(item.get_group());
    if (line != 0 || column >= length) return;
    for (int32_t other = 1; other < height; ++other) sum.add(lines[other][lane]);
    weight_grad[column] = Weight(sum.total);
  }
};

// Calls `body(x's type, weight's type, y's type, width, shape)`. Only an fp32 weight can widen y.
template <class Body>
void with_norm(Queue& queue, const Tensor& x, const Tensor& residual, const Tensor& weight, const Tensor& y, double eps,
               std::string_view form, Body body) {
  NormShape shape{};
  shape.x = Strides::of_rows(x);
  shape.residual = Strides::of_rows(residual);
  shape.length = checked_count(x.size(-1), "elements in a row");
  shape.rows = checked_count(x.rows(), "rows");
  shape.eps = eps;
  shape.shift = form == "gemma" ? 1.0f : -0.0f;  // adding -0 changes nothing, not even a zero's sign
  shape.round_first = form == "llama";
  with_float(x.dtype, [&](auto type) {
    using T = TYPE_OF(type);
    with_same_or_fp32<T>(weight ? weight.dtype : x.dtype, [&](auto weight_type) {
      with_type<T, TYPE_OF(weight_type)>(y.dtype, [&](auto y_type) {
        with_width<T>(queue, x.size(-1), {&x, &residual, &weight, &y}, [&](auto width) {
          shape.teams = Teams<kColumns>::of(queue, shape.rows, x.size(-1) / width);
          body(type, weight_type, y_type, width, shape);
        });
      });
    });
  });
}

// `residual` and `sum` are both given or both None. `weight` may be None.
void rms_norm(Queue& queue, const Tensor& x, const Tensor& residual, const Tensor& weight, const Tensor& y,
              const Tensor& sum, double eps, std::string_view form) {
  if (x.size(-1) == 0) return;
  with_norm(queue, x, residual, weight, y, eps, form,
            [&](auto type, auto weight_type, auto y_type, auto width, NormShape shape) {
              using T = TYPE_OF(type);
              using Weight = TYPE_OF(weight_type);
              using Y = TYPE_OF(y_type);
              launch<RmsNorm<T, Weight, Y, VALUE_OF(width)>>(queue, shape.teams.grid(), x.as<const T>(),
                                                             residual.as<const T>(), weight.as<const Weight>(),
                                                             y.as<Y>(), sum.as<T>(), shape);
            });
}
XPU_OPS_EXPORT(rms_norm);

// `x` is what was normalised: the sum, if there was a residual. `sum_grad`, `weight` and `weight_grad` may be None.
void rms_norm_backward(Queue& queue, const Tensor& grad, const Tensor& sum_grad, const Tensor& x, const Tensor& weight,
                       const Tensor& x_grad, const Tensor& weight_grad, double eps, std::string_view form) {
  if (x.size(-1) == 0) return;
  with_norm(queue, x, sum_grad, weight, grad, eps, form,
            [&](auto type, auto weight_type, auto y_type, auto width, NormShape shape) {
              using T = TYPE_OF(type);
              using Weight = TYPE_OF(weight_type);
              using Y = TYPE_OF(y_type);
              // The kernel's registers let about a quarter of the device's work-items run at once: that many teams make
              // one wave and few shares. Past 32 rows to a team, rounding errors would pile up in a share.
              const int32_t length = x.size(-1),
                            wave = std::max<int32_t>(1, queue.device.resident_items / 4 / shape.teams.lanes);
              shape.rows_per_team = weight_grad ? std::clamp(ceil_div(shape.rows, wave), 1, 32) : 1;
              shape.teams.count = ceil_div(shape.rows, shape.rows_per_team);
              shape.grad = Strides::of_rows(grad);
              float* const shares = weight_grad ? queue.scratch<float>(int64_t(shape.teams.count) * length) : nullptr;
              launch<RmsNormBackward<T, Weight, Y, VALUE_OF(width)>>(
                  queue, shape.teams.grid(), grad.as<const Y>(), sum_grad.as<const T>(), x.as<const T>(),
                  weight.as<const Weight>(), x_grad.as<T>(), shares, shape);
              if (!weight_grad) return;
              using Sum = SumShares<Weight>;
              const uint32_t height =
                  queue.device.is_gpu ? std::min(kMaxGroup, queue.device.max_group) / Sum::kLanes : 1;
              launch<Sum>(queue, {uint32_t(ceil_div(length, Sum::kLanes)), height, Sum::kLanes},
                          static_cast<const float*>(shares), weight_grad.as<Weight>(), shape.teams.count, length);
            });
}
XPU_OPS_EXPORT(rms_norm_backward);
