// The indexer's logits, straight from the paged cache, for prefill and decode alike.
//
// The plan cuts a request's tokens into groups and lays the pages that they see end to end. Each
// persistent CTA takes an equal stretch. One warp copies; each of three warpgroups multiplies a
// page of keys by 128 query heads. A group that fits one warpgroup deals its pages to all three.
#include "gpu/hopper.cuh"

constexpr int PAGE = 64, COLUMNS = 128, WARPGROUPS = 3;
constexpr int TOKENS = COLUMNS / HEADS;  // of a warpgroup
constexpr int OWN_Q_BYTES = COLUMNS * ROW_BYTES, Q_BYTES = WARPGROUPS * OWN_Q_BYTES;
constexpr int PAGE_BYTES = PAGE * ROW_BYTES;
// A dealt page's stage always falls to one warpgroup, which so sees every phase of its barrier.
static_assert(K_STAGES % WARPGROUPS == 0);
static_assert(TOKENS % 2 == 0 && GROUP_TOKENS == WARPGROUPS * TOKENS);

struct Params {
  TensorMap q, k;
  const unsigned char* cache;
  const float* weights;
  const int* page_table;
  const int* requests;
  const int* sizes;
  const i64* starts;
  float* logits;  // from `first_token` on
  i64 table_stride, page_stride, logits_stride;
  int first_token, end_token;
};

struct Item {
  int token, size, first_page, end_page;
};

struct Control {
  float scales[K_STAGES][PAGE];
  Item item;
  Ring<1> q;  // so no warpgroup starts an item before all have finished the last
  Ring<K_STAGES> k;
};

// The token in [first, end) whose group holds this page of the work. A warp probes 32 at once.
DEVICE int find_group(const i64* starts, int first, int end, i64 work) {
  while (end - first > 1) {
    const int step = (end - first + 31) / 32,
              probe = min(first + ((int)threadIdx.x % 32 + 1) * step, end);
    first += (__ffs(__ballot_sync(ALL_LANES, __ldg(starts + probe) > work)) - 1) * step;
    end = min(end, first + step);
  }
  return first;
}

DEVICE void load(const Params& p, Control& control, u32 q_buffers, u32 k_buffers) {
  const int lane = threadIdx.x % 32;
  const i64 first = p.starts[p.first_token], total = p.starts[p.end_token] - first;
  const i64 end = first + total * (blockIdx.x + 1) / gridDim.x;
  i64 work = first + total * blockIdx.x / gridDim.x;
  for (u32 q_turn = 0, turn = 0;; ++q_turn) {
    Item item = {};
    const int* pages = p.page_table;
    if (work < end) {
      item.token = find_group(p.starts, p.first_token, p.end_token, work);
      const i64 start = p.starts[item.token], stop = min(end, p.starts[item.token + 1]);
      item.size = p.sizes[item.token], item.first_page = work - start, item.end_page = stop - start;
      pages += p.requests[item.token] * p.table_stride, work = stop;
    }
    auto page_at = [&](int index) { return index < item.end_page ? __ldg(pages + index) : 0; };
    int page = page_at(item.first_page + lane);
    control.q.wait_empty(q_turn);
    if (lane == 0) {
      const int parts = (item.size + TOKENS - 1) / TOKENS;
      u64& full = control.q.full[0];
      control.item = item;
      barrier_expect(full, parts * OWN_Q_BYTES);
      for (int part = 0; part < parts; ++part)
        copy_box(q_buffers + part * OWN_Q_BYTES, p.q, full, 0, item.token * HEADS + part * COLUMNS,
                 0, 0);
    }
    if (!item.size) return;
    for (int index = item.first_page; index < item.end_page; index += 32) {
      const int next = page_at(index + 32 + lane);
      FOR_ROLLED (int i = 0; i < min(32, item.end_page - index); ++i, ++turn) {
        const int own = __shfl_sync(ALL_LANES, page, i), stage = turn % K_STAGES;
        control.k.wait_empty(turn);
        if (lane == 0) {
          barrier_expect(control.k.full[stage], PAGE_BYTES + 4 * PAGE);
          copy_box(k_buffers + stage * PAGE_BYTES, p.k, control.k.full[stage], 0, 0, 0, own);
          asm volatile(
              "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
              "[%3];" ::"r"(shared_address(control.scales[stage])),
              "l"(p.cache + max(own, 0) * p.page_stride + PAGE_BYTES), "n"(4 * PAGE),
              "r"(shared_address(&control.k.full[stage]))
              : "memory");
        }
      }
      page = next;
    }
  }
}

