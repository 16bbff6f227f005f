// The mapping for one or two rows of x and low-bit weights, where instructions are as scarce as bandwidth. A work-item
// holds the columns of x that its chunks cover, ready in fp32, and runs down many rows of weights. A weight then costs
// one logic instruction, one fma and half a shift: codes meet x as they are, and a group's scale applies to their sum.
#pragma once
#include "finish.hpp"

namespace matmul {

constexpr int kMaxHeldRows = 32;  // of a work-group, which is one team. With two rows of x it takes half as many.

// Three or four rows of x are two pairs. Their work-groups are neighbours, so the second finds the weights in the
// cache.
template <class Block> int32_t pair_bits(const Shape& shape) { return Block::kInputs == 2 && shape.inputs > 2; }

// On Intel's GPUs a kernel's arguments take registers too, which leaves no room for two batches of codes below 8 bits
// with more than a scale. One is enough there: on a B580 that is 1.3 MB in flight, or 2.9 us of its bandwidth.
#ifdef __SPIR__
constexpr bool kLacksRegisters = true;
#else
constexpr bool kLacksRegisters = false;
#endif

// The registers hold 32 inputs. So with two rows of x, two lanes share a block of 32 codes, and each takes half of it.
template <class Form, class Block> constexpr int kPiecesOf = kBitsOf<Form> < 8 ? Block::kInputs : 1;

// What a work-item holds of x. One past the row's end holds zeros.
struct Portion {
  int32_t piece;     // of x's row: a chunk's columns, or half of them
  float factors[2];  // for the columns of 4-bit codes' low nibbles, and of their high ones. Other forms take the first.
  bool adds_squares;
  int32_t in_row;  // the number of the chunk of weights within its row
};

// An Offset holds the bytes from a half's first row to any chunk that is read. With TakesTwo, a chunk has a second
// number beside its scale: a shift, or the scale of its second half.
template <class T, class Form, class Block, int Width, class Offset = uint32_t> class Holding {
  using Chunk = matmul::Chunk<T, Form, Width, kPackBytes>;
  using Input = Pack<T, Width>;
  static constexpr int kRows = Block::kRows, kHalf = kRows / 2, kBits = kBitsOf<Form>;
  static constexpr int kInputs = Block::kInputs, kHeldRows = kMaxHeldRows / kInputs, kProducts = kInputs * kRows;
  static constexpr int kPieces = kPiecesOf<Form, Block>, kRuns = Chunk::kRuns / kPieces;
  static constexpr int kNibbles = kBits && kBits < 8 ? 2 / kPieces : 1, kSides = kMayPair<Form> ? kNibbles : 1;

  struct Held {
    float inputs[kRuns][Width];
    float sum;             // of the inputs
    float biases[kSides];  // what the codes' excess and the middle code add to a sum, negated
  };

  struct Loaded {
    Chunk chunks[kRows];
    uint32_t scales[kRows], shifts[kRows];
  };

  const Share<T>& share;
  const Shape& shape;
  const T *const x, *const gain;
  const int32_t first_input;

  // `chunk` and `group` count from the halves' first rows.
  template <bool TakesTwo> Loaded load(uint32_t chunk, uint32_t group, const Portion& portion) const {
    constexpr bool kPairs = TakesTwo && kSides == 2;
    const uint32_t to_high = uint32_t(shape.length) / 2 - portion.in_row * (kPackBytes - 4 * (kBits - 4));
    Loaded to;
    unrolled<kRows>([&](int r) {
      to.chunks[r] = Chunk::load(share.halves[r / kHalf].weights + Offset(chunk + r % kHalf * shape.packs) * kPackBytes,
                                 0, to_high);
    });
    const auto read = [&](const uint16_t* plane, int r) {
      using Scales = std::conditional_t<kPairs, uint32_t, uint16_t>;
      return *reinterpret_cast<const Scales*>(reinterpret_cast<const uint8_t*>(plane) +
                                              (group + r % kHalf * shape.groups) * 2);
    };
    if constexpr (kBits) unrolled<kRows>([&](int r) { to.scales[r] = read(share.halves[r / kHalf].scales, r); });
    if constexpr (TakesTwo && !kPairs)
      unrolled<kRows>([&](int r) { to.shifts[r] = read(share.halves[r / kHalf].shifts, r); });
    return to;
  }

  // Factors stand in for branches: with one around the norm Intel's compiler would spill, and with one around each
  // load it would wait for the last.
  Held hold(const Portion& portion, int input) {
    const int32_t first = portion.piece * kRuns * Width;
    const T* const row =
        kInputs == 1 ? x : x + std::min(first_input + input, shape.inputs - 1) * shape.x_bytes / uint32_t(sizeof(T));
    const T* const gains = gain ? gain : row;
    float own_squares = 0;
    Held held{};
    unrolled<kRuns>([&](int run) {
      const Input raw = Input::load(row + first + run * Width), own = Input::load(gains + first + run * Width);
      const float factor = portion.factors[run * kNibbles / kRuns];
      const float of_gain = gain ? factor : 0, shift = factor * shape.gain_shift;
      float sum = 0;
      unrolled<Width>([&](int i) {
        own_squares = sycl::fma(raw[i], raw[i], own_squares);
        sum += held.inputs[run][i] = raw[i] * sycl::fma(own[i], of_gain, shift);
      });
      held.sum += sum;
      float& bias = held.biases[run * kSides / kRuns];
      if constexpr (kBits && !kHasTable<Form> && sizeof(T) == 2)
        bias = sycl::fma(sum, -Chunk::excess(run, shape.constants), bias);
    });
    squares[input] += portion.adds_squares ? own_squares : 0;
    return held;
  }

  // Adds the products of a batch of rows to `sums`.
  template <bool TakesTwo>
  void multiply(Item item, const Part& part, const Portion& portion, const Loaded& loaded, const Held (&held)[kInputs],
                float* sums) const {
    constexpr bool kPairs = TakesTwo && kSides == 2;
    float products[kProducts], seconds[kProducts];  // by row of x, and then of weights
    unrolled<kProducts>(
        [&](int v) { products[v] = held[v / kRows].biases[0], seconds[v] = held[v / kRows].biases[kSides - 1]; });
    Chunk chunks[kRows];
    unrolled<kRows>([&](int r) {
      chunks[r] = loaded.chunks[r];
      if constexpr (kPieces == 2) chunks[r] = chunks[r].half(portion.piece % 2);
    });
    const auto add_run = [&](int run) {
      unrolled<Width>([&](int i) {
        unrolled<kProducts>([&](int v) {
          unrolled<kNibbles>([&](int nibble) {
            const int own = run + nibble * kRuns / kNibbles;
            const float weight = chunks[v % kRows].value(own, i, shape.constants, share.table);
            float& sum = kPairs && nibble ? seconds[v] : products[v];
            sum = sycl::fma(weight, held[v / kRows].inputs[own][i], sum);
          });
        });
      });
    };
    if constexpr (kHasTable<Form> && kPieces == 2 && kRuns == 2) {  // a loop that Intel's compiler would not unroll
      add_run(0), add_run(1);
    } else {
      unrolled<kRuns / kNibbles>(add_run);
    }
    unrolled<kBits ? kProducts : 0>([&](int v) {
      const int r = v % kRows;
      const float scale = shape.widened(loaded.scales[r]);
      products[v] *= scale;
      if constexpr (kPairs) {
        products[v] = sycl::fma(shape.widened(loaded.scales[r] >> 16), seconds[v], products[v]);
      } else if constexpr (TakesTwo) {
        products[v] = sycl::fma(shape.offset(shape.widened(loaded.shifts[r]), scale), held[v / kRows].sum, products[v]);
      }
    });
    fold(item, part, products,
         [&](uint32_t v, float sum) { sums[kInputs == 1 ? v : v / kRows * kHeldRows + v % kRows] += sum; });
  }

  template <bool TakesTwo, class Ready> void sweep(Item item, const Part& part, float* sums, Ready ready_table) {
    const int32_t lane = item.get_local_id(1), lanes = item.get_local_range(1);
    const int32_t pieces = chunks_of<Form>(shape) * kPieces;
#pragma nounroll
    for (int32_t start = 0; start < pieces; start += lanes) {
      const uint32_t piece = std::min(start + lane, pieces - 1), chunk = piece / kPieces;
      const uint32_t group = shape.group_size.divide(piece * kRuns * Width).quotient;
      const bool exists = start + lane < pieces;
      const Portion portion{int32_t(piece), {float(exists), float(exists)}, exists, int32_t(chunk)};
      run_down<TakesTwo>(item, part, chunk, group, portion, sums, [&] {
        if (kInputs == 1 && start == 0) ready_table();
      });
    }
  }

 public:
  float squares[kQuad] = {};  // of the work-item's columns, for each row of x

  Holding(Item item, const Share<T>& share, const T* x, const T* gain, const Shape& shape)
      : share(share), shape(shape), x(x), gain(gain), first_input(2 * (group_number(item) & pair_bits<Block>(shape))) {}

  // Calls `body(std::bool_constant<TakesTwo>{})`.
  template <class Body> static auto with_numbers(bool has_shifts, const Shape& shape, Body body) {
    if constexpr (kBits == 0 || kBits == 6 || (kHasTable<Form> && kPieces == 2)) {
      return body(std::bool_constant<kSides == 2>{});
    } else {
      return (kHasTable<Form> ? shape.group_size.value == 16 : has_shifts) ? body(std::true_type{})
                                                                           : body(std::false_type{});
    }
  }

  // Of a row's sum among a sub-group's `sums`.
  static uint32_t place(bool half, uint32_t row) { return row / kHalf * kRows + half * kHalf + row % kHalf; }

  // Adds the products of one chunk of each of the share's rows to `sums`. The whole sub-group must call it.
  // `meanwhile` runs while the first loads are in flight, where there are registers for that.
  template <bool TakesTwo, class Meanwhile>
  void run_down(Item item, const Part& part, uint32_t chunk, uint32_t group, const Portion& portion, float* sums,
                Meanwhile meanwhile) {
    const int32_t rows = 2 * shape.half_rows;
    Held held[kInputs];
    const auto hold_all = [&] {
      meanwhile();
      unrolled<kInputs>([&](int input) { held[input] = hold(portion, input); });
    };
    if constexpr (kLacksRegisters &&
                  (kInputs > 1 || (kNibbles == 2 && (TakesTwo || !std::is_same_v<Form, Codes<4>>)))) {
      hold_all();
#pragma nounroll
      for (int32_t row = 0; row < rows; row += kRows, chunk += kHalf * shape.packs, group += kHalf * shape.groups)
        multiply<TakesTwo>(item, part, portion, load<TakesTwo>(chunk, group, portion), held, sums + row);
      return;
    }
    Loaded loaded = load<TakesTwo>(chunk, group, portion);
    hold_all();
    const auto next = [&] {
      chunk += kHalf * shape.packs, group += kHalf * shape.groups;
      return load<TakesTwo>(chunk, group, portion);
    };
    // Two batches a trip, each in flight while the other is multiplied. With one, compilers load it too late.
    static_assert(Block::kDepth == 2);
#pragma nounroll
    for (int32_t row = 0; row < rows; row += 2 * kRows) {
      const Loaded second = next();
      multiply<TakesTwo>(item, part, portion, loaded, held, sums + row);
      if (row + 2 * kRows < rows) loaded = next();
      multiply<TakesTwo>(item, part, portion, second, held, sums + row + kRows);
    }
  }

  template <class Ready> void run(Item item, const Adapters& adapters, const T* residual, T* y, Ready ready_table) {
    auto& sums =
        *sycl::ext::oneapi::group_local_memory_for_overwrite<float[kMaxParts][kMaxHeldRows + kQuad]>(item.get_group());
    const Part part(item);
    const uint32_t lane = item.get_local_id(1), input = kInputs == 1 ? 0 : lane / kHeldRows;
    const auto result = [&] {
      return Result<T>(input < kInputs ? first_input + input : kMaxInputs, lane - input * kHeldRows, share, residual,
                       shape);
    };
    const Result<T> early = result();
    float* const own_sums = sums[part.number];
    // Each sum is cleared by the lane that then adds to it.
    if (part.place < kQuad) unrolled<kMaxHeldRows / kQuad>([&](int v) { own_sums[v * kQuad + part.place] = 0; });
    if constexpr (kInputs > 1) ready_table();
    with_numbers(share.halves[0].shifts, shape,
                 [&](auto takes_two) { sweep<VALUE_OF(takes_two)>(item, part, own_sums, ready_table); });
    if (shape.is_normed) fold(item, part, squares, [&](int v, float sum) { own_sums[kMaxHeldRows + v] = sum; });
    sycl::group_barrier(item.get_group());
    const auto place_of = [&](bool half, uint32_t row) { return input * kHeldRows + place(half, row); };
    // Beside fp32 inputs or a second row, A-series has no registers to keep the early one.
    (sizeof(T) == 2 && kInputs == 1 ? early : result())
        .template store<Width>(y, sums, place_of, kMaxHeldRows + input, true, part, 0, share, adapters, shape);
  }
};

}  // namespace matmul
