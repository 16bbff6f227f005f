// Dequantises rows of a low-bit matrix: y = (code - zero) * scale + offset, or table[code] * scale, rounded once.
// xpu_ops/weights/form.py describes the planes.
//
// Most of the traffic is y, so the work follows its packs. The bits, the scales' type and the kind of zero are
// arguments: they cost a few instructions for a pack, and as variants would multiply the kernels by twelve. Only
// what costs instructions for each weight is a variant.
#include "../common/codes.hpp"
#include "../common/indices.hpp"
#include "../common/tiles.hpp"

namespace dequantize {

constexpr int kColumns = 4;
constexpr int kRun = 16;  // weights that always share a scale, and whose codes are in 16 consecutive bytes

enum class Shift : int32_t { None, Zeros, Offsets };

enum class Reading { Plain, WithHighBits, ByTable };

struct Form {
  int32_t rows, row_bytes, groups, bits, is_bf16, to_high;
  Shift shift;
  Divisor group_runs;

  float number(uint16_t stored) const { return is_bf16 ? BF16::split(stored, 0) : F16::split(stored, 0); }
  // Two runs of nibbles share their bytes.
  int32_t first_byte(int32_t run) const { return (bits < 8 ? run >> 1 : run) * kRun; }
  int32_t first_bit(int32_t run) const { return bits < 8 ? (run & 1) * 4 : 0; }
};

struct Group {
  float scale, zero, offset;

