// Elements that move together, and the one rule for how many.
#pragma once
#include <algorithm>
#include <initializer_list>

#include "dtypes.hpp"
#include "entry.hpp"

constexpr int kPackBytes = 16;

// A compiler vector, read and written by element. With a struct of T, a sycl::vec, or a bit_cast of the whole
// pack, Intel's GPU compiler gives narrow accesses or a round trip through private memory.
template <class T, int Width> struct Pack {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
  static constexpr int kBytes = Width * sizeof(T);
  typedef Bits Vector __attribute__((vector_size(kBytes), aligned(kBytes < kPackBytes ? kBytes : kPackBytes)));
  Vector bits;

  static Pack load(const T* from) { return {*reinterpret_cast<const Vector*>(from)}; }
  void store(T* to) const { *reinterpret_cast<Vector*>(to) = bits; }
  Real<T> operator[](int i) const { return sycl::bit_cast<T>(Bits(bits[i])); }
  void set(int i, Real<T> value) { bits[i] = sycl::bit_cast<Bits>(T(value)); }
};

template <class T> struct Pack<T, 1> {
  T element;

  static Pack load(const T* from) { return {*from}; }
  void store(T* to) const { *to = element; }
  Real<T> operator[](int) const { return element; }
  void set(int, Real<T> value) { element = T(value); }
};

// The pack whose element i is `element(i)`, rounded to T.
template <class T, int Width, class Element> Pack<T, Width> make_pack(Element element) {
  Pack<T, Width> pack{};
#pragma unroll
  for (int i = 0; i < Width; ++i) pack.set(i, element(i));
  return pack;
}

inline bool holds_packs(const Tensor& tensor, int width) {
  const int alignment = std::min(kPackBytes, width * kDTypeBytes[int(tensor.dtype)]);
  bool holds = reinterpret_cast<uintptr_t>(tensor.data) % alignment == 0 && (!tensor || tensor.size(-1) % width == 0);
  for (int axis = -tensor.rank; axis < -1; ++axis) holds &= tensor.stride(axis) % width == 0;
  return holds;
}

// Calls `body(width)`, with a compile-time width. On a GPU it is 16 bytes of the smallest of Types, where that
// divides `length` and the tensors' rows, strides and addresses. Otherwise it is 1. The CPU runtime vectorises
// across work-items, and packs make it 4 to 7 times slower.
template <class... Types, class Body>
void with_width(const Queue& queue, int64_t length, std::initializer_list<const Tensor*> tensors, Body body) {
  constexpr int kWide = kPackBytes / std::min({sizeof(Types)...});
  const auto holds = [](const Tensor* tensor) { return holds_packs(*tensor, kWide); };
  if (queue.device.is_gpu && length % kWide == 0 && std::all_of(tensors.begin(), tensors.end(), holds)) {
    body(std::integral_constant<int, kWide>{});
  } else {
    body(std::integral_constant<int, 1>{});
  }
}
