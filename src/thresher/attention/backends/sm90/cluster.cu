// The voters of the `sampled` rule: the means of a block's clusters of queries, for one head.
// `rules/sampled.py` defines them. A CTA holds the queries, and a thread minds one of them.
#include "attention/backends/sm90/pages.cuh"

constexpr int WARPS = BLOCK_ROWS / 32, Q_BYTES = BLOCK_ROWS * HEAD_DIM * 2;
constexpr u32 ONE = BF16 ? 0x3f80 : 0x3c00;

struct Params {
  TensorMap q_map;
  const WorkItem* blocks;
  const Totals* totals;
  unsigned short* voters;
  float* voter_seeds;
  int first_block, num_q_heads;
};

struct Control {
  alignas(16) unsigned short mean[HEAD_DIM];
  u64 landed;
  u64 farthest[2][WARPS];
  float squares[BLOCK_ROWS];
  alignas(2) unsigned char labels[BLOCK_ROWS];
};

// A thread's own row is the one that `dots_with` gives it.
DEVICE int own_row() { return threadIdx.x / 32 * 32 + threadIdx.x % 4 * 8 + threadIdx.x % 32 / 4; }

// Writes the means of the first `count` clusters. Returns the size of cluster lane / 4.
DEVICE float write_means(u32 tile, const Control& control, unsigned short* target, int count) {
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * SLABS;
  float sums[SLABS][8] = {}, size = 0.f;
  FOR_UNROLLED (int row = 0; row < BLOCK_ROWS; row += 16) {
    u32 members[4] = {};
    FOR_UNROLLED (int half = 0; half < 2; ++half) {
      const u32 two = *(const unsigned short*)(control.labels + row + 8 * half + lane % 4 * 2);
      const bool low = two % 256 == lane / 4, high = two / 256 == lane / 4;
      members[2 * half] = low * ONE | high * ONE << 16, size += low + high;
    }
    FOR_UNROLLED (int n = 0; n < SLABS; ++n) {
      u32 b[4];
      LOAD_MATRICES(".trans", b,
                    piece<BLOCK_ROWS>(tile, row + lane % 16, 2 * (first + n) + lane / 16));
      warp_mma(sums[n], members, b), warp_mma(sums[n] + 4, members, b + 2);
    }
  }
  size = quad_sum(size);
  const float share = 1.f / fmaxf(size, 1.f);
  if (lane / 4 < count)
    FOR_UNROLLED (int n = 0; n < 2 * SLABS; ++n)
      ((u32*)(target + lane / 4 * HEAD_DIM))[8 * first + 4 * n + lane % 4] =
          pack(sums[n / 2][n % 2 * 4] * share, sums[n / 2][n % 2 * 4 + 1] * share);
  return size;
}

// Passes each 16 by 16 piece of the warp's rows to `use(which 16 rows, which 16 columns, piece)`.
template <class Use>
DEVICE void for_pieces(u32 tile, Use use) {
  const int lane = threadIdx.x % 32;
  FOR_UNROLLED (int step = 0; step < HEAD_DIM / 16; ++step)
    FOR_UNROLLED (int m = 0; m < 2; ++m) {
      u32 a[4];
      LOAD_MATRICES(
          "", a,
          piece<BLOCK_ROWS>(tile, threadIdx.x - lane + 16 * m + lane % 16, 2 * step + lane / 16));
      use(m, step, a);
    }
}

// The own row's dot with the vector whose 16-byte pieces lie at `address_of(piece)`.
template <class Address>
DEVICE float dots_with(u32 tile, Address address_of) {
  u32 b[HEAD_DIM / 8];
  FOR_UNROLLED (int i = 0; i < HEAD_DIM / 8; i += 4)
    LOAD_MATRICES("", (b + i), address_of(i + threadIdx.x % 32 / 8));
  float dots[2][4] = {};
  for_pieces(tile, [&](int m, int step, const u32* a) { warp_mma(dots[m], a, b + 2 * step); });
  const int member = threadIdx.x % 4;
  return member < 2 ? (member ? dots[0][2] : dots[0][0]) : member == 2 ? dots[1][0] : dots[1][2];
}

