// The backward pass of a mixture of experts between its two layers. A warp takes one row, that is one (token,
// expert) pair. With h = silu(a) b, the pair's gate g, and u = dy W_down, which leaves the gate out:
//
//   dg = u . h      da = g u b silu'(a)      db = g u silu(a)      and g h replaces u, for W_down's gradient.
//
// So neither h nor the expert's output is kept from the forward pass. See Guo et al., "SonicMoE",
// arXiv:2512.14080.
#include "core/math.cuh"
#include "core/reduce.cuh"
#include "kernels/experts/rows.cuh"

using namespace ck;
using namespace ck::experts;

using Element = CK_ELEMENT;
using Real = Wide<Element>;
constexpr int THREADS = 128, N = PER_CHUNK<Element>;

struct Params {
  Rows<Element> a, b, u, da, db;
  Gates gates, d_gates;
  const int* pair_of_row;
  const int* end;  // the last offset; the rows from there on have no expert
  int rows;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    moe_swiglu_backward(const __grid_constant__ Params params) {
  const i64 row = (i64(blockIdx.x) * THREADS + threadIdx.x) / 32;
  const int lane = threadIdx.x % 32;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (row >= params.rows) return;
  const int pair = params.pair_of_row[row];
  const Real gate = params.gates.load<Real>(pair);
  Real d_gate = 0;
#pragma unroll 1
  for (i64 chunk = lane; chunk * N < params.u.columns; chunk += 32) {
    const Chunk loaded[] = {params.a.load(row, chunk), params.b.load(row, chunk), params.u.load(row, chunk)};
    auto a = unpack<Element, Real>(loaded[0]), b = unpack<Element, Real>(loaded[1]),
         u = unpack<Element, Real>(loaded[2]);
    unrolled<N>([&](int i) {
      const Real sigmoid = Math<Element>::sigmoid(a[i]), silu = a[i] * sigmoid;
      const Real derivative = sigmoid + a[i] * Math<Element>::sigmoid_derivative(a[i]);
      const Real h = silu * b[i], dh = gate * u[i];
      d_gate = fma(u[i], h, d_gate);
      a[i] = dh * b[i] * derivative, b[i] = dh * silu, u[i] = gate * h;
    });
    params.da.store(row, chunk, pack<Element>(a));
    params.db.store(row, chunk, pack<Element>(b));
    params.u.store(row, chunk, pack<Element>(u));
  }
  d_gate = lanes_sum<32>(d_gate);
  if (lane == 0) params.d_gates.store<Real>(pair, row < *params.end ? d_gate : not_a_number());
}
