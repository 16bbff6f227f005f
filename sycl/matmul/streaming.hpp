// The mapping for single elements, which is the CPU device's. A work-group is one sub-group, which there is one vector.
// It readies a span of x in local memory, and runs along a row or two of each half at a time, so that
// memory is read in order. Several rows of x share the unpacking, four or two at a time.
//
// What is the same in all lanes stays so, and only a row's end is masked: the CPU device has no masks for 8- and 16-bit
// elements, and takes a branch for each lane.
#pragma once
#include "finish.hpp"

namespace matmul {

template <class T, class Form, class Block, int Width> class Streaming {
  static constexpr int kBits = kBitsOf<Form>, kLeastGroup = 16, kMaxLanes = 64;
  static constexpr int kInputs = Block::kInputs, kSpan = kInputs == 1 ? 2048 : 1024;
  static constexpr int kRows = Block::kRows, kHalf = kRows / 2, kSquares = 2 * kMaxLanes;

  // Taking the middle code off later, and meeting a whole byte, cost bits that fp32 inputs would miss.
  static constexpr bool kFolds = sizeof(T) == 2;
  static constexpr bool kMayBeUsual = !kHasTable<Form> && !kHasHighBits<Form>;

 public:
  struct alignas(64) Shared {
    float inputs[kInputs][kSpan], starts[kInputs][kBits && kMayBeUsual ? kSpan / 2 : 1];
    float scales[kRows][kSpan / kLeastGroup], offsets[kRows][kSpan / kLeastGroup];  // of the span's groups
    float sums[1][kSquares + 1];
  };

 private:
  const Share<T>& share;
  const Shape& shape;
  const T *const x, *const gain;
  const sycl::sub_group sub_group;
  const int32_t lane, lanes;

  // Calls `body(i)` for the lane's share of [0, count).
  template <class Body> void each(int32_t count, Body body) const {
    int32_t start = 0;
    for (; start + lanes <= count; start += lanes) body(start + lane);
    if (start + lane < count) body(start + lane);
  }

  // Within its half. A half's rows are far apart, so that each goes on where it was. One past the last repeats it.
  int32_t place_of(int32_t first, int r) const { return first + r % kHalf * (lanes / kHalf); }
  int64_t row_of(int32_t first, int r) const { return std::min(place_of(first, r), share.last); }

  float total(float own) const { return sycl::reduce_over_group(sub_group, own, sycl::plus<float>()); }

  // Symmetric groups of whole blocks, the usual form, take one scale for a pair of codes.
  bool is_usual() const { return kBits && kMayBeUsual && !share.halves[0].shifts && shape.group_size.value % 32 == 0; }

  // Calls `body(block, at)`: the lane takes the columns `block + at + lane` and 16 further on.
  template <class Body> void each_block(int32_t count, Body body) const {
    for (uint32_t block = 0; block < uint32_t(count); block += 32) {
      for (uint32_t at = 0; at < 16; at += lanes) body(block, at);
    }
  }

  // Returns the lane's sum of squares.
  float ready(float* inputs, float* starts, const T* row, int32_t first, int32_t count) const {
    float squares = 0;
    each(count, [&](int32_t i) {
      const float input = inputs[i] = row[first + i];
      squares = sycl::fma(input, input, squares);
    });
    if (gain) each(count, [&](int32_t i) { inputs[i] *= gain[first + i] + shape.gain_shift; });
    if (kFolds && is_usual()) fold_blocks(inputs, starts, count);
    return squares;
  }

  // A pair of codes then costs two fmas, and their scale one: the middle code's share is where the sum starts. With 4
  // bits the first input meets the whole byte, and the second, which meets its high nibble in place, makes up for it.
  void fold_blocks(float* inputs, float* starts, int32_t count) const {
    each_block(count, [&](uint32_t block, uint32_t at) {
      float* const low = inputs + block + at + lane;
      (starts + block / 2 + at)[lane] = -shape.constants.middle * (low[0] + low[16]);
      if (kBits == 4) low[16] = sycl::fma(low[16], 1.0f / 16, -low[0]);
    });
  }

  template <bool IsUsual> void ready_groups(Shared& shared, int32_t row, int32_t first_group, int32_t count) const {
    const auto ready = [&](int32_t i) {
      unrolled<kRows>([&](int r) {
        const Matrix<T>& matrix = share.halves[r / kHalf];
        const int64_t first = row_of(row, r) * shape.groups + first_group;
        const float scale = shared.scales[r][i] = shape.widened((matrix.scales + first)[i]);
        if (IsUsual) return;
        shared.offsets[r][i] = matrix.shifts ? shape.offset(shape.widened((matrix.shifts + first)[i]), scale)
                                             : -shape.constants.middle * scale;
      });
    };
    if (count < lanes) each(count, ready);
    // The last step overlaps the one before, in place of a mask.
    for (int32_t start = 0; start < count; start += lanes) {
      if (count >= lanes) ready(std::min(start, count - lanes) + lane);
      sycl::group_barrier(sub_group);
    }
  }

  // Adds the products of the span that starts at column `first` with each half's rows from `row`.
  template <bool IsUsual, int Inputs>
  void multiply(Shared& shared, float (&sums)[Inputs][kRows], int32_t row, int32_t first, int32_t count) const {
    const int64_t start = first * (kHasHighBits<Form> ? 4 : kBits ? kBits : 8 * int64_t(sizeof(T))) / 8;
    const uint8_t* weights[kRows];
    unrolled<kRows>(
        [&](int r) { weights[r] = share.halves[r / kHalf].weights + row_of(row, r) * shape.row_bytes + start; });
    if constexpr (kBits == 0) {
      each(count, [&](int32_t i) {
        unrolled<kRows>([&](int r) {
          const float weight = reinterpret_cast<const T*>(weights[r])[i];
          unrolled<Inputs>([&](int t) { sums[t][r] = sycl::fma(weight, shared.inputs[t][i], sums[t][r]); });
        });
      });
    } else {
      const auto group_of = [&](int32_t column) { return shape.group_size.divide(first + column).quotient; };
      const int32_t first_group = group_of(0);
      ready_groups<IsUsual>(shared, row, first_group, group_of(count - 1) + 1 - first_group);
      const auto add = [&](int r, uint32_t block, uint32_t at) {
        const auto byte = [&](int side) -> int32_t {
          return (weights[r] + (kBits == 8 ? block + 16 * side : block / 2) + at)[lane];
        };
        const auto input = [&](int side, int t) { return (shared.inputs[t] + block + 16 * side + at)[lane]; };
        if constexpr (IsUsual) {
          const auto code = [&](int side) {
            if constexpr (kFolds) return float(kBits == 8 || !side ? byte(side) : byte(0) & shape.high_nibble);
            return float((kBits == 8 ? byte(side)
                          : side     ? byte(0) >> 4
                                     : byte(0) & ~shape.high_nibble) -
                         (1 << kBits) / 2);
          };
          const float scale = shared.scales[r][group_of(block) - first_group];
          unrolled<Inputs>([&](int t) {
            const float low = kFolds ? sycl::fma(code(0), input(0, t), (shared.starts[t] + block / 2 + at)[lane])
                                     : code(0) * input(0, t);
            sums[t][r] = sycl::fma(sycl::fma(code(1), input(1, t), low), scale, sums[t][r]);
          });
        } else {
          unrolled<2>([&](int side) {
            const int32_t group = group_of(block + 16 * side) - first_group;
            int32_t code = kBits == 8 ? byte(side) : side ? byte(0) >> 4 : byte(0) & ~shape.high_nibble;
            if constexpr (kHasHighBits<Form>) {  // a half block's are in one word, which all lanes share
              const HighBits high{kBits - 4};
              const auto* const words = reinterpret_cast<const uint32_t*>(weights[r] - start + shape.length / 2);
              code |= high.of(16 * side + at + lane, words[high.word((first + block) / 4 + 4 * side)]);
            }
            const float value = kHasTable<Form> ? share.table[code] : code;
            const float weight = sycl::fma(value, shared.scales[r][group], shared.offsets[r][group]);
            unrolled<Inputs>([&](int t) { sums[t][r] = sycl::fma(weight, input(side, t), sums[t][r]); });
          });
        }
      };
      each_block(count, [&](uint32_t block, uint32_t at) { unrolled<kRows>([&](int r) { add(r, block, at); }); });
      sycl::group_barrier(sub_group);
    }
  }

  // Returns how many rows of x it took, from `first`. One past the last repeats it.
  template <int Inputs>
  int32_t finish(Item item, Shared& shared, int32_t first, const Adapters& adapters, const T* residual, T* y) const {
    const T* inputs[Inputs];
    unrolled<Inputs>(
        [&](int t) { inputs[t] = x + std::min(first + t, shape.inputs - 1) * shape.x_bytes / uint32_t(sizeof(T)); });
    Totals totals[Inputs] = {};
    sum_up(shared, inputs, totals);
#pragma nounroll
    for (int32_t input = first; input < std::min(first + Inputs, shape.inputs); ++input) {
      unrolled<2>([&](int half) { shared.sums[0][half * kMaxLanes + lane] = totals[0].products[half]; });
      if (lane == 0) shared.sums[0][kSquares] = totals[0].squares;
      unrolled<Inputs - 1>([&](int t) { totals[t] = totals[t + 1]; });
      sycl::group_barrier(sub_group);
      for (int32_t start = 0; start < share.count(shape); start += lanes) {
        const auto place = [](bool half, int32_t row) { return half * kMaxLanes + row; };
        Result<T>(input, start + lane, share, residual, shape)
            .template store<1>(y, shared.sums, place, kSquares, true, Part(item), 0, share, adapters, shape);
      }
      sycl::group_barrier(sub_group);
    }
    return Inputs;
  }

 public:
  // Of a row of x: its products with each half's row of the lane's number, and its sum of squares.
  struct Totals {
    float products[2], squares;
  };

  Streaming(Item item, const Share<T>& share, const T* x, const T* gain, const Shape& shape)
      : share(share),
        shape(shape),
        x(x),
        gain(gain),
        sub_group(item.get_sub_group()),
        lane(item.get_local_id(1)),
        lanes(sub_group.get_max_local_range()[0]) {}

  template <int Inputs> void sum_up(Shared& shared, const T* const (&inputs)[Inputs], Totals (&totals)[Inputs]) const {
    for (int32_t first = 0; first < shape.length; first += kSpan) {
      const int32_t count = std::min(int(kSpan), shape.length - first);
      unrolled<Inputs>(
          [&](int t) { totals[t].squares += ready(shared.inputs[t], shared.starts[t], inputs[t], first, count); });
      sycl::group_barrier(sub_group);
      for (int32_t row = 0; row < lanes / kHalf && row <= share.last; ++row) {
        float sums[Inputs][kRows] = {};
        is_usual() ? multiply<kMayBeUsual>(shared, sums, row, first, count)
                   : multiply<false>(shared, sums, row, first, count);
        unrolled<Inputs * kRows>([&](int i) {
          const int t = i / kRows, r = i % kRows;
          const float sum = total(sums[t][r]);
          totals[t].products[r / kHalf] += lane == place_of(row, r) ? sum : 0.0f;
        });
      }
      sycl::group_barrier(sub_group);
    }
    unrolled<Inputs>([&](int t) { totals[t].squares = total(totals[t].squares); });
  }

  void run(Item item, const Adapters& adapters, const T* residual, T* y) const {
    auto& shared = *sycl::ext::oneapi::group_local_memory_for_overwrite<Shared>(item.get_group());
    if constexpr (kInputs == 1) {
      finish<1>(item, shared, 0, adapters, residual, y);
    } else {
      for (int32_t first = 0; first < shape.inputs;) {
        first += shape.inputs - first > 2 ? finish<kInputs>(item, shared, first, adapters, residual, y)
                                          : finish<2>(item, shared, first, adapters, residual, y);
      }
    }
  }
};

}  // namespace matmul
