// Weight-only GEMM for SM90: D = X W^T + bias, where X is M x K in 16 bits, and W is N x K in 4 or 8.
//
//   for each work tile (n, m, range of K) of this CTA:
//     acc = sum over the range of ((W[n, k] - zero[n, k]) * scale[n, k]) X[m, k]^T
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

// What the scales multiply.
enum class Scaled {
  sums,     // each group's float32 sum, which needs a second accumulator and a wait for each group
  weights,  // the widened weights
  result,   // the sum over all of K, where a row has one scale
};
constexpr Scaled SCALED = Scaled::CK_SCALED;

// The schedule counts stages of weights, each of which has PARTS stages of X.
constexpr int BLOCK_K = SLAB_ROW_BYTES * PER_BYTE, X_K = SCALED == Scaled::sums ? 128 : 64,
              PARTS = BLOCK_K / X_K;
static_assert(SCALED != Scaled::sums || GROUP_K == X_K);
constexpr int PREFETCHED_GROUPS = 16;  // how far ahead L2 fetches the scales

using WeightTile = Tile<BLOCK_N, SLAB_COLUMNS>;
using XTile = Tile<BLOCK_M, X_K>;
constexpr int WEIGHT_STAGES = BLOCK_M <= 64 ? 6 : 4;
constexpr int X_STAGES = (224 * 1024 - WEIGHT_STAGES * sizeof(WeightTile)) / sizeof(XTile);

struct Params {
  TensorMap x, weights;
  Schedule schedule;
  Scales scales;
  Result result;
  u32 x_rows;  // that are loaded into a stage; any others reach only results that are not stored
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
        const int byte = first_k / PER_BYTE + i * SLAB_ROW_BYTES;
        load_tile(shared.weights[next.stage()], params.weights, {work.m}, done, policy, byte);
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
        MBarrier& done = shared.x_pipeline.expect(next, params.x_rows * X_K * sizeof(Element));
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

// What a lane reads of one row for 32 columns: all four words of int4, or its own eight bytes of another
// format.
using Words = Values<u32, 2 * PER_BYTE>;

CK_DEVICE Words load_words(const WeightTile& tile, int row, int column, int lane) {
  const auto at = [&](int byte) { return tile.bytes + (row * SLAB_ROW_BYTES + row % 8 * 16 ^ byte); };
  if constexpr (FORMAT == Format::int4) {
    const auto words = bit_cast<Values<u32, 4>>(uint4(*reinterpret_cast<const uint4*>(at(column / 2))));
    return tabulate<Words::size>([&](int i) { return words[i]; });
  } else {
    return tabulate<Words::size>([&](int i) {
      const u16* const pairs = reinterpret_cast<const u16*>(at(column + 16 * i)) + lane % 4;
      return __byte_perm(pairs[0], pairs[4], 0x5410);
    });
  }
}

// The lane's pair from the i-th 8 of those columns.
CK_DEVICE u32 widen_pair(const Words& words, int i, int lane, const Group& group) {
  if constexpr (FORMAT == Format::int4) return widen_nibbles_of_byte(words[i], lane % 4, group.zero);
  return widen_bytes(words[i / 2], group.zero)[i % 2];
}

CK_DEVICE u32 widen_pair(const Words& words, int i, int lane, const WeightScalingGroup& group) {
  return group.scaled(widen_pair(words, i, lane, Group{1, group.zero}));
}

using Sums = Accumulator<BLOCK_M>;
using Fragments = Values<u32, X_K / 4>;  // operand A, for one stage of X

CK_DEVICE void issue_wgmmas(Sums& sums, const Fragments& weights, const XTile& x, bool add) {
  const u32 start = descriptor(x);
  wgmma_fence();
  unrolled<X_K / 16>([&](int i) {
    const u32 offset = 16 * i / SLAB_COLUMNS * XTile::SLAB_BYTES + 16 * i % SLAB_COLUMNS * 2;
    Wgmma<BLOCK_M>::from_registers<Element, false>(sums.values, &weights[4 * i], start + offset / 16,
                                                   add || i > 0);
  });
  wgmma_commit();
}

// A consumer warp, which multiplies 16 rows of weights in each tile.
template <class RowGroup>
class Consumer {
 public:
  CK_DEVICE Consumer(const Params& params, Shared& shared, int warp, int lane)
      : params(params),
        shared(shared),
        lane(lane),
        even_row(16 * warp + lane / 4 * 2),
        is_reversed(lane >= 16) {}

