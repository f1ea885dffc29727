// Weight-only GEMM for SM90: D = X W^T + bias, where X is M x K in 16 bits, and W is N x K in 4 or 8.
//
//   for each work tile (n, m, range of K) of this CTA:
//     for each group g of the range: total += scale[n, g] * ((W[n, g] - zero[n, g]) X[m, g]^T)
//
// Only wgmma's operand A can come from registers, so this computes D^T = W X^T, as vLLM's Machete does. The
// schedule's M is therefore the weight's N. The roles are those of ../hopper.cu. TMA's rows of 128 bytes
// hold more of K for W than for X, so each has a pipeline and a producer warp of its own. wgmma reads X in
// its natural order, so each lane picks the weights of its fragments out of their rows.
#include "kernels/gemm/schedule.cuh"
#include "kernels/gemm/weight_only/result.cuh"
#include "kernels/gemm/weight_only/scales.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

using namespace ck;
using namespace ck::gemm;
using namespace ck::sm90;
using namespace ck::weight_only;

struct Transposed {
  static constexpr int BLOCK_M = 128, BLOCK_N = CK_BLOCK_M;
};
constexpr int BLOCK_M = Transposed::BLOCK_N, BLOCK_N = Transposed::BLOCK_M;
constexpr int CONSUMER_WARPS = BLOCK_N / 16, THREADS = WARPGROUP_THREADS + 32 * CONSUMER_WARPS;
// The schedule counts stages of weights, each of which has PER_BYTE stages of X.
constexpr int X_K = 128, BLOCK_K = PER_BYTE * X_K;
constexpr int CHUNK_K = 32;  // what is widened between two batches of wgmmas
constexpr int PREFETCHED_GROUPS = 16;

using WeightTile = Tile<BLOCK_N, SLAB_COLUMNS>;
using XTile = Tile<BLOCK_M, X_K>;
constexpr int X_STAGES = CK_X_STAGES, WEIGHT_STAGES = CK_WEIGHT_STAGES;

struct Params {
  TensorMap x, weights;
  Schedule schedule;
  Scales scales;
  Result result;
  u32 x_stage_bytes;  // less than an XTile if M is short; the other rows reach only results that are not stored
};

struct Shared {
  WeightTile weights[WEIGHT_STAGES];
  XTile x[X_STAGES];
  Pipeline<WEIGHT_STAGES> weight_pipeline;
  Pipeline<X_STAGES> x_pipeline;
};
static_assert(sizeof(Shared) <= MAX_SHARED_BYTES);

// Calls use(work tile, its first k, its stages of weights) for each work tile of this CTA.
template <class Use>
CK_DEVICE void for_each_work_tile(const Schedule& schedule, Use use) {
  schedule.for_each([&](u32 index) {
    const WorkTile work = schedule.work_tile<Transposed>(index);
    // This waits for the mbarriers to be initialised and for the previous kernel, after the arithmetic above.
    if (index == schedule.first_index()) cluster_wait<THREADS>(), ptx::pdl_wait();
    use(work, schedule.first_k_tile(index, work.split) * BLOCK_K, schedule.k_tiles_of(index));
  });
}

CK_DEVICE void produce_weights(const Params& params, Shared& shared) {
  Cursor<WEIGHT_STAGES> next;  // Only the elected lane advances this, and the same lane is always elected.
  const Evict policy = params.result.m <= BLOCK_M ? Evict::FIRST : Evict::NORMAL;
  for_each_work_tile(params.schedule, [&](const WorkTile& work, int first_k, int k_tiles) {
    if (elect_one()) {
#pragma unroll 1
      for (int i = 0; i < k_tiles; ++i, next++) {
        MBarrier& done = shared.weight_pipeline.acquire_for<WeightTile>(next);
        const int column = first_k / PER_BYTE / 2 + i * SLAB_COLUMNS;  // The tensor map has 16-bit elements.
        load_tile(shared.weights[next.stage()], params.weights, {work.m}, done, policy, column);
      }
    }
    __syncwarp();
  });
}

