// Where decoding writes: the outputs, and the slots that hold the partials of sequences with several splits.
#pragma once
#include "blocks/attention_partial.cuh"

namespace ck::decode {

using namespace attention;

template <class Real>
struct Results {
  void* out;                         // (sequences, q_len, heads, size)
  Real* lse;                         // (sequences, heads, q_len), or null
  Sinks sinks;                       // its data is null if there are none
  Columns<Real>* slot_columns;       // (slots, q_len, heads, parts)
  SoftmaxState<Real>* slot_softmax;  // (slots, q_len, heads)
  i64 q_len, heads, size;
  // A row has this many parts of PARTIAL_COLUMNS columns. A row with no columns still has one, for the LSE.
  i64 parts;
  DType dtype;
};

// The coordinates of one part of one row, in the output or in a slot.
template <class Real, class Int>
struct ResultPart {
  const Results<Real>& results;
  Int query, head, part;

  const Int q_len = results.q_len, heads = results.heads;

  CK_DEVICE Int row_in(Int outer) const { return (outer * q_len + query) * heads + head; }
  CK_DEVICE Int part_in(Int slot) const { return row_in(slot) * Int(results.parts) + part; }

  CK_DEVICE void store_partial(Int slot, const Partial<Real>& partial) const {
    results.slot_columns[part_in(slot)] = partial.columns;
    if (part == 0) results.slot_softmax[row_in(slot)] = partial.softmax;
  }

  template <class T>
  CK_DEVICE T* in_output(Int sequence) const {
    return static_cast<T*>(results.out) + i64(row_in(sequence)) * Int(results.size) + part * PARTIAL_COLUMNS;
  }

  // Normalises the part and stores it in the output. A dry run stores nothing.
  CK_DEVICE void finish(Int sequence, Partial<Real> total, bool is_dry_run = false) const {
    if (results.sinks.data) {
      const Real factor = add_sink(total.softmax);
      unrolled<PARTIAL_COLUMNS>([&](int c) { total.columns[c] *= factor; });
    }
    const auto values =
        tabulate<PARTIAL_COLUMNS>([&](int c) { return total.softmax.normalise(total.columns[c]); });
    const Int column = part * PARTIAL_COLUMNS, size = results.size;
    with_float<Real>(results.dtype, [&]<class T>(T) {
      T* const to = in_output<T>(sequence);
      unrolled<PARTIAL_COLUMNS>([&](int c) {
        if (column + c < size && !is_dry_run) to[c] = narrow<T>(values[c]);
      });
    });
    store_lse(sequence, total.softmax, is_dry_run);
  }

  // For a thread that has many parts of a row, this being the first. Returns the row's factor for
  // normalised_pair().
  CK_DEVICE Real finish_row(Int sequence, SoftmaxState<Real> softmax, bool is_dry_run = false) const {
    const Real factor = results.sinks.data ? add_sink(softmax) : 1;
    store_lse(sequence, softmax, is_dry_run);
    return softmax.normalise(factor);
  }

  // A row is finished once, however its keys were split, so this is where its sink joins. Returns what O must
  // be multiplied by.
  CK_DEVICE Real add_sink(SoftmaxState<Real>& softmax) const {
    const Real sink = results.sinks.template of<Real>(head), factor = softmax.raise(sink);
    softmax.sum += softmax.clamped_weight(sink);
    return factor;
  }

  CK_DEVICE void store_lse(Int sequence, const SoftmaxState<Real>& softmax, bool is_dry_run) const {
    if (results.lse && part == 0 && !is_dry_run)
      results.lse[(sequence * heads + head) * q_len + query] = softmax.log_sum_exp();
  }
};

// Two columns of a 16-bit output. A factor of 0 gives zeros, even for NaN.
template <class T>
CK_DEVICE u32 normalised_pair(float first, float second, float factor) {
  return narrow_pair<T>(first * factor, second * factor) & (factor == 0 ? 0 : ~0u);
}

}  // namespace ck::decode
