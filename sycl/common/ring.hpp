// Recurrent state that can be taken back. `states` is contiguous [slots, copies, ...], and the state of slot s after p
// tokens is states[s, p % copies]. After no token it is zeros, whatever that memory holds.
#pragma once
#include "checks.hpp"
#include "rows.hpp"
#include "tokens.hpp"

struct Ring {
  int32_t tokens, slots, has_runs;
  Divisor copies;

  static Ring of(const Tokens& tokens, int64_t count, const Tensor& states) {
    tokens.check(count);
    expect(is_contiguous(states) && states.sizes[1] > 0, "contiguous states, with at least one copy for each slot");
    checked_count(states.sizes[0] * states.sizes[1], "states");
    return {checked_count(count, "tokens"), int32_t(states.sizes[0]), tokens.has_runs, Divisor::of(states.sizes[1])};
  }

  // A slot's tokens in this step. Whoever has the first serves them all.
  struct Run {
    int32_t length;        // 0 for a token that is not the first, and 1 for an idle one
    bool is_idle, is_new;  // a slot that `states` lacks is idle too
    int32_t first, copy;   // the state before the next token is number `first + copy`
  };

  Run run_at(int32_t token, const int32_t* token_slots, const int32_t* positions) const {
    const int32_t slot = token_slots[token], position = positions[token];
    const bool is_idle = slot < 0 || slot >= slots || position < 0;
    Run run{1, is_idle, position == 0, is_idle ? 0 : slot * int32_t(copies.value),
            is_idle ? 0 : copies.divide(position).remainder};
    if (has_runs && !is_idle) {
      if (token > 0 && token_slots[token - 1] == slot) run.length = 0;
      while (run.length && token + run.length < tokens && token_slots[token + run.length] == slot) ++run.length;
    }
    return run;
  }

  // Steps past a token, and returns the number of the state after it.
  int32_t advance(Run& run) const {
    run.copy = run.copy + 1 == int32_t(copies.value) ? 0 : run.copy + 1;
    return run.first + run.copy;
  }
};
