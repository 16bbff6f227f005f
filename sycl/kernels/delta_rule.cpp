// The gated delta rule. Each value head has an fp32 state S of [k_dim, v_dim], and each token does
//
//   S *= exp(decay);  S += k (beta (v - k S));  y = q S / sqrt(k_dim)
//
// The columns of S are independent. A work-group keeps some on the chip while it loops over a run of tokens: a slot's
// tokens in a decode step, or a whole prompt. Its lines take turns to stage a token each in local memory.
#include <cmath>

#include "../common/activations.hpp"
#include "../common/ring.hpp"
#include "../common/tiles.hpp"

namespace delta_rule {

constexpr int kMinDim = 16, kMaxDim = 256;
constexpr float kNormEps = 1e-6f;

// In a decode step there is no batch axis.
struct DeltaInputs {
  Tensor k;            // [batch, tokens, k_heads, k_dim], as q
  Tensor v;            // [batch, tokens, v_heads, v_dim]
  Tensor decay, beta;  // [batch, tokens, v_heads], each in fp32 or q's dtype
  bool normalizes;     // whether q and k are scaled to unit length
  Tensor rate, bias;   // None, or [v_heads]: the gates are then -exp(rate) softplus(decay + bias) and sigmoid(beta)
  XPU_OPS_FIELDS(k, v, decay, beta, normalizes, rate, bias);
};

struct Steps {
  int64_t batch, token, head;

