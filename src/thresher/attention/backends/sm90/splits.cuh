// What all decode kernels share: their arguments, and merging the results of a request's splits.
// A team is the TEAM_HEADS query heads that share a list, each with MAX_ROWS tokens. Each KV head
// has TEAMS_PER_HEAD of them.
#pragma once
#include "attention/backends/sm90/stored.cuh"
#include "attention/plan.cuh"
#include "gpu/hopper.cuh"

// A partial result's row: the unnormalised output, then its largest logit and its sum.
constexpr int PART_WIDTH = HEAD_DIM + PARTIAL_TAIL;
constexpr int TEAM_ROWS = TEAM_HEADS * MAX_ROWS;
constexpr int MERGED_AT_ONCE = 16;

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
  int threshold_rows, num_q_heads, page_size, max_tiles;
  int entry_keys, layer, first_head, k_scale_stride, v_scale_stride;
  float scale, cap;  // to base-2 logits: dot * scale, or tanh(dot * scale) * cap
};

DEVICE int kv_head_of(u32 team) { return team / TEAMS_PER_HEAD; }

DEVICE float logit_of(const Params& p, float dot) {
  return SOFTCAP ? tanh_fast(dot * p.scale) * p.cap : dot * p.scale;
}

// PAGE_SIZE is 0 unless it is a power of two, which spares the divisions.
DEVICE u32 page_size_of(const Params& p) { return PAGE_SIZE ? PAGE_SIZE : p.page_size; }

struct Row {
  const unsigned short* q;  // the first row's for a padding row
  int head, position;       // the position of a padding row is -1
};

DEVICE Row row_of(const Params& p, const WorkItem& split, int team, int row) {
  const bool real = row < TEAM_ROWS && row % MAX_ROWS < split.rows;
  const int token = real ? row % MAX_ROWS : 0,
            head = team * TEAM_HEADS + (real ? row / MAX_ROWS : 0);
  return {p.q + (split.token + token) * p.q_token_stride + head * p.q_head_stride, head,
          real ? split.position + token : -1};
}

// Four columns of one row, merged over `count` partial results.
struct Merged {
  float4 out;
  float top, sum;
};

// The loads of AT_ONCE results are on their way together.
template <bool GLOBAL, int AT_ONCE>
DEVICE Merged merge(const float* line, int column, int count, int stride) {
  Merged m = {{0.f, 0.f, 0.f, 0.f}, -INF, 0.f};
  FOR_ROLLED (; count > 0; count -= AT_ONCE) {
    float4 outs[AT_ONCE];
    float2 tails[AT_ONCE];
    FOR_UNROLLED (int i = 0; i < AT_ONCE; ++i, line += stride) {
      const float4* out = (const float4*)(line + column);
      const float2* tail = (const float2*)(line + HEAD_DIM);
      outs[i] = i >= count ? float4{} : GLOBAL ? __ldcg(out) : *out;
      tails[i] = i >= count ? float2{-INF, 0.f} : GLOBAL ? __ldcg(tail) : *tail;
    }
    float top = m.top;
    FOR_UNROLLED (const float2 tail : tails) top = fmaxf(top, tail.x);
    const float base = top == -INF ? 0.f : top, decay = exp2_fast(m.top - base);
    m = {{m.out.x * decay, m.out.y * decay, m.out.z * decay, m.out.w * decay}, top, m.sum * decay};
    FOR_UNROLLED (int i = 0; i < AT_ONCE; ++i) {
      const float share = exp2_fast(tails[i].x - base);
      m.out = {fmaf(outs[i].x, share, m.out.x), fmaf(outs[i].y, share, m.out.y),
               fmaf(outs[i].z, share, m.out.z), fmaf(outs[i].w, share, m.out.w)};
      m.sum = fmaf(tails[i].y, share, m.sum);
    }
  }
  return m;
}

// Whether the caller is the last of `count`, which leaves the counter at 0. What its CTA wrote
// before a barrier is then seen by the last one's CTA after another.
DEVICE bool arrives_last(int* counter, u32 count) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(count - 1)
               : "memory");
  return before == count - 1;
}

DEVICE void write_out(const Params& p, const WorkItem& split, int team, int row, int column,
                      Merged m) {
  const int head = team * TEAM_HEADS + row / MAX_ROWS, token = row % MAX_ROWS;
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
  const int stride = siblings.slot_stride * TEAM_ROWS * PART_WIDTH;
  float* partials = p.partials + (i64)siblings.first_slot * TEAM_ROWS * PART_WIDTH;
  for (int i = 4 * threadIdx.x; i < TEAM_ROWS * HEAD_DIM; i += 128 * WARPS) {
    const int row = i / HEAD_DIM, column = i % HEAD_DIM;
    const Merged m = merge<false, WARPS>((const float*)buffers + row * PART_WIDTH, column, WARPS,
                                         warp_bytes / 4);
    float* line = partials + (i64)siblings.own * stride + row * PART_WIDTH;
    if (siblings.count == 1)
      write_out(p, split, team, row, column, m);
    else
      *(float4*)(line + column) = m.out, *(float2*)(line + HEAD_DIM) = {m.top, m.sum};
  }
  fence_async();
  __syncthreads();
  if (siblings.count == 1) return;
  int* arrived = p.arrivals + split.request * (p.num_q_heads / TEAM_HEADS) + team;
  if (!__syncthreads_or(threadIdx.x == 0 && arrives_last(arrived, siblings.count))) return;
  for (int i = 4 * threadIdx.x; i < TEAM_ROWS * HEAD_DIM; i += 128 * WARPS) {
    const int row = i / HEAD_DIM, column = i % HEAD_DIM;
    write_out(
        p, split, team, row, column,
        merge<true, MERGED_AT_ONCE>(partials + row * PART_WIDTH, column, siblings.count, stride));
  }
}

DEVICE int keys_of(const WorkItem& split) {
  return min(split.end_tile * TILE_KEYS, split.kv_len) - split.first_tile * TILE_KEYS;
}

// A warp's share of `skipped` may be negative.
DEVICE void count_tiles(const Params& p, i64 seen, i64 skipped) {
  if (seen) atomicAdd(p.counters, (u64)(seen * TEAM_HEADS));
  atomicAdd(p.counters + 1, (u64)(skipped * TEAM_HEADS));
}
