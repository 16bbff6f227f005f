// What the matmul and the experts ask of sycl/kernels/matrix_units.cpp.
#pragma once
#include "../matmul/call.hpp"

namespace units {

constexpr int kMaxExperts = 1024;

// Which expert each row of the products is for. A token has a row for each expert that it chose, and may have one more
// for a shared expert.
struct Routes {
  const int32_t* indices;  // [tokens, chosen]
  int32_t tokens, chosen, slots, experts;
  bool has_row_for_each_slot;  // in x. Otherwise a token's slots share one.
  bool is_transposed;          // the stack
};

// Whether the kernels take these tensors. The caller knows that the device has matrix units.
bool suit(const Device& device, const matmul::Call& call);

void multiply(Queue& queue, const matmul::Call& call);

// The call's matrices are the stack, and the shared expert's first and second. It has no y. A row of `products` gets
// all the rows of one expert times x, in fp32, unless the expert's index is out of range.
void multiply(Queue& queue, const matmul::Call& call, const Routes& routes, float* products);

}  // namespace units
