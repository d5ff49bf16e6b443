// Fills a patch from an input of any strides. Each lane finds the source of one cell.
//
// With VECTOR_LOADS the channels are contiguous, and eight lanes then share each cell's cp.async.
// Otherwise a lane loads its own cell's channels one by one, and stores them as vectors. That
// transposes NCHW on the way, with a warp's loads along a row of the image.
#pragma once

#include "cell_grid.cuh"
#include "patch_ring.cuh"
#include "ptx_cluster.cuh"

// A group's last block of channels may be short. Zeros then fill its last step.
constexpr int TAIL_STEPS = (TAIL_CHANNELS + 2 * PLANE_CHANNELS - 1) / (2 * PLANE_CHANNELS);

// The input channels of a group that this block sums. Each split has whole blocks of them, and
// some.
struct Channels {
  int first, end;

  __device__ Channels(const Geometry& geometry) : first(0), end(geometry.group_inputs.value) {
    if constexpr (SPLITS > 1) {
      const unsigned blocks = (end + TILE_K - 1u) / TILE_K, rank = ptx::cluster_ctarank();
      first = rank * blocks / SPLITS * TILE_K;
      end = min(end, int((rank + 1) * blocks / SPLITS * TILE_K));
    }
  }
};

struct CellLoader {
  const Geometry& geometry;
  const Element* x;
  int warp, warps;  // that share the patch

  // When this returns, wgmma may read the thread's share after the next barrier.
  __device__ void load(const Patch& patch, const CellBlock& block, int channel,
                       const Position& phase) const {
    const bool is_tail = TAIL_CHANNELS > 0 && channel + TILE_K > geometry.group_inputs.value;
    const Element* first_channel = x + channel * geometry.x.channel;
    const int cells = block.grid.patch_cells;
#pragma unroll 1
    for (int first = warp * WARP_THREADS; first < cells; first += warps * WARP_THREADS) {
      const Source source = block.source_of(geometry, first + lane(), phase);
      if constexpr (VECTOR_LOADS) {
        copy(patch, first, cells, first_channel, source, is_tail ? TAIL_CHANNELS : TILE_K);
      } else if (first + lane() < cells) {
        is_tail ? gather<TAIL_CHANNELS>(patch, first + lane(), first_channel, source)
                : gather<TILE_K>(patch, first + lane(), first_channel, source);
      }
    }
    if constexpr (VECTOR_LOADS) {
      ptx::cp_async_commit_group();
      ptx::cp_async_wait_group<0>();
    }
    ptx::fence_proxy_async();
  }

 private:
  __device__ static void copy(const Patch& patch, int first, int cells, const Element* x,
                              const Source& own, int channels) {
    constexpr Index NOT_READ = 1;  // no vector starts there. An ignored source is aligned too
    constexpr int CELLS_AT_ONCE = WARP_THREADS / PLANES;
    const int plane = lane() % PLANES;
#pragma unroll
    for (int i = 0; i < WARP_THREADS; i += CELLS_AT_ONCE) {
      const int owner = i + lane() / PLANES;
      const Index offset = __shfl_sync(WHOLE_WARP, own.is_read ? own.offset : NOT_READ, owner);
      if (first + owner < cells) {
        ptx::cp_async<VECTOR_BYTES, ptx::Cache::all_levels>(
            patch.at(plane, first + owner), x + plane * PLANE_CHANNELS + (offset & ~NOT_READ),
            offset != NOT_READ && plane * PLANE_CHANNELS < channels);
      }
    }
  }

  // All loads are in flight before the first is packed, each in a register of its own.
  template <int CHANNELS>
  __device__ void gather(const Patch& patch, int cell, const Element* x,
                         const Source& source) const {
    constexpr int WORDS = (CHANNELS + 1) / 2, PLANE_WORDS = PLANE_CHANNELS / 2;
    unsigned words[PLANES * PLANE_WORDS] = {};
    if (source.is_read) {
      unsigned elements[TILE_K] = {};
      const auto* next = reinterpret_cast<const unsigned short*>(x + source.offset);
#pragma unroll
      for (int i = 0; i < CHANNELS; ++i, next += geometry.x.channel) elements[i] = *next;
#pragma unroll
      for (int i = 0; i < WORDS; ++i) {
        words[i] = __byte_perm(elements[2 * i], elements[2 * i + 1], 0x5410);
      }
    }
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) {
      const unsigned* own = words + plane * PLANE_WORDS;
      if (plane / 2 * 2 * PLANE_CHANNELS < CHANNELS) {
        ptx::st_shared_if(true, patch.at(plane, cell), {own[0], own[1], own[2], own[3]});
      }
    }
  }
};
