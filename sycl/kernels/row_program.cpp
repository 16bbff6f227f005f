// Interprets a list of small ops on each token's numbers: what a decode step needs and no tuned kernel takes along.
// A work-group takes a token. All values, integers too, are fp32 in that token's row of the scratch.
#include "../common/activations.hpp"
#include "../common/cap.hpp"
#include "../common/tiles.hpp"
#include "../common/tokens.hpp"

namespace row_program {

// xpu_ops/decode/row_program.py finds each one's number under its name.
// clang-format off
#define XPU_OPS_ROW_OPS(OP)                                                                                        \
  OP(load) OP(store) OP(sum) OP(largest) OP(top_k) OP(gather) OP(scatter) OP(copy) OP(add) OP(sub) OP(mul) OP(div) \
  OP(max) OP(min) OP(eq) OP(ne) OP(lt) OP(le) OP(where) OP(abs) OP(exp) OP(expm1) OP(floor) OP(trunc) OP(log)      \
  OP(log1p) OP(rsqrt) OP(sqrt) OP(sigmoid) OP(silu) OP(tanh) OP(gelu) OP(gelu_tanh) OP(softplus)
// clang-format on
#define XPU_OPS_ROW_ENUMERATOR(name) name,
enum class Op : int32_t { XPU_OPS_ROW_OPS(XPU_OPS_ROW_ENUMERATOR) };

enum Row : int32_t { kOfToken, kOfSlot, kOfPosition };  // which row of a tensor is a token's

constexpr int kTensors = 12;

// Elements at `offset + strides . index`. With a negative first stride, `offset` holds the bits of one number.
struct Operand {
  int32_t offset, outer, middle, inner;

  int32_t at(int32_t i, int32_t j, int32_t k) const { return offset + i * outer + j * middle + k * inner; }
  float read(const float* values, int32_t i, int32_t j, int32_t k) const {
    return outer < 0 ? sycl::bit_cast<float>(offset) : values[at(i, j, k)];
  }
};

// `y = op(a, b, c)` over three axes. An op along an axis takes the inner one.
struct Instruction {
  Op op;
  int32_t outer, middle, inner;
  int32_t length;  // top_k: k. gather: the length of a's inner axis. scatter: of y's.
  int32_t tensor;  // load: the one that holds a. store: y.
  Row row;
  int32_t unused;
  Operand y, a, b, c;
};

struct Layout {
  int64_t step;
  int32_t rows;
  DType dtype;
};

struct Shape {
  Layout t0, t1, t2, t3, t4, t5, t6, t7, t8, t9, t10, t11;  // an array that is indexed at run time is private memory
  int64_t scratch_step;
  int32_t instructions, slots;
};

template <class T, class... Rest> T nth(int32_t n, T first, Rest... rest) {
  int32_t place = 0;
  ((first = ++place == n ? rest : first), ...);
  return first;
}

inline float larger(float a, float b) { return a > b || a != a ? a : b; }
inline float smaller(float a, float b) { return a < b || a != a ? a : b; }

// A GPU's division may be two ulp off, and the floor of 6 / 3 must be 2.
inline float exact_quotient(float a, float b) {
  const float rough = a / b, rest = sycl::fma(-rough, b, a) / b;
  return sycl::isfinite(rest) ? rough + rest : rough;
}

// A total order, in which NaN is the largest, so that a top-k never chooses an index twice.
inline bool precedes(float a, int32_t i, float b, int32_t j) {
  const bool ties = a == b || (a != a && b != b);
  return ties ? i < j : a > b || a != a;
}

inline int32_t index_within(float index, int32_t length) {
  return index > 0 ? int32_t(sycl::fmin(index, float(length - 1))) : 0;
}

struct Interpreter {
  Item item;
  float* values;
  Instruction now;

  template <class Body> void each(Body body) const {
    const uint32_t count = now.outer * now.middle * now.inner;
#pragma nounroll
    for (uint32_t n = item.get_local_id(1); n < count; n += item.get_local_range(1)) {
      const uint32_t line = n / now.inner, i = line / now.middle;
      body(i, line - i * now.middle, n - line * now.inner);
    }
  }

  template <class Function> void map(Function function) const {
    each([&](int32_t i, int32_t j, int32_t k) {
      values[now.y.at(i, j, k)] = function(now.a.read(values, i, j, k), now.b.read(values, i, j, k));
    });
  }

  template <class Activation> void activate() const {
    map([](float a, float) { return a * Activation::template at<float, 1>(a).value; });
  }

