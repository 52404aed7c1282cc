// Sparse MLA: a CTA attends with HEADS heads of one token to a share of that token's slots.
//
// Products are transposed, keys by heads, since their width can be as small as 8 and their height
// cannot. Warpgroup 0 computes dots and probabilities, it and warpgroup 1 each sum half of the
// output's dimensions, and warpgroup 2 gathers the cache's rows, turning FP8 into bfloat16.
#include "gpu/hopper.cuh"

constexpr int GATHER_THREADS = 128, COMPUTE_WARPS = 8;
constexpr int KEYS = 64, STAGES = 2, SLABS = 9, LATENT = 512;
constexpr int KEY_SLAB = KEYS * ROW_BYTES, TILE_BYTES = SLABS * KEY_SLAB,
              Q_SLAB = HEADS * ROW_BYTES;
// A tile's probabilities replace its rotary slab, which only the dots need.
constexpr int PROBS_OFFSET = 8 * KEY_SLAB;
constexpr int CACHE_ROW_BYTES = FP8 ? 656 : 1152;
// Probabilities are relative to a logit already seen, and raised only when one passes it by this
// much.
constexpr float HEADROOM = 8.f;
constexpr int COLUMNS =
    HEADS / 4;  // of a thread: column c is head c / 2 * 8 + lane % 4 * 2 + c % 2

struct Params {
  const unsigned short *q_latent, *q_rope;
  const unsigned char* cache;
  const int *slots, *lengths;
  unsigned short* out;  // [splits, tokens, heads, 512]
  float* lse;           // [splits, tokens, heads]
  i64 latent_token_stride, latent_head_stride, rope_token_stride, rope_head_stride, page_stride;
  int num_tokens, num_heads, width, splits;
  float scale;  // to base-2 logits
};

struct Control {
  float by_warp[4][HEADS], top[HEADS], decay[STAGES][HEADS];
  int decayed[STAGES];
  u64 full[STAGES], empty[STAGES];
};

struct Work {
  const int* slots;
  int token, first_head, split, tiles, length;

  DEVICE int slot(int tile, int row) const {
    return tile * KEYS + row < length ? __ldg(slots + tile * KEYS + row) : -1;
  }
};

DEVICE u32 swizzled(int row, int chunk) { return row * ROW_BYTES + (chunk ^ row % 8) * 16; }
DEVICE void both_sync() { asm volatile("bar.sync 3, 256;" ::: "memory"); }

DEVICE bool warpgroup_any(bool own) {
  int any;
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\nbar.red.or.pred p, 1, 128, p;\nselp.b32 %0, 1, 0, "
      "p;\n}"
      : "=r"(any)
      : "r"((int)own)
      : "memory");
  return any;
}

// What is not real is not read, and arrives as zeros.
DEVICE void copy_chunk(u32 target, const void* source, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(real ? 16 : 0)
               : "memory");
}

DEVICE void store_chunk(u32 target, uint4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(target), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

DEVICE const unsigned char* cache_row(const Params& p, int slot) {
  const u32 place = max(slot, 0);
  return p.cache + place / PAGE_SIZE * p.page_stride + place % PAGE_SIZE * CACHE_ROW_BYTES;
}

// An e4m3 number's bits, moved to bfloat16's places, are that number times 2^-120. The scale comes
// as a bfloat16 and its remainder: rounded once, it would bend all 128 values the same way.
DEVICE u32 widen(u32 bytes, u32 selector, uint2 scale) {
  u32 pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "r"(selector));
  pair = pair << 4 & 0x87f087f0;
  asm("{\n.reg .b32 rest;\nmul.rn.bf16x2 %0, %0, %1;\nmul.rn.bf16x2 rest, %0, %3;\nfma.rn.bf16x2 "
      "%0, %0, %2, rest;\n}"
      : "+r"(pair)
      : "r"(0x7b807b80), "r"(scale.x), "r"(scale.y));
  return pair;
}

DEVICE uint4 widen_eight(u32 low, u32 high, uint2 scale) {
  return {widen(low, 0x9180, scale), widen(low, 0xb3a2, scale), widen(high, 0x9180, scale),
          widen(high, 0xb3a2, scale)};
}

// An eighth of an FP8 row, on its way from the cache to shared memory.
struct Packed {
  uint4 values[4], rope;
  float scale;

  DEVICE void load(const Params& p, int slot, int part) {
    const uint4* row = (const uint4*)cache_row(p, slot);
    FOR_UNROLLED (int i = 0; i < 4; ++i)
      values[i] = slot >= 0 ? __ldg(row + 8 * i + part) : uint4{};
    scale = slot >= 0 ? __ldg((const float*)(row + 32) + part % 4) : 0.f;
    rope = slot >= 0 ? __ldg(row + 33 + part) : uint4{};
  }