  static Group of(const Form& form, uint16_t scale, uint16_t shift) {
    const float number = form.number(shift), implied = form.shift == Shift::None ? 1 << (form.bits - 1) : 0;
    // Adding -0 keeps the sign of a zero.
    return {form.number(scale), form.shift == Shift::Zeros ? number : implied,
            form.shift == Shift::Offsets ? number : -0.0f};
  }
  float weight(uint32_t code) const { return sycl::fma(float(code) - zero, scale, offset); }
};

// Which rows of the planes y has.
enum class Pick : int32_t { All, Ids, Experts };

// Rows [first, first + height) of each of a stack's matrices, which have `stride` rows.
struct Band {
  int32_t experts, stride, first, tokens;
  Divisor height;
};

template <class T, Reading How, class Width> struct Dequantize {
  static constexpr int kWidth = Width::value;

  // Without zeros or offsets, `shifts` is the table, or the scales again.
  static void run(Item item, const uint8_t* codes, const uint16_t* scales, const uint16_t* shifts, const void* ids,
                  const int32_t* starts, T* y, Fault* fault, Pick pick, Indices indices, Band band, Form form,
                  Tiles<kColumns> tiles) {
    const float* table = nullptr;
    if constexpr (How == Reading::ByTable && kWidth > 1) {
      table = fill_table(item, local_table<float>(item), [&](int32_t i) { return form.number(shifts[i]); });
      sycl::group_barrier(item.get_group());
    }
    const auto line = tiles.line(item);
    if (line.row >= tiles.rows) return;
    int64_t row = pick == Pick::Ids ? indices.read(ids, line.row) : line.row;
    if (pick == Pick::Experts) {
      if (line.row == 0) {  // the ids are sorted, so one that is out of range is at an end
        const int64_t id = indices.read(ids, starts[0] > 0 ? 0 : band.tokens - 1);
        if (id < 0 || id >= band.experts) report(fault, IndexKind::Id, id, band.experts);
      }
      const auto [expert, within] = band.height.divide(line.row);
      if (starts[expert] == starts[expert + 1]) return;
      row = int64_t(expert) * band.stride + band.first + within;
    }
    if (row < 0 || row >= form.rows) {
      report(fault, IndexKind::Id, row, form.rows);
      line.walk([&](const Cell& cell) {
        store_cell<kColumns, kWidth>(y + cell.row_start(kWidth), cell, [](int, int) { return kNaN; });
      });
      return;
    }
    codes += row * form.row_bytes;
    scales += row * form.groups;
    if (How != Reading::ByTable) shifts += row * form.groups;
    const uint32_t mask = How == Reading::Plain ? (1 << form.bits) - 1 : 15;
    const HighBits high{uint32_t(form.bits - 4)};
    line.walk(Width{}, [&](const Cell& cell) {
      // The CPU's lanes are one run. Told so, its compiler loads the codes as one vector, and the scale once.
      const auto run_of = [&](int c) {
        return uint32_t(kWidth == 1 ? cell.start + c * kCpuLanes : cell.column(c) * kWidth) / kRun;
      };
      uint32_t words[kColumns][ceil_div(kWidth, 4)], highs[kColumns];
      uint16_t scale[kColumns], shift[kColumns];
      cell.each<kColumns>([&](int c) {
        load_codes(words[c], codes + form.first_byte(run_of(c)), kWidth == 1 ? cell.lane : cell.column(c));
        const int32_t group = form.group_runs.divide(run_of(c)).quotient;
        scale[c] = scales[group];
        if (How != Reading::ByTable) shift[c] = shifts[group];
        if (How == Reading::WithHighBits)
          highs[c] = reinterpret_cast<const uint32_t*>(codes + form.to_high)[high.word(4 * run_of(c))];
      });
      store_cell<kColumns, kWidth>(y + cell.row_start(kWidth), cell, [&](int c, int i) {
        const uint32_t four = words[c][i / 4] >> form.first_bit(run_of(c)) & mask * 0x01010101;
        uint32_t code = four >> i % 4 * 8 & 0xff;
        if (How == Reading::ByTable)
          return (kWidth > 1 ? table[code] : form.number(shifts[code])) * form.number(scale[c]);
        if (How == Reading::WithHighBits) code |= high.of(cell.column(c) * kWidth + i, highs[c]);
        return Group::of(form, scale[c], shift[c]).weight(code);
      });
    });
  }

  // The bytes of a run that hold the codes of this column.
  template <int Words> static void load_codes(uint32_t (&words)[Words], const uint8_t* run, uint32_t column) {
    if constexpr (kWidth == 1) {
      words[0] = run[column];
    } else {
      const auto all = Pack<uint32_t, kRun / 4>::load(reinterpret_cast<const uint32_t*>(run));
      const uint32_t first = column % (kRun / kWidth) * Words;
      unrolled<Words>([&](int w) {
        const uint32_t low = (first + w) & 1 ? all[1] : all[0], high = (first + w) & 1 ? all[3] : all[2];
        words[w] = first & 2 ? high : low;
      });
    }
  }
};

void submit(Queue& queue, const Tensor& codes, const Tensor& scales, const Tensor& zeros, const Tensor& offsets,
            const Tensor& ids, const int32_t* starts, const Output& y, int64_t bits, const Tensor& table, Pick pick,
            Band band) {
  const int32_t length = checked_count(y.size(-1), "elements in a row");
  const Tensor& shifts = zeros ? zeros : offsets ? offsets : table ? table : scales;
  const bool has_high_bits = bits == 5 || bits == 6;
  if (has_high_bits && !holds_packs(codes, 4))
    throw std::invalid_argument("expected codes that start at a multiple of 4 bytes");
  Form form{};
  form.rows = checked_count(codes.rows(), "rows");
  form.row_bytes = codes.size(-1);
  form.groups = scales.size(-1);
  form.bits = bits;
  form.to_high = length / 2;
  form.is_bf16 = scales.dtype == DType::BFloat16;
  form.shift = zeros ? Shift::Zeros : offsets ? Shift::Offsets : Shift::None;
  form.group_runs = Divisor::of(length / kRun / form.groups);
  with_float(y.dtype, [&](auto type) {
    using T = TYPE_OF(type);
    with_width<T>(queue, length, {&y}, [&](auto width) {
      if (queue.device.is_gpu && (width == 1 || !holds_packs(codes, kRun))) {
        throw std::invalid_argument("expected the codes and the result to be aligned to 16 bytes");
      }
      const auto tiles = Tiles<kColumns>::of(queue, y.rows(), length / width);
      const auto start = [&](auto how) {
        launch<Dequantize<T, VALUE_OF(how), decltype(width)>>(
            queue, tiles.grid(), codes.as<const uint8_t>(), scales.as<const uint16_t>(), shifts.as<const uint16_t>(),
            ids.as<const void>(), starts, y.as<T>(), queue.fault, pick, Indices::of(ids), band, form, tiles);
      };
      if (table) return start(std::integral_constant<Reading, Reading::ByTable>{});
      if (has_high_bits) return start(std::integral_constant<Reading, Reading::WithHighBits>{});
      start(std::integral_constant<Reading, Reading::Plain>{});
    });
  });
}

// The planes are contiguous. y has the rows that `ids` names, or all of them if it is None.
void dequantize(Queue& queue, const Tensor& codes, const Tensor& scales, const Tensor& zeros, const Tensor& offsets,
                const Tensor& ids, const Output& y, int64_t bits, const Tensor& table) {
  submit(queue, codes, scales, zeros, offsets, ids, nullptr, y, bits, table, ids ? Pick::Ids : Pick::All, {});
}
XPU_OPS_EXPORT(dequantize);

// The planes are [E, N, ...]. y [E, n, K] gets n rows, from `first`, of each expert in `experts`, and keeps the rest.
// `experts` is sorted, and `starts` [E + 1] has the place in it at which each expert begins.
void dequantize_experts(Queue& queue, const Tensor& codes, const Tensor& scales, const Tensor& zeros,
                        const Tensor& offsets, const Tensor& experts, const Tensor& starts, const Output& y,
                        int64_t bits, const Tensor& table, int64_t first) {
  if (starts.dtype != DType::Int32 || starts.elements() != codes.size(-3) + 1 || starts.stride(-1) != 1) {
    throw std::invalid_argument("expected contiguous int32 starts, one more than there are experts");
  }
  if (y.size(-3) != codes.size(-3) || first < 0 || first + y.size(-2) > codes.size(-2) ||
      y.size(-1) * bits != codes.size(-1) * 8) {
    throw std::invalid_argument("expected the result to be some rows of each expert");
  }
  if (experts.elements() == 0 || y.elements() == 0) return;
  Band band{};
  band.experts = codes.size(-3);
  band.stride = codes.size(-2);
  band.first = first;
  band.tokens = checked_count(experts.elements(), "tokens");
  band.height = Divisor::of(y.size(-2));
  submit(queue, codes, scales, zeros, offsets, experts, starts.as<const int32_t>(), y, bits, table, Pick::Experts,
         band);
}
XPU_OPS_EXPORT(dequantize_experts);
XPU_OPS_CONSTANT(GROUP_STEP, kRun);
XPU_OPS_CONSTANT(CODE_BLOCK, 2 * kRun);
XPU_OPS_CONSTANT(TABLE_SIZE, kTableSize);

}  // namespace dequantize
