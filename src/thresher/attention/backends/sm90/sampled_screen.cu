// Prefill's screen under the `sampled` rule: scores[block, head, key] is the sum of
// exp2(power * logit - seed) over the block's voters.
//
// A unit is the voters of one (block, head). Each computing warp of a persistent CTA keeps 16
// voters in registers. A CTA's units share a KV head and a request, so one more warp streams a
// segment of keys past them all.
#include "attention/backends/sm90/pages.cuh"

constexpr int STEP_KEYS = 128, STEP_BYTES = STEP_KEYS * HEAD_DIM * 2;
// A quad of lanes holds two voters.
constexpr int UNIT_QUADS = VOTERS / 2, UNIT_LANES = 4 * UNIT_QUADS, UNITS = WARPS * 32 / UNIT_LANES;
constexpr int SHORTEST_SEGMENT = 8, LONGEST_SEGMENT = 64;  // tiles
static_assert(VOTERS == 4 || VOTERS == 8);

struct Params {
  TensorMap k_map;
  const WorkItem* blocks;
  const int* probes;
  const Totals* totals;
  const int* page_table;
  int* next_item;
  const unsigned short* voters;
  const float* voter_seeds;
  const float* k_scale;
  unsigned short* scores;  // bfloat16
  i64 table_stride;
  int first_block, max_blocks, num_q_heads, group, page_size, max_entries, k_scale_stride;
  float scale, cap;  // to base-2 logits: dot * scale, or tanh(dot * scale) * cap
  float power;
};

struct Control {
  Ring<K_STAGES> k;
  int next[2];
};

struct Unit {
  int request, line, end_tile;  // it scores the tiles from 1 to end_tile
};

DEVICE Unit unit_of(const Params& p, int number, int kv_head) {
  const int code = __ldg(p.probes + number / p.group), index = code / BLOCK_PROBES - p.first_block;
  if (code < 0 || index < 0 || index >= p.max_blocks) return {};
  const WorkItem& block = p.blocks[code / BLOCK_PROBES];
  const int end_tile = screened_tiles(block);
  if (!end_tile) return {};
  return {block.request, index * p.num_q_heads + kv_head * p.group + number % p.group, end_tile};
}

// Sums pairs of bfloat16 with the lanes `distance` away. Each keeps every other pair.
template <int COUNT>
DEVICE void halve(u32* pairs, int distance) {
  const bool upper = threadIdx.x & distance;
  FOR_UNROLLED (int i = 0; i < COUNT / 2; ++i) {
    const u32 own = upper ? pairs[2 * i + 1] : pairs[2 * i];
    const u32 theirs =
        __shfl_xor_sync(ALL_LANES, upper ? pairs[2 * i] : pairs[2 * i + 1], distance);
    asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(pairs[i]) : "r"(own), "r"(theirs));
  }
}

// Fills every other word of `q` with a voter, or with zeros. Returns the factor that its dots lack.
DEVICE float load_voter(const unsigned short* voter, bool real, u32* q) {
  const int member = threadIdx.x % 4;
  if constexpr (!FP8) {
    FOR_UNROLLED (int i = 0; i < HEAD_DIM / 8; ++i)
      q[2 * i] = real ? ((const u32*)voter)[4 * i + member] : 0;
    return 1.f;
  } else {
    // It is scaled to e4m3's range by a power of two, and what rounding loses is a second term.
    uint2 fours[HEAD_DIM / 16];
    float largest = 0x1p-64f;
    FOR_UNROLLED (int i = 0; i < HEAD_DIM / 16; ++i) {
      fours[i] = real ? ((const uint2*)voter)[4 * i + member] : uint2{};
      const float2 a = unpack(fours[i].x), b = unpack(fours[i].y);
      largest = fmaxf(largest, fmaxf(fmaxf(fabsf(a.x), fabsf(a.y)), fmaxf(fabsf(b.x), fabsf(b.y))));
    }
    const float unit = __uint_as_float(__float_as_uint(quad_max(largest)) & 0x7f800000) / 128;
    const float factor = __frcp_rn(unit);
    FOR_UNROLLED (int i = 0; i < HEAD_DIM / 16; ++i) {
      u32 &greater = q[2 * i] = 0, &lesser = q[2 * i + HEAD_DIM / 8] = 0;
      FOR_UNROLLED (int half = 0; half < 2; ++half) {
        const auto [x, y] = unpack(half ? fours[i].y : fours[i].x);
        const u32 rounded = to_e4m3(x * factor, y * factor);
        const float2 kept = unpack(widen_pair(rounded, 0));
        greater |= rounded << 16 * half;
        lesser |= to_e4m3(x * factor - kept.x, y * factor - kept.y) << 16 * half;
      }
    }
    return unit;
  }
}

