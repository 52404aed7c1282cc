// Exact attention of each (block, head) over its list.
//
// A persistent CTA of three warpgroups. In the first, one warp claims work and copies Q and K
// from the pages, and another copies V. The other two own 64 query rows each, so one's
// softmax overlaps the other's products.
#include "attention/backends/sm90/pages.cuh"

constexpr int LOADER_WARPS = 4, COMPUTE_WARPS = 8;
constexpr int LOADER_REGISTERS = 40, COMPUTE_REGISTERS = 232;
constexpr int STEP_ENTRIES = STEP_KEYS / ENTRY_KEYS;
// Lists run newest first and are padded at the front, so the entries that the causal mask cuts,
// at most BLOCK_ROWS / ENTRY_KEYS + 1, lie in the first steps.
constexpr int MASKED_STEPS = BLOCK_ROWS / STEP_KEYS + 1;
// The `sampled` rule's entries are smaller than a tile, and carry a bias for their logits. A step's
// biases are read after its keys are released, so their ring is the longer.
constexpr bool BIASED = ENTRY_KEYS < TILE_KEYS;
constexpr int BIAS_STAGES = 8;
static_assert(BIAS_STAGES > K_STAGES + 1 && (!BIASED || ENTRY_KEYS == BOX));
// Its longest lists would keep a CTA busy after all others are done, so they are cut into parts.
constexpr int PARTS = BIASED ? LIST_PARTS : 1;
constexpr int Q_BYTES = BLOCK_ROWS * HEAD_DIM * 2, STEP_BYTES = STEP_KEYS * HEAD_DIM * 2;
constexpr float MAX_PROB = BF16 ? 0x1p30f : 0x1p15f;
constexpr int PV_COLUMNS = HEAD_DIM == 64 ? 64 : 128;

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
  const int* split_lists;  // these three are null unless lists are cut
  unsigned short* part_outs;
  float* part_sums;
  i64 table_stride, out_token_stride, out_head_stride;
  int first_block, max_blocks, num_q_heads, group, page_size, max_entries;
  float scale, cap;  // to base-2 logits: dot * scale, or tanh(dot * scale) * cap
  float bias_step;   // in the units of a dot, or of its tanh
};

struct Item {
  Block block;
  int head, list, steps, padding;  // a later part of a list has a negative padding
  int part;                        // its slot in part_outs, or -1 for a whole list
  int masked_entries[MASKED_STEPS * STEP_ENTRIES];
};

struct Control {
  alignas(16) float biases[BIAS_STAGES][STEP_ENTRIES];  // in the units of a dot
  Item items[Q_STAGES];
  Ring<Q_STAGES> q;
  Ring<K_STAGES> k;
  Ring<V_STAGES> v;
};

// -1 for padding.
DEVICE int listed(const Params& p, const Item& item, int place) {
  const bool real = place >= item.padding && place < item.steps * STEP_ENTRIES;
  return real ? __ldg(p.lists + (i64)item.list * p.max_entries + place - item.padding) : -1;
}

DEVICE int entry_of(int listed) { return BIASED ? listed >> BIAS_BITS : listed; }

// Streams an item's K, with its `biases`, or its V. The list is read two steps ahead and the page
// table one.
template <int STAGES>
DEVICE void stream(const Params& p, const Item& item, const TensorMap& map, u32 buffers,
                   Ring<STAGES>& ring, u32& turn, float (*biases)[STEP_ENTRIES] = nullptr) {
  const int offset = threadIdx.x % (STEP_KEYS / BOX) * BOX, place = offset / ENTRY_KEYS;
  const int* pages = p.page_table + item.block.request * p.table_stride;
  const int end = item.block.position + item.block.rows, kv_head = item.head / p.group;
  auto slot_of = [&](int own) {
    return locate(pages, p.page_size, entry_of(own) * ENTRY_KEYS + offset % ENTRY_KEYS, end);
  };
  int following = listed(p, item, place + STEP_ENTRIES), own = listed(p, item, place);
  Slot slot = slot_of(own);
  FOR_ROLLED (int step = 0; step < item.steps; ++step, ++turn) {
    const Slot next = slot_of(following);
    const int steps_of_bias = own & (1 << BIAS_BITS) - 1;
    own = following, following = listed(p, item, place + (step + 2) * STEP_ENTRIES);
    ring.wait_empty(turn);
    if (BIASED && biases) {
      if (threadIdx.x % 32 < STEP_ENTRIES)
        biases[turn % BIAS_STAGES][place] = steps_of_bias * p.bias_step;
      __syncwarp();
    }
    copy_keys<STEP_KEYS>(buffers + turn % STAGES * STEP_BYTES, ring.full[turn % STAGES], map, slot,
                         kv_head);
    slot = next;
  }
}

