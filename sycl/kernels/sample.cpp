// Chooses each row's next token as transformers does: the repetition penalty, temperature, top-k (which keeps ties),
// top-p and min-p, and then the largest probability over `noise`, or the largest score. `sample` has one set of rules
// for all rows, and `sample_each` one for each row.
//
// The first launch scores the vocabulary, and notes the peak of each comb: kTeeth tokens, a fixed step apart. In the
// second, a work-group takes a row. Nothing is sorted: each filter is a floor, found by a radix select among the combs
// whose peaks can reach it. Its atomics add integers in local memory, so their order changes no result.
#include "../common/checks.hpp"
#include "../common/exp.hpp"
#include "../common/tiles.hpp"

namespace sample {

constexpr int kTeeth = 32, kTokenBits = 24, kMaxRows = 32;
constexpr uint8_t kSeen = 1, kStop = 2;  // a token's marks
constexpr float kNever = -std::numeric_limits<float>::infinity();

// Orders as the floats do, with NaN on top, as in torch's argmax.
inline uint32_t key_of(float score) {
  const uint32_t bits = sycl::bit_cast<uint32_t>(score + 0.0f);  // -0 is 0
  return score != score ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}
inline float score_of(uint32_t key) { return sycl::bit_cast<float>(key >> 31 ? key & ~(1u << 31) : ~key); }

// Of equal scores, top-p drops the lower tokens first.
inline uint64_t rank_of(uint32_t key, uint32_t token = 0) { return uint64_t(key) << kTokenBits | token; }

// xpu_ops/decode/picker.py packs these fields in this order.
struct RowRules {
  float penalty, inverse_temperature, top_p, min_p;
  int32_t top_k, draws;
  uint32_t seed_low, seed_high;
  int32_t position;       // of the token that is chosen
  int32_t history, mask;  // its rows of the marks and shifts, and of the masks, or -1 for none
  int32_t target;         // its place in `tokens`, or -1 for an idle row
};

struct Shape {
  RowRules rules;  // unless there is a table of them
  int32_t vocabulary, combs, histories, masks, targets;
  Divisor groups;  // of the first launch, in a row
  int64_t logits_step, pad;
  uint32_t finished;  // a bit for each row that gets `pad`
  bool bans_stops, writes_scores;
};

// A row whose target is out of range is idle, and one whose history or mask is has none.
inline RowRules rules_of(int32_t row, const RowRules* table, const Shape& shape) {
  RowRules rules = shape.rules;
  rules.history = rules.target = row;
  if (table) rules = table[row];
  if (uint32_t(rules.history) >= uint32_t(shape.histories)) rules.history = -1;
  if (uint32_t(rules.mask) >= uint32_t(shape.masks)) rules.mask = -1;
  if (uint32_t(rules.target) >= uint32_t(shape.targets)) rules.target = -1;
  if (uint32_t(rules.top_k) >= uint32_t(shape.vocabulary)) rules.top_k = 0;
  return rules;
}

// Exponential noise that follows from the seed, the position and the token alone, so that neither a row's neighbours
// nor drafts change it.
struct SeededNoise {
  uint32_t first, second;

  static uint32_t mix(uint32_t x) {  // MurmurHash3's last step
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
  }
  explicit SeededNoise(const RowRules& rules)
      : first(mix(mix(mix(rules.seed_low + 0x9e3779b9u) ^ rules.seed_high) + rules.position)),
        second(mix(mix(first ^ rules.seed_high) + rules.seed_low)) {}

