// One warp's part of a work tile of the backward pass.
#pragma once
#include "kernels/attention/mma/backward/dq.cuh"
#include "kernels/attention/tiled/backward/function_gradients.cuh"

namespace ck::attention {

// It is a template so that `if constexpr` discards the code for buffers that a pass lacks.
template <class Config, class Shared = attention::Shared>
class Worker {
 public:
  CK_DEVICE Worker(const Params& params, Shared& shared) : params(params), shared(shared) {}

  CK_DEVICE void run() {
    Position at{first_head(), column_tiles(first_head()).first()};
    load_rows();
    load_columns(at, 0, false);
#pragma unroll 1
    for (int stage = 0;; stage ^= Config::STAGES - 1) {
      scores.fetch(at.head, at.column + warp_column);
      const bool is_plain = sizeof(Element) == 2 && scores.are_plain(at.column + warp_column);
      const Position next = after(at);
      const bool is_last = next.head == end_head();
      const auto load_next = [&] { load_columns(next, stage ^ (Config::STAGES - 1), is_last); };
      ptx::cp_async_wait<0>();
      __syncthreads();  // this tile has arrived, and every warp has finished with the last tile and its dS

      if (Config::STAGES == 2 && !BY_KEYS) load_next();
      add_gradients(at, stage, is_plain, [&] {
        if (Config::STAGES == 2 && BY_KEYS) load_next();
      });
      // Every warp must have stored dS before dQ reads it, and have read a single stage before it is
      // refilled.
      if (Config::STAGES == 1 || (BY_KEYS && !Config::EXCHANGES)) __syncthreads();
      if (Config::STAGES == 1) load_next();
      if constexpr (BY_KEYS) add_to_dq(at);
      if (is_last) break;
      at = next;
    }
    store_gradients();
    ptx::cp_async_wait<0>();  // the CTA must not exit while the copies of the last load_next() are in flight
  }

 private:
  using Element = typename Config::Element;
  static constexpr bool BY_KEYS = Config::ROWS_ARE_KEYS, SCALES_DS = is_same<Element, float16>;
  static constexpr int N = Config::WARP_N, WARP_ROWS = Config::WARP_ROWS, THREADS = Config::THREADS;
  static constexpr int ROW_WARPS = Config::BLOCK_M / WARP_ROWS,
                       GRADIENT_WARPS = Config::BLOCK_M / Config::GRADIENT_ROWS;
  static constexpr int HELD = Config::HELD_COLUMNS, STORED = Config::STORED_COLUMNS;
  // S must have the bits that went into the LSE.
  static constexpr Products PRODUCTS = BY_KEYS ? Products::swapped : Products::plain;
  using Scores = Accumulator<N, WARP_ROWS>;

  // A column tile: its query head, and its first column.
  struct Position {
    int head, column;
  };

  const Params& params;
  Shared& shared;

  const WorkTile& work = shared.work;
  const Pass& pass = params.pass;
  const Scratch& scratch = pass.scratch;
  const Constants& constants = pass.constants;
  const int lane = threadIdx.x % 32, warp = warp_uniform(threadIdx.x / 32);
  // Where this warp's part of S starts within the tile, and where its part of each gradient does.
  const int row = u32(warp) % ROW_WARPS * WARP_ROWS;
  const int warp_column = Config::EXCHANGES ? u32(warp) / ROW_WARPS * N : 0;
  const int gradient_row = u32(warp) % GRADIENT_WARPS * Config::GRADIENT_ROWS;
  const int gradient_column = Config::SPLIT > 1 ? u32(warp) / GRADIENT_WARPS * Config::GRADIENT_COLUMNS : 0;
  const int origin = pass.template scratch_origin<Config>(work);
  const float ds_scale = SCALES_DS ? scratch.ds_scale(work.sequence, first_head()) : 1;
  WarpScores<Config, N> scores{constants, params.terms, pass.program, work, row, lane};
  WarpGradients<ScoreFunction, N, WARP_ROWS> function_gradients;

  Fragment<Element> held_rows[WARP_ROWS / 16][HELD ? HELD / 16 : 1];
  float row_lse[Scores::ROWS], row_delta[Scores::ROWS];  // if the rows are queries
  Accumulator<Config::GRADIENT_COLUMNS, Config::GRADIENT_ROWS> qk_gradient = {}, v_gradient = {};

  // The query heads that the work tile sums over.
  CK_DEVICE int first_head() const { return work.head * pass.heads_per_work_tile; }
  CK_DEVICE int end_head() const { return first_head() + pass.heads_per_work_tile; }

  // Without an exchange, several warps compute the same scores, and only the first writes them.
  CK_DEVICE bool is_owner() const { return Config::EXCHANGES || gradient_column == 0; }

  CK_DEVICE ColumnTiles<Config> column_tiles(int head) const { return {work, params.terms.mask, head}; }

  CK_DEVICE Position after(Position at) const {
    const ColumnTiles<Config> tiles = column_tiles(at.head);
    const int column = tiles.next(at.column), head = at.head + 1;
    if (tiles.has(column)) return {at.head, column};
    return {head, column_tiles(ColumnTiles<Config>::SKIPS ? min(head, end_head() - 1) : head).first()};
  }

