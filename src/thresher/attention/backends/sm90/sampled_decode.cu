// Decode under the `sampled` rule: screen, list and attend in one pass over the key copy.
//
// An item is one split of one request for one team. The warps of all the request's splits take
// its boxes in turn, since the keys that matter lie close together. A warp streams the copy through
// buffers of its own, scores it with 8-bit products, queues the keys that it draws, and attends to
// them a batch at a time. Some items draw several times the mean, so CTAs claim them as they go.
#include "attention/backends/key_copy/layout.cuh"
#include "attention/backends/sm90/draws.cuh"
#include "attention/backends/sm90/gather.cuh"

constexpr int BOXES = TILE_KEYS / BOX, STAGE_BYTES = BOXES * BOX_BYTES;
constexpr int QUEUE = TILE_KEYS + BATCH;
constexpr int GROWTH = COPY_BITS == 2 ? HEAD_DIM : 1;  // of dots, by the rotation
constexpr int COLUMNS = 2 * HALVES;
// Four rows fill half a product's columns. They are then there twice, and the halves of a quad
// share out the boxes.
constexpr int TWINS = TEAM_ROWS <= 4 ? 2 : 1, BOX_LANES = 4 / TWINS;
// As the bits of a float, FLOAT_ZERO + i is ZERO_VALUE + i.
constexpr int FLOAT_ZERO = 0x4b400000;
constexpr float ZERO_VALUE = 0x1.8p23f;
static_assert(BOXES == 4 && WARPS > LOCAL_KEYS / TILE_KEYS + 2, "a warp for each tile always kept");
static_assert(WARP_BYTES >= COPY_STAGES * STAGE_BYTES && WARP_BYTES >= 8 * HALVES * PART_WIDTH * 4);

struct Control {
  Pick queues[WARPS][QUEUE];
  u64 landed[WARPS][COPY_STAGES];
  float seeds[WARPS][8 * HALVES];
  int next_item;
};