// The next item is claimed late, so that it goes to a CTA that is about to be free.
DEVICE void load_q_and_k(const Params& p, Control& control, u32 q_buffers, u32 k_buffers) {
  const int lane = threadIdx.x % 32;
  const int num_blocks = min(p.totals->blocks - p.first_block, p.max_blocks);
  int index = blockIdx.x;
  for (u32 q_turn = 0, turn = 0;; ++q_turn) {
    Item item = {};
    const int cut = PARTS > 1 ? __ldg(p.split_lists) : 0;
    const bool is_part = index < cut * PARTS;
    const int rank = is_part ? index / PARTS : index - cut * (PARTS - 1);
    if (rank < num_blocks * p.num_q_heads) {
      item.list = p.order[rank], item.head = item.list % p.num_q_heads;
      item.block = block_of(p.blocks[p.first_block + item.list / p.num_q_heads]);
      const int count = p.counts[item.list];
      item.steps = (count + STEP_ENTRIES - 1) / STEP_ENTRIES;
      item.padding = item.steps * STEP_ENTRIES - count;
      if (is_part) {
        const int first_step = item.steps * (index % PARTS) / PARTS;
        item.steps = item.steps * (index % PARTS + 1) / PARTS - first_step;
        item.padding -= first_step * STEP_ENTRIES;
      }
    }
    const int masked_entry = entry_of(listed(p, item, lane));
    control.q.wait_empty(q_turn);
    Item& shared = control.items[q_turn % Q_STAGES];
    u64& full = control.q.full[q_turn % Q_STAGES];
    if (lane < MASKED_STEPS * STEP_ENTRIES) shared.masked_entries[lane] = masked_entry;
    __syncwarp();
    if (lane == 0) {
      shared.block = item.block, shared.head = item.head, shared.list = item.list;
      shared.steps = item.steps, shared.padding = item.padding, shared.part = is_part ? index : -1;
      barrier_expect(full, item.steps ? Q_BYTES : 0);
      if (item.steps)
        FOR_UNROLLED (int slab = 0; slab < SLABS; ++slab)
          copy_box(q_buffers + q_turn % Q_STAGES * Q_BYTES + slab * BLOCK_ROWS * ROW_BYTES, p.q_map,
                   full, slab * 64, item.block.token, item.head, 0);
    }
    if (!item.steps) return;
    stream(p, item, p.k_map, k_buffers, control.k, turn, control.biases);
    index = gridDim.x + __shfl_sync(ALL_LANES, lane ? 0 : atomicAdd(p.next_item, 1), 0);
  }
}

DEVICE void load_v(const Params& p, Control& control, u32 v_buffers) {
  for (u32 q_turn = 0, turn = 0;; ++q_turn) {
    control.q.wait_full(q_turn);
    const Item item = control.items[q_turn % Q_STAGES];
    if (!item.steps) return;
    stream(p, item, p.v_map, v_buffers, control.v, turn);
    control.q.release(q_turn);
  }
}

// A thread's share of two query rows, in the layout of a wgmma accumulator:
// element i is in row i / 2 % 2 and column i / 4 * 8 + lane % 4 * 2 + i % 2.
struct Rows {
  float dots[STEP_KEYS / 2], out[HEAD_DIM / 2];
  u32 probs[STEP_KEYS / 4];
  float top[2], sum[2], decay[2];

