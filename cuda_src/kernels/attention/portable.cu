// Attention forward for any float type, head size, strides and GPU, on ordinary FMAs.
//
// A block takes ROWS queries and CK_OUT_COLUMNS output columns; wider heads take several blocks, which each
// compute the scores again. Threads form a 16 x 16 grid. The 16 that share rows are half a warp.
#include "blocks/attention_keys.cuh"
#include "core/floats.cuh"
#include "core/reduce.cuh"
#include "core/softmax.cuh"

namespace ck::attention {

using Element = CK_ELEMENT;
using Real = Wide<Element>;

constexpr int SIDE = 16, THREADS = SIDE * SIDE;
constexpr int ROWS = 64, COLUMNS = CK_OUT_COLUMNS;
constexpr int KEYS = 256 / sizeof(Real);   // per step; these two keep shared memory under 48 KB
constexpr int DEPTH = 128 / sizeof(Real);  // the part of a reduction that is staged at once
constexpr int MY_ROWS = ROWS / SIDE, MY_KEYS = KEYS / SIDE, MY_COLUMNS = COLUMNS / SIDE;

struct Input {
  const Element* data;
  i64 batch_stride, row_stride, head_stride, column_stride;  // in elements

  CK_DEVICE Real at(i64 batch, i64 row, i64 head, i64 column) const {
    return widen(data[batch * batch_stride + row * row_stride + head * head_stride + column * column_stride]);
  }
};

struct Params {
  Input q, k, v;
  Element* out;  // contiguous
  Real* lse;     // (batch, head, row), or null
  IndexArray kv_lengths;
  Visibility<i64> visibility;
  i64 batches, heads, group, qk_dim, v_dim;
  i64 row_tiles, column_tiles;
  double scale, softcap;  // softcap is 0 for none
};

// A matrix with the reduced axis first. The padding spreads transposed writes over the banks.
template <int LENGTH, int WIDTH>
struct alignas(16) Panel {
  Real values[LENGTH][WIDTH + 4];
};

struct Shared {
  union {
    struct {
      Panel<DEPTH, ROWS> q;
      Panel<DEPTH, KEYS> k;
    } score_inputs;
    Panel<DEPTH, COLUMNS> v;
  };
  Panel<KEYS, ROWS> weights;
};

// The block calls put(outer, inner) once for each pair, with neighbouring threads on neighbouring `inner`.
template <int OUTER, int INNER, class Put>
CK_DEVICE void for_each_element(Put put) {
#pragma unroll 4
  for (int i = threadIdx.x; i < OUTER * INNER; i += THREADS) put(i / INNER, i % INNER);
}

// total += a^T b over DEPTH steps, for this thread's part. Summing each stage apart keeps rounding errors
// small.
template <int WIDTH, int A_LENGTH>
CK_DEVICE void multiply_add(Real (&total)[MY_ROWS][WIDTH / SIDE], const Panel<A_LENGTH, ROWS>& a, int a_start,
                            const Panel<DEPTH, WIDTH>& b) {
  constexpr int MINE = WIDTH / SIDE;
  const int row = threadIdx.x / SIDE * MY_ROWS, column = threadIdx.x % SIDE * MINE;
  Real part[MY_ROWS][MINE] = {};
#pragma unroll 8
  for (int step = 0; step < DEPTH; ++step) {
#pragma unroll
    for (int r = 0; r < MY_ROWS; ++r) {
#pragma unroll
      for (int c = 0; c < MINE; ++c)
        part[r][c] = fma(a.values[a_start + step][row + r], b.values[step][column + c], part[r][c]);
    }
  }
#pragma unroll
  for (int r = 0; r < MY_ROWS; ++r) {
#pragma unroll
    for (int c = 0; c < MINE; ++c) total[r][c] += part[r][c];
  }
}

struct TileWorker {
  const Params& params;
  Shared& shared;
  const i64 batch, head, first_row, first_column;

  const Visibility<i64>& visibility = params.visibility;
  const i64 kv_head = head / params.group;
  const i64 kv_len = visibility.kv_len(params.kv_lengths, batch);
  const i64 key_end = visibility.keys(first_row + ROWS - 1, kv_len).end;
  const int my_row = threadIdx.x / SIDE * MY_ROWS, lane = threadIdx.x % SIDE;

  SoftmaxState<Real> softmax[MY_ROWS] = {};  // each sum covers this thread's keys only, until the end
  Real out[MY_ROWS][MY_COLUMNS] = {};

  CK_DEVICE void run() {
    for (i64 key = visibility.keys(first_row, kv_len).begin; key < key_end; key += KEYS) {
      Real scores[MY_ROWS][MY_KEYS] = {};
      add_scores(scores, key);
      store_weights(scores, key);
      add_values(key);
    }
    store_rows();
  }

