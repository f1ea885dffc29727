// The split-KV schedule: which CTA takes which keys. Both kernels derive it from the lengths on the device,
// so the host never reads them.
//
// The visible keys of all sequences are laid end to end in K/V tiles of BLOCK_N keys. As in stream-K, that
// line is cut into partitions of equal length, one for each CTA of a head. A split is the part of one
// sequence that lies in one partition. If `splits` is set, each sequence has that many partitions to itself.
// If the lengths turn out nearly equal, each has `even_splits`, since moving on to another sequence costs a
// CTA more than their differences do.
#pragma once
#include "blocks/attention_partial.cuh"
#include "core/reduce.cuh"

namespace ck::decode {

using namespace attention;

constexpr int BLOCK_N = 64;
// Empty tiles after each sequence, which account for the time that it takes to start and finish a split.
constexpr int GAP_TILES = 2;
// Lengths count as equal if none exceeds their mean by more than one part in this many.
constexpr int EVEN_TOLERANCE = 16;

// A sequence, and the tiles that it occupies on the line.
template <class Int>
struct Span {
  Int sequence, kv_len;
  Range<Int> keys;
  Int start = 0, partition_tiles = 0;
  bool has_own_partitions = false;

  // An empty sequence still has one tile, so that some CTA writes its rows.
  CK_DEVICE Int tiles() const { return max(keys.end - keys.begin + BLOCK_N - 1, Int(BLOCK_N)) / BLOCK_N; }
  CK_DEVICE Int end() const { return start + tiles(); }

  CK_DEVICE bool starts_by(Int partition) const { return start < (partition + 1) * partition_tiles; }
  CK_DEVICE bool reaches(Int partition) const { return end() > partition * partition_tiles; }
  CK_DEVICE bool lies_within(Int partition) const {
    return !starts_by(partition - 1) && !reaches(partition + 1);
  }

  CK_DEVICE Range<Int> keys_in(Int partition) const {
    const Int first = partition * partition_tiles - start, last = min(first + partition_tiles, tiles());
    return {keys.begin + max(first, Int(0)) * BLOCK_N, min(keys.begin + last * BLOCK_N, keys.end)};
  }

  // Where a split's partials are stored. From one split to the next, the partition or the sequence goes up,
  // so no two splits share a slot.
  CK_DEVICE Int slot(Int partition) const { return partition + sequence; }
};

struct Schedule {
  IndexArray kv_lengths;
  i64 sequences, q_len, capacity;
  Window<i64> window;
  i64 splits;  // 0 to balance the whole batch over `partitions`
  // The partitions of the whole batch or, if `splits` is set, of each sequence.
  WideDivisor partitions;
  i64 min_partition_tiles;
  WideDivisor even_splits;
  int may_be_even;  // whether `even_splits` is set

  // Every lane of the warp must call these two. first_in_partition returns the partition's first sequence. If
  // the partition is empty, it returns a sequence outside it.
  template <class Int>
  CK_DEVICE Span<Int> first_in_partition(int lane, Int partition) const {
    return splits ? with_own_partitions(divide(partition, partitions), partitions)
                  : search<Int>(lane, sequences - 1, partition);
  }
  template <class Int>
  CK_DEVICE Span<Int> of_sequence(int lane, Int sequence) const {
    return splits ? with_own_partitions(sequence, partitions) : search<Int>(lane, sequence, partitions.value);
  }

  // Moves to the next sequence. Returns false if there is none that could share a partition with this one.
  template <class Int>
  CK_DEVICE bool advance(Span<Int>& span) const {
    if (span.has_own_partitions || span.sequence + 1 == sequences) return false;
    Span<Int> next = measure(span.sequence + 1);
    next.start = span.end() + GAP_TILES, next.partition_tiles = span.partition_tiles;
    span = next;
    return true;
  }

  template <class Int>
  CK_DEVICE Span<Int> measure(Int sequence) const {
    const Int kv_len = Sequences{nullptr, kv_lengths, sequences, q_len, capacity}.at(sequence).kv_len;
    const Window<Int> sides = {Int(window.left), Int(window.right)};
    const Int begin = sides.keys(0, q_len, kv_len).begin;
    return {sequence, kv_len, {begin, max(sides.keys(q_len - 1, q_len, kv_len).end, begin)}};
  }

  template <class Int>
  CK_DEVICE Int partition_size(Int tiles, const WideDivisor& count) const {
    return max(divide<Int>(tiles + count.value - 1, count), Int(min_partition_tiles));
  }

  template <class Int>
  CK_DEVICE Span<Int> with_own_partitions(Int sequence, const WideDivisor& count) const {
    Span<Int> span = measure(sequence);
    span.partition_tiles = partition_size(span.tiles(), count);
    span.start = sequence * Int(count.value) * span.partition_tiles;
    span.has_own_partitions = true;
    return span;
  }

  // Returns the first sequence that reaches `partition`, or else sequence `last`. The warp takes prefix sums
  // of the tiles of 32 sequences at a time.
  template <class Int>
  CK_DEVICE Span<Int> search(int lane, Int last, Int partition) const {
    const Int count = sequences;
    const auto extent = [&](Int i) { return i < count ? measure(i).tiles() + GAP_TILES : 0; };
    Int total = 0, longest = 0;
#pragma unroll 1
    for (Int first = 0; first < count; first += 32) {
      const Int mine = extent(first + lane);
      total += mine, longest = max(longest, mine);
    }
    total = lanes_sum<32>(total);
    if (may_be_even && __all_sync(ALL_LANES, longest * count <= total + total / EVEN_TOLERANCE))
      return with_own_partitions(min(divide(partition, even_splits), last), even_splits);
    const Int partition_tiles = partition_size(total, partitions);

    for (Int first = 0, passed = 0;; first += 32) {
      const Int mine = extent(first + lane);
      Int end = mine;
      unrolled<5>([&](int step) {
        const Int before = __shfl_up_sync(ALL_LANES, end, 1 << step);
        end += lane >> step ? before : 0;
      });
      end += passed;
      const u32 found =
          __ballot_sync(ALL_LANES, first + lane >= last || end - GAP_TILES > partition * partition_tiles);
      if (found) {
        Span<Int> span = measure(first + __ffs(found) - 1);
        span.start = __shfl_sync(ALL_LANES, end - mine, __ffs(found) - 1),
        span.partition_tiles = partition_tiles;
        return span;
      }
      passed = __shfl_sync(ALL_LANES, end, 31);
    }
  }
};

}  // namespace ck::decode