  DEVICE void start_dots(u32 q_address, u32 k_address) {
    const u64 q = operand(q_address), k = operand(k_address);
    pin(dots);
    mma_begin();
    FOR_UNROLLED (int i = 0; i < HEAD_DIM / 16; ++i)
      mma<STEP_KEYS>(dots, q + column_step(i, BLOCK_ROWS), k + column_step(i, STEP_KEYS), i > 0);
    mma_commit();
  }

  DEVICE void start_values(u32 v_address) {
    const u64 v = operand(v_address, STEP_KEYS * ROW_BYTES);
    pin(out);
    mma_begin();
    FOR_UNROLLED (int i = 0; i < STEP_KEYS / 16; ++i)
      FOR_UNROLLED (int column = 0; column < HEAD_DIM; column += PV_COLUMNS)
        mma<PV_COLUMNS, 1>(out + column / 2, probs + 4 * i,
                           v + ((column / 64 * STEP_KEYS + 16 * i) * ROW_BYTES >> 4), 1);
    mma_commit();
  }

  DEVICE void take_dots(const Params& p) {
    pin(dots);
    if (SOFTCAP)
      FOR_UNROLLED (int i = 0; i < STEP_KEYS / 2; ++i) dots[i] = tanh_fast(dots[i] * p.scale);
  }

  // Softmax is exact under any shift, so this keeps `top` as it is and seeks no maximum. It leaves
  // all else untouched, and says no, if a probability of this warp grew too large for that.
  DEVICE bool softmax_in_range(const Params& p, const float* biases, u32 (&next)[STEP_KEYS / 4]) {
    const float scale = SOFTCAP ? p.cap : p.scale, shift[2] = {-top[0] * scale, -top[1] * scale};
    float part[2];
    FOR_UNROLLED (int i = 0; i < STEP_KEYS / 4; ++i) {
      const float own =
          BIASED ? fmaf(biases[4 * i / ENTRY_KEYS], scale, shift[i % 2]) : shift[i % 2];
      const float low = exp2_fast(fmaf(dots[2 * i], scale, own));
      const float high = exp2_fast(fmaf(dots[2 * i + 1], scale, own));
      part[i % 2] = i < 2 ? low + high : part[i % 2] + (low + high), next[i] = pack(low, high);
      asm volatile("" : "+r"(next[i]));
    }
    if (!__all_sync(ALL_LANES, part[0] + part[1] < MAX_PROB)) return false;
    sum[0] += part[0], sum[1] += part[1];
    return true;
  }

  // `position` is that of the thread's first row; its second is 8 further on.
  template <bool MASKED>
  DEVICE void softmax(const Params& p, const float* biases, const int* entries, int position) {
    const float scale = SOFTCAP ? p.cap : p.scale;
    if (BIASED)
      FOR_UNROLLED (int i = 0; i < STEP_KEYS / 2; ++i) dots[i] += biases[2 * i / ENTRY_KEYS];
    if (MASKED)
      FOR_UNROLLED (int t = 0; t < STEP_ENTRIES; ++t) {
        const int last =
            entries[t] < 0 ? -16 : position - entries[t] * ENTRY_KEYS - (int)threadIdx.x % 4 * 2;
        FOR_UNROLLED (int i = 0; i < ENTRY_KEYS / 2; ++i)
          if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 > last) dots[t * ENTRY_KEYS / 2 + i] = -INF;
      }
    float shift[2];
    FOR_UNROLLED (int row = 0; row < 2; ++row) {
      float best = top[row];
      FOR_UNROLLED (int i = 2 * row; i < STEP_KEYS / 2; i += 4)
        best = fmaxf(best, fmaxf(dots[i], dots[i + 1]));
      best = quad_max(best);
      // A row may have seen no key yet.
      const float base = MASKED && best == -INF ? 0.f : best;
      decay[row] = exp2_fast((top[row] - base) * scale);
      sum[row] *= decay[row], top[row] = best, shift[row] = -base * scale;
    }
    FOR_UNROLLED (int i = 0; i < STEP_KEYS / 2; ++i) {
      dots[i] = exp2_fast(fmaf(dots[i], scale, shift[i / 2 % 2]));
      sum[i / 2 % 2] += dots[i];
    }
  }

  DEVICE void round_probs() {
    FOR_UNROLLED (int i = 0; i < STEP_KEYS / 4; ++i) probs[i] = pack(dots[2 * i], dots[2 * i + 1]);
  }

  DEVICE void rescale() {
    pin(out);
    if (__any_sync(ALL_LANES, decay[0] != 1.f || decay[1] != 1.f))
      FOR_UNROLLED (int i = 0; i < HEAD_DIM / 2; ++i) out[i] *= decay[i / 2 % 2];
  }
};