// d[16, 8] += a[16, 32] b[8, 32]^T, of unsigned and signed bytes.
DEVICE void byte_mma(int* d, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Products are keys by rows. A thread has keys lane / 4 and lane / 4 + 8 of a box, and COLUMNS
// rows.
struct Screen {
  u32 q[HALVES][2 * WORDS];
  float unit[COLUMNS], sum[COLUMNS];  // a rounded query's step, and the sum of its dimensions

  static DEVICE int row(int column) {
    return column / 2 * 8 + threadIdx.x % BOX_LANES * 2 + column % 2;
  }

  // The box whose scores the thread gets.
  static DEVICE int own_box() {
    return threadIdx.x % BOX_LANES * TWINS + threadIdx.x % 4 / BOX_LANES;
  }

  DEVICE Screen(const Gatherer& rows, float scale) {
    FOR_UNROLLED (int half = 0; half < HALVES; ++half) {
      float2 values[4 * WORDS];
      float largest = 0x1p-14f, total = 0.f;
      load_for_codes(rows.q[half], values);
      FOR_UNROLLED (const auto [x, y] : values) largest = fmaxf(largest, fmaxf(fabsf(x), fabsf(y)));
      largest = quad_max(largest);
      const float factor = QUERY_LEVELS / largest,
                  step = largest * (scale / (QUERY_LEVELS * GROWTH));
      // A word's low nibbles meet q[2 * word], and its high ones q[2 * word + 1].
      FOR_UNROLLED (int i = 0; i < 2 * WORDS; ++i) {
        q[half][i] = 0;
        FOR_UNROLLED (int byte = 0; byte < 4; ++byte) {
          const float2 pair = values[i / 2 * 4 + i % 2 + byte % 2 * 2];
          const int level = __float2int_rn((byte / 2 ? pair.y : pair.x) * factor);
          q[half][i] |= (level & 0xff) << 8 * byte, total += level;
        }
        if (TWINS == 2) q[half][i] = __shfl_sync(ALL_LANES, q[half][i], threadIdx.x % 16);
      }
      total = quad_sum(total) * step;
      FOR_UNROLLED (int i = 0; i < 2; ++i) {
        unit[2 * half + i] = __shfl_sync(ALL_LANES, step, 4 * row(i));
        sum[2 * half + i] = __shfl_sync(ALL_LANES, total, 4 * row(i));
      }
    }
  }

  DEVICE void multiply(const unsigned char* box, int (&dots)[HALVES][4]) const {
    const int lane = threadIdx.x % 32;
    const Codes upper = ((const Codes*)box)[lane], lower = ((const Codes*)box)[32 + lane];
    FOR_UNROLLED (int i = 0; i < 4 * HALVES; ++i) dots[i / 4][i % 4] = FLOAT_ZERO;
    FOR_UNROLLED (int w = 0; w < WORDS; ++w) {
      auto bytes = [&](const Codes& codes, int shift) {
        return codes.words[w / FOLD] >> shift + w % FOLD * 2 & 0x01010101 * ((1 << COPY_BITS) - 1);
      };
      const u32 a[4] = {bytes(upper, 0), bytes(lower, 0), bytes(upper, 4), bytes(lower, 4)};
      FOR_UNROLLED (int half = 0; half < HALVES; ++half) byte_mma(dots[half], a, q[half] + 2 * w);
    }
  }

  // Each logit less its column's `shift`, in the thread's one of the TWINS boxes from `box` on.
  DEVICE void logits(const Params& p, const unsigned char* box, const float (&shift)[COLUMNS],
                     float (&result)[2][COLUMNS]) const {
    const int lane = threadIdx.x % 32, twin = lane % 4 / BOX_LANES;
    int dots[HALVES][4], theirs[HALVES][4];
    multiply(box, dots);
    if (TWINS == 2) {
      multiply(box + BOX_BYTES, theirs);
      FOR_UNROLLED (int i = 0; i < 4; ++i) dots[0][i] = twin ? theirs[0][i] : dots[0][i];
    }
    const u32* ranges = (const u32*)(box + twin * BOX_BYTES + BOX * CODE_BYTES);
    FOR_UNROLLED (int key = 0; key < 2; ++key) {
      const auto [low, step] = from_bfloat16(ranges[8 * key + lane / 4]);
      FOR_UNROLLED (int c = 0; c < COLUMNS; ++c) {
        // A step has 8 bits, so its product with ZERO_VALUE is exact.
        const float dot =
            fmaf(__int_as_float(dots[c / 2][2 * key + c % 2]), step, -ZERO_VALUE * step);
        result[key][c] = SOFTCAP ? tanh_fast(fmaf(dot, unit[c], low * sum[c])) * p.cap - shift[c]
                                 : fmaf(dot, unit[c], fmaf(low, sum[c], -shift[c]));
      }
    }
  }

  // For each row, log2 of the sum of 2^logit over the tile's keys that it sees.
  DEVICE void seed(const Params& p, const WorkItem& split, const unsigned char* stage, int tile,
                   float* seeds) const {
    float all[BOX_LANES][2][COLUMNS];
    FOR_UNROLLED (int i = 0; i < BOX_LANES; ++i)
      logits(p, stage + i * TWINS * BOX_BYTES, {}, all[i]);
    const int lane = threadIdx.x % 32,
              first = tile * TILE_KEYS + lane % 4 / BOX_LANES * BOX + lane / 4;
    FOR_UNROLLED (int c = 0; c < COLUMNS; ++c) {
      const int last = split.position + min(row(c) % MAX_ROWS, split.rows - 1) - first;
      float top = -INF, total = 0.f;
      FOR_UNROLLED (int i = 0; i < 2 * BOX_LANES; ++i) {
        float& logit = all[i / 2][i % 2][c];
        logit = i / 2 * TWINS * BOX + i % 2 * 8 <= last ? logit : -INF, top = fmaxf(top, logit);
      }
      FOR_UNROLLED (int step = BOX_LANES; step < 32; step *= 2)
        top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, step));
      top = top == -INF ? 0.f : top;
      FOR_UNROLLED (int i = 0; i < 2 * BOX_LANES; ++i)
        total += exp2_fast(all[i / 2][i % 2][c] - top);
      FOR_UNROLLED (int step = BOX_LANES; step < 32; step *= 2)
        total += __shfl_xor_sync(ALL_LANES, total, step);
      if (lane < BOX_LANES) seeds[row(c)] = top + log2_fast(total);
    }
  }

  // The scores of keys lane / 4 and lane / 4 + 8 of `own_box`.
  DEVICE float2 scores(const Params& p, const unsigned char* stage,
                       const float (&seeds)[COLUMNS]) const {
    float squares[2][BOX_LANES];
    FOR_UNROLLED (int n = 0; n < BOX_LANES; ++n) {
      float gaps[2][COLUMNS];
      logits(p, stage + n * TWINS * BOX_BYTES, seeds, gaps);
      FOR_UNROLLED (int i = 0; i < 2 * COLUMNS; ++i) {
        const float share = exp2_fast(gaps[i % 2][i / 2]);
        squares[i % 2][n] = i < 2 ? share * share : fmaf(share, share, squares[i % 2][n]);
      }
    }
    return {sqrt_fast(scatter_sums(squares[0])), sqrt_fast(scatter_sums(squares[1]))};
  }
};

