// See `rules/draws.py`.
#pragma once
#include "gpu/common.cuh"

DEVICE u32 salt_of(u32 layer, u32 head, u32 position) {
  u32 mixed = position * FIRST_FACTOR + head * SECOND_FACTOR + layer * THIRD_FACTOR;
  mixed = (mixed ^ mixed >> 15) * FIRST_FACTOR;
  mixed = (mixed ^ mixed >> 15) * SECOND_FACTOR;
  return mixed ^ mixed >> 15;
}

// The bits go under the exponent of 1, which is faster than a conversion.
DEVICE float draw(u32 salt, u32 entry) {
  static_assert(DRAW_BITS == 23);
  const u32 bits = __funnelshift_r(salt + entry * (u32)GOLDEN_STEP, 0x7f, 32 - DRAW_BITS);
  return __uint_as_float(bits) - (1.f - 0x1p-24f);
}
