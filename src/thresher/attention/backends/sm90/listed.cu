// Decode over the tiles that a screen has listed.
//
// One head may list a hundred times what another does. So the lists of all requests and teams
// are laid end to end, and each CTA takes an equal stretch.
#include "attention/backends/sm90/decode.cuh"

// A list costs as much to start and finish as so many tiles, and is laid out after so wide a gap.
constexpr int START_TILES = 8;

// Finds the n-th listed tile, for n that never falls. Lane i knows 32 tiles of a window of 1024.
struct Finder {
  const unsigned char* listed;
  int num_tiles, window = -1024, total = 0,
                 through = 0;  // listed up to the window's end, and the lane's
  u32 bits = 0;

  DEVICE int tile(int n) {
    const int lane = threadIdx.x % 32;
    while (n >= total) {
      window += 1024;
      unsigned char flags[32];
      FOR_UNROLLED (int i = 0; i < 32; ++i)
        flags[i] = window + 32 * i + lane < num_tiles ? listed[window + 32 * i + lane] : 0;
      FOR_UNROLLED (int i = 0; i < 32; ++i) {
        const u32 word = __ballot_sync(ALL_LANES, flags[i]);
        total += __popc(word);
        if (lane == i) bits = word, through = total;
      }
    }
    const int owner = __ffs(__ballot_sync(ALL_LANES, through > n)) - 1;
    const u32 word = __shfl_sync(ALL_LANES, bits, owner);
    const int left = __shfl_sync(ALL_LANES, through, owner) - n;
    return window + 32 * owner + 31 - __clz(__ballot_sync(ALL_LANES, __popc(word >> lane) == left));
  }
};

// Attends to a list's entries from `first` to `end`.
DEVICE void attend_to(const Params& p, Stage& stage, Rows& rows, const WorkItem& split, int team,
                      int first, int end) {
  const i64 line = (i64)split.request * (p.num_q_heads / TEAM_HEADS) + team;
  Finder finder = {p.listed + line * p.max_tiles, (split.kv_len + TILE_KEYS - 1) / TILE_KEYS};
  int tile = -1;
  Slot slot;
  // Each turn looks up a tile while the previous one's keys arrive.
  FOR_ROLLED (int n = first + __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); n < end || tile >= 0;
              n += WARPS) {
    if (tile >= 0) stage.copy(p.k_map, slot, team);
    const int next_tile = n < end ? finder.tile(n) : -1;
    const Slot next = slot_of(p, split, next_tile);
    if (tile >= 0) {
      stage.wait();
      rows.take_logits(p, stage.buffer, tile);
      rows.attend(p, stage, split, team, tile, slot);
    }
    tile = next_tile, slot = next;
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, CTAS_PER_SM)
    listed(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) unsigned char buffers[];
  const int lane = threadIdx.x % 32, teams = p.num_q_heads / TEAM_HEADS,
            items = p.totals->splits * teams;
  if (!items) return;
  Stage stage(buffers, *(Control*)(buffers + WARPS * TILE_BYTES),
              __shfl_sync(ALL_LANES, threadIdx.x / 32, 0));
  auto width_of = [&](int item) {
    const int count = item < items ? __ldg(p.listed_counts + item) : 0;
    return count ? count + START_TILES : 0;
  };
  int total = 0;
  FOR_UNROLLED_BY_16 (int item = lane; item < items; item += 32) total += width_of(item);
  const int share = max((__reduce_add_sync(ALL_LANES, total) + gridDim.x - 1) / gridDim.x, WARPS);
  const int begin = blockIdx.x * share, end = begin + share;

  FOR_ROLLED (int base = 0, offset = 0; base < items && offset < end; base += 32) {
    const int width = width_of(base + lane);
    int stop = offset + width;
    offset += __reduce_add_sync(ALL_LANES, width);
    if (offset <= begin) continue;
    for (int step = 1, sum = width; step < 32; step *= 2) {
      const int before = __shfl_up_sync(ALL_LANES, sum, step);
      if (lane >= step) sum += before, stop += before;
    }
    const int start = stop - width + START_TILES;
    FOR_ROLLED (u32 met = __ballot_sync(ALL_LANES, width && start < end && stop > begin); met;
                met &= met - 1) {
      const int owner = __ffs(met) - 1, team = (base + owner) % teams;
      const int from = __shfl_sync(ALL_LANES, start, owner),
                to = __shfl_sync(ALL_LANES, stop, owner);
      const WorkItem split = p.splits[(base + owner) / teams];
      Rows rows(p, split, team);
      attend_to(p, stage, rows, split, team, max(begin, from) - from, min(end, to) - from);
      const int tiles = (split.kv_len + TILE_KEYS - 1) / TILE_KEYS;
      if (p.counters && threadIdx.x == 0 && from >= begin)
        count_tiles(p, tiles, tiles - (to - from));
      // CTAs and lists both rise along the way, so their sum names a slot that no other pair has.
      const int first_cta = from / share, list = split.request * teams + team;
      rows.spill(buffers);
      finish(p, split, team, buffers, TILE_BYTES,
             {(to - 1) / share - first_cta + 1, (int)blockIdx.x - first_cta, list + first_cta, 1});
    }
  }
}
