// One elementwise op on arrays of one float type whose rows are whole, aligned chunks.
#include "kernels/elementwise/operands.cuh"

using namespace ck;
using namespace ck::elementwise;

using Element = CK_ELEMENT;
using Real = Wide<Element>;
constexpr Op OP = Op::CK_OP;
constexpr int THREADS = 128, N = PER_CHUNK<Element>, UNROLL = CK_UNROLL;

struct Params {
  Pointers pointers;
  i64 chunks;
  Access access[MAX_OPERANDS];
  Axes<OPERANDS> axes;  // over chunks
};

extern "C" __global__ void __launch_bounds__(THREADS)
    elementwise_aligned(const __grid_constant__ Params params) {
  const i64 first = i64(blockIdx.x) * (UNROLL * THREADS) + threadIdx.x;
  // All loads start before any is used.
  Chunk loaded[UNROLL][OPERANDS] = {};
  u8* destinations[UNROLL];
  unrolled<UNROLL>([&](int u) {
    if (first + u * THREADS >= params.chunks) return;
    const auto offsets = params.axes.offsets(first + u * THREADS);
    destinations[u] = params.pointers.of[0] + offsets[0];
    unrolled<INPUTS>([&](int input) {
      const int k = input + 1;
      const u8* const at = params.pointers.of[k] + offsets[k];
      if (params.access[k] == Access::contiguous) loaded[u][k] = load_chunk(at);
      if (params.access[k] == Access::repeated) loaded[u][k] = load_chunk<sizeof(Element)>(at);
    });
  });

  unrolled<UNROLL>([&](int u) {
    if (first + u * THREADS >= params.chunks) return;
    if constexpr (OP == Op::move) {
      const bool repeated = params.access[1] == Access::repeated;
      store_chunk(destinations[u], repeated ? repeat_first<Element>(loaded[u][1]) : loaded[u][1]);
    } else {
      const auto inputs = tabulate<INPUTS>([&](int input) {
        const int k = input + 1;
        const auto values = unpack<Element, Real>(loaded[u][k]);
        if (params.access[k] == Access::contiguous) return values;
        const Real value = params.access[k] == Access::scalar ? params.pointers.scalar<Real>(k) : values[0];
        return tabulate<N>([&](int) { return value; });
      });
      store_chunk(destinations[u], pack<Element>(apply<OP, Element>(inputs)));
    }
  });
}
