// A block's shared memory: a ring of stages, a staging area for each consumer, and mbarriers.
//
// A stage holds one tap of a block of channels, as lines of 128 bytes in TMA's 128-byte swizzle:
// TILE_CHANNELS lines of the filter, then TILE_PIXELS of the input. In wgmma_patch.cu it holds only
// a part of the filter.
#pragma once

#include "config.cuh"
#include "ptx_hopper.cuh"
#include "ring_place.cuh"
#include "warp.cuh"

constexpr int WARPGROUP_THREADS = 4 * WARP_THREADS;
constexpr int CONSUMERS = THREADS / WARPGROUP_THREADS - 1;  // warpgroups
constexpr int TILE_CONSUMERS = PING_PONG ? 1 : CONSUMERS;   // that share a tile

constexpr int LINE_BYTES = 128;
constexpr int SWIZZLE_BYTES = 8 * LINE_BYTES;  // after which the pattern repeats
constexpr int TILE_K = LINE_BYTES / sizeof(Element);
constexpr int FILTER_BYTES = TILE_CHANNELS * LINE_BYTES;
constexpr int MBARRIER_BYTES = 8;
constexpr int OUTPUT_MBARRIERS = 4 * CONSUMERS;  // the last, for tma_output.cuh
constexpr int MBARRIERS_OFFSET = STAGES * STAGE_BYTES + CONSUMERS * STAGING_BYTES;
constexpr int STAGE_RING_END = MBARRIERS_OFFSET + 2 * STAGES * MBARRIER_BYTES;

static_assert(FILTER_BYTES % SWIZZLE_BYTES == 0 && STAGE_BYTES % SWIZZLE_BYTES == 0);
static_assert(STAGING_BYTES % SWIZZLE_BYTES == 0);
static_assert(STAGE_RING_END + OUTPUT_MBARRIERS * MBARRIER_BYTES <= SHARED_BYTES);

extern __shared__ __align__(1024) char swizzled_memory[];

__device__ inline char* staging_of(int consumer) {
  return swizzled_memory + STAGES * STAGE_BYTES + consumer * STAGING_BYTES;
}

// Named barriers, one for each consumer. Number 0 is that of __syncthreads.
constexpr int FIRST_ORDER_BARRIER = 1;
constexpr int FIRST_STAGING_BARRIER = FIRST_ORDER_BARRIER + CONSUMERS;

// A place in the ring. The producer and each consumer keep their own.
struct Stage : RingPlace<STAGES> {
  // By one thread, before a barrier of the whole block.
  __device__ static void initialise_all() {
    constexpr int READING_WARPS = TILE_CONSUMERS * WARPGROUP_THREADS / WARP_THREADS;
#pragma unroll
    for (int index = 0; index < STAGES; ++index) {
      ptx::mbarrier_init(Stage{{index}}.full(), 1);
      ptx::mbarrier_init(Stage{{index}}.empty(), READING_WARPS);
    }
    ptx::fence_proxy_async();  // TMA counts its bytes on them
  }

  __device__ ptx::SharedAddress filter() const { return start() + index * STAGE_BYTES; }
  __device__ ptx::SharedAddress input() const { return filter() + FILTER_BYTES; }
  __device__ ptx::SharedAddress full() const {
    return start() + MBARRIERS_OFFSET + index * MBARRIER_BYTES;
  }
  __device__ ptx::SharedAddress empty() const { return full() + STAGES * MBARRIER_BYTES; }

  // The producer waits for the last lap's readers, and announces the copies that come next.
  __device__ void claim() const {
    ptx::mbarrier_wait_parity(empty(), lap_parity ^ 1);
    ptx::mbarrier_arrive_expect_tx(full(), STAGE_BYTES);
  }

  __device__ void await_copies() const { ptx::mbarrier_wait_parity(full(), lap_parity); }

  // By each warp that shares the tile, once its wgmma have read the stage.
  __device__ void release() const {
    if (ptx::elect_sync()) ptx::mbarrier_arrive(empty());
  }

  __device__ static ptx::SharedAddress start() { return __cvta_generic_to_shared(swizzled_memory); }
};
