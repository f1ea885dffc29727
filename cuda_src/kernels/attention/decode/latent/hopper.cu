// The first kernel of flash-decoding for latent attention (see parts.cuh), on Hopper.
//
// A CTA takes 64 rows, and K/V tiles of 64 keys. Its O fills half of an SM's registers, so each of four
// warpgroups has a role of its own:
//
//   producer           copies the tiles
//   QK warpgroup       S = Q K^T, and the softmax, which leaves P in shared memory
//   two PV warpgroups  O += P V, for half of the columns each
//
// Q and two tiles fill shared memory. So that a load still has time, the left and the right columns of a tile
// are filled, used and released separately. A separate V takes turns with K, and so always has the second
// stage.
#include "kernels/attention/decode/latent/parts.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

using namespace ck;
using namespace ck::decode;
using namespace ck::sm90;

constexpr int KEYS = 64, STAGES = 2, PV_GROUPS = 2, LEFT_COLUMNS = V_DIM / 2;
constexpr int PRODUCER_REGISTERS = 56, QK_REGISTERS = 104, PV_REGISTERS = 176;
static_assert(ROWS == KEYS);

struct Params {
  TensorMap k, v;  // their boxes have one producer warp's rows
  int has_maps;
  LatentCall call;
};

template <int SIDE>
using Side = Tile<KEYS, SIDE == 0 ? LEFT_COLUMNS : QK_DIM - LEFT_COLUMNS>;

struct alignas(1024) Buffer : WideTile<KEYS> {
  template <int SIDE>
  CK_DEVICE Side<SIDE>& side() {
    return *reinterpret_cast<Side<SIDE>*>(bytes + SIDE * sizeof(Side<0>));
  }
};

struct Barriers {
  MBarrier full, empty;
};

// What the PV warpgroups do besides adding P V.
enum Orders : u32 { RESCALE = 1, STORE = 2, EXIT = 4 };

struct Shared {
  Buffer q, kv[STAGES];
  // Each thread of the QK warpgroup hands its fragments of P to the same thread of each PV warpgroup. With
  // them go:
  Columns<u32> p[KEYS / 16][WARPGROUP_THREADS];
  u32 orders[4];            // for each warp
  float factor[ROWS];       // under RESCALE
  RowTarget targets[ROWS];  // under STORE

  alignas(4) u8 met_bad_page[STAGES][4];  // by each warp of the producer
  Span<int> producer_spans[4], qk_spans[4];
  Barriers p_barriers, kv_barriers[STAGES][2];
  MBarrier product_started;  // of Q K^T, for each tile that a PV warpgroup waits for
};
static_assert(sizeof(Shared) <= MAX_SHARED_BYTES);

// Arrives for a warp, once all its lanes have finished with a buffer.
CK_DEVICE void arrive_as_warp(MBarrier& barrier, int lane) {
  __syncwarp();
  barrier.arrive(RELEASING_LANES > 1 || lane == 0);
}

// Each warp copies 16 keys of every tile: by TMA if all exist and lie in one page, and otherwise by cp.async.
struct Producer {
  const Params& params;
  Shared& shared;
  const Copier<KEYS> copier;

  const DecodeInputs& inputs = params.call.inputs;
  const int warp = copier.warp, lane = copier.lane;
  Cursor<STAGES> next_stage;

