// One warp attends to 16 scattered keys at a time, which it loads straight into the operands of its
// products. Any order of a key's dimensions will do if queries follow it, so each load is 8 of
// them.
#pragma once
#include "attention/backends/sm90/splits.cuh"

constexpr int BATCH = 16, HALVES = TEAM_ROWS > 8 ? 2 : 1;

// A key that the screen has listed.
struct alignas(8) Pick {
  int position;
  float bias;
};

// Eight numbers of the cache, loaded past L1, which keeps the queries.
DEVICE Words load_once(const unsigned short* source) {
  Words w;
  asm volatile("ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])
               : "l"(source));
  return w;
}

DEVICE uint2 load_once(const unsigned char* source) {
  uint2 bytes;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v2.b32 {%0, %1}, [%2];"
               : "=r"(bytes.x), "=r"(bytes.y)
               : "l"(source));
  return bytes;
}

using Loaded = decltype(load_once((const Stored*)nullptr));

DEVICE const Stored* key_at(const Params& p, int page, int row, int kv_head) {
  return p.k + page * p.k_page_stride + row * p.k_row_stride + kv_head * p.k_head_stride;
}

DEVICE const Stored* value_at(const Params& p, int page, int row, int kv_head) {
  return p.v + page * p.v_page_stride + row * p.v_row_stride + kv_head * p.v_head_stride;
}

// For the softmax a thread has row lane / 4, and with HALVES = 2 the one 8 further on. The output
// is transposed, so that 8 rows take half the registers of 16.
struct Gatherer {
  const unsigned short* q[HALVES];
  int position[HALVES];  // -1 for a padding row, which then sees no key
  float top[HALVES], sum[HALVES];
  float k_scale = 1.f, v_scale = 1.f;
  // out[half][4 * m + t][i] is of row 8 * half + 2 * (lane % 4) + i % 2, and of dimension
  // 64 * m + 8 * (lane / 4) + 2 * t + i / 2.
  float out[HALVES][HEAD_DIM / 16][4] = {};

  DEVICE Gatherer(const Params& p, const WorkItem& split, int team) {
    if (FP8) {
      k_scale = p.k_scale[kv_head_of(team) * p.k_scale_stride];
      v_scale = p.v_scale[kv_head_of(team) * p.v_scale_stride];
    }
    FOR_UNROLLED (int half = 0; half < HALVES; ++half) {
      const Row row = row_of(p, split, team, threadIdx.x % 32 / 4 + 8 * half);
      q[half] = row.q, position[half] = row.position, top[half] = -INF, sum[half] = 0.f;
    }
  }

  DEVICE void attend(const Params& p, const int* pages, int kv_head, const Pick* picks) {
    const int lane = threadIdx.x % 32, quad = lane / 4, member = lane % 4;
    // The first half of the lanes find the keys, and the second the values.
    const u32 own = picks[lane % BATCH].position;
    const int page = __ldg(pages + own / page_size_of(p)), row = own % page_size_of(p);
    const u64 found =
        (u64)(lane < BATCH ? key_at(p, page, row, kv_head) : value_at(p, page, row, kv_head));
    auto found_by = [&](int finder) {
      return (const Stored*)__shfl_sync(ALL_LANES, found, finder);
    };
    Loaded keys[2][HEAD_DIM / 32], values[4][HEAD_DIM / 64];
    FOR_UNROLLED (int n = 0; n < 2; ++n) {
      const Stored* key = found_by(8 * n + quad) + 8 * member;
      FOR_UNROLLED (int j = 0; j < HEAD_DIM / 32; ++j) keys[n][j] = load_once(key + 32 * j);
    }
    FOR_UNROLLED (int i = 0; i < 4; ++i) {
      const Stored* value = found_by(BATCH + i / 2 * 8 + 2 * member + i % 2) + 8 * quad;
      FOR_UNROLLED (int m = 0; m < HEAD_DIM / 64; ++m) values[i][m] = load_once(value + 64 * m);
    }
    float logits[2][4] = {};
    FOR_UNROLLED (int j = 0; j < HEAD_DIM / 32; ++j) {
      const uint4 upper = __ldg((const uint4*)q[0] + 4 * j + member);
      const uint4 lower =
          HALVES == 2 ? __ldg((const uint4*)q[HALVES - 1] + 4 * j + member) : uint4{};
      const u32 a[8] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
      FOR_UNROLLED (int n = 0; n < 2; ++n) {
        const Words key = widen(keys[n][j]);
        warp_mma(logits[n], a, key.at), warp_mma(logits[n], a + 4, key.at + 2);
      }
    }

    FOR_UNROLLED (int i = 0; i < 4; ++i) {
      const Pick pick = picks[i / 2 * 8 + 2 * member + i % 2];
      FOR_UNROLLED (int half = 0; half < HALVES; ++half) {
        float& logit = logits[i / 2][2 * half + i % 2];
        logit = pick.position <= position[half] ? logit_of(p, logit * k_scale) + pick.bias : -INF;
      }
    }
    u32 probs[HALVES][2];
    FOR_UNROLLED (int half = 0; half < HALVES; ++half) {
      float best = top[half];
      FOR_UNROLLED (int i = 0; i < 4; ++i) best = fmaxf(best, logits[i / 2][2 * half + i % 2]);
      best = quad_max(best);
      const float base = best == -INF ? 0.f : best, decay = exp2_fast(top[half] - base);
      top[half] = best, sum[half] *= decay;
      FOR_UNROLLED (int n = 0; n < 2; ++n) {
        const float low = exp2_fast(logits[n][2 * half] - base);
        const float high = exp2_fast(logits[n][2 * half + 1] - base);
        sum[half] += low + high, probs[half][n] = pack(low, high);
      }
      if (__all_sync(ALL_LANES, decay == 1.f)) continue;
      FOR_UNROLLED (int i = 0; i < 2; ++i) {
        const float own = __shfl_sync(ALL_LANES, decay, 8 * member + 4 * i);
        FOR_UNROLLED (int n = 0; n < HEAD_DIM / 16; ++n)
          out[half][n][i] *= own, out[half][n][i + 2] *= own;
      }
    }
    FOR_UNROLLED (int n = 0; n < HEAD_DIM / 16; ++n) {
      u32 a[4];
      FOR_UNROLLED (int i = 0; i < 4; ++i)
        a[i] = __byte_perm(widen(values[i / 2 * 2][n / 4]).at[n % 4],
                           widen(values[i / 2 * 2 + 1][n / 4]).at[n % 4], i % 2 ? 0x7632 : 0x5410);
      FOR_UNROLLED (int half = 0; half < HALVES; ++half) warp_mma(out[half][n], a, probs[half]);
    }
  }

  DEVICE void spill(float* part) const {
    const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    FOR_UNROLLED (int half = 0; half < HALVES; ++half) {
      FOR_UNROLLED (int i = 0; i < 2; ++i) {
        float* line = part + (8 * half + 2 * member + i) * PART_WIDTH + 8 * quad;
        const auto& own = out[half];
        FOR_UNROLLED (int n = 0; n < HEAD_DIM / 16; n += 2)
          *(float4*)(line + n / 4 * 64 + n % 4 * 2) = {own[n][i] * v_scale, own[n][i + 2] * v_scale,
                                                       own[n + 1][i] * v_scale,
                                                       own[n + 1][i + 2] * v_scale};
      }
      const float total = quad_sum(sum[half]);
      if (member == 0)
        *(float2*)(part + (8 * half + quad) * PART_WIDTH + HEAD_DIM) = {top[half], total};
    }
  }
};