  // A sub-group takes a line.
  template <class Combine> void reduce(float neutral, Combine combine) const {
    const sycl::sub_group sub_group = item.get_sub_group();
    const uint32_t lanes = item.get_local_range(1), lane = item.get_local_id(1);
    const uint32_t size = std::min<uint32_t>(sub_group.get_max_local_range()[0], lanes);
    for (uint32_t line = lane / size; line < uint32_t(now.outer * now.middle); line += lanes / size) {
      const int32_t i = line / now.middle, j = line - i * now.middle;
      float result = neutral;
      for (int32_t k = lane % size; k < now.inner; k += size) result = combine(result, values[now.a.at(i, j, k)]);
#pragma nounroll
      for (uint32_t mask = 1; mask < size; mask *= 2) {
        result = combine(result, sycl::permute_group_by_xor(sub_group, result, mask));
      }
      if (lane % size == 0) values[now.y.at(i, j, 0)] = result;
    }
  }

  template <class T> void move(void* memory, int64_t first) const {
    T* const row = static_cast<T*>(memory) + first;
    each([&](int32_t i, int32_t j, int32_t k) {
      const int32_t from = now.a.at(i, j, k), to = now.y.at(i, j, k);
      if (now.op == Op::load) {
        values[to] = float(row[from]);
      } else {
        row[to] = T(values[from]);
      }
    });
  }

  void move(void* memory, int64_t first, DType dtype) const {
    switch (dtype) {
      case DType::BFloat16:
        return move<BF16>(memory, first);
      case DType::Float16:
        return move<F16>(memory, first);
      case DType::Int32:
        return move<int32_t>(memory, first);
      case DType::Int64:
        return move<int64_t>(memory, first);
      default:
        return move<float>(memory, first);
    }
  }

