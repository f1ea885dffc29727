// Attention forward by mma.sync, for float16, bfloat16 and float32 on any GPU from sm_80 on. It follows Dao,
// "FlashAttention-2: Faster Attention with Better Parallelism and Work Partitioning", arXiv:2307.08691.
//
// A CTA takes BLOCK_M queries of one head, of which each warp has WARP_ROWS. It visits the K/V tiles of
// BLOCK_N keys that they attend to, and keeps a running maximum m and a running sum l for each row:
//
//   for each K/V tile j, from last to first:
//     S  = scale * Q K_j^T, then the rest of the score policy
//     m' = max(m, rowmax(S))                 (lazily: see tiled/softmax.cuh)
//     P  = exp(S - m')
//     l  = exp(m - m') l + rowsum(P)
//     O  = exp(m - m') O + dropout(P) V_j
//     m  = m'
//   O = O / l,  LSE = m + log(l)
//
// K and V have one buffer each, which cp.async fills while the other is in use.
#include "kernels/attention/mma/sources.cuh"
#include "kernels/attention/tiled/softmax.cuh"

using namespace ck;
using namespace ck::attention;

// The CK_ macros come from the variant; cukern/_ops/attention/mma/tiles.py has the table.
struct Config {
  using Element = CK_ELEMENT;
  static constexpr int DIM = CK_DIM;  // narrower heads are padded with zeros
  static constexpr int WARP_ROWS = CK_WARP_ROWS, BLOCK_M = CK_BLOCK_M, BLOCK_N = CK_BLOCK_N;
  static constexpr bool MASKED = CK_MASKED;  // takes a mask and a bias

  static constexpr bool ROWS_ARE_KEYS = false, FROM_START = true;
  static constexpr int THREADS = BLOCK_M / WARP_ROWS * 32;
};
using Element = Config::Element;

struct Params {
  RowArray q, k, v, out;
  RowArray lse;  // one float32 column, or null
  ScoreTerms terms;
  Sequences sequences;
  Constants constants;
  Pages pages;
  ProgramInputs program;
};

struct Shared {
  SharedTile<Element, Config::BLOCK_M, Config::DIM> q;
  SharedTile<Element, Config::BLOCK_N, Config::DIM> k, v;
  WorkTile work;
};
static_assert(sizeof(Shared) <= CK_SHARED_BYTES);

// Computes and stores the work tile. Returns whether this thread has stored a NaN.
template <Products PRODUCTS>
CK_DEVICE bool attend(const Params& params, Shared& shared) {
  constexpr int N = Config::BLOCK_N, WARP_ROWS = Config::WARP_ROWS, THREADS = Config::THREADS;
  // The rare case may be slow, to save registers.
  constexpr int FENCE_EVERY = PRODUCTS == Products::with_infinity ? 1 : 0;
  const Constants& constants = params.constants;
  const WorkTile& work = shared.work;
  const int lane = threadIdx.x % 32, row = warp_uniform(threadIdx.x / 32) * WARP_ROWS;
  PagedRows<N, THREADS> paged;
  const auto copy_kv = [&](auto& tile, const RowArray& array, int key) {
    const int head = constants.group.quotient(work.head);
    if constexpr (PAGED) {
      paged.copy_async(tile, params.pages, array, head);
    } else {
      HeadTokens{array, head, work.kv_coordinate, work.kv_len}.copy_async<THREADS>(tile, key);
    }
  };
  const ColumnTiles<Config> tiles{work, params.terms.mask, work.head};

  HeadTokens{params.q, work.head, work.q_coordinate, work.q_len}.copy_async<THREADS>(shared.q,
                                                                                     work.first_row);
  int key = tiles.first();
  if constexpr (PAGED) paged.look_up(params.pages, work, key);
  copy_kv(shared.k, params.k, key);
  ptx::cp_async_commit();

  WarpScores<Config, N> scores{constants, params.terms, params.program, work, row, lane};
  Accumulator<Config::DIM, WARP_ROWS> o = {};
  LazySoftmax<Element, N, WARP_ROWS> softmax;
  softmax.clear();
#pragma unroll 1
  do {
    ptx::cp_async_wait<0>();
    __syncthreads();  // K has arrived, and every warp has finished with the last V
    scores.fetch(work.head, key);
    copy_kv(shared.v, params.v, key);
    ptx::cp_async_commit();
    const int next = tiles.next(key);
    if constexpr (PAGED) paged.look_up(params.pages, work, next);
    Accumulator<N, WARP_ROWS> s = {};
    gemm<Config::DIM, PRODUCTS, FENCE_EVERY>(s, shared.q.as_a<Major::K>(fresh_lane(), row),
                                             shared.k.as_b<Major::K>(fresh_lane()));

    ptx::cp_async_wait<0>();
    __syncthreads();  // V has arrived, and every warp has finished with K
    if (tiles.has(next)) copy_kv(shared.k, params.k, next);
    ptx::cp_async_commit();
    if (!scores.are_plain(key)) scores.apply(s, work.head, key);
    softmax.update<false>(s, constants.log2_scale, [&] { o.scale_rows(softmax.factor); });
    scores.kept.for_each_dropped([&](int i) { s[i] = 0; });
    const auto v = shared.v.as_b<Major::MN>(sizeof(Element) == 4 ? fresh_lane() : lane);
    unrolled<N / 16>([&](int j) {
      run_in_order<(sizeof(Element) == 4 && N * WARP_ROWS > 512)>([&] {
        gemm<16, PRODUCTS, FENCE_EVERY>(o, from_k(as_operand<Element>(s), 16 * j), from_k(v, 16 * j));
      });
    });
    key = next;
  } while (tiles.has(key));

  float normaliser[o.ROWS];
  softmax.finish(work, scores.warp_row(), fresh_lane(), constants.natural_scale, params.lse, params.sequences,
                 params.program, normaliser);
  o.scale_rows(normaliser);
  store_rows<Element>(o, 1, params.out, {scores.warp_row(), work.head, work.q_coordinate}, work.q_len,
                      fresh_lane());
  bool has_nan = false;
  unrolled<o.SIZE>([&](int i) { has_nan |= isnan(o[i]); });
  return has_nan;
}

extern "C" __global__ void __launch_bounds__(Config::THREADS, CK_CTAS_PER_SM)
    attention_mma(const __grid_constant__ Params params) {
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
  if (!take_work_tile<Config>(shared.work, params.constants, params.sequences)) return;
  const bool has_nan = attend<Products::plain>(params, shared);
  // Splitting an infinite float32 gives NaN, so such a tile is computed again. The barrier also frees the
  // buffers.
  if constexpr (is_same<Element, float>) {
    if (__syncthreads_or(has_nan)) attend<Products::with_infinity>(params, shared);
  }
}