  CK_DEVICE void add_scores(Real (&scores)[MY_ROWS][MY_KEYS], i64 first_key) {
    auto& inputs = shared.score_inputs;
    for (i64 depth = 0; depth < params.qk_dim; depth += DEPTH) {
      for_each_element<ROWS, DEPTH>([&](int row, int d) {
        const bool exists = first_row + row < visibility.q_len && depth + d < params.qk_dim;
        inputs.q.values[d][row] = exists ? params.q.at(batch, first_row + row, head, depth + d) : 0;
      });
      for_each_element<KEYS, DEPTH>([&](int key, int d) {
        const bool exists = first_key + key < key_end && depth + d < params.qk_dim;
        inputs.k.values[d][key] = exists ? params.k.at(batch, first_key + key, kv_head, depth + d) : 0;
      });
      __syncthreads();  // the panels are written
      multiply_add(scores, inputs.q, 0, inputs.k);
      __syncthreads();  // and read, so the next stage may overwrite them
    }
  }

  CK_DEVICE void store_weights(Real (&scores)[MY_ROWS][MY_KEYS], i64 first_key) {
    const Real scale = params.scale, softcap = params.softcap;
#pragma unroll
    for (int r = 0; r < MY_ROWS; ++r) {
      const KeyRange<i64> seen = visibility.keys(first_row + my_row + r, kv_len);
      Real top = -infinity();
#pragma unroll
      for (int c = 0; c < MY_KEYS; ++c) {
        const i64 key = first_key + lane * MY_KEYS + c;
        Real score = scores[r][c] * scale;
        if (softcap != 0) score = softcap * tanh(score / softcap);
        scores[r][c] = seen.begin <= key && key < seen.end ? score : -infinity();
        top = fmax(top, scores[r][c]);
      }
      const Real factor = softmax[r].raise(lanes_max<SIDE>(top));
#pragma unroll
      for (int c = 0; c < MY_COLUMNS; ++c) out[r][c] *= factor;
#pragma unroll
      for (int c = 0; c < MY_KEYS; ++c) {
        const Real weight = softmax[r].weight(scores[r][c]);
        softmax[r].sum += weight;
        shared.weights.values[lane * MY_KEYS + c][my_row + r] = weight;
      }
    }
  }

  CK_DEVICE void add_values(i64 first_key) {
    for (int start = 0; start < KEYS; start += DEPTH) {
      // Keys past the end become zeros: a weight of 0 would not hide a NaN.
      for_each_element<DEPTH, COLUMNS>([&](int step, int column) {
        const i64 key = first_key + start + step;
        const bool exists = key < key_end && first_column + column < params.v_dim;
        shared.v.values[step][column] = exists ? params.v.at(batch, key, kv_head, first_column + column) : 0;
      });
      __syncthreads();  // the values, and the weights before them, are written
      multiply_add(out, shared.weights, start, shared.v);
      __syncthreads();  // and read
    }
  }

  CK_DEVICE void store_rows() {
#pragma unroll
    for (int r = 0; r < MY_ROWS; ++r) {
      softmax[r].sum = kv_len == BAD_LENGTH ? not_a_number() : lanes_sum<SIDE>(softmax[r].sum);
      const i64 row = first_row + my_row + r;
      if (row >= visibility.q_len) continue;
      Element* const out_row =
          params.out + ((batch * visibility.q_len + row) * params.heads + head) * params.v_dim;
#pragma unroll
      for (int c = 0; c < MY_COLUMNS; ++c) {
        const i64 column = first_column + lane * MY_COLUMNS + c;
        if (column < params.v_dim) out_row[column] = narrow<Element>(softmax[r].normalise(out[r][c]));
      }
      if (params.lse && first_column == 0 && lane == 0) {
        params.lse[(batch * params.heads + head) * visibility.q_len + row] = softmax[r].log_sum_exp();
      }
    }
  }
};

}  // namespace ck::attention

using namespace ck::attention;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_portable(const __grid_constant__ Params params) {
  __shared__ Shared shared;
  const ck::i64 head_tiles = params.row_tiles * params.column_tiles;
  for (ck::i64 tile = blockIdx.x; tile < params.batches * params.heads * head_tiles; tile += gridDim.x) {
    const ck::i64 head = tile / head_tiles, inside = tile % head_tiles;
    const ck::i64 row_tile = params.row_tiles - 1 - inside / params.column_tiles;  // the longest first
    TileWorker{params,
               shared,
               head / params.heads,
               head % params.heads,
               row_tile * ROWS,
               inside % params.column_tiles * COLUMNS}
        .run();
  }
}