  CK_DEVICE HeadTokens tokens(const RowArray& array, bool are_keys, int head) const {
    if (are_keys) return {array, int(constants.group.quotient(work.head)), work.kv_coordinate, work.kv_len};
    return {array, head, work.q_coordinate, work.q_len};
  }

  CK_DEVICE void load_rows() {
    const HeadTokens vo = tokens(params.vo_rows, BY_KEYS, work.head);
    tokens(params.qk_rows, BY_KEYS, work.head).template copy_async<THREADS>(shared.qk_rows, work.first_row);
    if constexpr (STORED > 0) vo.template copy_async<THREADS>(shared.vo_rows, work.first_row);
    if constexpr (HELD > 0) {
      unrolled<Scores::ROWS>([&](int r) {
        const int token = scores.warp_row() + lane / 4 + 8 * r;
        const u32* const pairs = reinterpret_cast<const u32*>(vo.at(token)) + STORED / 2 + lane % 4;
        const int columns = token < vo.length ? vo.array.columns - STORED : 0;
        unrolled<HELD / 8>([&](int j) {
          held_rows[r / 2][j / 2].pairs[j % 2 * 2 + r % 2] = 8 * j < columns ? __ldg(pairs + 4 * j) : 0;
        });
      });
    }
    if constexpr (!BY_KEYS) {
      const u64 first = scratch.index(work.head, origin + scores.warp_row() + lane / 4);
      unrolled<Scores::ROWS>([&](int r) {
        row_lse[r] = __ldg(scratch.lse + first + 8 * r), row_delta[r] = __ldg(scratch.delta + first + 8 * r);
      });
    }
  }

  // Past the end it writes zeros, which needs no branch.
  CK_DEVICE void load_columns(Position at, int stage, bool is_past_end) {
    const auto copy = [&](auto& tile, const RowArray& array) {
      HeadTokens from = tokens(array, !BY_KEYS, at.head);
      if (is_past_end) from.length = 0;
      from.template copy_async<THREADS>(tile, at.column);
    };
    copy(shared.qk_columns[stage], params.qk_columns), copy(shared.vo_columns[stage], params.vo_columns);
    const u32 thread = ptx::fresh_thread_index();
    constexpr int CHUNKS = Config::BLOCK_N / 4;
    const float* const terms = (thread < CHUNKS ? scratch.lse : scratch.delta) +
                               scratch.index(at.head, origin + at.column + thread % CHUNKS * 4);
    if (BY_KEYS && thread < 2 * CHUNKS)
      ptx::cp_async_or_zero(reinterpret_cast<float4*>(shared.terms + stage) + thread, terms, !is_past_end);
    ptx::cp_async_commit();
  }

  // Calls use(i, x) for each accumulator value i, where x is the LSE or delta of that value's query.
  template <class Use>
  CK_DEVICE void for_each_query(const float* by_column, const float* by_row, Use use) const {
    unrolled<N / 8>([&](int group) {
      float2 pair;
      if (BY_KEYS) pair = reinterpret_cast<const float2*>(by_column + warp_column)[4 * group + lane % 4];
      unrolled<2 * Scores::ROWS>([&](int j) {
        use(Scores::index(j / 2, 2 * group + j % 2), !BY_KEYS ? by_row[j / 2] : j % 2 ? pair.y : pair.x);
      });
    });
  }

  // Whether any of the warp's queries has an LSE whose rounding error would show in a 16-bit P, or is
  // padding.
  CK_DEVICE bool has_large_lse(int stage) const {
    bool found = false;
    unrolled<BY_KEYS ? (N + 31) / 32 : Scores::ROWS>([&](int i) {
      const float lse = BY_KEYS ? shared.terms[stage].lse[warp_column + (32 * i + lane) % N] : row_lse[i];
      found |= fabsf(lse) >= Scratch::LARGE_LSE;
    });
    return __any_sync(ALL_LANES, found);
  }

