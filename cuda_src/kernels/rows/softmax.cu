// Softmax and log-softmax of each row, and their gradients. With m = max(x) and l = sum(exp(x - m)):
//
//   softmax:      y = exp(x - m) / l       dx = y * (dy - sum(y * dy))
//   log_softmax:  y = x - m - log(l)       dx = dy - exp(x - m) * sum(dy) / l
//
// The maximum, the sum and the result each take one pass over the row, which is in shared memory if it fits.
#include "core/pdl.cuh"
#include "kernels/rows/row.cuh"

using namespace ck;
using namespace ck::rows;

using M = Math<Element>;

struct Params {
  Arrays arrays;
  Layout layout;
};

struct Normaliser {
  Real maximum = -infinity(), sum = 0;

  template <int INPUTS>
  CK_DEVICE explicit Normaliser(Row<INPUTS>& row) {
    row.read(
        [&](auto, const auto& x, const auto&...) { each(x, [&](int i) { maximum = fmax(maximum, x[i]); }); });
    maximum = row.team.reduce(maximum, [](Real a, Real b) { return fmax(a, b); });
    row.read([&](auto, const auto& x, const auto&...) {
      sum += sum_over(x, [&](int i) { return numerator(x[i]); });
    });
    sum = row.team.sum(sum);
  }

  CK_DEVICE Real numerator(Real x) const { return M::exp(x - maximum); }
};

CK_DEVICE void softmax(Row<1>& row) {
  const Normaliser normaliser(row);
  const M::ScaledExp probability(1 / normaliser.sum);
  row.write([&](auto, const auto& x) {
    return map(x, [&](int i) { return probability(x[i] - normaliser.maximum); });
  });
}

CK_DEVICE void log_softmax(Row<1>& row) {
  const Normaliser normaliser(row);
  const Real log_sum = log(normaliser.sum);
  row.write([&](auto, const auto& x) {
    return map(x, [&](int i) { return x[i] - normaliser.maximum - log_sum; });
  });
}

CK_DEVICE void softmax_grad(Row<2>& row) {
  Real dot = 0;
  row.read(
      [&](auto, const auto& y, const auto& dy) { dot += sum_over(y, [&](int i) { return y[i] * dy[i]; }); });
  dot = row.team.sum(dot);
  row.write([&](auto, const auto& y, const auto& dy) {
    return map(y, [&](int i) { return y[i] * (dy[i] - dot); });
  });
}

// This recomputes the probabilities from x. In 16 bits, exp(y) of the rounded y would be several percent off.
CK_DEVICE void log_softmax_grad(Row<2>& row) {
  const Normaliser normaliser(row);
  Real total = 0;
  row.read([&](auto, const auto&, const auto& dy) { total += sum_over(dy, [&](int i) { return dy[i]; }); });
  const Real scale = row.team.sum(total) / normaliser.sum;
  row.write([&](auto, const auto& x, const auto& dy) {
    return map(x, [&](int i) { return dy[i] - normaliser.numerator(x[i]) * scale; });
  });
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, MIN_BLOCKS)
    softmax_rows(const __grid_constant__ Params params) {
  pdl_if_small_grid();
  Row<CK_INPUTS> row(params.layout, params.arrays);
  CK_OP(row);
  row.team.leave();
}