  static Steps of_heads(const Tensor& x) { return {x.stride(-4), x.stride(-3), x.stride(-2)}; }
  static Steps of_gates(const Tensor& x) { return {x.stride(-3), x.stride(-2), x.stride(-1)}; }
  int64_t at(int32_t row, int32_t number, int32_t of_head) const {
    return row * batch + number * token + of_head * head;
  }
};

enum Gating { kDecay, kBeta, kRate, kBias };

struct DeltaShape {
  Ring ring;  // of a decode step
  Divisor blocks, v_heads, heads_per_key;
  Steps q, k, v, decay, beta, y;
  int32_t length, k_dim, v_dim;
  float scale;
  bool normalizes, computes_gates;
  bool is_fp32[4];  // by Gating
};

// One number in T or in fp32. It is read with no branch, so that the loads of several are in flight together.
template <class T> struct Either {
  uint16_t low, high;

  Either() = default;
  Either(const uint16_t* numbers, int64_t at, bool is_fp32)
      : low(numbers[at << is_fp32]), high(numbers[(at << is_fp32) + is_fp32]) {}
  float value(bool is_fp32) const {
    const float whole = sycl::bit_cast<float>(uint32_t(high) << 16 | low);
    if constexpr (sizeof(T) == 2) return is_fp32 ? whole : T::split(low, 0);
    return whole;
  }
};

// log(1 + e) is 2 atanh(e / (2 + e)), whose series keeps its relative precision where e is tiny.
inline float softplus(float x) {
  const float e = exp_of_nonpositive<float, 1>(-sycl::fabs(x)), s = e / (2 + e);
  const float series = horner(s * s, 2.f / 15, 2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f);
  return sycl::fma(s, series, x > 0 ? x : 0);
}

// A staged token. q and k are as they came, with zeros past k_dim: their norms are in the factors.
template <int Rows, int Columns> struct alignas(kPackBytes) Token {
  float q[Rows], k[Rows], v[Columns];
  float fade, gain, k_factor, q_factor, overlap;  // gain is beta k_factor, and overlap is q k

  struct Update {
    float weight, y;  // the column gains k times `weight`
  };
  // From a column's products with k and q before the token, so that one reduction serves both.
  Update update(int32_t column, float by_k, float by_q) const {
    const float weight = gain * sycl::fma(-fade * k_factor, by_k, v[column]);
    return {weight, q_factor * sycl::fma(overlap, weight, fade * by_q)};
  }
};

// A line is within a sub-group, and has at most 16 lanes.
template <int Count> void sum_line(Item item, int32_t lanes, float (&values)[Count]) {
  unrolled<4>([&](int round) {
    if (1 << round >= lanes) return;
    unrolled<Count>(
        [&](int i) { values[i] += sycl::permute_group_by_xor(item.get_sub_group(), values[i], 1 << round); });
  });
}

// Some neighbouring rows of a lane: their place in a staged token, and the first of them, or of others if k_dim ends
// before them.
struct Rows {
  int32_t place, first;
  bool exist;
};

struct HalfPack : std::integral_constant<int, 2> {};

// A line of 8 lanes holds a pack, or half a pack, of columns in registers, 16 neighbouring rows in each lane.
template <class Width> struct InRegisters {
  static constexpr int kWidth = 4, kOwn = Width::value, kLanes = 8, kParts = 4, kDepth = kParts * kWidth;
  static constexpr int kRows = kLanes * kDepth, kColumns = 32, kLines = kColumns / kOwn;
  using Staged = Token<kRows, kColumns>;
  struct Shared {
    Staged tokens[kLines];
  };
  Pack<float, kOwn> state[kDepth];

  static int32_t lanes(Item) { return kLanes; }
  static int32_t columns(Item) { return kColumns; }
  static int32_t column(Item item) { return item.get_local_id(0) * kOwn; }
  static int32_t first_row(Item item) { return item.get_local_id(1) * kDepth; }
  static void synchronise(Item item) { item.barrier(sycl::access::fence_space::local_space); }

  // The lanes' parts are interleaved in local memory, so that they lie in different banks.
  static int32_t place(Item item, int part) { return (part * kLanes + int32_t(item.get_local_id(1))) * kWidth; }

  template <class Body> static void each_part(Item item, int32_t k_dim, Body body) {
    const int32_t first = std::min(first_row(item), k_dim - kDepth);
#ifdef __SPIR__  // with all parts in flight, the Max GPUs spill
#pragma nounroll
#else
#pragma unroll
#endif
    for (int part = 0; part < kParts; ++part)
      body(Rows{place(item, part), first + part * kWidth, first_row(item) < k_dim});
  }

  // One pointer steps through the rows: Intel's compiler would keep 16 offsets in registers, and spill.
  void load(Item item, Shared&, const float* from, bool is_zero, const DeltaShape& shape) {
    unrolled<kDepth>([&](int i) { state[i] = {}; });
    if (is_zero || first_row(item) >= shape.k_dim) return;
    unrolled<kDepth>([&](int i) { state[i] = Pack<float, kOwn>::load(from), from += shape.v_dim; });
  }

  void store(Item item, Shared&, float* to, const DeltaShape& shape) const {
    if (first_row(item) >= shape.k_dim) return;
    unrolled<kDepth>([&](int i) { state[i].store(to), to += shape.v_dim; });
  }

  template <class T> void take(Item item, Shared&, const Staged& token, T* y, bool is_own, const DeltaShape&) {
    float sums[2 * kOwn] = {};
    unrolled<kParts>([&](int part) {
      const auto k = Pack<float, kWidth>::load(token.k + place(item, part));
      const auto q = Pack<float, kWidth>::load(token.q + place(item, part));
      unrolled<kWidth>([&](int i) {
        unrolled<kOwn>([&](int c) {
          sums[c] = sycl::fma(k[i], state[part * kWidth + i][c], sums[c]);
          sums[kOwn + c] = sycl::fma(q[i], state[part * kWidth + i][c], sums[kOwn + c]);
        });
      });
    });
    sum_line(item, kLanes, sums);
    typename Staged::Update updates[kOwn];
    unrolled<kOwn>([&](int c) { updates[c] = token.update(column(item) + c, sums[c], sums[kOwn + c]); });
    unrolled<kParts>([&](int part) {
      const auto k = Pack<float, kWidth>::load(token.k + place(item, part));
      unrolled<kWidth>([&](int i) {
        auto& row = state[part * kWidth + i];
        row = Pack<float, kOwn>::of([&](int c) { return sycl::fma(k[i], updates[c].weight, token.fade * row[c]); });
      });
    });
    if (!is_own || item.get_local_id(1) != 0) return;
    if constexpr (kOwn == kWidth) {
      Pack<T, kOwn>::of([&](int c) { return updates[c].y; }).store(y);
    } else {  // SPIR-V has no vector of one word
      unrolled<kOwn>([&](int c) { y[c] = T(updates[c].y); });
    }
  }
};

// A lane holds a column in local memory, and a work-group is one line. It takes any size and alignment, and is the
// CPU's mapping. On an H100 a prompt with keys of 256 takes 25 ms this way.
struct InLocalMemory {
  static constexpr int kWidth = 1, kOwn = 1, kLines = 1, kChains = 4;
  using Staged = Token<kMaxDim, kCpuLanes>;
  struct Shared {
    Staged tokens[kLines];
    float state[kMaxDim][kCpuLanes];
  };

