// A work-group of decode attention: its place in the grid, its local memory, and how its work-items exchange values.
#pragma once
#include "problem.hpp"

namespace attention {

// The work-items of a work-group with packs. One without is a sub-group, but takes the place of kNarrowGroup of them: a
// core of the CPU, or 16 KB of a GPU's local memory.
constexpr int kGroup = 256, kNarrowGroup = 128;

// What a work-group does: one split of one token's sequence, for a bundle of one KV head's query heads.
struct Job {
  int32_t split, token, kv_head, first_head, heads;

  Job(Item item, int32_t bundle_size, const Shape& shape) {
    const auto by_bundle = shape.bundles.divide(group_number(item));
    const auto by_head = shape.kv_heads.divide(by_bundle.quotient);
    const auto by_split = shape.splits.count.divide(by_head.quotient);
    split = by_split.remainder, token = by_split.quotient, kv_head = by_head.remainder;
    first_head = kv_head * shape.heads_per_kv + by_bundle.remainder * bundle_size;
    heads = std::min(bundle_size, shape.heads_per_kv - by_bundle.remainder * bundle_size);
  }
};

template <int Width, int Heads> struct Group {
  static constexpr bool kIsWide = Width > 1;
  static constexpr int kHeadDim = Heads > 4 ? kMaxHeadDim / 2 : kMaxHeadDim;  // at most
  static constexpr int kTile = kIsWide ? 4096 / Heads : 64;                   // keys whose scores are held at once
  static constexpr int kQuad = std::min(Width, 4);  // floats that one access to local memory moves
  static constexpr int kSums = Heads * kTile;
  static constexpr int kSubGroups = kIsWide ? kGroup / 4 : 1;

  // With packs it is under 32 KB: the 128 KB of an Intel core then hold the four work-groups that the core can run.
  struct alignas(kPackBytes) Shared {
    float queries[Heads][Width / kQuad][kHeadDim / Width * kQuad];  // by a pack's quads, which avoids bank conflicts
    union {
      float new_token[2][kHeadDim];  // its key and its value, before their norms' factors
      float scores[Heads][kTile];    // and then their weights
      float sums[kSums];             // the work-items' quads of weighted sums
    };
    uint8_t seen[kTile];
    float squares[Heads + 2][kSubGroups];             // of the queries, the key and the value
    float peaks[Heads], totals[Heads], fades[Heads];  // the running softmax, and the factor on the earlier tiles
  };

  const Item item;
  Shared& shared;
  const int32_t index, items;  // the work-item's number, and how many there are
  const int32_t lanes, lane, sub_group, sub_groups;

  // `zero` is 0. If the compiler cannot see that, it computes anew what follows from the work-item's number.
  explicit Group(Item item, int32_t zero = 0)
      : item(item),
        shared(*sycl::ext::oneapi::group_local_memory_for_overwrite<Shared>(item.get_group())),
        index(item.get_local_id(1) + (kIsWide ? zero : 0)),
        items(item.get_local_range(1)),
        lanes(kIsWide ? item.get_sub_group().get_max_local_range()[0] : items),
        lane(kIsWide ? index & (lanes - 1) : index),
        sub_group(kIsWide ? index >> sycl::ctz(lanes) : 0),
        sub_groups(kIsWide ? items >> sycl::ctz(lanes) : 1) {}

  float& query(int head, uint32_t at) const {
    return shared.queries[head][at % Width / kQuad][at / Width * kQuad + at % kQuad];
  }

  // A work-group's barrier, even one that is never reached, would slow the CPU device.
  template <bool FencesGlobal = false> void synchronise() const {
    using Space = sycl::access::fence_space;
    if constexpr (kIsWide) {
      item.barrier(FencesGlobal ? Space::global_and_local : Space::local_space);
    } else {
      sycl::group_barrier(item.get_sub_group());
    }
  }

  // Calls `body(i)` for the work-item's share of [0, count).
  template <class Body> void each(int32_t count, Body body) const {
#pragma nounroll
    for (int32_t start = 0; start < count; start += items) {
      if (start + index < count) body(start + index);
    }
  }

  // Every mask is a constant: on Intel's GPUs a shuffle by a variable one is an indirect move.
  float from_lane(float value, int mask) const { return sycl::permute_group_by_xor(item.get_sub_group(), value, mask); }

  // Reduces each value over a team of neighbouring lanes, after the first `Done` rounds of that.
  template <int Done = 0, int Count, class Combine = sycl::plus<float>>
  void reduce(float (&values)[Count], int32_t team, Combine combine = {}) const {
    unrolled<(kIsWide ? 6 : 4) - Done>([&](int round) {
      const int mask = 1 << (Done + round);
      if (mask >= lanes || mask >= team) return;
      unrolled<Count>([&](int i) { values[i] = combine(values[i], from_lane(values[i], mask)); });
    });
  }
};

}  // namespace attention
