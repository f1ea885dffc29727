// The gradients of a norm's parameters: dweight = sum(dy * normalised) and dbias = sum(dy), over all rows.
//
// The rows are dealt out to groups. A thread keeps the sums of a few columns in registers while its team goes
// down the group's rows. Each group writes its partial sums, and a separate reduction adds them up, so there
// are no atomics and the result is deterministic.
//
// FUSED: the rows are aligned and each fits one team, which also writes dx (see moments.cuh) in the same
// pass. ADDS: dx includes dtotal, the gradient that reaches x + residual through its other use. WARP_VECTORS:
// a team is one warp, so a row needs no barrier, and a CTA adds up its teams' sums itself.
#include "core/axes.cuh"
#include "core/chunk.cuh"
#include "core/pdl.cuh"
#include "core/team.cuh"
#include "kernels/rows/moments.cuh"
#include "sm80/cp_async.cuh"

using namespace ck;
using namespace ck::rows;

using Element = CK_ELEMENT;
using Real = Wide<Element>;
constexpr bool FUSED = CK_FUSED, ADDS = CK_ADDS, BY_WARPS = CK_WARP_VECTORS > 0;
constexpr int N = PER_CHUNK<Element>, INPUTS = 2 + ADDS;
constexpr int VECTORS = BY_WARPS ? CK_WARP_VECTORS : sizeof(Element) == 4 ? 4 : 2;  // for each thread
constexpr int MAX_THREADS = BY_WARPS ? (VECTORS == 3 ? 384 : 256) : 32 * Team::MAX_WARPS;

struct Params {
  const u8 *x, *dy;
  const Element* weight;  // contiguous, or null
  const Moments<Real>* moments;
  Element* dx;     // contiguous
  Real* partials;  // (group or CTA, weight or bias, column)
  i64 rows, width;
  i64 groups;  // group g takes the rows g, g + groups, ...
  i64 tiles;   // the tiles of columns in a row, each of which goes to one team of a group
  TeamShape team;
  int centred;
  Axes<2> axes;           // maps a row's index to its byte offsets in x and dy
  const Element* dtotal;  // contiguous
};

struct Worker {
  static CK_DEVICE TeamShape shape(const Params& params) {
    if constexpr (BY_WARPS) return {32, 1};
    return params.team;
  }

  const Params& params;
  Team team = Team(shape(params), ptx::dynamic_shared());
  const i64 group = FUSED ? team.index : team.index / params.tiles;
  const i64 first_vector = (FUSED ? 0 : team.index % params.tiles * team.size * VECTORS) + team.rank;
  Real weight_sums[VECTORS][N] = {}, bias_sums[VECTORS][N] = {};

  CK_DEVICE auto column(int v) const { return Choose<FUSED, int, i64>(first_vector + v * team.size) * N; }
  CK_DEVICE bool has(int v) const { return column(v) < params.width && group < params.groups; }

  CK_DEVICE void add(int v, int i, Real dy, Real normalised) {
    weight_sums[v][i] = fma(dy, normalised, weight_sums[v][i]);
    bias_sums[v][i] += dy;
  }

  CK_DEVICE void run_unfused() {
    for (i64 row = group; row < params.rows; row += params.groups) {
      const auto offsets = params.axes.offsets(row);
      const Moments<Real> moments = params.moments[row];
      const auto load = [&](const u8* start, int v) {
        const Span bytes = Span::of<N>(column(v), params.width) * sizeof(Element);
        return has(v) ? Window::load(start + column(v) * sizeof(Element), bytes) : Window{};
      };
      const auto xs = tabulate<VECTORS>([&](int v) { return load(params.x + offsets[0], v); });
      const auto dys = tabulate<VECTORS>([&](int v) { return load(params.dy + offsets[1], v); });
      unrolled<VECTORS>([&](int v) {
        const auto x = unpack<Element, Real>(xs[v].get()), dy = unpack<Element, Real>(dys[v].get());
        unrolled<N>([&](int i) { add(v, i, dy[i], moments.normalise(x[i])); });
      });
    }
  }

  // Rows are double-buffered in shared memory. Each thread reads back only what it copied, with no barrier.
  static CK_DEVICE Chunk* slot(int stage, int input, int v) {
    Chunk* const slots = reinterpret_cast<Chunk*>(ptx::dynamic_shared() + Team::SCRATCH_BYTES);
    return slots + ((stage * INPUTS + input) * VECTORS + v) * blockDim.x + threadIdx.x;
  }

