// The tokens of a decode step. A slot is one sequence. Its tokens in a step are neighbours, at consecutive positions.
#pragma once
#include "entry.hpp"

struct Tokens {
  Tensor slots;      // contiguous int32 [tokens]. A negative one marks an idle token, which changes no state.
  Tensor positions;  // contiguous int32 [tokens]: how many tokens of its sequence come before it
  bool has_runs;     // whether a slot may have more than one token
  XPU_OPS_FIELDS(slots, positions, has_runs);

  void check(int64_t count) const {
    for (const Tensor* each : {&slots, &positions}) {
      if (each->dtype != DType::Int32 || each->rank != 1 || each->size(-1) != count || each->stride(-1) > 1) {
        throw std::invalid_argument("expected a contiguous int32 slot and position for each token");
      }
    }
  }
};
