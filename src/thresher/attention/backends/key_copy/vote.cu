// Decode's screen under the `screened` rule, from the key copy alone: which tiles a KV head lists.
//
// An item is one split of one request for one KV head, as in decode. Warps take its tiles in turn
// and load them straight into the operands of their products.
#include "attention/backends/key_copy/layout.cuh"
#include "attention/plan.cuh"

// A code in a number's lowest bits, under this exponent, is that code plus BIAS.
constexpr u32 EXPONENTS = BF16 ? 0x43004300 : 0x64006400;
constexpr float BIAS = BF16 ? 128.f : 1024.f;
constexpr int BOXES = TILE_KEYS / BOX;
constexpr int ARRIVAL_BITS = 12;  // a request has at most 15 splits for each multiprocessor

struct Params {
  const WorkItem* splits;
  const Totals* totals;
  const int* page_table;
  const unsigned short* q;
  const unsigned char* key_copy;
  const float* thresholds;
  int* scores;  // may be null
  unsigned char* listed;
  int* listed_counts;
  u32* arrivals;
  i64 table_stride, q_token_stride, q_head_stride, copy_stride;
  int threshold_rows, max_rows, num_q_heads, group, page_size, max_tiles;
  float scale, cap;  // to base-2 logits: dot * scale, or tanh(dot * scale) * cap
};

DEVICE Codes load(const Codes* source) {
  Codes codes;
  if (WORDS == 2) *(uint2*)codes.words = __ldg((const uint2*)source);
  FOR_UNROLLED (int i = 0; i < WORDS / 4; ++i)
    ((uint4*)codes.words)[i] = __ldg((const uint4*)source + i);
  return codes;
}

// A thread's share of 16 rows: row lane / 4, and with HALVES = 2 the one 8 further on.
struct Rows {
  u32 q[HEAD_DIM / 4];
  float sum[2];     // of a query's dimensions, which a key's `low` multiplies
  int position[2];  // -1 for a padding row

  // Each row's best logit among this thread's keys. `box` is where box lane % BOXES of the tile is.
  template <bool MASKED>
  DEVICE float2 best(const Params& p, const unsigned char* box, int tile) const {
    const int lane = threadIdx.x % 32;
    Codes codes[2 * BOXES];
    uint2 ranges[2 * BOXES];
    FOR_UNROLLED (int i = 0; i < BOXES; ++i) {
      const unsigned char* own = (const unsigned char*)__shfl_sync(ALL_LANES, (u64)box, i);
      FOR_UNROLLED (int half = 0; half < 2; ++half) {
        codes[2 * i + half] = load((const Codes*)own + 32 * half + lane);
        ranges[2 * i + half] = __ldg((const uint2*)(own + BOX * CODE_BYTES) + 4 * half + lane % 4);
      }
    }
    float top[2] = {-INF, -INF};
    FOR_UNROLLED (int n = 0; n < 2 * BOXES; ++n) {
      float dots[4] = {-BIAS * sum[0], -BIAS * sum[0], -BIAS * sum[1], -BIAS * sum[1]};
      FOR_UNROLLED (int i = 0; i < 2 * WORDS; ++i) {
        u32 b[2];
        FOR_UNROLLED (int j = 0; j < 2; ++j)
          asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;"
              : "=r"(b[j])
              : "r"(codes[n].words[i / 2] >> 4 * (i % 2 * 2 + j)), "r"(EXPONENTS));
        warp_mma(dots, q + 4 * i, b);
      }
      FOR_UNROLLED (int i = 0; i < 2 * HALVES; ++i) {
        const auto [low, step] = from_bfloat16(i % 2 ? ranges[n].y : ranges[n].x);
        const bool visible =
            !MASKED || tile * TILE_KEYS + 8 * n + lane % 4 * 2 + i % 2 <= position[i / 2];
        if (visible) top[i / 2] = fmaxf(top[i / 2], fmaf(dots[i], step, low * sum[i / 2]));
      }
    }
    auto logit = [&](float dot) {
      return SOFTCAP && dot != -INF ? tanh_fast(dot * p.scale) * p.cap : dot * p.scale;
    };
    return {logit(top[0]), logit(top[1])};
  }
};

