// What a launch of the matmul is given, and a team's share of it.
#pragma once
#include "../common/rows.hpp"
#include "chunks.hpp"

namespace matmul {

constexpr int kMaxTokens = 128, kMatrices = 3;
constexpr int kMaxInputs = 8, kFewInputs = 4;  // tokens: in a launch of a vector kernel; that do not pay for so many

// A work-item multiplies up to Inputs rows of x by Rows rows of weights at a time, and Depth such batches a trip.
template <int Inputs, int Rows, int Depth> struct Block {
  static constexpr int kInputs = Inputs, kRows = Rows, kDepth = Depth;
};

// A bool among a kernel's arguments. On Intel GPUs each byte of a real one's padding would take a word of a register.
using Flag = int32_t;

enum class Activation : int32_t { None, Silu, Gelu, GeluTanh };

struct Shape {
  int32_t inputs, length, packs;                       // rows of x; its columns; packs in a row of weights
  int32_t outputs[kMatrices], first_group[kMatrices];  // each matrix's rows, and its first work-group
  int32_t half_rows;                                   // in each half of a team's share
  uint32_t x_bytes;                                    // from row to row
  int64_t y_step, residual_step, row_bytes;
  Divisor group_size;
  int32_t groups;  // in a row of weights
  Constants constants;
  int32_t high_nibble = 0xf0;  // as a constant, the CPU's compiler would mask the bytes and then widen them twice

  float inverse_length, eps, gain_shift, scale, cap;
  Activation activation;
  Flag is_gated, is_normed;
  // How to read a group, as numbers: around a flag, compilers would copy the loops or fill them with branches.
  uint32_t bf16_bits;        // all ones for bf16 scales, and none for fp16
  float of_zero, of_offset;  // -1 with zeros; 1 with offsets; otherwise 0

  float widened(uint32_t bits) const {
    return sycl::bit_cast<float>((bits << 16 & bf16_bits) |
                                 (sycl::bit_cast<uint32_t>(F16::split(bits, 0)) & ~bf16_bits));
  }
  // A group's weights are `(code - middle) * scale + offset`.
  float offset(float shift, float scale) const { return shift * sycl::fma(scale, of_zero, of_offset); }
};

// `shifts` are the zeros or the offsets. Without them, the zero is the middle code. A kernel gets a table there too.
template <class T> struct Matrix {
  const uint8_t* weights;
  const uint16_t *scales, *shifts;
  const T* bias;

  Matrix unless(bool is_other, const Matrix& other) const {
    return {is_other ? other.weights : weights, is_other ? other.scales : scales, is_other ? other.shifts : shifts,
            is_other ? other.bias : bias};
  }
};

// With single elements a work-group is one sub-group, whose barrier costs the CPU device nothing.
template <int Width> void barrier(Item item) {
  if constexpr (Width == 1) {
    sycl::group_barrier(item.get_sub_group());
  } else {
    sycl::group_barrier(item.get_group());
  }
}

// In a row of weights, with `packs` not strided.
template <class Form> int32_t chunks_of(const Shape& shape) {
  return kHasHighBits<Form> ? uint32_t(shape.length) / 32 : shape.packs;
}

// A team's rows of weights, in two halves: neighbours in one matrix, or the same rows of W and of U. A half that would
// pass the matrix's end moves back, and repeats rows that it then does not store.
template <class T> struct Share {
  Matrix<T> wholes[2];  // that the halves are in
  Matrix<T> halves[2];  // from each half's first row; the biases from the matrix's
  int32_t first_rows[2];
  int32_t last;                   // of a half's rows, which matters in a matrix that is smaller than a half
  int32_t first_output, outputs;  // the team's first row, and the matrix's rows
  int32_t y_start;                // the matrix's first column of y
  const float* table = nullptr;   // in local memory

  Share() = default;
  Share(Item item, int32_t group, const Matrix<T>& first, const Matrix<T>& second, const Matrix<T>& third,
        const Shape& shape) {
    const bool is_second = group >= shape.first_group[1], is_third = group >= shape.first_group[2];
    const auto pick = [&](int32_t a, int32_t b, int32_t c) { return is_third ? c : is_second ? b : a; };
    outputs = pick(shape.outputs[0], shape.outputs[1], shape.outputs[2]);
    y_start = pick(0, shape.outputs[0], shape.outputs[0] + shape.outputs[1]);
    const int32_t own_group = group - pick(0, shape.first_group[1], shape.first_group[2]);
    first_output = (own_group * item.get_local_range(0) + item.get_local_id(0)) * count(shape);
    last = std::min(shape.half_rows, outputs) - 1;
    halves[0] = wholes[0] = first.unless(is_second, second).unless(is_third, third);
    halves[1] = wholes[1] = halves[0].unless(shape.is_gated, second);
    unrolled<2>([&](int half) {
      const int32_t row = std::min(first_output + (shape.is_gated ? 0 : half * shape.half_rows), outputs - 1 - last);
      first_rows[half] = row;
      halves[half].weights += row * shape.row_bytes;
      halves[half].scales += int64_t(row) * shape.groups;
      if (first.shifts) halves[half].shifts += int64_t(row) * shape.groups;
    });
  }

  // Of the outputs that a team gives.
  static int32_t count(const Shape& shape) { return shape.half_rows * (shape.is_gated ? 1 : 2); }
};

}  // namespace matmul
