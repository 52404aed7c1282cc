// Scores tiles against the seeds: scores[block, head, tile] is raised to the largest
// exp2(logit - seed) over a probe's rows and the tile's keys.
//
// Each computing warp of a persistent CTA keeps one unit in registers: a head's rows of two
// probes, one in each half of a product. An item's units share a KV head and a request, so one more
// warp streams a segment of keys past them all. Under APART the halves may be of different blocks.
#include "attention/backends/sm90/pages.cuh"

constexpr int STEP_KEYS = 128, STEP_BYTES = STEP_KEYS * HEAD_DIM * 2;
static_assert(TILE_KEYS == 64 && PROBE_ROWS == 8);

struct Params {
  TensorMap k_map;
  const WorkItem* blocks;
  const int* probes;
  const Totals* totals;
  const int* page_table;
  int* next_item;
  const unsigned short* q;
  const float* seeds;
  u32* scores;  // never negative, so they order as integers
  i64 table_stride, q_token_stride, q_head_stride;
  int first_block, max_blocks, num_q_heads, group, page_size, max_tiles;
  float scale, cap;  // to base-2 logits: dot * scale, or tanh(dot * scale) * cap
};

struct Half {
  Block block;
  int probe, index, phase, head, end_tile;
};

struct Control {
  Ring<K_STAGES> k;
  int next[2];
};

DEVICE Half half_of(const Params& p, int bundle, int kv_head, int warp, int which) {
  const int unit = bundle * WARPS + warp;
  Half half = {};
  half.probe = unit / p.group * 2 + which, half.head = kv_head * p.group + unit % p.group;
  const int code = warp < WARPS ? __ldg(p.probes + half.probe) : -1;
  half.index = code / BLOCK_PROBES - p.first_block, half.phase = code % BLOCK_PROBES;
  if (code >= 0 && half.index >= 0 && half.index < p.max_blocks) {
    half.block = block_of(p.blocks[code / BLOCK_PROBES]);
    half.end_tile = (half.block.position - LOCAL_KEYS) / TILE_KEYS;
  }
  return half;
}

DEVICE void score_tiles(const Params& p, Control& control, u32 buffers, u32 turn, int bundle,
                        int kv_head, int warp, int first_tile, int end_tile) {
  const int lane = threadIdx.x % 32;
  u32 q[HEAD_DIM / 4];
  float seed[2];
  int line[2], own_end[2];
  FOR_UNROLLED (int which = 0; which < 2; ++which) {
    const Half half = half_of(p, bundle, kv_head, warp, which);
    const int row = lane / 4 * BLOCK_PROBES + half.phase;
    const bool real = half.end_tile > 0 && row < half.block.rows;
    const u32* pairs = (const u32*)(p.q + (half.block.token + row) * p.q_token_stride +
                                    half.head * p.q_head_stride);
    FOR_UNROLLED (int i = 0; i < HEAD_DIM / 8; ++i)
      q[2 * i + which] = real ? pairs[4 * i + lane % 4] : 0;
    seed[which] =
        real ? p.seeds[((i64)half.probe * p.num_q_heads + half.head) * PROBE_ROWS + lane / 4] : INF;
    line[which] = half.index * p.num_q_heads + half.head, own_end[which] = half.end_tile;
  }

  float dots[TILE_KEYS / 2];
  u32 kept[2] = {};
  FOR_ROLLED (int tile = first_tile; tile < end_tile; tile += 2, ++turn) {
    control.k.wait_full(turn);
    FOR_UNROLLED (int half = 0; half < 2; ++half) {
      tile_dots<STEP_KEYS>(dots, q,
                           buffers + turn % K_STAGES * STEP_BYTES + half * TILE_KEYS * ROW_BYTES);
      if (half) control.k.release(turn);
      float gaps[2];
      FOR_UNROLLED (int row = 0; row < 2; ++row) {
        float best = fmaxf(dots[2 * row], dots[2 * row + 1]);
        FOR_UNROLLED (int i = 2 * row + 4; i < TILE_KEYS / 2; i += 4)
          best = fmaxf(best, fmaxf(dots[i], dots[i + 1]));
        gaps[row] =
            fmaxf(-INF, (SOFTCAP ? tanh_fast(best * p.scale) * p.cap : best * p.scale) - seed[row]);
      }
      if (!APART) gaps[0] = fmaxf(gaps[0], gaps[1]);
      FOR_UNROLLED (int row = 0; row <= APART; ++row) {
        const u32 score = __reduce_max_sync(ALL_LANES, __float_as_uint(exp2_fast(gaps[row])));
        if (lane == (tile + half) % 32) kept[row] = score;
      }
    }
    // Lane i holds the score of tile i of the current 32, so that they are written together.
    const int own_tile = tile / 32 * 32 + lane;
    if (tile % 32 == 30 || tile + 2 >= end_tile)
      FOR_UNROLLED (int row = 0; row <= APART; ++row)
        if (own_tile < own_end[row])
          atomicMax(p.scores + (i64)line[row] * p.max_tiles + own_tile, kept[row]);
  }
}

// An item is (segment of keys, KV head, bundle of WARPS units); neighbours share keys in L2.
extern "C" __global__ void __launch_bounds__(WARPS * 32 + 32, 1)
    screen(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) unsigned char buffers[];
  static_assert(sizeof(Control) <= CONTROL_BYTES && SEGMENT_TILES % 32 == 0 && WARPS <= 16);
  Control& control = *(Control*)(buffers + K_STAGES * STEP_BYTES);
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const int bundles = p.totals->probes / 2 * p.group / WARPS,
            num_kv_heads = p.num_q_heads / p.group;
  const int segments = (p.totals->prefill_tiles + SEGMENT_TILES - 1) / SEGMENT_TILES;
  if (threadIdx.x == 0) control.k.init(WARPS), fence_async();
  __syncthreads();

  u32 turn = 0;
  for (int item = blockIdx.x, round = 0; item < bundles * num_kv_heads * segments; round ^= 1) {
    const int bundle = item % bundles, kv_head = item / bundles % num_kv_heads;
    const Half peer = half_of(p, bundle, kv_head, threadIdx.x % 32 / 2, threadIdx.x % 2);
    const int first_tile = item / bundles / num_kv_heads * SEGMENT_TILES;
    const int end_tile =
        min(__reduce_max_sync(ALL_LANES, peer.end_tile), first_tile + SEGMENT_TILES);
    if (end_tile > first_tile) {
      const u32 base = shared_address(buffers);
      if (warp == WARPS)
        stream_tiles(
            base, control.k, turn, p.k_map,
            p.page_table + __reduce_max_sync(ALL_LANES, peer.block.request) * p.table_stride,
            p.page_size, kv_head, first_tile, end_tile);
      else
        score_tiles(p, control, base, turn, bundle, kv_head, warp, first_tile, end_tile);
      turn += (end_tile - first_tile + 1) / 2;
    }
    // The streaming warp claims once it is through, so that a busy CTA takes no idle one's work.
    if (threadIdx.x == 32 * WARPS) control.next[round] = gridDim.x + atomicAdd(p.next_item, 1);
    __syncthreads();
    item = __shfl_sync(ALL_LANES, control.next[round], 0);
  }
}