  static int32_t lanes(Item item) { return item.get_local_range(1); }
  static int32_t columns(Item item) { return lanes(item); }
  static int32_t column(Item item) { return item.get_local_id(1); }
  static int32_t first_row(Item) { return 0; }
  static void synchronise(Item item) { sycl::group_barrier(item.get_sub_group()); }

  template <class Body> static void each_part(Item item, int32_t k_dim, Body body) {
#pragma nounroll
    for (int32_t start = 0; start < k_dim; start += lanes(item)) {
      const int32_t row = start + column(item);
      body(Rows{row, std::min(row, k_dim - 1), row < k_dim});
    }
  }

  void load(Item item, Shared& shared, const float* from, bool is_zero, const DeltaShape& shape) {
    const int32_t known = is_zero ? 0 : shape.k_dim;
#pragma unroll 4
    for (int32_t row = 0; row < known; ++row) shared.state[row][column(item)] = from[row * shape.v_dim];
#pragma nounroll
    for (int32_t row = known; row < ceil_div(shape.k_dim, kChains) * kChains; ++row)
      shared.state[row][column(item)] = 0;
  }

  void store(Item item, Shared& shared, float* to, const DeltaShape& shape) const {
#pragma unroll 4
    for (int32_t row = 0; row < shape.k_dim; ++row) to[row * shape.v_dim] = shared.state[row][column(item)];
  }

