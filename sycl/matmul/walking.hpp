// A GPU's general mapping: a work-item keeps the sums of a few rows of weights, and walks along them in chunks of one
// run, reading x as it goes.
#pragma once
#include "finish.hpp"

namespace matmul {

template <class T, class Form, class Block, int Width> class Walking {
  using Chunk = matmul::Chunk<T, Form, Width>;
  using Input = Pack<T, Width>;
  static constexpr int kInputs = Block::kInputs, kRows = Block::kRows, kHalf = kRows / 2, kBits = kBitsOf<Form>;
  static constexpr int kProducts = kInputs * kRows, kValues = ceil_div(kProducts + kInputs, kQuad) * kQuad;
  // One row's squares cost less on the way than a pass of their own, in which no weights would be in flight.
  static constexpr bool kSquaresAlong = kInputs == 1;

  const Share<T>& share;
  const Shape& shape;
  const T *const x, *const gain;
  float values[kValues] = {};  // the products by input and row, then each input's squares

  // Rows past the last repeat it.
  Input read(int input, int32_t column) const {
    const uint32_t row = input ? std::min(input, shape.inputs - 1) * shape.x_bytes : 0;
    const auto* const bytes = reinterpret_cast<const uint8_t*>(x);
    return Input::load(reinterpret_cast<const T*>(bytes + (row + uint32_t(column) * uint32_t(sizeof(T)))));
  }

  // The weights are made whole once, for all the rows of x. Those go in batches, and one past the last is left out.
  void add(int32_t number) {
    constexpr int kBatch = std::min(kInputs, kBits || kInputs < kMaxInputs ? 2 : 4);
    const int32_t column = Chunk::column(number, 0);
    const auto each_row = [&](auto body) {
      unrolled<kRows>([&](int r) { body(r, share.halves[r / kHalf], std::min(r % kHalf, share.last)); });
    };
    Chunk chunks[kRows];
    uint32_t groups[kRows];  // a scale's bits, below a shift's
    each_row([&](int r, const Matrix<T>& m, int32_t row) {
      chunks[r] = Chunk::load(m.weights + row * shape.row_bytes, number, uint32_t(shape.length) / 2);
    });
    if constexpr (kBits) {
      const int32_t group = shape.group_size.divide(column).quotient;
      each_row([&](int r, const Matrix<T>& m, int32_t row) { groups[r] = m.scales[row * shape.groups + group]; });
      if (share.halves[0].shifts) {
        each_row(
            [&](int r, const Matrix<T>& m, int32_t row) { groups[r] |= m.shifts[row * shape.groups + group] << 16; });
      }
    }
    Input gains{};
    if (gain) gains = Input::load(gain + column);

    float weights[kRows][Width];
    unrolled<kRows>([&](int r) {
      unrolled<Width>([&](int i) { weights[r][i] = chunks[r].value(0, i, shape.constants, share.table); });
      if constexpr (kBits) {
        const float scale = shape.widened(groups[r]);
        const float offset =
            sycl::fma(scale, -Chunk::excess(0, shape.constants), shape.offset(shape.widened(groups[r] >> 16), scale));
        unrolled<Width>([&](int i) { weights[r][i] = sycl::fma(weights[r][i], scale, offset); });
      }
    });
    // The norm's weight goes with whichever are fewer. One row takes no branch, so that its loads are in flight
    // together.
    if (kInputs > 1 && gain) {
      unrolled<kRows>([&](int r) { unrolled<Width>([&](int i) { weights[r][i] *= gains[i] + shape.gain_shift; }); });
    }
    unrolled<kInputs / kBatch>([&](int batch) {
      if (batch && batch * kBatch >= shape.inputs) return;
      Input raw[kBatch];
      unrolled<kBatch>([&](int b) { raw[b] = read(batch * kBatch + b, column); });
      unrolled<kBatch>([&](int b) {
        unrolled<Width>([&](int i) {
          const float input = kInputs == 1 ? raw[b][i] * (gains[i] + shape.gain_shift) : raw[b][i];
          if (kSquaresAlong) values[kProducts] = sycl::fma(raw[b][i], raw[b][i], values[kProducts]);
          float* const sums = values + (batch * kBatch + b) * kRows;
          unrolled<kRows>([&](int r) { sums[r] = sycl::fma(weights[r][i], input, sums[r]); });
        });
      });
    });
  }

  void sum_up(Item item, const Part& part, float* sums) {
    const int32_t lane = item.get_local_id(1), lanes = item.get_local_range(1), chunks = uint32_t(shape.length) / Width;
#pragma nounroll
    for (int32_t number = lane; number < chunks; number += lanes) add(number);
    if (!kSquaresAlong && shape.is_normed) {  // the whole work-group shares this, once x is in its cache
#pragma nounroll
      for (int32_t number = item.get_local_id(0) * lanes + lane; number < chunks;
           number += item.get_local_range(0) * lanes) {
        unrolled<kInputs>([&](int input) {
          const Input raw = read(input, number * Width);
          float& squares = values[kProducts + input];
          unrolled<Width>([&](int i) { squares = sycl::fma(raw[i], raw[i], squares); });
        });
      }
    }
    fold(item, part, values, [&](int v, float sum) { sums[v] = sum; });
    sycl::group_barrier(item.get_group());
  }

 public:
  Walking(Item, const Share<T>& share, const T* x, const T* gain, const Shape& shape)
      : share(share), shape(shape), x(x), gain(gain) {}

  void run(Item item, const Adapters& adapters, const T* residual, T* y) {
    auto& sums = *sycl::ext::oneapi::group_local_memory_for_overwrite<float[kMaxParts][kValues]>(item.get_group());
    const int32_t lane = item.get_local_id(1), lanes = item.get_local_range(1);
    const Part part(item);
    const auto result = [&](uint32_t job) { return Result<T>(job / kRows, job % kRows, share, residual, shape); };
    const auto store = [&](const Result<T>& own) {
      const auto place = [&](bool half, int32_t row) { return own.input * kRows + half * kHalf + row; };
      own.template store<Width>(y, sums, place, kProducts + own.input, kSquaresAlong, part, item.get_local_id(0), share,
                                adapters, shape);
    };
    if constexpr (kInputs == 1) {
      const Result<T> own = result(lane);
      sum_up(item, part, sums[part.number]);
      store(own);
    } else {
      sum_up(item, part, sums[part.number]);
#pragma nounroll
      for (int32_t job = lane; job < shape.inputs * kRows; job += lanes) store(result(job));
    }
  }
};

}  // namespace matmul
