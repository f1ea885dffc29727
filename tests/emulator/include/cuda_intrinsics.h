// CUDA's barriers, warp operations, memory accesses and integer intrinsics.
#pragma once
#include "cuda_language.h"

namespace emulator {

template <class T>
T shuffle(WarpOperation operation, unsigned mask, T x, unsigned source) {
  static_assert(sizeof(T) <= sizeof(Word));
  Word word = 0;
  __builtin_memcpy(&word, &x, sizeof x);
  __builtin_memcpy(&x, meet_warp(operation, mask, word) + source, sizeof x);
  return x;
}

inline unsigned lane() { return threadIdx.x % WARP_SIZE; }

}  // namespace emulator

inline void __syncthreads() { emulator::block_barrier(); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::meet_warp(emulator::WarpOperation::sync, mask, 0); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}
inline void __nanosleep(unsigned) { emulator::yield(); }
[[noreturn]] inline void __trap() { emulator::fault("the kernel trapped"); }

template <class T>
T __shfl_sync(unsigned mask, T x, int source, unsigned width = 32) {
  const unsigned first = emulator::lane() / width * width;
  return emulator::shuffle(emulator::WarpOperation::shuffle, mask, x, first + source % width);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T x, int bits, unsigned width = 32) {
  const unsigned lane = emulator::lane(), source = lane ^ (bits & 31);
  const bool exists = source / width <= lane / width;
  return emulator::shuffle(emulator::WarpOperation::shuffle_xor, mask, x, exists ? source : lane);
}

template <class T>
T __shfl_up_sync(unsigned mask, T x, unsigned delta, unsigned width = 32) {
  const unsigned lane = emulator::lane();
  const bool exists = lane % width >= delta % 32;
  return emulator::shuffle(emulator::WarpOperation::shuffle_up, mask, x, exists ? lane - delta % 32 : lane);
}

template <class T>
T __shfl_down_sync(unsigned mask, T x, unsigned delta, unsigned width = 32) {
  const unsigned lane = emulator::lane();
  const bool exists = lane % width + delta % 32 < width;
  return emulator::shuffle(emulator::WarpOperation::shuffle_down, mask, x, exists ? lane + delta % 32 : lane);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  return emulator::lanes_that_brought(emulator::WarpOperation::ballot, mask, vote, true);
}
inline int __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, !vote) == 0; }

inline unsigned __reduce_max_sync(unsigned mask, unsigned x) {
  for (int distance = 1; distance < 32; distance *= 2) {
    const unsigned other = __shfl_xor_sync(mask, x, distance);
    x = other > x ? other : x;
  }
  return x;
}

inline int __syncthreads_or(bool vote) {
  static bool any;
  any = false;
  __syncthreads();
  any |= vote;
  __syncthreads();
  const bool result = any;
  __syncthreads();
  return result;
}

inline int __syncthreads_count(bool vote) {
  static int count = -1;  // initialised, so that it is not taken for static shared memory
  count = 0;
  __syncthreads();
  count += vote;
  __syncthreads();
  const int result = count;
  __syncthreads();
  return result;
}

template <class T>
unsigned __match_any_sync(unsigned mask, T x) {
  emulator::Word word = 0;
  __builtin_memcpy(&word, &x, sizeof x);
  return emulator::lanes_that_brought(emulator::WarpOperation::match, mask, word, word);
}

#define EMULATOR_LOAD(name) \
  template <class T>        \
  T name(const T* from) {   \
    return *from;           \
  }
EMULATOR_LOAD(__ldg)
EMULATOR_LOAD(__ldcs)
EMULATOR_LOAD(__ldcg)

#define EMULATOR_STORE(name)  \
  template <class T, class U> \
  void name(T* to, U x) {     \
    *to = x;                  \
  }
EMULATOR_STORE(__stcs)
EMULATOR_STORE(__stcg)

// Threads are switched only where they wait, so every access is already atomic.
#define EMULATOR_ATOMIC(name, result) \
  template <class T>                  \
  T name(T* at, decltype(T()) x) {    \
    const T old = *at;                \
    *at = (result);                   \
    return old;                       \
  }
EMULATOR_ATOMIC(atomicAdd, old + x)
EMULATOR_ATOMIC(atomicOr, old | x)
EMULATOR_ATOMIC(atomicMin, x < old ? x : old)
EMULATOR_ATOMIC(atomicMax, x > old ? x : old)
EMULATOR_ATOMIC(atomicExch, x)
EMULATOR_ATOMIC(atomicInc, old >= x ? 0 : old + 1)

template <class T>
T atomicCAS(T* at, decltype(T()) expected, decltype(T()) x) {
  const T old = *at;
  if (old == expected) *at = x;
  return old;
}

#define atomicAdd_system atomicAdd
#define atomicMax_system atomicMax
#define atomicCAS_system atomicCAS

#define EMULATOR_BIT_CAST(name, From, To) \
  inline To name(From x) { return __builtin_bit_cast(To, x); }
EMULATOR_BIT_CAST(__float_as_uint, float, unsigned)
EMULATOR_BIT_CAST(__float_as_int, float, int)
EMULATOR_BIT_CAST(__uint_as_float, unsigned, float)
EMULATOR_BIT_CAST(__int_as_float, int, float)
EMULATOR_BIT_CAST(__double_as_longlong, double, long long)
EMULATOR_BIT_CAST(__longlong_as_double, long long, double)
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline double __hiloint2double(int high, unsigned low) {
  return __longlong_as_double(1ll * high << 32 | low);
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return __uint128_t(a) * b >> 64;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return (1ull * high << 32 | low) >> by % 32;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return (1ull * high << 32 | low) >> (32 - by % 32);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = 1ull * high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
