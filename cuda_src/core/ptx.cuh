// PTX instructions that kernels for any architecture may use, and that plain C++ cannot express.
#pragma once
#include "core/types.cuh"

namespace ck::ptx {

CK_DEVICE float float16_to_float(u16 bits) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return wide;
}

CK_DEVICE u32 pack_float16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

CK_DEVICE u32 pack_bfloat16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Conversions of pairs of 8-bit floats, which are e5m2 or else e4m3. core/float8.cuh has them for every GPU.
constexpr bool HAS_FLOAT8 = __CUDA_ARCH__ >= 890;

template <bool E5M2>
CK_DEVICE u16 pack_float8(float low, float high) {
  u16 pair;
  if constexpr (E5M2) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

CK_DEVICE u32 e4m3_pair_to_float16(u16 pair) {
  u32 wide;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
  return wide;
}

// The larger of two floats, or NaN if either is.
CK_DEVICE float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

// The next two are accurate to 2 ulp, and flush subnormals to zero.
CK_DEVICE float exp2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

CK_DEVICE float reciprocal_approx(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Its relative error is up to 2^-11.
CK_DEVICE float tanh_approx(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The next four are casts whose source the compiler cannot see through.
CK_DEVICE u8* opaque_shared(const u8* at) {
  u32 address = __cvta_generic_to_shared(at);
  asm("" : "+r"(address));
  return static_cast<u8*>(__cvta_shared_to_generic(address));
}

CK_DEVICE int opaque_bits(float x) {
  int bits;
  asm("mov.b32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

CK_DEVICE Values<u32, 2> opaque_words(u64 x) {
  Values<u32, 2> words;
  asm("mov.b64 {%0, %1}, %2;" : "=r"(words[0]), "=r"(words[1]) : "l"(x));
  return words;
}

CK_DEVICE const u8* opaque_pointer(const u8* at) {
  asm volatile("" : "+l"(at));
  return at;
}

// Makes the compiler forget what it has derived from x.
CK_DEVICE void make_opaque(u32& x) { asm volatile("" : "+r"(x)); }

// 1, which not even ptxas can know. CTAs have only an x axis.
CK_DEVICE int opaque_one() { return blockDim.y; }

// threadIdx.x, read anew. What is derived from it is computed at each use, and holds no registers in between.
CK_DEVICE int fresh_thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Stops the compiler from hoisting values derived from x out of the enclosing loop. For sm_100 and later it
// would hoist so many addresses that registers spill.
CK_DEVICE i64 not_hoisted(i64 x) {
#if __CUDA_ARCH__ >= 1000
  asm volatile("" : "+l"(x));
#endif
  return x;
}

// One 16-byte store. In some loops the compiler splits a plain assignment into four 4-byte stores.
CK_DEVICE void store_global(void* at, const u32 (&words)[4]) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3])
               : "memory");
}

// Like store_global, but the bytes take no room in L1.
CK_DEVICE void store_past_l1(void* at, const u32 (&words)[4]) {
  asm volatile("st.global.L1::no_allocate.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Loads 16 bytes that are read only once. They bypass L1, and L2 fetches their whole 128-byte line.
CK_DEVICE Values<u32, 4> load_once(const void* global) {
  Values<u32, 4> words;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(global));
  return words;
}

CK_DEVICE void prefetch_l1(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }
CK_DEVICE void prefetch_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// The most floats that one atomic instruction can add.
constexpr int ATOMIC_VECTOR = __CUDA_ARCH__ >= 900 ? 4 : 1;

// Adds to 1, 2 or 4 neighbouring floats in global memory, aligned to their size. Each add is atomic.
template <int N>
CK_DEVICE void atomic_add(float* to, const Values<float, N>& x) {
  if constexpr (N == 1 || N > ATOMIC_VECTOR) {
    unrolled<N>([&](int i) { asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to + i), "f"(x[i])); });
  } else if constexpr (N == 2) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(x[0]), "f"(x[1]) : "memory");
  } else {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x[0]), "f"(x[1]), "f"(x[2]),
                 "f"(x[3]));
  }
}

CK_DEVICE u8* dynamic_shared() {
  extern __shared__ __align__(16) u8 dynamic_shared_bytes[];
  return dynamic_shared_bytes;
}

// Synchronises `threads` threads of the CTA, which must be whole warps. __syncthreads uses barrier 0.
CK_DEVICE void named_barrier(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// Programmatic dependent launch (PDL), from sm_90 on. A kernel launched with `pdl` may start once every CTA
// of the previous kernel has called pdl_launch_dependents. Its pdl_wait then blocks until the previous kernel
// has finished and its writes are visible.
CK_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

CK_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Clusters exist from sm_90 on. On older GPUs no launch asks for one, so nothing below is reached.

// Synchronises all threads of the cluster. With PUBLISH, each thread's earlier writes to its own CTA's shared
// memory are visible to the cluster afterwards. Compilers before 12.8 lack the fence for shared memory alone,
// and must release all writes, which costs a GPU-wide fence.
template <bool PUBLISH>
CK_DEVICE void cluster_barrier() {
#if __CUDA_ARCH__ >= 900
  if constexpr (PUBLISH) {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
    asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
  }
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait.acquire;" ::: "memory");
#endif
}

// Maps an address in this CTA's dynamic shared memory to the same offset in CTA `rank` of the cluster.
template <class T>
CK_DEVICE T* map_shared_rank(T* shared, u32 rank) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
#endif
  return shared;
}

}  // namespace ck::ptx
