// NVIDIA's matrix instruction takes 16 rows of weights by 8 tokens. Four lanes share a row, each with a chunk and so a
// group of its own, so the scale goes into the weights. They round to T there, as dequantised ones do.
#pragma once
#include "problem.hpp"

namespace units {

template <int Tiles> struct Mma {
  static constexpr int kLanes = 32, kHalfRows = 16, kTokens = Tiles * kTile, kParts = Tiles > 2 ? 8 : 16,
                       kLeastParts = 4;
  static constexpr int kTokenStep = 2 * kHalfRows + 4;  // among the sums, which the lanes then store to 32 banks
  static constexpr int kSums = kTokens * kTokenStep;
  static int32_t place(int32_t token, int32_t half) { return token * kTokenStep + half * kHalfRows; }
  static constexpr int kTurn = 4;
  static constexpr bool kTakesExcess = false;

#ifdef __NVPTX__
  template <class T, class Form, bool IsUsual> class Sweep {
    using Base = units::Base<T, Form, kTakesExcess>;
    static constexpr int kRuns = Chunk<T, Form>::kRuns, kBits = kBitsOf<Form>, kRows = 4;  // two of each half
    static constexpr int kSlices = IsUsual || kRuns < 4 ? 1 : 2;                           // that have a scale each
    static constexpr bool kIsHalf = std::is_same_v<T, F16>, kMayShift = !IsUsual && !matmul::kMayPair<Form>;

    struct Loaded {
      Chunk<T, Form> chunks[kRows];
      typename Operands<T, Form>::Numbers numbers[kRows];
    };

    const Item item;
    const Operands<T, Form>& own;
    const int32_t lane;
    float sums[2][Tiles][4] = {};

    static uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
      if constexpr (kIsHalf) {
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
      } else {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
      }
      return a;
    }

    static void mma(float (&c)[4], const uint32_t* upper, const uint32_t* lower, uint32_t x0, uint32_t x1) {
#define XPU_OPS_MMA(type)                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "         \
      "{%0,%1,%2,%3};"                                       \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])       \
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(x0), "r"(x1))
      if constexpr (kIsHalf) {
        XPU_OPS_MMA("f16");
      } else {
        XPU_OPS_MMA("bf16");
      }
#undef XPU_OPS_MMA
    }

    Loaded load(int32_t step) const {
      const int32_t number = step * kChunks + lane % 4;
      const auto row = [&](int r) { return own.row(r / 2, r % 2 * 8 + lane / 4); };
      Loaded to;
      unrolled<kRows>([&](int r) { to.chunks[r] = own.template chunk<IsUsual>(row(r), number); });
      own.template read<IsUsual>(to.numbers, row, [&](int) { return number; });
      return to;
    }

    // Two codes less the middle one, exactly.
    uint32_t centred(const Chunk<T, Form>& chunk, int pair) const {
      constexpr uint32_t kOnes = kIsHalf ? 0x3c003c00 : 0x3f803f80, kSigns = 0x80008000;
      if constexpr (matmul::kHasTable<Form>) {
        return pair_of<T, Form, Base>(chunk, pair, own.layout, own.table);
      } else if constexpr (!Base::kMasks) {  // the top bit picks -128 or -256
        const uint32_t codes = quad_of<T, Form>(chunk, pair / 2) >> pair % 2 * 8;
        return fma((codes & 0x007f007f) | own.layout.bases, kOnes,
                   (codes & 0x00800080) ^ (own.layout.bases | kSigns | 0x00800080));
      } else {
        return fma(pair_of<T, Form, Base>(chunk, pair, own.layout, own.table), kOnes,
                   Base::kPair | kSigns | kMiddle<Form> * 0x10001);
      }
    }

    void multiply(const Loaded& loaded, int32_t step) {
      uint32_t scales[kRows], offsets[kRows];
      const auto* const inputs =
          reinterpret_cast<const uint32_t*>(own.inputs) + (step * kRuns * Tiles * kLanes + lane) * 4;
      unrolled<kRuns>([&](int run) {
        const int slice = run * kSlices / kRuns;
        if (kBits && run * kSlices % kRuns == 0 && (!slice || own.is_split())) {
          unrolled<kRows>([&](int r) {
            const float scale = own.shape.widened(loaded.numbers[r].scales >> 16 * slice);
            const float offset = kMayShift ? own.offset(loaded.numbers[r].shifts >> 16 * slice, scale) : 0.0f;
            scales[r] = T::join(scale, scale), offsets[r] = kMayShift ? T::join(offset, offset) : 0x80008000;
          });
        }
        Words x[Tiles];
        unrolled<Tiles>([&](int t) { x[t] = Words::load(inputs + (run * Tiles + t) * kLanes * 4); });
        unrolled<2>([&](int half) {
          uint32_t pairs[2][4];
          unrolled<8>([&](int i) {
            const int r = 2 * half + i / 4, pair = 4 * run + i % 4;
            if constexpr (kBits) {
              pairs[i / 4][i % 4] = fma(centred(loaded.chunks[r], pair), scales[r], offsets[r]);
            } else {
              pairs[i / 4][i % 4] = pair_of<T, Form, Base>(loaded.chunks[r], pair, own.layout, own.table);
            }
          });
          unrolled<2 * Tiles>([&](int i) {
            const int t = i % Tiles, p = i / Tiles * 2;
            mma(sums[half][t], pairs[0] + p, pairs[1] + p, x[t][p], x[t][p + 1]);
          });
        });
      });
    }

   public:
    Sweep(Item item, const Operands<T, Form>& own) : item(item), own(own), lane(item.get_local_id(1) % kLanes) {}

    // Two steps a trip, each in flight while the other is multiplied.
    void run(float* out) {
      const int32_t steps = ceil_div(own.layout.chunks, kChunks);
      Loaded first = load(own.line), second;
#pragma nounroll
      for (int32_t step = own.line; step < steps; step += 2 * own.lines) {
        const bool has_second = step + own.lines < steps;
        if (has_second) second = load(step + own.lines);
        multiply(first, step);
        if (!has_second) break;
        if (step + 2 * own.lines < steps) first = load(step + 2 * own.lines);
        multiply(second, step + own.lines);
      }
      own.leave_table(item);
      unrolled<2 * Tiles * 4>([&](int n) {
        const int half = n / 4 / Tiles, t = n / 4 % Tiles, i = n % 4;
        out[place(t * kTile + lane % 4 * 2 + i % 2, half) + i / 2 * 8 + lane / 4] = sums[half][t][i];
      });
    }
  };
#endif
};

}  // namespace units
