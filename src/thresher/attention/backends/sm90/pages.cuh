// Copies from a paged KV cache.
// The compiler's command line defines HEAD_DIM, SOFTCAP and the sizes in builds.py.
#pragma once
#include "gpu/hopper.cuh"
#include "attention/backends/sm90/stored.cuh"
#include "attention/plan.cuh"

constexpr int SLABS = HEAD_DIM / 64;
// The same as the cache stores them. Zeros fill up a head that is narrower than a slab.
constexpr int SLAB_COLUMNS = ROW_BYTES / sizeof(Stored);
constexpr int STORED_SLABS = (HEAD_DIM + SLAB_COLUMNS - 1) / SLAB_COLUMNS;
// Keys per bulk copy. Every page size is a multiple of it, so a copy never straddles pages.
constexpr int BOX = 16;

// Where BOX keys lie in the cache. Page -1 is outside it and so reads as zeros.
struct Slot {
  int page, row;
};

DEVICE Slot locate(const int* pages, int page_size, int key, int end) {
  if (key < 0 || key >= end) return {-1, 0};
  return {__ldg(pages + (u32)key / page_size), (int)((u32)key % page_size)};
}

// One warp copies KEYS keys: lane i brings box i % BOXES of slab i / BOXES, from its `slot`.
template <int KEYS>
DEVICE void copy_keys(u32 target, u64& barrier, const TensorMap& map, Slot slot, int head) {
  constexpr int BOXES = KEYS / BOX;
  static_assert(BOXES * STORED_SLABS <= 32);
  const int lane = threadIdx.x % 32;
  if (lane == 0) barrier_expect(barrier, KEYS * STORED_SLABS * ROW_BYTES);
  __syncwarp();
  if (lane < BOXES * STORED_SLABS)
    copy_box(target + lane * BOX * ROW_BYTES, map, barrier, lane / BOXES * SLAB_COLUMNS, slot.row,
             head, slot.page);
  __syncwarp();
}

template <int KEYS, int STAGES>
DEVICE void copy_keys(u32 buffers, Ring<STAGES>& ring, u32 turn, const TensorMap& map, Slot slot,
                      int head) {
  ring.wait_empty(turn);
  copy_keys<KEYS>(buffers + turn % STAGES * KEYS * HEAD_DIM * 2, ring.full[turn % STAGES], map,
                  slot, head);
}

// One warp copies a range of a request's tiles, two to a buffer, from buffer `turn` on.
template <int STAGES>
DEVICE void stream_tiles(u32 buffers, Ring<STAGES>& ring, u32 turn, const TensorMap& map,
                         const int* pages, int page_size, int head, int first_tile, int end_tile) {
  constexpr int KEYS = 2 * TILE_KEYS;
  int key = first_tile * TILE_KEYS + threadIdx.x % (KEYS / BOX) * BOX;
  Slot slot = locate(pages, page_size, key, end_tile * TILE_KEYS);
  FOR_ROLLED (int tile = first_tile; tile < end_tile; tile += 2) {
    const Slot next = locate(pages, page_size, key += KEYS, end_tile * TILE_KEYS);
    copy_keys<KEYS>(buffers, ring, turn++, map, slot, head);
    slot = next;
  }
}

// The dots of a warpgroup's voters, which are in registers, with one tile in a buffer of KEYS keys.
// With FP8 a voter is the sum of two, and the second half of `q` holds the lesser.
template <int KEYS>
DEVICE void tile_dots(float (&dots)[TILE_KEYS / 2], u32* q, u32 tile) {
  const u64 k = operand(tile);
  pin(dots);
  mma_begin();
  FOR_UNROLLED (int i = 0; i < HEAD_DIM / 16; ++i)
    if constexpr (FP8)
      mma_e4m3(dots, q + 4 * i, k + column_step(i % (HEAD_DIM / 32), KEYS), i > 0);
    else
      mma<TILE_KEYS, 0>(dots, q + 4 * i, k + column_step(i, KEYS), i > 0);
  mma_commit();
  mma_wait<0>();
  pin(dots);
}

// A request's last box may reach into slots that hold NaN, and 0 * NaN is NaN. This zeroes the
// rest of the box that holds row `first`, in a buffer of KEYS values.
template <int KEYS>
DEVICE void clear_stale_rows(u32 buffer, int first, int thread, int threads) {
  for (int i = thread; i < (BOX - first % BOX) * 8; i += threads)
    FOR_UNROLLED (int slab = 0; slab < SLABS; ++slab)
      asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(
                       buffer + (slab * KEYS + first) * ROW_BYTES + i * 16)
                   : "memory");
  fence_async();
}
