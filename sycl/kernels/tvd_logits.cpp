// Total variation distance between P = softmax(p) and Q = softmax(q), with neither of them stored.
// With s = g * sign(P - Q) / 2 for the incoming gradient g:
//   dp = P (s - sum(s P))        dq = -Q (s - sum(s Q))
//
// A team takes a row. The forward walks it twice, for the softmaxes and for the distance. It keeps six numbers for the
// row, with which the backward of a reduced loss walks it once.
#include <cfloat>

#include "../common/loss.hpp"

constexpr int kColumns = 4;

struct Softmax {
  float max, scale;

  float operator()(float logit) const { return sycl::exp(logit - max) * scale; }
};

struct RowStats {
  Softmax p, q;
  float signed_p, signed_q;  // sum(sign(P - Q) P) and sum(sign(P - Q) Q)
};

inline float with_sign_of(float difference, float value) {
  return difference > 0 ? value : difference < 0 ? -value : 0;
}

struct LogitsShape {
  Teams<kColumns> teams;
  Strides p, q, grad;
  Labels labels;
};

// One row of both tensors.
template <class P, class Q, int Width> struct Logits {
  const P* p;
  const Q* q;
  int32_t row;
  bool is_kept;

  Logits(Item item, const P* p_rows, const Q* q_rows, const void* labels, const LogitsShape& shape) {
    row = shape.teams.team(item);
    is_kept = row < shape.teams.count && shape.labels.keep(labels, row);
    p = p_rows + shape.p.offset(row);
    q = q_rows + shape.q.offset(row);
  }

  // Calls `body(cell, p's packs, q's packs)` for each span, unless the row is ignored.
  template <class Body> void walk(Item item, const LogitsShape& shape, Body body) const {
    if (!is_kept) return;
    shape.teams.walk(item, row, [&](const Cell& cell) {
      Pack<P, Width> a[kColumns];
      Pack<Q, Width> b[kColumns];
      load_cell(a, p, cell);
      load_cell(b, q, cell);
      body(cell, a, b);
    });
  }

  // Calls `body(offset in the row, P, Q)` for each of the work-item's packs.
  template <class Body> void walk(Item item, const LogitsShape& shape, const RowStats& stats, Body body) const {
    walk(item, shape, [&](const Cell& cell, const auto& a, const auto& b) {
      cell.each<kColumns>([&](int c) {
        body(cell.column(c) * Width, make_pack<float, Width>([&](int i) { return stats.p(a[c][i]); }),
             make_pack<float, Width>([&](int i) { return stats.q(b[c][i]); }));
      });
    });
  }

  // The row in a contiguous tensor, or null. An ignored row is zeroed here, as no walk visits it.
  template <class T> T* output(Item item, const LogitsShape& shape, T* rows) const {
    if (!rows || row >= shape.teams.count) return nullptr;
    T* const start = rows + int64_t(row) * shape.teams.columns * Width;
    if (!is_kept) {
      shape.teams.walk(item, row, [&](const Cell& cell) {
        store_cell<kColumns, Width>(start, cell, [](int, int) { return 0.0f; });
      });
    }
    return start;
  }
};

template <class P, class Q, int Width> struct TvdLogits {
  using Loss = Promoted<P, Q>;

  // Adds a span to a sum of exp(logit - max), as the maximum grows.
  template <class T>
  static void absorb(float& max, float& sum, const Pack<T, Width> (&logits)[kColumns], const Cell& cell) {
    float next = max, added = 0;
    cell.each<kColumns>([&](int c) { unrolled<Width>([&](int i) { next = sycl::fmax(next, logits[c][i]); }); });
    cell.each<kColumns>([&](int c) { unrolled<Width>([&](int i) { added += sycl::exp(logits[c][i] - next); }); });
    sum = sycl::fma(sum, sycl::exp(max - next), added);
    max = next;
  }

  static void run(Item item, const P* p, const Q* q, const void* labels, Loss* elements, LossPart* parts,
                  RowStats* kept_stats, LogitsShape shape) {
    const Logits<P, Q, Width> logits(item, p, q, labels, shape);
    float own[2] = {-FLT_MAX, -FLT_MAX}, sums[2] = {};  // finite, so that a logit of -inf gives 0 and not NaN
    logits.walk(item, shape, [&](const Cell& cell, const auto& a, const auto& b) {
      absorb(own[0], sums[0], a, cell);
      absorb(own[1], sums[1], b, cell);
    });
    float max[2] = {own[0], own[1]};
    reduce_team(item, max, [](float a, float b) { return sycl::fmax(a, b); });
    unrolled<2>([&](int side) { sums[side] *= sycl::exp(own[side] - max[side]); });
    sum_team(item, sums);
    RowStats stats{{max[0], 1 / sums[0]}, {max[1], 1 / sums[1]}, 0, 0};

    elements = logits.output(item, shape, elements);
    LongSum distance, signed_p;
    logits.walk(item, shape, stats, [&](int32_t at, const auto& a, const auto& b) {
      float pack_distance = 0, pack_signed = 0;
      unrolled<Width>([&](int i) {
        pack_distance += sycl::fabs(a[i] - b[i]);
        pack_signed += with_sign_of(a[i] - b[i], a[i]);
      });
      distance.add(pack_distance);
      signed_p.add(pack_signed);
      if (elements) make_pack<Loss, Width>([&](int i) { return 0.5f * sycl::fabs(a[i] - b[i]); }).store(elements + at);
    });
    float totals[2] = {distance.total, signed_p.total};
    sum_team(item, totals);
    if (item.get_local_id(1) != 0 || logits.row >= shape.teams.count) return;
    stats.signed_p = totals[1];
    stats.signed_q = totals[1] - totals[0];  // sign(P - Q) (P - Q) is the distance
    if (kept_stats) kept_stats[logits.row] = stats;
    if (parts) parts[logits.row] = {0.5f * totals[0], float(logits.is_kept)};
  }
};

