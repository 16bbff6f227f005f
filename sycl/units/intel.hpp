// Intel's matrix instruction takes 8 tokens by as many rows of weights as a sub-group has lanes: 8 on Arc A-series, and
// 16 on the others. A lane owns a row, so codes meet x as they are, and a group's scale multiplies its finished sums.
#pragma once
#include "problem.hpp"

#ifdef __SPIR__
namespace units {
template <class Element> using Eight = Element __attribute__((ext_vector_type(8)));
}
template <class Inputs>
SYCL_EXTERNAL units::Eight<float> __spirv_SubgroupMatrixMultiplyAccumulateINTEL(int, Inputs, units::Eight<int>,
                                                                                units::Eight<float>, int);
#endif

namespace units {

template <int Lanes> struct Dpas {
  static constexpr int kTiles = 2;  // More would take more local memory than a core has for its work-items.
  static constexpr int kLanes = Lanes, kHalfRows = Lanes, kTokens = kTiles * kTile, kParts = 8, kLeastParts = 8;
  static constexpr int kSums = 2 * kTokens * kHalfRows;
  static int32_t place(int32_t token, int32_t half) { return (half * kTokens + token) * kHalfRows; }
  static constexpr int kTurn = 2;
  static constexpr bool kTakesExcess = true;

#ifdef __SPIR__
  // For each token of a tile, a lane's share of a slice.
  using Share = std::conditional_t<Lanes == 8, uint32_t, uint16_t>;
  using Inputs = Eight<std::make_signed_t<Share>>;

  template <class T> static Inputs load(const T* slice) {
    const auto* const global = (const __attribute__((opencl_global)) Share*)slice;
    return __builtin_bit_cast(Inputs, __spirv_SubgroupBlockReadINTEL<Eight<Share>>(global));
  }

  // Returns `sums` plus the products of each token with the lane's 16 weights.
  template <class T>
  static Eight<float> dpas([[maybe_unused]] Item item, Inputs x, Eight<int> pairs, Eight<float> sums) {
#ifdef XPU_OPS_EMULATE_MATRIX_UNITS  // for the tests: the instruction as its specification defines it
    constexpr int kEach = kSlice / Lanes;
#pragma nounroll
    for (int k = 0; k < kSlice; ++k) {
      unrolled<kTile>([&](int m) {
        const uint32_t input = sycl::select_from_group(item.get_sub_group(), uint32_t(Share(x[m])), k / kEach);
        sums[m] = sycl::fma(T::split(input, k % kEach), T::split(pairs[k / 2], k % 2), sums[m]);
      });
    }
    return sums;
#else
    constexpr int kPackedHalves = 0xc00, kPackedBFloats = 0x3000;
    return __spirv_SubgroupMatrixMultiplyAccumulateINTEL(kSlice, x, pairs, sums,
                                                         std::is_same_v<T, F16> ? kPackedHalves : kPackedBFloats);
#endif
  }

  template <class T, class Form, bool IsUsual> class Sweep {
    using Base = units::Base<T, Form, kTakesExcess>;
    static constexpr int kRuns = Chunk<T, Form>::kRuns, kBits = kBitsOf<Form>, kCentre = Base::kValue + kMiddle<Form>;
    static constexpr bool kMayShift = kBits && !IsUsual && !matmul::kMayPair<Form>;
    // Slices that share a scale, and such spans in a step.
    static constexpr int kSlices = kBits && IsUsual ? 2 : 1, kSpans = kChunks * kRuns * kRun / kSlice / kSlices;

    const Item item;
    const Operands<T, Form>& own;
    const int32_t lane;

    void add(int32_t step, const typename Operands<T, Form>::Row& row, float (&sums)[kTiles][kTile]) const {
      const auto number = [&](int i) { return step * kChunks + i; };
      Chunk<T, Form> chunks[kChunks];
      typename Operands<T, Form>::Numbers numbers[kChunks];
      unrolled<kChunks>([&](int i) { chunks[i] = own.template chunk<IsUsual>(row, number(i)); });
      own.template read<IsUsual>(numbers, [&](int) { return row; }, number);
      const uint32_t first = step * kSpans * kSlices * kTokens;
      const T* const inputs = own.inputs + first * kSlice;
      const float* const excesses = own.excesses + first;
      unrolled<kSpans>([&](int span) {
        float scale = 0, shift = 0;
        if constexpr (kBits) {
          const auto [scales, shifts] = numbers[span * kChunks / kSpans];
          const uint32_t side = kSpans > kChunks && span % 2 && own.is_split() ? 16 : 0;
          scale = own.shape.widened(scales >> side);
          if constexpr (kMayShift) shift = own.offset(shifts >> side, scale) * (-1.0f / kCentre);
        }
        Eight<int> pairs[kSlices];
        unrolled<kSlices * 8>([&](int i) {
          const int pair = span * kSlices * 8 + i;
          pairs[i / 8][i % 8] =
              pair_of<T, Form, Base>(chunks[pair / 4 / kRuns], pair % (4 * kRuns), own.layout, own.table);
        });
        unrolled<kTiles>([&](int t) {
          if (t && own.tokens <= t * kTile) return;
          const int32_t at = span * kSlices * kTokens + t * kTile;
          float (&sum)[kTile] = sums[t];
          Eight<float> excess = {}, products;
          if constexpr (kCentre) excess = *reinterpret_cast<const Eight<float>*>(excesses + at);
          unrolled<kTile>([&](int m) { products[m] = kBits ? excess[m] : sum[m]; });
          unrolled<kSlices>(
              [&](int s) { products = dpas<T>(item, load(inputs + (at + s * kTokens) * kSlice), pairs[s], products); });
          unrolled<kTile>([&](int m) {
            sum[m] = kBits ? sycl::fma(products[m], scale, sum[m]) : products[m];
            if constexpr (kMayShift) sum[m] = sycl::fma(excess[m], shift, sum[m]);
          });
        });
      });
    }

   public:
    Sweep(Item item, const Operands<T, Form>& own) : item(item), own(own), lane(item.get_local_id(1) % Lanes) {}

    // The registers hold one half at a time.
    void run(float* out) const {
      const int32_t line = sycl::group_broadcast(item.get_sub_group(), own.line);
#pragma nounroll
      for (int32_t half = 0; half < 2; ++half) {
        float sums[kTiles][kTile] = {};
#pragma nounroll
        for (int32_t step = line; step * kChunks < own.layout.chunks; step += own.lines)
          add(step, own.row(half, lane), sums);
        own.leave_table(item);
        unrolled<kTokens>([&](int t) { out[place(t, half) + lane] = sums[t / kTile][t % kTile]; });
      }
    }
  };
#endif
};

}  // namespace units
