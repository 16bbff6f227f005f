// What one work-item of a matmul reads from one row of weights in one step, for each way to store a matrix.
// A chunk covers kRuns runs of Width neighbouring columns, so that a pack of the input serves each run.
#pragma once
#include "../common/pack.hpp"

namespace matmul {

struct Dense {};                      // weights of the input's type
template <int Bits> struct Codes {};  // unsigned codes, with a scale for each group: see docs/weights.md

template <class Form> constexpr int kBitsOf = 0;
template <int Bits> constexpr int kBitsOf<Codes<Bits>> = Bits;

// The floats 256 and 16, and the code that stands for 0 where there are no zeros or offsets. The floats are kernel
// arguments: beside a second constant, NVIDIA's three-way logic instruction would become two.
struct Constants {
  uint32_t of_256 = 0x43800000, of_16 = 0x41800000;
  float middle = 0;
};

// Of codes, a chunk has Bytes bytes.
template <class T, class Form, int Width, int Bytes = Width> struct Chunk;

template <class T, int Width, int Bytes> struct Chunk<T, Dense, Width, Bytes> {
  static constexpr int kRuns = 1;
  Pack<T, Width> weights;

  static Chunk load(const uint8_t* row, int32_t number) {
    return {Pack<T, Width>::load(reinterpret_cast<const T*>(row) + number * Width)};
  }
  static int32_t column(int32_t number, int) { return number * Width; }
  float value(int, int i, Constants) const { return weights[i]; }
};

// Converting an integer is slow on a GPU. So a code is masked into the mantissa of 256 or of 16, where its lowest bit
// is worth 1. `value` is the code less the middle one, plus `excess`, which the caller takes off later. That costs up
// to 8 of fp32's 24 bits, so beside fp32 inputs it is taken off at once.
template <class T, int Bits, int Width, int Bytes> struct Chunk<T, Codes<Bits>, Width, Bytes> {
  // Of a block's 16 bytes, the low nibbles are its first 16 columns and the high ones the rest. A chunk of fewer bytes
  // takes one nibble of each, and is one run.
  static constexpr bool kTakesOneNibble = Bits == 4 && Bytes < kPackBytes;
  static constexpr int kRuns = kTakesOneNibble ? 1 : 8 * Bytes / Bits / Width;
  using Words = Pack<uint32_t, Bytes / 4>;
  Words words;

  static Chunk load(const uint8_t* row, int32_t number) {
    const uint32_t first = column(number, 0);
    const uint32_t byte = kTakesOneNibble ? first / 32 * 16 + first % 16 : number * Bytes;
    const Words words = Words::load(reinterpret_cast<const uint32_t*>(row + byte));
    return {kTakesOneNibble ? Words::of([&](int i) { return words[i] >> (first / 16 % 2 * 4); }) : words};
  }
  static constexpr int nibble(int run) { return run * Width / Bytes; }
  static int32_t column(int32_t number, int run) { return (number * kRuns + run) * Width; }
  static float excess(int run, Constants constants) { return sizeof(T) == 2 ? base(run) + constants.middle : 0; }

  float value(int run, int i, Constants constants) const {
    const int byte = (run * Width + i) % Bytes, shift = 15 - 8 * (byte % 4);
    const uint32_t word = words[byte / 4], moved = shift > 0 ? word << shift : word >> -shift;
    const uint32_t mask = (Bits == 8 ? 0xff : nibble(run) ? 0xf0 : 0x0f) << 15;
    const float raised = sycl::bit_cast<float>((moved & mask) | (nibble(run) ? constants.of_16 : constants.of_256));
    return sizeof(T) == 2 ? raised : raised - (base(run) + constants.middle);
  }

 private:
  static constexpr float base(int run) { return nibble(run) ? 16 : 256; }
};

}  // namespace matmul
