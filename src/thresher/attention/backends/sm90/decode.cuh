// What the two decode kernels share. A CTA attends for one request and KV head at a time, whose
// query heads and tokens are the rows of a 16-row product. Its warps take tiles in turn and never
// wait for each other: a warp copies K into its own buffer, and then V over it.
#pragma once
#include "attention/backends/sm90/pages.cuh"

constexpr int TILE_BYTES = TILE_KEYS * HEAD_DIM * 2;
// A partial result's row: the unnormalised output, then its largest logit and its sum.
constexpr int PART_WIDTH = HEAD_DIM + PARTIAL_TAIL;

struct Params {
  TensorMap k_map, v_map;
  const WorkItem* splits;
  const Totals* totals;
  const int* page_table;
  const unsigned short* q;
  float* partials;
  int* arrivals;
  const float* thresholds;  // this and the next five may be null
  const unsigned char* listed;
  const int* listed_counts;
  const float* sinks;
  u64* counters;
  int* scores;
  unsigned short* out;
  i64 table_stride, q_token_stride, q_head_stride, out_token_stride, out_head_stride;
  int threshold_rows, max_rows, num_q_heads, group, page_size, max_tiles;
  float scale, cap;  // to base-2 logits: dot * scale, or tanh(dot * scale) * cap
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
               : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])                        \
               : "r"(address)                                                          \
               : "memory")

// A warp's buffer for one tile.
struct Stage {
  u32 buffer;
  u64& landed;
  int copies = 0;

  DEVICE Stage(unsigned char* buffers, Control& control, int warp)
      : buffer(shared_address(buffers) + warp * TILE_BYTES), landed(control.landed[warp]) {
    static_assert(sizeof(Control) <= CONTROL_BYTES);
    if (threadIdx.x % 32 == 0) barrier_init(landed, 1), fence_async();
    __syncwarp();
  }
  DEVICE void copy(const TensorMap& map, Slot slot, int kv_head) {
    copy_keys<TILE_KEYS>(buffer, landed, map, slot, kv_head);
  }
  DEVICE void wait() { barrier_wait(landed, copies++ & 1); }
};

DEVICE Slot slot_of(const Params& p, const WorkItem& split, int tile) {
  const int key = tile * TILE_KEYS + threadIdx.x % (TILE_KEYS / BOX) * BOX;
  return locate(p.page_table + split.request * p.table_stride, p.page_size, key, split.kv_len);
}

// A thread's share of two rows; see `Rows` in attend.cu for the layout.
struct Rows {
  u32 q[HEAD_DIM / 4];
  float logits[TILE_KEYS / 2], out[HEAD_DIM / 2];
  float best[2], top[2], sum[2];
  int head[2], position[2];  // -1 for a padding row, which then sees no key and never votes

  DEVICE Rows(const Params& p, const WorkItem& split, int kv_head) {
    const int lane = threadIdx.x % 32;
    FOR_UNROLLED (int half = 0; half < 2; ++half) {
      const int row = lane / 4 + 8 * half, token = row % p.max_rows;
      const bool real = row < p.group * p.max_rows && token < split.rows;
      head[half] = kv_head * p.group + row / p.max_rows;
      const u32* pairs = (const u32*)(p.q + (split.token + token) * p.q_token_stride +
                                      head[half] * p.q_head_stride);
      FOR_UNROLLED (int i = 0; i < HEAD_DIM / 8; ++i)
        q[2 * i + half] = real ? pairs[4 * i + lane % 4] : 0;
      position[half] = real ? split.kv_len - split.rows + token : -1;
      top[half] = -INF, sum[half] = 0.f;
    }
    FOR_UNROLLED (int i = 0; i < HEAD_DIM / 2; ++i) out[i] = 0.f;
  }

  // Also sets `best`: each row's largest logit among this thread's columns.
  DEVICE void take_logits(const Params& p, u32 buffer, int tile) {
    const int lane = threadIdx.x % 32;
    FOR_UNROLLED (int i = 0; i < TILE_KEYS / 2; ++i) logits[i] = 0.f;
    FOR_UNROLLED (int i = 0; i < HEAD_DIM / 32; ++i)
      FOR_UNROLLED (int n = 0; n < TILE_KEYS / 8; ++n) {
        u32 b[4];
        LOAD_MATRICES("", b, piece(buffer, 8 * n + lane % 8, 4 * i + lane / 8));
        warp_mma(logits + 4 * n, q + 8 * i, b), warp_mma(logits + 4 * n, q + 8 * i + 4, b + 2);
      }
    best[0] = best[1] = -INF;
    FOR_UNROLLED (int i = 0; i < TILE_KEYS / 2; ++i) {
      const bool visible =
          i / 4 * 8 + i % 2 <= position[i / 2 % 2] - tile * TILE_KEYS - lane % 4 * 2;
      logits[i] = !visible  ? -INF
                  : SOFTCAP ? tanh_fast(logits[i] * p.scale) * p.cap
                            : logits[i] * p.scale;
      best[i / 2 % 2] = fmaxf(best[i / 2 % 2], logits[i]);
    }
  }

  DEVICE void softmax(u32 (&probs)[TILE_KEYS / 4]) {
    FOR_UNROLLED (int row = 0; row < 2; ++row) {
      const float next = fmaxf(top[row], quad_max(best[row])), base = next == -INF ? 0.f : next;
      const float decay = exp2_fast(top[row] - base);
      top[row] = next, sum[row] *= decay;
      FOR_UNROLLED (int i = 2 * row; i < HEAD_DIM / 2; i += 4) out[i] *= decay, out[i + 1] *= decay;
      FOR_UNROLLED (int i = 2 * row; i < TILE_KEYS / 2; i += 4) {
        const float low = exp2_fast(logits[i] - base), high = exp2_fast(logits[i + 1] - base);
        sum[row] += low + high, probs[i / 2] = pack(low, high);
      }
    }
  }

