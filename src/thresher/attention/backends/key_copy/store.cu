// Quantises new keys into the key copy and, if given their values, stores both in the pages.
// The copy is of the keys as they come, also where the pages hold FP8.
#include "attention/backends/key_copy/layout.cuh"

struct Params {
  const unsigned short *keys, *values;  // `values` may be null
  const i64* slots;
  unsigned char *k, *v;
  const float *k_scale, *v_scale;
  unsigned char* key_copy;
  i64 keys_token_stride, keys_head_stride, values_token_stride, values_head_stride;
  i64 k_page_stride, k_row_stride, k_head_stride, v_page_stride, v_row_stride, v_head_stride;
  i64 copy_stride, num_tokens;
  int k_scale_stride, v_scale_stride;
  int num_heads, page_size;
};

// x / divisor as the operator rounds it, from one reciprocal for many quotients. The operator's own
// code branches, so its quotients would wait for each other.
struct Divisor {
  float divisor, reciprocal = __frcp_rn(divisor);

  DEVICE float divide(float x) const {
    const float rough = x * reciprocal;
    return fabsf(rough) < INF ? fmaf(fmaf(-rough, divisor, x), reciprocal, rough) : rough;
  }
};

// A lane's quarter of a key or a value.
struct Row {
  uint4 pieces[WORDS];
  float unit;

  DEVICE void load(const unsigned short* source, const float* scale) {
    FOR_UNROLLED (int i = 0; i < WORDS; ++i)
      pieces[i] = __ldg((const uint4*)source + 4 * i + threadIdx.x % 4);
    if (FP8) unit = __ldg(scale);
  }

  DEVICE void store(unsigned char* pages, i64 offset) const {
    const Divisor by = {FP8 ? unit : 1.f};
    FOR_UNROLLED (int i = 0; i < WORDS; ++i) {
      const int piece = 4 * i + threadIdx.x % 4;
      const uint4 pairs = pieces[i];
      if constexpr (FP8) {
        auto narrow = [&](u32 pair) {
          return to_e4m3(by.divide(unpack(pair).x), by.divide(unpack(pair).y));
        };
        ((uint2*)(pages + offset))[piece] = {narrow(pairs.x) | narrow(pairs.y) << 16,
                                             narrow(pairs.z) | narrow(pairs.w) << 16};
      } else {
        ((uint4*)(pages + 2 * offset))[piece] = pairs;
      }
    }
  }
};

// See `_four_bits` and `_two_bits` in key_copy.py.
struct Levels {
  u32 range;
  float mean_square;

  DEVICE Levels(const float2 (&values)[4 * WORDS]) {
    if constexpr (COPY_BITS == 4) {
      float low = INF, high = -INF;
      FOR_UNROLLED (const auto [x, y] : values)
        low = fminf(low, fminf(x, y)), high = fmaxf(high, fmaxf(x, y));
      low = -quad_max(-low), high = quad_max(high);
      range = to_bfloat16(low, (high - low) * (1.f / 15));
    } else {
      float squares = 0.f, weighted = 0.f;
      FOR_UNROLLED (const auto [x, y] : values) squares += x * x + y * y;
      squares = quad_sum(squares), mean_square = squares / HEAD_DIM;
      auto weigh = [&](float x) { return fabsf(x) * (x * x > mean_square ? 1.5f : 0.5f); };
      FOR_UNROLLED (const auto [x, y] : values) weighted += weigh(x) + weigh(y);
      weighted = quad_sum(weighted);
      const float step = from_bfloat16(to_bfloat16(weighted ? squares / weighted : 0.f, 0.f)).x;
      range = to_bfloat16(-1.5f * step, step);
    }
  }

  DEVICE u32 code(float x, const Divisor& by_step) const {
    const float low = from_bfloat16(range).x;
    const bool outer = COPY_BITS == 2 && x * x > mean_square;
    return COPY_BITS == 4 ? min(__float2uint_rn(by_step.divide(x - low)), 15u)
           : x < 0        ? !outer
                          : 2 + outer;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) store(const __grid_constant__ Params p) {
  const i64 number = ((i64)blockIdx.x * THREADS + threadIdx.x) / 4;
  const int token = min(number / p.num_heads, p.num_tokens - 1), head = number % p.num_heads,
            lane = threadIdx.x % 4;
  await_turn();
  // In decode the kernel's time is that of its loads, so all are on their way together.
  const i64 slot = p.slots[token];
  const unsigned short* key = p.keys + token * p.keys_token_stride + head * p.keys_head_stride;
  Row k, v;
  if (p.values) {
    k.load(key, p.k_scale + head * p.k_scale_stride);
    v.load(p.values + token * p.values_token_stride + head * p.values_head_stride,
           p.v_scale + head * p.v_scale_stride);
  }
  float2 values[4 * WORDS];
  load_for_codes(key, values);
  const Levels levels(values);
  const Divisor by_step = {from_bfloat16(levels.range).y};
  Codes codes = {};
  FOR_UNROLLED (int i = 0; i < 4 * WORDS; ++i)
    codes.words[i / 4 / FOLD] |=
        (levels.code(values[i].x, by_step) | levels.code(values[i].y, by_step) << 16)
        << 4 * (i % 4) + 2 * (i / 4 % FOLD);
  if (slot < 0 || number >= p.num_tokens * p.num_heads) return;
  const int row = slot % p.page_size, boxes = (p.page_size + BOX - 1) / BOX;
  const i64 page = slot / p.page_size;
  if (p.values) {
    k.store(p.k, page * p.k_page_stride + row * p.k_row_stride + head * p.k_head_stride);
    v.store(p.v, page * p.v_page_stride + row * p.v_row_stride + head * p.v_head_stride);
  }
  unsigned char* box =
      p.key_copy + page * p.copy_stride + ((i64)head * boxes + row / BOX) * BOX_BYTES;
  ((Codes*)box)[row % BOX * 4 + lane] = codes;
  if (lane == 0) ((u32*)(box + BOX * CODE_BYTES))[row % BOX] = levels.range;
}
