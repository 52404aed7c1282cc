// Exact attention of each (block, head) over its list.
//
// A persistent CTA of three warpgroups. The first claims work and copies Q, K and V from the pages.
// The other two own 64 query rows each, so one's softmax overlaps the other's products.
#if ENTRY_KEYS == 1
#include "attention/backends/sm90/load_keys.cuh"
#else
#include "attention/backends/sm90/load_tiles.cuh"
#endif

constexpr int COMPUTE_REGISTERS = 252 - LOADER_REGISTERS / 2;
constexpr float MAX_PROB = BF16 ? 0x1p30f : 0x1p15f;
constexpr int PV_COLUMNS = HEAD_DIM == 64 ? 64 : 128;

// Each role has a loop of its own. The compiler then sees that a warp's lanes stay together, and
// keeps what they share in uniform registers.
template <bool PUBLISHES, bool KEYS>
DEVICE void load(const Params& p, Control& control, u32 buffers) {
  u32 turn = 0;
  for (int q_turn = 0, index = blockIdx.x;; ++q_turn) {
    if (!PUBLISHES) control.q.wait_full(q_turn);
    const Item item =
        PUBLISHES ? publish(p, control, buffers, index, q_turn) : control.items[q_turn % Q_STAGES];
    if (!item.steps) return;
    KEYS ? load_k(p, item, control, buffers, turn) : load_v(p, item, control, buffers, turn);
    if (PUBLISHES)
      index = claim(p);
    else
      barrier_arrive(control.q.empty[q_turn % Q_STAGES]);
  }
}