// The diagonal of the rows' product with themselves, so that a centre is at 0 from itself.
DEVICE void write_squares(u32 tile, Control& control) {
  float grams[4][4] = {};
  for_pieces(tile, [&](int m, int, const u32* a) {
    const u32 upper[2] = {a[0], a[2]}, lower[2] = {a[1], a[3]};
    warp_mma(grams[2 * m], a, upper), warp_mma(grams[2 * m + 1], a, lower);
  });
  const int lane = threadIdx.x % 32;
  if (lane / 8 == lane % 4)
    FOR_UNROLLED (int i = 0; i < 4; ++i)
      control.squares[threadIdx.x - lane + 8 * i + lane / 4] =
          lane / 4 % 2 ? grams[i][i % 2 * 2 + 1] : grams[i][i % 2 * 2];
}

// The first of the rows whose `distance` is the largest.
DEVICE int farthest_row(float distance, u64 (&by_warp)[WARPS]) {
  const u32 bits = __float_as_uint(fmaxf(distance, 0.f)), most = __reduce_max_sync(ALL_LANES, bits);
  const u32 row = __reduce_min_sync(ALL_LANES, bits == most ? own_row() : BLOCK_ROWS);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = (u64)most << 32 | ~row;
  __syncthreads();
  u64 best = 0;
  FOR_UNROLLED (int w = 0; w < WARPS; ++w) best = max(best, by_warp[w]);
  return ~(u32)best;
}

extern "C" __global__ void __launch_bounds__(BLOCK_ROWS) cluster(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) unsigned char buffers[];
  static_assert(sizeof(Control) <= CONTROL_BYTES && VOTERS <= 8);
  Control& control = *(Control*)(buffers + Q_BYTES);
  const int index = blockIdx.x / p.num_q_heads, lane = threadIdx.x % 32;
  if (p.first_block + index >= p.totals->blocks) return;
  const WorkItem& block = p.blocks[p.first_block + index];
  if (screened_tiles(block) == 0) return;
  const u32 tile = shared_address(buffers);
  if (threadIdx.x == 0) {
    barrier_init(control.landed, 1), fence_async();
    barrier_expect(control.landed, Q_BYTES);
    FOR_UNROLLED (int slab = 0; slab < SLABS; ++slab)
      copy_box(tile + slab * BLOCK_ROWS * ROW_BYTES, p.q_map, control.landed, slab * 64,
               block.token, blockIdx.x % p.num_q_heads, 0);
  }
  control.labels[threadIdx.x] = 0;
  __syncthreads();
  barrier_wait(control.landed, 0);
  write_squares(tile, control);
  write_means(tile, control, control.mean, 1);
  __syncthreads();

  float mean_square = 0.f;
  FOR_UNROLLED (int i = 0; i < HEAD_DIM / 2; i += 32) {
    const float2 pair = unpack(((const u32*)control.mean)[i + lane]);
    mean_square += pair.x * pair.x + pair.y * pair.y;
  }
  FOR_UNROLLED (int step = 1; step < 32; step *= 2)
    mean_square += __shfl_xor_sync(ALL_LANES, mean_square, step);
  const float square = control.squares[own_row()];
  float nearest = square + mean_square -
                  2 * dots_with(tile, [&](int i) { return shared_address(control.mean) + 16 * i; });
  int own_label = 0;
  FOR_ROLLED (int label = 1; label < VOTERS; ++label) {
    const int centre = farthest_row(nearest, control.farthest[label % 2]);
    const float dot = dots_with(tile, [&](int i) { return piece<BLOCK_ROWS>(tile, centre, i); });
    const float distance = square - 2 * dot + control.squares[centre];
    if (distance < nearest) nearest = distance, own_label = label;
  }
  control.labels[own_row()] = own_label;
  __syncthreads();
  const i64 first_voter = (i64)blockIdx.x * VOTERS;
  const float size = write_means(tile, control, p.voters + first_voter * HEAD_DIM, VOTERS);
  if (threadIdx.x < 4 * VOTERS && lane % 4 == 0)
    p.voter_seeds[first_voter + lane / 4] = -log2_fast(size / BLOCK_ROWS);
}
