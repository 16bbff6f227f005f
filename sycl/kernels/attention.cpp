// The attention of a step's tokens over a KV cache. One launch normalises and rotates the new q, k and v, writes k and
// v to the cache, and attends to one split of it in each work-group. The next merges the splits. Where a slot may have
// several tokens, a launch before those does the writing.
//
// Slots and positions are read from the device, so the arguments stay the same from step to step. The grid has a fixed
// number of splits, which grow with the length; those past its end do nothing.
#include "../attention/attend.hpp"
#include "../attention/merge.hpp"
#include "../common/checks.hpp"
#include "../common/fused_norm.hpp"
#include "../common/tokens.hpp"

namespace attention {

struct Projections {
  Tensor k, v;  // [tokens, kv_heads, head_dim], or both None where the cache already has them
  FusedNorm q_norm, k_norm, v_norm;
  Tensor gate;  // None or [tokens, heads, head_dim]: y is multiplied by its sigmoid
  XPU_OPS_FIELDS(k, v, q_norm, k_norm, v_norm, gate);
};

struct KvCache {
  Tensor memory;  // contiguous [2, kv_heads, pool, head_dim]: keys, then values
  Tensor starts;  // int32 [slots]: position p of slot s is at starts[s] + p. One outside the pool is not seen.
  Tensor mask;    // None or uint8 [slots, n]: positions below n where it is 0 are not seen
  XPU_OPS_FIELDS(memory, starts, mask);
};

struct Rope {
  Tensor cos, sin;  // fp32 [rows, width]
  Tensor starts;    // int32 [slots]: position p of slot s takes the row starts[s] + p, or the nearest
  std::string_view layout;
  bool full_width, clockwise;
  XPU_OPS_FIELDS(cos, sin, starts, layout, full_width, clockwise);
};

struct Scoring {
  double scale;
  int64_t window;  // 0 for none, as is a cap of 0
  double cap;
  Tensor sinks;  // None or [heads], in q's dtype or fp32: a logit that has no value, and is neither scaled nor capped
  XPU_OPS_FIELDS(scale, window, cap, sinks);
};

static bool is(const Tensor& tensor, DType dtype, std::initializer_list<int64_t> sizes) {
  return tensor.dtype == dtype && has_shape(tensor, sizes);
}

static void check(const Tensor& q, const Tensor& y, const Projections& projections, const KvCache& kv,
                  const Scoring& scoring, const Tensor& partials) {
  const int64_t count = q.size(-3), heads = q.size(-2), head_dim = q.size(-1);
  const int64_t kv_heads = kv.memory.size(-3), slots = kv.starts.size(-1);
  expect(q.rank == 3 && heads > 0, "q of [tokens, heads, head_dim]");
  if (head_dim < kMinHeadDim || head_dim > kMaxHeadDim) {
    throw std::invalid_argument("expected heads of 16 to 512 features, got " + std::to_string(head_dim));
  }
  expect(is(y, q.dtype, {count, heads * head_dim}), "y of [tokens, heads * head_dim] in q's dtype");
  expect(is(kv.memory, q.dtype, {2, kv_heads, kv.memory.size(-2), head_dim}) && is_contiguous(kv.memory),
         "a contiguous cache of [2, kv_heads, pool, head_dim] in q's dtype");
  expect(kv_heads > 0 && heads % kv_heads == 0, "the same number of query heads for each KV head");
  expect(slots > 0 && is(kv.starts, DType::Int32, {slots}) && is_contiguous(kv.starts),
         "a contiguous int32 start in the cache for each slot");
  expect(!kv.mask ||
             (is(kv.mask, DType::UInt8, {slots, kv.mask.size(-1)}) && kv.mask.stride(-1) == (kv.mask.size(-1) != 1)),
         "a uint8 mask with a dense row for each slot");
  for (const Tensor* each : {&projections.k, &projections.v}) {
    expect((!projections.k && !projections.v) || is(*each, q.dtype, {count, kv_heads, head_dim}),
           "both or neither of k and v, of [tokens, kv_heads, head_dim] in q's dtype");
  }
  for (const FusedNorm* norm : {&projections.q_norm, &projections.k_norm, &projections.v_norm})
    expect(!norm->gain || is(norm->gain, q.dtype, {head_dim}), "a norm's gain of [head_dim] in q's dtype");
  expect(!projections.gate || is(projections.gate, q.dtype, {count, heads, head_dim}), "a gate of q's shape and dtype");
  expect(!scoring.sinks || is(scoring.sinks, q.dtype, {heads}) || is(scoring.sinks, DType::Float32, {heads}),
         "a sink for each head, in q's dtype or fp32");
  expect(partials && partials.dtype == DType::Float32 && is_contiguous(partials) &&
             reinterpret_cast<uintptr_t>(partials.data) % kPackBytes == 0 &&
             partials.elements() >= count * heads * (head_dim + kStatistics),
         "contiguous fp32 partials, aligned to 16 bytes, with room for one split of each token");
}

static Rotation rotation_of(const Rope& rope, int64_t head_dim, int64_t slots) {
  if (!rope.cos && !rope.sin) return {};
  const int64_t rows = rope.cos.size(-2), width = rope.cos.size(-1), pairs = width / (rope.full_width ? 2 : 1);
  expect(rows > 0 && is(rope.cos, DType::Float32, {rows, width}) && is(rope.sin, DType::Float32, {rows, width}) &&
             rope.cos.stride(-2) == rope.sin.stride(-2),
         "cos and sin of [rows, width] in fp32, with the same strides");
  expect(pairs > 0 && 2 * pairs <= head_dim && !(rope.full_width && width % 2),
         "cos and sin for whole pairs within a head");
  expect(is(rope.starts, DType::Int32, {slots}) && is_contiguous(rope.starts),
         "a contiguous int32 start in cos and sin for each slot");
  expect(rope.layout == "half" || rope.layout == "interleaved" || rope.layout == "deinterleave",
         "the layout half, interleaved or deinterleave");
  Rotation rotation{};
  rotation.pairs = pairs;
  rotation.last_row = checked_count(rows, "rows of cos and sin") - 1;
  rotation.row_step = rope.cos.stride(-2);
  rotation.sign = rope.clockwise ? -1 : 1;
  rotation.reads_adjacent = rope.layout != "half";
  rotation.writes_adjacent = rope.layout == "interleaved";
  rotation.is_full_width = rope.full_width;
  return rotation;
}

// All of a Shape but how its work is divided.
static Shape shape_of(const Tensor& q, const Tensor& y, const Projections& projections, const KvCache& kv,
                      const Rope& rope, const Scoring& scoring) {
  const auto strides = [](const Tensor& heads) {
    checked_count(heads.size(-2) * heads.stride(-2), "elements across a token's heads");
    return HeadStrides{heads.stride(-3), int32_t(heads.stride(-2))};
  };
  const auto norm = [](const FusedNorm& norm) { return HeadNorm{float(norm.eps), float(norm.shift)}; };
  Shape shape{};
  shape.kv_heads = Divisor::of(kv.memory.size(-3));
  shape.heads_per_kv = q.size(-2) / kv.memory.size(-3);
  shape.head_dim = q.size(-1);
  shape.slots = checked_count(kv.starts.size(-1), "slots");
  shape.pool = checked_count(kv.memory.size(-2), "tokens");
  shape.mask_length = kv.mask ? checked_count(kv.mask.size(-1), "tokens") : 0;
  shape.q = strides(q), shape.k = strides(projections.k), shape.v = strides(projections.v);
  shape.gate = strides(projections.gate);
  shape.y_step = y.stride(-2);
  shape.mask_step = kv.mask.stride(-2);
  shape.values_offset = kv.memory.stride(-4);
  shape.q_norm = norm(projections.q_norm), shape.k_norm = norm(projections.k_norm);
  shape.v_norm = norm(projections.v_norm);
  shape.inverse_head_dim = 1.0 / shape.head_dim;
  shape.scale = scoring.scale;
  shape.cap = scoring.cap;
  shape.splits.window = scoring.window > 0 ? std::min(scoring.window, kMaxCount) : kMaxCount;
  shape.rotation = rotation_of(rope, shape.head_dim, shape.slots);
  return shape;
}

// Calls `body(Tag<the kernel>{}, its work-items)`. A bundle reads the cache once for all its heads. On an H100 eight
// take 0.4 us longer than four on a short context, and on a long one pay only with large heads: 3.7 us at 32k tokens.
template <class T, class Body>
void with_kernel(const Queue& queue, const Shape& shape, const Tensor& cache, Body body) {
  const Device& device = queue.device;
  const uint32_t items = std::min<uint32_t>(kGroup, device.max_group);
  const auto narrow = [&] {
    const uint32_t lanes = std::min<uint32_t>(device.sub_group, kMinHeadDim);
    if (shape.heads_per_kv > 2) return body(Tag<Attend<T, PackWidth<1>, 4>>{}, lanes);
    body(Tag<Attend<T, PackWidth<1>, 1>>{}, lanes);
  };
  with_width<T>(queue, shape.head_dim, {&cache}, [&](auto width) {
    using Width = decltype(width);
    if (Width::value == 1 || shape.head_dim > int32_t(items) * 4) return narrow();
    if constexpr (Width::value == 8) {
      if (shape.heads_per_kv > 4 && shape.head_dim > 128 && shape.head_dim <= Group<8, 8>::kHeadDim)
        return body(Tag<Attend<T, Width, 8>>{}, items);
    }
    body(Tag<Attend<T, Width, 4>>{}, items);
  });
}

// q is [tokens, heads, head_dim], and y [tokens, heads * head_dim]. `partials` is fp32 scratch of any shape. Each split
// of each token takes heads * (head_dim + kStatistics) of it, so its size limits the number of splits.
void attention(Queue& queue, const Tensor& q, const Output& y, const Tokens& tokens, const Projections& projections,
               const KvCache& kv, const Rope& rope, const Scoring& scoring, const Tensor& partials) {
  check(q, y, projections, kv, scoring, partials);
  const int32_t count = checked_count(q.size(-3), "tokens");
  tokens.check(count);
  Shape shape = shape_of(q, y, projections, kv, rope, scoring);
  if (count == 0) return;
  checked_count(int64_t(count) * shape.heads() * (shape.head_dim + kStatistics), "elements in a split's partials");
  const Device& device = queue.device;
  const int32_t *slots = tokens.slots.as<const int32_t>(), *positions = tokens.positions.as<const int32_t>();

  float* const sums = partials.as<float>();
  const auto statistics = [&] {
    return sums + int64_t(count) * shape.heads() * shape.splits.count.value * shape.head_dim;
  };

  with_float(q.dtype, [&](auto type) {
    using T = TYPE_OF(type);
    const T* const gate = projections.gate.as<const T>();
    with_kernel<T>(queue, shape, kv.memory, [&](auto kernel, uint32_t items) {
      using Kernel = TYPE_OF(kernel);
      // The kernel reads k, v and the tables without a test, so something readable stands in for a missing one.
      const Tensor &k = projections.k ? projections.k : q, &v = projections.v ? projections.v : q;
      const Tensor &cos = rope.cos ? rope.cos : kv.starts, &sin = rope.cos ? rope.sin : kv.starts;
      const Tensor& rope_starts = rope.cos ? rope.starts : kv.starts;
      const bool sinks_are_fp32 = scoring.sinks.dtype == DType::Float32;
      const auto start = [&](int64_t bundles, int64_t splits) {
        shape.bundles = Divisor::of(bundles), shape.splits.count = Divisor::of(splits);
        const uint32_t groups = checked_count(count * splits * shape.kv_heads.value * bundles, "work-groups");
        launch<Kernel>(
            queue, {groups, 1, items}, q.as<const T>(), k.as<const T>(), v.as<const T>(),
            projections.q_norm.gain.as<const T>(), projections.k_norm.gain.as<const T>(),
            projections.v_norm.gain.as<const T>(), cos.as<const float>(), sin.as<const float>(),
            rope_starts.as<const int32_t>(), kv.memory.as<T>(), kv.starts.as<const int32_t>(),
            kv.mask.as<const uint8_t>(), slots, positions, sinks_are_fp32 ? nullptr : scoring.sinks.as<const T>(),
            sinks_are_fp32 ? scoring.sinks.as<const float>() : nullptr, gate, sums, statistics(), y.as<T>(), shape);
      };
      shape.writes = bool(projections.k);
      if (shape.writes && tokens.has_runs) start(1, 1), shape.writes = false;
      shape.attends = true;

      // One wave of work-groups.
      const int64_t bundles = ceil_div(shape.heads_per_kv, Kernel::kHeads);
      const int64_t wave = device.resident_items / (Kernel::kWidth > 1 ? kGroup : kNarrowGroup);
      const int64_t room =
          std::min(partials.elements(), kMaxCount) / (int64_t(count) * shape.heads() * (shape.head_dim + kStatistics));
      start(bundles, std::clamp<int64_t>(wave / (count * bundles * shape.kv_heads.value), 1, room));
    });
    if (shape.splits.count.value == 1) return;
    using Kernel = Merge<T>;
    const Divisor heads = Divisor::of(shape.heads()), across = Divisor::of(ceil_div(shape.head_dim, Kernel::kLanes));
    const uint32_t tallest =
        device.is_gpu ? std::min<uint32_t>(Kernel::kMaxHeight, device.max_group / Kernel::kLanes) : 1;
    const uint32_t height = std::min(tallest, ceil_div(shape.splits.count.value, Kernel::kBatch));
    launch<Kernel>(queue, {count * heads.value * across.value, height, Kernel::kLanes}, sums, statistics(), slots,
                   positions, gate, y.as<T>(), shape, heads, across);
  });
}
XPU_OPS_EXPORT(attention);
XPU_OPS_CONSTANT(MIN_HEAD_DIM, kMinHeadDim);
XPU_OPS_CONSTANT(MAX_HEAD_DIM, kMaxHeadDim);
XPU_OPS_CONSTANT(KV_SPLIT_ITEMS, kGroup);
XPU_OPS_CONSTANT(NARROW_KV_SPLIT_ITEMS, kNarrowGroup);
XPU_OPS_CONSTANT(KV_SPLIT_STATISTICS, kStatistics);
XPU_OPS_CONSTANT(KV_SPLITS_MERGED_AT_ONCE, Merge<float>::kMaxHeight* Merge<float>::kBatch);

}  // namespace attention
