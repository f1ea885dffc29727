// A naive GEMM, for integers and booleans, which cuBLAS does not have, and for matrices of 16-bit floats that
// are too small for the tensor cores. Each thread computes one element,
// D[m, n] = sum over K of A[m, :] * B[:, n].
#include "core/axes.cuh"
#include "core/dtypes.cuh"

using namespace ck;

using Element = CK_ELEMENT;  // Never a signed integer, since wrapping arithmetic gives the same bits.
using Sum = Choose<is_same<Element, float16> || is_same<Element, bfloat16>, float, u64>;
constexpr int THREADS = 256;

struct Params {
  Element* result;  // contiguous
  const u8 *a, *b;
  i64 results, k, a_stride, b_stride;  // The strides are along K, in bytes.
  Axes<2> axes;  // maps an element of D to the offsets of its row of A and its column of B
};

extern "C" __global__ void __launch_bounds__(THREADS) gemm_naive(const __grid_constant__ Params params) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (index >= params.results) return;
  const auto offsets = params.axes.offsets(index);
  const auto load = [](const u8* at) { return convert<Sum>(*reinterpret_cast<const Element*>(at)); };
  Sum sum = 0;
  for (i64 i = 0; i < params.k; ++i) {
    sum +=
        load(params.a + offsets[0] + i * params.a_stride) * load(params.b + offsets[1] + i * params.b_stride);
  }
  params.result[index] = convert<Element>(sum);
}