  // The row's upper four threads swap their two stores, which keeps them off the others' banks.
  DEVICE void store(u32 tile, int row, int part) const {
    const bool upper = part / 4;
    const u32 first = tile + upper * KEY_SLAB + swizzled(row, part % 4 * 2 + upper);
    const u32 own = pack(scale - __uint_as_float(pack(0.f, scale)), scale);
    FOR_UNROLLED (int i = 0; i < 4; ++i) {
      const u32 both = __shfl_sync(ALL_LANES, own, i, 8);
      const uint2 factor = {__byte_perm(both, 0, 0x3232), __byte_perm(both, 0, 0x1010)};
      const uint4 v = values[i];
      store_chunk(first + 2 * i * KEY_SLAB,
                  widen_eight(upper ? v.z : v.x, upper ? v.w : v.y, factor));
      store_chunk((first ^ 16) + 2 * i * KEY_SLAB,
                  widen_eight(upper ? v.x : v.z, upper ? v.y : v.w, factor));
    }
    store_chunk(tile + 8 * KEY_SLAB + swizzled(row, part), rope);
  }
};

// Eight threads share a row. Slots are read a tile before their rows.
DEVICE void gather(const Params& p, const Work& work, Control& control, u32 buffers) {
  const int part = threadIdx.x % 8, row = threadIdx.x % 128 / 8;
  int slots[4];
  Packed packed[4];
  FOR_UNROLLED (int i = 0; i < 4; ++i) slots[i] = work.slot(0, row + 16 * i);
  if (FP8)
    FOR_UNROLLED (int i = 0; i < 4; ++i)
      packed[i].load(p, slots[i], part), slots[i] = work.slot(1, row + 16 * i);
  FOR_ROLLED (int tile = 0; tile < work.tiles; ++tile) {
    const int stage = tile % STAGES;
    const u32 buffer = buffers + stage * TILE_BYTES;
    barrier_wait(control.empty[stage], (tile / STAGES & 1) ^ 1);
    FOR_UNROLLED (int i = 0; i < 4; ++i) {
      if (FP8) {
        packed[i].store(buffer, row + 16 * i, part);
        packed[i].load(p, slots[i], part);
      } else {
        FOR_UNROLLED (int slab = 0; slab < SLABS; ++slab)
          copy_chunk(buffer + slab * KEY_SLAB + swizzled(row + 16 * i, part),
                     cache_row(p, slots[i]) + slab * ROW_BYTES + part * 16, slots[i] >= 0);
      }
      slots[i] = work.slot(tile + 1 + FP8, row + 16 * i);
    }
    if (FP8)
      barrier_arrive(control.full[stage]);
    else
      asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(
                       shared_address(&control.full[stage]))
                   : "memory");
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

DEVICE void load_queries(const Params& p, const Work& work, u32 q_buffer) {
  const int part = threadIdx.x % 8;
  for (int row = threadIdx.x / 8; row < HEADS; row += 32) {
    const bool real = work.first_head + row < p.num_heads;
    const int head = real ? work.first_head + row : 0;
    const unsigned short* latent =
        p.q_latent + work.token * p.latent_token_stride + head * p.latent_head_stride;
    const unsigned short* rope =
        p.q_rope + work.token * p.rope_token_stride + head * p.rope_head_stride;
    FOR_UNROLLED (int slab = 0; slab < SLABS; ++slab)
      copy_chunk(q_buffer + slab * Q_SLAB + swizzled(row, part),
                 (slab < 8 ? latent + slab * 64 : rope) + part * 8, real);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  fence_async();
  both_sync();
}

// d[64, HEADS] (+)= a[64, 16] b[HEADS, 16]^T. Under TRANSPOSE, a is stored as [16, 64].
template <int TRANSPOSE>
DEVICE void multiply(float* d, u64 a, u64 b, int add) {
#define INPUTS "l"(a), "l"(b), "r"(add), "n"(TRANSPOSE)
#if HEADS == 8
  asm volatile(WGMMA(8, "%6") " {%0,%1,%2,%3}, %4, %5, add, 1, 1, %7, 0;\n}" : ACC4(d, 0) : INPUTS);
#elif HEADS == 16
  asm volatile(WGMMA(16, "%10") " {%0,%1,%2,%3,%4,%5,%6,%7}, %8, %9, add, 1, 1, %11, 0;\n}"
               : ACC4(d, 0), ACC4(d, 4)
               : INPUTS);
#elif HEADS == 32
  asm volatile(WGMMA(32, "%18") " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, %16, %17, add, 1, 1, %19, 0;\n}"
               : ACC16(d, 0) : INPUTS);
#else
  asm volatile(WGMMA(64, "%34") " {" LOW32 "}, %32, %33, add, 1, 1, %35, 0;\n}"
               : ACC32(d, 0)
               : INPUTS);
#endif
}

// Element i of an accumulator is in the thread's column i / 4 * 2 + i % 2, and in row
// lane / 4 + i / 2 % 2 * 8 of its warp's 16.
DEVICE constexpr int column_of(int i) { return i / 4 * 2 + i % 2; }
DEVICE int head_of(int column) { return column / 2 * 8 + threadIdx.x % 4 * 2 + column % 2; }

// Stores a [64, HEADS] accumulator as a slab of HEADS rows.
DEVICE void store_transposed(u32 slab, const float* v) {
  const u32 target =
      slab + swizzled(threadIdx.x % 8, threadIdx.x % 128 / 32 * 2 + threadIdx.x / 8 % 2);
  FOR_UNROLLED (int i = 0; i < HEADS / 8; ++i)
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(
                     target + 8 * i * ROW_BYTES),
                 "r"(pack(v[4 * i], v[4 * i + 1])), "r"(pack(v[4 * i + 2], v[4 * i + 3]))
                 : "memory");
}

// Leaves each warp's result for a column in Control.by_warp.
template <class Combine>
DEVICE void reduce_column(Control& control, int column, float value, Combine combine) {
  FOR_UNROLLED (int bit = 4; bit < 32; bit *= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, bit));
  if (threadIdx.x % 32 < 4) control.by_warp[threadIdx.x / 32][head_of(column)] = value;
}