  void compute() const {
    switch (now.op) {
      case Op::sum:
        return reduce(0, sycl::plus<float>());
      case Op::largest:
        return reduce(-std::numeric_limits<float>::infinity(), [](float a, float b) { return larger(a, b); });
      case Op::top_k:
        return each([&](int32_t i, int32_t j, int32_t k) {
          const float own = values[now.a.at(i, j, k)];
          int32_t rank = 0;
          for (int32_t other = 0; other < now.inner; ++other)
            rank += precedes(values[now.a.at(i, j, other)], other, own, k);
          if (rank < now.length) values[now.y.at(i, j, rank)] = k;
        });
      case Op::gather:
        return each([&](int32_t i, int32_t j, int32_t k) {
          values[now.y.at(i, j, k)] = values[now.a.at(i, j, index_within(values[now.b.at(i, j, k)], now.length))];
        });
      case Op::scatter:
        return each([&](int32_t i, int32_t j, int32_t k) {
          values[now.y.at(i, j, index_within(values[now.b.at(i, j, k)], now.length))] = now.a.read(values, i, j, k);
        });
      case Op::where:
        return each([&](int32_t i, int32_t j, int32_t k) {
          const float b = now.b.read(values, i, j, k), c = now.c.read(values, i, j, k);
          values[now.y.at(i, j, k)] = now.a.read(values, i, j, k) != 0 ? b : c;
        });
      case Op::add:
        return map([](float a, float b) { return a + b; });
      case Op::sub:
        return map([](float a, float b) { return a - b; });
      case Op::mul:
        return map([](float a, float b) { return a * b; });
      case Op::div:
        return map([](float a, float b) { return exact_quotient(a, b); });
      case Op::max:
        return map([](float a, float b) { return larger(a, b); });
      case Op::min:
        return map([](float a, float b) { return smaller(a, b); });
      case Op::eq:
        return map([](float a, float b) { return float(a == b); });
      case Op::ne:
        return map([](float a, float b) { return float(a != b); });
      case Op::lt:
        return map([](float a, float b) { return float(a < b); });
      case Op::le:
        return map([](float a, float b) { return float(a <= b); });
      case Op::abs:
        return map([](float a, float) { return sycl::fabs(a); });
      case Op::exp:
        return map([](float a, float) { return sycl::exp(a); });
      case Op::expm1:
        return map([](float a, float) { return sycl::expm1(a); });
      case Op::floor:
        return map([](float a, float) { return sycl::floor(a); });
      case Op::trunc:
        return map([](float a, float) { return sycl::trunc(a); });
      case Op::log:
        return map([](float a, float) { return sycl::log(a); });
      case Op::log1p:
        return map([](float a, float) { return sycl::log1p(a); });
      case Op::rsqrt:
        return map([](float a, float) { return sycl::rsqrt(a); });
      case Op::sqrt:
        return map([](float a, float) { return sycl::sqrt(a); });
      case Op::sigmoid:
        return map([](float a, float) { return Silu::at<float, 1>(a).value; });
      case Op::silu:
        return activate<Silu>();
      case Op::gelu:
        return activate<Gelu>();
      case Op::gelu_tanh:
        return activate<GeluTanh>();
      case Op::tanh:
        return map([](float a, float) { return soft_capped<1>(a, 1); });
      case Op::softplus:
        return map([](float a, float) { return larger(a, 0) + sycl::log1p(sycl::exp(-sycl::fabs(a))); });
      default:
        return map([](float a, float) { return a; });
    }
  }
};

struct RowProgram {
  template <class... Pointers>
  static void run(Item item, const Instruction* program, float* scratch, const int32_t* slots, const int32_t* positions,
                  const int32_t* starts, Shape s, Pointers... tensors) {
    const int32_t token = group_number(item), slot = sycl::clamp(slots[token], 0, s.slots - 1);
    const int32_t table_row = starts[slot] + positions[token];
#pragma nounroll
    for (int32_t number = 0; number < s.instructions; ++number) {
      const Interpreter step{item, scratch + token * s.scratch_step, program[number]};
      if (const Instruction& now = step.now; now.op == Op::load || now.op == Op::store) {
        const auto of_tensor = [&](auto read) {
          return nth(now.tensor, read(s.t0), read(s.t1), read(s.t2), read(s.t3), read(s.t4), read(s.t5), read(s.t6),
                     read(s.t7), read(s.t8), read(s.t9), read(s.t10), read(s.t11));
        };
        const int32_t rows = of_tensor([](Layout each) { return each.rows; });
        const int32_t row = sycl::clamp(nth(now.row, token, slot, table_row), 0, rows - 1);
        step.move(nth(now.tensor, tensors...), row * of_tensor([](Layout each) { return each.step; }),
                  of_tensor([](Layout each) { return each.dtype; }));
      } else {
        step.compute();
      }
      sycl::group_barrier(item.get_group());
    }
  }
};

// `scratch` is fp32 [tokens, n], and `program` contiguous int32 [instructions, 24], which must stay within it and
// within the rows of `tensors`. `starts` is int32 [slots]: position p of slot s takes a table's row starts[s] + p.
void row_program(Queue& queue, const Output& scratch, const Tensor& program, const Tokens& tokens, const Tensor& starts,
                 const std::array<Tensor, kTensors>& tensors) {
  const int32_t count = checked_count(scratch.size(-2), "tokens");
  tokens.check(count);
  if (scratch.dtype != DType::Float32 || program.dtype != DType::Int32 || starts.dtype != DType::Int32 ||
      program.size(-1) * sizeof(int32_t) != sizeof(Instruction) || starts.size(-1) < 1) {
    throw std::invalid_argument("expected fp32 scratch, an int32 program, and an int32 start for each slot");
  }
  std::array<Layout, kTensors> l{};
  for (int i = 0; i < kTensors; ++i) {
    const Tensor& tensor = tensors[i];
    if (tensor && (tensor.dtype == DType::Float64 || tensor.dtype == DType::UInt8 || !tensor.elements())) {
      throw std::invalid_argument("expected tensors of fp32, fp16, bf16, int32 or int64 that are not empty");
    }
    l[i] = {tensor.stride(-2), checked_count(tensor.size(-2), "rows"), tensor.dtype};
  }
  Shape shape{l[0], l[1], l[2], l[3], l[4], l[5], l[6], l[7], l[8], l[9], l[10], l[11]};
  shape.scratch_step = scratch.stride(-2);
  shape.instructions = program.size(-2);
  shape.slots = starts.size(-1);
  const uint32_t lanes = queue.device.is_gpu ? std::min(kMaxGroup, queue.device.max_group) : kCpuLanes;
  std::apply(
      [&](const auto&... each) {
        launch<RowProgram>(queue, {uint32_t(count), 1, lanes}, program.as<const Instruction>(), scratch.as<float>(),
                           tokens.slots.as<const int32_t>(), tokens.positions.as<const int32_t>(),
                           starts.as<const int32_t>(), shape, each.data...);
      },
      tensors);
}
XPU_OPS_EXPORT(row_program);
XPU_OPS_CONSTANT(ROW_TENSORS, kTensors);
XPU_OPS_CONSTANT(ROW_OF_TOKEN, kOfToken);
XPU_OPS_CONSTANT(ROW_OF_SLOT, kOfSlot);
XPU_OPS_CONSTANT(ROW_OF_POSITION, kOfPosition);
#define XPU_OPS_ROW_CONSTANT(name) XPU_OPS_CONSTANT(ROW_OP_##name, int64_t(Op::name));
XPU_OPS_ROW_OPS(XPU_OPS_ROW_CONSTANT)

}  // namespace row_program