// A warp's boxes of the key copy, BOXES to a step, and COPY_STAGES steps on their way at any time.
// The first step may be a tile that it only adds to the seeds. Its lanes look up the boxes of
// WINDOW steps at once.
struct Stream {
  static constexpr int WINDOW = 32 / BOXES;
  const Params& p;
  const int* pages;
  const unsigned char* copy;  // of the KV head, in page 0
  unsigned char* buffers;
  u64* landed;
  u32& turn;
  int kv_len, seed_tile;         // -1 if it has none
  int first_box, stride, count;  // the count of steps includes the seed tile
  int requested = 0;
  int2 ahead;  // the lane's page in the next window, and its box in that page
  const unsigned char* source;

  // A box past the request's end stands in as its last one, and is masked.
  DEVICE void look_ahead(int first) {
    const int n = first + threadIdx.x % 32 / BOXES - (seed_tile >= 0);
    const int own = threadIdx.x % BOXES;
    const int box = n < 0 ? seed_tile * BOXES + own : first_box + (n * BOXES + own) * stride;
    const u32 key = min(box * BOX, kv_len - 1);
    ahead = {__ldg(pages + key / page_size_of(p)), (int)(key % page_size_of(p) / BOX)};
  }

  DEVICE void request(u32 stage) {
    if (requested >= count) return;
    if (requested % WINDOW == 0) {
      source = copy + ahead.x * p.copy_stride + ahead.y * BOX_BYTES;
      look_ahead(requested + WINDOW);
    }
    if (threadIdx.x % 32 == 0) barrier_expect(landed[stage], STAGE_BYTES);
    __syncwarp();
    if (threadIdx.x % 32 / BOXES == (u32)requested++ % WINDOW)
      copy_bytes(shared_address(buffers) + stage * STAGE_BYTES + threadIdx.x % BOXES * BOX_BYTES,
                 source, BOX_BYTES, landed[stage]);
  }

  DEVICE void start() {
    look_ahead(0);
    FOR_ROLLED (int i = 0; i < COPY_STAGES; ++i) request((turn + i) % COPY_STAGES);
  }

  DEVICE const unsigned char* wait() const {
    barrier_wait(landed[turn % COPY_STAGES], turn / COPY_STAGES & 1);
    return buffers + turn % COPY_STAGES * STAGE_BYTES;
  }

  // Once the present step has been read.
  DEVICE void advance() {
    __syncwarp();
    request(turn++ % COPY_STAGES);
  }
};