// Warpgroup 0's part of a tile: leaves its probabilities in the buffer, and their decay in Control.
DEVICE void weigh(const Params& p, const Work& work, Control& control, u32 q_buffer, u32 buffer,
                  int tile, float (&sums)[COLUMNS]) {
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, stage = tile % STAGES;
  const int slots[2] = {work.slot(tile, row), work.slot(tile, row + 8)};
  float scores[HEADS / 2];
  barrier_wait(control.full[stage], tile / STAGES & 1);
  fence_async();
  const u64 k = operand(buffer), q = operand(q_buffer);
  pin(scores);
  mma_begin();
  FOR_UNROLLED (int i = 0; i < 4 * SLABS; ++i)
    multiply<0>(scores, k + column_step(i, KEYS), q + column_step(i, HEADS), i > 0);
  mma_commit();
  mma_wait<0>();
  pin(scores);

  bool passes = false;
  FOR_UNROLLED (int i = 0; i < HEADS / 2; ++i) {
    scores[i] = slots[i / 2 % 2] < 0 ? -INF : scores[i] * p.scale;
    passes |= scores[i] - control.top[head_of(column_of(i))] > HEADROOM;
  }
  passes = warpgroup_any(passes);
  if (passes) {
    FOR_UNROLLED (int c = 0; c < COLUMNS; ++c)
      reduce_column(control, c, fmaxf(scores[c / 2 * 4 + c % 2], scores[c / 2 * 4 + c % 2 + 2]),
                    [](float a, float b) { return fmaxf(a, b); });
    warpgroup_sync(0);
    if (threadIdx.x < HEADS) {
      float top = control.top[threadIdx.x];
      FOR_UNROLLED (int warp = 0; warp < 4; ++warp)
        top = fmaxf(top, control.by_warp[warp][threadIdx.x]);
      control.decay[stage][threadIdx.x] = exp2_fast(control.top[threadIdx.x] - top),
      control.top[threadIdx.x] = top;
    }
    warpgroup_sync(0);
    FOR_UNROLLED (int c = 0; c < COLUMNS; ++c) sums[c] *= control.decay[stage][head_of(c)];
  }
  if (threadIdx.x == 0) control.decayed[stage] = passes;
  FOR_UNROLLED (int i = 0; i < HEADS / 2; ++i) {
    scores[i] = exp2_fast(scores[i] - control.top[head_of(column_of(i))]);
    sums[column_of(i)] += scores[i];
  }
  store_transposed(buffer + PROBS_OFFSET, scores);
  fence_async();
}

