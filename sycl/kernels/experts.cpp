// The experts of a decode step, in two launches of one kernel. For each token, with e_j its chosen experts:
//   up:    h_j = activation(W[e_j] n + bias) * (U[e_j] n + up_bias)                    n = x, or its RMS norm
//   down:  y = residual + scale * sum_j weight_j * (D[e_j] h_j + down_bias)
// A shared expert is one more j. A work-group takes some rows of one expert on the way up, and the same rows of all the
// token's experts on the way down. With a router, each work-group of `up` ranks the logits as far as its own j, so the
// choice costs no launch, and one more work-group for each token writes it down.
#include "../experts/call.hpp"
#include "../experts/mappings.hpp"

namespace experts {

using matmul::Codes, matmul::Dense, matmul::expect_tensor;

constexpr int kMaxTokens = 128;
// Offsets within a token's slots are 32-bit, and so are the numbers of a stack's chunks and the offsets of its scales.
constexpr int64_t kMaxLength = 1 << 21, kMaxWeights = int64_t(1) << 34;

template <class T, class Form, class Width> struct Experts {
  static constexpr int kWidth = Width::value;
  using Mapping =
      std::conditional_t<std::is_same_v<Form, Transposed>, TransposedExperts<T, kWidth>,
                         std::conditional_t<kWidth == 1, StreamedExperts<T, Form>, HeldExperts<T, Form, kWidth>>>;

  struct Memory {
    union {
      Keys keys;
      typename Mapping::Shared shared;
    };
    int32_t routed;
  };

  static void run(Item item, const T* x, const T* gain, const T* residual, const T* shared_gate, T* y,        //
                  const uint8_t* logits, const T* router_scales, int32_t* indices, float* choice_weights,     //
                  const uint8_t* weights, const uint16_t* scales, const uint16_t* shifts, const T* bias,      //
                  const uint8_t* weights0, const uint16_t* scales0, const uint16_t* shifts0, const T* bias0,  //
                  const uint8_t* weights1, const uint16_t* scales1, const uint16_t* shifts1, const T* bias1,  //
                  Shape shape, Layout layout, RouterShape router) {
    auto& memory = *sycl::ext::oneapi::group_local_memory_for_overwrite<Memory>(item.get_group());
    const Part part(item);
    const bool ranks = kWidth == 1 || part.number == 0;
    if (const int32_t token = group_number(item); token < layout.first_group) {
      if (ranks) {
        Ranking<T, kWidth>(item, logits, token, router, memory.keys)
            .write(router_scales, indices + token * router.chosen, choice_weights + token * router.chosen);
      }
      return;
    }

    const float* table = nullptr;
    if constexpr (matmul::kHasTable<Form>) {
      table = fill_table(item, local_table<float>(item), [&](int32_t i) { return shape.widened(shifts[i]); });
      shifts = shifts0 = shifts1 = nullptr;
    }
    const Operands<T> operands{x,
                               gain,
                               residual,
                               shared_gate,
                               y,
                               indices,
                               choice_weights,
                               {weights, scales, shifts, bias},
                               {{weights0, scales0, shifts0, bias0}, {weights1, scales1, shifts1, bias1}},
                               table};
    Job<T, kWidth> job(item, operands, shape, layout);
    if (layout.first_group && job.first_slot < layout.chosen) {
      if (ranks) {
        Ranking<T, kWidth> ranking(item, logits, job.token, router, memory.keys);
#pragma nounroll
        for (int32_t slot = 0; slot <= job.first_slot; ++slot) job.routed = ranking.next();
        if (kWidth > 1 && part.place == 0) memory.routed = job.routed;
      }
      matmul::barrier<kWidth>(item);
      if constexpr (kWidth > 1) job.routed = memory.routed;
    }
    const int32_t lane = item.get_local_id(1);
    const T early = job.residual(lane);  // its load hides behind the weights'
    if constexpr (matmul::kHasTable<Form>) matmul::barrier<kWidth>(item);
    Mapping::sum_up(item, part, job, memory.shared);
    matmul::barrier<kWidth>(item);
    const auto place = [&](bool half, int32_t row) { return Mapping::place(job, half, row); };
#pragma nounroll
    for (int32_t number = lane; number < Share<T>::count(shape); number += item.get_local_range(1))
      job.store(number, number == lane ? early : job.residual(number), memory.shared.sums[0],
                kWidth > 1 ? part.in_team : 1, place);
  }
};

uint32_t largest_group(const Device& device) {
  return std::min({kMaxGroup, device.max_group, matmul::kMaxParts * device.sub_group});
}

// The lanes take the pieces in one trip if they can, and otherwise in even trips of at most 256. A work-item then takes
// as few rows as let the device run all the work-groups at once: on an H100 a second wave costs a third more time, even
// if it is nearly empty. For four models' shapes in 4 bits, a search there found nothing faster.
uint32_t held_lanes(const Device& device, int64_t y_rows, const Layout& layout, Shape& shape) {
  const int32_t needed = ceil_div(layout.busy_lanes, device.sub_group);
  const int32_t most = largest_group(device) / device.sub_group,
                usual = std::min<int32_t>(most, 256 / device.sub_group);
  const int32_t parts = needed <= most ? needed : ceil_div(needed, ceil_div(needed, usual));
  const uint32_t lanes = parts * device.sub_group;
  // A work-group lies within one core, and a core runs some multiple of kMaxGroup work-items.
  const int64_t resident_groups = device.resident_items / kMaxGroup * (kMaxGroup / lanes);
  const auto groups = [&] { return y_rows * ceil_div(layout.outputs, Share<float>::count(shape)); };
  const auto fits = [&](int32_t half_rows) {
    return half_rows <= std::min(32, layout.outputs) && parts * (2 * half_rows + kQuad) <= kMaxSums;
  };
  for (shape.half_rows = 4; groups() > resident_groups && fits(shape.half_rows + 4);) shape.half_rows += 4;
  return lanes;
}

template <class T, class Form, class Width> void start(Queue& queue, const Call& call) {
  const Device& device = queue.device;
  Shape shape = call.shape;
  Layout layout = call.layout;
  const int64_t y_rows = call.y.rows();
  uint32_t lanes = device.sub_group;
  if constexpr (Width::value == 1) {
    expect(!call.stack.weights.bits || lanes <= 16,
           "at least 4 outputs, and rows that start at multiples of 16 bytes, beside low-bit weights");
    shape.half_rows = lanes;
  } else if constexpr (std::is_same_v<Form, Transposed>) {
    shape.half_rows = TransposedExperts<T, Width::value>::kHalfRows;
    const int64_t groups = y_rows * ceil_div(layout.outputs, Share<T>::count(shape));
    while (lanes * 2 <= largest_group(device) && lanes / kQuad * Width::value < uint32_t(shape.length) &&
           groups * lanes < 2 * device.resident_items)
      lanes *= 2;
  } else {
    layout.piece_bits = std::is_same_v<Form, Codes<4>> && shape.group_size.value % 32;
    layout.pieces = Divisor::of(matmul::chunks_of<Form>(shape) << layout.piece_bits);
    layout.first_pieces = std::min(layout.summed_slots, layout.chosen) * layout.pieces.value;
    layout.shared_lane = ceil_div(layout.first_pieces, device.sub_group) * device.sub_group;
    layout.busy_lanes = layout.shared_lane + (layout.summed_slots > layout.chosen ? layout.pieces.value : 0);
    lanes = held_lanes(device, y_rows, layout, shape);
  }
  layout.blocks = Divisor::of(ceil_div(layout.outputs, Share<T>::count(shape)));
  const uint32_t groups = checked_count(layout.first_group + y_rows * layout.blocks.value, "work-groups");

  const Matrix<T> all = call.stack.weights.as<T>(), a = call.shared[0].as<T>(), b = call.shared[1].as<T>();
  launch<Experts<T, Form, Width>>(queue, {groups, 1, lanes}, call.x.as<const T>(), call.gain.as<const T>(),
                                  call.residual.as<const T>(), call.shared_gate.as<const T>(), call.y.as<T>(),
                                  call.router.logits.as<const uint8_t>(), call.router.scales.as<const T>(),
                                  call.choice.indices.as<int32_t>(), call.choice.weights.as<float>(), all.weights,
                                  all.scales, all.shifts, all.bias, a.weights, a.scales, a.shifts, a.bias, b.weights,
                                  b.scales, b.shifts, b.bias, shape, layout, call.router_shape());
}

void start(Queue& queue, const Call& call, bool on_units) {
  if (call.y.elements() == 0 || (on_units && start_grouped(queue, call))) return;
  const Weights& all = call.stack.weights;
  const auto matrices = {&all.weight, &call.shared[0].weight, &call.shared[1].weight};
  with_float(call.x.dtype, [&](auto type) {
    using T = TYPE_OF(type);
    constexpr int kWide = kPackBytes / sizeof(T);
    const int32_t outputs = call.layout.outputs;
    const auto holds = [&](const Tensor* matrix) { return holds_packs(*matrix, all.bits ? kPackBytes : kWide); };
    // The wide mappings need whole halves.
    const bool suits_packs = std::all_of(matrices.begin(), matrices.end(), holds) &&
                             (call.stack.is_transposed ? !call.shared[0].weight && outputs % kWide == 0 &&
                                                             outputs >= TransposedExperts<T, kWide>::kHalfRows
                                                       : outputs >= 4);
    const auto with_packs = [&](auto width) {
      using Width = decltype(width);
      if (call.stack.is_transposed) return start<T, Transposed, Width>(queue, call);
      if (all.bits == 0) return start<T, Dense, Width>(queue, call);
      matmul::with_codes(all.bits, bool(all.table), [&](auto form) { start<T, TYPE_OF(form), Width>(queue, call); });
    };
    if (!suits_packs) return with_packs(PackWidth<1>{});
    with_width<T>(queue, call.shape.length, {&call.x, &call.gain}, with_packs);
  });
}

// Checks a matrix [rows, length], or with `experts` a stack of them, that is stored as `like` is.
void check_matrix(const Weights& matrix, const Stack& like, DType dtype, int64_t experts, int64_t rows,
                  int64_t length) {
  const Weights& all = like.weights;
  const auto check = [&](const char* name, const Tensor& plane, DType type, int64_t first, int64_t second) {
    experts ? expect_tensor(name, plane, type, {experts, first, second})
            : expect_tensor(name, plane, type, {first, second});
    expect(is_contiguous(plane), "contiguous weights, got strided ones");
  };
  expect(matrix.bits == all.bits && bool(matrix.zeros) == bool(all.zeros) &&
             bool(matrix.offsets) == bool(all.offsets) && bool(matrix.table) == bool(all.table),
         "a shared expert that is stored as the stack is");
  expect(!matrix.adapter.weight, "experts with no adapter");
  if (matrix.bias) {
    experts ? expect_tensor("the bias", matrix.bias, dtype, {experts, rows})
            : expect_tensor("the bias", matrix.bias, dtype, {rows});
    expect(is_contiguous(matrix.bias), "a contiguous bias");
  }
  if (!all.bits) {
    const bool swaps = experts && like.is_transposed;
    return check("the weights", matrix.weight, dtype, swaps ? length : rows, swaps ? rows : length);
  }
  const int64_t groups = all.scales.size(-1);
  expect(!like.is_transposed, "low bits in a stack that is not transposed");
  expect(length % 32 == 0 && groups > 0 && length / 16 % groups == 0,
         "low-bit rows of a multiple of 32 weights, in groups of a multiple of 16");
  expect(!all.zeros || !all.offsets, "zeros or offsets, got both");
  matmul::check_codes(matrix, length);
  const DType scales = all.scales.dtype == DType::BFloat16 ? DType::BFloat16 : DType::Float16;
  check("the codes", matrix.weight, DType::UInt8, rows, length * all.bits / 8);
  check("the scales", matrix.scales, scales, rows, groups);
  if (all.shifts()) check("the zeros or offsets", matrix.shifts(), scales, rows, groups);
}

// What the two launches share.
Call call_of(const Tensor& x, const Tensor& y, int64_t tokens, const Stack& stack, const Choice& choice,
             const FusedNorm& norm) {
  const Tensor& weight = stack.weights.weight;
  const int64_t experts = weight.size(-3), rows = weight.size(stack.is_transposed ? -1 : -2);
  const int64_t length = x.size(-1), chosen = choice.indices.size(-1);
  if (tokens > kMaxTokens) throw std::invalid_argument("expected at most 128 tokens, got " + std::to_string(tokens));
  expect(length > 0 && length <= kMaxLength, "rows of 1 to 2^21 elements");
  expect(experts > 0 && chosen > 0 && chosen <= kMaxChosen, "a choice of 1 to 16 experts, from at least one");
  checked_count(experts * rows, "rows in a stack");
  expect(experts * rows * length <= kMaxWeights, "a stack of at most 2^34 weights");
  check_matrix(stack.weights, stack, x.dtype, experts, rows, length);
  expect_tensor("the choice's indices", choice.indices, DType::Int32, {tokens, chosen});
  expect_tensor("the choice's weights", choice.weights, DType::Float32, {tokens, chosen});
  expect(is_contiguous(choice.indices) && is_contiguous(choice.weights), "a contiguous choice");
  if (norm.gain) expect_tensor("the norm's gain", norm.gain, x.dtype, {length});

  Call call{};
  call.x = x, call.y = y, call.gain = norm.gain, call.choice = choice, call.stack = stack;
  call.shape = matmul::shape_of(stack.weights, length, norm);
  Layout& layout = call.layout;
  layout.experts = experts, layout.chosen = chosen;
  layout.rows = layout.outputs = rows;
  layout.row_step = layout.summed_slots = 1;
  layout.y_slots = Divisor::of(1);
  layout.y_step = y.stride(-2);
  return call;
}

// x is [tokens, K], and h is [tokens, slots, I]. `shared` has a gated expert's two matrices, or an ungated one's one.
void experts_up(Queue& queue, const Tensor& x, const Output& h, const Stack& stack, const Choice& choice,
                const Router& router, const ExpertGate& gate, const FusedNorm& norm,
                const std::array<Weights, 2>& shared, bool on_units) {
  const int64_t tokens = x.size(-2), length = x.size(-1);
  expect_tensor("x", x, x.dtype, {tokens, length});
  Call call = call_of(x, h, tokens, stack, choice, norm);
  Layout& layout = call.layout;
  const bool has_shared = bool(shared[0].weight);
  if (gate.is_gated) {
    expect(layout.rows % 2 == 0, "an even number of rows in gated experts");
    layout.outputs = layout.rows / 2;
    layout.row_step = gate.is_interleaved ? 2 : 1;
    layout.up_row = gate.is_interleaved ? 1 : layout.outputs;
  }
  expect_tensor("h", h, x.dtype, {tokens, layout.chosen + has_shared, layout.outputs});
  expect(is_contiguous(h), "a contiguous h");
  if (has_shared) {
    expect(bool(shared[1].weight) == gate.is_gated, "two matrices in a gated shared expert, and one in another");
    call.shared = {shared[0], shared[gate.is_gated]};
    for (const Weights& matrix : call.shared) check_matrix(matrix, stack, x.dtype, 0, layout.outputs, length);
  }
  if (router.logits) {
    expect(layout.chosen <= layout.experts && layout.experts <= kMaxExperts,
           "a router over at most 1024 experts, and no fewer than it chooses");
    expect_tensor("the logits", router.logits, matmul::same_or_fp32(router.logits, x.dtype), {tokens, layout.experts});
    if (router.scales) expect_tensor("the router's scales", router.scales, x.dtype, {layout.experts});
    expect(layout.outputs > 0, "experts with at least one output");
    call.router = router;
    layout.first_group = tokens;
  }
  layout.y_slots = Divisor::of(layout.chosen + has_shared);
  layout.x_step = x.stride(-2), layout.y_step = layout.outputs;
  layout.limit = gate.is_gated ? gate.limit : std::numeric_limits<float>::infinity();
  layout.alpha = gate.alpha, layout.up_shift = gate.up_shift;
  call.shape.is_gated = gate.is_gated;
  call.shape.activation = matmul::activation_named(gate.activation);
  start(queue, call, on_units);
}
XPU_OPS_EXPORT(experts_up);

// h is [tokens, slots, I], and y and the residual are [tokens, N].
void experts_down(Queue& queue, const Tensor& h, const Output& y, const Stack& stack, const Choice& choice,
                  const SharedExpert& shared, double scale, const Tensor& residual, bool on_units) {
  const int64_t tokens = h.size(-3), length = h.size(-1);
  Call call = call_of(h, y, tokens, stack, choice, {});
  Layout& layout = call.layout;
  layout.summed_slots = layout.chosen + bool(shared.weights.weight);
  expect_tensor("h", h, h.dtype, {tokens, layout.summed_slots, length});
  expect(is_contiguous(h), "a contiguous h");
  expect_tensor("y", y, h.dtype, {tokens, layout.rows});
  if (residual) expect_tensor("the residual", residual, h.dtype, {tokens, layout.rows});
  if (shared.weights.weight) check_matrix(shared.weights, stack, h.dtype, 0, layout.rows, length);
  if (shared.gate) expect_tensor("the shared expert's gate", shared.gate, h.dtype, {tokens, 1});
  call.shared = {shared.weights, shared.weights};
  call.shared_gate = shared.gate, call.residual = residual;
  layout.x_step = layout.summed_slots * length;
  layout.residual_step = residual.stride(-2), layout.shared_gate_step = shared.gate.stride(-2);
  layout.is_down = true;
  call.shape.scale = scale;
  start(queue, call, on_units);
}
XPU_OPS_EXPORT(experts_down);
XPU_OPS_CONSTANT(MAX_EXPERT_TOKENS, kMaxTokens);
XPU_OPS_CONSTANT(MAX_EXPERTS, kMaxExperts);
XPU_OPS_CONSTANT(MAX_CHOSEN_EXPERTS, kMaxChosen);

}  // namespace experts
