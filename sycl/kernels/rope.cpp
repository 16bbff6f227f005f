// Rotary position embedding of q and k in one launch. Each pair of features turns by its token's angle:
//   y1 = x1 * cos1 - x2 * sin1        y2 = x2 * cos2 + x1 * sin2
// Half-width tables have one cos and sin for the pair, and full-width tables one for each feature.
// The backward is the same kernel with the rotation transposed.
//
// A row of work is one token's bundle of kHeads heads, of q or of k, which share the angles that a work-item
// fetches. Its columns are packs of pairs. A work-item then copies its share of the features that pass through.
#include "../common/indices.hpp"
#include "../common/pack.hpp"
#include "../common/tiles.hpp"

enum class Layout { Half, Interleaved };

// Count pairs of a head, from pair number `at`, where `pairs` rotate in all.
template <class T, Layout Order, int Count> struct Pairs {
  static constexpr bool kAdjacent = Order == Layout::Interleaved, kOnePack = kAdjacent && Count > 1;
  using Part = Pack<T, kOnePack ? 2 * Count : Count>;
  Part parts[kOnePack ? 1 : 2];

  static Pairs load(const T* head, int32_t at, int32_t pairs) {
    Pairs result;
    result.parts[0] = Part::load(head + (kAdjacent ? 2 * at : at));
    if constexpr (!kOnePack) result.parts[1] = Part::load(head + (kAdjacent ? 2 * at + 1 : at + pairs));
    return result;
  }
  void store(T* head, int32_t at, int32_t pairs) const {
    parts[0].store(head + (kAdjacent ? 2 * at : at));
    if constexpr (!kOnePack) parts[1].store(head + (kAdjacent ? 2 * at + 1 : at + pairs));
  }
  float get(int pair, int side) const {
    return kOnePack ? parts[0][2 * pair + side] : parts[kOnePack ? 0 : side][pair];
  }

  // The pairs whose elements are `element(pair, side)`.
  template <class Element> static Pairs of(Element element) {
    if constexpr (kOnePack) {
      return {{Part::of([&](int i) { return element(i / 2, i % 2); })}};
    } else {
      return {{Part::of([&](int i) { return element(i, 0); }), Part::of([&](int i) { return element(i, 1); })}};
    }
  }
};

// Strides by batch, token and head. Those of an axis of size 1 are 0.
struct Steps {
  int64_t batch, token, head;

  int64_t offset(int32_t b, int32_t s) const { return b * batch + s * token; }
};

struct RopeShape {
  Tiles<1> tiles;
  Divisor bundles, tokens;
  int32_t q_bundles, q_heads, k_heads, pairs, features;
  Steps q, k, q_out, k_out, cos, sin, positions, offsets;
  int64_t offset, table_rows;
  float scale;
  bool positions_are_int64, offsets_are_int64, full_width, clockwise, transposed;
};

// In place of a table's type: `cos` holds each pair's frequency, and the kernel computes the angles.
struct Computed;

// Half turns in [-1, 1] of an fp32 angle. Each product with a part of 1 / (2 pi) is exact as a sum of two floats,
// and whole turns drop out of each, so the result keeps fp32's precision up to 2^48 radians. sycl::sin's own
// reduction of large angles takes private memory.
inline float half_turns(float angle) {
  constexpr float kHigh = 0x1.45f306p-3f, kMiddle = 0x1.b9391p-28f, kLow = 0x1.529fc2p-54f;
  const auto fraction = [](float turns) { return turns - sycl::rint(turns); };
  const float high = angle * kHigh, middle = angle * kMiddle;
  const float rest = sycl::fma(angle, kLow, sycl::fma(angle, kMiddle, -middle));
  return 2 * fraction(fraction(high) + (fraction(sycl::fma(angle, kHigh, -high)) + (fraction(middle) + rest)));
}