  float of(uint32_t token) const { return -sycl::log1p((float(mix(mix(token ^ first) + second)) + 0.5f) * -0x1p-32f); }
};

// For each comb of a row: its peak's key, that token, and a place in the list of combs.
template <class Word> struct Combs {
  Word *peaks, *tokens, *list;

  Combs(Word* all, int32_t row, int32_t count)
      : peaks(all + int64_t(row) * 3 * count), tokens(peaks + count), list(tokens + count) {}
};

template <class T> struct Score {
  static void run(Item item, const T* logits, const RowRules* table, const uint8_t* marks, const float* shifts,
                  const uint8_t* masks, float* scores, uint32_t* all_combs, Shape shape) {
    constexpr int kBatch = 16;
    const auto by_row = shape.groups.divide(group_number(item));
    const int32_t row = by_row.quotient, comb = by_row.remainder * item.get_local_range(1) + item.get_local_id(1);
    const RowRules rules = rules_of(row, table, shape);
    if (comb >= shape.combs || rules.target < 0) return;
    logits += row * shape.logits_step;
    const int64_t start = int64_t(row) * shape.vocabulary, history = int64_t(rules.history) * shape.vocabulary;
    const int64_t mask = int64_t(rules.mask) * shape.combs * (kTeeth / 8);
    uint32_t peak = 0, best = 0;
#pragma nounroll
    for (int32_t first = 0; first < kTeeth; first += kBatch) {
      const Cell cell{row, first * shape.combs, comb, shape.combs, shape.vocabulary};
      float values[kBatch];
      uint8_t marked[kBatch] = {};
      cell.each<kBatch>([&](int i) { values[i] = logits[cell.column(i)]; });
      if (history >= 0) {
        cell.each<kBatch>([&](int i) { marked[i] = marks[history + cell.column(i)]; });
        cell.each<kBatch>([&](int i) {
          if (marked[i] & kSeen) values[i] = values[i] < 0 ? values[i] * rules.penalty : values[i] / rules.penalty;
          if (marked[i] & kStop && shape.bans_stops) values[i] = kNever;
        });
        if (shifts) cell.each<kBatch>([&](int i) { values[i] += shifts[history + cell.column(i)]; });
      }
      if (mask >= 0) {
        cell.each<kBatch>([&](int i) {
          if (!(masks[mask + (cell.column(i) >> 3)] >> (cell.column(i) & 7) & 1)) values[i] = kNever;
        });
      }
      cell.each<kBatch>([&](int i) {
        const float score = values[i] * rules.inverse_temperature;
        scores[start + cell.column(i)] = score;
        if (key_of(score) > peak) peak = key_of(score), best = cell.column(i);
      });
    }
    const Combs<uint32_t> combs(all_combs, row, shape.combs);
    combs.peaks[comb] = peak, combs.tokens[comb] = best;
  }
};

using Atomic = sycl::atomic_ref<uint32_t, sycl::memory_order::relaxed, sycl::memory_scope::work_group,
                                sycl::access::address_space::local_space>;

// A 64-bit sum from 32-bit atomics, which are all that Arc A-series has in local memory.
struct Tally {
  uint32_t low, high;

  void add(uint32_t weight) {
    if (Atomic(low).fetch_add(weight) > ~weight) Atomic(high).fetch_add(1);
  }
  uint64_t value() const { return uint64_t(high) << 32 | low; }
};

// A candidate for the choice: the highest key wins, and then the lowest token.
struct Best {
  uint32_t key = 0, token = ~0u;

  void offer(uint32_t other_key, uint32_t other_token) {
    if (other_key > key || (other_key == key && other_token < token)) key = other_key, token = other_token;
  }
};

// The best of the work-group's. It is called once for each Use.
template <int Use> Best best_in_group(Item item, Best own) {
  auto& shared = *sycl::ext::oneapi::group_local_memory_for_overwrite<uint32_t[2]>(item.get_group());
  if (item.get_local_id(1) == 0) shared[0] = 0, shared[1] = ~0u;
  sycl::group_barrier(item.get_group());
  Atomic(shared[0]).fetch_max(own.key);
  sycl::group_barrier(item.get_group());
  if (own.key == shared[0]) Atomic(shared[1]).fetch_min(own.token);
  sycl::group_barrier(item.get_group());
  return {shared[0], shared[1]};
}

inline Best highest_peak(Item item, const Combs<uint32_t>& combs, int32_t count) {
  Best own;
#pragma unroll 4
  for (int32_t comb = item.get_local_id(1); comb < count; comb += item.get_local_range(1)) {
    own.offer(combs.peaks[comb], combs.tokens[comb]);
  }
  return best_in_group<0>(item, own);
}

// Hands the row's token to the next step and to the host, which gets -1 where there is no distribution to draw from.
inline void emit(Item item, int64_t token, int32_t target, uint8_t* marks, int64_t* tokens, int64_t* host_tokens,
                 int32_t* positions, const Shape& shape) {
  const int32_t row = group_number(item);
  if (item.get_local_id(1) != 0) return;
  if (token >= 0 && shape.finished >> row & 1) token = shape.pad;
  tokens[target] = token < 0 ? 0 : token;
  host_tokens[row] = token;
  if (marks && uint64_t(token) < uint64_t(shape.vocabulary)) marks[int64_t(row) * shape.vocabulary + token] |= kSeen;
  if (positions) positions[row] = shape.rules.position;
}

struct Greedy {
  static void run(Item item, uint32_t* all_combs, uint8_t* marks, int64_t* tokens, int64_t* host_tokens,
                  int32_t* positions, Shape shape) {
    const Best best = highest_peak(item, {all_combs, group_number(item), shape.combs}, shape.combs);
    emit(item, best.token, group_number(item), marks, tokens, host_tokens, positions, shape);
  }
};

struct Draw {
  static constexpr int kDigitBits = 8, kBins = 1 << kDigitBits, kSide = 16;
  static constexpr float kWhole = 0x1p31f;  // the mass of the highest score

