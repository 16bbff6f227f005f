// What Python gives the experts' entry points, and what they make of it.
#pragma once
#include "../matmul/weights.hpp"
#include "job.hpp"
#include "routing.hpp"

namespace experts {

using matmul::Weights;

// The records are described in xpu_ops/ops/expert_matmul.py.
struct Stack {
  Weights weights;
  bool is_transposed = false;
  XPU_OPS_FIELDS(weights, is_transposed);
};

struct Choice {
  Output indices, weights;  // written only by `experts_up` with a router
  XPU_OPS_FIELDS(indices, weights);
};

struct Router {
  Tensor logits;
  bool renormalizes = true;
  Tensor scales;
  XPU_OPS_FIELDS(logits, renormalizes, scales);
};

struct ExpertGate {
  std::string_view activation;
  bool is_gated = false, is_interleaved = false;
  double limit = 0, alpha = 1, up_shift = 0;
  XPU_OPS_FIELDS(activation, is_gated, is_interleaved, limit, alpha, up_shift);
};

struct SharedExpert {
  Weights weights;
  Tensor gate;
  XPU_OPS_FIELDS(weights, gate);
};

// Either way, once it is checked.
struct Call {
  Tensor x, gain, residual, shared_gate, y;
  Router router;
  Choice choice;
  Stack stack;
  std::array<Weights, 2> shared;  // for each half of a work-group's rows
  Shape shape;
  Layout layout;

  RouterShape router_shape() const {
    return {layout.experts, layout.chosen, router.logits.stride(-2), router.logits.dtype == DType::Float32,
            router.renormalizes};
  }
};

// On matrix units, in sycl/kernels/grouped_experts.cpp. It returns false, and starts nothing, if they do not suit the
// call.
bool start_grouped(Queue& queue, const Call& call);

}  // namespace experts
