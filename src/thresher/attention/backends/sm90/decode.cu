// Decode under the `screened` rule from the exact keys: screen, list and attend in one pass.
//
// An item is one split of one request for one KV head. A warp reads V only after its vote on K.
#include "decode.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS_PER_SM) decode(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) unsigned char buffers[];
  Control& control = *(Control*)(buffers + WARPS * TILE_BYTES);
  const int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const int num_kv_heads = p.num_q_heads / p.group, items = *p.num_splits * num_kv_heads;
  if (blockIdx.x >= items) return;
  Stage stage(buffers, control, warp);

  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const int kv_head = item % num_kv_heads;
    const Split split = p.splits[item / num_kv_heads];
    const int num_tiles = (split.kv_len + TILE_KEYS - 1) / TILE_KEYS;
    const int local = max(split.kv_len - split.q_len - LOCAL_KEYS, 0) / TILE_KEYS;
    Rows rows(p, split, kv_head);
    float seed[2] = {-INF, -INF}, floor[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const int line = min(split.kv_len / LENGTH_STEP, p.threshold_rows - 1);
      floor[half] = rows.position[half] < 0 ? INF : p.thresholds ? __log2f(p.thresholds[line * p.num_q_heads + rows.head[half]]) : -INF;
    }

    Slot slot = slot_of(p, split, split.first_tile + warp);
    if (p.thresholds) {
      _Pragma("unroll 1") for (int i = local - 1 + warp; i < num_tiles; i += WARPS) {
        const int tile = i < local ? 0 : i;
        stage.copy(p.k, slot_of(p, split, tile), kv_head);
        stage.wait();
        rows.score(p, stage.buffer, tile);
        seed[0] = fmaxf(seed[0], rows.best[0]), seed[1] = fmaxf(seed[1], rows.best[1]);
      }
      UNROLL for (int half = 0; half < 2; ++half) control.seeds[warp][lane / 4 + 8 * half] = quad_max(seed[half]);
      __syncthreads();
      UNROLL for (int half = 0; half < 2; ++half) {
        UNROLL for (int w = 0; w < WARPS; ++w) seed[half] = fmaxf(seed[half], control.seeds[w][lane / 4 + 8 * half]);
        if (rows.position[half] >= 0) floor[half] += seed[half];
      }
    }

    int attended = 0;
    _Pragma("unroll 1") for (int tile = split.first_tile + warp; tile < split.end_tile; tile += WARPS) {
      stage.copy(p.k, slot, kv_head);
      const Slot next = slot_of(p, split, tile + WARPS);
      stage.wait();
      rows.score(p, stage.buffer, tile);
      const bool forced = tile == 0 || tile >= local;
      if (p.weights) UNROLL for (int half = 0; half < 2; ++half)
        if (rows.position[half] >= 0)
          atomicMax(p.weights + ((i64)split.request * p.num_q_heads + rows.head[half]) * p.max_tiles + tile,
                    __float_as_int(forced ? INF : exp2_fast(rows.best[half] - seed[half])));
      if (forced || __any_sync(ALL_LANES, rows.best[0] >= floor[0] || rows.best[1] >= floor[1]))
        rows.attend(p, stage, split, kv_head, tile, slot), ++attended;
      slot = next;
    }

    if (p.counters && lane == 0) count_tiles(p, warp ? 0 : split.end_tile - split.first_tile, attended);
    const int own = item / num_kv_heads - split.first_sibling;
    finish(p, split, kv_head, rows, buffers, {split.siblings, own, split.first_sibling * num_kv_heads + kv_head, num_kv_heads});
  }
}