// The keys that a warp has drawn and not yet attended to. `first` is a multiple of BATCH.
struct Queue {
  Pick* picks;
  int first = 0, count = 0, drawn = 0;

  DEVICE Pick* push(bool keeps) {
    const u32 kept = __ballot_sync(ALL_LANES, keeps);
    const int place = first + count + __popc(kept & (1u << threadIdx.x % 32) - 1);
    count += __popc(kept), drawn += __popc(kept);
    return picks + (place < QUEUE ? place : place - QUEUE);
  }

  // Fills the last batch with keys that count for nothing.
  DEVICE void pad() {
    const int missing = -count & BATCH - 1;
    const bool fills = threadIdx.x % 32 < missing;
    Pick* place = push(fills);
    if (fills) *place = {0, -INF};
    drawn -= missing;
  }

  DEVICE void drain(const Params& p, const int* pages, int kv_head, Gatherer& rows) {
    FOR_ROLLED (; count >= BATCH; count -= BATCH) {
      __syncwarp();
      rows.attend(p, pages, kv_head, picks + first);
      first = first + BATCH < QUEUE ? first + BATCH : 0;
      __syncwarp();
    }
  }
};

// What each of a thread's columns takes off its logits: the row's seed, and its part of the mean
// over the rows. A padding row's is inf, so it adds nothing to a score.
DEVICE void merge_seeds(const Params& p, const WorkItem& split, int team, const Control& control,
                        float (&seeds)[COLUMNS]) {
  FOR_UNROLLED (int c = 0; c < COLUMNS; ++c) {
    const int row = Screen::row(c);
    const Row own = row_of(p, split, team, row);
    const float sink = p.sinks ? p.sinks[own.head] * LOG2_E : -INF;
    float top = sink;
    FOR_UNROLLED (int w = 0; w < WARPS; ++w) top = fmaxf(top, control.seeds[w][row]);
    float total = exp2_fast(sink - top);
    FOR_UNROLLED (int w = 0; w < WARPS; ++w) total += exp2_fast(control.seeds[w][row] - top);
    seeds[c] =
        own.position < 0 ? INF : top + log2_fast(total) + 0.5f * log2_fast(TEAM_HEADS * split.rows);
  }
}

DEVICE void report(const Params& p, const WorkItem& split, int first_head, int key, float score) {
  FOR_ROLLED (int head = first_head; head < first_head + TEAM_HEADS; ++head)
    p.scores[((i64)split.request * p.num_q_heads + head) * p.max_tiles * TILE_KEYS + key] =
        __float_as_int(score);
}

// The tiles that are always kept are dealt, a box at a time, to all warps of all the request's
// splits, or the few that met them would finish long after the others.
DEVICE void deal_kept_boxes(const Params& p, const WorkItem& split, int own, int first_head,
                            int local, Queue& queue) {
  const int lane = threadIdx.x % 32;
  FOR_ROLLED (int box = own;; box += split.siblings * WARPS) {
    const int first = (box < BOXES ? box : box + (local - 1) * BOXES) * BOX;
    if (first >= split.kv_len) return;
    const bool keeps = lane < BOX && first + lane < split.kv_len;
    Pick* place = queue.push(keeps);
    if (keeps) *place = {first + lane, 0.f};
    if (keeps && p.scores) report(p, split, first_head, first + lane, INF);
  }
}

