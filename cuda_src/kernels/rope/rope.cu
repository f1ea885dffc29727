// Rotary position embedding (RoPE). Pair i of a head, (a, b), is rotated by t = position * frequency[i]:
//
//   (a, b) -> (a cos t - b sin t, b cos t + a sin t)
//
// The gradient is the rotation by -t. All heads of a token have the same angles, so a thread computes the
// sines and cosines of N pairs once, and then rotates those pairs in several heads.
//
// Su et al., "RoFormer: Enhanced Transformer with Rotary Position Embedding", arXiv:2104.09864.
#include "core/chunk.cuh"
#include "core/divisor.cuh"
#include "core/ptx.cuh"

using namespace ck;

using Element = CK_ELEMENT;
using Real = Wide<Element>;
constexpr int THREADS = 128, N = CK_VECTORS ? PER_CHUNK<Element> : 1, BYTES = N * sizeof(Element);
constexpr double TURNS_PER_RADIAN = 0.15915494309189535;

// The positions or the frequencies, broadcast to (batches, tokens, pairs). Any dtype is read as float64.
struct Numbers {
  const u8* data;  // null if the argument was left out
  i64 strides[3];
  DType dtype;

  CK_DEVICE double at(i64 batch, i64 token, i64 pair) const {
    return load_as<double>(dtype, address(batch, token, pair));
  }

  // Returns the values for N consecutive pairs. at() branches on the dtype, which makes each load wait for
  // the one before. So float64, the usual dtype, has a path with no branch, where the loads overlap.
  CK_DEVICE Values<double, N> from(i64 batch, i64 token, i64 pair) const {
    if (dtype != DType::float64) return tabulate<N>([&](int i) { return at(batch, token, pair + i); });
    return tabulate<N>(
        [&](int i) { return *reinterpret_cast<const double*>(address(batch, token, pair + i)); });
  }

  CK_DEVICE const u8* address(i64 batch, i64 token, i64 pair) const {
    return data + batch * strides[0] + token * strides[1] + pair * strides[2];
  }
};

struct Params {
  Element* result;  // contiguous
  const u8* x;
  i64 strides[4];  // of x, in bytes
  Numbers positions, frequencies;
  i64 batches, heads, head_size, heads_per_thread;
  i64 rotated_heads;  // the heads after these are only copied
  // A thread takes one group of N pairs, in one group of `heads_per_thread` heads, of one token. These are
  // the number of groups in a head, of head groups in a token, and of tokens in a sequence.
  WideDivisor groups, head_groups, tokens;
  double log2_ratio;  // without `frequencies`, pair i has the frequency 2^(i * log2_ratio)
  double direction;   // 1, or -1 for the gradient
  int interleaved;    // whether pair i is elements 2i and 2i + 1, rather than i and i + head_size / 2
};

CK_DEVICE void sincos_pi(float angle, float& sine, float& cosine) { sincospif(angle, &sine, &cosine); }
CK_DEVICE void sincos_pi(double angle, double& sine, double& cosine) { sincospi(angle, &sine, &cosine); }

extern "C" __global__ void __launch_bounds__(THREADS, 6) rope(const __grid_constant__ Params params) {
  // The thread's index is split into its coordinates, the innermost first. What remains is the batch.
  i64 batch = i64(blockIdx.x) * THREADS + threadIdx.x;
  const auto split_off = [&](const WideDivisor& size) {
    const i64 whole = batch;
    batch = size.quotient(whole);
    return whole - batch * size.value;
  };
  const i64 pair = split_off(params.groups) * N;
  const i64 first_head = split_off(params.head_groups) * params.heads_per_thread;
  const i64 token = split_off(params.tokens);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (batch >= params.batches) return;

  // The angle is computed in float64, and its whole turns are removed before it is rounded. At position
  // 100,000, an angle computed in float32 would be off by 0.004 radians.
  const auto frequencies = params.frequencies.data
                               ? params.frequencies.from(batch, token, pair)
                               : tabulate<N>([&](int i) { return exp2(params.log2_ratio * (pair + i)); });
  const double position = params.positions.data ? params.positions.at(batch, token, 0) : token;
  Real sines[N], cosines[N];
  unrolled<N>([&](int i) {
    const double turns = params.direction * position * frequencies[i] * TURNS_PER_RADIAN;
    sincos_pi(Real(2 * (turns - rint(turns))), sines[i], cosines[i]);
  });

  // The N pairs fill two vectors, which are adjacent if interleaved, and otherwise half a head apart.
  const i64 first = params.interleaved ? 2 * pair : pair;
  const i64 second = first + (params.interleaved ? N : params.head_size / 2);
  const u8* const token_x = params.x + batch * params.strides[0] + token * params.strides[1];
  Element* const token_result =
      params.result + (batch * params.tokens.value + token) * params.heads * params.head_size;
  const i64 end = min(params.heads, first_head + params.heads_per_thread);
  constexpr int UNROLL = 2;
  for (i64 head = first_head; head < end; head += UNROLL) {
    const auto chunks = tabulate<2 * UNROLL>([&](int k) {
      const u8* const row = token_x + min(head + k / 2, end - 1) * params.strides[2];
      return load_chunk<BYTES>(row + (k % 2 ? second : first) * params.strides[3]);
    });
    unrolled<UNROLL>([&](int u) {
      if (head + u >= end) return;
      Values<Real, N> halves[2] = {unpack<Element, Real, N>(chunks[2 * u]),
                                   unpack<Element, Real, N>(chunks[2 * u + 1])};
      const auto rotate = [&](int i, int a_index, int b_index) {
        Real &a = halves[a_index / N][a_index % N], &b = halves[b_index / N][b_index % N];
        const Real old_a = a;
        a = a * cosines[i] - b * sines[i], b = b * cosines[i] + old_a * sines[i];
      };
      const bool is_rotated = head + u < params.rotated_heads;
      if (is_rotated && params.interleaved) {
        unrolled<N>([&](int i) { rotate(i, 2 * i, 2 * i + 1); });
      } else if (is_rotated) {
        unrolled<N>([&](int i) { rotate(i, i, N + i); });
      }
      Element* const row = token_result + (head + u) * params.head_size;
      store_chunk<BYTES>(row + first, pack<Element>(halves[0]));
      store_chunk<BYTES>(row + second, pack<Element>(halves[1]));
    });
  }
}