// Returns, in lane 0, how many tiles the warp added to the list.
DEVICE int screen_rows(const Params& p, const WorkItem& split, int kv_head, int first_row,
                       float (&seeds)[WARPS][16]) {
  const int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const int* pages = p.page_table + split.request * p.table_stride;
  const int num_tiles = (split.kv_len + TILE_KEYS - 1) / TILE_KEYS;
  const int local = max(split.kv_len - split.rows - LOCAL_KEYS, 0) / TILE_KEYS;
  // A box past the request's end stands in as its last one, and is masked or never read.
  auto box_of = [&](int tile) {
    const u32 key = min(tile * TILE_KEYS + lane % BOXES * BOX, split.kv_len - 1),
              boxes = (p.page_size + BOX - 1) / BOX;
    return p.key_copy + __ldg(pages + key / p.page_size) * p.copy_stride +
           ((i64)kv_head * boxes + key % p.page_size / BOX) * BOX_BYTES;
  };
  // Eight lanes cover a box with their lines.
  auto prefetch = [&](const unsigned char* box, int tile) {
    FOR_UNROLLED (int line = 0; line < BOX_BYTES + 64; line += 1024)
      if (tile < split.end_tile && line + lane / BOXES * 128 < BOX_BYTES + 64)
        asm volatile(
            "prefetch.global.L2 [%0];" ::"l"(box + min(line + lane / BOXES * 128, BOX_BYTES - 1)));
  };
  const unsigned char *box = box_of(split.first_tile + warp),
                      *next = box_of(split.first_tile + warp + WARPS);

  Rows rows;
  int head[2];
  float seed[2] = {-INF, -INF}, floor[2];
  FOR_UNROLLED (int half = 0; half < 2; ++half) {
    const int row = first_row + lane / 4 + 8 * half, token = row % p.max_rows;
    const bool real = half < HALVES && row < p.group * p.max_rows && token < split.rows;
    head[half] = kv_head * p.group + row / p.max_rows;
    const u32* pairs =
        (const u32*)(p.q + (split.token + token) * p.q_token_stride + head[half] * p.q_head_stride);
    float sum = 0.f;
    FOR_UNROLLED (int i = 0; i < HEAD_DIM / 8; ++i) {
      rows.q[2 * i + half] = real ? pairs[4 * i + lane % 4] : 0;
      sum += unpack(rows.q[2 * i + half]).x + unpack(rows.q[2 * i + half]).y;
    }
    rows.sum[half] = quad_sum(sum),
    rows.position[half] = real ? split.kv_len - split.rows + token : -1;
    floor[half] = real ? __log2f(threshold_of(p.thresholds, p.threshold_rows, p.num_q_heads, split,
                                              head[half]))
                       : INF;
  }
  prefetch(box, split.first_tile + warp);
  FOR_ROLLED (int i = local - 1 + warp; i < num_tiles; i += WARPS) {
    const int tile = i < local ? 0 : i;
    const float2 best = rows.best<true>(p, box_of(tile), tile);
    seed[0] = fmaxf(seed[0], best.x), seed[1] = fmaxf(seed[1], best.y);
  }
  __syncthreads();
  FOR_UNROLLED (int half = 0; half < HALVES; ++half)
    seeds[warp][lane / 4 + 8 * half] = quad_max(seed[half]);
  __syncthreads();
  FOR_UNROLLED (int half = 0; half < HALVES; ++half) {
    FOR_UNROLLED (int w = 0; w < WARPS; ++w)
      seed[half] = fmaxf(seed[half], seeds[w][lane / 4 + 8 * half]);
    if (rows.position[half] >= 0) floor[half] += seed[half];
  }

  unsigned char* listed =
      p.listed + ((i64)split.request * (p.num_q_heads / p.group) + kv_head) * p.max_tiles;
  int added = 0;
  FOR_ROLLED (int tile = split.first_tile + warp; tile < split.end_tile; tile += WARPS) {
    const unsigned char* later = box_of(tile + 2 * WARPS);
    prefetch(next, tile + WARPS);
    const float2 best =
        tile == 0 || tile >= local ? float2{INF, INF} : rows.best<false>(p, box, tile);
    if (p.scores)
      FOR_UNROLLED (int half = 0; half < HALVES; ++half)
        if (rows.position[half] >= 0)
          atomicMax(
              p.scores + ((i64)split.request * p.num_q_heads + head[half]) * p.max_tiles + tile,
              __float_as_int(exp2_fast((half ? best.y : best.x) - seed[half])));
    const bool passes =
        __any_sync(ALL_LANES, best.x >= floor[0] || (HALVES == 2 && best.y >= floor[1]));
    if (lane == 0 && (first_row == 0 || !listed[tile])) listed[tile] = passes, added += passes;
    box = next, next = later;
  }
  return added;
}

// One atomic carries both a split's arrival and its count. The last to arrive has the list's
// length.
DEVICE void tally(const Params& p, const WorkItem& split, int item, int num_kv_heads, u32 count) {
  const int kv_head = item % num_kv_heads,
            first_item = split.first_sibling * num_kv_heads + kv_head;
  u32* word = p.arrivals + split.request * num_kv_heads + kv_head;
  const u32 own = count << ARRIVAL_BITS | 1, all = atomicAdd(word, own) + own;
  if (item != first_item) p.listed_counts[item] = 0;
  if (all % (1 << ARRIVAL_BITS) == split.siblings)
    p.listed_counts[first_item] = all >> ARRIVAL_BITS, *word = 0;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, CTAS_PER_SM)
    vote(const __grid_constant__ Params p) {
  __shared__ float seeds[WARPS][16];
  __shared__ int counts[WARPS];
  const int num_kv_heads = p.num_q_heads / p.group, items = p.totals->splits * num_kv_heads;
  FOR_ROLLED (int item = blockIdx.x; item < items; item += gridDim.x) {
    const WorkItem split = p.splits[item / num_kv_heads];
    int count = 0;
    FOR_ROLLED (int first_row = 0; first_row < p.group * p.max_rows; first_row += 8 * HALVES)
      count += screen_rows(p, split, item % num_kv_heads, first_row, seeds);
    if (threadIdx.x % 32 == 0) counts[threadIdx.x / 32] = count;
    __syncthreads();
    if (threadIdx.x == 0) {
      FOR_UNROLLED (int w = 1; w < WARPS; ++w) count += counts[w];
      tally(p, split, item, num_kv_heads, count);
    }
  }
}