  CK_DEVICE void run() {
    if (params.has_maps && lane == 0) prefetch_map(params.k);
    for_each_split(params.call, lane, shared.producer_spans[warp], [&](const Split& split) {
      KeyWalk<KEYS> walk = {split.task, split.task.keys.begin + copier.my_row()};
#pragma unroll 1
      for (int tile = 0; tile < split.tiles<KEYS>(); ++tile) {
        const KeyPlace place = walk.next();
        // The offset would start again from 0 in a new page.
        const bool is_box =
            params.has_maps && __all_sync(ALL_LANES, place.exists && place.offset >= lane % copier.WARP_ROWS);
        const bool is_bad = __any_sync(ALL_LANES, walk.met_bad_page);
#pragma unroll 1
        for (int is_v = 0; is_v < 2 - params.call.is_v_in_k; ++is_v) {
          const auto at = next_stage++;
          shared.kv_barriers[at.stage()][0].empty.wait(at.phase() ^ 1);
          if (lane == 0) shared.met_bad_page[at.stage()][warp] = is_bad;
          if (is_box) {
            load_box(at, is_v ? params.v : params.k,
                     {warp_uniform(place.offset), split.task.kv_head, warp_uniform(place.page)});
          } else {
            const Heads& cache = is_v ? inputs.v : inputs.k;
            copy_rows(at, place.in(cache, split.task), cache.size);
          }
        }
      }
    });
  }

  // In these two, the left side has been acquired.
  CK_DEVICE void load_box(Cursor<STAGES> at, const TensorMap& map, Origin from) const {
    for_each_index<2>([&]<int SIDE>() {
      Barriers& barriers = shared.kv_barriers[at.stage()][SIDE];
      if (SIDE) barriers.empty.wait(at.phase() ^ 1);
      __syncwarp();  // Another lane may have written the flag that this arrival publishes.
      if (elect_one()) {
        barriers.full.arrive_expecting(sizeof(Side<SIDE>) / 4);
        load_tile(shared.kv[at.stage()].side<SIDE>(), map, from, barriers.full, Evict::NORMAL,
                  SIDE * LEFT_COLUMNS, warp * copier.WARP_ROWS);
      } else if (RELEASING_LANES > 1) {
        barriers.full.arrive();
      }
    });
  }

  CK_DEVICE void copy_rows(Cursor<STAGES> at, const u8* my_row, int size) const {
    Barriers(&barriers)[2] = shared.kv_barriers[at.stage()];
    for_each_index<2>([&]<int SIDE>() {
      if (SIDE) barriers[SIDE].empty.wait(at.phase() ^ 1);
      copier.start<Side<SIDE>::SLABS>(shared.kv[at.stage()], my_row, size, SIDE * Side<0>::SLABS);
      ptx::cp_async_commit();
    });
    for_each_index<2>([&]<int SIDE>() {
      ptx::cp_async_wait<1 - SIDE>();
      fence_for_tma();  // wgmma reads through the async proxy too
      arrive_as_warp(barriers[SIDE].full, lane);
    });
  }
};

struct QkWarpgroup {
  const LatentCall& call;
  Shared& shared;
  const int warp, lane;

  Cursor<STAGES> next_stage;
  Cursor<1> p_at;

  CK_DEVICE void run() {
    for_each_split(call, lane, shared.qk_spans[warp], [&](const Split& split) { take(split); });
    acquire_p();
    publish(EXIT);
  }

