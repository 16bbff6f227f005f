// Attention over one split of the sequence. A work-group serves a bundle of the query heads of one KV head. Each of its
// lines is a team that takes a few keys at a time, its lanes side by side along the head, and keeps a running softmax.
#pragma once
#include "problem.hpp"

namespace attention {

// One feature of a head after its norm and its rotation, as a weighted sum of two from before. No branch depends on
// the head, so the loads of several are in flight together.
template <class T> struct Blend {
  int32_t own, other;
  float cos = 1, sin = 0;

  Blend(int32_t at, const float* cosines, const float* sines, const Rotation& rotation) : own(at), other(at) {
    if (at >= 2 * rotation.pairs) return;
    const int32_t side = rotation.writes_adjacent ? at & 1 : at >= rotation.pairs;
    const int32_t pair = rotation.writes_adjacent ? at >> 1 : at - side * rotation.pairs;
    const auto place = [&](int32_t s) { return rotation.reads_adjacent ? 2 * pair + s : pair + s * rotation.pairs; };
    own = place(side), other = place(1 - side);
    cos = cosines[rotation.is_full_width ? at : pair];
    sin = sines[rotation.is_full_width ? at : pair] * (side ? rotation.sign : -rotation.sign);
  }

  Blend weighted(const T* gain, float shift) const {
    Blend blend = *this;
    if (gain) blend.cos *= gain[own] + shift, blend.sin *= gain[other] + shift;
    return blend;
  }
  float of(float own_value, float other_value) const { return sycl::fma(own_value, cos, other_value * sin); }
};

// What a work-group does: one split of one row's sequence, for a bundle of one KV head's query heads.
struct Job {
  int32_t split, row, kv_head, first_head, heads;

