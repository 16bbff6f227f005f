// What the launches of decode attention are given, and how they end.
#pragma once
#include "../common/cap.hpp"
#include "../common/tiles.hpp"

namespace attention {

constexpr int kMinHeadDim = 16, kMaxHeadDim = 512;
constexpr float kLowest = std::numeric_limits<float>::lowest(), kNever = -std::numeric_limits<float>::infinity();

// The positions that a token sees, and their division into splits.
struct KvSplits {
  // Positions in a split. At 192 on an H100, 16 were up to 0.8 us slower for their merge, and 48 up to 1.4 us.
  static constexpr int32_t kLeast = 32;

  int32_t window;
  Divisor count;

  struct Span {
    int32_t begin, end, length;  // the last is a split's
  };
  Span at(int32_t position) const {
    const int32_t begin = std::max(0, position + 1 - window);
    return {begin, position + 1, std::max(int32_t{kLeast}, count.divide(position - begin + count.value).quotient)};
  }
};

// Which features a rotation pairs up, before and after it, and where their angles are.
struct Rotation {
  int32_t pairs, last_row;
  int64_t row_step;  // of the tables
  float sign;
  bool reads_adjacent, writes_adjacent, is_full_width;
};

// The strides of a tensor of [tokens, heads, head_dim].
struct HeadStrides {
  int64_t token_step;
  int32_t head_step;  // a token's heads are within 2^30 elements

  int64_t offset(int32_t token, int32_t head) const { return token * token_step + head * head_step; }
};

struct HeadNorm {
  float eps, gain_shift;  // a negative eps means none
};

struct Shape {
  KvSplits splits;
  Rotation rotation;
  Divisor bundles, kv_heads;
  int32_t heads_per_kv, head_dim, slots, pool, mask_length;
  HeadStrides q, k, v, gate;
  int64_t y_step, mask_step, values_offset;
  HeadNorm q_norm, k_norm, v_norm;
  float inverse_head_dim, scale, cap;
  bool writes, attends;  // whether the launch writes the new keys and values, and whether it reads the cache

  int32_t heads() const { return heads_per_kv * kv_heads.value; }
};

// A token of the step. One whose slot or position is out of range is idle too.
struct Token {
  int32_t slot, position;  // both 0 for an idle one
  bool is_idle;

  Token(int32_t number, const int32_t* slots, const int32_t* positions, const Shape& shape)
      : slot(slots[number]), position(positions[number]) {
    is_idle = (uint32_t(slot) >= uint32_t(shape.slots)) | (uint32_t(position) >= kMaxCount);
    if (is_idle) slot = position = 0;
  }
};

// A split's result for one head is its weighted sum of values, its largest score, and its sum of weights.
constexpr int kStatistics = 2;

// An element of y. `gate` is the gate's logit, or infinity for none. A token that sees nothing gets 0.
template <class T> T output(float sum, float total, float gate) {
  const float small = exp_of_nonpositive<T, 1>(-sycl::fabs(gate));
  return T(total == 0 ? 0.0f : quotient(gate < 0 ? sum * small : sum, sycl::fma(total, small, total)));
}

}  // namespace attention
