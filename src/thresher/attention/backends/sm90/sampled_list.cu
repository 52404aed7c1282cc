// Turns the `sampled` rule's prefill scores into lists, as `triton/listing.py` does.
//
// A CTA walks one (block, head) from its newest key back, and a thread decides on 16 keys at a
// time. The kept ones meet in shared memory, so that their biases are worked out and stored side by
// side.
#include "attention/backends/sm90/draws.cuh"
#include "attention/plan.cuh"

constexpr int OWN_KEYS = 16, THREADS = 32 * WARPS, STEP_KEYS = OWN_KEYS * THREADS;

struct Params {
  const WorkItem* blocks;
  const Totals* totals;
  const unsigned short* scores;  // bfloat16
  const float* thresholds;
  int* lists;
  int* counts;
  u64* counters;  // may be null
  int threshold_rows, first_block, num_q_heads, max_entries, layer, first_head;
  float floor;
};

struct Control {
  u32 kept[STEP_KEYS];  // a score's bits, above its key's place in the step
  int counts[WARPS];
};

struct alignas(16) Scores {
  u32 pairs[OWN_KEYS / 2];
};

// A block that is not screened keeps every key, with no bias.
DEVICE int list_all(int* list, int end) {
  for (int i = 4 * threadIdx.x; i < end; i += 4 * THREADS) {
    const int first = end - 1 - i << BIAS_BITS, step = 1 << BIAS_BITS;
    *(int4*)(list + i) = {first, first - step, first - 2 * step, first - 3 * step};
  }
  return end;
}

DEVICE int list_drawn(const Params& p, Control& control, const WorkItem& block, int line,
                      int* list) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, end = block.position + block.rows;
  const int head = line % p.num_q_heads;
  const float threshold = threshold_of(p.thresholds, p.threshold_rows, p.num_q_heads, block, head);
  const float log_threshold = log2_fast(threshold);
  const u32 salt = salt_of(p.layer, p.first_head + head, block.position);
  const Scores* scores = (const Scores*)(p.scores + (i64)line * p.max_entries);
  const int offset = STEP_KEYS - OWN_KEYS * (threadIdx.x + 1);
  auto load = [&](int first) { return scores[max(first + offset, 0) / OWN_KEYS]; };

  int count = 0, first = (end + OWN_KEYS - 1) / OWN_KEYS * OWN_KEYS - STEP_KEYS;
  Scores next = load(first);
  FOR_ROLLED (; first > -STEP_KEYS; first -= STEP_KEYS) {
    const Scores own = next;
    const int key = first + offset;
    next = load(first - STEP_KEYS);
    u32 keeps = 0;
    FOR_UNROLLED (int i = 0; i < OWN_KEYS; ++i) {
      const float2 pair = from_bfloat16(own.pairs[i / 2]);
      if ((i % 2 ? pair.y : pair.x) >= threshold * fmaxf(draw(salt, key + i), p.floor))
        keeps |= 1 << i;
    }
    keeps = key < 0 ? 0 : keeps & (1 << min(end - key, OWN_KEYS)) - 1;
    int through = __popc(keeps);
    FOR_UNROLLED (int step = 1; step < 32; step *= 2) {
      const int before = __shfl_up_sync(ALL_LANES, through, step);
      if (lane >= step) through += before;
    }
    if (lane == 31) control.counts[warp] = through;
    __syncthreads();
    const int theirs = lane < WARPS ? control.counts[lane] : 0;
    const int total = __reduce_add_sync(ALL_LANES, theirs);
    u32* place = control.kept + through + __reduce_add_sync(ALL_LANES, lane < warp ? theirs : 0);
    if (keeps)
      FOR_UNROLLED (int i = 0; i < OWN_KEYS; ++i)
        if (keeps >> i & 1)
          *--place = __byte_perm(offset + i, own.pairs[i / 2], i % 2 ? 0x7610 : 0x5410);
    __syncthreads();
    FOR_ROLLED (int i = threadIdx.x; i < total; i += THREADS) {
      const u32 kept = control.kept[i];
      const float bias = fmaxf(log_threshold - log2_fast(from_bfloat16(kept).y), 0.f);
      list[count + i] = (first + (kept & 0xffff) << BIAS_BITS) + (int)(bias * BIAS_STEPS + 0.5f);
    }
    count += total;
  }
  return count;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    sampled_list(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) unsigned char shared[];
  static_assert(sizeof(Control) <= CONTROL_BYTES);
  Control& control = *(Control*)shared;
  const int line = gridDim.x - 1 - blockIdx.x;  // longest first
  if (p.first_block + line / p.num_q_heads >= p.totals->blocks) return;
  const WorkItem block = p.blocks[p.first_block + line / p.num_q_heads];
  const int end = block.position + block.rows;
  int* list = p.lists + (i64)line * p.max_entries;
  const int count =
      screened_tiles(block) ? list_drawn(p, control, block, line, list) : list_all(list, end);
  if (threadIdx.x) return;
  p.counts[line] = count;
  if (p.counters) atomicAdd(p.counters, (u64)end), atomicAdd(p.counters + 1, (u64)(end - count));
}