  struct Shared {
    Tally bins[kBins], mass;
    uint64_t rows[kSide], above;  // sums of kSide bins; the weight above the chosen bin
    uint32_t counts[kBins], digit, listed, is_settled;
  };

  // A row's work, in its work-group.
  struct Row {
    Item item;
    Shared& shared;
    Combs<uint32_t> combs;
    const float* scores;
    int32_t lane, lanes, comb_count, vocabulary;
    float highest;
    // The lowest rank that is still kept. Banned tokens are not, or a mask that leaves fewer than k would have every
    // select read the whole vocabulary.
    uint64_t floor = rank_of(key_of(std::numeric_limits<float>::lowest()));
    int32_t listed = 0;

    void barrier() const { sycl::group_barrier(item.get_group()); }
    float odds(uint32_t key) const { return exp_of_nonpositive<float, 1>(score_of(key) - highest); }
    uint32_t mass(uint32_t key) const { return sycl::fma(odds(key), kWhole, 0.5f); }

    // Lists the combs that reach the floor.
    void list() {
      if (lane == 0) shared.listed = 0;
      barrier();
      for (int32_t comb = lane; comb < comb_count; comb += lanes) {
        if (combs.peaks[comb] >= floor >> kTokenBits) combs.list[Atomic(shared.listed).fetch_add(1)] = comb;
      }
      barrier();
      listed = shared.listed;
      barrier();
    }

    // Calls `body(key, token)` for the work-item's share of the kept tokens, or of the combs' peaks.
    template <class Body> void each(bool of_peaks, Body body) const {
      constexpr int kBatch = 4, kBatches = kTeeth / kBatch;
      const int32_t jobs = of_peaks ? ceil_div(comb_count, kBatch) : listed * kBatches;
      const bool is_long = listed >= lanes;  // then neighbouring lanes take neighbouring combs
#pragma nounroll
      for (int32_t job = lane; job < jobs; job += lanes) {
        const int32_t batch = of_peaks ? 0 : is_long ? uint32_t(job) / uint32_t(listed) : job % kBatches;
        const int32_t first = of_peaks ? job : combs.list[is_long ? job - batch * listed : job / kBatches];
        const Cell cell = of_peaks ? Cell{0, 0, first, jobs, comb_count}
                                   : Cell{0, batch * kBatch * comb_count, first, comb_count, vocabulary};
        uint32_t keys[kBatch];
        cell.each<kBatch>(
            [&](int i) { keys[i] = of_peaks ? combs.peaks[cell.column(i)] : key_of(scores[cell.column(i)]); });
        cell.each<kBatch>([&](int i) {
          if (rank_of(keys[i], cell.column(i)) >= floor) body(keys[i], cell.column(i));
        });
      }
    }

