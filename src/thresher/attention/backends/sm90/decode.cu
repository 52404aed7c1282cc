// Decode under the `screened` rule from the exact keys: screen, list and attend in one pass.
//
// An item is one split of one request for one team. A warp reads V only after its vote on K.
#include "attention/backends/sm90/decode.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS, CTAS_PER_SM)
    decode(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) unsigned char buffers[];
  Control& control = *(Control*)(buffers + WARPS * TILE_BYTES);
  const int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const int teams = p.num_q_heads / TEAM_HEADS, items = p.totals->splits * teams;
  if (blockIdx.x >= items) return;
  Stage stage(buffers, control, warp);

  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const int team = item % teams;
    const WorkItem split = p.splits[item / teams];
    const int num_tiles = (split.kv_len + TILE_KEYS - 1) / TILE_KEYS;
    const int local = max(split.kv_len - split.rows - LOCAL_KEYS, 0) / TILE_KEYS;
    Rows rows(p, split, team);
    float seed[2] = {-INF, -INF}, floor[2];
    FOR_UNROLLED (int half = 0; half < 2; ++half) {
      floor[half] = rows.position[half] < 0
                        ? INF
                        : __log2f(threshold_of(p.thresholds, p.threshold_rows, p.num_q_heads, split,
                                               rows.head[half]));
    }

    Slot slot = slot_of(p, split, split.first_tile + warp);
    if (p.thresholds) {
      FOR_ROLLED (int i = local - 1 + warp; i < num_tiles; i += WARPS) {
        const int tile = i < local ? 0 : i;
        stage.copy(p.k_map, slot_of(p, split, tile), team);
        stage.wait();
        rows.take_logits(p, stage.buffer, tile);
        seed[0] = fmaxf(seed[0], rows.best[0]), seed[1] = fmaxf(seed[1], rows.best[1]);
      }
      FOR_UNROLLED (int half = 0; half < 2; ++half)
        control.seeds[warp][lane / 4 + 8 * half] = quad_max(seed[half]);
      __syncthreads();
      FOR_UNROLLED (int half = 0; half < 2; ++half) {
        FOR_UNROLLED (int w = 0; w < WARPS; ++w)
          seed[half] = fmaxf(seed[half], control.seeds[w][lane / 4 + 8 * half]);
        if (rows.position[half] >= 0) floor[half] += seed[half];
      }
    }

    int attended = 0;
    FOR_ROLLED (int tile = split.first_tile + warp; tile < split.end_tile; tile += WARPS) {
      stage.copy(p.k_map, slot, team);
      const Slot next = slot_of(p, split, tile + WARPS);
      stage.wait();
      rows.take_logits(p, stage.buffer, tile);
      const bool forced = tile == 0 || tile >= local;
      if (p.scores)
        FOR_UNROLLED (int half = 0; half < 2; ++half)
          if (rows.position[half] >= 0)
            atomicMax(p.scores +
                          ((i64)split.request * p.num_q_heads + rows.head[half]) * p.max_tiles +
                          tile,
                      __float_as_int(forced ? INF : exp2_fast(rows.best[half] - seed[half])));
      if (forced || __any_sync(ALL_LANES, rows.best[0] >= floor[0] || rows.best[1] >= floor[1]))
        rows.attend(p, stage, split, team, tile, slot), ++attended;
      slot = next;
    }

    if (p.counters && lane == 0)
      count_tiles(p, warp ? 0 : (keys_of(split) + p.entry_keys - 1) / p.entry_keys,
                  (warp ? 0 : split.end_tile - split.first_tile) - attended);
    rows.spill(buffers);
    finish(p, split, team, buffers, TILE_BYTES, siblings_of(split, item / teams, team, teams));
  }
}
