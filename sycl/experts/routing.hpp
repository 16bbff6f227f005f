// The choice of a token's experts from its router's logits, by one sub-group.
#pragma once
#include "../common/exp.hpp"
#include "../matmul/problem.hpp"

namespace experts {

constexpr int kMaxExperts = 1024, kMaxChosen = 16;

struct RouterShape {
  int32_t experts, chosen;
  int64_t step;  // of the logits, from token to token
  matmul::Flag is_fp32, renormalizes;
};

// A key for each expert, in the order of the logits, with NaN at the top as in torch.topk. 0 is one that is taken.
using Keys = uint32_t[kMaxExperts];

// Gives the experts from the largest logit down. A lane keeps every `lanes`-th key, and touches no other's.
template <class T, int Width> class Ranking {
  static constexpr int kBatch = Width > 1 ? 8 : 1;  // of keys that a lane has in flight

  const sycl::sub_group sub_group;
  const int32_t lane, lanes;
  const RouterShape& shape;
  const uint8_t* const logits;
  Keys& keys;

  float logit(int32_t expert) const {
    return shape.is_fp32 ? reinterpret_cast<const float*>(logits)[expert]
                         : float(reinterpret_cast<const T*>(logits)[expert]);
  }

  // The last batch passes the last expert, and ends within `keys`.
  template <class Body> void each_batch(Body body) const {
#pragma nounroll
    for (int32_t start = 0; start < shape.experts; start += kBatch * lanes) body(start + lane);
  }

  template <class Logit> void fill(const Logit* from) {
    each_batch([&](int32_t first) {
      Logit loaded[kBatch];
      unrolled<kBatch>([&](int b) { loaded[b] = from[std::min(first + b * lanes, shape.experts - 1)]; });
      unrolled<kBatch>([&](int b) {
        const float value = loaded[b];
        const uint32_t bits = value == 0 ? 0 : sycl::bit_cast<uint32_t>(value);
        const uint32_t key = value != value ? ~0u : bits ^ (uint32_t(int32_t(bits) >> 31) | 1u << 31);
        keys[first + b * lanes] = first + b * lanes < shape.experts ? key : 0;
      });
    });
  }

  uint32_t largest(uint32_t own) const {
#ifdef __NVPTX__
    asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(own));
    return own;
#else
    return sycl::reduce_over_group(sub_group, own, sycl::maximum<uint32_t>());
#endif
  }

 public:
  Ranking(Item item, const uint8_t* all_logits, int32_t token, const RouterShape& shape, Keys& keys)
      : sub_group(item.get_sub_group()),
        lane(item.get_local_id(1)),
        lanes(sub_group.get_max_local_range()[0]),
        shape(shape),
        logits(all_logits + token * shape.step * (shape.is_fp32 ? 4 : 2)),
        keys(keys) {
    if (sizeof(T) == 4 || shape.is_fp32) {
      fill(reinterpret_cast<const float*>(logits));
    } else {
      fill(reinterpret_cast<const T*>(logits));
    }
  }

  // Of equal ones, the lowest.
  int32_t next() {
    uint32_t best = 0, own = 0;
    each_batch([&](int32_t first) {
      unrolled<kBatch>([&](int b) {
        const uint32_t key = keys[first + b * lanes];
        own = key > best ? first + b * lanes : own;
        best = std::max(key, best);
      });
    });
    const int32_t expert = ~largest(best == largest(best) ? ~own : 0);
    if ((expert & (lanes - 1)) == lane) keys[expert] = 0;
    return expert;
  }

  // Writes the token's whole choice. A lane writes every `lanes`-th place, and then reads it back.
  void write(const T* scales, int32_t* indices, float* weights) {
    int32_t top = 0;
#pragma nounroll
    for (int32_t place = 0; place < shape.chosen; ++place) {
      const int32_t expert = next();
      top = place ? top : expert;
      if ((place & (lanes - 1)) == lane) indices[place] = expert;
    }
    const float highest = logit(top);
    const auto share = [&](int32_t expert) { return exp_of_nonpositive<float, Width>(logit(expert) - highest); };
    float total = 0;
#pragma nounroll
    for (int32_t i = lane; i < (shape.renormalizes ? shape.chosen : shape.experts); i += lanes)
      total += share(shape.renormalizes ? indices[i] : i);
#pragma nounroll
    for (int32_t mask = 1; mask < lanes; mask *= 2) total += sycl::permute_group_by_xor(sub_group, total, mask);
#pragma nounroll
    for (int32_t place = lane; place < shape.chosen; place += lanes) {
      const int32_t expert = indices[place];
      weights[place] = share(expert) / total * (scales ? float(scales[expert]) : 1.0f);
    }
  }
};

}  // namespace experts