// With a `divisor`, `grad` is one number. Either output may be null.
template <class P, class Q, int Width> struct TvdLogitsBackward {
  using Grad = Promoted<P, Q>;

  static void run(Item item, const Grad* grad, const float* divisor, const P* p, const Q* q, const void* labels,
                  const RowStats* kept_stats, P* p_grad, Q* q_grad, LogitsShape shape) {
    const Logits<P, Q, Width> logits(item, p, q, labels, shape);
    const RowStats stats = logits.is_kept ? kept_stats[logits.row] : RowStats{};
    const float uniform = divisor ? float(*grad) / *divisor * 0.5f : 0;
    const auto slopes = [&](int32_t at, const auto& a, const auto& b) {
      if (divisor) return make_pack<float, Width>([&](int i) { return with_sign_of(a[i] - b[i], uniform); });
      const auto g = Pack<Grad, Width>::load(grad + shape.grad.offset(logits.row) + at);
      return make_pack<float, Width>([&](int i) { return with_sign_of(a[i] - b[i], 0.5f * g[i]); });
    };

    float means[2] = {uniform * stats.signed_p, uniform * stats.signed_q};
    if (!divisor) {
      LongSum sums[2];
      logits.walk(item, shape, stats, [&](int32_t at, const auto& a, const auto& b) {
        const auto s = slopes(at, a, b);
        unrolled<Width>([&](int i) { sums[0].add(s[i] * a[i]), sums[1].add(s[i] * b[i]); });
      });
      means[0] = sums[0].total, means[1] = sums[1].total;
      sum_team(item, means);
    }

    p_grad = logits.output(item, shape, p_grad);
    q_grad = logits.output(item, shape, q_grad);
    logits.walk(item, shape, stats, [&](int32_t at, const auto& a, const auto& b) {
      const auto s = slopes(at, a, b);
      if (p_grad) make_pack<P, Width>([&](int i) { return a[i] * (s[i] - means[0]); }).store(p_grad + at);
      if (q_grad) make_pack<Q, Width>([&](int i) { return b[i] * (means[1] - s[i]); }).store(q_grad + at);
    });
  }
};

// Calls `body(p's type, q's type, width, shape)`.
template <class Body>
void with_logits(Queue& queue, const Tensor& p, const Tensor& q, const Tensor& grad, const Labels& labels, Body body) {
  const int32_t length = checked_count(p.size(-1), "elements in a row");
  with_ordered_floats(p, q, [&](auto p_type, auto q_type) {
    with_width<TYPE_OF(p_type), TYPE_OF(q_type)>(queue, length, {&p, &q, &grad}, [&](auto width) {
      LogitsShape shape{};
      shape.teams = Teams<kColumns>::of(queue, p.rows(), length / width);
      shape.p = Strides::of_rows(p);
      shape.q = Strides::of_rows(q);
      shape.grad = Strides::of_rows(grad);
      shape.labels = labels;
      body(p_type, q_type, width, shape);
    });
  });
}

// `stats` is fp32 [rows, 6]. It, `labels` and `divisor` may be None.
void tvd_logits(Queue& queue, const Tensor& p, const Tensor& q, const Tensor& labels, const Tensor& loss,
                const Tensor& stats, const Tensor& divisor, std::string_view reduction, int64_t ignore_index) {
  if (p.dtype > q.dtype) return tvd_logits(queue, q, p, labels, loss, stats, divisor, reduction, ignore_index);
  const bool is_reduced = reduction != "none";
  with_logits(queue, p, q, Tensor{}, Labels::of(labels, ignore_index),
              [&](auto p_type, auto q_type, auto width, const LogitsShape& shape) {
                using P = TYPE_OF(p_type);
                using Q = TYPE_OF(q_type);
                using Loss = Promoted<P, Q>;
                LossPart* const parts = is_reduced ? queue.scratch<LossPart>(shape.teams.count) : nullptr;
                launch<TvdLogits<P, Q, VALUE_OF(width)>>(
                    queue, shape.teams.grid(), p.as<const P>(), q.as<const Q>(), labels.as<const void>(),
                    is_reduced ? nullptr : loss.as<Loss>(), parts, stats.as<RowStats>(), shape);
                if (is_reduced)
                  finish_loss<Loss>(queue, parts, shape.teams.count, loss, divisor, reduction, p.size(-1));
              });
}
XPU_OPS_EXPORT(tvd_logits);

void tvd_logits_backward(Queue& queue, const Tensor& grad, const Tensor& p, const Tensor& q, const Tensor& labels,
                         const Tensor& stats, const Tensor& divisor, const Tensor& p_grad, const Tensor& q_grad,
                         int64_t ignore_index) {
  if (p.dtype > q.dtype)
    return tvd_logits_backward(queue, grad, q, p, labels, stats, divisor, q_grad, p_grad, ignore_index);
  with_logits(queue, p, q, divisor ? Tensor{} : grad, Labels::of(labels, ignore_index),
              [&](auto p_type, auto q_type, auto width, const LogitsShape& shape) {
                using P = TYPE_OF(p_type);
                using Q = TYPE_OF(q_type);
                launch<TvdLogitsBackward<P, Q, VALUE_OF(width)>>(
                    queue, shape.teams.grid(), grad.as<const Promoted<P, Q>>(), divisor.as<const float>(),
                    p.as<const P>(), q.as<const Q>(), labels.as<const void>(), stats.as<const RowStats>(),
                    p_grad.as<P>(), q_grad.as<Q>(), shape);
              });
}
XPU_OPS_EXPORT(tvd_logits_backward);