// Each warp passes its 16 rows through their place in Q's buffer, to store whole lines.
DEVICE void store(const Params& p, const Item& item, Rows& rows, u32 q_address, int first_row) {
  const int lane = threadIdx.x % 32;
  const bool is_part = PARTS > 1 && item.part >= 0;
  FOR_UNROLLED (int row = 0; row < 2; ++row) {
    float sum = quad_sum(rows.sum[row]);
    if (p.sinks && (PARTS == 1 || item.padding >= 0))
      sum += exp2_fast(p.sinks[item.head] * LOG2_E - rows.top[row] * (SOFTCAP ? p.cap : p.scale));
    if (is_part && lane % 4 == 0)
      p.part_sums[item.part * BLOCK_ROWS + first_row + 8 * row + lane / 4] =
          fmaf(rows.top[row], SOFTCAP ? p.cap : p.scale, log2_fast(sum));
    const float share = __frcp_rn(sum);
    const u32 line = q_address + (first_row + 8 * row + lane / 4) * ROW_BYTES + lane % 4 * 4;
    FOR_UNROLLED (int chunk = 0; chunk < HEAD_DIM / 8; ++chunk)
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(line + chunk / 8 * BLOCK_ROWS * ROW_BYTES +
                                                   (chunk % 8 ^ lane / 4) * 16),
                   "r"(pack(rows.out[4 * chunk + 2 * row] * share,
                            rows.out[4 * chunk + 2 * row + 1] * share))
                   : "memory");
  }
  __syncwarp();
  FOR_UNROLLED (int i = 0; i < 4; ++i) {
    const int row = first_row + 4 * i + lane / 8;
    unsigned short* out = is_part ? p.part_outs + (item.part * BLOCK_ROWS + row) * HEAD_DIM
                                  : p.out + (item.block.token + row) * p.out_token_stride +
                                        item.head * p.out_head_stride;
    if (row < item.block.rows)
      FOR_UNROLLED (int slab = 0; slab < SLABS; ++slab) {
        uint4 data;
        asm volatile(
            "ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
            : "=r"(data.x), "=r"(data.y), "=r"(data.z), "=r"(data.w)
            : "r"(q_address + (slab * BLOCK_ROWS + row) * ROW_BYTES + (lane % 8 ^ row % 8) * 16)
            : "memory");
        *(uint4*)(out + slab * 64 + lane % 8 * 8) = data;
      }
  }
  fence_async();
  __syncwarp();
}

