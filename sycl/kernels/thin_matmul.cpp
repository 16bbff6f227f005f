// Matmuls with up to four dense matrices of few rows, such as routers and LoRA's first halves:
//   y = W n + bias        n = x, or its RMS norm
// Latency is all that counts. So each output of each token has a work-group, and a work-item's loads are in flight
// together. x, the weights and y each have a dtype of their own.
#include "../common/reduce.hpp"
#include "../matmul/weights.hpp"

namespace thin_matmul {

using matmul::expect_tensor, matmul::Weights;

constexpr int kMatrices = 4, kMaxTokens = 128;
constexpr int kDepth = 4;  // packs of a row that a work-item has in flight

struct Shape {
  int32_t length, first_outputs[kMatrices];
  Divisor outputs;  // of all the matrices
  int64_t x_step, y_step;
  float inverse_length, eps, gain_shift;
  bool is_normed;
  DType y_dtype;
};

template <class T, class W, class Width> struct ThinMatmul {
  static constexpr int kWidth = Width::value;

  // The work-item's part of the product, and of x's sum of squares.
  template <bool IsNormed>
  static void sum_up(Item item, const T* x, const T* gain, const W* row, const Shape& shape, float (&sums)[2]) {
    const int32_t lane = item.get_local_id(1), lanes = item.get_local_range(1), packs = uint32_t(shape.length) / kWidth;
    const T* const gains = gain ? gain : x;
    const float of_gain = gain ? 1 : 0;
    struct Loaded {
      Pack<W, kWidth> weights;
      Pack<T, kWidth> inputs, gains;
    };
    const auto load = [&](int32_t pack) {
      const int32_t column = pack * kWidth;
      return Loaded{Pack<W, kWidth>::load(row + column), Pack<T, kWidth>::load(x + column),
                    Pack<T, kWidth>::load(gains + column)};
    };
    const auto add = [&](const Loaded& loaded, bool exists) {
      float product = 0, squares = 0;
      unrolled<kWidth>([&](int i) {
        const float input = loaded.inputs[i];
        const float factor = IsNormed ? sycl::fma(loaded.gains[i], of_gain, shape.gain_shift) : 1.0f;
        product = sycl::fma(input * factor, loaded.weights[i], product);
        if (IsNormed) squares = sycl::fma(input, input, squares);
      });
      sums[0] += exists ? product : 0, sums[1] += exists ? squares : 0;
    };
    int32_t start = 0;
    if constexpr (kWidth == 1) {  // only the row's end is masked: see streaming.hpp
      for (; start + lanes <= packs; start += lanes) add(load(start + lane), true);
    } else {
#pragma nounroll
      for (; start + lanes < packs; start += kDepth * lanes) {
        Loaded loaded[kDepth];
        unrolled<kDepth>([&](int d) { loaded[d] = load(std::min(start + d * lanes + lane, packs - 1)); });
        unrolled<kDepth>([&](int d) { add(loaded[d], start + d * lanes + lane < packs); });
      }
    }
    if (start + lane < packs) add(load(start + lane), true);
  }

  static void run(Item item, const T* x, const T* gain, uint8_t* y,                            //
                  const W* weights0, const W* weights1, const W* weights2, const W* weights3,  //
                  const W* bias0, const W* bias1, const W* bias2, const W* bias3, Shape shape) {
    const auto place = shape.outputs.divide(group_number(item));
    const int32_t token = place.quotient, output = place.remainder;
    const auto& firsts = shape.first_outputs;
    const auto pick = [&](auto a, auto b, auto c, auto d) {
      return output >= firsts[3] ? d : output >= firsts[2] ? c : output >= firsts[1] ? b : a;
    };
    const int32_t row = output - pick(0, firsts[1], firsts[2], firsts[3]);
    const W* const weights = pick(weights0, weights1, weights2, weights3) + int64_t(row) * shape.length;
    const W* const biases = pick(bias0, bias1, bias2, bias3);
    const W bias = *(biases ? biases + row : weights);  // with no branch, so that nothing waits for it yet

    float sums[2] = {};
    const T* const inputs = x + token * shape.x_step;
    // A long row keeps its one core busy, and the norm triples the instructions.
    shape.is_normed ? sum_up<true>(item, inputs, gain, weights, shape, sums)
                    : sum_up<false>(item, inputs, gain, weights, shape, sums);
    sum_team(item, sums);
    if (item.get_local_id(1) != 0) return;
    const float factor = shape.is_normed ? sycl::rsqrt(sums[1] * shape.inverse_length + shape.eps) : 1.0f;
    const float value = sycl::fma(sums[0], factor, biases ? float(bias) : 0.0f);
    const int64_t at = token * shape.y_step + output;
    if (shape.y_dtype == DType::Float32) {
      reinterpret_cast<float*>(y)[at] = value;
    } else {
      reinterpret_cast<uint16_t*>(y)[at] = shape.y_dtype == DType::BFloat16 ? BF16(value).bits : F16(value).bits;
    }
  }
};

// A work-item for each pack, as far as the device runs them all at once.
uint32_t lanes_for(const Device& device, int64_t groups, int32_t packs) {
  if (!device.is_gpu) return kCpuLanes;
  uint32_t lanes = device.sub_group;
  const auto has_room = [&] { return lanes * kDepth < 256 || groups * lanes * 2 <= device.resident_items; };
  while (lanes < uint32_t(packs) && lanes * 2 <= std::min(kMaxGroup, device.max_group) && has_room()) lanes *= 2;
  return lanes;
}

// x is [tokens, K], and y is [tokens, N]: the matrices' outputs, side by side.
void thin_matmul(Queue& queue, const Tensor& x, const Output& y, const std::array<Weights, kMatrices>& matrices,
                 const FusedNorm& norm) {
  const int64_t tokens = x.size(-2), length = checked_count(x.size(-1), "elements in a row");
  const DType dtype = matrices[0].weight.dtype;
  expect_tensor("x", x, x.dtype, {tokens, length});
  if (tokens > kMaxTokens) throw std::invalid_argument("expected at most 128 tokens, got " + std::to_string(tokens));
  expect(length > 0 && matrices[0].weight, "a matrix with at least one column");
  if (norm.gain) expect_tensor("the norm's gain", norm.gain, x.dtype, {length});

  Shape shape{};
  int64_t outputs = 0;
  for (int m = 0; m < kMatrices; ++m) {
    const Weights& matrix = matrices[m];
    shape.first_outputs[m] = outputs;
    if (!matrix.weight) continue;
    const int64_t rows = matrix.weight.size(-2);
    expect(!matrix.bits && !matrix.adapter.weight && is_contiguous(matrix.weight),
           "dense and contiguous weights with no adapter");
    expect_tensor("the weights", matrix.weight, dtype, {rows, length});
    if (matrix.bias) expect_tensor("the bias", matrix.bias, dtype, {rows});
    outputs += rows;
  }
  expect_tensor("y", y, y.dtype <= DType::Float32 ? y.dtype : x.dtype, {tokens, outputs});
  const uint32_t groups = checked_count(tokens * outputs, "outputs");
  shape.length = length;
  shape.outputs = Divisor::of(outputs);
  shape.x_step = x.stride(-2);
  shape.y_step = y.stride(-2);
  shape.inverse_length = 1.0 / length;
  shape.eps = norm.eps;
  shape.gain_shift = norm.gain ? norm.shift : 1;
  shape.is_normed = norm.eps >= 0;
  shape.y_dtype = y.dtype;

  const Weights &a = matrices[0], &b = matrices[1], &c = matrices[2], &d = matrices[3];
  const auto start = [&](auto input_type, auto weight_type) {
    using T = TYPE_OF(input_type);
    using W = TYPE_OF(weight_type);
    with_width<T, W>(queue, length, {&x, &norm.gain, &a.weight, &b.weight, &c.weight, &d.weight}, [&](auto width) {
      const auto weights = [&](int m) { return matrices[m].weight.as<const W>(); };
      const auto bias = [&](int m) { return matrices[m].bias.as<const W>(); };
      launch<ThinMatmul<T, W, decltype(width)>>(
          queue, {groups, 1, lanes_for(queue.device, groups, length / width)}, x.as<const T>(), norm.gain.as<const T>(),
          y.as<uint8_t>(), weights(0), weights(1), weights(2), weights(3), bias(0), bias(1), bias(2), bias(3), shape);
    });
  };
  with_float(x.dtype, [&](auto input_type) {
    const auto with_weights = [&](auto weight_type) { start(input_type, weight_type); };
    if constexpr (std::is_same_v<TYPE_OF(input_type), float>) {
      with_float(dtype, with_weights);
    } else {
      with_same_or_fp32<TYPE_OF(input_type)>(dtype, with_weights);
    }
  });
}
XPU_OPS_EXPORT(thin_matmul);
XPU_OPS_CONSTANT(MAX_THIN_TOKENS, kMaxTokens);
XPU_OPS_CONSTANT(MAX_THIN_MATRICES, kMatrices);

}  // namespace thin_matmul