  CK_DEVICE Moments<Real> prefetch(i64 row, int stage) const {
    const Moments<Real> moments = row < params.rows ? params.moments[row] : Moments<Real>{};
    const auto offsets = params.axes.offsets(row);
    unrolled<VECTORS>([&](int v) {
      if (!has(v) || row >= params.rows) return;
      ptx::cp_async(slot(stage, 0, v), params.x + offsets[0] + column(v) * sizeof(Element));
      ptx::cp_async(slot(stage, 1, v), params.dy + offsets[1] + column(v) * sizeof(Element));
      if constexpr (ADDS) ptx::cp_async(slot(stage, 2, v), params.dtotal + row * params.width + column(v));
    });
    ptx::cp_async_commit();
    return moments;
  }

  CK_DEVICE void run_fused() {
    const auto weights = tabulate<VECTORS>([&](int v) {
      if (params.weight && has(v)) return load_chunk(params.weight + column(v));
      return pack<Element>(tabulate<N>([](int) { return Real(1); }));
    });
    const Real inverse_width = 1 / Real(params.width);
    Moments<Real> next = prefetch(group, 0);
    int stage = 0;
    // Every team runs the same number of iterations, because teams that share a warp shuffle together.
    for (i64 first = 0; first < params.rows; first += params.groups, stage ^= 1) {
      const i64 row = first + group;
      const Moments<Real> moments = next;
      next = prefetch(row + params.groups, stage ^ 1);
      ptx::cp_async_wait<1>();

      Real g[VECTORS][N], normalised[VECTORS][N];
      Values<Real, 2> sums = {};
      unrolled<VECTORS>([&](int v) {
        if (!has(v) || row >= params.rows) return;
        const auto x = unpack<Element, Real>(load_chunk(slot(stage, 0, v)));
        const auto dy = unpack<Element, Real>(load_chunk(slot(stage, 1, v)));
        const auto weight = unpack<Element, Real>(weights[v]);
        unrolled<N>([&](int i) {
          normalised[v][i] = moments.normalise(x[i]);
          add(v, i, dy[i], normalised[v][i]);
          g[v][i] = dy[i] * weight[i];
          sums[0] += g[v][i];
          sums[1] = fma(g[v][i], normalised[v][i], sums[1]);
        });
      });
      const InputGradient<Real> gradient(moments, team.sum(sums), inverse_width, params.centred);
      unrolled<VECTORS>([&](int v) {
        if (!has(v) || row >= params.rows) return;
        auto dx = tabulate<N>([&](int i) { return gradient(g[v][i], normalised[v][i]); });
        if constexpr (ADDS) {
          const auto dtotal = unpack<Element, Real>(load_chunk(slot(stage, 2, v)));
          unrolled<N>([&](int i) { dx[i] += dtotal[i]; });
        }
        store_chunk(params.dx + row * params.width + column(v), pack<Element>(dx));
      });
    }
  }

  CK_DEVICE void write_sums() const {
    unrolled<VECTORS>([&](int v) {
      if (!has(v)) return;
      Real* const sums = params.partials + group * 2 * params.width + column(v);
      unrolled<N>([&](int i) {
        if (column(v) + i < params.width)
          sums[i] = weight_sums[v][i], sums[params.width + i] = bias_sums[v][i];
      });
    });
  }

  // Each thread stores its sums over its own staged rows. After the barrier, each thread adds up a few
  // columns across all warps, in the order of the warps.
  CK_DEVICE void write_cta_sums() const {
    constexpr int SUMS = PER_CHUNK<Real>, PIECES = N / SUMS;  // the chunks that a vector's sums fill
    unrolled<VECTORS>([&](int v) {
      unrolled<2 * PIECES>([&](int k) {
        const Real* const sums = (k < PIECES ? weight_sums[v] : bias_sums[v]) + k % PIECES * SUMS;
        *slot(0, k, v) = pack<Real>(tabulate<SUMS>([&](int i) { return sums[i]; }));
      });
    });
    __syncthreads();
    const int pieces = int(params.width) / SUMS;
    for (int piece = threadIdx.x; piece < 2 * pieces; piece += blockDim.x) {
      const int is_bias = piece >= pieces, position = piece - is_bias * pieces, vector = position / PIECES;
      const Chunk* const first =
          slot(0, is_bias * PIECES + position % PIECES, vector / 32) - threadIdx.x + vector % 32;
      Values<Real, SUMS> total = {};
      for (int thread = 0; thread < blockDim.x; thread += 32) {
        const auto sums = unpack<Real, Real>(load_chunk(first + thread));
        unrolled<SUMS>([&](int i) { total[i] += sums[i]; });
      }
      store_chunk(params.partials + (i64(blockIdx.x) * 2 * pieces + piece) * SUMS, pack<Real>(total));
    }
  }
};

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    norm_parameters(const __grid_constant__ Params params) {
  pdl_if_small_grid();
  Worker worker{params};
  FUSED ? worker.run_fused() : worker.run_unfused();
  BY_WARPS ? worker.write_cta_sums() : worker.write_sums();
}
