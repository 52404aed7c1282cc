// Merges the parts of the prefill lists that `attend` has cut along the keys.
//
// A thread has 8 columns of one row. It waits for memory and little else, so the loads of AT_ONCE
// parts are on their way together.
#include "attention/backends/sm90/stored.cuh"
#include "attention/plan.cuh"

constexpr int ROW_THREADS = HEAD_DIM / 8, ROWS = 32 * WARPS / ROW_THREADS;
constexpr int PIECES = BLOCK_ROWS / ROWS;  // of a list

struct Params {
  const WorkItem* blocks;
  const int* order;
  const Cuts* cuts;
  const int* first_parts;
  const unsigned short* part_outs;
  const float* part_sums;
  unsigned short* out;
  i64 out_token_stride, out_head_stride;
  int first_block, num_q_heads;
};

DEVICE Words merged(const Params& p, int first, int end, int row, int column) {
  float top = -INF, total = 0.f, out[8] = {};
  FOR_ROLLED (; first < end; first += AT_ONCE) {
    float log_sums[AT_ONCE], best = top;
    Words values[AT_ONCE];
    FOR_UNROLLED (int i = 0; i < AT_ONCE; ++i) {
      const int own = (first + i) * BLOCK_ROWS + row;
      const bool real = first + i < end;
      values[i] = real ? *(const Words*)(p.part_outs + own * HEAD_DIM + column) : Words{};
      log_sums[i] = real ? p.part_sums[own] : -INF, best = fmaxf(best, log_sums[i]);
    }
    const float decay = exp2_fast(top - best);
    top = best, total *= decay;
    FOR_UNROLLED (float& sum : out) sum *= decay;
    FOR_UNROLLED (int i = 0; i < AT_ONCE; ++i) {
      const float share = exp2_fast(log_sums[i] - top);
      total += share;
      FOR_UNROLLED (int j = 0; j < 4; ++j) {
        const auto [x, y] = unpack(values[i].at[j]);
        out[2 * j] = fmaf(x, share, out[2 * j]), out[2 * j + 1] = fmaf(y, share, out[2 * j + 1]);
      }
    }
  }
  const float share = __frcp_rn(total);
  Words result;
  FOR_UNROLLED (int j = 0; j < 4; ++j)
    result.at[j] = pack(out[2 * j] * share, out[2 * j + 1] * share);
  return result;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, CTAS_PER_SM)
    merge_parts(const __grid_constant__ Params p) {
  FOR_ROLLED (int item = blockIdx.x; item < p.cuts->lists * PIECES; item += gridDim.x) {
    const int rank = item / PIECES, line = p.order[rank];
    const int first = p.first_parts[rank], end = p.first_parts[rank + 1];
    const int row = item % PIECES * ROWS + threadIdx.x / ROW_THREADS;
    const int column = threadIdx.x % ROW_THREADS * 8, head = line % p.num_q_heads;
    const Block block = block_of(p.blocks[p.first_block + line / p.num_q_heads]);
    if (row < block.rows)
      *(Words*)(p.out + (block.token + row) * p.out_token_stride + head * p.out_head_stride +
                column) = merged(p, first, end, row, column);
  }
}
