// The two passes of gradient clipping over many tensors: the sum of squares, and the scaling.
#include "core/team.cuh"
#include "kernels/optim/tensors.cuh"

using namespace ck;
using namespace ck::optim;

struct Tensor {
  void* data;
  i64 size;
  DType dtype;
};

struct Params {
  double* squares;  // written: one sum for each block. Read: their total.
  double max_norm;
  Table<Tensor> table;
};

// Calls use(data, piece, this thread's vectors).
template <class Use>
CK_DEVICE void with_values(const Params& params, Use use) {
  params.table.with_my_piece([&](const Tensor& tensor, i64 first) {
    with_float(tensor.dtype, [&]<class T>(T) {
      T* const data = static_cast<T*>(tensor.data);
      with_piece(first, tensor.size, misalignment(data) == 0, [&](auto piece) {
        use(data, piece, tabulate<UNROLL>([&](int u) { return piece.load(data, u); }));
      });
    });
  });
}

CK_DEVICE void measure(const Params& params) {
  __shared__ __align__(16) u8 scratch[Team::SCRATCH_BYTES];
  Real sum = 0;
  with_values(params, [&](auto*, auto, const auto& values) {
    unrolled<UNROLL * N>([&](int i) { sum = fma(values[i / N][i % N], values[i / N][i % N], sum); });
  });
  const double total = Team({THREADS, 1}, scratch).sum(double(sum));
  if (threadIdx.x == 0) params.squares[blockIdx.x] = total;
}

CK_DEVICE void scale(const Params& params) {
  const Real factor = params.max_norm / (sqrt(*params.squares) + 1e-6);
  if (factor >= 1) return;
  with_values(params, [&](auto* data, auto piece, const auto& values) {
    unrolled<UNROLL>(
        [&](int u) { piece.store(data, u, tabulate<N>([&](int i) { return values[u][i] * factor; })); });
  });
}

extern "C" __global__ void __launch_bounds__(THREADS) clip_gradients(const __grid_constant__ Params params) {
  CK_STEP(params);
}
