// The bytes of `paging/key_copy.py`. Four lanes share a key. Lane c holds WORDS words, and nibbles
// i and i + 4 of its word w are dimensions 32 * w + 8 * i + 2 * c and the next: one operand of a
// product.
#pragma once
#include "gpu/common.cuh"

constexpr int BOX = 16, WORDS = HEAD_DIM / 32, CODE_BYTES = HEAD_DIM / 2,
              BOX_BYTES = BOX * (CODE_BYTES + 4);

struct alignas(WORDS == 2 ? 8 : 16) Codes {
  u32 words[WORDS];
};

DEVICE float2 from_bfloat16(u32 pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

// A pair of the cache's own type.
DEVICE float2 unpack(u32 pair) {
  float2 values = from_bfloat16(pair);
  if (!BF16)
    asm("{\n.reg .b16 a, b;\nmov.b32 {a, b}, %2;\ncvt.f32.f16 %0, a;\ncvt.f32.f16 %1, b;\n}"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
  return values;
}
