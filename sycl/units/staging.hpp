// The launch before a matmul on matrix units. It applies the norm, and lays x out as the lanes take it: in a block of
// tokens, each in turn has a few packs. With experts it sorts the tokens into blocks by expert, too.
#pragma once
#include "../common/reduce.hpp"
#include "calls.hpp"
#include "problem.hpp"

namespace units {

struct Staging {
  int32_t length, staged_length;
  int64_t x_step;
  Divisor spans;      // work-groups for each row
  int32_t turn_bits;  // a token's turn has 1 << turn_bits packs, which are 1 << run_bits apart in its row
  int32_t run_bits, block_bits;
  Flag are_codes, is_usual, is_normed;
  float centre;  // what `pair_of` gives for a weight of 0
  float inverse_length, eps, gain_shift;
  // With experts:
  Divisor slots, rows_of_x;  // of a token; of the products, for each row of x
  int32_t chosen, experts, count, blocks;
};

// A work-group takes a span of one row, and a work-item one pack: the launch lasts as long as a work-item does.
template <class T> class Stage {
  using Input = Pack<T, kRun>;

  // As `pair_of` orders codes.
  static Input interleaved(Input pack) {
    unrolled<2>([&](int quad) {
      const uint32_t low = pack.words[2 * quad], high = pack.words[2 * quad + 1];
      pack.words[2 * quad] = (low & 0xffff) | high << 16, pack.words[2 * quad + 1] = low >> 16 | (high & 0xffff0000);
    });
    return pack;
  }

  static float squares_of(const Input& pack) {
    float sum = 0;
    unrolled<kRun>([&](int i) { sum = sycl::fma(pack[i], pack[i], sum); });
    return sum;
  }

  // Gives the row its place among the staged tokens, or -1, and with `writes` its part of the two tables. Experts take
  // their blocks in order, and a block's rows keep theirs.
  static int32_t sort(Item item, int32_t row, bool writes, const int32_t* indices, Block* blocks, int32_t* members,
                      const Staging& shape) {
    auto& counts = *sycl::ext::oneapi::group_local_memory_for_overwrite<int32_t[kMaxExperts + 1]>(item.get_group());
    const int32_t lane = item.get_local_id(1), size = 1 << shape.block_bits;
    const auto each = [&](int32_t count, auto body) {
      for (int32_t i = lane; i < count; i += item.get_local_range(1)) body(i);
    };
    const auto expert_of = [&](int32_t number) {
      const auto slot = shape.slots.divide(number);
      const bool is_shared = slot.remainder == shape.chosen;
      const int32_t index = indices[slot.quotient * shape.chosen + slot.remainder - is_shared];
      return is_shared ? shape.experts : uint32_t(index) < uint32_t(shape.experts) ? index : -1;
    };
    const int32_t expert = expert_of(row);
    each(shape.experts + 1, [&](int32_t i) { counts[i] = 0; });
    sycl::group_barrier(item.get_group());
    float found[3] = {};  // the expert's earlier rows; the blocks before its own; all blocks
    each(shape.count, [&](int32_t i) {
      using Count = sycl::atomic_ref<int32_t, sycl::memory_order::relaxed, sycl::memory_scope::work_group,
                                     sycl::access::address_space::local_space>;
      const int32_t other = expert_of(i);
      if (other >= 0) Count(counts[other]).fetch_add(1);
      found[0] += other == expert && i < row;
    });
    sycl::group_barrier(item.get_group());
    each(shape.experts + 1, [&](int32_t i) {
      const int32_t taken = (counts[i] + size - 1) >> shape.block_bits;
      found[1] += i < expert ? taken : 0, found[2] += taken;
    });
    sum_team(item, found);
    if (writes && row >= int32_t(found[2]) && row < shape.blocks) blocks[row] = {};
    if (expert < 0) return -1;
    const int32_t rank = found[0], place = int32_t(found[1]) * size + rank;
    if (writes) members[place] = row;
    if (writes && (rank & (size - 1)) == 0)
      blocks[place >> shape.block_bits] = {expert, std::min(size, counts[expert] - rank)};
    return place;
  }

 public:
  // `excesses` gets a number for each slice and token: what the codes' centre adds to their products, negated. Beside
  // usual codes it covers two slices.
  static void run(Item item, const T* x, const T* gain, const int32_t* indices, T* staged, float* excesses,
                  Block* blocks, int32_t* members, Staging shape) {
    const int32_t lane = item.get_local_id(1), lanes = item.get_local_range(1);
    const auto where = shape.spans.divide(group_number(item));
    const int32_t row = where.quotient, number = where.remainder * lanes + lane, packs = shape.length / kRun;
    x += shape.rows_of_x.divide(row).quotient * shape.x_step;
    Input pack{}, gains{};
    if (number < packs) pack = Input::load(x + number * kRun);
    if (number < packs && gain) gains = Input::load(gain + number * kRun);
    const int32_t place = indices ? sort(item, row, number == 0, indices, blocks, members, shape) : row;
    if (shape.is_normed) {
      float squares[1] = {};
#pragma nounroll
      for (int32_t other = lane; other < packs; other += lanes)
        squares[0] += squares_of(other == number ? pack : Input::load(x + other * kRun));
      sum_team(item, squares);
      const float factor = sycl::rsqrt(squares[0] * shape.inverse_length + shape.eps);
      const Input raw = pack;
      pack = Input::of([&](int i) { return number < packs ? raw[i] * factor * (gains[i] + shape.gain_shift) : 0.0f; });
    }

    const auto low = [](int32_t of, int32_t bits) { return of & ((1 << bits) - 1); };
    const bool exists = place >= 0 && number < shape.staged_length / kRun;
    const int32_t member = low(place, shape.block_bits), chunk = number >> shape.run_bits;
    const int32_t turn = (chunk >> shape.turn_bits << shape.run_bits) + low(number, shape.run_bits);
    const int64_t block = int64_t(place - member) * shape.staged_length;
    const uint32_t at = (((turn << shape.block_bits) + member) << shape.turn_bits) + low(chunk, shape.turn_bits);
    if (exists) (shape.are_codes ? interleaved(pack) : pack).store(staged + block + at * kRun);
    if (!excesses) return;
    float sum = 0;
    unrolled<kRun>([&](int i) { sum += pack[i]; });
    sum += sycl::permute_group_by_xor(item.get_sub_group(), sum, 1);
    const float other = sycl::permute_group_by_xor(item.get_sub_group(), sum, 2);
    if (exists && number % 2 == 0)
      excesses[block / kSlice + (number / 2 << shape.block_bits) + member] =
          -shape.centre * (shape.is_usual ? sum + other : sum);
  }
};

}  // namespace units
