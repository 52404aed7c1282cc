// Quantises new keys into their pages' sketch and, if given their values, stores both in the pages.
#include "layout.cuh"

struct Rows {
  unsigned short* data;
  i64 page_stride, row_stride, head_stride;

  DEVICE unsigned short* at(i64 page, int row, int head) const { return data + page * page_stride + row * row_stride + head * head_stride; }
};

struct Params {
  Rows keys, values;  // as one page; `values` may be null
  const i64* slots;
  i64 num_tokens;
  Rows k, v;
  unsigned char* sketch;
  i64 page_stride;
  int num_heads, page_size;
};

DEVICE void copy_row(unsigned short* target, const unsigned short* source) {
  UNROLL for (int i = 0; i < WORDS; ++i) ((uint4*)target)[4 * i + threadIdx.x % 4] = __ldg((const uint4*)source + 4 * i + threadIdx.x % 4);
}

extern "C" __global__ void __launch_bounds__(THREADS) store(const __grid_constant__ Params p) {
  const i64 number = ((i64)blockIdx.x * THREADS + threadIdx.x) / 4;
  const int token = min(number / p.num_heads, p.num_tokens - 1), head = number % p.num_heads, lane = threadIdx.x % 4;
  const i64 slot = p.slots[token];
  const u32* pairs = (const u32*)p.keys.at(0, token, head);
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
  if (slot < 0 || number >= p.num_tokens * p.num_heads) return;
  const int row = slot % p.page_size, boxes = (p.page_size + BOX - 1) / BOX;
  const i64 page = slot / p.page_size;
  if (p.values.data) {
    copy_row(p.k.at(page, row, head), p.keys.at(0, token, head));
    copy_row(p.v.at(page, row, head), p.values.at(0, token, head));
  }
  unsigned char* box = p.sketch + page * p.page_stride + ((i64)head * boxes + row / BOX) * BOX_BYTES;
  ((Codes*)box)[row % BOX * 4 + lane] = codes;
  if (lane == 0) ((u32*)(box + BOX * CODE_BYTES))[row % BOX] = range;
}
