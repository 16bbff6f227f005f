// What one work-item of a matmul reads from one row of weights in one step, for each way to store a matrix.
// A chunk covers kRuns runs of Width neighbouring columns, so that a pack of the input serves each run.
#pragma once
#include "../common/codes.hpp"

namespace matmul {

struct Dense {};                      // weights of the input's type
template <int Bits> struct Codes {};  // unsigned codes, with a scale for each group: see docs/weights.md
struct TableCodes {};                 // 4-bit codes that index a table of values, with such scales

template <class Form> constexpr int kBitsOf = 0;
template <int Bits> constexpr int kBitsOf<Codes<Bits>> = Bits;
template <> constexpr int kBitsOf<TableCodes> = 4;

template <class Form> constexpr bool kHasTable = std::is_same_v<Form, TableCodes>;
template <class Form> constexpr bool kHasHighBits = kBitsOf<Form> == 5 || kBitsOf<Form> == 6;
// Such a form has no zeros or offsets. In their place, the second half of a block may have a scale of its own.
template <class Form> constexpr bool kMayPair = kHasTable<Form> || kBitsOf<Form> == 6;

// Calls `body(Tag<Form>{})` for a low-bit form.
template <class Body> void with_codes(int64_t bits, bool has_table, Body body) {
  if (has_table) return body(Tag<TableCodes>{});
  if (bits == 4) return body(Tag<Codes<4>>{});
  if (bits == 5) return body(Tag<Codes<5>>{});
  if (bits == 6) return body(Tag<Codes<6>>{});
  body(Tag<Codes<8>>{});
}

// The floats 256, 16 and 128, and the code that stands for 0 where there are no zeros or offsets. The floats are
// kernel arguments: beside a second constant, NVIDIA's three-way logic or byte permutation would be two instructions.
struct Constants {
  uint32_t of_256 = 0x43800000, of_16 = 0x41800000;
  float middle = 0;
  uint32_t of_128 = 0x43000000;
};

// Of codes, a chunk has Bytes bytes, and any high bits. `load` finds those `to_high` bytes after `row`.
template <class T, class Form, int Width, int Bytes = Width, bool = kHasHighBits<Form>> struct Chunk;

template <class T, int Width, int Bytes> struct Chunk<T, Dense, Width, Bytes, false> {
  static constexpr int kRuns = 1;
  Pack<T, Width> weights;

  static Chunk load(const uint8_t* row, int32_t number, uint32_t) {
    return {Pack<T, Width>::load(reinterpret_cast<const T*>(row) + number * Width)};
  }
  static int32_t column(int32_t number, int) { return number * Width; }
  float value(int, int i, Constants, const float*) const { return weights[i]; }
};

// Converting an integer is slow on a GPU. So a code is masked into the mantissa of 256 or of 16, where its lowest bit
// is worth 1. `value` is the code less the middle one, plus `excess`, which the caller takes off later. That costs up
// to 8 of fp32's 24 bits, so beside fp32 inputs it is taken off at once.
template <class T, int Bits, int Width, int Bytes> struct Chunk<T, Codes<Bits>, Width, Bytes, false> {
  // Of a block's 16 bytes, the low nibbles are its first 16 columns and the high ones the rest. A chunk of fewer bytes
  // takes one nibble of each, and is one run.
  static constexpr bool kTakesOneNibble = Bits == 4 && Bytes < kPackBytes;
  static constexpr int kRuns = kTakesOneNibble ? 1 : 8 * Bytes / Bits / Width;
  using Words = Pack<uint32_t, Bytes / 4>;
  Words words;

  static Chunk load(const uint8_t* row, int32_t number, uint32_t) {
    const uint32_t first = column(number, 0);
    const uint32_t byte = kTakesOneNibble ? first / 32 * 16 + first % 16 : number * Bytes;
    const Words words = Words::load(reinterpret_cast<const uint32_t*>(row + byte));
    return {kTakesOneNibble ? Words::of([&](int i) { return words[i] >> (first / 16 % 2 * 4); }) : words};
  }
  // Of a whole block: with `is_second`, its first 16 columns are now its last.
  Chunk half(bool is_second) const {
    return {Words::of([&](int i) { return words[i] >> 4 * is_second; })};
  }
  static constexpr int nibble(int run) { return run * Width / Bytes; }
  static int32_t column(int32_t number, int run) { return (number * kRuns + run) * Width; }
  static float excess(int run, Constants constants) { return sizeof(T) == 2 ? base(run) + constants.middle : 0; }

  float value(int run, int i, Constants constants, const float*) const {
    const int byte = (run * Width + i) % Bytes, shift = 15 - 8 * (byte % 4);
    const uint32_t word = words[byte / 4], moved = shift > 0 ? word << shift : word >> -shift;
    const uint32_t mask = (Bits == 8 ? 0xff : nibble(run) ? 0xf0 : 0x0f) << 15;
    const float raised = sycl::bit_cast<float>((moved & mask) | (nibble(run) ? constants.of_16 : constants.of_256));
    return sizeof(T) == 2 ? raised : raised - (base(run) + constants.middle);
  }

 private:
  static constexpr float base(int run) { return nibble(run) ? 16 : 256; }
};

// A code is one byte of a quad, which goes whole into the mantissa of 128.
template <class T, int Bits, int Width, int Bytes> struct Chunk<T, Codes<Bits>, Width, Bytes, true> {
  using Low = Chunk<T, Codes<4>, Width, Bytes>;
  static constexpr int kRuns = Low::kRuns;
  using Highs = Pack<uint32_t, Low::kTakesOneNibble ? 1 : Bits - 4>;
  Low low;
  Highs highs;  // from the chunk's first quad

  static Chunk load(const uint8_t* row, int32_t number, uint32_t to_high) {
    const HighBits high{Bits - 4};
    const uint32_t quad = column(number, 0) / 4;
    const Highs highs = Highs::load(reinterpret_cast<const uint32_t*>(row + to_high) + high.word(quad));
    return {Low::load(row, number, 0), Highs::of([&](int i) { return highs[i] >> high.shift(quad); })};
  }
  Chunk half(bool is_second) const {
    const uint32_t word = Bits == 5 ? highs[0] >> 4 * is_second : is_second ? highs[Bits - 5] : highs[0];
    return {low.half(is_second), Highs::of([&](int) { return word; })};
  }
  static int32_t column(int32_t number, int run) { return Low::column(number, run); }
  static float excess(int, Constants constants) { return sizeof(T) == 2 ? 128 + constants.middle : 0; }

  float value(int run, int i, Constants constants, const float*) const {
    const HighBits high{Bits - 4};
    const int quad = (run * Width + i) / 4;
    const uint32_t codes = high.codes(quad, low.words[quad % 4] >> quad / 4 * 4, highs[high.word(quad)]);
    const float raised = sycl::bit_cast<float>(with_byte<2>(constants.of_128, codes, i % 4));
    return sizeof(T) == 2 ? raised : raised - (128 + constants.middle);
  }
};

template <class T, int Width, int Bytes> struct Chunk<T, TableCodes, Width, Bytes, false> {
  using Low = Chunk<T, Codes<4>, Width, Bytes>;
  static constexpr int kRuns = Low::kRuns;
  Low low;

  static Chunk load(const uint8_t* row, int32_t number, uint32_t) { return {Low::load(row, number, 0)}; }
  Chunk half(bool is_second) const { return {low.half(is_second)}; }
  static int32_t column(int32_t number, int run) { return Low::column(number, run); }
  static float excess(int, Constants) { return 0; }

  // A quad's codes become offsets into the table together.
  float value(int run, int i, Constants, const float* table) const {
    const uint32_t word = low.words[(run * Width + i) % Bytes / 4];
    const uint32_t offsets = (Low::nibble(run) ? word >> 2 : word << 2) & 0x3c3c3c3c;
    return *reinterpret_cast<const float*>(reinterpret_cast<const uint8_t*>(table) + with_byte<0>(0, offsets, i % 4));
  }
};

}  // namespace matmul
