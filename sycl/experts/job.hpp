// One work-group's part of an experts' launch: which matrices and inputs it multiplies, and how it finishes its sums.
#pragma once
#include "../matmul/finish.hpp"

namespace experts {

using matmul::Activation, matmul::kQuad, matmul::Matrix, matmul::Part, matmul::Shape, matmul::Share;

// A token has a slot for each of its chosen experts, and then one for the shared expert, if there is one.
struct Layout {
  int32_t experts, chosen;
  int32_t first_group;       // those before it write the choice, one for each token
  Divisor blocks;            // work-groups that share a row of y
  Divisor y_slots;           // a token's rows of y: its slots, or 1 on the way down
  int32_t summed_slots;      // in a row of y: 1, or all of them on the way down
  int32_t rows, outputs;     // of an expert's matrix; in a row of y
  int32_t row_step, up_row;  // output i has its gate in row `i * row_step`, and its up `up_row` further on
  // HeldExperts gives each lane a piece of a row: a chunk, or with `piece_bits` of 1 one nibble of it.
  Divisor pieces;
  int32_t piece_bits;
  int32_t first_pieces;             // of the summed slots, but for a shared expert that follows others
  int32_t shared_lane, busy_lanes;  // the first lane that takes such an expert; the end of all that take any piece
  int64_t x_step, y_step, residual_step, shared_gate_step;  // from row to row
  float limit, alpha, up_shift;
  matmul::Flag is_down;
};

// A slot whose index is out of range reads expert 0, with a factor of 0.
struct Slot {
  int32_t expert;
  float factor;
  bool is_shared, exists;
};

template <class T> struct Operands {
  const T *x, *gain, *residual, *shared_gate;
  T* y;
  const int32_t* indices;
  const float* weights;
  Matrix<T> stack, shared[2];
  const float* table;  // in local memory
};

// The work-group's rows of weights are in two halves, as a matmul::Share's are.
template <class T, int Width> struct Job {
  const Operands<T>& operands;
  const Shape& shape;
  const Layout& layout;
  int32_t token, y_row, first_slot;
  int32_t first_output, first_rows[2], last;
  int32_t routed = -1;  // the expert, where this launch chooses it

  Job(Item item, const Operands<T>& operands, const Shape& shape, const Layout& layout)
      : operands(operands), shape(shape), layout(layout) {
    const auto block = layout.blocks.divide(group_number(item) - layout.first_group);
    const auto slot = layout.y_slots.divide(block.quotient);
    y_row = block.quotient, token = slot.quotient, first_slot = slot.remainder;
    first_output = block.remainder * Share<T>::count(shape);
    last = std::min(shape.half_rows, layout.outputs) - 1;
    unrolled<2>([&](int half) {
      first_rows[half] =
          std::min(first_output + (shape.is_gated ? 0 : half * shape.half_rows), layout.outputs - 1 - last);
    });
  }

  // `number` counts the slots that the work-group sums.
  Slot slot(int32_t number) const {
    const bool is_shared = first_slot + number == layout.chosen;
    const int32_t at = token * layout.chosen + first_slot + number - is_shared;
    const int32_t index = layout.first_group ? routed : operands.indices[at];
    const float factor = layout.is_down ? operands.weights[at] : 1.0f;
    // With no branch, so that the loads of weights need not wait for it.
    const T* const gate = operands.shared_gate ? operands.shared_gate + token * layout.shared_gate_step : operands.x;
    const float logit = *gate, small = exp_of_nonpositive<T, Width>(-sycl::fabs(logit));
    const float shared_factor = operands.shared_gate ? quotient(logit < 0 ? small : 1, 1 + small) : 1;
    const bool is_valid = uint32_t(index) < uint32_t(layout.experts);
    return {is_valid ? index : 0,
            is_shared  ? shared_factor
            : is_valid ? factor
                       : 0.0f,
            is_shared, is_shared || is_valid};
  }

  const T* inputs(int32_t number) const { return operands.x + token * layout.x_step + number * shape.length; }

  Matrix<T> matrix(const Slot& slot, bool half) const {
    return operands.stack.unless(slot.is_shared, operands.shared[0].unless(half, operands.shared[1]));
  }
  // Within the expert's matrix, and within the whole of `matrix`.
  int32_t own_row(const Slot& slot, bool half, int32_t output) const {
    return slot.is_shared ? output : output * layout.row_step + (half ? layout.up_row : 0);
  }
  uint32_t row(const Slot& slot, bool half, int32_t output) const {
    return own_row(slot, half, output) + (slot.is_shared ? 0 : slot.expert * layout.rows);
  }

  Share<T> share(const Slot& slot) const {
    Share<T> share{};
    share.last = last, share.table = operands.table;
    unrolled<2>([&](int half) {
      const Matrix<T> whole = matrix(slot, half);
      const uint64_t first = row(slot, half, first_rows[half]), group = first * uint32_t(shape.groups);
      share.halves[half] = {whole.weights + first * uint32_t(shape.row_bytes), whole.scales + group,
                            operands.stack.shifts ? whole.shifts + group : nullptr, nullptr};
    });
    return share;
  }

  // The shape with the steps between the rows of a share.
  Shape strided() const {
    const int32_t step = first_slot == layout.chosen ? 1 : layout.row_step;
    Shape own = shape;
    own.row_bytes *= step, own.packs *= step, own.groups *= step;
    return own;
  }

  // Each sub-group leaves its products, and then its sum of squares of x, in this many floats.
  int32_t sums_step() const { return 2 * shape.half_rows + kQuad; }

  // Here and below, `number` counts the work-group's outputs.
  T residual(int32_t number) const {
    const int32_t output = std::min(first_output + number, layout.outputs - 1);
    return operands.residual ? operands.residual[token * layout.residual_step + output] : T{};
  }

  // `place(half, row)` is where a product is among a sub-group's sums.
  template <class Place> void store(int32_t number, T residual, const float* sums, int32_t parts, Place place) const {
    const int32_t output = first_output + number;
    if (output >= layout.outputs) return;

    // Without a gate, the two are the same.
    const bool halves[2] = {number >= shape.half_rows, shape.is_gated || number >= shape.half_rows};
    int32_t places[3] = {0, 0, 2 * shape.half_rows};
    unrolled<2>([&](int i) { places[i] = place(halves[i], output - (halves[i] ? first_rows[1] : first_rows[0])); });
    float totals[3] = {};
#pragma nounroll
    for (int32_t part = 0; part < parts; ++part, sums += sums_step())
      unrolled<3>([&](int i) { totals[i] += sums[places[i]]; });
    if (shape.is_normed) {
      const float factor = sycl::rsqrt(totals[2] * shape.inverse_length + shape.eps);
      unrolled<2>([&](int i) { totals[i] *= factor; });
    }
    finish(output, halves, totals, residual);
  }

  // `totals` are an output's products with the rows of these halves.
  void finish(int32_t output, const bool (&halves)[2], float* totals, T residual) const {
    if (operands.stack.bias || operands.shared[0].bias || operands.shared[1].bias) add_biases(halves, output, totals);

    const float value = layout.is_down   ? totals[0] * shape.scale + residual
                        : slot(0).exists ? activated(totals[0], totals[1])
                                         : 0.0f;
    operands.y[y_row * layout.y_step + output] = T(value);
  }

 private:
  // A batch's loads are in flight together. One that is not wanted reads x.
  void add_biases(const bool (&halves)[2], int32_t output, float* totals) const {
    constexpr int kBatch = Width > 1 ? 4 : 1;
#pragma nounroll
    for (int32_t start = 0; start < layout.summed_slots; start += kBatch) {
      Slot slots[kBatch];
      unrolled<kBatch>([&](int b) { slots[b] = slot(std::min(start + b, layout.summed_slots - 1)); });
      unrolled<kBatch>([&](int b) {
        unrolled<2>([&](int i) {
          if (i && b) return;  // with a gate there is one slot
          const T* const biases = matrix(slots[b], halves[i]).bias;
          const bool counts = biases && slots[b].exists && start + b < layout.summed_slots;
          const float bias = *(counts ? biases + row(slots[b], halves[i], output) : operands.x);
          totals[i] += counts ? slots[b].factor * bias : 0.0f;
        });
      });
    }
  }

  // The comparisons let NaN through.
  float activated(float gate, float up) const {
    gate = gate > layout.limit ? layout.limit : gate;
    up = sycl::fabs(up) > layout.limit ? sycl::copysign(layout.limit, up) : up;
    const float scaled = gate * layout.alpha;
    const float value = shape.activation == Activation::Silu ? gate * Silu::at<T, Width>(scaled).value
                                                             : matmul::activated<T, Width>(gate, shape.activation);
    return shape.is_gated ? value * (up + layout.up_shift) : value;
  }
};

}  // namespace experts