DEVICE void attend_split(const Params& p, const WorkItem& split, int number, int team,
                         Control& control, unsigned char* buffers, u32& turn) {
  const int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const int local = max((split.position - LOCAL_KEYS) / TILE_KEYS, 1);
  const int own = (number - split.first_sibling) * WARPS + warp, stride = split.siblings * WARPS;
  const int seed_tile = warp ? local + warp - 1 : 0;
  const bool seeds_too = seed_tile * TILE_KEYS < split.kv_len;
  const int* pages = p.page_table + split.request * p.table_stride;
  const i64 head_bytes = (i64)((page_size_of(p) + BOX - 1) / BOX) * BOX_BYTES;
  const int steps = ((local - 1 + stride) * BOXES - 1 - own) / (BOXES * stride);
  Stream stream = {p,
                   pages,
                   p.key_copy + kv_head_of(team) * head_bytes,
                   buffers,
                   control.landed[warp],
                   turn,
                   split.kv_len,
                   seeds_too ? seed_tile : -1,
                   BOXES + own,
                   stride,
                   steps + seeds_too};
  stream.start();

  const int first_head = team * TEAM_HEADS;
  const float own_threshold = threshold_of(p.thresholds, p.threshold_rows, p.num_q_heads, split,
                                           first_head + min(lane, TEAM_HEADS - 1));
  Gatherer rows(p, split, team);
  const Screen screen(rows, p.scale);
  const float threshold =
      __uint_as_float(__reduce_min_sync(ALL_LANES, __float_as_uint(own_threshold)));
  const u32 salt = salt_of(p.layer, p.first_head + first_head, split.position);
  Queue queue = {control.queues[warp]};
  deal_kept_boxes(p, split, own, first_head, local, queue);
  if (seeds_too)
    screen.seed(p, split, stream.wait(), seed_tile, control.seeds[warp]), stream.advance();
  else if (lane < 8 * HALVES)
    control.seeds[warp][lane] = -INF;
  __syncthreads();
  float seeds[COLUMNS];
  merge_seeds(p, split, team, control, seeds);

  // The last turn only empties the queue, so that `attend` is compiled once.
  FOR_ROLLED (int box = BOXES + own;; box += BOXES * stride) {
    const bool done = box >= local * BOXES;
    if (done) queue.pad();
    queue.drain(p, pages, kv_head_of(team), rows);
    if (done) break;
    const int first = (box + Screen::own_box() * stride) * BOX + lane / 4;
    const bool real = first < local * TILE_KEYS;
    const float2 scores = screen.scores(p, stream.wait(), seeds);
    stream.advance();
    FOR_UNROLLED (int half = 0; half < 2; ++half) {
      const int key = first + 8 * half;
      const float score = half ? scores.y : scores.x;
      const bool keeps = real & score >= threshold * draw(salt, key);
      Pick* place = queue.push(keeps);
      if (keeps) *place = {key, fmaxf(log2_fast(threshold) - log2_fast(score), 0.f)};
      if (p.scores && real) report(p, split, first_head, key, score);
    }
  }
  if (p.counters && lane == 0) {
    const int seen = warp ? 0 : keys_of(split);
    count_tiles(p, seen, seen - queue.drawn);
  }
  __syncwarp();
  rows.spill((float*)buffers);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, CTAS_PER_SM)
    sampled_decode(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) unsigned char buffers[];
  static_assert(sizeof(Control) <= CONTROL_BYTES);
  Control& control = *(Control*)(buffers + WARPS * WARP_BYTES);
  const int teams = p.num_q_heads / TEAM_HEADS;
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (threadIdx.x % 32 < COPY_STAGES)
    barrier_init(control.landed[warp][threadIdx.x % 32], 1), fence_async();
  __syncwarp();
  await_turn();
  asm volatile("prefetch.global.L1 [%0];" ::"l"(p.splits + blockIdx.x / teams));
  const int items = p.totals->splits * teams;
  u32 turn = 0;
  FOR_ROLLED (int item = blockIdx.x; item < items; item = control.next_item) {
    // Heads differ in what they gather, so a multiprocessor's CTAs should not all have the same
    // one.
    const int number = item / teams, team = (item + number) % teams;
    const WorkItem split = p.splits[number];
    attend_split(p, split, number, team, control, buffers + warp * WARP_BYTES, turn);
    // Each item makes one claim, so the counter ends at 0.
    if (threadIdx.x == 0)
      control.next_item =
          items > gridDim.x ? gridDim.x + atomicInc(p.next_split, items - 1) : items;
    finish(p, split, team, buffers, WARP_BYTES, siblings_of(split, number, team, teams));
  }
}
