// Attention over one split of a token's sequence, a tile at a time, for a bundle of the query heads of one KV head.
#pragma once
#include "new_token.hpp"
#include "tile.hpp"

namespace attention {

template <class T, class Width, int Heads> struct Attend {
  static constexpr int kWidth = Width::value, kHeads = Heads;
  using Workers = Group<kWidth, Heads>;
  using Keys = Tile<T, kWidth, Heads>;
  using Fresh = NewToken<T, kWidth, Heads>;
  using Quad = Pack<float, Workers::kQuad>;

  // Adds a tile to the split's result. That goes to y if it is the token's whole result, and else to the partials.
  static void add(const Workers& group, const Keys& tile, const Job& job, bool is_first, bool is_last, const T* gate,
                  float* sums, float* statistics, T* y, const Shape& shape) {
    const auto& shared = group.shared;
    tile.score();
    group.synchronise();
#pragma nounroll
    for (int32_t h = group.sub_group; h < job.heads; h += group.sub_groups)
      tile.weigh(h, Fresh{group, shape}.factor(h, shape.q_norm) * shape.scale);
    group.synchronise();

    const int32_t splits = shape.splits.count.value, head_dim = shape.head_dim;
    const auto partial = [&](int32_t h) -> uint32_t {
      return (job.token * shape.heads() + job.first_head + h) * splits + job.split;
    };
    tile.sum_values(job.heads, [&](int32_t h, int32_t at, Quad sum) {
      float* const stored = sums + (partial(h) * head_dim + at);
      if (!is_first) {
        const Quad earlier = Quad::load(stored);
        sum = Quad::of([&](int i) { return sycl::fma(earlier[i], shared.fades[h], sum[i]); });
      }
      if (splits > 1 || !is_last) {
        sum.store(stored);
        float* const pair = statistics + partial(h) * kStatistics;
        if (at == 0) pair[0] = shared.peaks[h], pair[1] = shared.totals[h];
        return;
      }
      const int32_t head = job.first_head + h;
      unrolled<Workers::kQuad>([&](int i) {
        const float logit = gate ? float(gate[shape.gate.offset(job.token, head) + at + i]) : -kNever;
        y[job.token * shape.y_step + head * head_dim + at + i] = output<T>(sum[i], shared.totals[h], logit);
      });
    });
  }

  static void run(Item item, const T* q, const T* k, const T* v, const T* q_gain, const T* k_gain, const T* v_gain,
                  const float* cos, const float* sin, const int32_t* rope_starts, T* cache, const int32_t* starts,
                  const uint8_t* mask, const int32_t* slots, const int32_t* positions, const T* sinks,
                  const float* fp32_sinks, const T* gate, float* sums, float* statistics, T* y, Shape shape) {
    const Workers group(item);
    const Job job(item, Heads, shape);

    // Token i is most often in slot i, and then that slot's starts arrive with the token.
    const int32_t likely = std::min(job.token, shape.slots - 1);
    // A plain load would be merged into the later one. The CPU device takes a volatile one to differ between lanes.
    const auto guess = [&](std::conditional_t<(kWidth > 1), const volatile int32_t, const int32_t>* from) {
      return from[likely];
    };
    int32_t start = guess(starts), row = guess(rope_starts);
    const Token token(job.token, slots, positions, shape);
    if (token.slot != likely) start = starts[token.slot], row = rope_starts[token.slot];
    const KvSplits::Span span = shape.splits.at(token.position);
    const int32_t first = span.begin + job.split * span.length, last = std::min(first + span.length, span.end);

    // The split's keys as indices of the pool, and the row of the angles. No sum with a limited start overflows.
    const auto limited = [](int32_t x) { return std::clamp<int32_t>(x, -kMaxCount, kMaxCount - 1); };
    const auto within = [](int32_t x, int32_t most) { return std::min(std::max(x, 0), most); };
    start = limited(start), row = within(limited(row) + token.position, shape.rotation.last_row);
    const int32_t end = within(start + last, shape.pool);
    int32_t begin = token.is_idle ? end : within(start + std::min(first, last), shape.pool);
    // Neither index is ever negative. The test keeps their loads ahead of this branch, beside the token's.
    if ((first >= last) | ((begin | row) < 0)) return;
    cache += int64_t(job.kv_head) * shape.pool * shape.head_dim;
    if (shape.attends) Keys(group, shape, cache, begin, end).start_fetching();

    // A sink is where the first split's softmax starts.
    const bool has_sink = job.split == 0 && !token.is_idle && (sinks || fp32_sinks);
    const int32_t own_head = job.first_head + std::min(group.index, job.heads - 1);
    T sink{};
    float fp32_sink = kLowest;
    if (has_sink && sinks) sink = sinks[own_head];
    if (has_sink && fp32_sinks) fp32_sink = fp32_sinks[own_head];

    const Fresh fresh{group, shape};
    const int64_t angles = row * shape.rotation.row_step;
    fresh.rotate(q + shape.q.offset(job.token, job.first_head), job.heads, k + shape.k.offset(job.token, job.kv_head),
                 v + shape.v.offset(job.token, job.kv_head), q_gain, k_gain, v_gain, cos + angles, sin + angles);
    if (shape.writes && begin < end && end == start + span.end) fresh.write(cache + int64_t(end - 1) * shape.head_dim);
    if (!shape.attends) return;
    if (group.index < Heads) {
      group.shared.peaks[group.index] = has_sink && sinks ? float(sink) : fp32_sink;
      group.shared.totals[group.index] = has_sink;
    }

#pragma nounroll
    for (bool is_first = true;; is_first = false) {
      // Without a 0 that depends on the trip, each pass's addresses would be computed ahead of the loop, and then
      // spill.
      const Workers own(item, uint32_t(begin) >> 31);
      const Keys tile(own, shape, cache, begin, end);
      const int32_t position = tile.count ? begin - start : 0;
      tile.mark_seen(mask + token.slot * shape.mask_step + position, shape.mask_length - position);
      begin += tile.count;
      add(own, tile, job, is_first, begin == end, gate, sums, statistics, y, shape);
      if (begin == end) return;
      Keys(own, shape, cache, begin, end).start_fetching();
      group.template synchronise<true>();
    }
  }
};

}  // namespace attention