// Gathered rows are written as by ordinary stores.
template <int STAGES>
DEVICE void wait_for(Ring<STAGES>& ring, u32 turn) {
  ring.wait_full(turn);
  if (GATHERS) fence_async();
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

  // Releases the keys too.
  DEVICE void take_dots(const Params& p, const Item& item, Control& control, u32 turn) {
    if (!GATHERS) control.k.release(turn);
    pin(dots);
    if (SOFTCAP)
      FOR_UNROLLED (int i = 0; i < STEP_KEYS / 2; ++i)
        dots[i] = tanh_fast(dots[i] * (p.scale * item.k_scale));
    if constexpr (GATHERS) {
      FOR_UNROLLED (int i = 0; i < STEP_KEYS / 16; ++i) {
        const float4 b = ((const float4*)control.biases[turn % K_STAGES])[4 * i + threadIdx.x % 4];
        FOR_UNROLLED (int j = 8 * i; j < 8 * i + 4; j += 2)
          dots[j] += b.x, dots[j + 1] += b.y, dots[j + 4] += b.z, dots[j + 5] += b.w;
      }
      barrier_arrive(control.k.empty[turn % K_STAGES]);  // each thread, as each has read biases
    }
  }

  // `row` is the thread's first in the block; its second is 8 further on.
  DEVICE void mask(const Item& item, int step, int row) {
    const int column = threadIdx.x % 4 * 2;
    if constexpr (GATHERS) {
      // A list starts with all the block's own keys, newest first.
      const int hidden = item.block.rows - 1 - row + item.padding - step * STEP_KEYS - column;
      FOR_UNROLLED (int i = 0; i < STEP_KEYS / 2; ++i)
        if (i / 4 * 8 + i % 2 + i / 2 % 2 * 8 < hidden) dots[i] = -INF;
    } else {
      FOR_UNROLLED (int t = 0; t < STEP_KEYS / TILE_KEYS; ++t) {
        const int tile = item.masked_tiles[step * STEP_ENTRIES + t];
        const int last = tile < 0 ? -16 : item.block.position + row - tile * TILE_KEYS - column;
        FOR_UNROLLED (int i = 0; i < TILE_KEYS / 2; ++i)
          if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 > last) dots[t * TILE_KEYS / 2 + i] = -INF;
      }
    }
  }

  // Softmax is exact under any shift, so this keeps `top` as it is and seeks no maximum. It leaves
  // all else untouched, and says no, if a probability of this warp grew too large for that.
  DEVICE bool softmax_in_range(float scale, u32 (&next)[STEP_KEYS / 4]) {
    const float shift[2] = {-top[0] * scale, -top[1] * scale};
    float part[2];
    FOR_UNROLLED (int i = 0; i < STEP_KEYS / 4; ++i) {
      const float low = exp2_fast(fmaf(dots[2 * i], scale, shift[i % 2]));
      const float high = exp2_fast(fmaf(dots[2 * i + 1], scale, shift[i % 2]));
      part[i % 2] = i < 2 ? low + high : part[i % 2] + (low + high), next[i] = pack(low, high);
      asm volatile("" : "+r"(next[i]));
    }
    if (!__all_sync(ALL_LANES, part[0] + part[1] < MAX_PROB)) return false;
    sum[0] += part[0], sum[1] += part[1];
    return true;
  }

  template <bool MASKED>
  DEVICE void softmax(float scale) {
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
  const bool is_part = GATHERS && item.part >= 0;
  FOR_UNROLLED (int row = 0; row < 2; ++row) {
    float sum = quad_sum(rows.sum[row]);
    if (p.sinks && (!GATHERS || item.padding >= 0))
      sum += exp2_fast(p.sinks[item.head] * LOG2_E - rows.top[row] * logit_scale(p, item));
    if (is_part && lane % 4 == 0)
      p.part_sums[item.part * BLOCK_ROWS + first_row + 8 * row + lane / 4] =
          fmaf(rows.top[row], logit_scale(p, item), log2_fast(sum));
    const float share = __frcp_rn(sum) * item.v_scale;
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

DEVICE void compute(const Params& p, Control& control, u32 q_buffers, int warpgroup) {
  const u32 k_buffers = q_buffers + K_OFFSET, v_buffers = q_buffers + V_OFFSET;
  const int first_row = warpgroup * 64 + threadIdx.x % 128 / 32 * 16;
  for (u32 q_turn = 0, turn = 0;; ++q_turn) {
    control.q.wait_full(q_turn);
    const Item& item = control.items[q_turn % Q_STAGES];
    const int steps = __shfl_sync(ALL_LANES, item.steps, 0);
    if (!steps) return;
    const u32 q_address = q_buffers + q_turn % Q_STAGES * Q_BYTES,
              own_q = q_address + warpgroup * 64 * ROW_BYTES;
    const int row = first_row + threadIdx.x % 32 / 4;
    const int end = item.block.position + item.block.rows;

    Rows rows;
    wait_for(control.k, turn);
    rows.start_dots(own_q, k_buffers + turn % K_STAGES * STEP_BYTES);
    rows.top[0] = rows.top[1] = -INF, rows.sum[0] = rows.sum[1] = 0.f;
    mma_wait<0>();
    rows.take_dots(p, item, control, turn);
    rows.mask(item, 0, row);
    rows.softmax<true>(logit_scale(p, item));
    rows.round_probs();
    FOR_UNROLLED (int i = 0; i < HEAD_DIM / 2; ++i) rows.out[i] = 0.f;
    if (!GATHERS && end % BOX && item.masked_tiles[item.padding] == end / TILE_KEYS) {
      wait_for(control.v, turn);
      clear_stale_rows<STEP_KEYS>(v_buffers + turn % V_STAGES * STEP_BYTES,
                                  item.padding * TILE_KEYS + end % TILE_KEYS, threadIdx.x % 128,
                                  128);
      warpgroup_sync(warpgroup);
    }

    // One step's dots and the previous step's values are in flight together.
    auto advance = [&]<bool MASKED>(int step) {
      wait_for(control.k, turn + 1);
      rows.start_dots(own_q, k_buffers + (turn + 1) % K_STAGES * STEP_BYTES);
      wait_for(control.v, turn);
      rows.start_values(v_buffers + turn % V_STAGES * STEP_BYTES);
      mma_wait<1>();
      rows.take_dots(p, item, control, turn + 1);
      if (MASKED) rows.mask(item, step, row);
      if (u32 next[STEP_KEYS / 4]; !MASKED && rows.softmax_in_range(logit_scale(p, item), next)) {
        mma_wait<0>();
        control.v.release(turn++);
        FOR_UNROLLED (int i = 0; i < STEP_KEYS / 4; ++i)
          asm volatile("mov.b32 %0, %1;" : "=r"(rows.probs[i]) : "r"(next[i]));
        return;
      }
      rows.softmax<MASKED>(logit_scale(p, item));
      mma_wait<0>();
      control.v.release(turn++);
      rows.round_probs();
      rows.rescale();
    };
    int step = 1;
    FOR_ROLLED (; step < min(steps, MASKED_STEPS); ++step) advance.template operator()<true>(step);
    FOR_ROLLED (; step < steps; ++step) advance.template operator()<false>(step);

    wait_for(control.v, turn);
    rows.start_values(v_buffers + turn % V_STAGES * STEP_BYTES);
    mma_wait<0>();
    pin(rows.out);
    control.v.release(turn++);
    warpgroup_sync(warpgroup);
    store(p, item, rows, q_address, first_row);
    barrier_arrive(control.q.empty[q_turn % Q_STAGES]);
  }
}

extern "C" __global__ void __launch_bounds__(32 * (LOADER_WARPS + COMPUTE_WARPS), 1)
    attend(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) unsigned char buffers[];
  static_assert(sizeof(Control) <= CONTROL_BYTES);
  Control& control = *(Control*)(buffers + V_OFFSET + V_STAGES * STEP_BYTES);
  const u32 base = shared_address(buffers);
  if (threadIdx.x == 0) {
    // Every thread reads an item, but for the warp that publishes it.
    control.q.init(32 * (COMPUTE_WARPS + 2 * WARPS_PER_STREAM - 1));
    control.k.init(COMPUTE_WARPS * (GATHERS ? 32 : 1), ARRIVALS_PER_STEP),
        control.v.init(COMPUTE_WARPS, ARRIVALS_PER_STEP);
    fence_async();
  }
  __syncthreads();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (warp < LOADER_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
    if (warp == 0)
      load<true, true>(p, control, base);
    else if (GATHERS && warp < WARPS_PER_STREAM)
      load<false, true>(p, control, base);
    else if (warp < 2 * WARPS_PER_STREAM)
      load<false, false>(p, control, base);
    if (GATHERS) asm volatile("cp.async.wait_all;" ::: "memory");
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COMPUTE_REGISTERS));
    compute(p, control, base, (warp - LOADER_WARPS) / 4);
  }
}
