// Exact top-k of a row per CTA, best first, in one pass over the row.
//
// A sample suggests a floor that a few more than k scores reach. Those are gathered in shared
// memory and sorted. If the floor lets too few or too many through, the row is read again with one
// that is known to hold, so the sample decides the time taken and never the result.
// Where rows are few, a cluster of CTAs shares that pass, and its first CTA goes on alone.
#include "gpu/common.cuh"

constexpr int BINS = 2 * THREADS, ITEMS = CAPACITY / THREADS, WARPS = THREADS / 32;
constexpr int QUADS = 8;              // loads that a thread has in flight
constexpr int CROWDED = 256;          // a bin with more is not worth comparing pair by pair
constexpr int SAMPLE_SPAN = 1 << 17;  // scores of the row per quad that a thread samples
#define NAN __int_as_float(0x7fffffff)

struct Params {
  const float* scores;
  const int* lengths;  // or null: all are `width`
  const int* labels;   // or null: a score's label is its column. Laid out as scores; -1 is none.
  int* indices;
  float* best;   // or null. [rows, k]
  u64* counter;  // or null. Counts the rows that are not empty.
  i64 stride, indices_stride;
  int width, k;
};

struct Shared {
  union {
    struct {
      int columns[CAPACITY];
      float scores[CAPACITY];
    };
    u64 ranks[CAPACITY];
  };
  int bins[BINS + 1], totals[WARPS], count, kept;
  u32 lowest, highest;
  u64 floor;
};

// Orders as the scores do, with -0 equal to 0. NaN is 0, below -inf.
DEVICE u32 key_of(float score) {
  const u32 bits = __float_as_uint(score + 0.f);
  return score != score ? 0 : bits ^ ((int)bits >> 31 | 0x80000000);
}

DEVICE float score_of(u32 key) { return __uint_as_float(key ^ ((int)~key >> 31 | 0x80000000)); }

// The total order: a higher score, then a lower label. 0 is no candidate.
DEVICE u64 rank_of(float score, int label) {
  return score != score || label < 0 ? 0 : (u64)key_of(score) << 32 | ~(u32)label;
}

DEVICE int inclusive_sum(int value) {
  FOR_UNROLLED (int step = 1; step < 32; step *= 2) {
    const int before = __shfl_up_sync(ALL_LANES, value, step);
    if (threadIdx.x % 32 >= step) value += before;
  }
  return value;
}

// Where this thread's `count` candidates go. All lanes of a warp call it together.
DEVICE int claim(Shared& s, int count) {
  const int end = inclusive_sum(count);
  int base = 0;
  if (threadIdx.x % 32 == 31 && end) base = atomicAdd(&s.count, end);
  return __shfl_sync(ALL_LANES, base, 31) + end - count;
}

// `head` scores precede the first of `quads` aligned groups of four.
struct Row {
  const float* scores;
  const int* labels;
  int length, head, quads;

  DEVICE float4 quad(int index) const { return __ldg((const float4*)(scores + head) + index); }
  DEVICE int label(int column) const { return labels ? __ldg(labels + column) : column; }
  DEVICE u64 rank(int column) const { return rank_of(__ldg(scores + column), label(column)); }
};

// Many rows push each other out of L2, so a score is fetched at once. Few rows are read again
// later.
DEVICE void keep(Shared& s, const Row& row, int place, int column) {
  s.columns[place] = column;
  if (!CLUSTERED)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(
                     (u32)__cvta_generic_to_shared(s.scores + place)),
                 "l"(row.scores + column)
                 : "memory");
}

DEVICE void await_kept() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE u64 rank_kept(const Shared& s, const Row& row, int place) {
  return CLUSTERED ? row.rank(s.columns[place])
                   : rank_of(s.scores[place], row.label(s.columns[place]));
}

// Each thread takes the best of a few scores. The floor is what as many threads reach as would
// reach the k-th best, plus four standard deviations.
DEVICE float guess_floor(const Row& row, int k) {
  const int repeats = (row.length - 1) / SAMPLE_SPAN + 1;
  float best = NAN;
  for (int i = 0; i < repeats; ++i) {
    const float4 v =
        row.quad((int)((i64)(i * THREADS + threadIdx.x) * row.quads / (repeats * THREADS)));
    best = fmaxf(best, fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w)));
  }
  const float expected =
      THREADS * (1.f - __expf(4 * repeats * __logf(1.f - (float)k / row.length)));
  const int wanted = min(THREADS, (int)(expected + 4 * sqrtf(expected)) + 4);
  const u32 own = key_of(best);
  u32 floor = 0;
  for (u32 bit = 1u << 31; bit; bit >>= 1) {
    const int count = __syncthreads_count(own >= (floor | bit));
    if (count < wanted) continue;
    floor |= bit;
    if (count <= wanted + wanted / 8) break;
  }
  return score_of(max(floor, key_of(-INF)));
}

