// The element types, and the step from a tensor's dtype to a template argument.
#pragma once
#include <limits>
#include <sycl/sycl.hpp>

#include "tensor.hpp"

// Bit arithmetic: sycl's own bfloat16 imports a device library, which loading SPIR-V directly does not link.
struct BF16 {
  uint16_t bits;

  BF16() = default;
  explicit BF16(float value) {
#ifdef __NVPTX__
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(value));
    bits = pair;
#else
    const auto word = sycl::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
  }
  operator float() const { return sycl::bit_cast<float>(uint32_t(bits) << 16); }
};

struct F16 {
  uint16_t bits;

  F16() = default;
  explicit F16(float value) : bits(sycl::bit_cast<uint16_t>(sycl::half(value))) {}
  operator float() const { return sycl::bit_cast<sycl::half>(bits); }
};

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// The type of arithmetic on T.
template <class T> using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

// torch's promotion.
template <class A, class B> using Promoted = std::conditional_t<std::is_same_v<A, B>, A, float>;

template <class T> struct Tag {
  using Type = T;
};
#define VALUE_OF(constant) std::decay_t<decltype(constant)>::value
#define TYPE_OF(tag) typename std::decay_t<decltype(tag)>::Type

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, BF16>    ? DType::BFloat16
                           : std::is_same_v<T, F16>   ? DType::Float16
                           : std::is_same_v<T, float> ? DType::Float32
                                                      : DType::Float64;

// Calls `body(Tag<T>{})` for the T among Types that `dtype` names.
template <class... Types, class Body> void with_type(DType dtype, Body body) {
  if (!((dtype == kDTypeOf<Types> && (body(Tag<Types>{}), true)) || ...)) {
    throw std::invalid_argument(std::string("there is no kernel for this use of ") + kDTypeNames[int(dtype)]);
  }
}

template <class Body> void with_float(DType dtype, Body body) { with_type<BF16, F16, float>(dtype, body); }

// For a tensor that may be fp32 beside one of type T.
template <class T, class Body> void with_same_or_fp32(DType dtype, Body body) { with_type<T, float>(dtype, body); }
