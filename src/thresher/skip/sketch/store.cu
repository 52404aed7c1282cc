// Quantises new keys into their pages' sketch.
#include "layout.cuh"

struct Params {
  const unsigned short* keys;
  const i64* slots;
  unsigned char* sketch;
  i64 token_stride, head_stride, page_stride;
  int num_tokens, num_heads, page_size;
};

extern "C" __global__ void __launch_bounds__(THREADS) store(const __grid_constant__ Params p) {
  const i64 number = ((i64)blockIdx.x * THREADS + threadIdx.x) / 4;
  const int token = min(number / p.num_heads, (i64)p.num_tokens - 1), head = number % p.num_heads, lane = threadIdx.x % 4;
  const i64 slot = p.slots[token];
  const u32* pairs = (const u32*)(p.keys + token * p.token_stride + head * p.head_stride);
  float2 values[4 * WORDS];
  float low = INF, high = -INF;
  UNROLL for (int i = 0; i < 4 * WORDS; ++i) {
    values[i] = unpack(__ldg(pairs + 4 * i + lane));
    low = fminf(low, fminf(values[i].x, values[i].y)), high = fmaxf(high, fmaxf(values[i].x, values[i].y));
  }
  low = -quad_max(-low), high = quad_max(high);
  u32 range;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(range) : "f"((high - low) * (1.f / 15)), "f"(low));
  const auto [base, step] = from_bfloat16(range);
  auto code = [&](float value) { return (u32)min(__float2uint_rn((value - base) / step), 15u); };
  Codes codes = {};
  UNROLL for (int i = 0; i < 4 * WORDS; ++i) codes.words[i / 4] |= (code(values[i].x) | code(values[i].y) << 16) << 4 * (i % 4);
  if (slot < 0 || number >= (i64)p.num_tokens * p.num_heads) return;
  const int row = slot % p.page_size, boxes = (p.page_size + BOX - 1) / BOX;
  unsigned char* box = p.sketch + slot / p.page_size * p.page_stride + ((i64)head * boxes + row / BOX) * BOX_BYTES;
  ((Codes*)box)[row % BOX * 4 + lane] = codes;
  if (lane == 0) ((u32*)(box + BOX * CODE_BYTES))[row % BOX] = range;
}
