// Matmuls of up to 128 tokens with up to three matrices. Here are the vector kernels. A launch takes up to 8 tokens,
// and reads each weight once:
//   y = residual + cap(scale * activation(W n + bias) * (U n + up_bias))        n = x, or its RMS norm
// Everything but W is optional. The norm's factor is the same for a whole row, so it multiplies the finished sums.
// A matrix's LoRA adapter adds to its bias.
//
// A team takes some rows of one matrix, or half of them from W and half from U, and its lanes lie along them. On a GPU
// a team is one sub-group or several, so that small matrices fill the device too. sycl/matmul has the three mappings.
// matrix_units.cpp computes the same on matrix units.
#include "../matmul/holding.hpp"
#include "../matmul/streaming.hpp"
#include "../matmul/walking.hpp"
#include "../units/calls.hpp"

namespace matmul {

constexpr int32_t kMaxLength = 1 << 25;  // offsets within x, and within a share of codes, are 32-bit

template <class Form, class Block, class Width>
constexpr bool kHolds = !std::is_same_v<Form, Dense> && Block::kInputs <= 2 && Width::value > 1;

template <class T, class Form, class Block, class Width> struct Matmul {
  using Mapping = std::conditional_t<
      kHolds<Form, Block, Width>, Holding<T, Form, Block, Width::value>,
      std::conditional_t<Width::value == 1, Streaming<T, Form, Block, 1>, Walking<T, Form, Block, Width::value>>>;

  static void run(Item item, const T* x, const T* gain, const T* residual, T* y,                              //
                  const uint8_t* weights0, const uint16_t* scales0, const uint16_t* shifts0, const T* bias0,  //
                  const uint8_t* weights1, const uint16_t* scales1, const uint16_t* shifts1, const T* bias1,  //
                  const uint8_t* weights2, const uint16_t* scales2, const uint16_t* shifts2, const T* bias2,  //
                  const uint8_t* adapter0, const uint8_t* adapter1, const uint8_t* adapter2,                  //
                  const float* inputs0, const float* inputs1, const float* inputs2,                           //
                  Shape shape, AdapterShapes adapter_shapes) {
    float* table = nullptr;
    const uint16_t* const values = shifts0;
    if constexpr (kHasTable<Form>) table = local_table<float>(item), shifts0 = shifts1 = shifts2 = nullptr;
    const auto ready_table = [&] {
      if constexpr (kHasTable<Form>) {
        fill_table(item, table, [&](int32_t i) { return shape.widened(values[i]); });
        barrier<Width::value>(item);
      }
    };
    Share<T> share(item, group_number(item) >> pair_bits<Block>(shape), {weights0, scales0, shifts0, bias0},
                   {weights1, scales1, shifts1, bias1}, {weights2, scales2, shifts2, bias2}, shape);
    share.table = table;
    const Adapters adapters{{adapter0, adapter1, adapter2}, {inputs0, inputs1, inputs2}, adapter_shapes};
    Mapping mapping(item, share, x, gain, shape);
    if constexpr (kHolds<Form, Block, Width>) {
      mapping.run(item, adapters, residual, y, ready_table);
    } else {
      ready_table(), mapping.run(item, adapters, residual, y);
    }
  }
};

// What follows the sums. With `is_gated` the second matrix is U. A `cap` of 0 is none.
struct Epilogue {
  std::string_view activation;
  bool is_gated = false;
  double scale = 1, cap = 0;
  Tensor residual;
  XPU_OPS_FIELDS(activation, is_gated, scale, cap, residual);
};

uint32_t largest_group(const Device& device) {
  return std::min({256u, device.max_group, kMaxParts * device.sub_group});
}

// Both layouts take `rows`, those of all the matrices, and aim at about as many work-items as the device runs at once.
// Over the shapes of 1B and 8B Llamas on an H100, they are within 4% of the best that a search found.

// A team is as narrow as fills the device, since each of its lanes folds its sums once. Several rows of x make a step
// long, so they need twice the work-items to keep memory busy, and at least 4 steps to pay for the fold.
template <class Block> Grid walking_layout(const Device& device, int width, int64_t rows, Shape& shape) {
  shape.half_rows = Block::kRows / 2;
  Grid grid{0, 1, device.sub_group};

  constexpr bool kIsOneRow = Block::kInputs == 1;
  const int64_t teams = rows / Block::kRows, wanted = device.resident_items * (kIsOneRow ? 0.9 : 2.0);
  const uint32_t widest = std::min<uint32_t>(largest_group(device), shape.length / width / (kIsOneRow ? 2 : 4));
  while (grid.lanes * 2 <= widest && (grid.lanes < 64 || teams * grid.lanes < wanted)) grid.lanes *= 2;
  grid.height = std::max(1u, std::min(128u, largest_group(device)) / grid.lanes);
  return grid;
}

// The more rows a work-item takes, the less its holding of x counts.
template <class Block>
Grid holding_layout(const Device& device, int64_t rows, int32_t fewest_rows, uint32_t pieces, Shape& shape) {
  Grid grid{0, 1, std::max<uint32_t>(kMaxHeldRows, device.sub_group)};  // a lane finishes each row
  while (grid.lanes * 2 <= largest_group(device) && grid.lanes < pieces) grid.lanes *= 2;
  shape.half_rows = Block::kRows * Block::kDepth / 2;
  const auto items = [&] { return rows / (2 * shape.half_rows) * grid.lanes; };
  while (items() > device.resident_items &&
         2 * shape.half_rows <= std::min(kMaxHeldRows / Block::kInputs / 2, fewest_rows))
    shape.half_rows *= 2;
  while (items() > 2 * device.resident_items && grid.lanes > 64) grid.lanes /= 2;
  return grid;
}

AdapterShapes adapter_shapes(const Tensor& x, const Matrices& matrices) {
  AdapterShapes shapes{};
  for (int m = 0; m < kMatrices; ++m) {
    const auto& [weight, inputs, scale] = matrices[m].adapter;
    if (!weight && !inputs) continue;
    const int64_t rank = weight.size(-1);
    expect_tensor("an adapter's weight", weight, same_or_fp32(weight, x.dtype), {matrices[m].weight.size(-2), rank});
    expect_tensor("an adapter's inputs", inputs, DType::Float32, {x.size(-2), rank});
    expect(rank <= kMaxAdapterRank && is_contiguous(weight), "a contiguous adapter with a rank of at most 256");
    expect(inputs.stride(-2) <= kMaxLength, "an adapter's inputs at most 2^25 elements apart");
    shapes.of[m] = {int32_t(rank), int32_t(inputs.stride(-2)), float(scale), weight.dtype == DType::Float32};
    shapes.has_any = true;
  }
  return shapes;
}

template <class T, class Form, class Width> void start(Queue& queue, const Call& call) {
  const Tensor &x = call.x, &gain = call.gain, &residual = call.residual, &y = call.y;
  const Matrices& matrices = call.matrices;
  Shape shape = call.shape;
  constexpr int kBits = kBitsOf<Form>;
  if (kBits && Width::value == 1 && queue.device.sub_group > 16) {
    throw std::invalid_argument("expected rows that start at multiples of 16 bytes beside low-bit weights");
  }
  const int64_t rows = y.size(-1) * (shape.is_gated ? 2 : 1);
  int32_t fewest_rows = kMaxCount;
  for (const int32_t outputs : shape.outputs) fewest_rows = outputs ? std::min(fewest_rows, outputs) : fewest_rows;

  const auto with_block = [&](auto block, Grid grid) {
    grid.groups = divide_among_groups(shape, grid.height) << pair_bits<decltype(block)>(shape);
    const Matrix<T> a = matrices[0].template as<T>(), b = matrices[1].template as<T>(),
                    c = matrices[2].template as<T>();
    const auto adapter = [&](int m) { return matrices[m].adapter.weight.as<const uint8_t>(); };
    const auto inputs = [&](int m) { return matrices[m].adapter.inputs.as<const float>(); };
    for (int32_t first = 0; first < x.size(-2); first += kMaxInputs) {
      const auto from = [&](auto* rows, const Tensor& tensor) {
        return rows ? rows + first * tensor.stride(-2) : rows;
      };
      const auto own = [&](int m) { return from(inputs(m), matrices[m].adapter.inputs); };
      shape.inputs = std::min<int32_t>(kMaxInputs, x.size(-2) - first);
      launch<Matmul<T, Form, decltype(block), Width>>(
          queue, grid, from(x.as<const T>(), x), gain.as<const T>(), from(residual.as<const T>(), residual),
          from(y.as<T>(), y), a.weights, a.scales, a.shifts, a.bias, b.weights, b.scales, b.shifts, b.bias, c.weights,
          c.scales, c.shifts, c.bias, adapter(0), adapter(1), adapter(2), own(0), own(1), own(2), shape, call.adapters);
    }
  };
  const Device& device = queue.device;
  if constexpr (Width::value == 1) {
    shape.half_rows = device.sub_group;
    if (shape.inputs > 1) return with_block(Block<kFewInputs, 2, 1>{}, {0, 1, device.sub_group});
    with_block(Block<1, kBits ? 4 : 2, 1>{}, {0, 1, device.sub_group});
  } else {
    const auto hold = [&](auto block) {
      const uint32_t pieces = chunks_of<Form>(shape) * kPiecesOf<Form, decltype(block)>;
      with_block(block, holding_layout<decltype(block)>(device, rows, fewest_rows, pieces, shape));
    };
    const auto walk = [&](auto block) {
      with_block(block, walking_layout<decltype(block)>(device, Width::value, rows, shape));
    };
    if constexpr (kBits) {
      // Holding needs whole halves. For one token it needs one group in a block of codes, unless the form may have two.
      const bool suits_one = kBits == 8 || kMayPair<Form> || shape.group_size.value % 32 == 0;
      if (fewest_rows >= 4 && shape.inputs == 1 && suits_one) return hold(Block<1, 4, 2>{});
      if (fewest_rows >= 4 && shape.inputs <= kFewInputs) return hold(Block<2, 4, 2>{});
    } else {
      if (shape.inputs == 1) return walk(Block<1, 4, 1>{});
      if (shape.inputs <= kFewInputs) return walk(Block<kFewInputs, 4, 1>{});
    }
    walk(Block<kMaxInputs, 4, 1>{});
  }
}

// x is [tokens, K], and y and the residual are [tokens, N]: the outputs of the matrices, which are stored alike, side
// by side. `on_units` says that the device has matrix units, and that they may serve.
void matmul(Queue& queue, const Tensor& x, const Output& y, const Matrices& matrices, const FusedNorm& norm,
            const Epilogue& epilogue, bool on_units) {
  const Weights& first = matrices[0];
  const Tensor &gain = norm.gain, &residual = epilogue.residual;
  const int64_t bits = first.bits;
  const int32_t length = checked_count(x.size(-1), "elements in a row");
  if (x.size(-2) > kMaxTokens)
    throw std::invalid_argument("expected at most 128 tokens, got " + std::to_string(x.size(-2)));
  checked_count(y.size(-1), "outputs");
  if (length > kMaxLength || x.stride(-2) > kMaxLength)
    throw std::invalid_argument("expected rows of at most 2^25 elements, and at most that far apart");
  if (y.elements() == 0) return;

  Shape shape = shape_of(first, length, norm);
  shape.inputs = x.size(-2);
  for (int m = 0; m < (epilogue.is_gated ? 1 : kMatrices); ++m) {
    const Tensor& weights = matrices[m].weight;
    shape.outputs[m] = weights ? weights.size(-2) : 0;
  }
  shape.x_bytes = x.stride(-2) * kDTypeBytes[int(x.dtype)];
  shape.y_step = y.stride(-2);
  shape.residual_step = residual.stride(-2);
  for (const Weights& matrix : matrices) {
    if (bits && matrix.weight) check_codes(matrix, length);
    for (const Tensor* plane : {&matrix.weight, &matrix.scales, &matrix.shifts()}) {
      if (plane->size(-2) > 1 && (plane->stride(-2) != plane->size(-1) || plane->stride(-1) > 1)) {
        throw std::invalid_argument("expected contiguous weights, got strided ones");
      }
    }
  }
  shape.scale = epilogue.scale;
  shape.cap = epilogue.cap;
  shape.activation = activation_named(epilogue.activation);
  shape.is_gated = epilogue.is_gated;

  const Call call{x, gain, residual, y, matrices, shape, adapter_shapes(x, matrices)};
  if (on_units && shape.inputs > 1 && units::suit(queue.device, call)) return units::multiply(queue, call);
  with_float(x.dtype, [&](auto type) {
    using T = TYPE_OF(type);
    with_width<T>(queue, length, {&x, &gain, &first.weight, &matrices[1].weight, &matrices[2].weight}, [&](auto width) {
      using Width = decltype(width);
      if (bits == 0) return start<T, Dense, Width>(queue, call);
      for (const Weights& matrix : matrices) {
        if (Width::value > 1 && !holds_packs(matrix.weight, kPackBytes)) {
          throw std::invalid_argument("expected codes that start at a multiple of 16 bytes");
        }
      }
      with_codes(bits, bool(first.table), [&](auto form) { start<T, TYPE_OF(form), Width>(queue, call); });
    });
  });
}
XPU_OPS_EXPORT(matmul);
XPU_OPS_CONSTANT(MAX_TOKENS, kMaxTokens);
XPU_OPS_CONSTANT(VECTOR_TOKENS, kMaxInputs);
XPU_OPS_CONSTANT(MAX_ADAPTER_RANK, kMaxAdapterRank);
XPU_OPS_CONSTANT(PACK_BYTES, kPackBytes);

}  // namespace matmul