// Adds the columns of this CTA's quads that reach the floor to `s`, which stores CAPACITY at most.
DEVICE void scan_quickly(Shared& s, const Row& row, int first_quad, int end_quad, float floor) {
  for (int first = first_quad + threadIdx.x; first - (int)threadIdx.x < end_quad;
       first += QUADS * THREADS) {
    float4 v[QUADS];
    FOR_UNROLLED (int i = 0; i < QUADS; ++i)
      v[i] = first + i * THREADS < end_quad ? row.quad(first + i * THREADS)
                                            : float4{NAN, NAN, NAN, NAN};
    u32 found = 0;
    FOR_UNROLLED (int i = 0; i < 4 * QUADS; ++i)
      asm("{\n.reg .pred p;\nsetp.ge.f32 p, %1, %2;\n@p or.b32 %0, %0, %3;\n}"
          : "+r"(found)
          : "f"((&v[i / 4].x)[i % 4]), "f"(floor), "r"(1u << i));
    for (int place = claim(s, __popc(found)); found && place < CAPACITY; ++place) {
      const int bit = 31 - __clz(found);
      found ^= 1u << bit;
      keep(s, row, place, row.head + 4 * first + (bit & ~3) * THREADS + (bit & 3));
    }
  }
}

// The same for the few scores outside all quads.
DEVICE void scan_edges(Shared& s, const Row& row, float floor) {
  const int column = threadIdx.x + ((int)threadIdx.x < row.head ? 0 : 4 * row.quads);
  if (column < row.length && row.scores[column] >= floor) {
    const int place = atomicAdd(&s.count, 1);
    if (place < CAPACITY) keep(s, row, place, column);
  }
}

// Starts afresh, with a floor that also cuts ties. Returns how many reach it.
DEVICE int scan_exactly(Shared& s, const Row& row, u64 floor) {
  __syncthreads();
  if (threadIdx.x == 0) s.count = 0;
  __syncthreads();
  for (int first = threadIdx.x; first - (int)threadIdx.x < row.length; first += 4 * THREADS) {
    u32 found = 0;
    FOR_UNROLLED (int i = 0; i < 4; ++i)
      found |= (first + i * THREADS < row.length && row.rank(first + i * THREADS) >= floor) << i;
    for (int place = claim(s, __popc(found)); found && place < CAPACITY; found &= found - 1)
      keep(s, row, place++, first + (__ffs(found) - 1) * THREADS);
  }
  await_kept();
  __syncthreads();
  return s.count;
}

DEVICE void sort_bitonic(u64* ranks, int size) {
  for (int run = 2; run <= size; run *= 2)
    for (int step = run / 2; step; step /= 2) {
      for (int pair = threadIdx.x; pair < size / 2; pair += THREADS) {
        const int i = 2 * pair - (pair & (step - 1));
        const u64 a = ranks[i], b = ranks[i + step];
        if ((a < b) == !(i & run)) ranks[i] = b, ranks[i + step] = a;
      }
      __syncthreads();
    }
}

// Calls emit(place, rank) for the best k of `count` candidates, from whichever thread holds each.
// They are binned by score, and then compared within their bin.
template <class Emit>
DEVICE void sort(Shared& s, const Row& row, int count, int k, Emit emit) {
  const int thread = threadIdx.x;
  u64 own[ITEMS];
  u32 lowest = ~0u, highest = 0;
  // Places past the end repeat the first, so that no branch keeps the loads from flying together.
  FOR_UNROLLED (int batch = 0; batch < ITEMS; batch += ITEMS / 2)
    if (batch * THREADS < count) {
      FOR_UNROLLED (int i = batch; i < batch + ITEMS / 2; ++i)
        own[i] = rank_kept(s, row, i * THREADS + thread < count ? i * THREADS + thread : 0);
      FOR_UNROLLED (int i = batch; i < batch + ITEMS / 2; ++i)
        lowest = min(lowest, (u32)(own[i] >> 32)), highest = max(highest, (u32)(own[i] >> 32));
    }
  s.bins[2 * thread] = s.bins[2 * thread + 1] = 0;
  if (thread == 0) s.lowest = ~0u, s.highest = 0, s.bins[BINS] = s.kept = count;
  __syncthreads();
  lowest = __reduce_min_sync(ALL_LANES, lowest), highest = __reduce_max_sync(ALL_LANES, highest);
  if (thread % 32 == 0) atomicMin(&s.lowest, lowest), atomicMax(&s.highest, highest);
  __syncthreads();

  // The range is laid over four binades, whose bits spread a long tail more evenly. Every step
  // keeps the order, and where the range is not finite all fall in one bin.
  const float base = score_of(s.lowest), scale = 1.f / (score_of(s.highest) - base);
  auto bin_of = [&](u64 rank) {
    const float stretched = fmaf(__saturatef((score_of(rank >> 32) - base) * scale), 14.99f, 1.f);
    return (__float_as_uint(16.f) - 1 - __float_as_uint(stretched)) / ((4u << 23) / BINS);
  };
  int places[ITEMS];  // the bin, and in the upper half the place within it
  FOR_UNROLLED (int i = 0; i < ITEMS; ++i) {
    if (i * THREADS + thread >= count) break;
    const int bin = bin_of(own[i]);
    places[i] = atomicAdd(&s.bins[bin], 1) << 16 | bin;
  }
  __syncthreads();
  const int left = s.bins[2 * thread], right = s.bins[2 * thread + 1];
  int end = inclusive_sum(left + right);
  if (thread % 32 == 31) s.totals[thread / 32] = end;
  __syncthreads();
  end += __reduce_add_sync(ALL_LANES, thread % 32 < thread / 32 ? s.totals[thread % 32] : 0);
  const int middle = end - right, start = middle - left;
  s.bins[2 * thread] = start, s.bins[2 * thread + 1] = middle;
  if (start < k && k <= end) s.kept = k <= middle ? middle : end;
  const bool crowded =
      __syncthreads_or((start < k && left > CROWDED) || (middle < k && right > CROWDED));

  const int kept = s.kept;  // the candidates of the bins that reach into the best k
  FOR_UNROLLED (int i = 0; i < ITEMS; ++i) {
    if (i * THREADS + thread >= count) break;
    const int first = s.bins[places[i] & 0xffff];
    if (first < k) s.ranks[first + (places[i] >> 16)] = own[i];
  }
  const int size = crowded ? 1 << (32 - __clz(kept - 1)) : 0;
  for (int i = kept + thread; i < size; i += THREADS) s.ranks[i] = 0;
  __syncthreads();
  sort_bitonic(s.ranks, size);
  for (int i = thread; i < kept; i += THREADS) {
    const u64 rank = s.ranks[i];
    int place = i;
    if (!crowded) {
      const int bin = bin_of(rank), last = s.bins[bin + 1];
      FOR_UNROLLED_BY_2 (int other = place = s.bins[bin]; other < last; ++other)
        place += s.ranks[other] > rank;
    }
    if (place < k) emit(place, rank);
  }
}