DEVICE void multiply(float (&scores)[COLUMNS / 2], u64 k, u64 q) {
  pin(scores);
  mma_begin();
  FOR_UNROLLED (int i = 0; i < 4; ++i)
    asm volatile(
        "{\n.reg .pred add;\nsetp.ne.b32 add, %66, "
        "0;\nwgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3"
        " {" LOW32 "," HIGH32 "}, %64, %65, add, 1, 1;\n}"
        : ACC32(scores, 0), ACC32(scores, 32)
        : "l"(k + 2 * i), "l"(q + 2 * i), "r"(i));
  mma_commit();
}

// Of two values that two lanes both hold a part of, each lane gets the sum of one.
DEVICE float exchange(float first, float second, int lane_bit) {
  const bool upper = threadIdx.x & lane_bit;
  return (upper ? second : first) + __shfl_xor_sync(ALL_LANES, upper ? first : second, lane_bit);
}

// Score i is that of key lane / 4 + i / 2 % 2 * 8 of the warp's 16, and of column
// i / 4 * 8 + lane % 4 * 2 + i % 2. A lane ends with one key's logit for every other token.
DEVICE void compute(const Params& p, Control& control, u32 q_buffers, u32 k_buffers,
                    int warpgroup) {
  const int lane = threadIdx.x % 32, key = threadIdx.x % 128 / 32 * 16 + lane / 4 + lane % 2 * 8;
  for (u32 q_turn = 0, end_turn = 0;; ++q_turn) {
    control.q.wait_full(q_turn);
    const Item& item = control.item;
    const int size = __shfl_sync(ALL_LANES, item.size, 0);
    if (!size) return;
    const int pages = __shfl_sync(ALL_LANES, item.end_page - item.first_page, 0);
    const bool dealt = size <= TOKENS;
    const int part = dealt ? 0 : warpgroup, token = item.token + part * TOKENS,
              tokens = size - part * TOKENS;
    const u64 q = operand(q_buffers + part * OWN_Q_BYTES);
    float2 weights[COLUMNS / 8];
    FOR_UNROLLED (int i = 0; i < COLUMNS / 8; ++i)
      weights[i] = i * 8 / HEADS < tokens
                       ? __ldg((const float2*)(p.weights + (i64)token * HEADS) + 4 * i + lane % 4)
                       : float2{};
    const int own_token = lane / 2 % 2;
    float* logits = p.logits + (token + own_token - p.first_token) * p.logits_stride +
                    item.first_page * PAGE + key;

    const u32 first_turn = end_turn, step = dealt ? WARPGROUPS : 1;
    u32 turn =
        first_turn + (dealt ? (warpgroup + WARPGROUPS - first_turn % WARPGROUPS) % WARPGROUPS : 0);
    logits += (turn - first_turn) * PAGE, end_turn += pages;
    for (; tokens <= 0 && turn < end_turn; ++turn)
      control.k.wait_full(turn), __syncwarp(), control.k.release(turn);
    FOR_ROLLED (; turn < end_turn; turn += step, logits += step * PAGE) {
      control.k.wait_full(turn);
      float scores[COLUMNS / 2];
      multiply(scores, operand(k_buffers + turn % K_STAGES * PAGE_BYTES), q);
      const float scale = control.scales[turn % K_STAGES][key];
      mma_wait<0>();
      if (lane == 0)
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(
                         shared_address(&control.k.empty[turn % K_STAGES])),
                     "r"(step)
                     : "memory");
      pin(scores);
      float sums[TOKENS][2] = {};
      FOR_UNROLLED (int i = 0; i < COLUMNS / 2; ++i) {
        float& sum = sums[i / 4 * 8 / HEADS][i / 2 % 2];
        sum = fmaf(fmaxf(scores[i], 0.f), i % 2 ? weights[i / 4].y : weights[i / 4].x, sum);
      }
      FOR_UNROLLED (int t = 0; t < TOKENS; t += 2) {
        const float logit = exchange(exchange(sums[t][0], sums[t][1], 1),
                                     exchange(sums[t + 1][0], sums[t + 1][1], 1), 2);
        if (t + own_token < tokens) logits[t * p.logits_stride] = logit * scale;
      }
    }
    __syncwarp();
    control.q.release(q_turn);
  }
}

extern "C" __global__ void __launch_bounds__(128 * WARPGROUPS + 32, 1)
    indexer(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) unsigned char buffers[];
  constexpr int K_OFFSET = Q_BYTES, CONTROL_OFFSET = K_OFFSET + K_STAGES * PAGE_BYTES;
  static_assert(CONTROL_OFFSET + sizeof(Control) <= SHARED_BYTES);
  Control& control = *(Control*)(buffers + CONTROL_OFFSET);
  const u32 base = shared_address(buffers);
  if (threadIdx.x == 0)
    control.q.init(4 * WARPGROUPS), control.k.init(4 * WARPGROUPS), fence_async();
  __syncthreads();
  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  if (warpgroup == WARPGROUPS) {
    load(p, control, base, base + K_OFFSET);
  } else {
    compute(p, control, base, base + K_OFFSET, warpgroup);
  }
}