  CK_DEVICE void take(const Split& split) {
    load_queries(split.task);
    WarpSoftmax<KEYS, 16> softmax = {split, 16 * warp, lane};
    const int tiles = warp_uniform(split.tiles<KEYS>()), my_row = 16 * warp + lane / 4;
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const bool is_last = tile + 1 == tiles;
      const int key = split.task.keys.begin + tile * KEYS;
      const auto at = next_stage++;
      softmax.prepare(key);
      Accumulator<KEYS> s;
      start_product(s, at);
      if (tile > 0 && call.is_v_in_k) arrive_as_warp(shared.product_started, lane);
      acquire_p();
      wgmma_wait<0>(s);
      // The producer's flags only rise within a split, so the last tile's say it all.
      const bool met_bad_page = is_last && *reinterpret_cast<const u32*>(shared.met_bad_page[at.stage()]);
      if (!call.is_v_in_k) {
        unrolled<2>([&](int side) { arrive_as_warp(shared.kv_barriers[at.stage()][side].empty, lane); });
        next_stage++;
      }

      const auto p = softmax.update(s, key, tile == 0);
      unrolled<KEYS / 16>([&](int k) { shared.p[k][32 * warp + lane] = {p[k].pairs}; });
      if (softmax.must_rescale && lane % 4 == 0)
        unrolled<2>([&](int r) { shared.factor[my_row + 8 * r] = softmax.factor[r]; });
      if (is_last) {
        const auto targets = softmax.finish(call.results, met_bad_page, true);
        if (lane % 4 == 0) unrolled<2>([&](int r) { shared.targets[my_row + 8 * r] = targets[r]; });
      }
      publish(softmax.must_rescale * RESCALE | is_last * STORE);
    }
  }

  CK_DEVICE void load_queries(const PartialTask<int>& task) const {
    ptx::named_barrier(1, WARPGROUP_THREADS);  // All warps have finished with the last Q.
    // The lane is read anew, or else the addresses would be computed early, and hold registers throughout.
    Copier<ROWS>{warp, ptx::fresh_thread_index() & 31}.start_queries(shared.q, task);
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
    fence_for_tma();                           // wgmma reads through the async proxy too
    ptx::named_barrier(1, WARPGROUP_THREADS);  // All of this one has arrived.
  }

  // Starts S = Q K^T, each side as soon as it has arrived.
  CK_DEVICE void start_product(Accumulator<KEYS>& s, Cursor<STAGES> at) const {
    const u32 q = descriptor(shared.q.side<0>()),
              k = warp_uniform(descriptor(shared.kv[at.stage()].side<0>()));
    for_each_index<2>([&]<int SIDE>() {
      shared.kv_barriers[at.stage()][SIDE].full.wait(at.phase());
      wgmma_fence();
      unrolled<Side<SIDE>::COLUMNS / 16>([&](int step) {
        const int offset = (SIDE * sizeof(Side<0>) + step / 4 * Side<0>::SLAB_BYTES + step % 4 * 32) / 16;
        Wgmma<KEYS>::from_shared<Element>(s.values, q + offset, k + offset, SIDE || step);
      });
      wgmma_commit();
    });
  }

  CK_DEVICE void acquire_p() { shared.p_barriers.empty.wait(p_at++.phase() ^ 1); }

  CK_DEVICE void publish(u32 orders) const {
    if (lane == 0) shared.orders[warp] = orders;
    arrive_as_warp(shared.p_barriers.full, lane);
  }
};

// A PV warpgroup has few registers to spare, so it knows nothing of the schedule and does what the QK
// warpgroup says.
struct PvWarpgroup {
  // Its columns on each side. A wider wgmma would need more registers than a thread starts with, which ptxas
  // refuses.
  static constexpr int N = LEFT_COLUMNS / PV_GROUPS;

  const LatentCall& call;
  Shared& shared;
  const int half, warp, lane;

  const int my_row = 16 * warp + lane / 4;
  Cursor<STAGES> next_stage;
  Cursor<1> p_at, product_at;

  CK_DEVICE void run() {
    while (true) {
      Accumulator<N> out[2] = {};
#pragma unroll 1
      for (bool is_last = false; !is_last;) {
        if (!call.is_v_in_k) next_stage++;
        const auto at = next_stage++;
        const u32 v = warp_uniform(descriptor(shared.kv[at.stage()].side<0>()) +
                                   half * (KEYS * N * sizeof(Element) / 16));
        shared.p_barriers.full.wait(p_at++.phase());
        const u32 orders = shared.orders[warp];
        const auto p = tabulate<KEYS / 16>([&](int k) { return shared.p[k][32 * warp + lane]; });
        // The votes tell the compiler that the warp stays together.
        if (__any_sync(ALL_LANES, orders & EXIT)) return;
        if (__any_sync(ALL_LANES, orders & RESCALE)) {
          const float factor[] = {shared.factor[my_row], shared.factor[my_row + 8]};
          unrolled<2>([&](int side) { out[side].scale_rows(factor); });
        }
        is_last = __any_sync(ALL_LANES, orders & STORE);
        add_product(out, p, at, v, is_last);
      }
      const auto targets = tabulate<2>([&](int r) { return shared.targets[my_row + 8 * r]; });
      arrive_as_warp(shared.p_barriers.empty, lane);
      for_each_index<2>([&]<int SIDE>() {
        store_rows(call.results, out[SIDE], targets, SIDE * LEFT_COLUMNS + half * N, lane);
      });
    }
  }

