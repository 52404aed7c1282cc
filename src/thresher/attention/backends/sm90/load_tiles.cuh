// The loaders of `attend` for lists of tiles: one warp has the copy engine bring K, and another V.
#pragma once
#include "attention/backends/sm90/block.cuh"

constexpr int WARPS_PER_STREAM = 1, ARRIVALS_PER_STEP = 1;

// The list is read two steps ahead and the page table one.
template <int STAGES>
DEVICE void stream(const Params& p, const Item& item, const TensorMap& map, u32 buffers,
                   Ring<STAGES>& ring, u32& turn) {
  const int offset = threadIdx.x % (STEP_KEYS / BOX) * BOX, place = offset / ENTRY_KEYS;
  const int* pages = p.page_table + item.block.request * p.table_stride;
  const int end = item.block.position + item.block.rows, kv_head = item.head / p.group;
  auto slot_of = [&](int entry) {
    return locate(pages, p.page_size, entry * ENTRY_KEYS + offset % ENTRY_KEYS, end);
  };
  int following = listed(p, item, place + STEP_ENTRIES);
  Slot slot = slot_of(listed(p, item, place));
  FOR_ROLLED (int step = 0; step < item.steps; ++step, ++turn) {
    const Slot next = slot_of(following);
    following = listed(p, item, place + (step + 2) * STEP_ENTRIES);
    copy_keys<STEP_KEYS>(buffers, ring, turn, map, slot, kv_head);
    slot = next;
  }
}

DEVICE void load_k(const Params& p, const Item& item, Control& control, u32 buffers, u32& turn) {
  stream(p, item, p.k_map, buffers + K_OFFSET, control.k, turn);
}

DEVICE void load_v(const Params& p, const Item& item, Control& control, u32 buffers, u32& turn) {
  stream(p, item, p.v_map, buffers + V_OFFSET, control.v, turn);
}
