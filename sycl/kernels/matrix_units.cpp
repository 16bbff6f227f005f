// The matmul of 2 to 128 tokens on matrix units, with the weights as they are stored. One launch stages x. In the next,
// a team takes a few rows of weights and a block of tokens, and its sub-groups take turns along the rows.
//
// A mapping is the lanes' layout for one instruction. Each is built only for the GPUs that have it.
#include "../matmul/finish.hpp"
#include "../units/intel.hpp"
#include "../units/nvidia.hpp"
#include "../units/staging.hpp"

namespace units {

using matmul::Call, matmul::Weights;

template <class T, class Form, class Mapping> struct Product {
  static constexpr int kHalfRows = Mapping::kHalfRows, kTokens = Mapping::kTokens, kSums = Mapping::kSums;

  static Matrix<T> moved(const Matrix<T>& matrix, int64_t bytes, int64_t groups) {
    return {matrix.weights + bytes, matrix.scales + groups, matrix.shifts ? matrix.shifts + groups : nullptr, nullptr};
  }

  // With `blocks`, the matrices are a stack of experts and a shared one's two, and the sums go to `products` as they
  // are.
  static void run(Item item, const T* staged, const float* excesses, const Block* blocks, const int32_t* members,
                  const T* residual, T* y, float* products,                                                   //
                  const uint8_t* weights0, const uint16_t* scales0, const uint16_t* shifts0, const T* bias0,  //
                  const uint8_t* weights1, const uint16_t* scales1, const uint16_t* shifts1, const T* bias1,  //
                  const uint8_t* weights2, const uint16_t* scales2, const uint16_t* shifts2, const T* bias2,  //
                  const uint8_t* adapter0, const uint8_t* adapter1, const uint8_t* adapter2,                  //
                  const float* inputs0, const float* inputs1, const float* inputs2,                           //
                  Shape shape, matmul::AdapterShapes adapter_shapes, Layout layout) {
#ifdef __SYCL_DEVICE_ONLY__
    using Sums = float[Mapping::kParts][kSums];
    auto& sums = *sycl::ext::oneapi::group_local_memory_for_overwrite<Sums>(item.get_group());
    // Work-groups that read the same weights are neighbours, and so run together.
    const auto where = layout.blocks.divide(group_number(item));
    const int32_t first_token = where.remainder * kTokens;
    const Block block =
        blocks ? blocks[where.remainder] : Block{0, std::min(int32_t{kTokens}, shape.inputs - first_token)};
    if (block.tokens == 0) return;

    const uint32_t* table = nullptr;
    if constexpr (matmul::kHasTable<Form>) {
      auto* const room = reinterpret_cast<uint32_t*>(&sums[Mapping::kParts - 1][kSums - kTableSize]);
      table = fill_table(item, room, [&](int32_t i) { return T(shape.widened(shifts0[i])).bits; });
      shifts0 = shifts1 = shifts2 = nullptr;
      sycl::group_barrier(item.get_group());
    }
    Matrix<T> first{weights0, scales0, shifts0, bias0}, second{weights1, scales1, shifts1, bias1};
    const Matrix<T> third{weights2, scales2, shifts2, bias2};
    if (blocks) {
      const int64_t rows = int64_t(block.expert) * layout.rows,
                    bytes = layout.column_bytes ? 2 * shape.length : shape.row_bytes;
      const Matrix<T> gate = moved(first, rows * bytes, rows * shape.groups);
      const Matrix<T> up = moved(gate, shape.outputs[0] * shape.row_bytes, int64_t(shape.outputs[0]) * shape.groups);
      first = gate.unless(block.expert == layout.experts, second);
      second = up.unless(block.expert == layout.experts, third);
    }
    const Share<T> share(item, where.quotient, first, second, third, shape);

    const matmul::Part part(item);
    const int64_t start = int64_t(first_token) * layout.length;
    const Operands<T, Form> operands{share,
                                     shape,
                                     layout,
                                     staged + start,
                                     excesses + start / kSlice,
                                     table,
                                     block.tokens,
                                     int32_t(item.get_local_id(1) / Mapping::kLanes),
                                     part.in_team};
    if (kBitsOf<Form> != 6 && layout.is_usual) {
      typename Mapping::template Sweep<T, Form, kBitsOf<Form> != 6>(item, operands).run(sums[part.number]);
    } else {
      typename Mapping::template Sweep<T, Form, false>(item, operands).run(sums[part.number]);
    }

    // A job is one output of one token.
    const int32_t bits = sycl::ctz(Share<T>::count(shape)), lanes = item.get_local_range(1);
    const auto result = [&](int32_t job) {
      const int32_t token = job >> bits < block.tokens ? first_token + (job >> bits) : shape.inputs;
      return matmul::Result<T>(token, job & ((1 << bits) - 1), share, residual, shape);
    };
    const matmul::Adapters adapters{{adapter0, adapter1, adapter2}, {inputs0, inputs1, inputs2}, adapter_shapes};
    matmul::Result<T> next = result(item.get_local_id(1));
    sycl::group_barrier(item.get_group());
#pragma nounroll
    for (int32_t job = item.get_local_id(1); job < block.tokens << bits; job += lanes) {
      const matmul::Result<T> own = next;
      next = result(job + lanes);
      if (own.output >= share.outputs) continue;
      const auto total = [&](bool half) {
        const float* const column = sums[item.get_local_id(0) * part.in_team] + Mapping::place(job >> bits, half) +
                                    own.output - (half ? share.first_rows[1] : share.first_rows[0]);
        float sum = 0;
#pragma unroll 2
        for (int32_t line = 0; line < part.in_team; line += 2) sum += column[line * kSums] + column[(line + 1) * kSums];
        return sum;
      };
      const float totals[2] = {total(own.number >= kHalfRows), shape.is_gated ? total(true) : 0};
      if (!products) {
        own.template finish<kRun>(y, [&](bool is_up) { return totals[is_up]; }, 1.0f, share, adapters, shape);
        continue;
      }
      float* const to = products + int64_t(members[own.input]) * layout.rows + own.output;
      to[0] = totals[0];
      if (shape.is_gated) to[share.outputs] = totals[1];
    }
#endif
  }
};

static int64_t outputs_of(const Shape& shape) {
  return int64_t(shape.outputs[0]) + shape.outputs[1] + shape.outputs[2];
}

// Calls `body(Tag<Mapping>{})`, for blocks of about this many tokens.
template <class Body>
void with_mapping([[maybe_unused]] const Device& device, [[maybe_unused]] int32_t tokens, Body body) {
#ifndef __NVPTX__
  if (device.sub_group == 8) return body(Tag<Dpas<8>>{});
  if (device.sub_group == 16) return body(Tag<Dpas<16>>{});
#endif
#ifndef __SPIR__
  if (tokens <= kTile) return body(Tag<Mma<1>>{});
  if (tokens <= 2 * kTile) return body(Tag<Mma<2>>{});
  body(Tag<Mma<4>>{});
#endif
}

// A team has at least two sub-groups, which together read whole cache lines, and more for long rows or to fill the
// device. Over an 8B Llama's shapes on an H100, a search found nothing 3% faster.
template <class Mapping>
Grid teams_for(const Device& device, const Shape& shape, const Layout& layout, int32_t blocks) {
  constexpr int32_t kMostSteps = 32;
  const int64_t teams = ceil_div(outputs_of(shape), Share<float>::count(shape)) * blocks;
  const auto fits = [&](uint32_t lines) { return teams * lines * Mapping::kLanes <= device.resident_items; };
  const auto steps = [&](uint32_t lines) { return layout.chunks / kChunks / lines; };
  uint32_t lines = 2;
  while (lines < Mapping::kParts && steps(lines) > 1 && (fits(2 * lines) || steps(lines) > kMostSteps)) lines *= 2;
  // Experts' rows are short, and small work-groups start and end at different times.
  const uint32_t parts = layout.experts ? Mapping::kLeastParts : 8;
  return {0, std::max(1u, parts / lines), lines * Mapping::kLanes};
}

template <class T, class Form, class Mapping>
void start(Queue& queue, const Call& call, const Routes* routes, float* products) {
  using Base = units::Base<T, Form, Mapping::kTakesExcess>;
  constexpr int kRuns = Chunk<T, Form>::kRuns, kTokens = Mapping::kTokens, kCentre = Base::kValue + kMiddle<Form>;
  const Weights& all = call.matrices[0];
  Shape shape = call.shape;
  const int32_t count = routes ? routes->tokens * routes->slots : shape.inputs;
  // An expert's last block may be nearly empty.
  const int32_t blocks = routes ? std::min(count, count / kTokens + routes->experts + 1) : ceil_div(count, kTokens);

  Layout layout{};
  layout.blocks = Divisor::of(blocks);
  layout.chunks = shape.length / (kRuns * kRun);
  layout.length = ceil_div(layout.chunks, kChunks) * kChunks * kRuns * kRun;
  layout.bases = Base::kPair;
  layout.is_usual = all.bits ? !all.shifts() && shape.group_size.value % 32 == 0 : !routes || !routes->is_transposed;

  Staging staging{};
  staging.length = shape.length, staging.staged_length = layout.length;
  staging.x_step = routes && routes->has_row_for_each_slot ? shape.length : call.x.stride(-2);
  staging.turn_bits = __builtin_ctz(Mapping::kTurn), staging.block_bits = __builtin_ctz(kTokens);
  staging.run_bits = Mapping::kTakesExcess ? 0 : __builtin_ctz(kRuns);
  staging.are_codes = all.bits, staging.is_usual = layout.is_usual, staging.is_normed = shape.is_normed;
  staging.centre = kCentre;
  staging.inverse_length = shape.inverse_length, staging.eps = shape.eps, staging.gain_shift = shape.gain_shift;
  staging.rows_of_x = Divisor::of(routes && !routes->has_row_for_each_slot ? routes->slots : 1);
  if (routes) {
    staging.slots = Divisor::of(routes->slots), staging.chosen = routes->chosen, staging.count = count;
    staging.blocks = blocks;
    layout.experts = staging.experts = routes->experts;
    layout.rows = shape.outputs[0] * (shape.is_gated ? 2 : 1);
    if (routes->is_transposed) shape.row_bytes = sizeof(T), layout.column_bytes = layout.rows * sizeof(T);
  }

  const int64_t elements = int64_t(blocks) * kTokens * layout.length;
  T* const staged = queue.scratch<T>(elements);
  float* const excesses = Mapping::kTakesExcess && kCentre ? queue.scratch<float>(elements / kSlice) : nullptr;
  Block* const table = routes ? queue.scratch<Block>(blocks) : nullptr;
  int32_t* const members = routes ? queue.scratch<int32_t>(blocks * kTokens) : nullptr;
  uint32_t lanes = 64;
  while (lanes * kRun < uint32_t(layout.length) && 2 * lanes <= std::min(kMaxGroup, queue.device.max_group)) lanes *= 2;
  staging.spans = Divisor::of(ceil_div(layout.length, lanes * kRun));
  launch<Stage<T>>(queue, {count * staging.spans.value, 1, lanes}, call.x.as<const T>(), call.gain.as<const T>(),
                   routes ? routes->indices : nullptr, staged, excesses, table, members, staging);

  shape.inputs = routes ? blocks * kTokens : count, shape.half_rows = Mapping::kHalfRows;
  Grid grid = teams_for<Mapping>(queue.device, shape, layout, routes ? std::min(blocks, routes->experts) : blocks);
  grid.groups = checked_count(int64_t(matmul::divide_among_groups(shape, grid.height)) * blocks, "work-groups");
  const Matrix<T> a = all.as<T>(), b = call.matrices[1].as<T>(), c = call.matrices[2].as<T>();
  const auto adapter = [&](int m) { return call.matrices[m].adapter.weight.as<const uint8_t>(); };
  const auto inputs = [&](int m) { return call.matrices[m].adapter.inputs.as<const float>(); };
  launch<Product<T, Form, Mapping>>(
      queue, grid, staged, excesses, table, members, call.residual.as<const T>(), call.y.as<T>(), products, a.weights,
      a.scales, a.shifts, a.bias, b.weights, b.scales, b.shifts, b.bias, c.weights, c.scales, c.shifts, c.bias,
      adapter(0), adapter(1), adapter(2), inputs(0), inputs(1), inputs(2), shape, call.adapters, layout);
}

static void start(Queue& queue, const Call& call, int32_t tokens, const Routes* routes, float* products) {
  const Weights& all = call.matrices[0];
  with_type<BF16, F16>(call.x.dtype, [&](auto type) {
    with_mapping(queue.device, tokens, [&](auto mapping) {
      const auto with_form = [&](auto form) {
        start<TYPE_OF(type), TYPE_OF(form), TYPE_OF(mapping)>(queue, call, routes, products);
      };
      all.bits ? matmul::with_codes(all.bits, bool(all.table), with_form) : with_form(Tag<Dense>{});
    });
  });
}

bool suit(const Device& device, const Call& call) {
  const uint32_t group_size = call.shape.group_size.value;
  const auto holds = [&](const Weights& matrix) {
    const bool has_pairs = holds_packs(matrix.scales, 2) && holds_packs(matrix.shifts(), 2);
    const bool suits_groups =
        !matrix.bits || matrix.bits == 8 || group_size % 32 == 0 || (group_size == kSlice && has_pairs);
    const int64_t bytes = matrix.weight.size(-2) * matrix.weight.size(-1) * kDTypeBytes[int(matrix.weight.dtype)];
    return suits_groups && bytes <= UINT32_MAX && holds_packs(matrix.weight, matrix.bits ? kPackBytes : kRun);
  };
  const bool has_mapping = device.sub_group == 8 || device.sub_group == 16 || device.sub_group == 32;
  return has_mapping && kDTypeBytes[int(call.x.dtype)] == 2 && call.shape.length > 0 && holds_packs(call.x, kRun) &&
         holds_packs(call.gain, kRun) && std::all_of(call.matrices.begin(), call.matrices.end(), holds);
}

void multiply(Queue& queue, const Call& call) {
  // Where the largest blocks would leave the device part empty, smaller ones are faster.
  using Large = Mma<4>;
  const int32_t tokens = call.shape.inputs;
  const int64_t rows = outputs_of(call.shape) * (call.shape.is_gated ? 2 : 1);
  const int64_t teams = rows / (2 * Large::kHalfRows) * ceil_div(tokens, Large::kTokens);
  const bool fills = teams * Large::kParts * Large::kLanes >= queue.device.resident_items * 0.9;
  start(queue, call, fills ? tokens : std::min(tokens, Large::kTokens / 2), nullptr, nullptr);
}

void multiply(Queue& queue, const Call& call, const Routes& routes, float* products) {
  // Experts differ in their tokens, so most fit a block of one and a half times the mean.
  start(queue, call, routes.tokens * routes.chosen * 3 / 2 / routes.experts, &routes, products);
}

}  // namespace units