// The two CTAs of a cluster have the same rows of X, so each loads half of them and multicasts them to both.
CK_DEVICE void produce_x(const Params& params, Shared& shared) {
  Cursor<X_STAGES> next;
  for_each_work_tile(params.schedule, [&](const WorkTile& work, int first_k, int k_tiles) {
    if (elect_one()) {
#pragma unroll 1
      for (int k = first_k; k < first_k + k_tiles * BLOCK_K; k += X_K, next++) {
        shared.x_pipeline.acquire(next);
        MBarrier& done = shared.x_pipeline.expect(next, params.x_stage_bytes);
        XTile& tile = shared.x[next.stage()];
        cluster_size() == 2 ? load_tile_multicast(tile, params.x, {work.n}, done, Evict::NORMAL, k)
                            : load_tile(tile, params.x, {work.n}, done, Evict::NORMAL, k);
      }
    }
    __syncwarp();
  });
  // The other CTA's consumers arrive on this CTA's barriers, so it must not exit before they have.
  if (cluster_size() == 2 && elect_one()) shared.x_pipeline.drain(next);
}

// What a lane reads of one row for one chunk: all four words of int4, or its own eight bytes of another format.
using Words = Values<u32, 2 * PER_BYTE>;

CK_DEVICE Words load_words(const WeightTile& tile, int row, int chunk, int lane) {
  const auto at = [&](int byte) { return tile.bytes + (row * SLAB_ROW_BYTES + row % 8 * 16 ^ byte); };
  if constexpr (FORMAT == Format::int4) {
    const auto words = bit_cast<Values<u32, 4>>(uint4(*reinterpret_cast<const uint4*>(at(16 * chunk))));
    return tabulate<Words::size>([&](int i) { return words[i]; });
  } else {
    return tabulate<Words::size>([&](int i) {
      const u16* const pairs = reinterpret_cast<const u16*>(at(32 * chunk + 16 * i)) + lane % 4;
      return __byte_perm(pairs[0], pairs[4], 0x5410);
    });
  }
}

// The lane's pair from each 8 columns of the chunk.
CK_DEVICE Values<u32, 4> widen_words(const Words& words, int lane, Zero zero) {
  return tabulate<4>([&](int i) {
    if constexpr (FORMAT == Format::int4) return widen_nibbles_of_byte(words[i], lane % 4, zero);
    return widen_bytes(words[i / 2], zero)[i % 2];
  });
}