  // Follows `take_logits` of the same tile.
  DEVICE void attend(const Params& p, Stage& stage, const WorkItem& split, int kv_head, int tile,
                     Slot slot) {
    const int lane = threadIdx.x % 32;
    stage.copy(p.v_map, slot, kv_head);
    u32 probs[TILE_KEYS / 4];
    softmax(probs);
    stage.wait();
    if (tile == split.kv_len / TILE_KEYS) {
      clear_stale_rows<TILE_KEYS>(stage.buffer, split.kv_len % TILE_KEYS, lane, 32);
      __syncwarp();
    }
    FOR_UNROLLED (int i = 0; i < TILE_KEYS / 16; ++i)
      FOR_UNROLLED (int n = 0; n < HEAD_DIM / 16; ++n) {
        u32 b[4];
        LOAD_MATRICES(".trans", b, piece(stage.buffer, 16 * i + lane % 16, 2 * n + lane / 16));
        warp_mma(out + 8 * n, probs + 4 * i, b), warp_mma(out + 8 * n + 4, probs + 4 * i, b + 2);
      }
  }

  DEVICE void spill(float* part) {
    const int lane = threadIdx.x % 32;
    FOR_UNROLLED (int row = 0; row < 2; ++row) {
      float* line = part + (lane / 4 + 8 * row) * PART_WIDTH;
      FOR_UNROLLED (int n = 0; n < HEAD_DIM / 8; ++n)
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
  FOR_UNROLLED_BY_8 (int i = 0; i < count; ++i, line += stride) {
    const float4 out =
        GLOBAL ? __ldcg((const float4*)(line + column)) : *(const float4*)(line + column);
    const float2 tail =
        GLOBAL ? __ldcg((const float2*)(line + HEAD_DIM)) : *(const float2*)(line + HEAD_DIM);
    const float top = fmaxf(m.top, tail.x), base = top == -INF ? 0.f : top;
    const float a = exp2_fast(m.top - base), b = exp2_fast(tail.x - base);
    m.out = {m.out.x * a + out.x * b, m.out.y * a + out.y * b, m.out.z * a + out.z * b,
             m.out.w * a + out.w * b};
    m.top = top, m.sum = m.sum * a + tail.y * b;
  }
  return m;
}

DEVICE void write_out(const Params& p, const WorkItem& split, int kv_head, int row, int column,
                      Merged m) {
  const int head = kv_head * p.group + row / p.max_rows, token = row % p.max_rows;
  if (token >= split.rows) return;
  const float share = 1.f / (m.sum + (p.sinks ? exp2_fast(p.sinks[head] * LOG2_E - m.top) : 0.f));
  *(uint2*)(p.out + (split.token + token) * p.out_token_stride + head * p.out_head_stride +
            column) = {pack(m.out.x * share, m.out.y * share),
                       pack(m.out.z * share, m.out.w * share)};
}

// The CTAs that share a request's KV head: how many, which of them this is, and the slots in
// `partials` for their results.
struct Siblings {
  int count, own, first_slot, slot_stride;
};

// Merges the warps' results; the last of the siblings to arrive then merges theirs.
DEVICE void finish(const Params& p, const WorkItem& split, int kv_head, Rows& own,
                   unsigned char* buffers, Siblings siblings) {
  __syncwarp();
  own.spill((float*)(buffers + threadIdx.x / 32 * TILE_BYTES));
  __syncthreads();
  const int rows = p.group * p.max_rows, stride = siblings.slot_stride * rows * PART_WIDTH;
  float* partials = p.partials + (i64)siblings.first_slot * rows * PART_WIDTH;
  for (int i = 4 * threadIdx.x; i < rows * HEAD_DIM; i += 128 * WARPS) {
    const int row = i / HEAD_DIM, column = i % HEAD_DIM;
    const Merged m =
        merge<false>((const float*)buffers + row * PART_WIDTH, column, WARPS, TILE_BYTES / 4);
    float* line = partials + (i64)siblings.own * stride + row * PART_WIDTH;
    if (siblings.count == 1)
      write_out(p, split, kv_head, row, column, m);
    else
      *(float4*)(line + column) = m.out, *(float2*)(line + HEAD_DIM) = {m.top, m.sum};
  }
  fence_async();
  if (siblings.count > 1) __threadfence();
  __syncthreads();
  if (siblings.count == 1) return;
  u32* arrived = (u32*)p.arrivals + split.request * (p.num_q_heads / p.group) + kv_head;
  if (!__syncthreads_or(threadIdx.x == 0 &&
                        atomicInc(arrived, siblings.count - 1) == siblings.count - 1))
    return;
  __threadfence();
  for (int i = 4 * threadIdx.x; i < rows * HEAD_DIM; i += 128 * WARPS) {
    const int row = i / HEAD_DIM, column = i % HEAD_DIM;
    write_out(p, split, kv_head, row, column,
              merge<true>(partials + row * PART_WIDTH, column, siblings.count, stride));
  }
}

DEVICE void count_tiles(const Params& p, i64 seen, i64 attended) {
  if (seen) atomicAdd(p.counters, (u64)(seen * p.group));
  atomicAdd(p.counters + 1, (u64)((seen - attended) * p.group));
}
