// A warpgroup's results, for an output and a residual that tensor maps describe.
//
// TMA writes one slab out while the warpgroup fills the next, with one barrier for each. TMA also
// brings the residual: the first slabs during the main loop, and each later one as soon as a buffer
// is free. The maps' axes are (channel of the group, group, pixel), or with PIXEL_COLUMNS (pixel of
// the plane, channel of the group, group, image). So TMA clips what overhangs any of those.
#pragma once

#include "plane_panels.cuh"
#include "slab.cuh"

class TmaOutput {
 public:
  __device__ TmaOutput(const TensorMap& y, const TensorMap& residual, const Geometry& geometry,
                       const PlanePanels& planes, int consumer)
      : y(y), residual(residual), geometry(geometry), planes(planes), consumer(consumer) {
    if constexpr (HAS_RESIDUAL) {
      if (is_copying()) {
        ptx::prefetch_tensormap(residual);
#pragma unroll
        for (int buffer = 0; buffer < STAGING_BUFFERS; ++buffer) {
          ptx::mbarrier_init(arrival_of(slab(buffer)), 1);
        }
        ptx::fence_proxy_async();  // TMA counts its bytes on them
      }
      slab(0).synchronise();  // the mbarriers are ready
    }
  }

  __device__ void prepare(const Block& block) const {
    if (HAS_RESIDUAL && is_copying()) {
      ptx::cp_async_bulk_wait_group_read();
#pragma unroll
      for (int number = 0; number < min(STAGING_BUFFERS, Slab::COUNT); ++number) {
        load_residual(block, slab(number));
      }
    }
  }

  __device__ void write(const WarpgroupAccumulators& acc, const Block& block) {
    if constexpr (!HAS_RESIDUAL && (Slab::COUNT - 1) % STAGING_BUFFERS == 0) {
      finish();
      slab(0).synchronise();  // the last tile's last store has read the first buffer
    }
#pragma unroll UNROLLED_SLABS
    for (int number = 0; number < Slab::COUNT; ++number) {
      const Slab own = slab(number);
      if constexpr (HAS_RESIDUAL) {
        ptx::mbarrier_wait_parity(arrival_of(own), parities >> own.buffer() & 1);
        parities ^= 1 << own.buffer();
      }
      own.fill(acc);
      ptx::fence_proxy_async();
      finish();
      own.synchronise();  // all four warps have filled this slab, and the one before has left
      if (is_copying()) {
        store(block, own);
        const int next = number - 1 + STAGING_BUFFERS;
        if (HAS_RESIDUAL && number > 0 && next < Slab::COUNT) load_residual(block, slab(next));
      }
    }
  }

  // Also before the block ends, which frees its shared memory.
  __device__ void finish() const {
    if (is_copying()) ptx::cp_async_bulk_wait_group_read();
  }

 private:
  static_assert(!TMA_STORES || TILE_PIXELS % STORE_PIXELS == 0);
  static_assert(!TMA_STORES || TILE_CHANNELS % BAND_CHANNELS == 0);
  static_assert(STAGING_BUFFERS >= 2 && CONSUMERS * STAGING_BUFFERS <= OUTPUT_MBARRIERS);

  static constexpr int PANELS = BAND_CHANNELS / Slab::LINE_ELEMENTS;
  // In straight code ptxas starts on the activations of all slabs at once, and long ones spill.
  static constexpr int UNROLLED_SLABS =
      ACTIVATION == Activation::gelu || ACTIVATION == Activation::silu ? 1 : Slab::COUNT;

  const TensorMap &y, &residual;
  const Geometry& geometry;
  const PlanePanels& planes;
  int consumer;
  unsigned parities = 0;  // a bit for each buffer's mbarrier

  __device__ static bool is_copying() { return threadIdx.x % WARPGROUP_THREADS == 0; }

  __device__ Slab slab(int number) const { return {consumer, number}; }

  // The mbarrier of the slab's residual. These end the block's shared memory.
  __device__ ptx::SharedAddress arrival_of(const Slab& slab) const {
    const int from_end = 1 + consumer * STAGING_BUFFERS + slab.buffer();
    return __cvta_generic_to_shared(swizzled_memory + SHARED_BYTES - from_end * MBARRIER_BYTES);
  }

  // Of a panel: its address, and where it lies in the output.
  struct Panel {
    ptx::SharedAddress address;
    int channel, group, pixel, image;
  };

  __device__ Panel panel_of(const Block& block, const Slab& slab, int number) const {
    const int first_in_group = block.first_k - block.group * geometry.group_outputs.value;
    const Index pixel = block.first_pixel + slab.first_pixel();
    return {
        ptx::SharedAddress(__cvta_generic_to_shared(slab.memory() + number * Slab::PANEL_BYTES)),
        first_in_group + slab.first_channel() + number * Slab::LINE_ELEMENTS, int(block.group),
        PIXEL_COLUMNS ? planes.at(pixel).pixel : int(pixel), planes.at(pixel).image};
  }

  // A slab's residual has arrived before its results leave, so `residual` may be `y`.
  __device__ void load_residual(const Block& block, const Slab& slab) const {
    ptx::mbarrier_arrive_expect_tx(arrival_of(slab), PANELS * Slab::PANEL_BYTES);
#pragma unroll
    for (int number = 0; number < PANELS; ++number) {
      const auto [address, channel, group, pixel, image] = panel_of(block, slab, number);
      if constexpr (PIXEL_COLUMNS) {
        ptx::tma_load(address, residual, pixel, channel, group, image, arrival_of(slab));
      } else {
        ptx::tma_load(address, residual, channel, group, pixel, arrival_of(slab));
      }
    }
  }

  __device__ void store(const Block& block, const Slab& slab) const {
#pragma unroll
    for (int number = 0; number < PANELS; ++number) {
      const auto [address, channel, group, pixel, image] = panel_of(block, slab, number);
      if constexpr (PIXEL_COLUMNS) {
        ptx::tma_store(y, pixel, channel, group, image, address);
      } else {
        ptx::tma_store(y, channel, group, pixel, address);
      }
    }
    ptx::cp_async_bulk_commit_group();
  }
};
