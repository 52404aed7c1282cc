// Decode under the `screened` rule: screen, list and attend in one pass, split along the keys.
//
// An item is one split of one request for one KV head; its query heads and tokens are the rows of
// a 16-row product. Warps take its tiles in turn and never wait for each other: a warp copies K
// into its own buffer, votes, and only then copies V over it. Many warps hide the latency.
// Where a screen has listed the tiles beforehand, warps take only those.
#include "pages.cuh"

constexpr int TILE_BYTES = TILE_KEYS * HEAD_DIM * 2;
// A partial result's row: the unnormalised output, then its largest logit and its sum.
constexpr int PART_WIDTH = HEAD_DIM + 16;

struct Params {
  TensorMap k, v;
  const Split* splits;
  const int* num_splits;
  const int* page_table;
  const unsigned short* q;
  float* partials;
  int* arrivals;
  const float* thresholds;  // this and the next four may be null
  const unsigned char* listed;
  const float* sinks;
  u64* counters;
  int* weights;
  unsigned short* out;
  i64 table_stride, q_token_stride, q_head_stride, out_token_stride, out_head_stride;
  int threshold_rows, max_rows, num_q_heads, group, page_size, max_tiles;
  float scale, cap;  // to base-2 logits: score * scale, or tanh(score * scale) * cap
};

struct Control {
  u64 landed[WARPS];
  float seeds[WARPS][16];
};

// The 16-byte piece `chunk` of a key's row in a swizzled tile.
DEVICE u32 piece(u32 tile, int key, int chunk) {
  return tile + (chunk / 8 * TILE_KEYS + key) * ROW_BYTES + (chunk % 8 ^ key % 8) * 16;
}

#define LOAD_MATRICES(mode, b, address)                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(address) : "memory")

// A thread's share of two rows; see `Rows` in attend.cu for the layout.
struct Rows {
  u32 q[HEAD_DIM / 4];
  float logits[TILE_KEYS / 2], out[HEAD_DIM / 2];
  float best[2], top[2], sum[2];
  int position[2];  // -1 for a padding row, which then sees no key and never votes

  // Also sets `best`: each row's largest logit among this thread's columns.
  DEVICE void score(const Params& p, u32 buffer, int tile) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < TILE_KEYS / 2; ++i) logits[i] = 0.f;
    UNROLL for (int i = 0; i < HEAD_DIM / 32; ++i) UNROLL for (int n = 0; n < TILE_KEYS / 8; ++n) {
      u32 b[4];
      LOAD_MATRICES("", b, piece(buffer, 8 * n + lane % 8, 4 * i + lane / 8));
      warp_mma(logits + 4 * n, q + 8 * i, b), warp_mma(logits + 4 * n, q + 8 * i + 4, b + 2);
    }
    best[0] = best[1] = -INF;
    UNROLL for (int i = 0; i < TILE_KEYS / 2; ++i) {
      const bool visible = i / 4 * 8 + i % 2 <= position[i / 2 % 2] - tile * TILE_KEYS - lane % 4 * 2;
      logits[i] = !visible ? -INF : SOFTCAP ? tanh_fast(logits[i] * p.scale) * p.cap : logits[i] * p.scale;
      best[i / 2 % 2] = fmaxf(best[i / 2 % 2], logits[i]);
    }
  }

  DEVICE void softmax(u32 (&weights)[TILE_KEYS / 4]) {
    UNROLL for (int row = 0; row < 2; ++row) {
      const float next = fmaxf(top[row], quad_max(best[row])), base = next == -INF ? 0.f : next;
      const float decay = exp2_fast(top[row] - base);
      top[row] = next, sum[row] *= decay;
      UNROLL for (int i = 2 * row; i < HEAD_DIM / 2; i += 4) out[i] *= decay, out[i + 1] *= decay;
      UNROLL for (int i = 2 * row; i < TILE_KEYS / 2; i += 4) {
        const float low = exp2_fast(logits[i] - base), high = exp2_fast(logits[i + 1] - base);
        sum[row] += low + high, weights[i / 2] = pack(low, high);
      }
    }
  }

  DEVICE void add_values(u32 buffer, const u32 (&weights)[TILE_KEYS / 4]) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < TILE_KEYS / 16; ++i) UNROLL for (int n = 0; n < HEAD_DIM / 16; ++n) {
      u32 b[4];
      LOAD_MATRICES(".trans", b, piece(buffer, 16 * i + lane % 16, 2 * n + lane / 16));
      warp_mma(out + 8 * n, weights + 4 * i, b), warp_mma(out + 8 * n + 4, weights + 4 * i, b + 2);
    }
  }

  DEVICE void spill(float* part) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int row = 0; row < 2; ++row) {
      float* line = part + (lane / 4 + 8 * row) * PART_WIDTH;
      UNROLL for (int n = 0; n < HEAD_DIM / 8; ++n)
        *(float2*)(line + 8 * n + lane % 4 * 2) = {out[4 * n + 2 * row], out[4 * n + 2 * row + 1]};
      *(float2*)(line + HEAD_DIM) = {top[row], quad_sum(sum[row])};
    }
  }
};

