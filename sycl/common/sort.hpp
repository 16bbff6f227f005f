// Sorts distinct 64-bit keys on the device, with no atomics, barriers or local memory.
#pragma once
#include "tiles.hpp"

// Merges each kWays sorted runs into one. A key's place is the number of smaller keys in the runs, which its
// work-item finds by kWays binary searches in step, so that their loads overlap.
struct MergeRuns {
  static constexpr int kWays = 8;

  static void run(Item item, const uint64_t* keys, uint64_t* merged, int32_t run, Tiles<1> tiles) {
    tiles.each_column(item, [&](int32_t at) {
      const uint64_t key = keys[at];
      const int32_t start = at & -(run * kWays);
      int32_t smaller[kWays] = {};
      for (int32_t step = run; step > 0; step /= 2) {
        unrolled<kWays>([&](int way) {
          const int32_t tried = smaller[way] + step, last = start + way * run + tried - 1;
          const bool exists = tried <= run && last < tiles.columns;
          if (exists & (keys[exists ? last : at] < key)) smaller[way] = tried;
        });
      }
      int32_t place = start;
      unrolled<kWays>([&](int way) { place += smaller[way]; });
      merged[place] = key;
    });
  }
};

// Returns whichever of `keys` and `spare`, each of `count` elements, then holds the sorted keys.
inline const uint64_t* sort_keys(Queue& queue, uint64_t* keys, uint64_t* spare, int32_t count) {
  const auto tiles = Tiles<1>::of(queue, 1, count);
  for (int32_t run = 1; run < count; run *= MergeRuns::kWays) {
    launch<MergeRuns>(queue, tiles.grid(), static_cast<const uint64_t*>(keys), spare, run, tiles);
    std::swap(keys, spare);
  }
  return keys;
}
