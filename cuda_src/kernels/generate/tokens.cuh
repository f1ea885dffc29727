// The two sets of tokens that a pass of sampling.cu can loop over. A RowShare is one thread's part of a row
// of logits. A Candidate is the one token that a thread holds once top-k has cut the row to a short list.
//
// Both have the method each(floor, visit), so a pass is written once for both. It calls
// visit(logits, largest, first) for each run of consecutive tokens, with their logits, the largest of those,
// and the index of the first token. It may skip a run whose logits are all below `floor`.
//
// All lanes of a warp call `visit` together, so it may use warp-wide instructions. A lane that has no tokens
// left passes logits of -inf.
#pragma once
#include "blocks/sampling.cuh"
#include "core/chunk.cuh"
#include "core/team.cuh"

namespace ck {

// The threads take the row's runs of RUN tokens in turn. With VECTORS, a run is read by vector loads, which
// requires that the logits and `seen` are contiguous and aligned, and that the width is a multiple of RUN.
template <class Element, bool VECTORS>
struct RowShare {
  static constexpr int RUN = 8, CHUNKS = RUN / PER_CHUNK<Element>;

  const u8* logits;
  i64 stride;  // in bytes
  u32 width;
  const u8* seen;  // a byte for each token, nonzero if it is to be penalised; null if none is
  float penalty;
  u32 rank, threads;           // this thread takes every `threads`-th run, from run number `rank`
  float ceiling = infinity();  // an upper bound on this thread's logits, which lets it skip a pass

  struct Run {
    Values<Chunk, CHUNKS> chunks;
    u64 marks;  // the run's bytes of `seen`
  };

  // Loads the run that starts at token `first`. Tokens past the row's end have a logit of -inf.
  CK_DEVICE Run load(u32 first) const {
    constexpr int N = PER_CHUNK<Element>;
    const Element absent = narrow<Element>(-infinity());
    Run run = {};
    if (VECTORS && first < width) {
      const u8* const at = logits + u64(first) * sizeof(Element);
      unrolled<CHUNKS>([&](int c) { run.chunks[c] = load_chunk(at + c * sizeof(Chunk)); });
      if (seen) run.marks = *reinterpret_cast<const u64*>(seen + first);
      return run;
    }
    unrolled<RUN>([&](int i) {
      const bool exists = !VECTORS && first + i < width;
      run.chunks[i / N].put(
          i % N, exists ? *reinterpret_cast<const Element*>(logits + (first + i) * stride) : absent);
      if (exists && seen) run.marks |= u64(seen[first + i]) << 8 * i;
    });
    return run;
  }

  // Returns the run's logits as floats, with the repetition penalty applied.
  CK_DEVICE Values<float, RUN> penalised(const Run& run) const {
    constexpr int N = PER_CHUNK<Element>;
    auto x = tabulate<RUN>([&](int i) { return widen(run.chunks[i / N].template get<Element>(i % N)); });
    if (run.marks) {
      unrolled<RUN>([&](int i) {
        if (u8(run.marks >> 8 * i)) x[i] = penalise(x[i], penalty);
      });
    }
    return x;
  }

  // A thread keeps up to LOADS 16-byte loads in flight. A pass whose `visit` needs many registers asks for
  // fewer.
  template <int LOADS, class Visit>
  CK_DEVICE void each(float floor, Visit visit) const {
    constexpr int IN_FLIGHT = VECTORS && LOADS > CHUNKS ? LOADS / CHUNKS : 1;
    const bool has_any = ceiling >= floor;
    if (!__any_sync(ALL_LANES, has_any)) return;
    const u32 step = threads * RUN, lane_offset = rank % 32 * RUN;
    for (u32 first = rank * RUN; first - lane_offset < width;) {
      auto runs = tabulate<IN_FLIGHT>([&](int i) { return load(has_any ? first + i * step : width); });
      // Unrolling this loop would copy the code of `visit`, and fetching instructions is a large part of so
      // short a kernel's time. Registers cannot be indexed at run time, so each turn takes runs[0] and then
      // moves the other runs up.
#pragma unroll 1
      for (int turn = 0; turn < IN_FLIGHT && first - lane_offset < width; ++turn, first += step) {
        const auto x = penalised(runs[0]);
        float largest = x[0];
        unrolled<RUN - 1>([&](int i) { largest = ptx::max_or_nan(largest, x[i + 1]); });
        if (!__all_sync(ALL_LANES, largest < floor)) visit(x, largest, first);
        unrolled<IN_FLIGHT - 1>([&](int i) { runs[i] = runs[i + 1]; });
      }
    }
  }
};

struct Candidate {
  float logit;
  u32 token;

  template <int LOADS, class Visit>
  CK_DEVICE void each(float floor, Visit visit) const {
    if (__any_sync(ALL_LANES, logit >= floor)) visit(Values<float, 1>{logit}, logit, token);
  }
};

}  // namespace ck