// Four columns of one row, merged over `count` partial results.
struct Merged {
  float4 out;
  float top, sum;
};

template <bool GLOBAL>
DEVICE Merged merge(const float* line, int column, int count, int stride) {
  Merged m = {{0.f, 0.f, 0.f, 0.f}, -INF, 0.f};
  _Pragma("unroll 8") for (int i = 0; i < count; ++i, line += stride) {
    const float4 out = GLOBAL ? __ldcg((const float4*)(line + column)) : *(const float4*)(line + column);
    const float2 tail = GLOBAL ? __ldcg((const float2*)(line + HEAD_DIM)) : *(const float2*)(line + HEAD_DIM);
    const float top = fmaxf(m.top, tail.x), base = top == -INF ? 0.f : top;
    const float a = exp2_fast(m.top - base), b = exp2_fast(tail.x - base);
    m.out = {m.out.x * a + out.x * b, m.out.y * a + out.y * b, m.out.z * a + out.z * b, m.out.w * a + out.w * b};
    m.top = top, m.sum = m.sum * a + tail.y * b;
  }
  return m;
}

DEVICE void write_out(const Params& p, const Split& split, int kv_head, int row, int column, Merged m) {
  const int head = kv_head * p.group + row / p.max_rows, token = row % p.max_rows;
  if (token >= split.q_len) return;
  const float share = 1.f / (m.sum + (p.sinks ? exp2_fast(p.sinks[head] * LOG2_E - m.top) : 0.f));
  *(uint2*)(p.out + (split.token + token) * p.out_token_stride + head * p.out_head_stride + column) = {
      pack(m.out.x * share, m.out.y * share), pack(m.out.z * share, m.out.w * share)};
}

// Merges the warps' results; the last of a request's splits to arrive then merges those.
DEVICE void finish(const Params& p, const Split& split, int number, int kv_head, const float* parts) {
  const int rows = p.group * p.max_rows, split_stride = p.num_q_heads * p.max_rows * PART_WIDTH;
  float* partials = p.partials + kv_head * rows * PART_WIDTH;
  for (int i = 4 * threadIdx.x; i < rows * HEAD_DIM; i += 128 * WARPS) {
    const int row = i / HEAD_DIM, column = i % HEAD_DIM;
    const Merged m = merge<false>(parts + row * PART_WIDTH, column, WARPS, TILE_BYTES / 4);
    float* line = partials + (i64)number * split_stride + row * PART_WIDTH;
    if (split.siblings == 1) write_out(p, split, kv_head, row, column, m);
    else *(float4*)(line + column) = m.out, *(float2*)(line + HEAD_DIM) = {m.top, m.sum};
  }
  fence_async();
  __threadfence();
  __syncthreads();
  if (split.siblings == 1) return;
  int* arrived = p.arrivals + split.request * (p.num_q_heads / p.group) + kv_head;
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc((u32*)arrived, split.siblings - 1) == split.siblings - 1)) return;
  __threadfence();
  for (int i = 4 * threadIdx.x; i < rows * HEAD_DIM; i += 128 * WARPS) {
    const int row = i / HEAD_DIM, column = i % HEAD_DIM;
    const float* line = partials + (i64)split.first_sibling * split_stride + row * PART_WIDTH;
    write_out(p, split, kv_head, row, column, merge<true>(line, column, split.siblings, split_stride));
  }
}

// Deals a split's tiles, or its listed ones, to the warps in turn.
struct Dealer {
  const unsigned char* listed;
  int first, end, turn;  // `turn` counts down to this warp's
  u32 left = 0;          // of the 32 tiles before `first`

