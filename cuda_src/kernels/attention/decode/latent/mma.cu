// The first kernel of flash-decoding for latent attention (see parts.cuh), by mma.sync in 99 KiB.
//
// Four warps share each tile of 16 keys. Each sums a quarter of the terms of Q K^T, and they add up their
// parts through shared memory. All then run the same softmax, and each keeps a quarter of the columns of O.
#include "kernels/attention/decode/latent/parts.cuh"

using namespace ck;
using namespace ck::decode;
using sm80::Major;

constexpr int WARPS = 4, KEYS = 16, STAGES = 3, COLUMNS = V_DIM / WARPS;
using Scores = Accumulator<KEYS, ROWS>;
using Stage = WideTile<KEYS>;

struct Params {
  LatentCall call;
};

struct Shared {
  WideTile<ROWS> q;
  Stage stages[STAGES];  // a separate V takes turns with K
  Columns<float> scores[WARPS][Scores::SIZE / 4][32];
  Span<int> spans[WARPS];
};

struct Worker {
  const LatentCall& call;
  Shared& shared;
  const Split& split;
  const int warp, lane;

  const Copier<KEYS> copier = {warp, lane};
  KeyWalk<KEYS> walk = {split.task, split.task.keys.begin + copier.my_row()};
  KeyPlace place;
  bool is_v_next = false;
  int filled = 0, taken = 0;  // the stages to fill and to take next

  CK_DEVICE void run() {
    Copier<ROWS>{warp, lane}.start_queries(shared.q, split.task);
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; ++i) fill_stage();
    WarpSoftmax<KEYS, ROWS> softmax = {split, 0, lane};
    Accumulator<COLUMNS, ROWS> out = {};
#pragma unroll 1
    for (int tile = 0; tile < split.tiles<KEYS>(); ++tile) {
      const int key = split.task.keys.begin + tile * KEYS;
      softmax.prepare(key);
      const Stage* stage = take_stage();
      Scores s = multiply_keys(*stage);
      const auto p = softmax.update(s, key, tile == 0);
      if (softmax.must_rescale) out.scale_rows(softmax.factor);
      if (!call.is_v_in_k) stage = take_stage();
      sm80::gemm<KEYS>(
          out, [&](int row, int) { return p[row / 16]; }, stage->as_b<Major::MN>(lane, 0, warp * COLUMNS));
    }
    ptx::cp_async_wait<0>();
    // This is a barrier too: all copies have landed and all reads are done, so the next split may start.
    const bool met_bad_page = __syncthreads_or(walk.met_bad_page);
    store_rows(call.results, out, softmax.finish(call.results, met_bad_page, warp == 0), warp * COLUMNS,
               lane);
  }

  CK_DEVICE void fill_stage() {
    if (!is_v_next) place = walk.next();
    const Heads& cache = is_v_next ? call.inputs.v : call.inputs.k;
    copier.start(shared.stages[filled], place.in(cache, split.task), cache.size);
    ptx::cp_async_commit();
    filled = filled + 1 == STAGES ? 0 : filled + 1;
    is_v_next = !is_v_next && !call.is_v_in_k;
  }

  CK_DEVICE const Stage* take_stage() {
    ptx::cp_async_wait<STAGES - 2>();
    __syncthreads();  // All of this stage has arrived. The one before and the parts of S have been read.
    fill_stage();
    const Stage* const stage = shared.stages + taken;
    taken = taken + 1 == STAGES ? 0 : taken + 1;
    return stage;
  }

  // Each warp takes 16 columns of every slab.
  CK_DEVICE Scores multiply_keys(const Stage& stage) const {
    const auto by_slab = [](auto operand) { return [=](int row, int k) { return operand(row, WARPS * k); }; };
    Scores s = {};
    sm80::gemm<QK_DIM / WARPS>(s, by_slab(shared.q.as_a<Major::K>(lane, 0, 16 * warp)),
                               by_slab(stage.as_b<Major::K>(lane, 0, 16 * warp)));
    unrolled<Scores::SIZE / 4>(
        [&](int i) { shared.scores[warp][i][lane] = {tabulate<4>([&](int e) { return s[4 * i + e]; })}; });
    __syncthreads();  // Every warp has stored its part of S.
    // All warps add in the same order, so they agree on P.
    unrolled<WARPS * Scores::SIZE / 4>([&](int j) {
      const int from = j % WARPS, i = j / WARPS;
      const Columns<float> part = shared.scores[from][i][lane];
      unrolled<4>([&](int e) { s[4 * i + e] = from ? s[4 * i + e] + part[e] : part[e]; });
    });
    return s;
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
    decode_latent_mma(const __grid_constant__ Params params) {
  ptx::pdl_launch_dependents();
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
  const int warp = warp_uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  for_each_split(params.call, lane, shared.spans[warp],
                 [&](const Split& split) { Worker{params.call, shared, split, warp, lane}.run(); });
}
