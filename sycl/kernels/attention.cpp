// One token's attention over a KV cache. The first launch normalises and rotates the new q and k, writes k and v to
// the cache, and attends to one split of it in each work-group. The second merges the splits.
//
// The length is read from the device, so the arguments stay the same from token to token. The grid has a fixed number
// of splits, which grow with the length; those past its end do nothing.
#include "../attention/attend.hpp"
#include "../attention/merge.hpp"
#include "../common/fused_norm.hpp"

namespace attention {

struct KvCache {
  Tensor memory;        // contiguous [2, batch, kv_heads, capacity, head_dim]: keys, then values
  int64_t first_token;  // the token that is stored first
  Tensor position;      // int32 [1]: the new token's number
  Tensor mask;          // None or uint8 [batch, n]: tokens below n where it is 0 are not seen
  XPU_OPS_FIELDS(memory, first_token, position, mask);
};

struct Rope {
  Tensor cos, sin;  // fp32 [batch, tokens, width]
  int64_t first_token;
  std::string_view layout;
  bool full_width, clockwise;
  XPU_OPS_FIELDS(cos, sin, first_token, layout, full_width, clockwise);
};

// A `window` or a `cap` of 0 is none.
struct Scoring {
  int64_t window;
  double scale, cap;
  XPU_OPS_FIELDS(window, scale, cap);
};

struct Projections {
  Tensor k, v;  // [batch, kv_heads * head_dim]
  FusedNorm q_norm, k_norm;
  XPU_OPS_FIELDS(k, v, q_norm, k_norm);
};

// q and y are [batch, heads * head_dim]. `partials` is fp32 [batch, most splits, heads * (head_dim + kStatistics)].
void attention(Queue& queue, const Tensor& q, const Output& y, const Projections& projections, const KvCache& kv,
               const Rope& rope, const Scoring& scoring, const Tensor& partials) {
  const FusedNorm &q_norm = projections.q_norm, &k_norm = projections.k_norm;
  const Tensor &k = projections.k, &v = projections.v, &cache = kv.memory, &mask = kv.mask, &cos = rope.cos;
  const Device& device = queue.device;
  const int32_t batch = q.size(-2), kv_heads = cache.size(-3), head_dim = cache.size(-1);
  if (head_dim < kNarrowLanes || head_dim > kMaxHeadDim) {
    throw std::invalid_argument("expected heads of 16 to 256 features, got " + std::to_string(head_dim));
  }
  Shape shape{};
  shape.kv_heads = Divisor::of(kv_heads);
  shape.heads_per_kv = q.size(-1) / k.size(-1);
  shape.head_dim = head_dim;
  shape.capacity = checked_count(cache.size(-2), "tokens");
  shape.mask_length = mask ? mask.size(-1) : 0;
  shape.q_step = q.stride(-2);
  shape.k_step = k.stride(-2);
  shape.v_step = v.stride(-2);
  shape.y_step = y.stride(-2);
  shape.mask_step = mask.stride(-2);
  shape.values_offset = cache.stride(-5);
  shape.inverse_head_dim = 1.0 / head_dim;
  shape.scale = scoring.scale;
  shape.cap = scoring.cap;
  shape.eps[0] = q_norm.eps, shape.gain_shift[0] = q_norm.shift;
  shape.eps[1] = k_norm.eps, shape.gain_shift[1] = k_norm.shift;
  shape.splits.first_token = checked_count(kv.first_token, "tokens");
  shape.splits.window = scoring.window > 0 ? std::min(scoring.window, kMaxCount) : kMaxCount;
  Rotation& rotation = shape.rotation;
  rotation.pairs = cos ? cos.size(-1) / (rope.full_width ? 2 : 1) : 0;
  rotation.first_token = rope.first_token;
  rotation.row_step = cos.stride(-3);
  rotation.token_step = cos.stride(-2);
  rotation.sign = rope.clockwise ? -1 : 1;
  rotation.reads_adjacent = rope.layout != "half";
  rotation.writes_adjacent = rope.layout == "interleaved";
  rotation.is_full_width = rope.full_width;

  with_float(q.dtype, [&](auto type) {
    using T = TYPE_OF(type);
    with_width<T>(queue, head_dim, {&cache}, [&](auto width) {
      using Kernel = Attend<T, decltype(width)>;
      Grid grid{0, 1, std::min<uint32_t>(device.sub_group, kNarrowLanes)};
      if (width > 1) {
        for (grid.lanes = 4; int32_t(grid.lanes) * width < head_dim;) grid.lanes *= 2;
        grid.height = kGroup / grid.lanes;
      }
      shape.bundles = Divisor::of(ceil_div(shape.heads_per_kv, Kernel::kHeads));
      const int32_t jobs = batch * kv_heads * shape.bundles.value;
      shape.splits.count =
          Divisor::of(std::clamp<int64_t>(device.resident_items / kGroup / jobs, 1, partials.size(-2)));
      shape.splits.step = grid.height;
      shape.splits.least = std::max<int32_t>(32, Kernel::kKeys * grid.height);
      grid.groups = jobs * shape.splits.count.value;
      launch<Kernel>(queue, grid, q.as<const T>(), k.as<const T>(), v.as<const T>(), q_norm.gain.as<const T>(),
                     k_norm.gain.as<const T>(), cos.as<const float>(), rope.sin.as<const float>(), cache.as<T>(),
                     mask.as<const uint8_t>(), kv.position.as<const int32_t>(), partials.as<float>(), y.as<T>(), shape);
    });
    if (shape.splits.count.value == 1) return;
    const Divisor heads = Divisor::of(shape.heads()), across = Divisor::of(ceil_div(head_dim, Merge<T>::kLanes));
    const Grid grid{batch * heads.value * across.value, device.is_gpu ? Merge<T>::kMaxHeight : 1u, Merge<T>::kLanes};
    launch<Merge<T>>(queue, grid, partials.as<const float>(), kv.position.as<const int32_t>(), y.as<T>(), shape, heads,
                     across);
  });
}
XPU_OPS_EXPORT(attention);
XPU_OPS_CONSTANT(MIN_HEAD_DIM, kNarrowLanes);
XPU_OPS_CONSTANT(MAX_HEAD_DIM, kMaxHeadDim);
XPU_OPS_CONSTANT(KV_SPLIT_STATISTICS, kStatistics);
XPU_OPS_CONSTANT(KV_SPLITS_MERGED_AT_ONCE, Merge<float>::kMaxHeight* Merge<float>::kBatch);

}  // namespace attention
