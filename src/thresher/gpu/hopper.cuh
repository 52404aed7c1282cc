// Hopper's barriers, bulk copies and warpgroup matrix products, as inline PTX.
#pragma once
#include "gpu/common.cuh"

constexpr float LOG2_E = 1.44269504f;
// Shared-memory operands are stored as slabs of 64 columns: rows of 128 bytes, swizzled.
constexpr int ROW_BYTES = 128;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

DEVICE void barrier_init(u64& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(arrivals));
}

DEVICE void barrier_arrive(u64& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

DEVICE void barrier_expect(u64& barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
      "r"(bytes)
      : "memory");
}

DEVICE void barrier_wait(u64& barrier, int parity) {
  asm volatile(
      "{\n.reg .pred done;\nAGAIN:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra AGAIN;\n}" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
}

DEVICE void warpgroup_sync(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}
// Orders ordinary shared-memory accesses before later ones by the copy engine or tensor cores.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A ring of buffers that some warps fill and others drain. `turn` counts buffers since launch.
template <int STAGES>
struct Ring {
  u64 full[STAGES], empty[STAGES];

  DEVICE void init(int readers, int writers = 1) {
    for (int i = 0; i < STAGES; ++i)
      barrier_init(full[i], writers), barrier_init(empty[i], readers);
  }
  DEVICE void wait_empty(u32 turn) { barrier_wait(empty[turn % STAGES], (turn / STAGES & 1) ^ 1); }
  DEVICE void wait_full(u32 turn) { barrier_wait(full[turn % STAGES], turn / STAGES & 1); }
  DEVICE void release(u32 turn) {
    if (threadIdx.x % 32 == 0) barrier_arrive(empty[turn % STAGES]);
  }
};

// Copies a box of a [page, head, row, column] tensor. What lies outside it arrives as zeros.
DEVICE void copy_box(u32 target, const TensorMap& map, u64& barrier, int column, int row, int head,
                     int page) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(target),
      "l"(&map), "r"(shared_address(&barrier)), "r"(column), "r"(row), "r"(head), "r"(page)
      : "memory");
}

// Copies a run of bytes. Its ends lie on multiples of 16.
DEVICE void copy_bytes(u32 target, const void* source, int bytes, u64& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// Starts to copy 16 bytes, past L1.
DEVICE void copy_chunk(u32 target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

// The same for 8 bytes, which cannot go past L1.
DEVICE void copy_half_chunk(u32 target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(target), "l"(source) : "memory");
}

// Closes a group of the chunks that this thread has started to copy.
DEVICE void commit_chunks() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_chunks() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// The barrier's phase then also waits for the chunks that this thread has started to copy.
DEVICE void barrier_await_chunks(u64& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

// The 16-byte piece `chunk` of a row in a swizzled tile of ROWS rows.
template <int ROWS>
DEVICE u32 piece(u32 tile, int row, int chunk) {
  return tile + (chunk / 8 * ROWS + row) * ROW_BYTES + (chunk % 8 ^ row % 8) * 16;
}

#define LOAD_MATRICES(mode, b, address)                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])                        \
               : "r"(address)                                                          \
               : "memory")

// Describes a swizzled operand. `slab_bytes` matters only when its columns span several slabs.
DEVICE u64 operand(u32 address, int slab_bytes = 16) {
  return (u64)(address >> 4 | (u32)slab_bytes >> 4 << 16) | (u64)(1024 >> 4 | 1u << 30) << 32;
}

// What to add to an operand of `rows` rows to reach its columns 16 * step and on.
DEVICE constexpr u64 column_step(int step, int rows) {
  return (step / 4 * rows * ROW_BYTES + step % 4 * 32) >> 4;
}

DEVICE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of an accumulator across the asynchronous product.
template <int N>
DEVICE void pin(float (&values)[N]) {
  FOR_UNROLLED (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

#define ACC16(d, i) ACC4(d, i), ACC4(d, i + 4), ACC4(d, i + 8), ACC4(d, i + 12)
#define ACC32(d, i) ACC16(d, i), ACC16(d, i + 16)
#define LOW32                                                                                      \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25," \
  "%26,%27,%28,%29,%30,%31"
#define HIGH32                                                                                    \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%" \
  "55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA(n, add)                                                                      \
  "{\n.reg .pred add;\nsetp.ne.b32 add, " add ", 0;\nwgmma.mma_async.sync.aligned.m64n" #n \
  "k16.f32." DTYPE "." DTYPE

// d[64, N] (+)= a[64, 16] b[N, 16]^T, with both operands in shared memory.
template <int N>
DEVICE void mma(float* d, u64 a, u64 b, int add) {
  if constexpr (N == 64)
    asm volatile(WGMMA(64, "%34") " {" LOW32 "}, %32, %33, add, 1, 1, 0, 0;\n}"
                 : ACC32(d, 0)
                 : "l"(a), "l"(b), "r"(add));
  else
    asm volatile(WGMMA(128, "%66") " {" LOW32 "," HIGH32 "}, %64, %65, add, 1, 1, 0, 0;\n}"
                 : ACC32(d, 0), ACC32(d, 32)
                 : "l"(a), "l"(b), "r"(add));
}

// The same with a in registers. Under TRANSPOSE, b is stored as [16, N].
template <int N, int TRANSPOSE>
DEVICE void mma(float* d, const u32* a, u64 b, int add) {
  if constexpr (N == 64)
    asm volatile(WGMMA(64, "%37") " {" LOW32 "}, {%32,%33,%34,%35}, %36, add, 1, 1, %38;\n}"
                 : ACC32(d, 0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(TRANSPOSE));
  else
    asm volatile(WGMMA(128, "%69") " {" LOW32 "," HIGH32
                                   "}, {%64,%65,%66,%67}, %68, add, 1, 1, %70;\n}"
                 : ACC32(d, 0), ACC32(d, 32)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(TRANSPOSE));
}

// d[64, 64] (+)= a[64, 32] b[64, 32]^T in e4m3, with a in registers.
DEVICE void mma_e4m3(float* d, const u32* a, u64 b, int add) {
  asm volatile(
      "{\n.reg .pred add;\nsetp.ne.b32 add, %37, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {" LOW32
      "}, {%32,%33,%34,%35}, %36, add, 1, 1;\n}"
      : ACC32(d, 0)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));
}
