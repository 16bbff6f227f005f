// Sorts distinct 64-bit keys on the device, with no atomics.
#pragma once
#include "tiles.hpp"

constexpr int32_t kFirstRun = 256;

inline Grid first_runs(int32_t count) { return {uint32_t(ceil_div(count, kFirstRun)), 1, kFirstRun}; }

// For a kernel launched on first_runs(count): writes `key(i)` for i in [0, count), in sorted runs of kFirstRun.
template <class Key> void write_runs(Item item, uint64_t* keys, int32_t count, Key key) {
  auto& run = *sycl::ext::oneapi::group_local_memory_for_overwrite<uint64_t[kFirstRun]>(item.get_group());
  const int32_t start = group_number(item) * kFirstRun, lane = item.get_local_id(1);
  const uint64_t own = start + lane < count ? key(start + lane) : ~uint64_t(0);
  run[lane] = own;
  sycl::group_barrier(item.get_group());
  int32_t smaller = 0;
#pragma unroll 16
  for (int32_t other = 0; other < kFirstRun; ++other) smaller += run[other] < own;
  if (start + lane < count) keys[start + smaller] = own;
}

// Merges each kWays sorted runs into one. A key's place is the number of smaller keys in the runs, which its
// work-item finds by kWays binary searches in step, so that their loads overlap.
struct MergeRuns {
  static constexpr int kWays = 8;

  static void run(Item item, const uint64_t* keys, uint64_t* merged, uint32_t run, Tiles<1> tiles) {
    tiles.each_column(item, [&](int32_t at) {
      const uint64_t key = keys[at];
      const uint32_t start = at & -(run * kWays);
      uint32_t smaller[kWays] = {};
      for (uint32_t step = run; step > 0; step /= 2) {
        unrolled<kWays>([&](int way) {
          const uint32_t tried = smaller[way] + step, last = start + way * run + tried - 1;
          const bool exists = tried <= run && last < uint32_t(tiles.columns);
          if (exists & (keys[exists ? last : at] < key)) smaller[way] = tried;
        });
      }
      uint32_t place = start;
      unrolled<kWays>([&](int way) { place += smaller[way]; });
      merged[place] = key;
    });
  }
};

// Merges what write_runs left in `keys`. Returns whichever of it and `spare` then holds the sorted keys.
inline const uint64_t* merge_runs(Queue& queue, uint64_t* keys, uint64_t* spare, int32_t count) {
  const auto tiles = Tiles<1>::of(queue, 1, count);
  for (int64_t run = kFirstRun; run < count; run *= MergeRuns::kWays) {
    launch<MergeRuns>(queue, tiles.grid(), static_cast<const uint64_t*>(keys), spare, uint32_t(run), tiles);
    std::swap(keys, spare);
  }
  return keys;
}
