// Where the bits of low-bit codes lie, and the table that codes may index. xpu_ops/weights/form.py describes the
// planes.
#pragma once
#include "pack.hpp"

constexpr int kTableSize = 16;

// A code of 5 or 6 bits has its low four where a 4-bit code is. The others follow the row's nibbles, in a word or two
// for each block of 32 columns. A quad is four neighbouring columns: their high bits have the same place in a word's
// bytes.
struct HighBits {
  uint32_t count;  // of a code: 1 or 2

  // `quad` counts from a row's start, or from any block's.
  uint32_t word(uint32_t quad) const { return quad * count / 8; }
  uint32_t shift(uint32_t quad) const { return quad * count % 8; }
  // The quad's codes, one in each byte. `nibbles` has their low bits in the low half of each byte.
  uint32_t codes(uint32_t quad, uint32_t nibbles, uint32_t word) const {
    const uint32_t from = shift(quad), moved = from < 4 ? word << (4 - from) : word >> (from - 4);
    return (nibbles & 0x0f0f0f0f) | (moved & ((1 << count) - 1) * 0x10101010);
  }
  // What they add to one column's nibble.
  uint32_t of(uint32_t column, uint32_t word) const {
    return (word >> (column % 4 * 8 + shift(column / 4)) & ((1 << count) - 1)) << 4;
  }
};

// `base`, whose byte To is 0, with byte `from` of `word` there. NVIDIA's compiler would take two instructions.
template <int To> uint32_t with_byte(uint32_t base, uint32_t word, int from) {
#ifdef __NVPTX__
  uint32_t joined;
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(joined)
      : "r"(word), "r"(base), "r"((0x7654 & ~(15 << 4 * To)) | from << 4 * To));
  return joined;
#else
  return base | (word >> 8 * from & 0xff) << 8 * To;
#endif
}

// Room for a table in local memory, where a look-up meets no conflict of banks.
template <class Value> Value* local_table(Item item) {
  return *sycl::ext::oneapi::group_local_memory_for_overwrite<Value[kTableSize]>(item.get_group());
}

// The whole work-group must call it, and then meet at a barrier. The last work-items do the work, as the first may have
// other loads to start.
template <class Value, class ValueAt> const Value* fill_table(Item item, Value* table, ValueAt value_at) {
  const int32_t items = item.get_local_range(0) * item.get_local_range(1);
#pragma nounroll
  for (int32_t i = items - 1 - int32_t(item.get_local_linear_id()); i < kTableSize; i += items) table[i] = value_at(i);
  return table;
}
