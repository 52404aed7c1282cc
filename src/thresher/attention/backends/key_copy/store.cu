// Quantises new keys into the key copy and, if given their values, stores both in the pages.
#include "attention/backends/key_copy/layout.cuh"

struct Params {
  const unsigned short *keys, *values;  // `values` may be null
  const i64* slots;
  unsigned short *k, *v;
  unsigned char* key_copy;
  i64 keys_token_stride, keys_head_stride, values_token_stride, values_head_stride;
  i64 k_page_stride, k_row_stride, k_head_stride, v_page_stride, v_row_stride, v_head_stride;
  i64 copy_stride, num_tokens;
  int num_heads, page_size;
};

DEVICE void copy_row(unsigned short* target, const unsigned short* source) {
  FOR_UNROLLED (int i = 0; i < WORDS; ++i)
    ((uint4*)target)[4 * i + threadIdx.x % 4] =
        __ldg((const uint4*)source + 4 * i + threadIdx.x % 4);
}

extern "C" __global__ void __launch_bounds__(THREADS) store(const __grid_constant__ Params p) {
  const i64 number = ((i64)blockIdx.x * THREADS + threadIdx.x) / 4;
  const int token = min(number / p.num_heads, p.num_tokens - 1), head = number % p.num_heads,
            lane = threadIdx.x % 4;
  const i64 slot = p.slots[token];
  const unsigned short* key = p.keys + token * p.keys_token_stride + head * p.keys_head_stride;
  const u32* pairs = (const u32*)key;
  float2 values[4 * WORDS];
  float low = INF, high = -INF;
  FOR_UNROLLED (int i = 0; i < 4 * WORDS; ++i) {
    values[i] = unpack(__ldg(pairs + 4 * i + lane));
    low = fminf(low, fminf(values[i].x, values[i].y)),
    high = fmaxf(high, fmaxf(values[i].x, values[i].y));
  }
  low = -quad_max(-low), high = quad_max(high);
  const u32 range = to_bfloat16(low, (high - low) * (1.f / 15));
  const auto [base, step] = from_bfloat16(range);
  auto code = [&](float value) { return (u32)min(__float2uint_rn((value - base) / step), 15u); };
  Codes codes = {};
  FOR_UNROLLED (int i = 0; i < 4 * WORDS; ++i)
    codes.words[i / 4] |= (code(values[i].x) | code(values[i].y) << 16) << 4 * (i % 4);
  if (slot < 0 || number >= p.num_tokens * p.num_heads) return;
  const int row = slot % p.page_size, boxes = (p.page_size + BOX - 1) / BOX;
  const i64 page = slot / p.page_size;
  if (p.values) {
    copy_row(p.k + page * p.k_page_stride + row * p.k_row_stride + head * p.k_head_stride, key);
    copy_row(p.v + page * p.v_page_stride + row * p.v_row_stride + head * p.v_head_stride,
             p.values + token * p.values_token_stride + head * p.values_head_stride);
  }
  unsigned char* box =
      p.key_copy + page * p.copy_stride + ((i64)head * boxes + row / BOX) * BOX_BYTES;
  ((Codes*)box)[row % BOX * 4 + lane] = codes;
  if (lane == 0) ((u32*)(box + BOX * CODE_BYTES))[row % BOX] = range;
}
