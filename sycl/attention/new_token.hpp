// The norms and the rotation of a token's q, k and v, and the write to the KV cache.
#pragma once
#include "group.hpp"

namespace attention {

// A choice that does not become a branch around the load of `a`, which would make each load wait for the last.
inline float either(bool is_a, float a, float b) {
  return sycl::bitselect(b, a, sycl::bit_cast<float>(-int32_t(is_a)));
}

// One feature of a head after its gain and its rotation, as a weighted sum of two from before.
struct Blend {
  int32_t own, other;
  float cos, sin;

  Blend(int32_t at, const float* cosines, const float* sines, const Rotation& rotation) {
    const bool turns = at < 2 * rotation.pairs;
    const int32_t side = rotation.writes_adjacent ? at & 1 : at >= rotation.pairs;
    const int32_t pair = rotation.writes_adjacent ? at >> 1 : at - side * rotation.pairs;
    const auto place = [&](int32_t s) { return rotation.reads_adjacent ? 2 * pair + s : pair + s * rotation.pairs; };
    own = turns ? place(side) : at, other = turns ? place(1 - side) : at;
    const uint32_t angle = !turns ? 0 : rotation.is_full_width ? at : pair;
    cos = either(turns, cosines[angle], 1);
    sin = either(turns, sines[angle] * (side ? rotation.sign : -rotation.sign), 0);
  }

  float of(float own_value, float other_value) const { return sycl::fma(own_value, cos, other_value * sin); }
};

template <class T, int Width, int Heads> struct NewToken {
  static constexpr int kKey = Heads, kValue = Heads + 1;  // their numbers, after the queries'

  const Group<Width, Heads>& group;
  const Shape& shape;

  // Leaves the heads in local memory, lacking only their norms' factors, and the sums of squares for those.
  void rotate(const T* q, int32_t heads, const T* k, const T* v, const T* q_gain, const T* k_gain, const T* v_gain,
              const float* cos, const float* sin) const {
    float squares[Heads + 2] = {};
    group.each(shape.head_dim, [&](int32_t at) {
      const Blend blend(at, cos, sin, shape.rotation);
      T own[Heads + 1], other[Heads + 1];
      unrolled<Heads + 1>([&](int h) {
        const uint32_t head = h < heads ? h * shape.q.head_step : 0;
        own[h] = (h == kKey ? k : q)[head + blend.own], other[h] = (h == kKey ? k : q)[head + blend.other];
      });
      const auto gain = [&](const T* gains, const HeadNorm& norm, int32_t feature) {
        const float stored = (gains ? gains : q)[feature];
        return either(gains != nullptr, stored + norm.gain_shift, 1);
      };
      const T value = v[at];
      const float gains[] = {gain(q_gain, shape.q_norm, blend.own), gain(q_gain, shape.q_norm, blend.other),
                             gain(k_gain, shape.k_norm, blend.own), gain(k_gain, shape.k_norm, blend.other),
                             gain(v_gain, shape.v_norm, at)};
      unrolled<Heads + 1>([&](int h) {
        const float* const pair = gains + (h == kKey ? 2 : 0);
        (h == kKey ? group.shared.new_token[0][at] : group.query(h, at)) =
            blend.of(own[h] * pair[0], other[h] * pair[1]);
        squares[h] = sycl::fma(float(own[h]), float(own[h]), squares[h]);
      });
      group.shared.new_token[1][at] = value * gains[4];
      squares[kValue] = sycl::fma(float(value), float(value), squares[kValue]);
    });
    if (shape.q_norm.eps >= 0 || shape.k_norm.eps >= 0 || shape.v_norm.eps >= 0) {
      group.reduce(squares, group.lanes);
      if (group.lane == 0) unrolled<Heads + 2>([&](int h) { group.shared.squares[h][group.sub_group] = squares[h]; });
    }
    group.synchronise();
  }

  // Every lane of a sub-group must call it.
  float factor(int32_t head, const HeadNorm& norm) const {
    if (norm.eps < 0) return 1;
    float sum[1] = {};
#pragma nounroll
    for (int32_t i = group.lane; i < group.sub_groups; i += group.lanes) sum[0] += group.shared.squares[head][i];
    group.reduce(sum, group.lanes);
    return sycl::rsqrt(sycl::fma(sum[0], shape.inverse_head_dim, norm.eps));
  }

  // Every bundle of a KV head writes the same key and value, and then reads its own.
  void write(T* key) const {
    const float of_key = factor(kKey, shape.k_norm), of_value = factor(kValue, shape.v_norm);
    group.each(shape.head_dim, [&](int32_t at) {
      key[at] = T(group.shared.new_token[0][at] * of_key);
      key[shape.values_offset + at] = T(group.shared.new_token[1][at] * of_value);
    });
    group.template synchronise<true>();
  }
};

}  // namespace attention
