// From a row's number to its place in a strided tensor, with no division on the device.
#pragma once
#include "tensor.hpp"

template <class T> constexpr T ceil_div(T a, int64_t b) { return (a + b - 1) / b; }

// Divides numbers in [0, 2^31) by multiplying (Granlund and Montgomery, 1994).
struct Divisor {
  uint32_t value, multiplier, shift;

  static Divisor of(uint32_t value) {
    if (value <= 1) return {1, 0, 0};
    const uint32_t shift = 32 - __builtin_clz(value - 1);
    return {value, uint32_t((((uint64_t(1) << shift) - value) << 32) / value + 1), shift};
  }

  struct Result {
    int32_t quotient, remainder;
  };
  Result divide(uint32_t n) const {
    const uint32_t quotient = (uint32_t(uint64_t(n) * multiplier >> 32) + n) >> shift;
    return {int32_t(quotient), int32_t(n - quotient * value)};
  }
};

struct Strides {
  static constexpr int kMaxAxes = Tensor::kMaxRank - 1;
  int64_t strides[kMaxAxes];  // innermost first, with neighbours merged where they can be
  Divisor sizes[kMaxAxes - 1];
  int32_t axes;

  static Strides of_rows(const Tensor& tensor) { return of_axes(tensor, -2); }
  static Strides of_elements(const Tensor& tensor) { return of_axes(tensor, -1); }

  // In elements.
  int64_t offset(int32_t number) const {
    if (axes <= 1) return number * strides[0];
    int64_t total = 0;
#pragma unroll
    for (int axis = 0; axis < kMaxAxes - 1; ++axis) {
      const auto [outer, inner] = sizes[axis].divide(number);
      total += inner * strides[axis];
      number = outer;
    }
    return total + number * strides[kMaxAxes - 1];
  }

 private:
  static Strides of_axes(const Tensor& tensor, int innermost) {
    Strides result{};
    int64_t merged[kMaxAxes] = {};
    for (int axis = innermost; axis >= -tensor.rank; --axis) {
      if (tensor.size(axis) == 1) continue;
      const int last = result.axes - 1;
      if (last >= 0 && tensor.stride(axis) == merged[last] * result.strides[last]) {
        merged[last] *= tensor.size(axis);
      } else {
        merged[result.axes] = tensor.size(axis);
        result.strides[result.axes++] = tensor.stride(axis);
      }
    }
    for (int axis = 0; axis < kMaxAxes - 1; ++axis) result.sizes[axis] = Divisor::of(merged[axis]);
    return result;
  }
};
