// A plan's tables. `backends/triton/planning.py` fills them, and takes their layout from here.
#pragma once

// Some query rows of a request, a range of its keys and a row of thresholds. Prefill has one for
// each block. Decode has several for a request, its splits, which are each other's siblings.
struct alignas(16) WorkItem {
  int request, token, rows, position;  // the first row's place in q, and among the keys
  int kv_len, first_tile, end_tile;
  int threshold_row;  // -1 skips nothing
  int first_sibling, siblings;
  int is_last;  // as in runs.py
};

struct alignas(16) Totals {
  int blocks, probes, splits;
  int prefill_tiles;  // of the longest prefill request
};

// The first `lists` of a pass's order are cut into `parts` in all. Even parts are three times as
// long as odd ones, so that a pass can end on short items. Of the other lists, `before_even` are
// longer than an even part and `before_odd` than an odd one, and are attended to before those.
struct alignas(16) Cuts {
  int lists, parts, before_even, before_odd;
};

// The queries of a work item.
struct alignas(16) Block {
  int request, token, rows, position;
};

__device__ inline Block block_of(const WorkItem& item) {
  return {item.request, item.token, item.rows, item.position};
}

// Under the `sampled` rule, a block scores the tiles from 1 up to this one, or none if it is 0.
__device__ inline int screened_tiles(const WorkItem& block) {
  const int end_tile = (block.position - LOCAL_KEYS) / TILE_KEYS;
  return end_tile > 1 && !block.is_last ? end_tile : 0;
}

// A head's threshold for an item, from `table`, [rows, heads].
__device__ inline float threshold_of(const float* table, int rows, int heads, const WorkItem& item,
                                     int head) {
  return table && item.threshold_row >= 0 ? table[min(item.threshold_row, rows - 1) * heads + head]
                                          : 0.f;
}

static_assert(sizeof(WorkItem) == 4 * ITEM_WORDS && sizeof(Totals) == 4 * TOTALS_WORDS);
