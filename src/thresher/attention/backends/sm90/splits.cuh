// What all decode kernels share: their arguments, and merging the results of a request's splits.
// A team is the query heads that share a list. Each KV head has TEAMS_PER_HEAD of them.
#pragma once
#include "attention/backends/sm90/stored.cuh"
#include "attention/plan.cuh"
#include "gpu/hopper.cuh"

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
  u32* next_split;
  const float* thresholds;  // this and the next five may be null
  const unsigned char* listed;
  const int* listed_counts;
  const float* sinks;
  u64* counters;
  int* scores;
  unsigned short* out;
  const Stored *k, *v;  // these, their scales and their strides are for single keys
  const float *k_scale, *v_scale;
  const unsigned char* key_copy;
  i64 k_page_stride, k_row_stride, k_head_stride, v_page_stride, v_row_stride, v_head_stride;
  i64 copy_stride;
  i64 table_stride, q_token_stride, q_head_stride, out_token_stride, out_head_stride;
  int threshold_rows, max_rows, num_q_heads, team_heads, page_size, max_tiles;
  int entry_keys, layer, first_head, k_scale_stride, v_scale_stride;
  float scale, cap;  // to base-2 logits: dot * scale, or tanh(dot * scale) * cap
};

DEVICE int kv_head_of(u32 team) { return team / TEAMS_PER_HEAD; }

DEVICE float logit_of(const Params& p, float dot) {
  return SOFTCAP ? tanh_fast(dot * p.scale) * p.cap : dot * p.scale;
}

// A team's rows are its query heads, each with max_rows tokens.
struct Row {
  const unsigned short* q;  // the first row's for a padding row
  int head, position;       // the position of a padding row is -1
};

DEVICE Row row_of(const Params& p, const WorkItem& split, int team, int row) {
  const bool real = row < p.team_heads * p.max_rows && row % p.max_rows < split.rows;
  const int token = real ? row % p.max_rows : 0,
            head = team * p.team_heads + (real ? row / p.max_rows : 0);
  return {p.q + (split.token + token) * p.q_token_stride + head * p.q_head_stride, head,
          real ? split.position + token : -1};
}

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

DEVICE void write_out(const Params& p, const WorkItem& split, int team, int row, int column,
                      Merged m) {
  const int head = team * p.team_heads + row / p.max_rows, token = row % p.max_rows;
  if (token >= split.rows) return;
  const float share = 1.f / (m.sum + (p.sinks ? exp2_fast(p.sinks[head] * LOG2_E - m.top) : 0.f));
  *(uint2*)(p.out + (split.token + token) * p.out_token_stride + head * p.out_head_stride +
            column) = {pack(m.out.x * share, m.out.y * share),
                       pack(m.out.z * share, m.out.w * share)};
}

// The CTAs that share a request's team: how many, which of them this is, and the slots in
// `partials` for their results.
struct Siblings {
  int count, own, first_slot, slot_stride;
};

// Where each CTA has one of a request's splits, this being split `number` of the plan.
DEVICE Siblings siblings_of(const WorkItem& split, int number, int team, int teams) {
  return {split.siblings, number - split.first_sibling, split.first_sibling * teams + team, teams};
}

// Merges the results that the warps have left in `buffers`, `warp_bytes` apart. The last of the
// siblings to arrive then merges theirs.
DEVICE void finish(const Params& p, const WorkItem& split, int team, unsigned char* buffers,
                   int warp_bytes, Siblings siblings) {
  __syncthreads();
  const int rows = p.team_heads * p.max_rows, stride = siblings.slot_stride * rows * PART_WIDTH;
  float* partials = p.partials + (i64)siblings.first_slot * rows * PART_WIDTH;
  for (int i = 4 * threadIdx.x; i < rows * HEAD_DIM; i += 128 * WARPS) {
    const int row = i / HEAD_DIM, column = i % HEAD_DIM;
    const Merged m =
        merge<false>((const float*)buffers + row * PART_WIDTH, column, WARPS, warp_bytes / 4);
    float* line = partials + (i64)siblings.own * stride + row * PART_WIDTH;
    if (siblings.count == 1)
      write_out(p, split, team, row, column, m);
    else
      *(float4*)(line + column) = m.out, *(float2*)(line + HEAD_DIM) = {m.top, m.sum};
  }
  fence_async();
  if (siblings.count > 1) __threadfence();
  __syncthreads();
  if (siblings.count == 1) return;
  u32* arrived = (u32*)p.arrivals + split.request * (p.num_q_heads / p.team_heads) + team;
  if (!__syncthreads_or(threadIdx.x == 0 &&
                        atomicInc(arrived, siblings.count - 1) == siblings.count - 1))
    return;
  __threadfence();
  for (int i = 4 * threadIdx.x; i < rows * HEAD_DIM; i += 128 * WARPS) {
    const int row = i / HEAD_DIM, column = i % HEAD_DIM;
    write_out(p, split, team, row, column,
              merge<true>(partials + row * PART_WIDTH, column, siblings.count, stride));
  }
}

DEVICE int keys_of(const WorkItem& split) {
  return min(split.end_tile * TILE_KEYS, split.kv_len) - split.first_tile * TILE_KEYS;
}

// A warp's share of `skipped` may be negative.
DEVICE void count_tiles(const Params& p, i64 seen, i64 skipped) {
  if (seen) atomicAdd(p.counters, (u64)(seen * p.team_heads));
  atomicAdd(p.counters + 1, (u64)(skipped * p.team_heads));
}
