// What the two decode kernels over whole tiles share. A CTA attends for one request and team at
// a time, whose query heads and tokens are the rows of a 16-row product. Its warps take tiles in
// turn and never wait for each other: a warp copies K into its own buffer, and then V over it.
#pragma once
#include "attention/backends/sm90/pages.cuh"
#include "attention/backends/sm90/splits.cuh"

constexpr int TILE_BYTES = TILE_KEYS * HEAD_DIM * 2;

struct Control {
  u64 landed[WARPS];
  float seeds[WARPS][16];
};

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
  DEVICE void copy(const TensorMap& map, Slot slot, int team) {
    copy_keys<TILE_KEYS>(buffer, landed, map, slot, kv_head_of(team));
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

  DEVICE Rows(const Params& p, const WorkItem& split, int team) {
    const int lane = threadIdx.x % 32;
    FOR_UNROLLED (int half = 0; half < 2; ++half) {
      const int row = lane / 4 + 8 * half, token = row % MAX_ROWS;
      const bool real = row < TEAM_ROWS && token < split.rows;
      head[half] = team * TEAM_HEADS + row / MAX_ROWS;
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
        LOAD_MATRICES("", b, piece<TILE_KEYS>(buffer, 8 * n + lane % 8, 4 * i + lane / 8));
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
  DEVICE void attend(const Params& p, Stage& stage, const WorkItem& split, int team, int tile,
                     Slot slot) {
    const int lane = threadIdx.x % 32;
    stage.copy(p.v_map, slot, team);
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
        LOAD_MATRICES(".trans", b,
                      piece<TILE_KEYS>(stage.buffer, 16 * i + lane % 16, 2 * n + lane / 16));
        warp_mma(out + 8 * n, probs + 4 * i, b), warp_mma(out + 8 * n + 4, probs + 4 * i, b + 2);
      }
  }

  // Into the warp's own buffer, for `finish`.
  DEVICE void spill(unsigned char* buffers) {
    __syncwarp();
    float* part = (float*)(buffers + threadIdx.x / 32 * TILE_BYTES);
    const int lane = threadIdx.x % 32;
    FOR_UNROLLED (int row = 0; row < 2; ++row) {
      float* line = part + (lane / 4 + 8 * row) * PART_WIDTH;
      FOR_UNROLLED (int n = 0; n < HEAD_DIM / 8; ++n)
        *(float2*)(line + 8 * n + lane % 4 * 2) = {out[4 * n + 2 * row], out[4 * n + 2 * row + 1]};
      *(float2*)(line + HEAD_DIM) = {top[row], quad_sum(sum[row])};
    }
  }
};
