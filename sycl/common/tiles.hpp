// Maps independent work on a [rows, columns] problem to work-groups. A column is whatever a kernel handles at once,
// most often a pack.
#pragma once
#include <algorithm>

#include "launch.hpp"
#include "pack.hpp"
#include "rows.hpp"

// Lanes of one CPU vector: 16 floats with AVX-512. A kernel that loops takes no more there. The runtime runs one
// vector's whole loop before it starts the next, so a wider group would walk through memory in large strides.
constexpr int32_t kCpuLanes = 16;

enum class Work { Straight, Looping };

// A work-item's columns in one row. Neighbouring lanes take neighbouring columns.
struct Cell {
  int32_t row, first, step, end;

  int32_t column(int i) const { return first + i * step; }
  bool has(int i) const { return column(i) < end; }
  // The row's offset in a contiguous tensor, where a column is `width` elements.
  int64_t row_start(int width) const { return int64_t(row) * end * width; }

  // Calls `body(c)` for those of the work-item's first Columns columns that the row has.
  template <int Columns, class Body> void each(Body body) const {
    unrolled<Columns>([&](int c) {
      if (has(c)) body(c);
    });
  }
};

template <class T, int Width, int Columns>
void load_cell(Pack<T, Width> (&packs)[Columns], const T* row, const Cell& cell) {
  cell.each<Columns>([&](int c) { packs[c] = Pack<T, Width>::load(row + cell.column(c) * Width); });
}

// Stores `element(c, i)` as element i of the work-item's column c.
template <int Columns, int Width, class T, class Element> void store_cell(T* row, const Cell& cell, Element element) {
  cell.each<Columns>(
      [&](int c) { make_pack<T, Width>([&](int i) { return element(c, i); }).store(row + cell.column(c) * Width); });
}

// Each work-item takes up to Columns columns, so that it has several loads in flight.
template <int Columns> struct Tiles {
  int32_t rows, columns, count, height, lanes;
  Divisor across;  // tiles side by side

  static Tiles of(const Queue& queue, int64_t rows, int64_t columns, Work work = Work::Straight) {
    const bool is_gpu = queue.device.is_gpu;
    const int32_t preferred = is_gpu ? 256 : work == Work::Looping ? kCpuLanes : kMaxGroup;
    const int32_t group = std::min<int32_t>(preferred, queue.device.max_group), multiple = is_gpu ? 32 : kCpuLanes;
    Tiles tiles{};
    tiles.rows = checked_count(rows, "rows");
    tiles.columns = checked_count(columns, "elements in a row");
    if (rows == 0 || columns == 0) return tiles;
    tiles.across = Divisor::of(ceil_div(columns, Columns * group));
    // Short rows take fewer columns to a work-item rather than less than 8 packs, one cache line, to a load.
    const int32_t needed = std::max(ceil_div(columns, Columns * tiles.across.value), std::min<int64_t>(columns, 8));
    tiles.lanes = is_gpu && needed < 2 * multiple ? needed : std::min(group, ceil_div(needed, multiple) * multiple);
    tiles.height = std::min<int64_t>(rows, group / tiles.lanes);
    tiles.count = checked_count(ceil_div(rows, tiles.height) * tiles.across.value, "work-groups");
    return tiles;
  }

  Grid grid() const { return {uint32_t(count), uint32_t(height), uint32_t(lanes)}; }

  // Its row may be past the last one.
  Cell cell(Item item, int32_t tile) const {
    const auto [down, right] = across.divide(tile);
    return {down * height + int32_t(item.get_local_id(0)), right * Columns * lanes + int32_t(item.get_local_id(1)),
            lanes, columns};
  }
  Cell cell(Item item) const { return cell(item, item.get_group(1)); }
};
