// Joins the splits' softmaxes.
#pragma once
#include "problem.hpp"

namespace attention {

// A work-group takes kLanes features of a head. Each of its lines takes kBatch splits at a time.
template <class T> struct Merge {
  static constexpr int kLanes = 16, kMaxHeight = 16, kBatch = 9;

  struct Lines {
    float sums[kMaxHeight][kLanes], peaks[kMaxHeight][kLanes], totals[kMaxHeight][kLanes];
  };

  // A softmax over some of the splits, for one feature.
  struct Softmax {
    float sum = 0, peak = kLowest, total = 0;

    void raise(float highest) {
      const float fade = exp_of_nonpositive<T, 1>(peak - highest);
      peak = highest, total *= fade, sum *= fade;
    }

    void add(const Softmax (&others)[kBatch]) {
      float highest = peak;
      unrolled<kBatch>([&](int i) { highest = sycl::fmax(highest, others[i].peak); });
      raise(highest);
      unrolled<kBatch>([&](int i) {
        const float weight = exp_of_nonpositive<T, 1>(others[i].peak - peak);
        total = sycl::fma(weight, others[i].total, total), sum = sycl::fma(weight, others[i].sum, sum);
      });
    }

    // Leaves all the lines' softmax in the first line.
    void join(Item item) {
      auto& lines = *sycl::ext::oneapi::group_local_memory_for_overwrite<Lines>(item.get_group());
      const int32_t lane = item.get_local_id(1), line = item.get_local_id(0), height = item.get_local_range(0);
      lines.peaks[line][lane] = peak;
      item.barrier(sycl::access::fence_space::local_space);
      float highest = peak;
      unrolled<kMaxHeight>([&](int i) { highest = sycl::fmax(highest, i < height ? lines.peaks[i][lane] : kLowest); });
      raise(highest);
      lines.sums[line][lane] = sum, lines.totals[line][lane] = total;
      item.barrier(sycl::access::fence_space::local_space);
      if (line != 0) return;
      unrolled<kMaxHeight - 1>([&](int i) {
        if (i + 1 < height) sum += lines.sums[i + 1][lane], total += lines.totals[i + 1][lane];
      });
    }
  };

  static void run(Item item, const float* sums, const float* statistics, const int32_t* slots, const int32_t* positions,
                  const T* gate, T* y, Shape shape, Divisor heads, Divisor across) {
    const int32_t line = item.get_local_id(0), height = item.get_local_range(0), head_dim = shape.head_dim;
    const auto by_feature = across.divide(group_number(item));
    const auto [number, head] = heads.divide(by_feature.quotient);
    const int32_t start = by_feature.remainder * kLanes, at = std::min(start, head_dim - kLanes) + item.get_local_id(1);
    const Token token(number, slots, positions, shape);
    T logit{};
    if (gate) logit = gate[shape.gate.offset(number, head) + at];
    const KvSplits::Span span = shape.splits.at(token.position);
    const int32_t used = uint32_t(span.end - 1 - span.begin) / uint32_t(span.length) + 1;
    const int64_t own = int64_t(by_feature.quotient) * shape.splits.count.value;
    sums += own * head_dim + at, statistics += own * kStatistics;
    Softmax softmax;
#pragma nounroll
    for (int32_t first = line * kBatch; first < used; first += height * kBatch) {
      Softmax splits[kBatch];
      unrolled<kBatch>([&](int i) {
        const uint32_t split = std::min(first + i, used - 1);
        const float* const pair = statistics + split * kStatistics;
        const float counts = first + i < used;  // a factor, as a branch would make each load wait for the last
        splits[i] = {sums[split * head_dim] * counts, pair[0], pair[1] * counts};
      });
      softmax.add(splits);
    }
    if (used > kBatch && height > 1) softmax.join(item);
    if (line == 0 && at >= start) {
      y[number * shape.y_step + head * head_dim + at] =
          output<T>(softmax.sum, softmax.total, gate ? float(logit) : -kNever);
    }
  }
};

}  // namespace attention