DEVICE void score_keys(const Params& p, Control& control, u32 buffers, u32 turn, Unit unit,
                       int kv_head, int first_tile, int end_tile) {
  const int lane = threadIdx.x % 32;
  u32 q[HEAD_DIM / 4];
  float shift[2], scale[2];
  FOR_UNROLLED (int which = 0; which < 2; ++which) {
    const i64 voter = (i64)unit.line * VOTERS + lane % UNIT_LANES / 4 * 2 + which;
    scale[which] = p.scale * load_voter(p.voters + voter * HEAD_DIM, unit.end_tile, q + which);
    if (FP8) scale[which] *= p.k_scale[kv_head * p.k_scale_stride];
    if (!SOFTCAP) scale[which] *= p.power;
    shift[which] = unit.end_tile ? -p.voter_seeds[voter] : 0.f;
  }
  u32* line = (u32*)(p.scores + (i64)unit.line * p.max_entries) + lane % UNIT_LANES;

  float dots[TILE_KEYS / 2];
  FOR_ROLLED (int tile = first_tile; tile < end_tile; ++turn) {
    control.k.wait_full(turn);
    FOR_UNROLLED (int half = 0; half < 2; ++half, ++tile) {
      tile_dots<STEP_KEYS>(dots, q,
                           buffers + turn % K_STAGES * STEP_BYTES + half * TILE_KEYS * ROW_BYTES);
      if (half) control.k.release(turn);
      FOR_UNROLLED (int i = 0; i < TILE_KEYS / 2; ++i) {
        const float dot = SOFTCAP ? tanh_fast(dots[i] * scale[i / 2 % 2]) : dots[i];
        dots[i] =
            exp2_fast(fmaf(dot, SOFTCAP ? p.cap * p.power : scale[i / 2 % 2], shift[i / 2 % 2]));
      }
      u32 pairs[TILE_KEYS / 8];
      FOR_UNROLLED (int i = 0; i < TILE_KEYS / 8; ++i)
        pairs[i] = to_bfloat16(dots[4 * i] + dots[4 * i + 2], dots[4 * i + 1] + dots[4 * i + 3]);
      halve<TILE_KEYS / 8>(pairs, 4);
      if (UNIT_QUADS == 4) halve<TILE_KEYS / 16>(pairs, 8);
      if (tile > 0 && tile < unit.end_tile)
        FOR_UNROLLED (int i = 0; i < TILE_KEYS / 2 / UNIT_LANES; ++i)
          line[tile * (TILE_KEYS / 2) + i * UNIT_LANES] = pairs[i];
    }
  }
}

// A short chunk leaves most warpgroups of its bundle without a unit.
DEVICE void pass_keys(Control& control, u32 turn, int tiles) {
  FOR_ROLLED (; tiles > 0; tiles -= 2, ++turn) control.k.wait_full(turn), control.k.release(turn);
}

// Less those that only pad the last request's probes, which are most of a short chunk's.
DEVICE int count_bundles(const Params& p) {
  int probes = p.totals->probes;
  for (u32 padding = ALL_LANES; probes && padding == ALL_LANES; probes -= __popc(padding))
    padding = __ballot_sync(ALL_LANES, __ldg(p.probes + probes - 32 + threadIdx.x % 32) < 0);
  return (probes * p.group + UNITS - 1) / UNITS;
}

// An item is (segment of keys, KV head, bundle of UNITS units); neighbours share keys in L2.
extern "C" __global__ void __launch_bounds__(WARPS * 32 + 32, 1)
    sampled_screen(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) unsigned char buffers[];
  static_assert(sizeof(Control) <= CONTROL_BYTES && UNITS <= 64);
  Control& control = *(Control*)(buffers + K_STAGES * STEP_BYTES);
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int bundles = count_bundles(p), num_kv_heads = p.num_q_heads / p.group;
  // Long segments load their voters less often, and short ones give every CTA work.
  const int tiles = p.totals->prefill_tiles;
  const int wanted = max((int)gridDim.x / max(bundles * num_kv_heads, 1), 1);
  const int segment_tiles =
      min(max((tiles + 2 * wanted - 1) / (2 * wanted) * 2, SHORTEST_SEGMENT), LONGEST_SEGMENT);
  const int segments = (tiles + segment_tiles - 1) / segment_tiles;
  if (threadIdx.x == 0) control.k.init(WARPS), fence_async();
  __syncthreads();

  u32 turn = 0;
  for (int item = blockIdx.x, round = 0; item < bundles * num_kv_heads * segments; round ^= 1) {
    const int first_unit = item % bundles * UNITS, kv_head = item / bundles % num_kv_heads;
    const Unit own = unit_of(p, first_unit + threadIdx.x / UNIT_LANES % UNITS, kv_head);
    int request = 0, longest = 0, own_longest = 0;  // of the bundle, and of the warpgroup
    FOR_UNROLLED (int i = 0; i < UNITS; i += 32) {
      const Unit peer = unit_of(p, first_unit + (i + lane) % UNITS, kv_head);
      request = max(request, peer.request), longest = max(longest, peer.end_tile);
      if ((i + lane) % UNITS * UNIT_LANES / 128 == warp / 4)
        own_longest = max(own_longest, peer.end_tile);
    }
    const int first_tile = item / bundles / num_kv_heads * segment_tiles;
    const int end_tile = min(__reduce_max_sync(ALL_LANES, longest), first_tile + segment_tiles);
    if (end_tile > first_tile) {
      const u32 base = shared_address(buffers);
      if (warp == WARPS)
        stream_tiles(base, control.k, turn, p.k_map,
                     p.page_table + __reduce_max_sync(ALL_LANES, request) * p.table_stride,
                     p.page_size, kv_head, first_tile, end_tile);
      else if (__any_sync(ALL_LANES, own_longest > first_tile))
        score_keys(p, control, base, turn, own, kv_head, first_tile, end_tile);
      else
        pass_keys(control, turn, end_tile - first_tile);
      turn += (end_tile - first_tile + 1) / 2;
    }
    // The streaming warp claims once it is through, so that a busy CTA takes no idle one's work.
    if (threadIdx.x == 32 * WARPS) control.next[round] = gridDim.x + atomicAdd(p.next_item, 1);
    __syncthreads();
    item = __shfl_sync(ALL_LANES, control.next[round], 0);
  }
}
