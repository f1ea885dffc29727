// The wgmma instruction for each width N in use. Inline PTX must name every accumulator, hence the macros.
#pragma once
#include "core/floats.cuh"

namespace ck::sm90 {

// D = A B, or D += A B if `add`, where A is 64 x 16 and B is 16 x N. An operand in shared memory is given by
// the low word of its descriptor. The high word is always 0x40000040, which means the 128-byte swizzle and
// 1024 bytes between groups of 8 rows.
//   from_shared:    both operands are K-major, unless a template argument makes one MN-major.
//   from_registers: A is in registers, and B is MN-major unless a template argument says otherwise.
//   from_fp8:       K is 32, both operands are K-major, and each is e4m3 or e5m2. A may be in registers.
template <int N>
struct Wgmma;

// clang-format off
#define CK_SLOTS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define CK_SLOTS_32 CK_SLOTS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define CK_SLOTS_48 CK_SLOTS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define CK_SLOTS_64 CK_SLOTS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define CK_SLOTS_80 CK_SLOTS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define CK_SLOTS_96 CK_SLOTS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define CK_SLOTS_112 CK_SLOTS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define CK_SLOTS_128 CK_SLOTS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define CK_SLOTS_144 CK_SLOTS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define CK_SLOTS_160 CK_SLOTS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define CK_SLOTS_176 CK_SLOTS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define CK_SLOTS_192 CK_SLOTS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define CK_SLOTS_208 CK_SLOTS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define CK_SLOTS_224 CK_SLOTS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define CK_SLOTS_240 CK_SLOTS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define CK_SLOTS_256 CK_SLOTS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define CK_BIND(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                   "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define CK_BIND_16 CK_BIND(0)
#define CK_BIND_32 CK_BIND_16, CK_BIND(8)
#define CK_BIND_48 CK_BIND_32, CK_BIND(16)
#define CK_BIND_64 CK_BIND_48, CK_BIND(24)
#define CK_BIND_80 CK_BIND_64, CK_BIND(32)
#define CK_BIND_96 CK_BIND_80, CK_BIND(40)
#define CK_BIND_112 CK_BIND_96, CK_BIND(48)
#define CK_BIND_128 CK_BIND_112, CK_BIND(56)
#define CK_BIND_144 CK_BIND_128, CK_BIND(64)
#define CK_BIND_160 CK_BIND_144, CK_BIND(72)
#define CK_BIND_176 CK_BIND_160, CK_BIND(80)
#define CK_BIND_192 CK_BIND_176, CK_BIND(88)
#define CK_BIND_208 CK_BIND_192, CK_BIND(96)
#define CK_BIND_224 CK_BIND_208, CK_BIND(104)
#define CK_BIND_240 CK_BIND_224, CK_BIND(112)
#define CK_BIND_256 CK_BIND_240, CK_BIND(120)

#define CK_ISSUE(N, FORM, ADD, B, SETUP, OPERANDS, ...)                                                   \
  asm volatile("{ .reg .pred add; .reg .b64 a, b; setp.ne.b32 add, " ADD ", 0;"                           \
               " mov.b64 b, {" B ", 0x40000040};" SETUP                                                   \
               " wgmma.mma_async.sync.aligned.m64n" #N FORM " {" CK_SLOTS_##N "}, " OPERANDS "; }" \
               : CK_BIND_##N : "r"(u32(add)), "r"(b), __VA_ARGS__)

#define CK_ISSUE_FOR_T(N, ...) \
  if constexpr (is_same<T, float16>) CK_ISSUE(N, "k16.f32.f16.f16", __VA_ARGS__); \
  else CK_ISSUE(N, "k16.f32.bf16.bf16", __VA_ARGS__)

#define CK_ISSUE_FOR_B(N, A_TYPE, ...) \
  if constexpr (B_E5M2) CK_ISSUE(N, "k32.f32." A_TYPE ".e5m2", __VA_ARGS__); \
  else CK_ISSUE(N, "k32.f32." A_TYPE ".e4m3", __VA_ARGS__)

#define CK_ISSUE_FOR_FP8(N, ...) \
  if constexpr (A_E5M2) { CK_ISSUE_FOR_B(N, "e5m2", __VA_ARGS__); } else { CK_ISSUE_FOR_B(N, "e4m3", __VA_ARGS__); }

// The arguments after N are the numbers of the seven asm operands that follow the N / 2 accumulators.
#define CK_WGMMA(N, ADD, B, A0, A1, A2, A3, MAJOR)                                                        \
  template <>                                                                                             \
  struct Wgmma<N> {                                                                                       \
    template <class T, int A_MN_MAJOR = 0, int B_MN_MAJOR = 0>                                            \
    static CK_DEVICE void from_shared(float (&d)[N / 2], u32 a, u32 b, bool add) {                        \
      CK_ISSUE_FOR_T(N, ADD, B, " mov.b64 a, {" A0 ", 0x40000040};", "a, b, add, 1, 1, " A1 ", " A2,      \
                     "r"(a), "n"(A_MN_MAJOR), "n"(B_MN_MAJOR));                                           \
    }                                                                                                     \
    template <class T, int B_MN_MAJOR = 1>                                                                \
    static CK_DEVICE void from_registers(float (&d)[N / 2], const u32* a, u32 b, bool add) {              \
      CK_ISSUE_FOR_T(N, ADD, B, "", "{" A0 ", " A1 ", " A2 ", " A3 "}, b, add, 1, 1, " MAJOR,             \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "n"(B_MN_MAJOR));                        \
    }                                                                                                     \
    template <bool A_E5M2, bool B_E5M2>                                                                   \
    static CK_DEVICE void from_fp8(float (&d)[N / 2], u32 a, u32 b, bool add) {                           \
      CK_ISSUE_FOR_FP8(N, ADD, B, " mov.b64 a, {" A0 ", 0x40000040};", "a, b, add, 1, 1", "r"(a))         \
    }                                                                                                     \
    template <bool A_E5M2, bool B_E5M2>                                                                   \
    static CK_DEVICE void from_fp8(float (&d)[N / 2], const Values<u32, 4>& a, u32 b, bool add) {         \
      CK_ISSUE_FOR_FP8(N, ADD, B, "", "{" A0 ", " A1 ", " A2 ", " A3 "}, b, add, 1, 1",                   \
                       "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))                                        \
    }                                                                                                     \
  };

CK_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
CK_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
CK_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
CK_WGMMA(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62")
CK_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
CK_WGMMA(144, "%72", "%73", "%74", "%75", "%76", "%77", "%78")
CK_WGMMA(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86")
CK_WGMMA(176, "%88", "%89", "%90", "%91", "%92", "%93", "%94")
CK_WGMMA(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
CK_WGMMA(224, "%112", "%113", "%114", "%115", "%116", "%117", "%118")
CK_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
// clang-format on

}  // namespace ck::sm90
