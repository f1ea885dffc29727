// dQ = scale * dS K on Hopper (SM90), from the dS that the pass for dK has stored. It is one GEMM, where a
// pass of backward.cu would need three, since it computes S and dP again.
//
// The kernel is persistent and uses warp specialisation. One producer thread loads dS and K by TMA, and each
// of two consumer warpgroups sums dQ for 64 queries of a work tile.
#include "kernels/attention/hopper/backward/stored_ds.cuh"
#include "kernels/attention/hopper/work_queue.cuh"
#include "kernels/attention/tiled/backward/pass.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

using namespace ck;
using namespace ck::attention;
using namespace ck::sm80;
using namespace ck::sm90;

struct Config {
  using Element = CK_ELEMENT;
  static constexpr int DIM = CK_DIM, BLOCK_N = CK_BLOCK_N;
  static constexpr int CONSUMERS = 2, CONSUMER_WARPS = 4 * CONSUMERS, BLOCK_M = StoredDs::QUERIES * CONSUMERS;
  static constexpr int THREADS = WARPGROUP_THREADS * (1 + CONSUMERS);
  static constexpr bool ROWS_ARE_KEYS = false, FROM_START = false, MASKED = false;
  static_assert(BLOCK_N == SLAB_COLUMNS, "wgmma_async_slab sums over that many keys");
};

struct Params {
  TensorMap k, ds;  // the batch axis of `ds` counts panels
  StoredDs stored_ds;
  u32* counter;  // see Schedule::next
  Pass pass;
};

struct Stage {
  Tile<Config::BLOCK_N, Config::DIM> k;
  Tile<Config::BLOCK_N, StoredDs::QUERIES> ds[Config::CONSUMERS];
};
constexpr int STAGES = (MAX_SHARED_BYTES - 1024) / sizeof(Stage);

struct Shared {
  Stage stages[STAGES];
  WorkQueue work_queue;
  Pipeline<STAGES> pipeline;
};
static_assert(sizeof(Shared) <= MAX_SHARED_BYTES);

// The schedule ends the column tiles at the window's edge. This moves them to where the panels cut the keys.
CK_DEVICE void align_to_panels(WorkTile& work, const Window<int>& window) {
  constexpr int N = Config::BLOCK_N;
  work.column_end = work.kv_len - (work.kv_len - max(work.column_end, 1)) / N * N;
  const int begin = work.visible_columns<Config>(work.first_row, window).begin;
  work.column_tiles = max(tiles_of(work.column_end - begin, N), 1);
}

CK_DEVICE void produce(const Params& params, Shared& shared) {
  const Constants& constants = params.pass.constants;
  Cursor<STAGES> at;
  u32 index = blockIdx.x;
  for (WorkQueue::Position work_at;; work_at++) {
    WorkTile work =
        constants.schedule.take<Config>(index, params.counter, params.pass.sequences, constants.window);
    if (work.column_tiles == 0) return shared.work_queue.announce(work_at, work);
    align_to_panels(work, constants.window);
    shared.work_queue.announce(work_at, work);
    const int kv_head = constants.group.quotient(work.head);
#pragma unroll 1
    for (int left = work.column_tiles, key = work.column_end - Config::BLOCK_N; left > 0;
         --left, key -= Config::BLOCK_N, at++) {
      if (left == 1) index = constants.schedule.next(index, params.counter);
      Stage& stage = shared.stages[at.stage()];
      MBarrier& done = shared.pipeline.acquire_for<Stage>(at);
      const int row = u32(key - work.kv_len) % StoredDs::KEYS;
      unrolled<Config::CONSUMERS>([&](int consumer) {
        // NO_PANEL is out of bounds, so TMA fills in zeros for it.
        const int panel = params.stored_ds.panel(work, work.head, key, work.first_row + 64 * consumer);
        load_tile(stage.ds[consumer], params.ds, {row, 0, panel}, done, Evict::FIRST);
      });
      load_tile(stage.k, params.k, {key, kv_head, work.kv_coordinate}, done, Evict::LAST);
    }
  }
}

// `warp` counts from the first consumer warp.
CK_DEVICE void consume(const Params& params, Shared& shared, int warp, int lane) {
  using Element = Config::Element;
  const Pass& pass = params.pass;
  Cursor<STAGES> at;
  shared.work_queue.follow<true>([&](const WorkTile& work) {
    const int warp_row = work.first_row + 16 * warp, tiles = warp_uniform(work.column_tiles);
    const float* const lse_at =
        pass.scratch.lse +
        pass.scratch.index(work.head, pass.scratch_origin<Config>(work) + warp_row + lane / 4);
    const float lse[2] = {__ldg(lse_at), __ldg(lse_at + 8)};

    Accumulator<Config::DIM> dq;
    const auto issue = [&](bool accumulates) {
      const Stage& stage = shared.stages[at.stage()];
      shared.pipeline.wait(at);
      wgmma_async_slab<Element, true, true>(dq, descriptor(stage.ds[warp / 4]), descriptor(stage.k),
                                            accumulates);
      return at++;
    };
    Cursor<STAGES> in_use = issue(false);
#pragma unroll 1
    for (int tile = 1; tile < tiles; ++tile) {
      const Cursor<STAGES> issued = issue(true);
      wgmma_wait_group<1>();
      shared.pipeline.release(in_use, lane);
      in_use = issued;
    }
    wgmma_wait<0>(dq);
    shared.pipeline.release(in_use, lane);

    float scale = pass.gradient_scale;
    if (is_same<Element, float16>) scale /= pass.scratch.ds_scale(work.sequence, work.head);
    pass.finish_queries<Config>(dq, lse, work, warp_row, lane);
    store_rows<Element>(dq, scale, pass.qk_gradient, {warp_row, work.head, work.q_coordinate}, work.q_len,
                        lane);
  });
}

extern "C" __global__ void __launch_bounds__(Config::THREADS, 1)
    attention_hopper_backward_dq(const __grid_constant__ Params params) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = warp_uniform(threadIdx.x / 32);

  if (threadIdx.x == 0) {
    prefetch_map(params.k), prefetch_map(params.ds);
    shared.pipeline.init(Config::CONSUMER_WARPS), shared.work_queue.pipeline.init(Config::CONSUMER_WARPS);
    fence_barrier_init();
  }
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  __syncthreads();  // the mbarriers must be initialised before any thread uses them

  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0 && elect_one()) produce(params, shared);
  } else {
    grow_registers<232>();
    consume(params, shared, warp - 4, threadIdx.x % 32);
  }
}
