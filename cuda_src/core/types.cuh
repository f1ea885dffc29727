// Scalar types and small generic helpers. NVRTC has no standard headers, and using the toolkit's would add a
// dependency.
#pragma once

#define CK_DEVICE __device__ __forceinline__

namespace ck {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <bool FIRST, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B>
using Choose = typename Choice<FIRST, A, B>::Type;

template <int K, class First, class... Rest>
struct Pick : Pick<K - 1, Rest...> {};
template <class First, class... Rest>
struct Pick<0, First, Rest...> {
  using Type = First;
};
template <int K, class... Types>
using Nth = typename Pick<K, Types...>::Type;

// A fixed-size array that can be passed and returned by value, like std::array.
template <class T, int N>
struct Values {
  static constexpr int size = N;
  T items[N];

  CK_DEVICE T& operator[](int i) { return items[i]; }
  CK_DEVICE const T& operator[](int i) const { return items[i]; }
};

// Returns {make(0), ..., make(N - 1)}.
template <int N, class Make>
CK_DEVICE auto tabulate(Make make) {
  Values<decltype(make(0)), N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = make(i);
  return values;
}

// Calls body(0), ..., body(N - 1), unrolled, so that arrays indexed by the argument stay in registers.
template <int N, class Body>
CK_DEVICE void unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < N; ++i) body(i);
}

// Calls body<0>(), ..., body<N - 1>(), for a body that needs the index as a constant.
template <int N, class Body>
CK_DEVICE void for_each_index(Body body) {
  if constexpr (N > 0) for_each_index<N - 1>(body), body.template operator()<N - 1>();
}

// Binary search for the last i < count for which holds(i). It must be true from 0 to that i, and false after.
template <class Holds>
CK_DEVICE int last_where(int count, Holds holds) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (holds(middle) ? low : high) = middle;
  }
  return low;
}

template <class To, class From>
CK_DEVICE To bit_cast(const From& x) {
  return __builtin_bit_cast(To, x);
}

constexpr u32 ALL_LANES = 0xffffffff;

// Tells the compiler that all lanes hold the same value. Values derived from it, such as wgmma descriptors,
// can then stay in uniform registers.
CK_DEVICE int warp_uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }

// The member that a variant of a kernel has no use for.
struct Nothing {};

CK_DEVICE float infinity() { return __int_as_float(0x7f800000); }
CK_DEVICE float not_a_number() { return __int_as_float(0x7fffffff); }

}  // namespace ck
