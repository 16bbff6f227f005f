// The matrices as Python gives them, for every entry point that multiplies by them.
#pragma once
#include "../common/checks.hpp"
#include "../common/fused_norm.hpp"
#include "problem.hpp"

namespace matmul {

// LoRA: adds `scale * weight[n] . inputs[t]` to output n of token t.
struct Adapter {
  Tensor weight, inputs;
  double scale = 0;
  XPU_OPS_FIELDS(weight, inputs, scale);
};

// Contiguous weights [N, K] of x's type. With `bits`, the codes and the other planes of the low-bit form. A
// launch reads one table, its first matrix's, so the others' must be equal to it.
struct Weights {
  Tensor weight, scales, zeros, offsets, bias;
  int64_t bits = 0;
  Adapter adapter;
  Tensor table;
  XPU_OPS_FIELDS(weight, scales, zeros, offsets, bias, bits, adapter, table);

  const Tensor& shifts() const { return zeros ? zeros : offsets; }
  template <class T> Matrix<T> as() const {
    return {weight.as<const uint8_t>(), scales.as<const uint16_t>(), (table ? table : shifts()).as<const uint16_t>(),
            bias.as<const T>()};
  }
};

// Throws unless the tensor has this dtype and these sizes.
inline void expect_tensor(const char* name, const Tensor& tensor, DType dtype, std::initializer_list<int64_t> sizes) {
  if (tensor.dtype == dtype &&
      std::equal(sizes.begin(), sizes.end(), tensor.sizes, tensor.sizes + std::max(0, tensor.rank)))
    return;
  const auto text = [](DType type, const int64_t* first, size_t count) {
    std::string list;
    for (size_t i = 0; i < count; ++i) list += (i ? ", " : "") + std::to_string(first[i]);
    return std::string(kDTypeNames[int(type)]) + " [" + list + "]";
  };
  throw std::invalid_argument("expected " + std::string(name) + " to be " + text(dtype, sizes.begin(), sizes.size()) +
                              ", got " + (tensor ? text(tensor.dtype, tensor.sizes, tensor.rank) : "None"));
}

// What a table and high bits need of a matrix with rows of `length`, beyond what all codes do.
inline void check_codes(const Weights& matrix, int64_t length) {
  const int64_t bits = matrix.bits, group_size = length / std::max<int64_t>(1, matrix.scales.size(-1));
  const auto has_words = [](const Tensor& plane) { return reinterpret_cast<uintptr_t>(plane.data) % 4 == 0; };
  expect(bits == 4 || bits == 5 || bits == 6 || bits == 8, "codes of 4, 5, 6 or 8 bits");
  if (matrix.table) {
    expect(bits == 4 && !matrix.shifts(), "a table only beside 4-bit codes with no zeros or offsets");
    expect_tensor("the table", matrix.table, matrix.scales.dtype, {kTableSize});
    expect(is_contiguous(matrix.table), "a contiguous table");
    expect(group_size == 16 || group_size % 32 == 0, "groups of 16, or of a multiple of 32, beside a table");
  }
  if (bits == 5)
    expect(length % 128 == 0 && group_size % 32 == 0, "5-bit rows of a multiple of 128, in groups of a multiple of 32");
  if (bits == 6)
    expect(length % 64 == 0 && group_size == 16 && !matrix.shifts(),
           "6-bit rows of a multiple of 64, in symmetric groups of 16");
  if (bits == 5 || bits == 6) expect(has_words(matrix.weight), "codes that start at a multiple of 4 bytes");
  if ((matrix.table || bits == 6) && group_size == 16)
    expect(has_words(matrix.scales), "scales that start at a multiple of 4 bytes");
}

// For a tensor that has the dtype `usual` or is fp32.
inline DType same_or_fp32(const Tensor& tensor, DType usual) {
  return tensor.dtype == DType::Float32 ? DType::Float32 : usual;
}

inline Activation activation_named(std::string_view name) {
  if (name.empty()) return Activation::None;
  if (name == "silu") return Activation::Silu;
  if (name == "gelu") return Activation::Gelu;
  if (name == "gelu_tanh") return Activation::GeluTanh;
  throw std::invalid_argument("there is no kernel for the activation " + std::string(name));
}

// What follows from the way that a matrix with rows of `length` is stored, and from the norm.
inline Shape shape_of(const Weights& matrix, int32_t length, const FusedNorm& norm) {
  Shape shape{};
  shape.length = length;
  shape.row_bytes = matrix.weight.size(-1) * kDTypeBytes[int(matrix.weight.dtype)];
  shape.packs = shape.row_bytes / kPackBytes;
  shape.groups = matrix.bits ? matrix.scales.size(-1) : 0;
  shape.group_size = Divisor::of(matrix.bits && length ? length / shape.groups : 1);
  shape.inverse_length = 1.0 / length;
  shape.eps = norm.eps;
  shape.gain_shift = norm.gain ? norm.shift : 1;
  shape.is_normed = norm.eps >= 0;
  shape.bf16_bits = matrix.scales.dtype == DType::BFloat16 ? ~0u : 0;
  shape.constants.middle = matrix.shifts() || matrix.table ? 0 : (1 << matrix.bits) / 2;
  shape.of_zero = matrix.zeros ? -1 : 0;
  shape.of_offset = matrix.offsets ? 1 : 0;
  return shape;
}

}  // namespace matmul