CK_DEVICE void consume(const Params& params, Shared& shared, int warp, int lane) {
  // A lane's two rows are neighbours, so that it can store pairs. Half of the lanes take them in reverse
  // order, so that the rows that are read together have different swizzles, and meet no bank conflicts.
  const bool is_reversed = lane >= 16;
  const int even_row = 16 * warp + lane / 4 * 2;
  const Values<int, 2> rows = {even_row + is_reversed, even_row + !is_reversed};
  Cursor<WEIGHT_STAGES> next_weights;
  Cursor<X_STAGES> next_x;
#if CK_PING_PONG
  const PingPong<2> turns = [&] { PingPong<2> t(0); t.group = warp / 4; return t; }();
  bool is_first = true;
#endif

  for_each_work_tile(params.schedule, [&](const WorkTile& work, int first_k, int k_tiles) {
    ptx::pdl_launch_dependents();
#if CK_PING_PONG
    if (is_first && warp >= 4) turns.pass();
    is_first = false;
#endif
    GroupReader reader(params.scales, Values<int, 2>{work.m + rows[0], work.m + rows[1]}, lane,
                       [&](int i) { return first_k + i * GROUP_K; });
#pragma unroll 1
    for (int i = 4; i < PREFETCHED_GROUPS; i += 4) reader.prefetch(i);
    const auto bias = params.result.bias_at(work.m + even_row);
    Accumulator<BLOCK_M> total = {}, sums;

    // `part` counts the stages of X within a stage of weights.
    const auto multiply = [&](const WeightTile& weights, int part, int first_group) {
      constexpr int CHUNKS = X_K / CHUNK_K, GROUP_CHUNKS = GROUP_K / CHUNK_K;
      const auto words = tabulate<2 * CHUNKS>(
          [&](int i) { return load_words(weights, rows[i % 2], part * CHUNKS + i / 2, lane); });
      const u32 x = descriptor(shared.x[next_x.stage()]);
      unrolled<X_K / GROUP_K>([&](int g) {
        if ((first_group + g) % 4 == 0) reader.prefetch(first_group + g + PREFETCHED_GROUPS);
        const auto group = reader.group(first_group + g);
        if (g == 0) shared.x_pipeline.wait(next_x);
        unrolled<GROUP_CHUNKS>([&](int in_group) {
          const int chunk = g * GROUP_CHUNKS + in_group;
          const auto pairs = tabulate<2>([&](int r) { return widen_words(words[2 * chunk + r], lane, group[r].zero); });
          auto fragments = tabulate<8>([&](int i) { return pairs[i % 2][i / 2]; });
          // The compiler must finish the fragments before the fence, which is what lets wgmma read them.
          unrolled<8>([&](int i) { asm volatile("" : "+r"(fragments[i])); });
#if CK_PING_PONG
          if (in_group == 0) turns.take();
#endif
          wgmma_fence();
          unrolled<2>([&](int i) {
            const int k = chunk * CHUNK_K + 16 * i;
            const u32 offset = k / SLAB_COLUMNS * XTile::SLAB_BYTES + k % SLAB_COLUMNS * 2;
            Wgmma<BLOCK_M>::from_registers<Element, false>(sums.values, &fragments[4 * i], x + offset / 16,
                                                           in_group + i > 0);
          });
        });
        wgmma_commit();
#if CK_PING_PONG
        turns.pass();
#endif
        wgmma_wait<0>(sums);
        if (g == X_K / GROUP_K - 1) shared.x_pipeline.release_to_all(next_x++, cluster_size(), lane);
        unrolled<BLOCK_M / 2>([&](int i) { total[i] += group[sums.row_of(i)].scale * sums[i]; });
        sums.pin();
      });
    };
#pragma unroll 1
    for (int tile = 0; tile < k_tiles; ++tile) {
      shared.weight_pipeline.wait(next_weights);
      unrolled<PER_BYTE>([&](int part) {
        multiply(shared.weights[next_weights.stage()], part, (tile * BLOCK_K + part * X_K) / GROUP_K);
      });
      // The wgmmas that have completed used every word that was loaded, so no read is still under way.
      shared.weight_pipeline.release(next_weights++, lane);
    }

    unrolled<BLOCK_M / 4>([&](int e) {
      const float first = total[total.index(0, e)], second = total[total.index(1, e)];
      const int row = work.n + lane % 4 * 2 + total.column_of(total.index(0, e));
      params.result.store(work.split, row, work.m + even_row,
                          {is_reversed ? second : first, is_reversed ? first : second}, bias);
    });
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    gemm_weight_only_hopper(const __grid_constant__ Params params) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = warp_uniform(threadIdx.x / 32);

  if (warp == 2 && elect_one()) {
    shared.weight_pipeline.init(CONSUMER_WARPS);
    shared.x_pipeline.init(CONSUMER_WARPS * cluster_size());
    fence_barrier_init();
  }
  cluster_arrive();  // Each role waits on this as late as it can, before it first uses an mbarrier.

  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0) return produce_weights(params, shared);
    if (warp == 1) return produce_x(params, shared);
    if (warp == 3 && elect_one()) prefetch_map(params.weights), prefetch_map(params.x);
    cluster_wait<THREADS>();
  } else {
    grow_registers<232>();
    consume(params, shared, warp - 4, threadIdx.x % 32);
  }
}
