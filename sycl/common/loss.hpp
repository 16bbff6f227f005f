// What the losses over two [rows, V] tensors share: ignored rows, and the reduction to one number.
#pragma once
#include "indices.hpp"
#include "reduce.hpp"

struct Labels {
  Indices indices;
  int64_t ignored;

  static Labels of(const Tensor& labels, int64_t ignore_index) { return {Indices::of(labels), ignore_index}; }
  bool keep(const void* labels, int32_t row) const { return !labels || indices.read(labels, row) != ignored; }
};

// A part of the loss, and the number of kept rows that began in it.
struct LossPart {
  float loss, rows;
};

constexpr int kParts = 8;  // that a work-item loads at once

// One work-group: loss = the sum of the parts / divisor, where divisor = max(1, per_row * kept rows).
template <class T> struct FinishLoss {
  static void run(Item item, const LossPart* parts, T* loss, float* divisor, float per_row, Teams<kParts> teams) {
    LongSum losses, rows;
    teams.walk(item, 0, [&](const Cell& cell) {
      LossPart batch[kParts] = {};
      cell.each<kParts>([&](int c) { batch[c] = parts[cell.column(c)]; });
      unrolled<kParts>([&](int c) { losses.add(batch[c].loss), rows.add(batch[c].rows); });
    });
    float totals[2] = {losses.total, rows.total};
    sum_team(item, totals);
    if (item.get_local_linear_id() != 0) return;
    const float by = sycl::fmax(1.0f, per_row * totals[1]);
    *loss = T(totals[0] / by);
    if (divisor) *divisor = by;
  }
};

template <class T>
void finish_loss(Queue& queue, const LossPart* parts, int32_t count, const Tensor& loss, const Tensor& divisor,
                 std::string_view reduction, int64_t length) {
  const auto teams = Teams<kParts>::of(queue, 1, count);
  const float per_row = reduction == "sum" ? 0 : reduction == "mean" ? length : 1;
  launch<FinishLoss<T>>(queue, teams.grid(), parts, loss.as<T>(), divisor.as<float>(), per_row, teams);
}

// Calls `body(p's type, q's type)`. The losses are symmetric, so kernels exist only for p.dtype <= q.dtype.
template <class Body> void with_ordered_floats(const Tensor& p, const Tensor& q, Body body) {
  with_float(p.dtype, [&](auto first) {
    with_float(q.dtype, [&](auto second) {
      if constexpr (kDTypeOf<TYPE_OF(first)> <= kDTypeOf<TYPE_OF(second)>) {
        body(first, second);
      } else {
        throw std::logic_error("the tensors are not ordered by dtype");
      }
    });
  });
}