  template <class T>
  void take(Item item, Shared& shared, const Staged& token, T* y, bool is_own, const DeltaShape& shape) {
    float by_k[kChains] = {}, by_q[kChains] = {};
#pragma nounroll
    for (int32_t row = 0; row < shape.k_dim; row += kChains) {
      unrolled<kChains>([&](int i) {
        const float own = shared.state[row + i][column(item)];
        by_k[i] = sycl::fma(token.k[row + i], own, by_k[i]), by_q[i] = sycl::fma(token.q[row + i], own, by_q[i]);
      });
    }
    const auto total = [](const float (&sums)[kChains]) { return (sums[0] + sums[1]) + (sums[2] + sums[3]); };
    const auto update = token.update(column(item), total(by_k), total(by_q));
    const float fade = token.fade;
#pragma nounroll
    for (int32_t row = 0; row < shape.k_dim; row += kChains) {
      unrolled<kChains>([&](int i) {
        float& own = shared.state[row + i][column(item)];
        own = sycl::fma(token.k[row + i], update.weight, fade * own);
      });
    }
    if (is_own) *y = T(update.y);
  }
};

template <class T, class Holder> struct DeltaRule {
  static constexpr int kWidth = Holder::kWidth;
  using Part = Pack<T, kWidth>;

  // A line's loads for one token. `v` is the lane's own part, and `rate` is -exp of the argument's.
  static void stage(Item item, typename Holder::Staged& token, const T* q, const T* k, const T* v, Either<T> raw_decay,
                    Either<T> raw_beta, float rate, float bias, const DeltaShape& shape) {
    const Part value = Part::load(v);
    float sums[3] = {};
    Holder::each_part(item, shape.k_dim, [&](Rows rows) {
      const Part raw_q = Part::load(q + rows.first), raw_k = Part::load(k + rows.first);
      const auto own_q = Pack<float, kWidth>::of([&](int i) { return rows.exist ? raw_q[i] : 0.0f; });
      const auto own_k = Pack<float, kWidth>::of([&](int i) { return rows.exist ? raw_k[i] : 0.0f; });
      own_q.store(token.q + rows.place), own_k.store(token.k + rows.place);
      unrolled<kWidth>([&](int i) {
        sums[0] = sycl::fma(own_q[i], own_q[i], sums[0]);
        sums[1] = sycl::fma(own_k[i], own_k[i], sums[1]);
        sums[2] = sycl::fma(own_q[i], own_k[i], sums[2]);
      });
    });
    Pack<float, kWidth>::of([&](int i) { return value[i]; }).store(token.v + item.get_local_id(1) * kWidth);
    sum_line(item, Holder::lanes(item), sums);

    float decay = raw_decay.value(shape.is_fp32[kDecay]), beta = raw_beta.value(shape.is_fp32[kBeta]);
    if (shape.computes_gates) decay = rate * softplus(decay + bias), beta = logistic<float, 1>(beta, 1).value;
    const float fade = sycl::exp(decay), k_factor = shape.normalizes ? sycl::rsqrt(sums[1] + kNormEps) : 1.0f;
    const float q_factor = shape.normalizes ? sycl::rsqrt(sums[0] + kNormEps) : 1.0f;
    if (item.get_local_id(1) != 0) return;
    token.fade = fade, token.gain = beta * k_factor, token.k_factor = k_factor;
    token.q_factor = q_factor * shape.scale, token.overlap = sums[2];
  }

  // With `slots`, `before` and `after` are the ring. Without, they have a state for each prompt, or `before` is null.
  static void run(Item item, const T* q, const T* k, const T* v, const uint16_t* decay, const uint16_t* beta,
                  const uint16_t* rate, const uint16_t* bias, const int32_t* slots, const int32_t* positions,
                  const float* before, float* after, T* y, DeltaShape shape) {
    auto& shared = *sycl::ext::oneapi::group_local_memory_for_overwrite<typename Holder::Shared>(item.get_group());
    const auto by_block = shape.blocks.divide(group_number(item));
    const auto by_head = shape.v_heads.divide(by_block.quotient);
    const int32_t job = by_head.quotient, head = by_head.remainder;
    const int32_t key_head = shape.heads_per_key.divide(head).quotient;
    const int32_t row = slots ? 0 : job, first = slots ? job : 0, line = Holder::kLines > 1 ? item.get_local_id(0) : 0;

    // The last block of columns ends with the head, and leaves what it shares with the one before to that.
    const int32_t begin = by_block.remainder * Holder::columns(item);
    const int32_t start = std::min(begin, std::max(shape.v_dim - Holder::columns(item), 0));
    const int32_t wanted = start + Holder::column(item);
    const int32_t column = kWidth > 1 ? std::min(wanted, shape.v_dim - Holder::kOwn) : wanted;
    const bool is_own = wanted >= begin && wanted < shape.v_dim;
    const int32_t staged = start + item.get_local_id(1) * kWidth;
    v += kWidth > 1 ? std::min(staged, shape.v_dim - kWidth) : staged;
    y += shape.y.at(row, first, head) + column;
    const auto state_at = [&](int32_t number) {
      return (int64_t(number) * shape.v_heads.value + head) * (shape.k_dim * shape.v_dim) +
             (Holder::first_row(item) * shape.v_dim + column);
    };

    Either<T> raw_rate{}, raw_bias{};
    if (shape.computes_gates) {
      raw_rate = {rate, head, shape.is_fp32[kRate]};
      raw_bias = {bias, head, shape.is_fp32[kBias]};
    }
    Ring::Run run{shape.length, false, !before, job, 0};
    if (slots) run = shape.ring.run_at(job, slots, positions);
    if (run.is_idle && is_own) unrolled<Holder::kOwn>([&](int c) { y[c] = T{}; });
    if (run.is_idle || (slots && run.length == 0)) return;

    Holder holder;
    holder.load(item, shared, before + state_at(run.first + run.copy), run.is_new, shape);
    const float head_rate = -sycl::exp(raw_rate.value(shape.is_fp32[kRate]));
    const float head_bias = raw_bias.value(shape.is_fp32[kBias]);
#pragma nounroll
    for (int32_t done = 0; done < run.length; done += Holder::kLines) {
      const int32_t count = std::min(Holder::kLines, run.length - done);
      const int32_t token = first + done + std::min(line, count - 1);
      const Either<T> raw_decay(decay, shape.decay.at(row, token, head), shape.is_fp32[kDecay]);
      const Either<T> raw_beta(beta, shape.beta.at(row, token, head), shape.is_fp32[kBeta]);
      if (done > 0) Holder::synchronise(item);
      stage(item, shared.tokens[line], q + shape.q.at(row, token, key_head), k + shape.k.at(row, token, key_head),
            v + shape.v.at(row, token, head), raw_decay, raw_beta, head_rate, head_bias, shape);
      Holder::synchronise(item);
#pragma nounroll
      for (int32_t i = 0; i < count; ++i, y += shape.y.token) {
        holder.take(item, shared, shared.tokens[i], y, is_own, shape);
        if (!slots) continue;
        const int32_t number = shape.ring.advance(run);
        if (is_own) holder.store(item, shared, after + state_at(number), shape);
      }
    }
    if (!slots && is_own) holder.store(item, shared, after + state_at(job), shape);
  }
};

// y has v's shape.
void start(Queue& queue, const Tensor& q, const Tensor& y, const DeltaInputs& inputs, const Tokens& tokens,
           const Tensor& before, const Tensor& after, int64_t jobs, DeltaShape shape) {
  const Tensor &k = inputs.k, &v = inputs.v, &decay = inputs.decay, &beta = inputs.beta;
  const int64_t k_heads = q.size(-2), v_heads = v.size(-2), k_dim = q.size(-1), v_dim = v.size(-1);
  expect(k.dtype == q.dtype && has_shape(k, q), "k of q's shape and dtype");
  expect(v.dtype == q.dtype && v.rank == q.rank && v.size(-3) == q.size(-3) && v.size(-4) == q.size(-4),
         "v with q's tokens and dtype");
  expect(y.dtype == q.dtype && has_shape(y, v), "y with v's tokens, features and dtype");
  expect(k_heads > 0 && v_heads > 0 && v_heads % k_heads == 0, "value heads that are a multiple of the key heads");
  expect(std::min(k_dim, v_dim) >= kMinDim && std::max(k_dim, v_dim) <= kMaxDim, "heads of 16 to 256 features");
  expect(after.dtype == DType::Float32 && after.size(-3) == v_heads && after.size(-2) == k_dim &&
             after.size(-1) == v_dim && is_contiguous(after),
         "contiguous fp32 states that end in [v_heads, k_dim, v_dim]");
  for (const Tensor* gate : {&decay, &beta}) {
    expect(gate->rank == v.rank - 1 && std::equal(v.sizes, v.sizes + gate->rank, gate->sizes),
           "a decay and a beta for each token and value head");
  }
  shape.computes_gates = inputs.rate || inputs.bias;
  expect(!shape.computes_gates || (has_shape(inputs.rate, {v_heads}) && has_shape(inputs.bias, {v_heads})),
         "a rate and a bias of shape [v_heads], or neither");
  const Tensor* const gates[] = {&decay, &beta, &inputs.rate, &inputs.bias};
  for (int i = 0; i < 4; ++i) {
    shape.is_fp32[i] = gates[i]->dtype == DType::Float32;
    expect(shape.is_fp32[i] || gates[i]->dtype == q.dtype, "gates in fp32 or in q's dtype");
  }
  shape.v_heads = Divisor::of(checked_count(v_heads, "heads"));
  shape.heads_per_key = Divisor::of(v_heads / k_heads);
  shape.q = Steps::of_heads(q), shape.k = Steps::of_heads(k), shape.v = Steps::of_heads(v),
  shape.y = Steps::of_heads(y);
  shape.decay = Steps::of_gates(decay), shape.beta = Steps::of_gates(beta);
  shape.k_dim = k_dim, shape.v_dim = v_dim;
  shape.scale = 1 / std::sqrt(double(k_dim));
  shape.normalizes = inputs.normalizes;

  with_float(q.dtype, [&](auto type) {
    using T = TYPE_OF(type);
    const auto with = [&](auto holder, uint32_t lanes, int32_t columns) {
      using Holder = TYPE_OF(holder);
      shape.blocks = Divisor::of(ceil_div(v_dim, columns));
      const Grid grid{uint32_t(checked_count(jobs * v_heads * shape.blocks.value, "work-groups")), Holder::kLines,
                      lanes};
      const auto halves = [&](int i) { return gates[i]->as<const uint16_t>(); };
      launch<DeltaRule<T, Holder>>(queue, grid, q.as<const T>(), k.as<const T>(), v.as<const T>(), halves(kDecay),
                                   halves(kBeta), halves(kRate), halves(kBias), tokens.slots.as<const int32_t>(),
                                   tokens.positions.as<const int32_t>(), before.as<const float>(), after.as<float>(),
                                   y.as<T>(), shape);
    };
    with_width<float>(queue, k_dim, {&q, &k, &v, &y, &before, &after}, [&](auto width) {
      using Wide = InRegisters<PackWidth<4>>;
      if (width > 1 && k_dim <= Wide::kRows && k_dim % Wide::kDepth == 0 && queue.device.sub_group >= Wide::kLanes) {
        // Half packs give twice the work-items. On an H100 one prompt of 2048 tokens then takes 0.62 ms and not 1.04,
        // but a step of 8 slots takes 20.3 us and not 17.5.
        const bool is_sparse = 4 * jobs * v_heads * (v_dim / width) * Wide::kLanes <= queue.device.resident_items;
        if (is_sparse) return with(Tag<InRegisters<HalfPack>>{}, Wide::kLanes, Wide::kColumns);
        return with(Tag<Wide>{}, Wide::kLanes, Wide::kColumns);
      }
      const uint32_t lanes = std::min<uint32_t>(queue.device.sub_group, kCpuLanes);
      with(Tag<InLocalMemory>{}, lanes, lanes);
    });
  });
}

// q is [tokens, k_heads, k_dim], and y is [tokens, v_heads * v_dim]. `states` is a ring of [v_heads, k_dim, v_dim].
void delta_rule_step(Queue& queue, const Tensor& q, const Output& y, const Tokens& tokens, const DeltaInputs& inputs,
                     const Output& states) {
  const int64_t count = q.size(-3), v_heads = inputs.v.size(-2), v_dim = inputs.v.size(-1);
  expect(q.rank == 3, "q of shape [tokens, k_heads, k_dim]");
  expect(has_shape(y, {count, v_heads * v_dim}), "y of shape [tokens, v_heads * v_dim]");
  expect(states.rank == 5, "states of shape [slots, copies, v_heads, k_dim, v_dim]");
  DeltaShape shape{};
  shape.ring = Ring::of(tokens, count, states);
  const Tensor by_head{y.data, y.dtype, 3, {count, v_heads, v_dim}, {y.stride(-2), v_dim, 1}};
  start(queue, q, by_head, inputs, tokens, states, states, count, shape);
}
XPU_OPS_EXPORT(delta_rule_step);

// q is [batch, tokens, k_heads, k_dim], and y is as v. The states are [batch, v_heads, k_dim, v_dim]; None is zeros.
void delta_rule(Queue& queue, const Tensor& q, const Output& y, const DeltaInputs& inputs, const Tensor& before,
                const Output& after) {
  expect(q.rank == 4, "q of shape [batch, tokens, k_heads, k_dim]");
  expect(after.rank == 4 && after.size(-4) == q.size(-4), "a state for each sequence");
  expect(!before || (before.dtype == DType::Float32 && has_shape(before, after) && is_contiguous(before)),
         "a contiguous fp32 state of shape [batch, v_heads, k_dim, v_dim]");
  DeltaShape shape{};
  shape.length = checked_count(q.size(-3), "tokens");
  start(queue, q, y, inputs, Tokens{}, before, after, q.size(-4), shape);
}
XPU_OPS_EXPORT(delta_rule);
XPU_OPS_CONSTANT(MIN_DELTA_DIM, kMinDim);
XPU_OPS_CONSTANT(MAX_DELTA_DIM, kMaxDim);

}  // namespace delta_rule
