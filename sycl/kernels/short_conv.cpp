// A causal depthwise convolution over the last few tokens, then an activation, rounded once. A work-item slides one
// channel's window along a run of tokens: a slot's tokens in a decode step, or a piece of a prompt.
#include "../common/activations.hpp"
#include "../common/ring.hpp"
#include "../common/tiles.hpp"

namespace short_conv {

constexpr int kMaxWidth = 8;
constexpr uint32_t kGroup = 128;
constexpr int kBatch = 8;   // tokens whose loads are in flight together
constexpr int kPiece = 64;  // tokens of a prompt for each work-item; 16 to 64 are within 6% on an H100

struct Filter {
  Tensor weight;  // contiguous [channels, width]; the last column weighs the newest input
  Tensor bias;    // None or [channels]
  std::string_view activation;
  XPU_OPS_FIELDS(weight, bias, activation);
};

struct Identity {
  template <class T, int Width> static Gate at(float) { return {1, 0}; }
};

struct ConvShape {
  Ring ring;       // of a decode step
  Divisor pieces;  // of each prompt
  Divisor across;  // work-groups side by side along the channels
  int32_t length, channels, width, kept;
  int64_t x_step, y_step, x_batch_step, y_batch_step;
};

// Weights and inputs end at the arrays' last entry. Entries before the width are never used.
template <class T, class Activation> struct Window {
  float weights[kMaxWidth], inputs[kMaxWidth], bias;

  // The newest of `known` earlier inputs is at `past[-step]`. Those before them are zeros.
  void recall(const T* past, int64_t step, int32_t known) {
    T raw[kMaxWidth] = {};
    unrolled<kMaxWidth - 1>([&](int age) {
      if (age < known) raw[age] = past[-(age + 1) * step];
    });
    unrolled<kMaxWidth>([&](int age) { inputs[kMaxWidth - 1 - age] = raw[age]; });
  }

  float slide(float input, int32_t width) {
    unrolled<kMaxWidth - 1>([&](int i) { inputs[i] = inputs[i + 1]; });
    inputs[kMaxWidth - 1] = input;
    float sum = bias;
    unrolled<kMaxWidth>([&](int i) { sum = i >= kMaxWidth - width ? sycl::fma(weights[i], inputs[i], sum) : sum; });
#ifdef __NVPTX__  // the exp of kernels with packs, which is slow only on the CPU device
    return sum * Activation::template at<T, kBatch>(sum).value;
#else
    return sum * Activation::template at<T, 1>(sum).value;
#endif
  }
};

template <class T, class Activation> struct ShortConv {
  // Without `slots`, the tokens are prompts.
  static void run(Item item, const T* x, const T* weight, const T* bias, const int32_t* slots, const int32_t* positions,
                  T* states, T* y, ConvShape shape) {
    const auto [job, block] = shape.across.divide(group_number(item));
    // The last work-group ends with the channels, and repeats some of its neighbour's: a mask would slow the CPU
    // device.
    const int32_t lanes = item.get_local_range(1), width = shape.width;
    const int64_t channel = std::min(block * lanes, shape.channels - lanes) + item.get_local_id(1);
    const auto [prompt, piece] = shape.pieces.divide(job);
    const int32_t first = slots ? job : piece * kPiece;
    x += prompt * shape.x_batch_step + first * shape.x_step + channel;
    y += prompt * shape.y_batch_step + first * shape.y_step + channel;

    // These do not wait for the slot.
    T weights[kMaxWidth], offset{}, newest = *x;
    unrolled<kMaxWidth>([&](int i) { weights[i] = weight[channel * width + std::max(i + width - kMaxWidth, 0)]; });
    if (bias) offset = bias[channel];

    Window<T, Activation> window;
    const auto weigh = [&] {
      unrolled<kMaxWidth>([&](int i) { window.weights[i] = weights[i]; });
      window.bias = offset;
    };
    if (!slots) {
      window.recall(x, shape.x_step, std::min(first, width - 1));
      weigh();
      return convolve(window, x, y, std::min(kPiece, shape.length - first), shape);
    }
    // A run that goes round the ring overwrites the state that it began with, so a channel must have one owner.
    if (channel < block * lanes) return;
    Ring::Run run = shape.ring.run_at(job, slots, positions);
    if (run.is_idle) *y = T{};
    if (run.is_idle || run.length == 0) return;
    const auto end_of = [&](int32_t state) {
      return states + (int64_t(state) * shape.channels + channel + 1) * shape.kept;
    };
    window.recall(end_of(run.first + run.copy), 1, run.is_new ? 0 : width - 1);
    weigh();
#pragma nounroll
    for (int32_t token = 0; token < run.length; ++token) {
      if (token > 0) newest = x[token * shape.x_step];
      y[token * shape.y_step] = T(window.slide(newest, width));
      T* const end = end_of(shape.ring.advance(run));
      unrolled<kMaxWidth>([&](int age) {
        if (age < shape.kept) end[-1 - age] = T(window.inputs[kMaxWidth - 1 - age]);
      });
    }
  }

  static void convolve(Window<T, Activation>& window, const T* x, T* y, int32_t length, const ConvShape& shape) {
#pragma nounroll
    for (int32_t start = 0; start < length; start += kBatch) {
      T inputs[kBatch];
      unrolled<kBatch>([&](int i) { inputs[i] = x[std::min(start + i, length - 1) * shape.x_step]; });
      unrolled<kBatch>([&](int i) {
        const T output(window.slide(inputs[i], shape.width));
        if (start + i < length) y[(start + i) * shape.y_step] = output;
      });
    }
  }
};

void start(Queue& queue, const Tensor& x, const Output& y, const Filter& filter, const Tokens& tokens,
           const Tensor& states, int64_t jobs, ConvShape shape) {
  const Tensor &weight = filter.weight, &bias = filter.bias;
  shape.channels = checked_count(x.size(-1), "channels");
  shape.width = weight.size(-1);
  shape.x_step = x.stride(-2), shape.x_batch_step = x.stride(-3);
  shape.y_step = y.stride(-2), shape.y_batch_step = y.stride(-3);
  expect(y.dtype == x.dtype && has_shape(y, x), "y of x's shape and dtype");
  expect(weight.dtype == x.dtype && has_shape(weight, {shape.channels, shape.width}) && is_contiguous(weight),
         "a contiguous weight of shape [channels, width], in x's dtype");
  expect(shape.width >= 2 && shape.width <= kMaxWidth, "a width of 2 to 8");
  expect(!bias || (bias.dtype == x.dtype && has_shape(bias, {shape.channels})),
         "a bias of shape [channels], in x's dtype");
  const uint32_t lanes = std::clamp<uint32_t>(shape.channels, 1, std::min(kGroup, queue.device.max_group));
  const int32_t across = ceil_div(shape.channels, lanes);
  shape.across = Divisor::of(across);
  const Grid grid{uint32_t(checked_count(jobs * across, "work-groups")), 1, lanes};
  with_float(x.dtype, [&](auto type) {
    using T = TYPE_OF(type);
    const auto with = [&](auto activation) {
      launch<ShortConv<T, TYPE_OF(activation)>>(queue, grid, x.as<const T>(), weight.as<const T>(), bias.as<const T>(),
                                                tokens.slots.as<const int32_t>(), tokens.positions.as<const int32_t>(),
                                                states.as<T>(), y.as<T>(), shape);
    };
    filter.activation.empty() ? with(Tag<Identity>{}) : with_activation(filter.activation, with);
  });
}

// x and y are [tokens, channels]. `states` is a ring of [channels, kept]: the last inputs, oldest first.
void short_conv(Queue& queue, const Tensor& x, const Output& y, const Tokens& tokens, const Filter& filter,
                const Output& states) {
  const int64_t width = filter.weight.size(-1), kept = states.size(-1);
  expect(x.rank == 2, "x of shape [tokens, channels]");
  expect(states.dtype == x.dtype && states.rank == 4 && states.size(-2) == x.size(-1) &&
             (kept == width || kept == width - 1),
         "states of shape [slots, copies, channels, width or width - 1], in x's dtype");
  ConvShape shape{};
  shape.ring = Ring::of(tokens, x.size(-2), states);
  shape.pieces = Divisor::of(1);
  shape.kept = kept;
  start(queue, x, y, filter, tokens, states, x.size(-2), shape);
}
XPU_OPS_EXPORT(short_conv);

// x and y are [batch, tokens, channels]. The inputs before the first token are zeros.
void causal_conv(Queue& queue, const Tensor& x, const Output& y, const Filter& filter) {
  expect(x.rank == 3, "x of shape [batch, tokens, channels]");
  ConvShape shape{};
  shape.length = checked_count(x.size(-2), "tokens");
  const int32_t pieces = ceil_div(shape.length, kPiece);
  shape.pieces = Divisor::of(pieces);
  start(queue, x, y, filter, Tokens{}, Tensor{}, x.size(-3) * pieces, shape);
}
XPU_OPS_EXPORT(causal_conv);
XPU_OPS_CONSTANT(MAX_CONV_WIDTH, kMaxWidth);

}  // namespace short_conv