DEVICE void compute(const Params& p, Control& control, u32 q_buffers, u32 k_buffers, u32 v_buffers,
                    int warpgroup) {
  const int first_row = warpgroup * 64 + threadIdx.x % 128 / 32 * 16;
  for (u32 q_turn = 0, turn = 0;; ++q_turn) {
    control.q.wait_full(q_turn);
    const Item& item = control.items[q_turn % Q_STAGES];
    const int steps = __shfl_sync(ALL_LANES, item.steps, 0);
    if (!steps) return;
    const u32 q_address = q_buffers + q_turn % Q_STAGES * Q_BYTES,
              own_q = q_address + warpgroup * 64 * ROW_BYTES;
    const int position = item.block.position + first_row + threadIdx.x % 32 / 4;
    const int end = item.block.position + item.block.rows;

    Rows rows;
    control.k.wait_full(turn);
    rows.start_dots(own_q, k_buffers + turn % K_STAGES * STEP_BYTES);
    rows.top[0] = rows.top[1] = -INF, rows.sum[0] = rows.sum[1] = 0.f;
    mma_wait<0>();
    control.k.release(turn);
    rows.take_dots(p);
    rows.softmax<true>(p, control.biases[turn % BIAS_STAGES], item.masked_entries, position);
    rows.round_probs();
    FOR_UNROLLED (int i = 0; i < HEAD_DIM / 2; ++i) rows.out[i] = 0.f;
    if (end % BOX && (PARTS == 1 || item.padding >= 0) &&
        item.masked_entries[item.padding] == end / ENTRY_KEYS) {
      control.v.wait_full(turn);
      clear_stale_rows<STEP_KEYS>(v_buffers + turn % V_STAGES * STEP_BYTES,
                                  item.padding * ENTRY_KEYS + end % ENTRY_KEYS, threadIdx.x % 128,
                                  128);
      warpgroup_sync(warpgroup);
    }

    // One step's dots and the previous step's values are in flight together.
    auto advance = [&]<bool MASKED>(int step) {
      control.k.wait_full(turn + 1);
      rows.start_dots(own_q, k_buffers + (turn + 1) % K_STAGES * STEP_BYTES);
      control.v.wait_full(turn);
      rows.start_values(v_buffers + turn % V_STAGES * STEP_BYTES);
      mma_wait<1>();
      control.k.release(turn + 1);
      rows.take_dots(p);
      const float* biases = control.biases[(turn + 1) % BIAS_STAGES];
      if (u32 next[STEP_KEYS / 4]; !MASKED && rows.softmax_in_range(p, biases, next)) {
        mma_wait<0>();
        control.v.release(turn++);
        FOR_UNROLLED (int i = 0; i < STEP_KEYS / 4; ++i)
          asm volatile("mov.b32 %0, %1;" : "=r"(rows.probs[i]) : "r"(next[i]));
        return;
      }
      rows.softmax<MASKED>(p, biases, item.masked_entries + step * STEP_ENTRIES, position);
      mma_wait<0>();
      control.v.release(turn++);
      rows.round_probs();
      rows.rescale();
    };
    int step = 1;
    FOR_ROLLED (; step < min(steps, MASKED_STEPS); ++step) advance.template operator()<true>(step);
    FOR_ROLLED (; step < steps; ++step) advance.template operator()<false>(step);

    control.v.wait_full(turn);
    rows.start_values(v_buffers + turn % V_STAGES * STEP_BYTES);
    mma_wait<0>();
    pin(rows.out);
    control.v.release(turn++);
    warpgroup_sync(warpgroup);
    store(p, item, rows, q_address, first_row);
    control.q.release(q_turn);
  }
}

extern "C" __global__ void __launch_bounds__(32 * (LOADER_WARPS + COMPUTE_WARPS), 1)
    attend(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) unsigned char buffers[];
  constexpr int K_OFFSET = Q_STAGES * Q_BYTES, V_OFFSET = K_OFFSET + K_STAGES * STEP_BYTES;
  static_assert(sizeof(Control) <= CONTROL_BYTES);
  Control& control = *(Control*)(buffers + V_OFFSET + V_STAGES * STEP_BYTES);
  const u32 base = shared_address(buffers);
  if (threadIdx.x == 0) {
    control.q.init(COMPUTE_WARPS + 1);  // the warp that copies V reads the item too
    control.k.init(COMPUTE_WARPS), control.v.init(COMPUTE_WARPS);
    fence_async();
  }
  __syncthreads();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (warp < LOADER_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
    if (warp == 0) load_q_and_k(p, control, base, base + K_OFFSET);
    if (warp == 1) load_v(p, control, base + V_OFFSET);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COMPUTE_REGISTERS));
    compute(p, control, base, base + K_OFFSET, base + V_OFFSET, (warp - LOADER_WARPS) / 4);
  }
}
