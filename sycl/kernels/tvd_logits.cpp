// Total variation distance between P = softmax(p / T) and Q = softmax(q / T), with neither of them stored.
// With s = g * sign(P - Q) / (2 T) for the incoming gradient g:
//   dp = P (s - sum(s P))        dq = -Q (s - sum(s Q))
//
// A team takes a row. The forward walks it twice, for the softmaxes and for the distance. It keeps six numbers for the
// row, with which the backward of a reduced loss walks it once.
#include <cfloat>

#include "../common/exp.hpp"
#include "../common/loss.hpp"

namespace tvd_logits {

// A row's probabilities are exp((logit - max) / T) * scale.
struct Softmax {
  float max, scale;
};

struct RowStats {
  Softmax p, q;
  float signed_p, signed_q;  // sum(sign(P - Q) P) and sum(sign(P - Q) Q)
};

// Selects and does not multiply, so that a NaN that is not wanted leaves no trace.
inline float with_sign_of(float difference, float value) {
  return difference > 0 ? value : difference < 0 ? -value : 0;
}

template <class P, class Q> struct LogitsShape {
  static constexpr int kColumns = sizeof(P) == sizeof(Q) ? 4 : 2;  // 8 floats to a pack would spill with 4
  Teams<kColumns> teams;
  Strides p, q, grad;
  Labels labels;
  float inverse_temperature;
};

// One row of both tensors.
template <class P, class Q, class Width> struct Logits {
  static constexpr int kWidth = Width::value;
  using Shape = LogitsShape<P, Q>;
  static constexpr int kColumns = Shape::kColumns;
  const P* p;
  const Q* q;
  int32_t row;
  bool is_kept;
  float inverse_temperature;

  Logits(Item item, const P* p_rows, const Q* q_rows, const void* labels, const Shape& shape) {
    row = shape.teams.team(item);
    inverse_temperature = shape.inverse_temperature;
    is_kept = row < shape.teams.count && shape.labels.keep(labels, row);
    p = p_rows + shape.p.offset(row);
    q = q_rows + shape.q.offset(row);
  }

  // Calls `body(cell, p's packs, q's packs)` for each span, unless the row is ignored. Past the row's end the logits
  // are -inf, which adds nothing to any sum.
  template <class Body> void walk(Item item, const Shape& shape, Body body) const {
    if (!is_kept) return;
    shape.teams.walk(item, row, Width{}, [&](const Cell& cell) {
      Pack<P, kWidth> a[kColumns];
      Pack<Q, kWidth> b[kColumns];
      const auto none = [](int) { return -std::numeric_limits<float>::infinity(); };
      unrolled<kColumns>([&](int c) { a[c] = a[c].of(none), b[c] = b[c].of(none); });
      load_cell(a, p, cell);
      load_cell(b, q, cell);
      body(cell, a, b);
    });
  }

  // exp(x / T)
  float exp(float x) const { return exp_of_nonpositive<Promoted<P, Q>, kWidth>(x, inverse_temperature); }

  template <class T> Pack<float, kWidth> softmax(const Pack<T, kWidth>& logits, const Softmax& row) const {
    return Pack<float, kWidth>::of([&](int i) { return exp(logits[i] - row.max) * row.scale; });
  }

  // The row in a contiguous tensor, or null. An ignored row is zeroed here, as no walk visits it.
  template <class T> T* output(Item item, const Shape& shape, T* rows) const {
    if (!rows || row >= shape.teams.count) return nullptr;
    T* const start = rows + int64_t(row) * shape.teams.columns * kWidth;
    if (!is_kept) {
      shape.teams.walk(item, row, [&](const Cell& cell) {
        store_cell<kColumns, kWidth>(start, cell, [](int, int) { return 0.0f; });
      });
    }
    return start;
  }
};

template <class P, class Q, class Width> struct TvdLogits {
  static constexpr int kWidth = Width::value;
  using Loss = Promoted<P, Q>;
  using Row = Logits<P, Q, Width>;
  static constexpr int kColumns = Row::kColumns;

  // Adds a span to a sum of exp(logit - max), as the maximum grows.
  template <class T>
  static void absorb(const Row& row, float& max, float& sum, const Pack<T, kWidth> (&logits)[kColumns]) {
    float next = max, added = 0;
    unrolled<kColumns>([&](int c) { unrolled<kWidth>([&](int i) { next = sycl::fmax(next, logits[c][i]); }); });
    unrolled<kColumns>([&](int c) { unrolled<kWidth>([&](int i) { added += row.exp(logits[c][i] - next); }); });
    sum = sycl::fma(sum, row.exp(max - next), added);
    max = next;
  }

  static void run(Item item, const P* p, const Q* q, const void* labels, Loss* elements, Loss* row_losses,
                  LossPart* parts, RowStats* kept_stats, LogitsShape<P, Q> shape) {
    const Logits<P, Q, Width> logits(item, p, q, labels, shape);
    float own[2] = {-FLT_MAX, -FLT_MAX}, sums[2] = {};  // finite, so that a logit of -inf gives 0 and not NaN
    logits.walk(item, shape, [&](const Cell&, const auto& a, const auto& b) {
      absorb(logits, own[0], sums[0], a);
      absorb(logits, own[1], sums[1], b);
    });
    float max[2] = {own[0], own[1]};
    reduce_team(item, max, [](float a, float b) { return sycl::fmax(a, b); });
    unrolled<2>([&](int side) { sums[side] *= logits.exp(own[side] - max[side]); });
    sum_team(item, sums);
    RowStats stats{{max[0], 1 / sums[0]}, {max[1], 1 / sums[1]}, 0, 0};

    elements = logits.output(item, shape, elements);
    LongSum running[3];
    logits.walk(item, shape, [&](const Cell& cell, const auto& p_logits, const auto& q_logits) {
      Pack<Loss, kWidth> halves[kColumns];
      float span[3] = {};
      unrolled<kColumns>([&](int c) {
        const auto a = logits.softmax(p_logits[c], stats.p), b = logits.softmax(q_logits[c], stats.q);
        if (elements) halves[c] = halves[c].of([&](int i) { return 0.5f * sycl::fabs(a[i] - b[i]); });
        unrolled<kWidth>([&](int i) {
          const float sign = with_sign_of(a[i] - b[i], 1);
          span[0] += sycl::fabs(a[i] - b[i]);
          span[1] = sycl::fma(sign, a[i], span[1]);
          span[2] = sycl::fma(sign, b[i], span[2]);
        });
      });
      unrolled<3>([&](int i) { running[i].add(span[i]); });
      if (elements) store_cell(elements, cell, halves);
    });
    float totals[3] = {running[0].total, running[1].total, running[2].total};
    sum_team(item, totals);
    if (item.get_local_id(1) != 0 || logits.row >= shape.teams.count) return;
    stats.signed_p = totals[1];
    stats.signed_q = totals[2];
    if (kept_stats) kept_stats[logits.row] = stats;
    if (row_losses) row_losses[logits.row] = Loss(0.5f * totals[0]);
    if (parts) parts[logits.row] = {0.5f * totals[0], float(logits.is_kept)};
  }
};

// For a reduced loss `grad` has one number for a row. `divisor` and either output may be null.
template <class P, class Q, class Width, bool IsReduced> struct TvdLogitsBackward {
  static constexpr int kWidth = Width::value;
  using Grad = Promoted<P, Q>;
  using Row = Logits<P, Q, Width>;
  static constexpr int kColumns = Row::kColumns;

  static void run(Item item, const Grad* grad, const float* divisor, const P* p, const Q* q, const void* labels,
                  const RowStats* kept_stats, P* p_grad, Q* q_grad, LogitsShape<P, Q> shape) {
    const Row logits(item, p, q, labels, shape);
    const RowStats stats = logits.is_kept ? kept_stats[logits.row] : RowStats{};
    grad += shape.grad.offset(logits.row);
    const float half = 0.5f * shape.inverse_temperature;
    const float uniform = IsReduced && logits.is_kept ? quotient(*grad, divisor ? *divisor : 1) * half : 0;
    // Calls `body(c, P, Q, s)` for each of the work-item's columns in a span.
    const auto each = [&](const Cell& cell, const auto& p_logits, const auto& q_logits, auto body) {
      cell.each<kColumns>([&](int c) {
        const auto a = logits.softmax(p_logits[c], stats.p), b = logits.softmax(q_logits[c], stats.q);
        const auto g = IsReduced ? Pack<Grad, kWidth>{} : Pack<Grad, kWidth>::load(grad + cell.column(c) * kWidth);
        body(c, a, b, [&](int i) { return with_sign_of(a[i] - b[i], IsReduced ? uniform : half * g[i]); });
      });
    };

    float means[2] = {uniform * stats.signed_p, uniform * stats.signed_q};
    if constexpr (!IsReduced) {
      LongSum running[2];
      logits.walk(item, shape, [&](const Cell& cell, const auto& p_logits, const auto& q_logits) {
        float span[2] = {};
        each(cell, p_logits, q_logits, [&](int, const auto& a, const auto& b, auto s) {
          unrolled<kWidth>(
              [&](int i) { span[0] = sycl::fma(s(i), a[i], span[0]), span[1] = sycl::fma(s(i), b[i], span[1]); });
        });
        unrolled<2>([&](int i) { running[i].add(span[i]); });
      });
      unrolled<2>([&](int i) { means[i] = running[i].total; });
      sum_team(item, means);
    }

    p_grad = logits.output(item, shape, p_grad);
    q_grad = logits.output(item, shape, q_grad);
    logits.walk(item, shape, [&](const Cell& cell, const auto& p_logits, const auto& q_logits) {
      Pack<P, kWidth> dp[kColumns];
      Pack<Q, kWidth> dq[kColumns];
      each(cell, p_logits, q_logits, [&](int c, const auto& a, const auto& b, auto s) {
        dp[c] = dp[c].of([&](int i) { return a[i] * (s(i) - means[0]); });
        dq[c] = dq[c].of([&](int i) { return b[i] * (means[1] - s(i)); });
      });
      if (p_grad) store_cell(p_grad, cell, dp);
      if (q_grad) store_cell(q_grad, cell, dq);
    });
  }
};

// Calls `body(p's type, q's type, width, shape)`. `elements` is the gradient of an unreduced loss, or None.
template <class Body>
void with_logits(Queue& queue, const Tensor& p, const Tensor& q, const Tensor& elements, const Labels& labels,
                 double temperature, Body body) {
  const int32_t length = checked_count(p.size(-1), "elements in a row");
  with_ordered_floats(p, q, [&](auto p_type, auto q_type) {
    with_width<TYPE_OF(p_type), TYPE_OF(q_type)>(queue, length, {&p, &q, &elements}, [&](auto width) {
      LogitsShape<TYPE_OF(p_type), TYPE_OF(q_type)> shape{};
      shape.teams = shape.teams.of(queue, p.rows(), length / width);
      shape.p = Strides::of_rows(p);
      shape.q = Strides::of_rows(q);
      shape.labels = labels;
      shape.inverse_temperature = 1 / temperature;
      body(p_type, q_type, width, shape);
    });
  });
}

// `stats` is fp32 [rows, 6]. It, `labels` and `divisor` may be None.
void tvd_logits(Queue& queue, const Tensor& p, const Tensor& q, const Tensor& labels, const Output& loss,
                const Output& stats, const Output& divisor, std::string_view reduction, int64_t ignore_index,
                double temperature) {
  if (p.dtype > q.dtype)
    return tvd_logits(queue, q, p, labels, loss, stats, divisor, reduction, ignore_index, temperature);
  const auto start = [&](auto p_type, auto q_type, auto width, const auto& shape) {
    using P = TYPE_OF(p_type);
    using Q = TYPE_OF(q_type);
    const auto out = LossOutputs<Promoted<P, Q>>::of(queue, loss, reduction, shape.teams.count);
    launch<TvdLogits<P, Q, decltype(width)>>(queue, shape.teams.grid(), p.as<const P>(), q.as<const Q>(),
                                             labels.as<const void>(), out.elements, out.rows, out.parts,
                                             stats.as<RowStats>(), shape);
    if (is_one_number(reduction))
      finish_loss(queue, out.parts, shape.teams.count, loss, divisor, reduction, p.size(-1));
  };
  with_logits(queue, p, q, Tensor{}, Labels::of(labels, ignore_index), temperature, start);
}
XPU_OPS_EXPORT(tvd_logits);

// If `is_reduced`, `grad` is one number or [..., 1]. Otherwise it has p's shape.
void tvd_logits_backward(Queue& queue, const Tensor& grad, const Tensor& p, const Tensor& q, const Tensor& labels,
                         const Tensor& stats, const Tensor& divisor, const Output& p_grad, const Output& q_grad,
                         bool is_reduced, int64_t ignore_index, double temperature) {
  if (p.dtype > q.dtype) {
    return tvd_logits_backward(queue, grad, q, p, labels, stats, divisor, q_grad, p_grad, is_reduced, ignore_index,
                               temperature);
  }
  const auto start = [&](auto p_type, auto q_type, auto width, auto shape) {
    using P = TYPE_OF(p_type);
    using Q = TYPE_OF(q_type);
    shape.grad = Strides::of_rows(grad);
    const auto start_kernel = [&](auto reduced) {
      launch<TvdLogitsBackward<P, Q, decltype(width), VALUE_OF(reduced)>>(
          queue, shape.teams.grid(), grad.as<const Promoted<P, Q>>(), divisor.as<const float>(), p.as<const P>(),
          q.as<const Q>(), labels.as<const void>(), stats.as<const RowStats>(), p_grad.as<P>(), q_grad.as<Q>(), shape);
    };
    is_reduced ? start_kernel(std::true_type{}) : start_kernel(std::false_type{});
  };
  with_logits(queue, p, q, is_reduced ? Tensor{} : grad, Labels::of(labels, ignore_index), temperature, start);
}
XPU_OPS_EXPORT(tvd_logits_backward);

XPU_OPS_CONSTANT(TVD_ROW_STATS, sizeof(RowStats) / sizeof(float));

}  // namespace tvd_logits