  CK_DEVICE void add_product(Accumulator<N> (&out)[2], const Values<Columns<u32>, KEYS / 16>& p,
                             Cursor<STAGES> at, u32 v, bool is_last) {
    Barriers(&barriers)[2] = shared.kv_barriers[at.stage()];
    // If V is in K, the QK warpgroup has seen it arrive.
    if (!call.is_v_in_k) unrolled<2>([&](int side) { barriers[side].full.wait(at.phase()); });
    unrolled<2>([&](int side) { out[side].pin(); });
    const auto start = [&](int side) {
      wgmma_fence();
      unrolled<KEYS / 16>([&](int k) {
        const int bytes = side * sizeof(Side<0>) + 16 * k * SLAB_ROW_BYTES;
        Wgmma<N>::from_registers<Element>(out[side].values, p[k].items, v + bytes / 16, true);
      });
      wgmma_commit();
    };
    start(0);
    if (!is_last) arrive_as_warp(shared.p_barriers.empty, lane);
    wgmma_wait<0>(out[0]);
    arrive_as_warp(barriers[0].empty, lane);
    // The right side goes behind the next Q K^T, so the tensor cores have work during its softmax. A separate
    // V has only one stage, and cannot be held that long.
    if (!is_last && call.is_v_in_k) shared.product_started.wait(product_at++.phase());
    start(1);
    unrolled<2>([&](int side) { wgmma_wait<0>(out[side]); });
    arrive_as_warp(barriers[1].empty, lane);
  }
};

extern "C" __global__ void __launch_bounds__((2 + PV_GROUPS) * WARPGROUP_THREADS, 1)
    decode_latent_hopper(const __grid_constant__ Params params) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  ptx::pdl_launch_dependents();
  if (threadIdx.x == 0) {
    constexpr int GROUP = 4 * RELEASING_LANES;  // the arrivals of a warpgroup
    shared.p_barriers.full.init(GROUP), shared.p_barriers.empty.init(PV_GROUPS * GROUP);
    unrolled<2 * STAGES>([&](int i) {
      Barriers& barriers = shared.kv_barriers[i / 2][i % 2];
      barriers.full.init(GROUP);
      // The PV warpgroups release a stage that holds V. They have had its P by then, so the QK warpgroup is
      // done with it too.
      barriers.empty.init(params.call.is_v_in_k || i / 2 == 1 ? PV_GROUPS * GROUP : GROUP);
    });
    shared.product_started.init(GROUP);
    fence_barrier_init();
  }
  __syncthreads();  // The barriers are initialised.

  const int group = warp_uniform(threadIdx.x / WARPGROUP_THREADS);
  // Each role reads these for itself. Computed here, they would be spilled.
  const auto warp = [] { return warp_uniform(ptx::fresh_thread_index() / 32 & 3); };
  const auto lane = [] { return ptx::fresh_thread_index() & 31; };
  if (group == 0) {
    shrink_registers<PRODUCER_REGISTERS>();
    Producer{params, shared, {warp(), lane()}}.run();
  } else if (group == 1) {
    shrink_registers<QK_REGISTERS>();
    QkWarpgroup{params.call, shared, warp(), lane()}.run();
  } else {
    grow_registers<PV_REGISTERS>();
    PvWarpgroup{params.call, shared, group - 2, warp(), lane()}.run();
  }
}
