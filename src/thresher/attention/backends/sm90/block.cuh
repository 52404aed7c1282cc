// What the warps of `attend` share: its arguments, its buffers, and the item that they work on.
#pragma once
#include "attention/backends/sm90/pages.cuh"

constexpr int LOADER_WARPS = 4, COMPUTE_WARPS = 8;
// Single keys are gathered, and carry a bias for their logits. Their longest lists would keep a CTA
// busy after all others are done, so they are cut into parts.
constexpr bool GATHERS = ENTRY_KEYS == 1;
constexpr int STEP_ENTRIES = STEP_KEYS / ENTRY_KEYS;
// Lists run newest first, so the causal mask cuts only their first steps. A list of tiles is padded
// at its front, and one of keys at its back.
constexpr int MASKED_STEPS = BLOCK_ROWS / STEP_KEYS + !GATHERS;
constexpr int MASKED_TILES = MASKED_STEPS * STEP_KEYS / TILE_KEYS;
constexpr int Q_BYTES = BLOCK_ROWS * HEAD_DIM * 2, STEP_BYTES = STEP_KEYS * HEAD_DIM * 2;
constexpr int K_OFFSET = Q_STAGES * Q_BYTES, V_OFFSET = K_OFFSET + K_STAGES * STEP_BYTES;

struct Params {
  TensorMap q_map, k_map, v_map;
  const WorkItem* blocks;
  const Totals* totals;
  const int* page_table;
  const int* lists;
  const int* counts;
  const int* order;
  int* next_item;
  const float* sinks;
  unsigned short* out;
  const Cuts* cuts;  // these four are null unless lists are cut
  const int* first_parts;
  unsigned short* part_outs;
  float* part_sums;
  const Stored *k, *v;  // these, and the next four lines, are for single keys
  const float *k_scale, *v_scale;
  int k_scale_stride, v_scale_stride;
  i64 k_head_stride, v_head_stride;
  u32 k_unit_bytes, k_per_page, k_per_row, v_unit_bytes, v_per_page, v_per_row;
  i64 table_stride, out_token_stride, out_head_stride;
  int first_block, max_blocks, num_q_heads, group, page_size, max_entries;
  float scale, cap;  // to base-2 logits: dot * scale, or tanh(dot * scale) * cap
  float bias_step;   // in the units of a dot, or of its tanh
};

struct Item {
  Block block;
  int head, list, count, steps;
  int padding;  // places before the list's first entry; negative for a later part of a list
  int part;     // its slot in part_outs, or -1 for a whole list
  int masked_tiles[MASKED_TILES];
#if FP8
  float k_scale, v_scale;
#else
  static constexpr float k_scale = 1.f, v_scale = 1.f;
#endif
};

// What turns a dot, or with SOFTCAP its tanh, into a base-2 logit.
DEVICE float logit_scale(const Params& p, const Item& item) {
  return SOFTCAP ? p.cap : p.scale * item.k_scale;
}

struct Control {
  // In the units of a dot, and in the order of `bias_place`.
  alignas(16) float biases[K_STAGES][GATHERS ? STEP_KEYS : 4];
  Item items[Q_STAGES];
  Ring<Q_STAGES> q;
  Ring<K_STAGES> k;
  Ring<V_STAGES> v;
};

// A thread's four columns of each sixteen lie together.
DEVICE int bias_place(int column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
}

// -1 for padding.
DEVICE int listed(const Params& p, const Item& item, int place) {
  const bool real = (u32)(place - item.padding) < item.count;
  return real ? __ldg(p.lists + (i64)item.list * p.max_entries + place - item.padding) : -1;
}

// Of the parts before this one, in odd parts.
DEVICE int length_before(int part) { return 2 * part + part % 2; }

// One warp hands the others item `index`, and copies its queries. Past the last, it has no steps.
DEVICE Item publish(const Params& p, Control& control, u32 buffers, int index, u32 q_turn) {
  const int num_blocks = min(p.totals->blocks - p.first_block, p.max_blocks);
  const Cuts cuts = GATHERS ? *p.cuts : Cuts{};
  const int evens = (cuts.parts + 1) / 2, odds = cuts.parts / 2;
  const int even = index - cuts.before_even, odd = index - cuts.before_odd - evens;
  const bool is_part = (u32)even < evens || (u32)odd < odds;
  const int part = odd < 0 ? 2 * even : 2 * odd + 1;
  int rank = is_part ? -1 : cuts.lists + index - (even < 0 ? 0 : odd < 0 ? evens : cuts.parts);
  if (is_part)
    FOR_ROLLED (int i = threadIdx.x % 32; i - (int)threadIdx.x % 32 < cuts.lists; i += 32)
      rank += __popc(__ballot_sync(ALL_LANES, i < cuts.lists && __ldg(p.first_parts + i) <= part));
  Item item = {};
  if (rank < num_blocks * p.num_q_heads) {
    item.list = p.order[rank], item.head = item.list % p.num_q_heads;
    item.block = block_of(p.blocks[p.first_block + item.list / p.num_q_heads]);
    item.count = p.counts[item.list], item.part = is_part ? part : -1;
#if FP8
    item.k_scale = p.k_scale[item.head / p.group * p.k_scale_stride];
    item.v_scale = p.v_scale[item.head / p.group * p.v_scale_stride];
#endif
    item.steps = (item.count + STEP_ENTRIES - 1) / STEP_ENTRIES;
    item.padding = GATHERS ? 0 : item.steps * STEP_ENTRIES - item.count;
    if (is_part) {
      const int first = length_before(__ldg(p.first_parts + rank));
      const int whole = length_before(__ldg(p.first_parts + rank + 1)) - first;
      const int first_step = item.steps * (length_before(part) - first) / whole;
      item.steps = item.steps * (length_before(part + 1) - first) / whole - first_step;
      item.padding -= first_step * STEP_ENTRIES;
    }
    if (!GATHERS)
      FOR_UNROLLED (int i = 0; i < MASKED_TILES; ++i) item.masked_tiles[i] = listed(p, item, i);
  }
  control.q.wait_empty(q_turn);
  if (threadIdx.x % 32 == 0) {
    u64& full = control.q.full[q_turn % Q_STAGES];
    control.items[q_turn % Q_STAGES] = item;
    barrier_expect(full, item.steps ? Q_BYTES : 0);
    if (item.steps)
      FOR_UNROLLED (int slab = 0; slab < SLABS; ++slab)
        copy_box(buffers + q_turn % Q_STAGES * Q_BYTES + slab * BLOCK_ROWS * ROW_BYTES, p.q_map,
                 full, slab * 64, item.block.token, item.head, 0);
  }
  return item;
}

// Called late, so that the item goes to a CTA that is about to be free.
DEVICE int claim(const Params& p) {
  return gridDim.x + __shfl_sync(ALL_LANES, threadIdx.x % 32 ? 0 : atomicAdd(p.next_item, 1), 0);
}