template <class In, class Table, class Out, Layout From, Layout To, int Width> struct Rope {
  static constexpr bool kComputed = std::is_same_v<Table, Computed>;
  static constexpr bool kInterleaved = From == Layout::Interleaved && To == Layout::Interleaved;
  static constexpr int kPairs = kInterleaved && Width > 1 ? Width / 2 : Width;  // in a column
  static constexpr int kHeads = std::is_same_v<In, Out> ? 4 : 2;                // 8 floats to a pack would spill with 4
  using Cos = std::conditional_t<kComputed, float, Table>;

  struct Angles {
    float cos[2][kPairs], sin[2][kPairs];  // by side of the pair
  };

  static void read(float (&to)[2][kPairs], const Cos* row, int32_t at, const RopeShape& shape) {
    if (shape.full_width) {
      const auto both = Pairs < Cos, kInterleaved ? Layout::Interleaved : Layout::Half,
                 kPairs > ::load(row, at, shape.pairs);
      unrolled<kPairs>([&](int i) { to[0][i] = both.get(i, 0), to[1][i] = both.get(i, 1); });
    } else {
      const auto shared = Pack<Cos, kPairs>::load(row + at);
      unrolled<kPairs>([&](int i) { to[0][i] = to[1][i] = shared[i]; });
    }
  }

  static Angles angles(const Cos* cos, const Cos* sin, int32_t b, int64_t position, int32_t at,
                       const RopeShape& shape) {
    Angles a;
    if constexpr (kComputed) {
      const auto frequency = Pack<float, kPairs>::load(cos + at);
      unrolled<kPairs>([&](int i) {
        const float turn = half_turns(float(position) * frequency[i]);
        a.cos[0][i] = a.cos[1][i] = sycl::cospi(turn) * shape.scale;
        a.sin[0][i] = a.sin[1][i] = sycl::sinpi(turn) * shape.scale;
      });
    } else {
      read(a.cos, cos + b * shape.cos.batch + position * shape.cos.token, at, shape);
      read(a.sin, sin + b * shape.sin.batch + position * shape.sin.token, at, shape);
    }
    const float sign = shape.clockwise != shape.transposed ? -1.0f : 1.0f;
    unrolled<kPairs>([&](int i) {
      const float first = a.sin[0][i], second = a.sin[1][i];
      a.sin[0][i] = sign * (shape.transposed ? second : first);
      a.sin[1][i] = sign * (shape.transposed ? first : second);
    });
    return a;
  }

  // One bundle of heads.
  struct Heads {
    const In* x;
    Out* y;
    int64_t x_step, y_step;
    int32_t count;

    template <class Body> void each(Body body) const {
      unrolled<kHeads>([&](int h) {
        if (h < count) body(h, x + h * x_step, y + h * y_step);
      });
    }
  };

  static void run(Item item, const In* q, const In* k, Out* q_out, Out* k_out, const Cos* cos, const Cos* sin,
                  const void* positions, const void* offsets, Fault* fault, RopeShape shape) {
    const auto line = shape.tiles.line(item);
    if (line.row >= shape.tiles.rows) return;
    const auto [token, bundle] = shape.bundles.divide(line.row);
    const auto place = shape.tokens.divide(token);
    const int32_t b = place.quotient, s = place.remainder;

    const bool is_q = bundle < shape.q_bundles;
    const int32_t head = (is_q ? bundle : bundle - shape.q_bundles) * kHeads;
    Heads heads;
    heads.x_step = is_q ? shape.q.head : shape.k.head;
    heads.y_step = is_q ? shape.q_out.head : shape.k_out.head;
    heads.x = (is_q ? q + shape.q.offset(b, s) : k + shape.k.offset(b, s)) + head * heads.x_step;
    heads.y = (is_q ? q_out + shape.q_out.offset(b, s) : k_out + shape.k_out.offset(b, s)) + head * heads.y_step;
    heads.count = (is_q ? shape.q_heads : shape.k_heads) - head;

    uint64_t position = shape.offset;  // unsigned, so that an overflow wraps
    position += positions ? read_index(positions, shape.positions_are_int64, shape.positions.offset(b, s)) : s;
    if (offsets) position += read_index(offsets, shape.offsets_are_int64, b * shape.offsets.batch);
    const bool is_valid = kComputed || position < uint64_t(shape.table_rows);
    if (!is_valid) report(fault, IndexKind::Position, position, shape.table_rows);

    if (shape.pairs) {  // otherwise the columns are features
      line.template walk<Width == 1>([&](const Cell& cell) {
        if (cell.has(0)) rotate(heads, cos, sin, b, position, is_valid, cell.column(0) * kPairs, shape);
      });
    }
    // In place, the other features are already where they belong.
    if (is_valid && static_cast<const void*>(q) == q_out) return;
    const int32_t first = 2 * shape.pairs / Width, end = shape.features / Width, step = shape.tiles.columns;
    for (int32_t start = first; start < end; start += 2 * step) {
      line.template walk<Width == 1>([&](const Cell& cell) {
        const Cell rest{0, start + cell.start, cell.lane, step, cell.has(0) ? end : 0};
        if (cell.is_whole && rest.start + step + cell.step <= end) return pass(heads, is_valid, rest.whole());
        pass(heads, is_valid, rest);
      });
    }
  }

  static void rotate(const Heads& heads, const Cos* cos, const Cos* sin, int32_t b, int64_t position, bool is_valid,
                     int32_t at, const RopeShape& shape) {
    Pairs<In, From, kPairs> loaded[kHeads];
    heads.each([&](int h, const In* x, Out*) { loaded[h] = loaded[h].load(x, at, shape.pairs); });
    Angles a;
    if (is_valid) {
      a = angles(cos, sin, b, position, at, shape);
    } else {
      unrolled<kPairs>([&](int i) { a.cos[0][i] = a.cos[1][i] = a.sin[0][i] = a.sin[1][i] = kNaN; });
    }
    heads.each([&](int h, const In*, Out* y) {
      Pairs<Out, To, kPairs>::of([&](int i, int side) {
        const float own = loaded[h].get(i, side) * a.cos[side][i], other = loaded[h].get(i, 1 - side) * a.sin[side][i];
        return side ? own + other : own - other;
      }).store(y, at, shape.pairs);
    });
  }

  // Two packs of each head, as many as a rotation has in flight.
  static void pass(const Heads& heads, bool is_valid, const Cell& cell) {
    Pack<In, Width> loaded[kHeads][2];
    heads.each([&](int h, const In* x, Out*) { load_cell(loaded[h], x, cell); });
    heads.each([&](int h, const In*, Out* y) {
      cell.each<2>([&](int c) {
        if (!is_valid) loaded[h][c] = Pack<In, Width>::of([](int) { return kNaN; });
        if constexpr (std::is_same_v<In, Out>) {
          loaded[h][c].store(y + cell.column(c) * Width);  // the very bits
        } else {
          Pack<Out, Width>::of([&](int i) { return loaded[h][c][i]; }).store(y + cell.column(c) * Width);
        }
      });
    });
  }
};

