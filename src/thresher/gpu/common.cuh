// Names that every CUDA source uses, on any NVIDIA GPU.
#pragma once

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INF __int_as_float(0x7f800000)

constexpr u32 ALL_LANES = 0xffffffff;
