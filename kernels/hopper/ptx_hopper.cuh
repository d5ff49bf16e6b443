// The inline assembly of Hopper's barriers and copies: one instruction a function, named for it.
#pragma once

#include "ptx.cuh"

// Encoded on the host. A kernel takes it as a __grid_constant__, so that it has an address.
struct alignas(64) TensorMap {
  char opaque[128];
};

namespace ptx {

// True in one lane of the warp.
__device__ inline bool elect_sync() {
  unsigned is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(is_elected));
  return is_elected;
}

template <int REGISTERS>
__device__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
__device__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int COUNT>
__device__ void bar_sync(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(COUNT) : "memory");
}

template <int COUNT>
__device__ void bar_arrive(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(COUNT) : "memory");
}

__device__ inline void mbarrier_init(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void mbarrier_arrive(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// The phase then also waits for copies of this many bytes.
__device__ inline void mbarrier_arrive_expect_tx(SharedAddress barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Tries until the phase of this parity is over. A new barrier has just ended one of parity 1.
__device__ inline void mbarrier_wait_parity(SharedAddress barrier, unsigned parity) {
  asm volatile(
      "{ .reg .pred is_over;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 is_over, [%0], %1;\n"
      "@!is_over bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Orders threads' loads and stores of shared memory before what TMA and wgmma do there next.
__device__ inline void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void prefetch_global_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ inline void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The loads count their bytes on `barrier`. Coordinates run from the fastest axis to the slowest.
// clang-format off
#define TMA_LOAD(AXES, MODE, COORDINATES, OFFSETS, ...)                                           \
  asm volatile("cp.async.bulk.tensor." AXES ".shared::cluster.global" MODE                        \
               ".mbarrier::complete_tx::bytes [%0], [%1, " COORDINATES "], [%2]" OFFSETS ";"      \
               ::"r"(destination), "l"(&map), "r"(barrier), __VA_ARGS__ : "memory")
// clang-format on

__device__ inline void tma_load(SharedAddress destination, const TensorMap& map, int x, int y,
                                SharedAddress barrier) {
  TMA_LOAD("2d", "", "{%3, %4}", "", "r"(x), "r"(y));
}

__device__ inline void tma_load(SharedAddress destination, const TensorMap& map, int x, int y,
                                int z, SharedAddress barrier) {
  TMA_LOAD("3d", "", "{%3, %4, %5}", "", "r"(x), "r"(y), "r"(z));
}

__device__ inline void tma_load(SharedAddress destination, const TensorMap& map, int x, int y,
                                int z, int w, SharedAddress barrier) {
  TMA_LOAD("4d", "", "{%3, %4, %5, %6}", "", "r"(x), "r"(y), "r"(z), "r"(w));
}

// One tap of consecutive windows. The first has `origin`, and the tap lies `reach` from there;
// these two come as in Position, with the slowest axis first.
template <class T>
__device__ void tma_load_im2col(SharedAddress destination, const TensorMap& map, int c, int n,
                                const T (&origin)[2], const T (&reach)[2], SharedAddress barrier) {
  TMA_LOAD("4d", ".im2col", "{%3, %4, %5, %6}", ", {%7, %8}", "r"(c), "r"(int(origin[1])),
           "r"(int(origin[0])), "r"(n), "h"(short(reach[1])), "h"(short(reach[0])));
}

template <class T>
__device__ void tma_load_im2col(SharedAddress destination, const TensorMap& map, int c, int n,
                                const T (&origin)[3], const T (&reach)[3], SharedAddress barrier) {
  TMA_LOAD("5d", ".im2col", "{%3, %4, %5, %6, %7}", ", {%8, %9, %10}", "r"(c), "r"(int(origin[2])),
           "r"(int(origin[1])), "r"(int(origin[0])), "r"(n), "h"(short(reach[2])),
           "h"(short(reach[1])), "h"(short(reach[0])));
}

// What lies outside the tensor is not written.
__device__ inline void tma_store(const TensorMap& map, int x, int y, int z, SharedAddress source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(x), "r"(y), "r"(z), "r"(source)
      : "memory");
}

__device__ inline void tma_store(const TensorMap& map, int x, int y, int z, int w,
                                 SharedAddress source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &map),
      "r"(x), "r"(y), "r"(z), "r"(w), "r"(source)
      : "memory");
}

__device__ inline void cp_async_bulk_commit_group() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until this thread's stores have read their sources.
__device__ inline void cp_async_bulk_wait_group_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// The inverse of ldmatrix_x4.
__device__ inline void stmatrix_x4(SharedAddress row, const unsigned (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// The inverse of ldmatrix_x4_trans.
__device__ inline void stmatrix_x4_trans(SharedAddress row, const unsigned (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

}  // namespace ptx