template <Layout Order> using LayoutTag = std::integral_constant<Layout, Order>;

// Calls `body(from, to)`. The transpose of a rotation that changes the layout changes it back.
template <bool CanChange, class Body> void with_layouts(std::string_view layout, bool transposed, Body body) {
  const LayoutTag<Layout::Half> half;
  const LayoutTag<Layout::Interleaved> interleaved;
  if (layout == "half") return body(half, half);
  if (layout == "interleaved") return body(interleaved, interleaved);
  if constexpr (CanChange) {
    if (layout == "deinterleave") return transposed ? body(half, interleaved) : body(interleaved, half);
  }
  throw std::invalid_argument("there is no kernel for this use of layout " + std::string(layout));
}

// Calls `body(in, table, out)`. Input and output differ only beside fp32 tables, and then one of them is fp32.
template <class Body>
void with_rope_types(const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& y, Body body) {
  const Tag<float> fp32;
  with_float(std::min(x.dtype, y.dtype), [&](auto t) {
    if (x.dtype != y.dtype) {
      if (!sin || cos.dtype != DType::Float32 || std::max(x.dtype, y.dtype) != DType::Float32) {
        throw std::invalid_argument("a change of dtype needs fp32 tables, and fp32 on one side");
      }
      return x.dtype == DType::Float32 ? body(fp32, fp32, t) : body(t, fp32, fp32);
    }
    if (!sin) return body(t, Tag<Computed>{}, t);
    with_same_or_fp32<TYPE_OF(t)>(cos.dtype, [&](auto table) { body(t, table, t); });
  });
}

