// The ways from a Job's weights to its sub-groups' sums. Each has the local memory `Shared`; `sum_up`, which leaves the
// sums in that; and `place`, which says where a product is among a sub-group's sums.
#pragma once
#include "../matmul/holding.hpp"
#include "../matmul/streaming.hpp"
#include "job.hpp"

namespace experts {

struct Transposed {};  // dense weights, stored [E, K, N]

constexpr int kMaxSums = matmul::kMaxParts * (matmul::kMaxHeldRows + kQuad);
struct PartSums {
  float sums[1][kMaxSums];
};

// A GPU's. The lanes lie along the rows of all the slots that are summed, end to end, so that short rows fill them too.
// A shared expert starts a sub-group, so that only offsets differ between lanes: Intel's GPUs have no registers for a
// lane's own pointers. Where a chunk of plain 4-bit codes has two groups, each of its nibbles is a piece.
template <class T, class Form, int Width> struct HeldExperts {
  using Block = matmul::Block<1, 4, 2>;
  using Holding = matmul::Holding<T, Form, Block, Width, uint64_t>;
  using Shared = PartSums;

  static int32_t place(const Job<T, Width>&, bool half, int32_t row) { return Holding::place(half, row); }

  static void sum_up(Item item, const Part& part, const Job<T, Width>& job, Shared& shared) {
    const int32_t rows = 2 * job.shape.half_rows;
    float* const sums = shared.sums[0] + part.number * job.sums_step();
    // Each sum is cleared by the lane that then adds to it.
    if (part.place < kQuad) {
#pragma nounroll
      for (int32_t row = part.place; row < rows; row += kQuad) sums[row] = 0;
    }
    float squares[kQuad] = {Holding::with_numbers(job.operands.stack.shifts, job.shape, [&](auto takes_two) {
      return sweep<VALUE_OF(takes_two)>(item, part, job, sums);
    })};
    if (job.shape.is_normed) matmul::fold(item, part, squares, [&](int v, float sum) { sums[rows + v] = sum; });
  }

 private:
  template <bool TakesTwo> static float sweep(Item item, const Part& part, const Job<T, Width>& job, float* sums) {
    const Layout& layout = job.layout;
    const Shape shape = job.strided();
    const int32_t lane = item.get_local_id(1), lanes = item.get_local_range(1);
    const int32_t first_lane = sycl::group_broadcast(item.get_sub_group(), lane);
    float squares = 0;
#pragma nounroll
    for (int32_t start = 0; start + first_lane < layout.busy_lanes; start += lanes) {
      const bool is_after = start + first_lane >= layout.shared_lane;
      const bool is_shared = is_after || job.first_slot == layout.chosen;
      const int32_t number = start + lane + (is_after ? layout.first_pieces - layout.shared_lane : 0);
      const int32_t end = layout.first_pieces + (is_after ? layout.pieces.value : 0), own = std::min(number, end - 1);
      const auto piece = layout.pieces.divide(own);
      const bool is_high = own & layout.piece_bits;
      const uint32_t chunk = piece.remainder >> layout.piece_bits;
      const int32_t column = matmul::Chunk<T, Form, Width, kPackBytes>::column(chunk, 0) + 16 * is_high;

      const Slot slot = job.slot(piece.quotient);
      const uint32_t first_row = is_shared ? 0 : slot.expert * layout.rows;
      const float factor = number < end ? slot.factor : 0;
      const matmul::Portion portion{own >> layout.piece_bits,
                                    {is_high ? 0 : factor, layout.piece_bits && !is_high ? 0 : factor},
                                    number < end && !is_high,
                                    int32_t(chunk)};
      const Share<T> share = job.share({0, 0, is_shared, true});
      Holding holding(item, share, job.inputs(0), job.operands.gain, shape);
      holding.template run_down<TakesTwo>(item, part, first_row * job.shape.packs + chunk,
                                          first_row * job.shape.groups + shape.group_size.divide(column).quotient,
                                          portion, sums, [] {});
      squares += holding.squares[0];
    }
    return squares;
  }
};

// For the mappings of single elements, where a work-group is one sub-group, and a lane has one row of each half.
inline void keep_sums(Item item, const float (&products)[2], float squares, float* sums) {
  const int32_t lane = item.get_local_id(1), lanes = item.get_local_range(1);
  unrolled<2>([&](int half) { sums[half * lanes + lane] = products[half]; });
  if (lane == 0) sums[2 * lanes] = squares;
}

// The CPU device's, and a GPU's for what packs do not divide. The slots take turns.
template <class T, class Form> struct StreamedExperts {
  using Streaming = matmul::Streaming<T, Form, matmul::Block<1, matmul::kBitsOf<Form> == 4 ? 4 : 2, 1>, 1>;
  using Shared = typename Streaming::Shared;

  static int32_t place(const Job<T, 1>& job, bool half, int32_t row) { return half * job.shape.half_rows + row; }

  static void sum_up(Item item, const Part&, const Job<T, 1>& job, Shared& shared) {
    const Shape shape = job.strided();
    float products[2] = {}, squares = 0;
    for (int32_t number = 0; number < job.layout.summed_slots; ++number) {
      const Slot slot = job.slot(number);
      const Share<T> share = job.share(slot);
      typename Streaming::Totals own[1] = {};
      Streaming(item, share, nullptr, job.operands.gain, shape).sum_up(shared, {job.inputs(number)}, own);
      squares = own[0].squares;
      unrolled<2>([&](int half) { products[half] = sycl::fma(own[0].products[half], slot.factor, products[half]); });
    }
    keep_sums(item, products, squares, shared.sums[0]);
  }
};

// Each lane of a quad takes a pack of neighbouring outputs, and the quads share the inputs, a pack of them at a time.
template <class T, int Width> struct TransposedExperts {
  static constexpr int kHalfRows = kQuad / 2 * Width;
  using Shared = PartSums;
  using Values = Pack<T, Width>;

  static int32_t place(const Job<T, Width>& job, bool half, int32_t row) {
    return job.layout.row_step == 2 ? 2 * row + half : half * kHalfRows + row;
  }

  static void sum_up(Item item, const Part& part, const Job<T, Width>& job, Shared& shared) {
    const Layout& layout = job.layout;
    const uint32_t lane = item.get_local_id(1), quads = item.get_local_range(1) / kQuad, in_quad = lane % kQuad;
    const bool half = layout.row_step == 1 && in_quad / 2;
    const int32_t first_row =
        job.own_row({}, half, half ? job.first_rows[1] : job.first_rows[0]) + (in_quad - 2 * half) * Width;
    const T* const gain = job.operands.gain;
    float products[Width] = {}, squares = 0;
#pragma nounroll
    for (int32_t number = 0; number < layout.summed_slots; ++number) {
      const Slot slot = job.slot(number);
      const T *const x = job.inputs(number), *const gains = gain ? gain : x;
      const T* const weights = reinterpret_cast<const T*>(job.operands.stack.weights) +
                               int64_t(slot.expert) * layout.rows * job.shape.length + first_row;
      const float of_gain = gain ? slot.factor : 0, shift = slot.factor * job.shape.gain_shift;
#pragma nounroll
      for (int32_t column = lane / kQuad * Width; column < job.shape.length; column += quads * Width) {
        Values loaded[Width];
        unrolled<Width>([&](int i) { loaded[i] = Values::load(weights + int64_t(column + i) * layout.rows); });
        const Values raw = Values::load(x + column), own = Values::load(gains + column);
        unrolled<Width>([&](int i) {
          const float input = raw[i] * sycl::fma(own[i], of_gain, shift);
          squares = sycl::fma(raw[i], raw[i], squares);
          unrolled<Width>([&](int r) { products[r] = sycl::fma(loaded[i][r], input, products[r]); });
        });
      }
    }
    const sycl::sub_group sub_group = item.get_sub_group();
    unrolled<4>([&](int round) {
      if (uint32_t(kQuad) << round >= sub_group.get_max_local_range()[0]) return;
      unrolled<Width>(
          [&](int r) { products[r] += sycl::permute_group_by_xor(sub_group, products[r], kQuad << round); });
      squares += sycl::permute_group_by_xor(sub_group, squares, kQuad << round);
    });
    if (part.place >= kQuad) return;
    float* const sums = shared.sums[0] + part.number * job.sums_step();
    unrolled<Width>([&](int r) { sums[in_quad * Width + r] = products[r]; });
    sums[2 * kHalfRows + in_quad] = squares;
  }
};

// For any size, and beside a shared expert, which is not transposed. A lane walks the whole of its two rows.
template <class T> struct TransposedExperts<T, 1> {
  using Shared = PartSums;

  static int32_t place(const Job<T, 1>& job, bool half, int32_t row) { return half * job.shape.half_rows + row; }

  static void sum_up(Item item, const Part&, const Job<T, 1>& job, Shared& shared) {
    const int32_t length = job.shape.length, rows = job.layout.rows;
    const int32_t lane = std::min<int32_t>(item.get_local_id(1), job.last);
    const T* const gain = job.operands.gain;
    float products[2] = {}, squares = 0;
    for (int32_t number = 0; number < job.layout.summed_slots; ++number) {
      const Slot slot = job.slot(number);
      const T* const x = job.inputs(number);
      const T* weights[2];
      unrolled<2>([&](int half) {
        const int64_t row = job.own_row(slot, half, job.first_rows[half] + lane);
        weights[half] = reinterpret_cast<const T*>(job.matrix(slot, half).weights) +
                        (slot.is_shared ? row * length : int64_t(slot.expert) * rows * length + row);
      });
      const int64_t step = slot.is_shared ? 1 : rows;
      // In spans, so that no chain of additions is long.
      constexpr int32_t kSpan = 64;
      for (int32_t start = 0; start < length; start += kSpan) {
        float own[3] = {};
        for (int32_t column = start; column < std::min(start + kSpan, length); ++column) {
          const float raw = x[column], input = gain ? raw * (gain[column] + job.shape.gain_shift) : raw;
          unrolled<2>([&](int half) { own[half] = sycl::fma(float(weights[half][column * step]), input, own[half]); });
          own[2] = sycl::fma(raw, raw, own[2]);
        }
        unrolled<2>([&](int half) { products[half] = sycl::fma(own[half], slot.factor, products[half]); });
        squares += own[2];
      }
    }
    keep_sums(item, products, squares, shared.sums[0]);
  }
};

}  // namespace experts
