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
  float values[4][2];
};

// How a GEMM treats float32. Other types are not affected.
enum class Products {
  plain,          // An operand that is infinite, or rounds to infinity in TF32, gives NaN.
  swapped,        // The same, with the very bits of a plain B A^T, transposed.
  any_finite_b,   // B may be as large as a float32 can, which costs its last bit.
  with_infinity,  // It is slower, but any operand acts as it would unsplit.
};

// A float32 fragment as high + low. The tensor cores read only the upper 11 bits of each.
struct SplitFragment {
  u32 high[4][2], low[4][2];
};

// `high` is normally rounded. Then `low` loses at most the value's last bit.
template <Products PRODUCTS, bool IS_B, class T>
CK_DEVICE auto split(const Fragment<T>& x) {
  if constexpr (sizeof(T) == 2) {
    return x;
  } else {
    constexpr u32 TF32_BITS = 0xffffe000, HALF_UNIT = 0x1000;
    constexpr bool TRUNCATES = IS_B && PRODUCTS == Products::any_finite_b;
    SplitFragment parts;
    unrolled<8>([&](int i) {
      const float value = x.values[i / 2][i % 2];
      const bool rounds = PRODUCTS == Products::with_infinity ? fabsf(value) < 0x1.ffep127f : !TRUNCATES;
      const u32 high = __float_as_uint(value) + (rounds ? HALF_UNIT : 0) & TF32_BITS;
      parts.high[i / 2][i % 2] = high;
      parts.low[i / 2][i % 2] = __float_as_uint(value - __uint_as_float(high)) + (TRUNCATES ? HALF_UNIT : 0);
    });
    return parts;
  }
}

// An accumulator as the operand A of another GEMM.
template <class T, int N, int WARP_ROWS>
CK_DEVICE auto as_operand(const Accumulator<N, WARP_ROWS>& x) {
  return [&x](int row, int k) {
    Fragment<T> a;
    if constexpr (sizeof(T) == 2) {
      x.template to_fragment<T>(k, a.pairs.items, row);
    } else {
      unrolled<8>([&](int i) { a.values[i / 2][i % 2] = x[x.square(row, k) + i]; });
    }
    return a;
  };
}

// sum += A B^T, for the left (0) or right (1) half of B's rows.
template <Products, class T>
CK_DEVICE void multiply_add(Values<float, 4>& sum, const Fragment<T>& a, const Fragment<T>& b, int half) {
  ptx::mma_sync<is_same<T, bfloat16>>(sum, a.pairs, b.pairs[2 * half], b.pairs[2 * half + 1]);
}

template <Products PRODUCTS>
CK_DEVICE void multiply_add(Values<float, 4>& sum, const SplitFragment& a, const SplitFragment& b, int half) {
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

// Calls body(). If FENCED, it does so in a loop that runs once. ptxas then cannot start what follows early,
// which in a long run of float32 steps it does until it spills.
template <bool FENCED, class Body>
CK_DEVICE void run_in_order(Body body) {
  if constexpr (FENCED) {
#pragma unroll 1
    for (int i = 0; i < ptx::opaque_one(); ++i) body();
  } else {
    body();
  }
}

// sum += A B^T over K terms. a(row, k) and b(row, k) give the fragment that starts there. Unless FENCE_EVERY
// is 0, B's fragments are taken in fenced runs of that many.
template <int K, Products PRODUCTS = Products::plain, int FENCE_EVERY = 0, int N, int WARP_ROWS, class A,
          class B>
CK_DEVICE void gemm(Accumulator<N, WARP_ROWS>& sum, A a, B b) {
  constexpr int RUN = FENCE_EVERY ? FENCE_EVERY : 1;
  unrolled<K / 16>([&](int k) {
    const auto left =
        tabulate<WARP_ROWS / 16>([&](int m) { return split<PRODUCTS, false>(a(16 * m, 16 * k)); });
    const auto step = [&](int n) {
      const auto right = split<PRODUCTS, true>(b(16 * n, 16 * k));
      unrolled<WARP_ROWS / 8>([&](int j) {
        const int m = j / 2, half = j % 2, first = sum.square(16 * m, 16 * n) + 4 * half;
        auto four = tabulate<4>([&](int i) { return sum[first + i]; });
        multiply_add<PRODUCTS>(four, left[m], right, half);
        unrolled<4>([&](int i) { sum[first + i] = four[i]; });
      });
    };
    unrolled<N / 16 / RUN>([&](int run) {
      run_in_order<FENCE_EVERY != 0>([&] { unrolled<RUN>([&](int i) { step(run * RUN + i); }); });
    });
  });
}

// An operand from k = `first` on.
template <class Operand>
CK_DEVICE auto from_k(Operand operand, int first) {
  return [=](int row, int k) { return operand(row, first + k); };
}

// `gemm` for operands in shared memory. In float32 it is a loop, whose body has just enough independent
// products to hide their latency.
template <int K, Products PRODUCTS = Products::plain, int N, int WARP_ROWS, class A, class B>
CK_DEVICE void gemm_from_shared(Accumulator<N, WARP_ROWS>& sum, A a, B b) {
  constexpr bool IS_SPLIT = is_same<decltype(a(0, 0)), Fragment<float>>;
  constexpr int STEP = !IS_SPLIT ? K : N * WARP_ROWS <= 512 && K % 32 == 0 ? 32 : 16;
#pragma unroll 1
  for (int i = 0; i < K / STEP; ++i) gemm<STEP, PRODUCTS>(sum, from_k(a, i * STEP), from_k(b, i * STEP));
}

}  // namespace ck::sm80