// This CTA's place in its cluster, and the cluster's size.
DEVICE int2 part_of_cluster() {
  int2 part = {0, 1};
  if (CLUSTERED)
    asm("mov.u32 %0, %%cluster_ctarank;\nmov.u32 %1, %%cluster_nctarank;"
        : "=r"(part.x), "=r"(part.y));
  return part;
}

DEVICE Shared& of_first_cta(Shared& own) {
  Shared* first = &own;
  if (CLUSTERED) asm("mapa.u64 %0, %0, 0;" : "+l"(first));
  return *first;
}

DEVICE void cluster_sync() {
  if (CLUSTERED)
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
  else
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    topk(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) unsigned char memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& s = *(Shared*)memory;
  const auto [part, parts] = part_of_cluster();
  const i64 number = blockIdx.x / parts;
  Row row = {p.scores + number * p.stride, p.labels ? p.labels + number * p.stride : nullptr};
  row.length = p.lengths ? max(0, min(p.lengths[number], p.width)) : p.width;
  row.head = min(row.length, (int)(-(u64)row.scores % 16 / 4));
  row.quads = (row.length - row.head) / 4;
  if (threadIdx.x == 0) {
    s.count = 0;
    if (p.counter && row.length && !part) atomicAdd(p.counter, 1ull);
  }
  cluster_sync();

  const int share = (row.quads + parts - 1) / parts, first_quad = part * share,
            end_quad = min(row.quads, first_quad + share);
  if (first_quad + 8 * (int)threadIdx.x < end_quad)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(row.scores + row.head +
                                                  4 * (first_quad + 8 * threadIdx.x)));
  const float guess = row.length > CAPACITY ? guess_floor(row, p.k) : -INF;
  if (!row.labels) {
    scan_quickly(of_first_cta(s), row, first_quad, end_quad, guess);
    if (!part) scan_edges(s, row, guess);
  }
  await_kept();
  cluster_sync();
  if (part) return;

  int* indices = p.indices + number * p.indices_stride;
  float* best = p.best ? p.best + number * p.k : nullptr;
  int count = row.labels ? scan_exactly(s, row, rank_of(guess, 0x7fffffff)) : s.count;
  for (bool too_high = count < p.k && guess != -INF;; too_high = false) {
    if (!too_high) {
      sort(s, row, min(count, CAPACITY), p.k, [&](int place, u64 rank) {
        if (count > CAPACITY) {  // the k-th best of any k or more is a floor that holds
          if (place == p.k - 1) s.floor = rank;
          return;
        }
        indices[place] = ~(u32)rank;
        if (best) best[place] = score_of(rank >> 32);
      });
      if (count <= CAPACITY) break;
      __syncthreads();
    }
    count = scan_exactly(s, row, too_high ? 1 : s.floor);
  }
  for (int place = count + threadIdx.x; place < p.k; place += THREADS) {
    indices[place] = -1;
    if (best) best[place] = -INF;
  }
}