  DEVICE int next() {
    if (!listed) return (first += WARPS) - WARPS + turn;
    while (true) {
      for (; !left; first += 32) {
        if (first >= end) return end;
        const int tile = first + threadIdx.x % 32;
        left = __ballot_sync(ALL_LANES, tile < end && listed[tile]);
      }
      const int tile = first - 32 + __ffs(left) - 1;
      left &= left - 1, turn = (turn + WARPS - 1) % WARPS;
      if (turn == WARPS - 1) return tile;
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS_PER_SM) decode(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) unsigned char buffers[];
  static_assert(sizeof(Control) <= CONTROL_BYTES);
  Control& control = *(Control*)(buffers + WARPS * TILE_BYTES);
  const int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const int num_kv_heads = p.num_q_heads / p.group, items = *p.num_splits * num_kv_heads;
  if (blockIdx.x >= items) return;
  const u32 buffer = shared_address(buffers) + warp * TILE_BYTES;
  u64& landed = control.landed[warp];
  if (lane == 0) barrier_init(landed, 1), fence_async();
  __syncwarp();

  for (int item = blockIdx.x, copies = 0; item < items; item += gridDim.x) {
    const int kv_head = item % num_kv_heads;
    const Split split = p.splits[item / num_kv_heads];
    const int* pages = p.page_table + split.request * p.table_stride;
    const int num_tiles = (split.kv_len + TILE_KEYS - 1) / TILE_KEYS;
    const int local = max(split.kv_len - split.q_len - LOCAL_KEYS, 0) / TILE_KEYS;
    auto slot_of = [&](int tile) {
      return locate(pages, p.page_size, tile * TILE_KEYS + lane % (TILE_KEYS / BOX) * BOX, split.kv_len);
    };

    Rows rows;
    int head[2];
    float seed[2], floor[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = lane / 4 + 8 * half, token = row % p.max_rows;
      const bool real = row < p.group * p.max_rows && token < split.q_len;
      head[half] = kv_head * p.group + row / p.max_rows;
      const u32* pairs = (const u32*)(p.q + (split.token + token) * p.q_token_stride + head[half] * p.q_head_stride);
      UNROLL for (int i = 0; i < HEAD_DIM / 8; ++i) rows.q[2 * i + half] = real ? pairs[4 * i + lane % 4] : 0;
      rows.position[half] = real ? split.kv_len - split.q_len + token : -1;
      const int line = min(split.kv_len / LENGTH_STEP, p.threshold_rows - 1);
      floor[half] = !real ? INF : p.thresholds ? __log2f(p.thresholds[line * p.num_q_heads + head[half]]) : -INF;
      rows.top[half] = seed[half] = -INF, rows.sum[half] = 0.f;
    }

    const i64 line = ((i64)split.request * num_kv_heads + kv_head) * p.max_tiles;
    Dealer dealer = {p.listed ? p.listed + line : nullptr, split.first_tile, split.end_tile, warp};
    int tile = dealer.next();
    Slot slot = slot_of(tile);
    if (p.thresholds) {
      _Pragma("unroll 1") for (int i = local - 1 + warp; i < num_tiles; i += WARPS) {
        const int tile = i < local ? 0 : i;
        copy_keys<TILE_KEYS>(buffer, landed, p.k, slot_of(tile), kv_head);
        barrier_wait(landed, copies++ & 1);
        rows.score(p, buffer, tile);
        seed[0] = fmaxf(seed[0], rows.best[0]), seed[1] = fmaxf(seed[1], rows.best[1]);
      }
      UNROLL for (int half = 0; half < 2; ++half) control.seeds[warp][lane / 4 + 8 * half] = quad_max(seed[half]);
      __syncthreads();
      UNROLL for (int half = 0; half < 2; ++half) {
        UNROLL for (int w = 0; w < WARPS; ++w) seed[half] = fmaxf(seed[half], control.seeds[w][lane / 4 + 8 * half]);
        if (rows.position[half] >= 0) floor[half] += seed[half];
      }
    }

    UNROLL for (int i = 0; i < HEAD_DIM / 2; ++i) rows.out[i] = 0.f;
    i64 attended = 0;
    _Pragma("unroll 1") while (tile < split.end_tile) {
      copy_keys<TILE_KEYS>(buffer, landed, p.k, slot, kv_head);
      const int next_tile = dealer.next();
      const Slot next = slot_of(next_tile);
      barrier_wait(landed, copies++ & 1);
      rows.score(p, buffer, tile);
      const bool forced = tile == 0 || tile >= local;
      if (p.weights) UNROLL for (int half = 0; half < 2; ++half)
        if (rows.position[half] >= 0)
          atomicMax(p.weights + ((i64)split.request * p.num_q_heads + head[half]) * p.max_tiles + tile,
                    __float_as_int(forced ? INF : exp2_fast(rows.best[half] - seed[half])));
      if (forced || __any_sync(ALL_LANES, rows.best[0] >= floor[0] || rows.best[1] >= floor[1])) {
        copy_keys<TILE_KEYS>(buffer, landed, p.v, slot, kv_head);
        u32 weights[TILE_KEYS / 4];
        rows.softmax(weights);
        barrier_wait(landed, copies++ & 1);
        if (tile == split.kv_len / TILE_KEYS) {
          clear_stale_rows<TILE_KEYS>(buffer, split.kv_len % TILE_KEYS, lane, 32);
          __syncwarp();
        }
        rows.add_values(buffer, weights);
        ++attended;
      }
      tile = next_tile, slot = next;
    }

    if (p.counters && lane == 0) {
      const i64 seen = warp ? 0 : split.end_tile - split.first_tile;
      if (seen) atomicAdd(p.counters, (u64)(seen * p.group));
      atomicAdd(p.counters + 1, (u64)((seen - attended) * p.group));
    }
    __syncwarp();
    rows.spill((float*)(buffers + warp * TILE_BYTES));
    __syncthreads();
    finish(p, split, item / num_kv_heads, kv_head, (const float*)buffers);
  }
}