  CK_DEVICE void run(const WorkTile& work, int first_k, int k_tiles) {
    const auto k_of = [&](int i) { return first_k + (SCALED == Scaled::result ? 0 : i * GROUP_K); };
    GroupReader<2, decltype(k_of), RowGroup> reader(params.scales, {work.m + row(0), work.m + row(1)}, lane,
                                                    k_of);
    if constexpr (SCALED == Scaled::result) {
      groups = reader.group(0);
    } else {
#pragma unroll 1
      for (int i = 4; i < PREFETCHED_GROUPS; i += 4) reader.prefetch(i);
    }

    Sums total = {};
#pragma unroll 1
    for (int tile = 0; tile < k_tiles; ++tile) {
      shared.weight_pipeline.wait(next_weights);
      unrolled<PARTS>(
          [&](int part) { multiply(total, widen_part(reader, tile, part), tile > 0 || part > 0); });
      // The wgmmas that have been issued used every word that was loaded, so no read is still under way.
      shared.weight_pipeline.release(next_weights++, lane);
    }
    const auto bias = params.result.bias_at(work.m + even_row);
    if constexpr (SCALED != Scaled::sums) wgmma_wait<0>(total), release_x();

    params.result.store<BLOCK_M / 4>(
        work.split, work.n + lane % 4 * 2, work.m + even_row, bias,
        [](int e) { return Sums::column_of(Sums::index(0, e)); },
        [&](int e) {
          const auto sums = tabulate<2>([&](int r) { return total[Sums::index(r, e)] * last_factor(r); });
          return tabulate<2>([&](int r) { return is_reversed ? sums[1 - r] : sums[r]; });
        });
  }

 private:
  const Params& params;
  Shared& shared;
  const int lane, even_row;
  const bool is_reversed;
  Cursor<WEIGHT_STAGES> next_weights;
  Cursor<X_STAGES> next_x, used_x;
  Values<RowGroup, 2> groups;  // the current one of each of the lane's rows

  // A lane's two rows are neighbours, so that it can store pairs. Half of the lanes take them in reverse
  // order, so that the rows that are read together have different swizzles, and meet no bank conflicts.
  CK_DEVICE int row(int r) const { return even_row + (r ^ is_reversed); }

  template <class Reader>
  CK_DEVICE Fragments widen_part(Reader& reader, int tile, int part) {
    const auto words = tabulate<X_K / 16>([&](int i) {
      return load_words(shared.weights[next_weights.stage()], row(i % 2), part * X_K + i / 2 * 32, lane);
    });
    Fragments fragments = tabulate<Fragments::size>([&](int i) {
      const int r = i % 2, k = part * X_K + i / 2 * 8;
      if (SCALED != Scaled::result && k % GROUP_K == 0 && r == 0) {
        const int g = tile * (BLOCK_K / GROUP_K) + k / GROUP_K;
        if (g % 4 == 0) reader.prefetch(g + PREFETCHED_GROUPS);
        groups = reader.group(g);
      }
      return widen_pair(words[i / 8 * 2 + r], i / 2 % 4, lane, groups[r]);
    });
    // The compiler must finish the fragments before wgmma's fence, which is what lets wgmma read them.
    unrolled<Fragments::size>([&](int i) { asm volatile("" : "+r"(fragments[i])); });
    return fragments;
  }

  CK_DEVICE void multiply(Sums& total, const Fragments& weights, bool has_previous) {
    const XTile& x = shared.x[next_x.stage()];
    shared.x_pipeline.wait(next_x++);
    if constexpr (SCALED == Scaled::sums) {
      Sums sums;
      issue_wgmmas(sums, weights, x, false);
      wgmma_wait<0>(sums);
      release_x();
      unrolled<Sums::SIZE>([&](int i) { total[i] += groups[Sums::row_of(i)].scale * sums[i]; });
    } else {
      issue_wgmmas(total, weights, x, true);
      wgmma_wait_group<1>();  // The wgmmas before these have finished reading their stage.
      if (has_previous) release_x();
    }
  }

  // Each producer of X multicasts into both CTAs' stages, so it must hear from the consumers of both.
  CK_DEVICE void release_x() { shared.x_pipeline.release_to_all(used_x++, cluster_size(), lane); }

  // What the total still has to be multiplied by, apart from the 1 / UNIT that Result applies.
  CK_DEVICE float last_factor(int r) const {
    if constexpr (SCALED == Scaled::result) return groups[r].scale;
    return SCALED == Scaled::weights ? UNIT / WeightScalingGroup::RESULT_UNIT : 1;
  }
};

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
    Consumer<Choose<SCALED == Scaled::weights, WeightScalingGroup, Group>> consumer(params, shared, warp - 4,
                                                                                    threadIdx.x % 32);
    for_each_work_tile(params.schedule, [&](const WorkTile& work, int first_k, int k_tiles) {
      ptx::pdl_launch_dependents();
      consumer.run(work, first_k, k_tiles);
    });
  }
}
