// Attention over a tile of keys, in three passes: their scores, the softmax, and the weighted sum of their values.
// Each pass has the mapping that suits it, and holds no barrier in its loop over the keys, whatever the size of a head.
#pragma once
#include "group.hpp"

namespace attention {

inline void prefetch([[maybe_unused]] const void* address) {
#ifdef __NVPTX__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#elif defined(__SPIR__)
  using Space = sycl::access::address_space;
  sycl::address_space_cast<Space::global_space, sycl::access::decorated::yes>(static_cast<const uint32_t*>(address))
      .prefetch(1);
#endif
}

template <class T, int Width, int Heads> struct Tile {
  using Workers = Group<Width, Heads>;
  static constexpr bool kIsWide = Width > 1;
  static constexpr int kKeys = 4;  // neighbours that a work-item takes at a time
  static constexpr int kQuad = Workers::kQuad;
  // For values it takes as many bytes at a time, but of more keys where its sums would otherwise pass 32 registers.
  static constexpr int kValueWidth = std::min(Width, 32 / Heads), kValues = kKeys * Width / kValueWidth;
  using Part = Pack<T, Width>;
  using ValuePart = Pack<T, kValueWidth>;
  using Quad = Pack<float, kQuad>;

  const Workers& group;
  const Shape& shape;
  const T* const keys;
  const int32_t count;

  // It has as many as it can hold of the keys [begin, end) of a KV head's cache.
  Tile(const Workers& group, const Shape& shape, const T* cache, int32_t begin, int32_t end)
      : group(group),
        shape(shape),
        keys(cache + int64_t(begin) * shape.head_dim),
        count(std::min(end - begin, int32_t{Workers::kTile})) {}

  // A short tile's values come with its keys.
  void start_fetching() const {
    fetch(keys);
    if (is_short()) fetch(values());
  }

  // `mask` starts at the tile's first key, and covers `masked` keys.
  void mark_seen(const uint8_t* mask, int32_t masked) const {
    group.each(padded(), [&](int32_t key) { group.shared.seen[key] = key < count && (key >= masked || mask[key]); });
  }

  // A team of lanes within a sub-group takes kKeys keys, side by side along the head.
  void score() const {
    const int32_t head_dim = shape.head_dim;
    if constexpr (kIsWide) {
      // A narrow team has fewer sums to exchange, and a wide one spreads a short tile over the whole work-group.
      const int32_t most_bits = count * group.lanes > group.items * kKeys ? 4 : 6;
      const int32_t bits =
          std::clamp(bits_for(uint32_t(head_dim) / Width), 2, std::min<int32_t>(most_bits, sycl::ctz(group.lanes)));
      const int32_t team = 1 << bits, lane = group.index & (team - 1), step = (group.items >> bits) * kKeys;
      int32_t first = (group.index >> bits) * kKeys;
      Part k[kKeys] = {};
      if (first < count && lane * Width < head_dim) load_keys(k, first, lane * Width);
#pragma nounroll
      for (int32_t start = (group.sub_group * group.lanes >> bits) * kKeys; start < count; start += step) {
        float sums[kKeys][Heads] = {};
#pragma nounroll
        for (int32_t at = lane * Width; at < head_dim; at += team * Width) {
          const Features<kKeys> now(k);
          const bool is_last = at + team * Width >= head_dim;
          const int32_t next = is_last ? first + step : first;
          if (next < count) load_keys(k, next, is_last ? lane * Width : at + team * Width);
          add_products(sums, now, at);
        }
        store_scores(sums, first, lane, team);
        first += step;
      }
      if (!is_short()) fetch(values());
    } else {
#pragma nounroll
      for (int32_t first = 0; first < count; first += kKeys) {
        float sums[kKeys][Heads] = {};
        each_column([&](int32_t at, bool is_own) {
          Part k[kKeys];
          load_keys(k, first, at);
          Features<kKeys> now(k);
          unrolled<kKeys>([&](int u) { now.of[u][0] = is_own ? now.of[u][0] : 0.0f; });
          add_products(sums, now, at);
        });
        store_scores(sums, first, group.index, group.items);
      }
    }
  }

  // A sub-group turns one head's scores into weights, and adds them to its running softmax.
  void weigh(int32_t head, float scale) const {
    auto& shared = group.shared;
    const auto replace_scores = [&](auto replacement) {
#pragma nounroll
      for (int32_t start = 0; start < count; start += group.lanes * kQuad) {
        const int32_t first = start + group.lane * kQuad;
        const Quad scores = Quad::load(&shared.scores[head][first]);
        Quad::of([&](int i) { return replacement(scores[i], first + i); }).store(&shared.scores[head][first]);
      }
    };
    if (shape.cap != 0) {
      replace_scores([&](float score, int32_t) { return soft_capped<Width>(score * scale, shape.cap); });
      scale = 1;
    }
    const float earlier = shared.peaks[head];
    const auto higher = [](float a, float b) { return b > a ? b : a; };
    float peak[1] = {higher(kLowest, earlier)}, total[1] = {};
    replace_scores([&](float score, int32_t key) {
      score = (key < count) & (shared.seen[key] != 0) ? score * scale : kNever;
      peak[0] = higher(peak[0], score);
      return score;
    });
    group.reduce(peak, group.lanes, higher);
    replace_scores([&](float score, int32_t) {
      const float weight = exp_of_nonpositive<T, Width>(score - peak[0]);
      total[0] += weight;
      return weight;
    });
    group.reduce(total, group.lanes);
    sycl::group_barrier(group.item.get_sub_group());  // every lane has read the earlier peak
    if (group.lane != 0) return;
    const float fade = exp_of_nonpositive<T, Width>(earlier - peak[0]);
    shared.peaks[head] = peak[0], shared.fades[head] = fade;
    shared.totals[head] = sycl::fma(shared.totals[head], fade, total[0]);
  }

  // Calls `finish(head, first feature, a Quad of the values' weighted sums)` for the first `heads` heads. With packs,
  // lines that span a head take turns along the keys.
  template <class Finish> void sum_values(int32_t heads, Finish finish) const {
    if constexpr (kIsWide) {
      constexpr int kHalf = kValues / 2;
      const int32_t bits = bits_for(uint32_t(shape.head_dim) / kValueWidth), line = group.index >> bits,
                    lines = group.items >> bits;
      const int32_t column = group.index & ((1 << bits) - 1),
                    at = std::min(column * kValueWidth, shape.head_dim - kValueWidth);
      float sums[Heads][kValueWidth] = {};
      ValuePart v[2][kHalf];
      unrolled<2>([&](int half) { load_values(v[half], line * kValues + half * kHalf, at); });
#pragma nounroll
      for (int32_t first = line * kValues; first < count; first += lines * kValues) {
        unrolled<2>([&](int half) {
          const Features<kHalf, kValueWidth> now(v[half]);
          load_values(v[half], first + lines * kValues + half * kHalf, at);
          add_weighted(sums, now, first + half * kHalf);
        });
      }
      join(sums, heads, std::min<int32_t>(lines, uint32_t(padded()) / kValues), bits, finish);
    } else {
      each_column([&](int32_t at, bool is_own) {
        float sums[Heads][1] = {};
#pragma unroll 4
        for (int32_t key = 0; key < count; ++key) {
          Part v[1];
          load_values(v, key, at);
          add_weighted(sums, Features<1>(v), key);
        }
        unrolled<Heads>([&](int h) {
          if (h < heads && is_own) finish(h, at, Quad{sums[h][0]});
        });
      });
    }
  }

 private:
  // Packs in fp32. Once they are here, the next packs can be loaded in their place.
  template <int Count, int Each = Width> struct Features {
    float of[Count][Each];

    explicit Features(const Pack<T, Each> (&packs)[Count]) {
      unrolled<Count * Each>([&](int n) { of[n / Each][n % Each] = packs[n / Each][n % Each]; });
    }
  };

  const T* values() const { return keys + shape.values_offset; }
  int32_t padded() const { return (count + kValues - 1) & -kValues; }
  static int32_t bits_for(uint32_t count) { return 32 - sycl::clz(count - 1); }  // log2, rounded up

  // Has the device's cache fetch a short tile's rows, or the first of a long one's, while the work-group is busy with
  // something else. On an H100 that saves 0.5 us of a short context, and fetching further ahead slows a long one.
  static constexpr int kLine = 64 / sizeof(T);
  bool is_short() const { return count * shape.head_dim <= 2 * group.items * kLine; }
  void fetch([[maybe_unused]] const T* rows) const {
    if constexpr (kIsWide) {
      unrolled<2>([&](int i) {
        const int32_t at = (i * group.items + group.index) * kLine;
        if (at < count * shape.head_dim && (i == 0 || is_short())) prefetch(rows + at);
      });
    }
  }

  // For single elements: calls `body(feature, is its own)`. At the head's end some lanes repeat another's.
  template <class Body> void each_column(Body body) const {
#pragma nounroll
    for (int32_t start = 0; start < shape.head_dim; start += group.items) {
      const int32_t at = std::min(start, shape.head_dim - group.items) + group.index;
      body(at, at >= start);
    }
  }

  void load_keys(Part (&to)[kKeys], int32_t first, int32_t at) const {
    unrolled<kKeys>([&](int u) { to[u] = Part::load(keys + (std::min(first + u, count - 1) * shape.head_dim + at)); });
  }

  // A value that is not seen is not read, as it may be NaN.
  template <int Count> void load_values(ValuePart (&to)[Count], int32_t first, int32_t at) const {
    const auto seen = Pack<uint8_t, Count>::load(&group.shared.seen[first & (Workers::kTile - 1)]);
    const T* const from = values() + (first * shape.head_dim + at);
    unrolled<Count>([&](int u) {
      to[u] = {};
      if ((first < count) & (seen[u] != 0)) to[u] = ValuePart::load(from + u * shape.head_dim);
    });
  }

  void add_products(float (&sums)[kKeys][Heads], const Features<kKeys>& k, uint32_t at) const {
    unrolled<Width / kQuad * Heads>([&](int n) {
      const int quad = n / Heads, h = n % Heads;
      const Quad query = Quad::load(&group.shared.queries[h][quad][at / Width * kQuad]);
      unrolled<kQuad * kKeys>([&](int m) {
        const int i = m / kKeys, u = m % kKeys;
        sums[u][h] = sycl::fma(query[i], k.of[u][quad * kQuad + i], sums[u][h]);
      });
    });
  }

  // Adds the team's sums. After two rounds each of four neighbours holds only one key's.
  void store_scores(const float (&sums)[kKeys][Heads], int32_t first, int32_t lane, int32_t team) const {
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

  template <int Count>
  void add_weighted(float (&sums)[Heads][kValueWidth], const Features<Count, kValueWidth>& v, int32_t first) const {
    unrolled<Heads>([&](int h) {
      const auto weights = Pack<float, Count>::load(&group.shared.scores[h][first]);
      unrolled<Count * kValueWidth>([&](int n) {
        const int u = n / kValueWidth, i = n % kValueWidth;
        sums[h][i] = sycl::fma(weights[u], v.of[u][i], sums[h][i]);
      });
    });
  }

  // Adds the sums of the first `lines` lines of 2^bits lanes in local memory, for all heads at once if they fit there.
  template <class Finish>
  void join(const float (&sums)[Heads][kValueWidth], int32_t heads, int32_t lines, int32_t bits, Finish finish) const {
    constexpr int kQuads = kValueWidth / kQuad;
    const int32_t used = lines << bits, at_once = used * Heads * kValueWidth <= Workers::kSums ? Heads : Heads / 2;
    const auto place = [&](int32_t row, int32_t index) { return &group.shared.sums[(row * used + index) * kQuad]; };
#pragma nounroll
    for (int32_t first = 0; first < heads; first += at_once) {
      group.synchronise();
      if (group.index < used) {
        unrolled<Heads * kQuads>([&](int row) {
          if (uint32_t(row / kQuads - first) >= uint32_t(at_once)) return;
          Quad::of([&](int i) {
            return sums[row / kQuads][row % kQuads * kQuad + i];
          }).store(place(row - first * kQuads, group.index));
        });
      }
      group.synchronise();
      group.each(std::min(at_once, heads - first) * kQuads << bits, [&](uint32_t number) {
        const uint32_t row = number >> bits, column = number & ((1 << bits) - 1);
        if (int32_t(column * kValueWidth) >= shape.head_dim) return;
        Quad sum{};
#pragma unroll 4
        for (int32_t line = 0; line < lines; ++line)
          sum.words += Quad::load(place(row, column) + (line * kQuad << bits)).words;
        finish(first + row / kQuads, column * kValueWidth + row % kQuads * kQuad, sum);
      });
    }
  }
};

}  // namespace attention
