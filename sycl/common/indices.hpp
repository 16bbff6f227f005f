// Reading int32 and int64 indices, and reporting one that is out of range.
#pragma once
#include "device.hpp"
#include "rows.hpp"

// One kernel serves both index types: the branch is uniform, and taken once for a row.
inline int64_t read_index(const void* indices, bool is_int64, int64_t offset) {
  return is_int64 ? static_cast<const int64_t*>(indices)[offset] : static_cast<const int32_t*>(indices)[offset];
}

// An index tensor of any shape, read in row-major order.
struct Indices {
  Strides strides;
  int32_t is_int64;

  static Indices of(const Tensor& tensor) { return {Strides::of_elements(tensor), tensor.dtype == DType::Int64}; }
  int64_t read(const void* indices, int32_t number) const {
    return read_index(indices, is_int64, strides.offset(number));
  }
};

enum class IndexKind : uint8_t { Position = 1, Id };
constexpr const char* kIndexKindNames[] = {"", "rope: expected positions", "embedding: expected ids"};

// Each word carries the kind in its low byte. The host acts once both are nonzero, so no fence is needed.
constexpr int64_t kLargestReported = (int64_t(1) << 55) - 1;

inline void report(Fault* fault, IndexKind kind, int64_t index, int64_t limit) {
  const int64_t shown = index > kLargestReported    ? kLargestReported
                        : index < -kLargestReported ? -kLargestReported
                                                    : index;
  fault->index = uint64_t(shown) << 8 | uint8_t(kind);
  fault->limit = uint64_t(limit) << 8 | uint8_t(kind);
}

// Clears a reported fault and throws it.
inline void raise_if_reported(Fault& fault, bool is_late) {
  if (!__atomic_load_n(&fault.limit, __ATOMIC_RELAXED) || !__atomic_load_n(&fault.index, __ATOMIC_RELAXED)) return;
  const int64_t index = __atomic_exchange_n(&fault.index, 0, __ATOMIC_RELAXED);
  if (!index) return;  // another thread has taken it
  const int64_t limit = __atomic_exchange_n(&fault.limit, 0, __ATOMIC_RELAXED);
  throw std::out_of_range(std::string(kIndexKindNames[index & 0xff]) + " in [0, " + std::to_string(limit >> 8) +
                          "), got " + std::to_string(index >> 8) +
                          (std::abs(index >> 8) == kLargestReported ? " or beyond" : "") +
                          (is_late ? ", in an earlier call on this GPU; the rows concerned are NaN" : ""));
}
