// The tokens that a thread looks at in one pass of sampling: its share of a row, or one token of a short
// list.
//
// Both have `each(floor, visit)`, which calls visit(logits, largest, first) for runs of neighbouring tokens
// that start at the token `first`. It may skip runs whose largest logit is below `floor`. All lanes of a warp
// make each call together, and a lane with nothing to show passes -inf.
#pragma once
#include "core/chunk.cuh"
#include "core/team.cuh"

namespace ck {

// With VECTORS, the row is contiguous and made of whole, aligned runs, and so is its line of `seen`.
template <class Element, bool VECTORS>
struct RowShare {
  static constexpr int RUN = 8, CHUNKS = RUN / PER_CHUNK<Element>;

  const u8* logits;
  i64 stride;  // in bytes
  u32 width;
  const u8* seen;  // null if there is no penalty to apply
  float penalty;
  u32 rank, threads;           // this thread takes every `threads`-th run, from run number `rank`
  float ceiling = infinity();  // no logit of this thread's is larger

  struct Run {
    Values<Chunk, CHUNKS> chunks;
    u64 marks;  // a byte of `seen` for each token
  };

  // Tokens past the row's end have a logit of -inf.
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

  // The repetition penalty is that of Keskar et al., "CTRL", 2019, with transformers' rule for negative
  // logits.
  CK_DEVICE Values<float, RUN> penalised(const Run& run) const {
    constexpr int N = PER_CHUNK<Element>;
    auto x = tabulate<RUN>([&](int i) { return widen(run.chunks[i / N].template get<Element>(i % N)); });
    if (run.marks) {
      unrolled<RUN>([&](int i) {
        if (u8(run.marks >> 8 * i)) x[i] = x[i] < 0 ? x[i] * penalty : x[i] / penalty;
      });
    }
    return x;
  }

  // A thread loads up to LOADS chunks at once. A pass with more arithmetic has registers for fewer.
  template <int LOADS, class Visit>
  CK_DEVICE void each(float floor, Visit visit) const {
    constexpr int IN_FLIGHT = VECTORS && LOADS > CHUNKS ? LOADS / CHUNKS : 1;
    const bool has_any = ceiling >= floor;
    if (!__any_sync(ALL_LANES, has_any)) return;
    const u32 step = threads * RUN, lane_offset = rank % 32 * RUN;
    for (u32 first = rank * RUN; first - lane_offset < width;) {
      auto runs = tabulate<IN_FLIGHT>([&](int i) { return load(has_any ? first + i * step : width); });
      // The runs move up a queue, so that the code of `visit` exists once. A short kernel pays for every line
      // of instructions that it fetches.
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
