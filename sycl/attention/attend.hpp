// Attention over one split of a token's sequence, a tile at a time, for a bundle of the query heads of one KV head.
#pragma once
#include "new_token.hpp"
#include "tile.hpp"

namespace attention {

template <class T, class Width, int Heads> struct Attend {
  static constexpr int kWidth = Width::value, kHeads = Heads;

  static void run(Item item, const T* q, const T* k, const T* v, const T* q_gain, const T* k_gain, const T* v_gain,
                  const float* cos, const float* sin, const int32_t* rope_starts, T* cache, const int32_t* starts,
                  const uint8_t* mask, const int32_t* slots, const int32_t* positions, const T* sinks,
                  const float* fp32_sinks, const T* gate, float* partials, T* y, Shape shape) {
    const Group<kWidth, Heads> group(item);
    const Job job(item, Heads, shape);
    const int32_t head_dim = shape.head_dim;

    // Token i is most often in slot i, and then that slot's starts arrive with the token.
    const int32_t likely = std::min(job.token, shape.slots - 1);
    int64_t start = starts[likely], row = rope_starts[likely];
    const Token token(job.token, slots, positions, shape);
    if (token.slot != likely) start = starts[token.slot], row = rope_starts[token.slot];
    const KvSplits::Span span = shape.splits.at(token.position);
    const int32_t first = span.begin + job.split * span.length, last = std::min(first + span.length, span.end);
    if (first >= last) return;

    // The split's keys, as indices of the pool.
    const auto in_pool = [&](int32_t position) -> int32_t {
      return std::clamp<int64_t>(start + position, 0, shape.pool);
    };
    const int32_t end = in_pool(last);
    int32_t begin = token.is_idle ? end : in_pool(first);
    cache += int64_t(job.kv_head) * shape.pool * head_dim;
    Tile<T, kWidth, Heads> tile{group, shape};
    if (shape.attends) tile.open(cache + int64_t(begin) * head_dim, end - begin);

    // A sink is where the first split's softmax starts.
    const bool has_sink = job.split == 0 && !token.is_idle && (sinks || fp32_sinks);
    const int32_t own_head = job.first_head + std::min(group.index, job.heads - 1);
    T sink{};
    float fp32_sink = kLowest;
    if (has_sink && sinks) sink = sinks[own_head];
    if (has_sink && fp32_sinks) fp32_sink = fp32_sinks[own_head];

    const NewToken<T, kWidth, Heads> fresh{group, shape};
    const int64_t angles =
        std::clamp<int64_t>(row + token.position, 0, shape.rotation.last_row) * shape.rotation.row_step;
    fresh.rotate(q + shape.q.offset(job.token, job.first_head), job.heads, k + shape.k.offset(job.token, job.kv_head),
                 v + shape.v.offset(job.token, job.kv_head), q_gain, k_gain, v_gain, cos + angles, sin + angles);
    if (shape.writes && begin < end && end == start + span.end) fresh.write(cache + int64_t(end - 1) * head_dim);
    if (!shape.attends) return;
    if (group.index < Heads) {
      group.shared.peaks[group.index] = has_sink && sinks ? float(sink) : fp32_sink;
      group.shared.totals[group.index] = has_sink;
    }

    const int32_t splits = shape.splits.count.value, step = head_dim + kStatistics;
    partials += ((int64_t(job.token) * shape.heads() + job.first_head) * splits + job.split) * step;
    y += job.token * shape.y_step + job.first_head * head_dim;
#pragma nounroll
    for (bool is_first = true;; is_first = false) {
      const int32_t position = begin - start;
      tile.mark_seen(mask + token.slot * shape.mask_step + position, tile.count ? shape.mask_length - position : 0);
      tile.score();
      group.synchronise();
#pragma nounroll
      for (int32_t h = group.sub_group; h < job.heads; h += group.sub_groups)
        tile.weigh(h, fresh.factor(h, shape.q_norm) * shape.scale);
      group.synchronise();

      // Between tiles a sum waits in `partials`, for the work-item that wrote it.
      begin += tile.count;
      tile.sum_values(job.heads, [&](int32_t h, int32_t at, float sum) {
        float* const partial = partials + h * splits * step;
        if (!is_first) sum = sycl::fma(partial[at], group.shared.fades[h], sum);
        if (splits == 1 && begin == end) {
          const float logit = gate ? float(gate[shape.gate.offset(job.token, job.first_head + h) + at]) : -kNever;
          y[h * head_dim + at] = output<T>(sum, group.shared.totals[h], logit);
          return;
        }
        partial[at] = sum;
        if (at == 0) partial[head_dim] = group.shared.peaks[h], partial[head_dim + 1] = group.shared.totals[h];
      });
      if (begin == end) return;
      tile.open(cache + int64_t(begin) * head_dim, end - begin);
      group.synchronise();
    }
  }
};

}  // namespace attention
