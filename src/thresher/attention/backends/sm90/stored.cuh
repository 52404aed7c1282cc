// The cache's numbers: DTYPE, or with FP8 e4m3 times a scale for each KV head.
#pragma once
#include "gpu/common.cuh"

#if FP8
using Stored = unsigned char;
#else
using Stored = unsigned short;
#endif

// Eight numbers of DTYPE.
struct alignas(16) Words {
  u32 at[4];
};

// Two e4m3 numbers, from the low or the high half of `bytes`, as a pair of DTYPE. It is exact.
DEVICE u32 widen_pair(u32 bytes, int half) {
  u32 pair;
  if (BF16) {
    // With its sign extended and moved up, a byte is the bfloat16 of its value over 2^120.
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "r"(half ? 0xb3a2 : 0x9180));
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(pair << 4 & 0x87f087f0), "r"(0x7b807b80));
  } else {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)(bytes >> 16 * half)));
  }
  return pair;
}

DEVICE Words widen(uint2 bytes) {
  return {widen_pair(bytes.x, 0), widen_pair(bytes.x, 1), widen_pair(bytes.y, 0),
          widen_pair(bytes.y, 1)};
}

DEVICE Words widen(Words words) { return words; }
