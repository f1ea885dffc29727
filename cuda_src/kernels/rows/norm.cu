// LayerNorm and RMSNorm of each row of x, or of x + residual, and the gradient with respect to that row:
//
//   y = (x - mean) / sqrt(variance + eps) * weight + bias
//
// RMSNorm takes the mean to be 0. The variance is summed around the mean, in a pass of its own, so a large
// mean causes no cancellation. moments.cuh gives dx, and norm_parameters.cu the parameters' gradients.
//
// Ba, Kiros and Hinton, "Layer Normalization", arXiv:1607.06450.
// Zhang and Sennrich, "Root Mean Square Layer Normalization", arXiv:1910.07467.
#include "core/pdl.cuh"
#include "kernels/rows/moments.cuh"
#include "kernels/rows/row.cuh"

using namespace ck;
using namespace ck::rows;

constexpr int FEW_ROWS = 128, LINE_ELEMENTS = 128 / sizeof(Element);

struct Params {
  Arrays arrays;
  Layout layout;
  const Element *weight, *bias;  // contiguous, or null
  Moments<Real>* moments;
  Element* total;  // contiguous: the sum that add_forward writes, or its gradient that add_backward reads
  double eps;
  int centred;
};

// Presents x + residual with the interface of a Row<1>. The sum is rounded to the element type first, so that
// the forward pass normalises the same values that the backward pass reads.
struct SummedRow {
  Row<2>& both;
  Team& team;

  template <class Pass>
  static CK_DEVICE auto on_sum(Pass pass) {
    return [=]<int SIZE>(auto column, const Values<Real, SIZE>& x, const auto& residual) {
      const Chunk rounded = pack<Element>(map(x, [&](int i) { return x[i] + residual[i]; }));
      return pass(column, unpack<Element, Real, SIZE>(rounded));
    };
  }

  CK_DEVICE bool is_leader() const { return both.is_leader(); }
  CK_DEVICE void read(auto pass) const { both.read(on_sum(pass)); }
  CK_DEVICE void write(auto pass) const { both.write(on_sum(pass)); }
};

template <class Input>
CK_DEVICE void forward(const Params& params, Input& row) {
  const Real inverse_width = 1 / Real(params.layout.width);
  Real mean = 0;
  if (params.centred) {
    row.read([&](auto, const auto& x) { mean += sum_over(x, [&](int i) { return x[i]; }); });
    mean = row.team.sum(mean) * inverse_width;
  }

  Values<Real, 2> sums = {};
  row.read([&](auto, const auto& x) {
    sums[0] += sum_over(x, [&](int i) { return x[i] - mean; });
    sums[1] += sum_over(x, [&](int i) { return (x[i] - mean) * (x[i] - mean); });
  });
  sums = row.team.sum(sums);
  // The mean of x - mean is the rounding error of the mean.
  const Real residue = params.centred ? sums[0] * inverse_width : 0;
  const Real variance = sums[1] * inverse_width - residue * residue;
  const Real scale = rsqrt((variance < 0 ? 0 : variance) + Real(params.eps));
  const Moments<Real> moments = {mean, scale, -residue * scale};
  if (row.is_leader()) params.moments[row.team.index] = moments;

  row.write([&]<int SIZE>(auto column, const Values<Real, SIZE>& x) {
    const auto weight = load_or<SIZE>(params.weight, column, 1), bias = load_or<SIZE>(params.bias, column, 0);
    return map(x, [&](int i) { return fma(moments.normalise(x[i]), weight[i], bias[i]); });
  });
}

CK_DEVICE void add_forward(const Params& params, Row<2>& row) {
  row.write(params.total + row.team.index * params.layout.width,
            [](auto, const auto& x, const auto& residual) {
              return map(x, [&](int i) { return x[i] + residual[i]; });
            });
  SummedRow sum{row, row.team};
  forward(params, sum);
}

template <bool ADDS = false>
CK_DEVICE void backward(const Params& params, Row<2>& row) {
  const Moments<Real> moments = row.exists ? params.moments[row.team.index] : Moments<Real>{};
  Values<Real, 2> sums = {};
  row.read([&]<int SIZE>(auto column, const Values<Real, SIZE>& x, const auto& dy) {
    const auto weight = load_or<SIZE>(params.weight, column, 1);
    sums[0] += sum_over(x, [&](int i) { return dy[i] * weight[i]; });
    sums[1] += sum_over(x, [&](int i) { return dy[i] * weight[i] * moments.normalise(x[i]); });
  });
  const InputGradient<Real> gradient(moments, row.team.sum(sums), 1 / Real(params.layout.width),
                                     params.centred);
  row.write([&]<int SIZE>(auto column, const Values<Real, SIZE>& x, const auto& dy) {
    const auto weight = load_or<SIZE>(params.weight, column, 1);
    auto dx = map(x, [&](int i) { return gradient(dy[i] * weight[i], moments.normalise(x[i])); });
    if constexpr (ADDS) {
      const auto dtotal = load_or<SIZE>(params.total, row.team.index * params.layout.width + column, 0);
      each(x, [&](int i) { dx[i] += dtotal[i]; });
    }
    return dx;
  });
}

CK_DEVICE void add_backward(const Params& params, Row<2>& row) { backward<true>(params, row); }

extern "C" __global__ void __launch_bounds__(MAX_THREADS, MIN_BLOCKS)
    norm_rows(const __grid_constant__ Params params) {
  pdl_if_small_grid();
  Row<CK_INPUTS> row(params.layout, params.arrays, /*waits=*/false);
  // With few rows the time is a chain of latencies, and the parameters' would come last in it. With many,
  // prefetches of the same lines would queue in L2.
  if (const int column = row.team.rank * LINE_ELEMENTS;
      params.layout.rows <= FEW_ROWS && column < params.layout.width) {
    if (params.weight) ptx::prefetch_l1(params.weight + column);
    if (params.bias) ptx::prefetch_l1(params.bias + column);
  }
  // The results would push a weight and a bias out of L1, and every row reads those again. With only one of
  // them, or with two inputs, stores are left as they are: bypassing L1 has a small cost of its own.
  row.stores_past_l1 = CK_INPUTS == 1 && params.weight && params.bias;
  row.wait();
  CK_OP(params, row);
  row.team.leave();
}