// Tables are [rows, width], indexed by position, or [batch, seq, width]. Without `sin`, `cos` is [pairs] frequencies.
// k and k_out may be None, and the outputs may be the inputs.
void rope(Queue& queue, const Tensor& q, const Tensor& k, const Output& q_out, const Output& k_out, const Tensor& cos,
          const Tensor& sin, const Tensor& positions, const Tensor& offsets, int64_t offset, std::string_view order,
          std::string_view layout, bool full_width, bool clockwise, bool transposed, double scale) {
  const int token_axis = order == "bhsd" ? -2 : -3, head_axis = order == "bhsd" ? -3 : -2;
  const auto steps = [&](const Tensor& x) { return Steps{x.stride(-4), x.stride(token_axis), x.stride(head_axis)}; };
  const int64_t tokens = checked_count(q.size(-4) * q.size(token_axis), "tokens");

  RopeShape shape{};
  shape.q_heads = checked_count(q.size(head_axis), "heads");
  shape.k_heads = k ? checked_count(k.size(head_axis), "heads") : 0;
  shape.tokens = Divisor::of(q.size(token_axis));
  shape.pairs = full_width ? cos.size(-1) / 2 : cos.size(-1);
  shape.features = checked_count(q.size(-1), "features in a head");
  shape.q = steps(q);
  shape.k = steps(k);
  shape.q_out = steps(q_out);
  shape.k_out = steps(k_out);
  shape.cos = {cos.stride(-3), cos.stride(-2), 0};
  shape.sin = {sin.stride(-3), sin.stride(-2), 0};
  shape.positions = {positions.stride(-2), positions.stride(-1), 0};
  shape.offsets = {offsets.stride(-1), 0, 0};
  shape.offset = offset;
  shape.table_rows = cos.rank == 3 ? q.size(token_axis) : cos.size(-2);
  shape.scale = scale;
  shape.positions_are_int64 = positions.dtype == DType::Int64;
  shape.offsets_are_int64 = offsets.dtype == DType::Int64;
  shape.full_width = full_width;
  shape.clockwise = clockwise;
  shape.transposed = transposed;

  with_rope_types(q, cos, sin, q_out, [&](auto in, auto table, auto out) {
    using In = TYPE_OF(in);
    using Table = TYPE_OF(table);
    using Out = TYPE_OF(out);
    with_layouts<!std::is_same_v<Table, Computed>>(layout, transposed, [&](auto from, auto to) {
      with_width<In, Out>(queue, shape.pairs, {&q, &k, &q_out, &k_out, &cos, &sin}, [&](auto width) {
        using Kernel = Rope<In, Table, Out, VALUE_OF(from), VALUE_OF(to), VALUE_OF(width)>;
        using Cos = typename Kernel::Cos;
        shape.q_bundles = ceil_div(shape.q_heads, Kernel::kHeads);
        const int32_t bundles = shape.q_bundles + ceil_div(shape.k_heads, Kernel::kHeads);
        shape.bundles = Divisor::of(bundles);
        shape.tiles =
            Tiles<1>::of(queue, tokens * bundles, shape.pairs ? shape.pairs / Kernel::kPairs : shape.features / width);
        launch<Kernel>(queue, shape.tiles.grid(), q.as<const In>(), k.as<const In>(), q_out.as<Out>(), k_out.as<Out>(),
                       cos.as<const Cos>(), sin.as<const Cos>(), positions.as<const void>(), offsets.as<const void>(),
                       queue.fault, shape);
      });
    });
  });
}
XPU_OPS_EXPORT(rope);