  // Computes P and dS. PLAIN is for a tile that needs nothing of the score policy: it has no branch, so that
  // the exponentials overlap the GEMM for dP.
  template <bool PLAIN>
  CK_DEVICE void compute_p_and_ds(Scores& p, Scores& ds, Position at, int stage) {
    constexpr float LOG2_E = 1.4426950408889634f;
    const ColumnTerms& terms = shared.terms[stage];
    const int lane = fresh_lane();
    p = ds = {};
    gemm_from_shared<Config::DIM, PRODUCTS>(
        p, shared.qk_rows.template as_a<Major::K>(lane, row),
        shared.qk_columns[stage].template as_b<Major::K>(lane, warp_column));
    if constexpr (PLAIN) {
      for_each_query(terms.lse, row_lse, [&](int i, float lse) {
        p[i] = ptx::exp2_approx(fmaf(p[i], constants.log2_scale, -LOG2_E * lse));
      });
    }
    const auto vo = shared.vo_columns[stage].template as_b<Major::K>(lane, warp_column);
    if constexpr (STORED > 0)
      gemm_from_shared<STORED, PRODUCTS>(ds, shared.vo_rows.template as_a<Major::K>(lane, row), vo);
    gemm<HELD>(ds, [&](int m, int k) { return held_rows[m / 16][k / 16]; }, from_k(vo, STORED));
    scores.kept.for_each_dropped([&](int i) { ds[i] = 0; });
    for_each_query(terms.delta, row_delta,
                   [&](int i, float scaled_delta) { ds[i] = ds[i] * ds_scale - scaled_delta; });

    Scores arguments;  // of the score function
    if constexpr (!PLAIN) {
      scores.apply(
          p, at.head, at.column + warp_column,
          [&](auto derivative) {
            if (!pass.template stops_at_softcap<Config>())
              unrolled<Scores::SIZE>([&](int i) { ds[i] *= derivative(i); });
          },
          [&](int i, const auto& point) {
            arguments[i] = p[i];
            if (ScoreFunction::GRADIENTS == 0) ds[i] *= point.slope(p[i]);
          });
      // Each score is rounded as its LSE was, so that one which dominates its row cancels the LSE exactly.
      for_each_query(terms.lse, row_lse, [&](int i, float lse) {
        p[i] = ptx::exp2_approx((__fmul_rn(p[i], constants.natural_scale) - lse) * LOG2_E);
      });
    }
    // A hidden score's dS must be 0 even if its dP overflowed, or its slope is not finite. In 16 bits, only a
    // score function's derivatives are worth that test.
    constexpr bool TESTS = sizeof(Element) == 4 || ScoreFunction::HAS_SLOPE || ScoreFunction::GRADIENTS > 0;
    unrolled<Scores::SIZE>([&](int i) { ds[i] = TESTS && p[i] == 0 ? 0.f : p[i] * ds[i]; });
    scores.kept.for_each_dropped([&](int i) { p[i] = 0; });
    if constexpr (!PLAIN && ScoreFunction::GRADIENTS > 0) {
      function_gradients.pull_back(scores.function, scores.corner(at.head, at.column + warp_column), lane,
                                   arguments, ds, is_owner() ? pass.dropout_scale() / ds_scale : 0);
    }
  }

  // Calls between_gemms() after the GEMM for dV, so that its instructions overlap the tensor cores' work.
  template <class BetweenGemms>
  CK_DEVICE void add_gradients(Position at, int stage, bool is_plain, BetweenGemms between_gemms) {
    Scores p, ds;
    if (is_plain && !has_large_lse(stage)) {
      compute_p_and_ds<true>(p, ds, at, stage);
    } else {
      compute_p_and_ds<false>(p, ds, at, stage);
    }

    const int lane = fresh_lane();
    if (pass.template gives_bias_gradient<Config>() && is_owner())
      add_bias_gradient(ds, pass.dropout_scale() / ds_scale, pass.bias_gradient, work, scores.warp_row(),
                        at.column + warp_column, lane);
    if constexpr (BY_KEYS) {
      if (is_owner()) shared.ds.store(ds, lane, row, warp_column);
    }
    if constexpr (Config::EXCHANGES) {
      shared.p.store(p, lane, row, warp_column);
      __syncthreads();  // every warp must have stored its part of P and dS
    }
    const auto add = [&](auto& gradient, const Scores& mine, const auto& exchanged, const auto& tile) {
      const auto tokens = tile.template as_b<Major::MN>(lane, 0, gradient_column);
      if constexpr (Config::EXCHANGES) {
        gemm_from_shared<Config::BLOCK_N, Products::any_finite_b>(
            gradient, exchanged.template as_a<Major::K>(lane, gradient_row), tokens);
      } else {
        gemm<Config::BLOCK_N, Products::any_finite_b>(gradient, as_operand<Element>(mine), tokens);
      }
    };
    if constexpr (BY_KEYS) add(v_gradient, p, shared.p, shared.vo_columns[stage]);
    between_gemms();
    add(qk_gradient, ds, shared.ds, shared.qk_columns[stage]);
  }

  CK_DEVICE void add_to_dq(Position at) {
    if (!scratch.dq) return;
    float* const sums = scratch.piece(scratch.index(at.head, origin + at.column), Config::PADDED_DIM);
    add_dq<Config>(sums, shared.ds, shared.qk_rows, warp, fresh_lane());
  }

  CK_DEVICE void store_gradients() {
    function_gradients.flush(pass.program);
    if constexpr (!BY_KEYS)
      pass.template finish_queries<Config>(qk_gradient, row_lse, work, scores.warp_row(), lane);
    const int lane = fresh_lane();
    const Origin rows{work.first_row + gradient_row, work.head,
                      BY_KEYS ? work.kv_coordinate : work.q_coordinate};
    const int count = BY_KEYS ? work.kv_len : work.q_len;
    pass.template with_stored_type<Config>([&]<class T>(T) {
      if (BY_KEYS)
        store_rows<T>(v_gradient, pass.dropout_scale(), pass.v_gradient, rows, count, lane, gradient_column);
      store_rows<T>(qk_gradient, pass.gradient_scale / ds_scale, pass.qk_gradient, rows, count, lane,
                    gradient_column);
    });
  }
};

}  // namespace ck::attention