    // Raises the floor to where the weight from the top first reaches `wanted`. By count it keeps ties.
    void select(bool of_peaks, bool by_mass, uint64_t wanted) {
      // The peaks give only a bound, for which 16 bits do.
      const int last_shift = by_mass ? 0 : of_peaks ? kTokenBits + 16 : kTokenBits;
      uint64_t found = 0;
#pragma nounroll
      for (int shift = 32 + kTokenBits - kDigitBits; shift >= last_shift; shift -= kDigitBits) {
        for (int32_t bin = lane; bin < kBins; bin += lanes) shared.bins[bin] = {}, shared.counts[bin] = 0;
        barrier();
        each(of_peaks, [&](uint32_t key, uint32_t token) {
          const uint64_t digits = (rank_of(key, token) ^ found) >> shift;
          if (digits >= kBins) return;
          shared.bins[digits].add(by_mass ? mass(key) : 1);
          if (by_mass) Atomic(shared.counts[digits]).fetch_add(1);
        });
        barrier();
        if (lane < kSide) {
          uint64_t sum = 0;
          unrolled<kSide>([&](int i) { sum += shared.bins[lane * kSide + (i + lane) % kSide].value(); });
          shared.rows[lane] = sum;
        }
        barrier();
        if (lane == 0) {
          uint64_t above = 0;
          const auto descend = [&](auto weight) {
            int32_t place = kSide - 1;
            unrolled<kSide - 1>([&](int i) {
              const uint64_t more = above + weight(kSide - 1 - i);
              if (place == kSide - 1 - i && more < wanted) above = more, --place;
            });
            return place;
          };
          const int32_t first = kSide * descend([&](int i) { return shared.rows[i]; });
          shared.digit = first + descend([&](int i) { return shared.bins[first + i].value(); });
          shared.above = above;
          // Then all of the bin is kept, and its lower digits do not matter.
          shared.is_settled =
              by_mass ? shared.counts[shared.digit] == 1 : above + shared.bins[shared.digit].low == wanted;
        }
        barrier();
        found |= uint64_t(shared.digit) << shift;
        wanted -= shared.above;
        if (shared.is_settled) break;
      }
      floor = found > floor ? found : floor;
    }

    uint64_t total_mass() {
      if (lane == 0) shared.mass = {};
      barrier();
      uint64_t own = 0;
      each(false, [&](uint32_t key, uint32_t) { own += mass(key); });
      shared.mass.add(own);
      if (own >> 32) Atomic(shared.mass.high).fetch_add(own >> 32);
      barrier();
      return shared.mass.value();
    }
  };

