// Stands in for cuda_src/core/ptx.cuh, which says what each function means.
#pragma once
#include "core/types.cuh"

namespace emulator {
inline float flush(float x) { return fabs(x) < 0x1p-126f ? copysign(0.f, x) : x; }
}  // namespace emulator

namespace ck::ptx {

CK_DEVICE float float16_to_float(u16 bits) { return emulator::float16_to_float(bits); }
CK_DEVICE u32 pack_float16(float low, float high) {
  return u32(emulator::to_float16(high)) << 16 | emulator::to_float16(low);
}
CK_DEVICE u32 pack_bfloat16(float low, float high) {
  return u32(emulator::to_bfloat16(high)) << 16 | emulator::to_bfloat16(low);
}

// The emulator runs core/float8.cuh's bit arithmetic, so these two are never called.
constexpr bool HAS_FLOAT8 = false;
template <bool E5M2>
CK_DEVICE u16 pack_float8(float, float) {
  __builtin_trap();
}
CK_DEVICE u32 e4m3_pair_to_float16(u16) { __builtin_trap(); }

CK_DEVICE float max_or_nan(float a, float b) { return a != a || b != b ? not_a_number() : fmax(a, b); }

CK_DEVICE float exp2_approx(float x) { return emulator::flush(exp2(x)); }
CK_DEVICE float reciprocal_approx(float x) { return emulator::flush(1 / emulator::flush(x)); }

CK_DEVICE float tanh_approx(float x) { return tanh(x); }

CK_DEVICE u8* opaque_shared(const u8* at) { return const_cast<u8*>(at); }
CK_DEVICE int opaque_bits(float x) { return bit_cast<int>(x); }
CK_DEVICE Values<u32, 2> opaque_words(u64 x) { return bit_cast<Values<u32, 2>>(x); }
CK_DEVICE const u8* opaque_pointer(const u8* at) { return at; }
CK_DEVICE void make_opaque(u32&) {}
CK_DEVICE int fresh_thread_index() { return threadIdx.x; }
CK_DEVICE int opaque_one() { return 1; }
CK_DEVICE i64 not_hoisted(i64 x) { return x; }

CK_DEVICE void store_global(void* at, const u32 (&words)[4]) {
  *static_cast<uint4*>(at) = uint4{words[0], words[1], words[2], words[3]};
}

CK_DEVICE void store_past_l1(void* at, const u32 (&words)[4]) { store_global(at, words); }

CK_DEVICE Values<u32, 4> load_once(const void* global) {
  const uint4 words = *static_cast<const uint4*>(global);
  return {words.x, words.y, words.z, words.w};
}

CK_DEVICE void prefetch_l1(const void*) {}
CK_DEVICE void prefetch_l2(const void*) {}

constexpr int ATOMIC_VECTOR = 1;

template <int N>
CK_DEVICE void atomic_add(float* to, const Values<float, N>& x) {
  for (int i = 0; i < N; ++i) to[i] = emulator::flush(to[i] + emulator::flush(x[i]));
}

CK_DEVICE u8* dynamic_shared() { return emulator::dynamic_shared(); }

CK_DEVICE void named_barrier(int number, int threads) { emulator::named_barrier(number, threads); }

CK_DEVICE void pdl_launch_dependents() {}
CK_DEVICE void pdl_wait() {}

template <bool PUBLISH>
CK_DEVICE void cluster_barrier() {
  emulator::cluster_barrier();
}

template <class T>
CK_DEVICE T* map_shared_rank(T* shared, u32 rank) {
  return static_cast<T*>(emulator::map_shared_rank(shared, rank));
}

}  // namespace ck::ptx
