// A warp's GEMM by mma.sync, in steps of 16 x 16 x 16, for float16, bfloat16 and float32.
//
// The tensor cores have no float32, so such a value is split into two TF32 values, high + low, and a product
// becomes three (3xTF32). See Ootomo and Yokota, "Recovering single precision accuracy from Tensor Cores
// while surpassing the FP32 theoretical peak performance", arXiv:2203.03341.
#pragma once
#include "sm80/accumulator.cuh"
#include "sm80/mma.cuh"

namespace ck::sm80 {

// A lane's share of a 16 x 16 operand, which consists of four 8 x 8 matrices. Of each, lane l has the pair of
// values in row l / 4 that starts at k = 2 (l % 4). For A the second matrix has the next rows, and for B it
// has the next k.
template <class T>
struct Fragment {
  Values<u32, 4> pairs;
};

template <>
struct Fragment<float> {
  u32 high[4][2], low[4][2];

  // `high` is x rounded to TF32's 11 bits. The tensor cores cut `low` to 11 bits too, which loses at most the
  // last bit of x. If x is infinite, `low` is NaN.
  CK_DEVICE void set(int matrix, int which, float x) {
    high[matrix][which] = __float_as_uint(x) + 0x1000 & 0xffffe000;
    low[matrix][which] = __float_as_uint(x - __uint_as_float(high[matrix][which]));
  }
};

// An accumulator as the operand A of another GEMM.
template <class T, int N, int WARP_ROWS>
CK_DEVICE auto as_operand(const Accumulator<N, WARP_ROWS>& x) {
  return [&x](int row, int k) {
    Fragment<T> a;
    if constexpr (sizeof(T) == 2) {
      x.template to_fragment<T>(k, a.pairs.items, row);
    } else {
      unrolled<8>([&](int i) { a.set(i / 2, i % 2, x[x.square(row, k) + i]); });
    }
    return a;
  };
}

// How the three products are summed. It matters only in float32.
enum class Products {
  plain,
  swapped,        // gives the very bits of a plain B A^T, transposed
  with_infinity,  // is slower, but an infinite operand makes the sum infinite, and not NaN
};

// sum += A B^T, for the left (0) or right (1) half of B's rows.
template <Products PRODUCTS, class T>
CK_DEVICE void multiply_add(Values<float, 4>& sum, const Fragment<T>& a, const Fragment<T>& b, int half) {
  if constexpr (sizeof(T) == 2) {
    ptx::mma_sync<is_same<T, bfloat16>>(sum, a.pairs, b.pairs[2 * half], b.pairs[2 * half + 1]);
  } else {
    // The tensor cores truncate as they add. So they only sum a few terms, starting from zero and with the
    // small ones, and an ordinary addition takes that part to the total.
    Values<float, 4> part = {};
    const auto add = [&](const u32(&left)[4][2], const u32(&right)[4][2], int k) {
      ptx::mma_sync_tf32(part, {left[2 * k][0], left[2 * k + 1][0], left[2 * k][1], left[2 * k + 1][1]},
                         right[2 * half + k][0], right[2 * half + k][1]);
    };
    unrolled<2>([&](int k) {
      if (PRODUCTS == Products::swapped) add(a.high, b.low, k);
      add(a.low, b.high, k);
      if (PRODUCTS != Products::swapped) add(a.high, b.low, k);
    });
    unrolled<2>([&](int k) { add(a.high, b.high, k); });
    if constexpr (PRODUCTS == Products::with_infinity) {
      const Values<float, 4> precise = part;
      part = {};
      unrolled<2>([&](int k) { add(a.high, b.high, k); });
      unrolled<4>([&](int i) { part[i] = isinf(part[i]) ? part[i] : precise[i]; });
    }
    unrolled<4>([&](int i) { sum[i] += part[i]; });
  }
}

// Calls body(), if ALONE as a loop that runs once. ptxas then cannot start what follows early, which in a
// long run of float32 steps it does until it spills.
template <bool ALONE, class Body>
CK_DEVICE void schedule(Body body) {
  if constexpr (ALONE) {
#pragma unroll 1
    for (int i = 0; i < ptx::opaque_one(); ++i) body();
  } else {
    body();
  }
}

// sum += A B^T over K terms. a(row, k) and b(row, k) give the fragment that starts there.
template <int K, Products PRODUCTS = Products::plain, int N, int WARP_ROWS, class A, class B>
CK_DEVICE void gemm(Accumulator<N, WARP_ROWS>& sum, A a, B b) {
  constexpr bool IS_SPLIT = is_same<decltype(a(0, 0)), Fragment<float>>;
  unrolled<K / 16>([&](int k) {
    const auto left = tabulate<WARP_ROWS / 16>([&](int m) { return a(16 * m, 16 * k); });
    unrolled<N / 16>([&](int n) {
      schedule<IS_SPLIT && PRODUCTS == Products::with_infinity>([&] {
        const auto right = b(16 * n, 16 * k);
        unrolled<WARP_ROWS / 8>([&](int j) {
          const int m = j / 2, half = j % 2, first = sum.square(16 * m, 16 * n) + 4 * half;
          auto four = tabulate<4>([&](int i) { return sum[first + i]; });
          multiply_add<PRODUCTS>(four, left[m], right, half);
          unrolled<4>([&](int i) { sum[first + i] = four[i]; });
        });
      });
    });
  });
}

// An operand from its term `first` on.
template <class Operand>
CK_DEVICE auto from_term(Operand operand, int first) {
  return [=](int row, int k) { return operand(row, first + k); };
}

// `gemm` for operands in shared memory. In float32 it is a loop, whose body has just enough independent
// products to hide their latency.
template <int K, Products PRODUCTS = Products::plain, int N, int WARP_ROWS, class A, class B>
CK_DEVICE void gemm_from_shared(Accumulator<N, WARP_ROWS>& sum, A a, B b) {
  constexpr bool IS_SPLIT = is_same<decltype(a(0, 0)), Fragment<float>>;
  constexpr int STEP = !IS_SPLIT ? K : N * WARP_ROWS <= 512 && K % 32 == 0 ? 32 : 16;
#pragma unroll 1
  for (int i = 0; i < K / STEP; ++i)
    gemm<STEP, PRODUCTS>(sum, from_term(a, i * STEP), from_term(b, i * STEP));
}

}  // namespace ck::sm80
