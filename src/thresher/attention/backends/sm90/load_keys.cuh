// The loaders of `attend` for lists of single keys: two warps gather K and its biases, and two V.
#pragma once
#include "attention/backends/sm90/block.cuh"

constexpr int WARPS_PER_STREAM = 2, ARRIVALS_PER_STEP = 32 * WARPS_PER_STREAM;
constexpr int LANE_KEYS = STEP_KEYS / ARRIVALS_PER_STEP;

// A row lies page * per_page + row * per_row units into its head, so one word says where.
struct Source {
  const unsigned short* head;
  u32 unit_bytes, per_page, per_row;
};

// Padding is the request's first key, with a bias of -inf.
struct Entry {
  u32 page, row;
  float bias;

  DEVICE void look_up(const Params& p, const int* pages, int listed) {
    const u32 key = max(listed, 0) >> BIAS_BITS;
    page = __ldg(pages + key / p.page_size), row = key % p.page_size;
    bias = listed < 0 ? -INF : (listed & (1 << BIAS_BITS) - 1) * p.bias_step;
  }
};

// A lane finds LANE_KEYS rows of a step, and copies each with its seven neighbours. The list is
// read two steps ahead and the page table one.
template <int STAGES>
DEVICE void stream(const Params& p, const Item& item, Source source, u32 buffers,
                   Ring<STAGES>& ring, u32& turn, float (*biases)[STEP_KEYS]) {
  u32 thread;  // opaque, or all that follows from it would stay in registers between items
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  const int lane = thread % 32;
  const int first = thread / 32 % WARPS_PER_STREAM * 32 * LANE_KEYS + lane / 8;
  const int own = first + lane % 8 * 4;
  const int* pages = p.page_table + item.block.request * p.table_stride;
  const char* start = (const char*)source.head + lane % 8 * 16;
  Entry entries[LANE_KEYS];
  int following[LANE_KEYS];
  FOR_UNROLLED (int i = 0; i < LANE_KEYS; ++i) {
    following[i] = listed(p, item, STEP_KEYS + own + 32 * i);
    entries[i].look_up(p, pages, listed(p, item, own + 32 * i));
  }
  FOR_ROLLED (int step = 0; step < item.steps; ++step, ++turn) {
    const u32 stage = turn % STAGES;
    const u32 target = piece<STEP_KEYS>(buffers + stage * STEP_BYTES, first, lane % 8);
    ring.wait_empty(turn);
    FOR_UNROLLED (int i = 0; i < LANE_KEYS; ++i) {
      const u32 units = entries[i].page * source.per_page + entries[i].row * source.per_row;
      u32 found[8];
      FOR_UNROLLED (int n = 0; n < 8; ++n) found[n] = __shfl_sync(ALL_LANES, units, n, 8);
      FOR_UNROLLED (int n = 0; n < 8; ++n) {
        const char* row;  // as C++, this takes three instructions for each slab
        asm("mad.wide.u32 %0, %1, %2, %3;"
            : "=l"(row)
            : "r"(found[n]), "r"(source.unit_bytes), "l"(start));
        FOR_UNROLLED (int slab = 0; slab < SLABS; ++slab)
          copy_chunk((target ^ n % 2 * 64) + (slab * STEP_KEYS + 32 * i + 4 * n) * ROW_BYTES,
                     row + slab * ROW_BYTES);
      }
      if (biases) biases[stage][bias_place(own + 32 * i)] = entries[i].bias;
    }
    barrier_await_chunks(ring.full[stage]);
    barrier_arrive(ring.full[stage]);
    FOR_UNROLLED (int i = 0; i < LANE_KEYS; ++i) {
      entries[i].look_up(p, pages, following[i]);
      following[i] = listed(p, item, (step + 2) * STEP_KEYS + own + 32 * i);
    }
  }
}

DEVICE void load_k(const Params& p, const Item& item, Control& control, u32 buffers, u32& turn) {
  const unsigned short* head = p.k + item.head / p.group * p.k_head_stride;
  stream(p, item, {head, p.k_unit_bytes, p.k_per_page, p.k_per_row}, buffers + K_OFFSET, control.k,
         turn, control.biases);
}

DEVICE void load_v(const Params& p, const Item& item, Control& control, u32 buffers, u32& turn) {
  const unsigned short* head = p.v + item.head / p.group * p.v_head_stride;
  stream(p, item, {head, p.v_unit_bytes, p.v_per_page, p.v_per_row}, buffers + V_OFFSET, control.v,
         turn, nullptr);
}
