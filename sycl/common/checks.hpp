// What entry points ask of their tensors.
#pragma once
#include <algorithm>
#include <initializer_list>

#include "tensor.hpp"

inline void expect(bool holds, const char* expected) {
  if (!holds) throw std::invalid_argument(std::string("expected ") + expected);
}

inline bool has_shape(const Tensor& tensor, std::initializer_list<int64_t> sizes) {
  return tensor.rank == int(sizes.size()) && std::equal(sizes.begin(), sizes.end(), tensor.sizes);
}

inline bool has_shape(const Tensor& tensor, const Tensor& like) {
  return tensor.rank == like.rank && std::equal(like.sizes, like.sizes + like.rank, tensor.sizes);
}

inline bool is_contiguous(const Tensor& tensor) {
  int64_t inner = 1;
  for (int axis = -1; axis >= -tensor.rank; inner *= tensor.size(axis--)) {
    if (tensor.size(axis) > 1 && tensor.stride(axis) != inner) return tensor.elements() == 0;
  }
  return true;
}
