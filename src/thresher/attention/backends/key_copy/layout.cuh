// The bytes of `paging/key_copy.py`. Four lanes share a key. Lane c has WORDS words of nibbles, and
// nibbles i and i + 4 of its word w are dimensions 32 * w + 8 * i + 2 * c and the next: one operand
// of a product. Where COPY_BITS is 2, each odd word is stored two bits up in the one before it.
#pragma once
#include "gpu/common.cuh"

constexpr int BOX = 16, WORDS = HEAD_DIM / 32, FOLD = 4 / COPY_BITS;
constexpr int CODE_BYTES = HEAD_DIM * COPY_BITS / 8, BOX_BYTES = BOX * (CODE_BYTES + 4);

struct alignas(CODE_BYTES < 64 ? CODE_BYTES / 4 : 16) Codes {
  u32 words[WORDS / FOLD];
};

// Loads a lane's share of a key or a query in the basis of the codes: see `paging/rotation.py`.
// values[i] are dimensions 8 * i + 2 * (lane % 4) and the next.
DEVICE void load_for_codes(const unsigned short* row, float2 (&values)[4 * WORDS]) {
  FOR_UNROLLED (int i = 0; i < 4 * WORDS; ++i)
    values[i] = unpack(__ldg((const u32*)row + 4 * i + threadIdx.x % 4));
  if constexpr (COPY_BITS == 2) {
    auto flip = [](float value, u32 number) {
      return __uint_as_float(__float_as_uint(value) ^ number * number * FIRST_FACTOR & 1u << 31);
    };
    FOR_UNROLLED (int i = 0; i < 4 * WORDS; ++i) {
      const u32 first = 8 * i + threadIdx.x % 4 * 2 + 1;
      const float x = flip(values[i].x, first), y = flip(values[i].y, first + 1);
      values[i] = {x + y, x - y};
      FOR_UNROLLED (int apart = 1; apart < 4; apart *= 2) {
        const float sign = threadIdx.x & apart ? -1.f : 1.f;
        values[i] = {fmaf(values[i].x, sign, __shfl_xor_sync(ALL_LANES, values[i].x, apart)),
                     fmaf(values[i].y, sign, __shfl_xor_sync(ALL_LANES, values[i].y, apart))};
      }
    }
    FOR_UNROLLED (int apart = 1; apart < 4 * WORDS; apart *= 2)
      FOR_UNROLLED (int i = 0; i < 4 * WORDS; ++i)
        if (!(i & apart)) {
          const float2 a = values[i], b = values[i | apart];
          values[i] = {a.x + b.x, a.y + b.y}, values[i | apart] = {a.x - b.x, a.y - b.y};
        }
  }
}
