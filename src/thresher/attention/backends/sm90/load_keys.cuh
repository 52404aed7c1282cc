// The loaders of `attend` for lists of single keys: two warps gather K and its biases, and two V.
#pragma once
#include "attention/backends/sm90/block.cuh"

constexpr int WARPS_PER_STREAM = 2, ARRIVALS_PER_STEP = 32 * WARPS_PER_STREAM;
constexpr int LANE_KEYS = STEP_KEYS / ARRIVALS_PER_STEP;

// A row lies page * per_page + row * per_row units into its head, so one word says where.
struct Source {
  const Stored* head;
  u32 unit_bytes, per_page, per_row;
};

// Padding is the request's first key, with a bias of -inf.
struct Entry {
  u32 page, row;
  float bias;

  DEVICE void look_up(const Params& p, const int* pages, int listed, float bias_step) {
    const u32 key = max(listed, 0) >> BIAS_BITS;
    page = __ldg(pages + key / p.page_size), row = key % p.page_size;
    bias = listed < 0 ? -INF : (listed & (1 << BIAS_BITS) - 1) * bias_step;
  }
};

// Where a lane's chunk of a slab goes, for row n of the eight that its group of lanes copies.
DEVICE u32 place_of(u32 target, int i, int n, int slab) {
  return (target ^ n % 2 * 64) + (slab * STEP_KEYS + 32 * i + 4 * n) * ROW_BYTES;
}

// FP8 lands in one half of each chunk's place. Rows take the halves in turn, as do the banks.
DEVICE u32 half_of(u32 place) { return place + (threadIdx.x & 8); }

// A thread widens just what it has copied, so it waits for no other.
DEVICE void widen_step(u32 target) {
  FOR_ROLLED (int i = 0; i < LANE_KEYS; ++i)
    FOR_ROLLED (int slab = 0; slab < SLABS; ++slab) {
      uint2 bytes[8];
      FOR_UNROLLED (int n = 0; n < 8; ++n)
        asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                     : "=r"(bytes[n].x), "=r"(bytes[n].y)
                     : "r"(half_of(place_of(target, i, n, slab)))
                     : "memory");
      FOR_UNROLLED (int n = 0; n < 8; ++n) {
        const Words w = widen(bytes[n]);
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(place_of(target, i, n, slab)),
                     "r"(w.at[0]), "r"(w.at[1]), "r"(w.at[2]), "r"(w.at[3])
                     : "memory");
      }
    }
  fence_async();
}

// A lane finds LANE_KEYS rows of a step, and copies each with its seven neighbours. The list is
// read two steps ahead and the page table one. FP8 is widened while the next step's is on its way,
// if there is a buffer to spare.
template <int STAGES>
DEVICE void stream(const Params& p, const Item& item, Source source, u32 buffers,
                   Ring<STAGES>& ring, u32& turn, float (*biases)[STEP_KEYS]) {
  u32 thread;  // opaque, or all that follows from it would stay in registers between items
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  const int lane = thread % 32;
  const int first = thread / 32 % WARPS_PER_STREAM * 32 * LANE_KEYS + lane / 8;
  const int own = first + lane % 8 * 4;
  const int* pages = p.page_table + item.block.request * p.table_stride;
  const char* start = (const char*)source.head + lane % 8 * 8 * sizeof(Stored);
  const float bias_step = SOFTCAP ? p.bias_step : p.bias_step / item.k_scale;
  constexpr int AHEAD = STAGES > 2;
  auto target_of = [&](u32 turn) {
    return piece<STEP_KEYS>(buffers + turn % STAGES * STEP_BYTES, first, lane % 8);
  };
  auto hand_over = [&]<int PENDING>(u32 turn) {
    wait_for_chunks<PENDING>();
    widen_step(target_of(turn));
    barrier_arrive(ring.full[turn % STAGES]);
  };
  Entry entries[LANE_KEYS];
  int following[LANE_KEYS];
  FOR_UNROLLED (int i = 0; i < LANE_KEYS; ++i) {
    following[i] = listed(p, item, STEP_KEYS + own + 32 * i);
    entries[i].look_up(p, pages, listed(p, item, own + 32 * i), bias_step);
  }
  FOR_ROLLED (int step = 0; step < item.steps; ++step, ++turn) {
    const u32 stage = turn % STAGES, target = target_of(turn);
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
          if (FP8)
            copy_half_chunk(half_of(place_of(target, i, n, slab)), row + slab * 64);
          else
            copy_chunk(place_of(target, i, n, slab), row + slab * ROW_BYTES);
      }
      if (biases) biases[stage][bias_place(own + 32 * i)] = entries[i].bias;
    }
    if (FP8)
      commit_chunks();
    else
      barrier_await_chunks(ring.full[stage]), barrier_arrive(ring.full[stage]);
    FOR_UNROLLED (int i = 0; i < LANE_KEYS; ++i) {
      entries[i].look_up(p, pages, following[i], bias_step);
      following[i] = listed(p, item, (step + 2) * STEP_KEYS + own + 32 * i);
    }
    if (FP8 && step >= AHEAD) hand_over.template operator()<AHEAD>(turn - AHEAD);
  }
  if (FP8 && AHEAD) hand_over.template operator()<0>(turn - 1);
}

DEVICE void load_k(const Params& p, const Item& item, Control& control, u32 buffers, u32& turn) {
  const Stored* head = p.k + item.head / p.group * p.k_head_stride;
  stream(p, item, {head, p.k_unit_bytes, p.k_per_page, p.k_per_row}, buffers + K_OFFSET, control.k,
         turn, control.biases);
}

DEVICE void load_v(const Params& p, const Item& item, Control& control, u32 buffers, u32& turn) {
  const Stored* head = p.v + item.head / p.group * p.v_head_stride;
  stream(p, item, {head, p.v_unit_bytes, p.v_per_page, p.v_per_row}, buffers + V_OFFSET, control.v,
         turn, nullptr);
}
