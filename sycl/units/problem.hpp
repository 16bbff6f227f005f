// What the launches of a matmul on matrix units share, and weights as the units take them: in pairs of 16-bit floats.
#pragma once
#include "../matmul/problem.hpp"

namespace units {

using matmul::Dense, matmul::Flag, matmul::kBitsOf, matmul::Matrix, matmul::Shape, matmul::Share;

constexpr int kTile = 8;    // tokens in one instruction
constexpr int kRun = 8;     // columns in a pack of x
constexpr int kSlice = 16;  // columns in one instruction, and the fewest that share a scale
constexpr int kChunks = 4;  // of a row of weights in a step: 64 bytes. Staged rows are whole steps.

using Words = Pack<uint32_t, 4>;
template <class T, class Form> using Chunk = matmul::Chunk<T, Form, kRun, kPackBytes>;

// On an H100 it is up to a tenth faster to keep weights out of the first cache, where they would displace x.
inline Words read_once(const uint8_t* from) {
#ifdef __NVPTX__
  uint32_t words[4];
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
  return Words::of([&](int i) { return words[i]; });
#else
  return Words::load(reinterpret_cast<const uint32_t*>(from));
#endif
}

// A block is the tokens that a work-group multiplies. With experts, they all chose the same one.
struct Block {
  int32_t expert, tokens;
};

struct Layout {
  Divisor blocks;
  int32_t length;         // of a staged row
  int32_t chunks;         // in a row of weights
  int32_t experts, rows;  // in a stack; in each one's matrix
  uint32_t column_bytes;  // from column to column of a transposed stack
  uint32_t bases;         // see `pair_of`. As a constant it would cost NVIDIA's three-way logic a second instruction.
  Flag is_usual;          // codes in symmetric groups of whole blocks of 32, or dense weights that are not transposed
};

// A code is masked into the mantissa of the number kValue, kShift bits up, where its lowest bit is worth 1. Sums that
// carry that number lose as many of fp32's bits as it has beyond the code's, so with IsCarried it is the least that
// serves. kValue is 0 where no code is masked: bf16 has no room for 8 bits.
template <class T, class Form, bool IsCarried> struct Base {
  static constexpr int kMantissa = std::is_same_v<T, F16> ? 10 : 7, kBias = std::is_same_v<T, F16> ? 15 : 127;
  static constexpr bool kMasks = kBitsOf<Form> && kBitsOf<Form> <= kMantissa && !matmul::kHasTable<Form>;
  static constexpr int kExponent = IsCarried && kMasks ? kBitsOf<Form> : kMantissa, kShift = kMantissa - kExponent;
  static constexpr int kValue = kMasks ? 1 << kExponent : 0;
  static constexpr uint32_t kPair = 0x10001 * ((kBias + kExponent) << kMantissa);
};

// The code that stands for 0 in a symmetric group.
template <class Form> constexpr int kMiddle = matmul::kHasTable<Form> ? 0 : (1 << kBitsOf<Form>) / 2;

// Four neighbouring codes of a chunk, one in each byte.
template <class T, class Form> uint32_t quad_of(const Chunk<T, Form>& chunk, int quad) {
  if constexpr (matmul::kHasHighBits<Form>) {
    const HighBits high{kBitsOf<Form> - 4};
    return high.codes(quad, chunk.low.words[quad % 4] >> quad / 4 * 4, chunk.highs[high.word(quad)]);
  } else if constexpr (matmul::kHasTable<Form>) {
    return quad_of<T, matmul::Codes<4>>(chunk.low, quad);
  } else {
    return kBitsOf<Form> == 8 ? chunk.words[quad] : chunk.words[quad % 4] >> quad / 4 * 4 & 0x0f0f0f0f;
  }
}

// Two weights as T: a chunk's neighbours if they are dense, and otherwise a quad's first and third or its second and
// fourth. A code gives `Base::kValue + code`, or its entry of the table, which holds each value's bits in T.
template <class T, class Form, class Base>
uint32_t pair_of(const Chunk<T, Form>& chunk, int pair, const Layout& layout, const uint32_t* table) {
  if constexpr (kBitsOf<Form> == 0) {
    return chunk.weights.words[pair];
  } else {
    const uint32_t quad = quad_of<T, Form>(chunk, pair / 2);
    const auto both = [&](auto bits) { return bits(pair % 2) + (bits(pair % 2 + 2) << 16); };
    if constexpr (matmul::kHasTable<Form>) {
      const auto* const bytes = reinterpret_cast<const uint8_t*>(table);
      return both([&](int i) { return *reinterpret_cast<const uint32_t*>(bytes + with_byte<0>(0, quad << 2, i)); });
    } else if constexpr (!Base::kMasks) {
      return both([&](int i) { return sycl::bit_cast<uint32_t>(float(quad >> 8 * i & 0xff)) >> 16; });
    } else {
      return (quad >> pair % 2 * 8 & 0x00ff00ff) << Base::kShift | layout.bases;
    }
  }
}

// A mapping has `Sweep`, which leaves a sub-group's kSums products in local memory, with a half's rows from
// `place(token, half)`. A work-group has up to kParts sub-groups. Staging gives a token kTurn packs at a time.

// What a sub-group multiplies: its team's rows of weights by a block of staged tokens, in every `lines`-th step.
template <class T, class Form> struct Operands {
  const Share<T>& share;
  const Shape& shape;
  const Layout& layout;
  const T* inputs;        // the block's
  const float* excesses;  // likewise
  const uint32_t* table;  // in local memory
  int32_t tokens, line, lines;

  // The table lies where the last sums go: Intel's GPUs round a work-group's local memory up in large steps.
  void leave_table(Item item) const {
    if constexpr (matmul::kHasTable<Form>) sycl::group_barrier(item.get_group());
  }

  // A lane's row of a half. Addresses are a pointer that all lanes share and 32 bits, which saves registers.
  struct Row {
    Matrix<T> matrix;
    uint32_t number;
  };
  Row row(bool half, int32_t place) const {
    return {share.wholes[0].unless(half, share.wholes[1]),
            uint32_t((half ? share.first_rows[1] : share.first_rows[0]) + std::min(place, share.last))};
  }

  // A chunk past the row's end repeats the last, and meets zeros.
  template <bool IsUsual> Chunk<T, Form> chunk(const Row& row, int32_t wanted) const {
    const uint32_t first = row.number * uint32_t(shape.row_bytes), number = std::min(wanted, layout.chunks - 1);
    const auto at = [&](uint32_t offset) { return row.matrix.weights + (first + offset); };
    Chunk<T, Form> chunk;
    if constexpr (matmul::kHasHighBits<Form>) {
      using Highs = decltype(chunk.highs);
      chunk.low.words = read_once(at(number * kPackBytes));
      chunk.highs =
          Highs::load(reinterpret_cast<const uint32_t*>(at(uint32_t(shape.length) / 2 + number * sizeof(Highs))));
    } else if constexpr (matmul::kHasTable<Form>) {
      chunk.low.words = read_once(at(number * kPackBytes));
    } else if constexpr (kBitsOf<Form>) {
      chunk.words = read_once(at(number * kPackBytes));
    } else if constexpr (IsUsual) {
      chunk.weights.words = read_once(at(number * kPackBytes)).words;
    } else {
      const auto weight = [&](int i) -> uint32_t {
        return *reinterpret_cast<const uint16_t*>(at((number * kRun + i) * layout.column_bytes));
      };
      unrolled<kRun / 2>([&](int i) { chunk.weights.words[i] = weight(2 * i) | weight(2 * i + 1) << 16; });
    }
    return chunk;
  }

  // Whether a chunk has two groups, each of one slice.
  bool is_split() const { return kBitsOf<Form> == 6 || (kBitsOf<Form> == 4 && shape.group_size.value == kSlice); }

  // The bits of a chunk's scale and shift. Where it has two of each, the second is in the upper half.
  struct Numbers {
    uint32_t scales, shifts;
  };
  template <bool IsUsual, int Count, class RowOf, class ChunkOf>
  void read(Numbers (&numbers)[Count], RowOf row_of, ChunkOf chunk_of) const {
    const auto read_as = [&](auto type) {
      const auto from = [&](const uint16_t* plane, int i) -> uint32_t {
        const uint32_t column = std::min(chunk_of(i), layout.chunks - 1) * Chunk<T, Form>::kRuns * kRun;
        const uint32_t group = row_of(i).number * shape.groups + shape.group_size.divide(column).quotient;
        return *reinterpret_cast<const TYPE_OF(type)*>(reinterpret_cast<const uint8_t*>(plane) + group * 2);
      };
      unrolled<Count>([&](int i) { numbers[i] = {from(row_of(i).matrix.scales, i), 0}; });
      if (!IsUsual && !matmul::kMayPair<Form> && share.wholes[0].shifts)
        unrolled<Count>([&](int i) { numbers[i].shifts = from(row_of(i).matrix.shifts, i); });
    };
    if constexpr (kBitsOf<Form>) !IsUsual&& is_split() ? read_as(Tag<uint32_t>{}) : read_as(Tag<uint16_t>{});
  }

  // A group's weights are `(code - kMiddle) * scale + offset`.
  float offset(uint32_t shift, float scale) const {
    return sycl::fma(scale, kMiddle<Form> - shape.constants.middle, shape.offset(shape.widened(shift), scale));
  }
};

}  // namespace units