  Job(Item item, int32_t bundle_size, const Shape& shape) {
    const auto by_split = shape.splits.count.divide(group_number(item));
    const auto by_bundle = shape.bundles.divide(by_split.quotient);
    const auto by_head = shape.kv_heads.divide(by_bundle.quotient);
    split = by_split.remainder, row = by_head.quotient, kv_head = by_head.remainder;
    first_head = kv_head * shape.heads_per_kv + by_bundle.remainder * bundle_size;
    heads = std::min(bundle_size, shape.heads_per_kv - by_bundle.remainder * bundle_size);
  }
};

template <class T, class Width> struct Attend {
  static constexpr int kWidth = Width::value;
  static constexpr int kKeys = kWidth > 1 ? 2 : 4;  // more packs in flight would spill on Intel
  static constexpr int kHeads = kWidth > 1 ? 4 : 1, kMaxLines = kWidth > 1 ? kGroup / 4 : 1;
  using Part = Pack<T, kWidth>;

  struct alignas(kPackBytes) Shared {
    float queries[kHeads][kMaxHeadDim];
    float sums[kHeads][std::max(kGroup * kWidth, kMaxHeadDim)];  // by line, then by feature
    float peaks[kHeads][kMaxLines], totals[kHeads][kMaxLines];
  };

  // A lane with packs has one, and keeps its sums in registers. With single elements they are in Shared::sums.
  struct Softmax {
    float peak[kHeads], total[kHeads] = {}, sums[kHeads][kWidth] = {};
  };

  // Calls `body(first feature, is its own)` for the lane's columns. At the head's end some lanes repeat another's.
  template <class Body> static void each_column(Item item, int32_t head_dim, Body body) {
    const int32_t lane = item.get_local_id(1), lanes = item.get_local_range(1);
    if constexpr (kWidth > 1) return body(std::min(lane * kWidth, head_dim - kWidth), lane * kWidth < head_dim);
#pragma nounroll
    for (int32_t start = 0; start < head_dim; start += lanes) {
      const int32_t at = std::min(start, head_dim - lanes) + lane;
      body(at, at >= start);
    }
  }

  template <class Body> static void each_feature(Item item, int32_t head_dim, Body body) {
    const int32_t lanes = item.get_local_range(1), items = item.get_local_range(0) * lanes;
#pragma nounroll
    for (int32_t start = item.get_local_id(0) * lanes; start < head_dim; start += items) {
      if (const int32_t at = start + item.get_local_id(1); at < head_dim) body(at);
    }
  }

  template <int Count> static void sum_lanes(Item item, float (&values)[Count]) {
    if constexpr (kWidth > 1) return sum_team(item, values);
    // A narrow team is within a sub-group. A barrier, even one that is never reached, would slow the CPU device.
    unrolled<4>([&](int round) {
      if (1u << round >= item.get_local_range(1)) return;
      unrolled<Count>(
          [&](int i) { values[i] += sycl::permute_group_by_xor(item.get_sub_group(), values[i], 1 << round); });
    });
  }

  // Leaves the scaled queries in local memory, and the new key and value at `slot` unless that is null. Every bundle
  // of a KV head writes the same ones, and then reads its own.
  static void prepare(Item item, Shared& shared, const T* q, int32_t heads, const T* k, const T* v, const T* q_gain,
                      const T* k_gain, const float* cos, const float* sin, T* slot, const Shape& shape) {
    const int32_t head_dim = shape.head_dim;
    const auto head = [&](int h) { return h < kHeads ? q + std::min(h, heads - 1) * head_dim : k; };
    float factors[kHeads + 1] = {};  // of the queries' norms, and of the key's
    if (shape.eps[0] >= 0 || shape.eps[1] >= 0) {
#pragma unroll 4
      for (int32_t at = item.get_local_id(1); at < head_dim; at += item.get_local_range(1)) {
        unrolled<kHeads + 1>(
            [&](int h) { factors[h] = sycl::fma(float(head(h)[at]), float(head(h)[at]), factors[h]); });
      }
      sum_lanes(item, factors);
    }
    unrolled<kHeads + 1>([&](int h) {
      const float eps = shape.eps[h == kHeads];
      factors[h] = eps >= 0 ? sycl::rsqrt(sycl::fma(factors[h], shape.inverse_head_dim, eps)) : 1.0f;
    });
    each_feature(item, head_dim, [&](int32_t at) {
      const Blend<T> blend(at, cos, sin, shape.rotation);
      float own[kHeads + 1], other[kHeads + 1];
      unrolled<kHeads + 1>([&](int h) { own[h] = head(h)[blend.own], other[h] = head(h)[blend.other]; });
      const T value = v[at];
      const Blend<T> of_q = blend.weighted(q_gain, shape.gain_shift[0]),
                     of_k = blend.weighted(k_gain, shape.gain_shift[1]);
      unrolled<kHeads>([&](int h) { shared.queries[h][at] = of_q.of(own[h], other[h]) * (factors[h] * shape.scale); });
      if (slot)
        slot[at] = T(of_k.of(own[kHeads], other[kHeads]) * factors[kHeads]), slot[shape.values_offset + at] = value;
      if (kWidth == 1) shared.sums[0][at] = 0;
    });
  }

  // A team's keys of one trip: `step` elements apart, with a bit in `seen` for each that counts. Others are not read.
  struct Keys {
    const T* first;
    int32_t step;
    uint32_t seen;

    void load(Part (&to)[kKeys], int64_t offset) const {
      unrolled<kKeys>([&](int u) {
        to[u] = {};
        if (seen >> u & 1) to[u] = Part::load(first + offset + u * step);
      });
    }
  };

  // Adds the keys to the running softmax. Packs arrive in `k` and `v`, and as soon as each has been used it is loaded
  // with the next trip's.
  static void add(Item item, Softmax& softmax, Shared& shared, Part (&k)[kKeys], Part (&v)[kKeys], const Keys& keys,
                  const Keys& next, const Shape& shape) {
    float scores[kHeads * kKeys] = {};
    each_column(item, shape.head_dim, [&](int32_t at, bool is_own) {
      if constexpr (kWidth == 1) keys.load(k, at);
      unrolled<kHeads>([&](int h) {
        const auto query = Pack<float, kWidth>::load(&shared.queries[h][at]);
        unrolled<kKeys>([&](int u) {
          float sum = scores[h * kKeys + u];
          unrolled<kWidth>([&](int i) { sum = sycl::fma(query[i], k[u][i], sum); });
          if (is_own) scores[h * kKeys + u] = sum;
        });
      });
      if constexpr (kWidth > 1) next.load(k, at);
    });
    sum_lanes(item, scores);
    if (shape.cap != 0) unrolled<kHeads * kKeys>([&](int i) { scores[i] = soft_capped<kWidth>(scores[i], shape.cap); });

    float fade[kHeads];
    unrolled<kHeads>([&](int h) {
      float* const own = scores + h * kKeys;
      float peak = softmax.peak[h];
      unrolled<kKeys>(
          [&](int u) { own[u] = keys.seen >> u & 1 ? own[u] : kNever, peak = own[u] > peak ? own[u] : peak; });
      fade[h] = exp_of_nonpositive<T, kWidth>(softmax.peak[h] - peak);
      softmax.peak[h] = peak;
      softmax.total[h] *= fade[h];
      unrolled<kKeys>([&](int u) { softmax.total[h] += own[u] = exp_of_nonpositive<T, kWidth>(own[u] - peak); });
    });
    const auto accumulate = [&](float& sum, int h, int i) {
      sum *= fade[h];
      unrolled<kKeys>([&](int u) { sum = sycl::fma(scores[h * kKeys + u], v[u][i], sum); });
    };
    if constexpr (kWidth > 1) {
      unrolled<kWidth>([&](int i) { unrolled<kHeads>([&](int h) { accumulate(softmax.sums[h][i], h, i); }); });
      each_column(item, shape.head_dim, [&](int32_t at, bool) { next.load(v, shape.values_offset + at); });
    } else {
      each_column(item, shape.head_dim, [&](int32_t at, bool is_own) {
        keys.load(v, shape.values_offset + at);
        if (is_own) accumulate(shared.sums[0][at], 0, 0);
      });
    }
  }

  // Joins the lines' softmaxes into the split's result, or into y where there is one split.
  static void join(Item item, const Softmax& softmax, Shared& shared, float* partials, T* y, const Shape& shape) {
    const int32_t line = item.get_local_id(0), height = item.get_local_range(0), head_dim = shape.head_dim;
    unrolled<kHeads>([&](int h) {
      if constexpr (kWidth > 1) {
        each_column(item, head_dim, [&](int32_t at, bool is_own) {
          if (is_own)
            Pack<float, kWidth>::of([&](int i) {
              return softmax.sums[h][i];
            }).store(&shared.sums[h][line * head_dim + at]);
        });
      }
      if (item.get_local_id(1) == 0) shared.peaks[h][line] = softmax.peak[h], shared.totals[h][line] = softmax.total[h];
    });
    synchronise(item);
    const Job job(item, kHeads, shape);
    each_feature(item, head_dim, [&](int32_t at) {
      float peak[kHeads], total[kHeads] = {}, sum[kHeads] = {};
      unrolled<kHeads>([&](int h) { peak[h] = kLowest; });
#pragma unroll 2
      for (int32_t other = 0; other < height; ++other) {
        unrolled<kHeads>([&](int h) { peak[h] = sycl::fmax(peak[h], shared.peaks[h][other]); });
      }
#pragma unroll 2
      for (int32_t other = 0; other < height; ++other) {
        unrolled<kHeads>([&](int h) {
          const float weight = exp_of_nonpositive<T, kWidth>(shared.peaks[h][other] - peak[h]);
          total[h] = sycl::fma(weight, shared.totals[h][other], total[h]);
          sum[h] = sycl::fma(weight, shared.sums[h][other * head_dim + at], sum[h]);
        });
      }
      unrolled<kHeads>([&](int h) {
        if (h >= job.heads) return;
        if (shape.splits.count.value == 1) {
          y[job.row * shape.y_step + (job.first_head + h) * head_dim + at] = T(quotient(sum[h], total[h]));
          return;
        }
        const int32_t number = (job.row * shape.heads() + job.first_head + h) * shape.splits.count.value + job.split;
        float* const partial = partials + int64_t(number) * (head_dim + kStatistics);
        partial[at] = sum[h];
        if (at == 0) partial[head_dim] = peak[h], partial[head_dim + 1] = total[h];
      });
    });
  }

  static void synchronise(Item item) {
    kWidth > 1 ? sycl::group_barrier(item.get_group()) : sycl::group_barrier(item.get_sub_group());
  }

  static void run(Item item, const T* q, const T* k, const T* v, const T* q_gain, const T* k_gain, const float* cos,
                  const float* sin, T* cache, const uint8_t* mask, const int32_t* position, float* partials, T* y,
                  Shape shape) {
    auto& shared = *sycl::ext::oneapi::group_local_memory_for_overwrite<Shared>(item.get_group());
    const int32_t head_dim = shape.head_dim, height = item.get_local_range(0), token = *position;
    const Job job(item, kHeads, shape);
    const KvSplits::Span span = shape.splits.at(token);
    const int32_t begin = span.begin + job.split * span.length, end = std::min(begin + span.length, span.newest + 1);
    if (begin >= end || span.newest >= shape.capacity) return;

    cache += int64_t(job.row * shape.kv_heads.value + job.kv_head) * shape.capacity * head_dim;
    mask += job.row * shape.mask_step;
    const Rotation& rotation = shape.rotation;
    const int64_t angles = job.row * rotation.row_step + (token - rotation.first_token) * rotation.token_step;
    prepare(item, shared, q + job.row * shape.q_step + job.first_head * head_dim, job.heads,
            k + job.row * shape.k_step + job.kv_head * head_dim, v + job.row * shape.v_step + job.kv_head * head_dim,
            q_gain, k_gain, cos + angles, sin + angles,
            end > span.newest ? cache + int64_t(span.newest) * head_dim : nullptr, shape);
    synchronise(item);

    Softmax softmax;
    unrolled<kHeads>([&](int h) { softmax.peak[h] = kLowest; });
    const auto keys_from = [&](int32_t start) {
      const int32_t first = start + item.get_local_id(0);
      Keys keys{cache + int64_t(first) * head_dim, height * head_dim, 0};
      unrolled<kKeys>([&](int u) { keys.seen |= (first + u * height < end) << u; });
      const int32_t number = first + shape.splits.first_token;
      if (number >= shape.mask_length) return keys;
      unrolled<kKeys>([&](int u) {
        const int32_t own = number + u * height;
        keys.seen &= ~(((mask[std::min(own, shape.mask_length - 1)] == 0) & (own < shape.mask_length)) << u);
      });
      return keys;
    };
    Keys keys = keys_from(begin);
    Part own_keys[kKeys], own_values[kKeys];
    if constexpr (kWidth > 1) {
      each_column(item, head_dim,
                  [&](int32_t at, bool) { keys.load(own_keys, at), keys.load(own_values, shape.values_offset + at); });
    }
#pragma nounroll
    for (int32_t start = begin; start < end; start += kKeys * height) {
      const Keys next = keys_from(start + kKeys * height);
      add(item, softmax, shared, own_keys, own_values, keys, next, shape);
      keys = next;
    }
    join(item, softmax, shared, partials, y, shape);
  }
};

}  // namespace attention
