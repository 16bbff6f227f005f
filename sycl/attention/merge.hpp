// Joins the splits' softmaxes.
#pragma once
#include "problem.hpp"

namespace attention {

// A softmax over some of the splits, for one feature.
struct Merged {
  float sum = 0, peak = kLowest, total = 0;

  template <class T, int Count> void add(const Merged (&others)[Count]) {
    float highest = peak;
    unrolled<Count>([&](int i) { highest = sycl::fmax(highest, others[i].peak); });
    const float fade = exp_of_nonpositive<T, 1>(peak - highest);
    peak = highest, total *= fade, sum *= fade;
    unrolled<Count>([&](int i) {
      const float weight = exp_of_nonpositive<T, 1>(others[i].peak - peak);
      total = sycl::fma(weight, others[i].total, total), sum = sycl::fma(weight, others[i].sum, sum);
    });
  }
};

// A work-group takes kLanes features of a head. Each of its lines takes kBatch splits at a time.
template <class T> struct Merge {
  static constexpr int kLanes = 16, kMaxHeight = 16, kBatch = 9, kJoined = 5;

  static void run(Item item, const float* partials, const int32_t* slots, const int32_t* positions, const T* gate, T* y,
                  Shape shape, Divisor heads, Divisor across) {
    auto& lines = *sycl::ext::oneapi::group_local_memory_for_overwrite<float[3][kMaxHeight][kLanes]>(item.get_group());
    const int32_t lane = item.get_local_id(1), line = item.get_local_id(0), height = item.get_local_range(0);
    const auto by_feature = across.divide(group_number(item));
    const auto by_head = heads.divide(by_feature.quotient);
    const int32_t head_dim = shape.head_dim, step = head_dim + kStatistics;
    const int32_t start = by_feature.remainder * kLanes, at = std::min(start, head_dim - kLanes) + lane;
    const Token token(by_head.quotient, slots, positions, shape);
    T logit{};
    if (gate) logit = gate[shape.gate.offset(by_head.quotient, by_head.remainder) + at];
    const KvSplits::Span span = shape.splits.at(token.position);
    const int32_t used = uint32_t(span.end - 1 - span.begin) / uint32_t(span.length) + 1;
    partials += int64_t(by_feature.quotient) * shape.splits.count.value * step;
    Merged merged;
#pragma nounroll
    for (int32_t first = line * kBatch; first < used; first += height * kBatch) {
      Merged splits[kBatch];
      unrolled<kBatch>([&](int i) {
        const float* const partial = partials + std::min(first + i, used - 1) * step;
        const float counts = first + i < used;  // a factor, as a branch would make each load wait for the last
        splits[i] = {partial[at] * counts, partial[head_dim], partial[head_dim + 1] * counts};
      });
      merged.add<T>(splits);
    }
    if (used > kBatch && height > 1) {
      lines[0][line][lane] = merged.sum, lines[1][line][lane] = merged.peak, lines[2][line][lane] = merged.total;
      sycl::group_barrier(item.get_group());
      if (line != 0) return;
#pragma nounroll
      for (int32_t first = 1; first < height && first * kBatch < used; first += kJoined) {
        Merged others[kJoined];
        unrolled<kJoined>([&](int i) {
          const int32_t other = std::min(first + i, height - 1);
          const float counts = first + i < height;
          others[i] = {lines[0][other][lane] * counts, lines[1][other][lane], lines[2][other][lane] * counts};
        });
        merged.add<T>(others);
      }
    }
    if (line == 0 && at >= start)
      y[by_head.quotient * shape.y_step + by_head.remainder * head_dim + at] =
          output<T>(merged.sum, merged.total, gate ? float(logit) : -kNever);
  }
};

}  // namespace attention
