// Attention over a tile of keys, in three passes: their scores, the softmax, and the weighted sum of their values.
// Each pass has the mapping that suits it, and no loop over keys holds a barrier, whatever the size of a head.
#pragma once
#include "group.hpp"

namespace attention {

inline void prefetch(const void* address) {
#ifdef __NVPTX__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#elif defined(__SPIR__)
  using Space = sycl::access::address_space;
  sycl::address_space_cast<Space::global_space, sycl::access::decorated::yes>(static_cast<const uint32_t*>(address))
      .prefetch(1);
#endif
}

template <class T, int Width, int Heads> struct Tile {
  static constexpr bool kIsWide = Width > 1;
  static constexpr int kKeys = 4;  // neighbours that a work-item takes at a time
  static constexpr int kQuad = Group<Width, Heads>::kQuad, kCapacity = Group<Width, Heads>::kTile;
  static constexpr int kLine = 64 / sizeof(T), kAhead = 32768 / sizeof(T);  // of a prefetch, in elements
  using Part = Pack<T, Width>;

  const Group<Width, Heads>& group;
  const Shape& shape;
  const T* keys = nullptr;
  int32_t count = 0;
  int32_t fetched = 0;  // the element that the work-item prefetches next, counting through the keys and then the values

  // Takes up to `left` keys, and starts to fetch them.
  void open(const T* first, int32_t left) {
    keys = first, count = std::clamp(left, 0, kCapacity), fetched = group.index * kLine;
    fetch_beyond(0);
  }

  // Calls `body(first feature, is its own)` for the columns of a team's lane. With single elements every lane makes
  // every call, and at the head's end some repeat another's.
  template <class Body> void each_column(int32_t lane, int32_t team, Body body) const {
#pragma nounroll
    for (int32_t start = kIsWide ? lane * Width : 0; start < shape.head_dim; start += team * Width) {
      const int32_t at = kIsWide ? start : std::min(start, shape.head_dim - team) + lane;
      body(at, at >= start);
    }
  }

  // `mask` starts at the tile's first key, and covers `masked` keys.
  void mark_seen(const uint8_t* mask, int32_t masked) const {
    group.each(padded(), [&](int32_t key) { group.shared.seen[key] = key < count && (key >= masked || mask[key]); });
  }

  // A team of lanes within a sub-group takes kKeys keys, side by side along the head. A narrow team has fewer sums to
  // exchange, and a wide one spreads a short tile over the whole work-group.
  void score() {
    int32_t team = group.lanes;
    if constexpr (kIsWide) {
      while (team > kKeys && team / 2 * Width >= shape.head_dim) team /= 2;
      while (team > 8 && count * team > group.items * kKeys) team /= 2;
    }
    const int32_t bits = sycl::ctz(team), lane = kIsWide ? group.index & (team - 1) : group.index;
    const int32_t step = kIsWide ? (group.items >> bits) * kKeys : kKeys;
    const int32_t own = kIsWide ? (group.lane >> bits) * kKeys : 0;
#pragma nounroll
    for (int32_t start = (group.sub_group * group.lanes >> bits) * kKeys; start < count; start += step) {
      fetch_beyond((start & -step) + step);
      const int32_t first = start + own;
      float sums[kKeys][Heads] = {};
      each_column(lane, team, [&](int32_t at, bool is_own) {
        Part k[kKeys];
        unrolled<kKeys>(
            [&](int u) { k[u] = Part::load(keys + (std::min(first + u, count - 1) * shape.head_dim + at)); });
        unrolled<Width / kQuad * Heads>([&](int n) {
          const int quad = n / Heads, h = n % Heads;
          const auto query = Pack<float, kQuad>::load(&group.shared.queries[h][quad][uint32_t(at) / Width * kQuad]);
          unrolled<kQuad * kKeys>([&](int m) {
            const int i = m / kKeys, u = m % kKeys;
            sums[u][h] = sycl::fma(query[i], is_own ? k[u][quad * kQuad + i] : 0.0f, sums[u][h]);
          });
        });
      });
      // Each of four neighbours ends with one key's sums.
      const auto exchange = [&](int mask, float lower, float upper) {
        return (lane & mask ? upper : lower) + group.from_lane(lane & mask ? lower : upper, mask);
      };
      float scores[Heads];
      unrolled<Heads>([&](int h) {
        scores[h] = exchange(2, exchange(1, sums[0][h], sums[1][h]), exchange(1, sums[2][h], sums[3][h]));
      });
      group.template reduce<2>(scores, team);
      if (lane < kKeys) unrolled<Heads>([&](int h) { group.shared.scores[h][first + lane] = scores[h]; });
    }
  }

  // A sub-group turns one head's scores into weights, and adds them to its running softmax.
  void weigh(int32_t head, float scale) const {
    auto& shared = group.shared;
    const auto each_key = [&](auto body) {
#pragma unroll 2
      for (int32_t start = 0; start < count; start += group.lanes) body(start + group.lane);
    };
    const float earlier = group.lane == 0 ? shared.peaks[head] : kLowest;
    const auto higher = [](float a, float b) { return b > a ? b : a; };
    float peak[1] = {higher(kLowest, earlier)}, total[1] = {};
    each_key([&](int32_t key) {
      const float score = soft_capped<Width>(shared.scores[head][key] * scale, shape.cap);
      peak[0] = higher(peak[0], shared.scores[head][key] = (key < count) & shared.seen[key] ? score : kNever);
    });
    group.reduce(peak, group.lanes, higher);
    each_key([&](int32_t key) {
      total[0] += shared.scores[head][key] = exp_of_nonpositive<T, Width>(shared.scores[head][key] - peak[0]);
    });
    group.reduce(total, group.lanes);
    if (group.lane != 0) return;
    const float fade = exp_of_nonpositive<T, Width>(earlier - peak[0]);
    shared.peaks[head] = peak[0], shared.fades[head] = fade;
    shared.totals[head] = sycl::fma(shared.totals[head], fade, total[0]);
  }

  // Calls `finish(head, feature, weighted sum of the values)` for the first `heads` heads. With packs, lines that span
  // a head take turns along the keys, and then add their sums in local memory.
  template <class Finish> void sum_values(int32_t heads, Finish finish) {
    const int32_t head_dim = shape.head_dim;
    if constexpr (kIsWide) {
      const int32_t bits = 32 - sycl::clz(uint32_t(head_dim) / Width - 1), lines = group.items >> bits;
      const int32_t line = group.index >> bits, at = (group.index & ((1 << bits) - 1)) * Width;
      const int32_t used = std::min<int32_t>(lines, uint32_t(padded()) / kKeys);
      float sums[Heads][Width] = {};
      add_values(sums, line * kKeys, lines * kKeys, std::min(at, head_dim - Width));
#pragma nounroll
      for (int32_t first = 0; first < heads; first += 2) {
        group.synchronise();
        unrolled<Heads>([&](int h) {
          if (h / 2 * 2 != first || at >= head_dim || line >= used) return;
          Pack<float, Width>::of([&](int i) {
            return sums[h][i];
          }).store(&group.shared.sums[h % 2][line * head_dim + at]);
        });
        group.synchronise();
        group.each(std::min(2, heads - first) * head_dim, [&](int32_t number) {
          const int32_t second = number >= head_dim, feature = number - second * head_dim;
          float sum = 0;
#pragma unroll 4
          for (int32_t other = 0; other < used; ++other) sum += group.shared.sums[second][other * head_dim + feature];
          finish(first + second, feature, sum);
        });
      }
    } else {
      each_column(group.index, group.items, [&](int32_t at, bool is_own) {
        float sums[Heads][1] = {};
        add_values(sums, 0, kKeys, at);
        unrolled<Heads>([&](int h) {
          if (h < heads && is_own) finish(h, at, sums[h][0]);
        });
      });
    }
  }

 private:
  int32_t padded() const { return (count + kKeys - 1) & -kKeys; }

  // Has the device's cache fetch the first `rows` of the keys and then the values, and some way past them.
  void fetch_beyond([[maybe_unused]] int32_t rows) {
    if constexpr (kIsWide) {
      const int32_t size = count * shape.head_dim, end = std::min(2 * size, rows * shape.head_dim + kAhead);
#pragma nounroll
      for (; fetched < end; fetched += group.items * kLine)
        prefetch(keys + (fetched < size ? fetched : shape.values_offset + (fetched - size)));
    }
  }

  // A value that is not seen is not read, as it may be NaN.
  void add_values(float (&sums)[Heads][Width], int32_t begin, int32_t step, int32_t at) {
#pragma nounroll
    for (int32_t first = begin; first < count; first += step) {
      fetch_beyond(count + first - begin + step);
      const auto seen = Pack<uint8_t, kKeys>::load(&group.shared.seen[first]);
      Part v[kKeys] = {};
      unrolled<kKeys>([&](int u) {
        if (seen[u]) v[u] = Part::load(keys + shape.values_offset + ((first + u) * shape.head_dim + at));
      });
      constexpr int kPair = kIsWide ? 2 : 1;
      unrolled<kKeys / kPair * Heads>([&](int n) {
        const int key = n / Heads * kPair, h = n % Heads;
        const auto weights = Pack<float, kPair>::load(&group.shared.scores[h][first + key]);
        unrolled<kPair * Width>([&](int m) {
          const int u = m / Width, i = m % Width;
          sums[h][i] = sycl::fma(weights[u], v[key + u][i], sums[h][i]);
        });
      });
    }
  }
};

}  // namespace attention