template <int WARPGROUP>
DEVICE void attend(const Params& p, const Work& work, Control& control, u32 q_buffer, u32 buffers) {
  load_queries(p, work, q_buffer);
  float out[4][HEADS / 2] = {}, sums[COLUMNS] = {};
  auto scale_columns = [&](auto factor_of) {
    FOR_UNROLLED (int c = 0; c < COLUMNS; ++c) {
      const float factor = factor_of(head_of(c));
      FOR_UNROLLED (int slab = 0; slab < 4; ++slab)
        out[slab][c / 2 * 4 + c % 2] *= factor, out[slab][c / 2 * 4 + c % 2 + 2] *= factor;
    }
  };
  FOR_ROLLED (int tile = 0; tile < work.tiles; ++tile) {
    const int stage = tile % STAGES;
    const u32 buffer = buffers + stage * TILE_BYTES;
    if (WARPGROUP == 0) weigh(p, work, control, q_buffer, buffer, tile, sums);
    both_sync();
    if (control.decayed[stage]) scale_columns([&](int head) { return control.decay[stage][head]; });
    const u64 v = operand(buffer + 4 * WARPGROUP * KEY_SLAB, KEY_SLAB),
              probs = operand(buffer + PROBS_OFFSET);
    FOR_UNROLLED (int slab = 0; slab < 4; ++slab) pin(out[slab]);
    mma_begin();
    FOR_UNROLLED (int i = 0; i < KEYS / 16; ++i)
      FOR_UNROLLED (int slab = 0; slab < 4; ++slab)
        multiply<1>(out[slab], v + ((slab * KEY_SLAB + 16 * i * ROW_BYTES) >> 4), probs + 2 * i, 1);
    mma_commit();
    mma_wait<0>();
    FOR_UNROLLED (int slab = 0; slab < 4; ++slab) pin(out[slab]);
    if (threadIdx.x % 32 == 0) barrier_arrive(control.empty[stage]);
  }

  if (WARPGROUP == 0)
    FOR_UNROLLED (int c = 0; c < COLUMNS; ++c)
      reduce_column(control, c, sums[c], [](float a, float b) { return a + b; });
  both_sync();
  auto sum_of = [&](int head) {
    return control.by_warp[0][head] + control.by_warp[1][head] + control.by_warp[2][head] +
           control.by_warp[3][head];
  };
  const i64 first_row =
      ((i64)work.split * p.num_tokens + work.token) * p.num_heads + work.first_head;
  const int heads = min(HEADS, p.num_heads - work.first_head), thread = threadIdx.x % 128;
  if (WARPGROUP == 0 && thread < heads)
    p.lse[first_row + thread] = (control.top[thread] + __log2f(sum_of(thread))) / LOG2_E;
  scale_columns(
      [&](int head) { return sum_of(head) == 0.f ? 0.f : __fdividef(1.f, sum_of(head)); });
  // Through the queries' buffer, to store whole lines.
  const u32 staged = q_buffer + 4 * WARPGROUP * Q_SLAB;
  FOR_UNROLLED (int slab = 0; slab < 4; ++slab) store_transposed(staged + slab * Q_SLAB, out[slab]);
  warpgroup_sync(WARPGROUP);
  for (int head = thread / 32; head < heads; head += 4) {
    uint4 data;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(data.x), "=r"(data.y), "=r"(data.z), "=r"(data.w)
                 : "r"(staged + thread % 32 / 8 * Q_SLAB + swizzled(head, thread % 8))
                 : "memory");
    *(uint4*)(p.out + (first_row + head) * LATENT + WARPGROUP * LATENT / 2 + thread % 32 * 8) =
        data;
  }
}

// Neighbouring CTAs differ in their heads, so that they share rows in L2.
extern "C" __global__ void __launch_bounds__(384, 1) mla(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) unsigned char buffers[];
  constexpr int Q_OFFSET = STAGES * TILE_BYTES, CONTROL_OFFSET = Q_OFFSET + SLABS * Q_SLAB;
  static_assert(CONTROL_OFFSET + sizeof(Control) <= SHARED_BYTES);
  Control& control = *(Control*)(buffers + CONTROL_OFFSET);
  const u32 base = shared_address(buffers), groups = (p.num_heads + HEADS - 1) / HEADS;
  Work work;
  work.first_head = blockIdx.x % groups * HEADS, work.split = blockIdx.x / groups % p.splits,
  work.token = blockIdx.x / groups / p.splits;
  const int length = __shfl_sync(ALL_LANES, p.lengths[work.token], 0);
  const int share = (length + p.splits * KEYS - 1) / (p.splits * KEYS) * KEYS;
  work.slots = p.slots + (i64)work.token * p.width + work.split * share;
  work.length = min(share, length - work.split * share),
  work.tiles = (max(work.length, 0) + KEYS - 1) / KEYS;
  if (threadIdx.x < HEADS) control.top[threadIdx.x] = -1e30f;
  if (threadIdx.x < STAGES)
    barrier_init(control.full[threadIdx.x], GATHER_THREADS),
        barrier_init(control.empty[threadIdx.x], COMPUTE_WARPS);
  __syncthreads();
  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  if (warpgroup == 0) {
    if (HEADS == 64) asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    attend<0>(p, work, control, base + Q_OFFSET, base);
  } else if (warpgroup == 1) {
    if (HEADS == 64) asm volatile("setmaxnreg.dec.sync.aligned.u32 160;");
    attend<1>(p, work, control, base + Q_OFFSET, base);
  } else {
    if (HEADS == 64) asm volatile("setmaxnreg.dec.sync.aligned.u32 128;");
    gather(p, work, control, base);
  }
}
