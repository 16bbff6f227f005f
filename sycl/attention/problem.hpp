// What both launches of decode attention are given.
#pragma once
#include "../common/cap.hpp"
#include "../common/reduce.hpp"

namespace attention {

constexpr int kMaxHeadDim = 256, kGroup = 128;
constexpr int kNarrowLanes = 16;  // at most. It is the smallest head, so a narrow team always has whole columns.
constexpr float kLowest = std::numeric_limits<float>::lowest(), kNever = -std::numeric_limits<float>::infinity();

// The keys that a token sees, as slots of the cache, and their division into splits.
struct KvSplits {
  int32_t first_token;          // the token in slot 0
  int32_t window, step, least;  // a split's length is a multiple of `step`, and at least `least`
  Divisor count;

  struct Span {
    int32_t begin, newest, length;
  };
  Span at(int32_t token) const {
    const int32_t newest = token - first_token, begin = std::max(0, newest + 1 - window);
    const int32_t even = count.divide(newest - begin + count.value).quotient;
    return {begin, newest, std::max(least, (even + step - 1) & -step)};
  }
};

// Which features a rotation pairs up, before and after it, and where their angles are.
struct Rotation {
  int32_t pairs;
  int32_t first_token;           // the token in the tables' row 0
  int64_t row_step, token_step;  // of the tables
  float sign;
  bool reads_adjacent, writes_adjacent, is_full_width;
};

struct Shape {
  KvSplits splits;
  Rotation rotation;
  Divisor bundles, kv_heads;
  int32_t heads_per_kv, head_dim, capacity, mask_length;
  int64_t q_step, k_step, v_step, y_step, mask_step, values_offset;
  float inverse_head_dim, scale, cap, eps[2], gain_shift[2];  // of q's norm and of k's. A negative eps means none.

  int32_t heads() const { return heads_per_kv * kv_heads.value; }
};

// A split's result for one head is its weighted sum of values, its largest score, and its sum of weights.
constexpr int kStatistics = 2;

}  // namespace attention