  static void run(Item item, const RowRules* table, float* scores, const float* noise, uint32_t* all_combs,
                  uint8_t* marks, int64_t* tokens, int64_t* host_tokens, int32_t* positions, Shape shape) {
    auto& shared = *sycl::ext::oneapi::group_local_memory_for_overwrite<Shared>(item.get_group());
    const int32_t number = group_number(item), lane = item.get_local_id(1), lanes = item.get_local_range(1);
    const RowRules rules = rules_of(number, table, shape);
    if (rules.target < 0) return;
    scores += int64_t(number) * shape.vocabulary;
    const Combs<uint32_t> combs(all_combs, number, shape.combs);
    const Best peak = highest_peak(item, combs, shape.combs);
    const float highest = score_of(peak.key);
    const auto finish = [&](int64_t token) {
      emit(item, token, rules.target, marks, tokens, host_tokens, positions, shape);
    };
    if (!sycl::isfinite(highest)) return finish(-1);
    if (!rules.draws) return finish(peak.token);
    Row row{item, shared, combs, scores, lane, lanes, shape.combs, shape.vocabulary, highest};

    // One loop, so that the select's code exists once. At least k tokens reach the k-th highest peak.
    enum Stage { kPeaks, kTopK, kTopP };
#pragma nounroll
    for (int stage = kPeaks; stage <= kTopP; ++stage) {
      if (stage == kTopK) row.list();
      if (stage == kTopP ? rules.top_p >= 1 : !rules.top_k || (stage == kPeaks && rules.top_k > shape.combs)) continue;
      uint64_t wanted = rules.top_k;
      if (stage == kTopP) {
        const uint64_t total = row.total_mass();
        wanted = total - uint64_t(float(total) * (1 - rules.top_p));
        wanted = wanted - 1 < total ? wanted : 1;
        // All the tokens whose odds are below this together weigh less than half of what top-p drops.
        const float negligible = float(total) / kWhole * (1 - rules.top_p) / (2.0f * shape.vocabulary);
        const uint64_t floor = rank_of(key_of(highest + sycl::log(negligible)));
        if (floor > row.floor) row.floor = floor, row.list();
      }
      row.select(stage == kPeaks, stage == kTopP, wanted);
    }

    Best own;
    const auto race = [&](auto noise_of) {
      row.each(false, [&](uint32_t key, uint32_t token) {
        const float odds = row.odds(key);
        if (odds > 0 && odds >= rules.min_p) own.offer(key_of(odds / noise_of(token)), token);
      });
    };
    if (noise) {
      race([&](uint32_t token) { return noise[int64_t(number) * shape.vocabulary + token]; });
    } else {
      race([seeded = SeededNoise(rules)](uint32_t token) { return seeded.of(token); });
    }
    finish(best_in_group<1>(item, own).token);
    if (!shape.writes_scores) return;
    for (int32_t token = lane; token < shape.vocabulary; token += lanes) {
      const uint32_t key = key_of(scores[token]);
      if (rank_of(key, token) < row.floor || row.odds(key) < rules.min_p) scores[token] = kNever;
    }
  }
};

struct Rules {
  double penalty, temperature;
  int64_t top_k;
  double top_p, min_p;
  bool draws;
  int64_t seed;
  XPU_OPS_FIELDS(penalty, temperature, top_k, top_p, min_p, draws, seed);
};

// `scores`, `noise` and `marks` are contiguous and shaped as the logits.
struct Workspace {
  Output scores;
  Tensor noise;        // without it a draw follows from the seed
  Tensor marks;        // without them no token has any
  Output combs;        // int32 [batch, 3, ceil(vocabulary / kTeeth)]
  bool writes_scores;  // whether `scores` must end as transformers' processors would leave them
  XPU_OPS_FIELDS(scores, noise, marks, combs, writes_scores);
};

struct Progress {
  int64_t cached;    // tokens in the KV cache
  int64_t finished;  // a bit for each sequence that gets `pad`
  int64_t pad;
  bool bans_stops;
  XPU_OPS_FIELDS(cached, finished, pad, bans_stops);
};

struct Results {
  Output tokens;
  int64_t host_tokens;  // the address of int64s on the host that the device can write
  Output positions;     // each gets Progress::cached
  XPU_OPS_FIELDS(tokens, host_tokens, positions);
};

// What the rows of `sample_each` refer to. All are contiguous.
struct Tables {
  Tensor rules;   // uint8 [batch, sizeof(RowRules)]
  Tensor marks;   // uint8 [histories, vocabulary]
  Tensor shifts;  // fp32, of that shape: added to the scores, after the repetition penalty
  Tensor masks;   // uint8 [masks, 4 * combs]: a bit for each token that may be chosen
  XPU_OPS_FIELDS(rules, marks, shifts, masks);
};

// Of the first launch: a row has few combs, and small groups spread them widely.
static uint32_t few_lanes(const Queue& queue) { return queue.device.is_gpu ? 32 : kCpuLanes; }

static Shape shape_of(const Queue& queue, const Tensor& logits) {
  if (logits.size(-1) < 1 || logits.size(-1) > 1 << kTokenBits || logits.size(-2) > kMaxRows) {
    throw std::invalid_argument("expected at most 32 rows of 1 to 2^24 logits, got " + std::to_string(logits.size(-2)) +
                                " of " + std::to_string(logits.size(-1)));
  }
  Shape shape{};
  shape.vocabulary = logits.size(-1);
  shape.combs = ceil_div(shape.vocabulary, kTeeth);
  shape.logits_step = logits.stride(-2);
  shape.groups = Divisor::of(ceil_div(shape.combs, few_lanes(queue)));
  return shape;
}

static void score(Queue& queue, const Tensor& logits, const Tables& tables, const Workspace& work, const Shape& shape) {
  with_float(logits.dtype, [&](auto type) {
    using T = TYPE_OF(type);
    launch<Score<T>>(queue, {uint32_t(logits.size(-2)) * shape.groups.value, 1, few_lanes(queue)}, logits.as<const T>(),
                     tables.rules.as<const RowRules>(), tables.marks.as<const uint8_t>(),
                     tables.shifts.as<const float>(), tables.masks.as<const uint8_t>(), work.scores.as<float>(),
                     work.combs.as<uint32_t>(), shape);
  });
}

static Grid row_groups(const Queue& queue, const Tensor& logits) {
  return {uint32_t(logits.size(-2)), 1, queue.device.is_gpu ? std::min(kMaxGroup, queue.device.max_group) : kCpuLanes};
}

static void draw(Queue& queue, const Tensor& logits, const Tensor& table, const Workspace& work, const Results& results,
                 const Shape& shape) {
  launch<Draw>(queue, row_groups(queue, logits), table.as<const RowRules>(), work.scores.as<float>(),
               work.noise.as<const float>(), work.combs.as<uint32_t>(), work.marks.as<uint8_t>(),
               results.tokens.as<int64_t>(), reinterpret_cast<int64_t*>(results.host_tokens),
               results.positions.as<int32_t>(), shape);
}

// `logits` is [batch, vocabulary].
void sample(Queue& queue, const Tensor& logits, const Rules& rules, const Progress& progress, const Workspace& work,
            const Results& results) {
  Shape shape = shape_of(queue, logits);
  shape.rules.penalty = rules.penalty;
  shape.rules.inverse_temperature = 1 / rules.temperature;
  shape.rules.top_p = rules.top_p;
  shape.rules.min_p = rules.min_p;
  shape.rules.top_k = std::min<int64_t>(rules.top_k, shape.vocabulary);
  shape.rules.draws = rules.draws;
  shape.rules.seed_low = rules.seed, shape.rules.seed_high = rules.seed >> 32;
  shape.rules.position = checked_count(progress.cached, "tokens");
  shape.targets = logits.size(-2);
  shape.histories = work.marks ? shape.targets : 0;
  shape.pad = progress.pad;
  shape.finished = progress.finished;
  shape.bans_stops = progress.bans_stops;
  shape.writes_scores = work.writes_scores;

  Tables tables{};
  tables.marks = work.marks;
  score(queue, logits, tables, work, shape);
  if (rules.draws) return draw(queue, logits, tables.rules, work, results, shape);
  launch<Greedy>(queue, row_groups(queue, logits), work.combs.as<uint32_t>(), work.marks.as<uint8_t>(),
                 results.tokens.as<int64_t>(), reinterpret_cast<int64_t*>(results.host_tokens),
                 results.positions.as<int32_t>(), shape);
}

// It changes none of the tables. A row whose highest score is not finite gets -1, even if it does not draw.
void sample_each(Queue& queue, const Tensor& logits, const Tables& tables, const Workspace& work,
                 const Results& results) {
  Shape shape = shape_of(queue, logits);
  const auto has = [](const Tensor& x, DType dtype, int64_t least_rows, int64_t width) {
    return x.rank == 2 && x.dtype == dtype && x.size(-2) >= least_rows && x.size(-1) == width && is_contiguous(x);
  };
  const int64_t rows = logits.size(-2);
  shape.histories = tables.marks.size(-2), shape.masks = tables.masks.size(-2), shape.targets = results.tokens.size(-1);
  expect(has(tables.rules, DType::UInt8, rows, sizeof(RowRules)), "a record of rules for each row");
  expect(has(tables.marks, DType::UInt8, 1, shape.vocabulary) &&
             has(tables.shifts, DType::Float32, shape.histories, shape.vocabulary),
         "a mark and a shift for each token of each history");
  expect(has(tables.masks, DType::UInt8, 1, shape.combs * (kTeeth / 8)), "masks of whole 32-bit words");
  expect(has(work.scores, DType::Float32, rows, shape.vocabulary) && work.combs.elements() >= rows * 3 * shape.combs,
         "scratch for each row");
  score(queue, logits, tables, work, shape);
  draw(queue, logits, tables.rules, work, results, shape);
}
XPU_OPS_EXPORT(sample);
XPU_OPS_EXPORT(sample_each);
XPU_OPS_CONSTANT(MAX_SAMPLED_ROWS, kMaxRows);
XPU_OPS_CONSTANT(MAX_VOCABULARY, 1 << kTokenBits);
XPU_OPS_CONSTANT(COMB_TEETH, kTeeth);
XPU_OPS_CONSTANT(MARK_SEEN, kSeen);
XPU_OPS_CONSTANT(MARK_STOP, kStop);

}  // namespace sample
