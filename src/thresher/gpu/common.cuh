// Names that every CUDA source uses, on any NVIDIA GPU.
// The compiler's command line defines BF16: 1 for bfloat16 operands, 0 for float16.
#pragma once

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define FOR_UNROLLED _Pragma("unroll") for
#define FOR_UNROLLED_BY_2 _Pragma("unroll 2") for
#define FOR_UNROLLED_BY_16 _Pragma("unroll 16") for
#define FOR_ROLLED _Pragma("unroll 1") for
#define OFFSET_OF(type, field) __INTADDR__(&((type*)0)->field)  // NVRTC has no offsetof
#define INF __int_as_float(0x7f800000)
#define ACC4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#if BF16
#define DTYPE "bf16"
#else
#define DTYPE "f16"
#endif

constexpr u32 ALL_LANES = 0xffffffff;

// For a kernel whose `Build` starts early: waits until the kernels before it have ended, and lets
// the next such kernel start. Nothing in global memory may be read or written before this.
DEVICE void await_turn() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// d[16, 8] += a[16, 16] b[8, 16]^T, by one warp.
DEVICE void warp_mma(float* d, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." DTYPE "." DTYPE
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : ACC4(d, 0)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

DEVICE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." DTYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float log2_fast(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float sqrt_fast(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float tanh_fast(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The four lanes of a quad hold the same two rows of an accumulator.
DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

// Each lane has COUNT numbers. Returns the sum of number lane % COUNT over COUNT neighbouring
// lanes.
template <int COUNT>
DEVICE float scatter_sums(float (&x)[COUNT]) {
  FOR_UNROLLED (int step = COUNT / 2; step; step /= 2) {
    const bool upper = threadIdx.x & step;
    FOR_UNROLLED (int i = 0; i < COUNT / 2; ++i)
      if (i < step)
        x[i] = (upper ? x[i + step] : x[i]) +
               __shfl_xor_sync(ALL_LANES, upper ? x[i] : x[i + step], step);
  }
  return x[0];
}

DEVICE u32 to_bfloat16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float2 from_bfloat16(u32 pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

// Two numbers as e4m3, in the low half. What is too large becomes the largest.
DEVICE u32 to_e4m3(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// A pair of DTYPE.
DEVICE float2 unpack(u32 pair) {
  float2 values = from_bfloat16(pair);
  if (!BF16)
    asm("{\n.reg .b16 a, b;\nmov.b32 {a, b}, %2;\ncvt.f32.f16 %0, a;\ncvt.f32.f16 %1, b;\n}"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
  return values;
}
