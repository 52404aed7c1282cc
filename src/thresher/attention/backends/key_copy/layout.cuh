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
