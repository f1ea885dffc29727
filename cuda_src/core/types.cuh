// Scalar types. NVRTC has no standard headers, and the toolkit's would be one more thing to install.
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

constexpr u32 ALL_LANES = 0xffffffff;

CK_DEVICE float infinity() { return __int_as_float(0x7f800000); }
CK_DEVICE float not_a_number() { return __int_as_float(0x7fffffff); }

}  // namespace ck
