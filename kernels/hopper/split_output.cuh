// The results of a split-K tile, which the SPLITS blocks of a cluster add up among themselves.
//
// Each block leaves its partial sums where its ring was, in rows that run as the output's do. Each
// warp of the cluster then takes some rows, and adds every block's in the order of the ranks. So
// the bits never vary, and there is neither scratch nor a second launch. A block has only one tile.
#pragma once

#include "output_run.cuh"
#include "ptx_cluster.cuh"
#include "warpgroup_accumulators.cuh"

struct SplitOutput {
  const Epilogue& epilogue;
  int consumer, output_run;

  // The cluster's barrier counts every thread, so the producer's warpgroup passes it twice too.
  __device__ static void stand_by() {
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      ptx::barrier_cluster_arrive_relaxed();
      ptx::barrier_cluster_wait();
    }
  }

  __device__ void prepare(const Block&) const {}

  template <class Tile>
  __device__ void write(const WarpgroupAccumulators& acc, const Tile& block) const {
    ptx::bar_sync<CONSUMERS * WARPGROUP_THREADS>(FIRST_ORDER_BARRIER);  // no wgmma reads the ring
    leave(acc);
    ptx::barrier_cluster_arrive();
    ptx::barrier_cluster_wait();  // all the partial sums are there
    store_in_runs<Runs, 4, 1>(output_run, epilogue, block);
  }

  // A block's shared memory ends with it, and the others may still be reading.
  __device__ void finish() const { ptx::barrier_cluster_wait(); }

 private:
  static constexpr int ROWS = PIXEL_COLUMNS ? TILE_CHANNELS : TILE_PIXELS;
  static constexpr int COLUMNS = PIXEL_COLUMNS ? TILE_PIXELS : TILE_CHANNELS;
  static constexpr int PITCH = COLUMNS + (PIXEL_COLUMNS ? 8 : 4);  // so `leave` meets every bank
  static constexpr int BLOCK_WARPS = CONSUMERS * WARPGROUP_THREADS / WARP_THREADS;
  static constexpr int WARPS = SPLITS * BLOCK_WARPS;

  static_assert(SPLITS == 1 || (!PING_PONG && ROWS * PITCH * 4 <= STAGES * STAGE_BYTES));

  __device__ static int offset_bytes(int row, int column) {
    return (row * PITCH + column) * sizeof(float);
  }

  __device__ void leave(const WarpgroupAccumulators& acc) const {
    const int first = first_channel_of(consumer) + warp_in_warpgroup() * WARP_CHANNELS;
#pragma unroll
    for (int i = 0; i < BANDS * TILE_PIXELS / 4; ++i) {
      const int half = i % 2, eighth = i / 2 % (TILE_PIXELS / 8), band = i / (TILE_PIXELS / 4);
      const int channel = first + band * BAND_CHANNELS + acc.channel(half);
      const int pixel = 8 * eighth + acc.first_pixel();
      const float2 pair = {acc.at(band, half, eighth, 0), acc.at(band, half, eighth, 1)};
      if constexpr (PIXEL_COLUMNS) {
        *reinterpret_cast<float2*>(swizzled_memory + offset_bytes(channel, pixel)) = pair;
      } else {
        *reinterpret_cast<float*>(swizzled_memory + offset_bytes(pixel, channel)) = pair.x;
        *reinterpret_cast<float*>(swizzled_memory + offset_bytes(pixel + 1, channel)) = pair.y;
      }
    }
  }

  // A thread's share of the tile.
  template <int RUN>
  struct Runs {
    // A thread has so many runs in a row, and so many in all.
    static constexpr int ROW_RUNS = (COLUMNS + WARP_THREADS * RUN - 1) / (WARP_THREADS * RUN);
    static constexpr int RUNS = (ROWS + WARPS - 1) / WARPS * ROW_RUNS;
    static constexpr int BATCH = RUN > 1 ? RUNS : ROW_RUNS;  // whose places fit the registers

    const Epilogue& epilogue;

    template <class Tile>
    __device__ void store(const Tile& block) const {
      float sums[RUNS][RUN];
      add_up(sums);
      ptx::barrier_cluster_arrive();  // for `finish`. After the stores it would wait for them
#pragma unroll
      for (int first = 0; first < RUNS; first += BATCH) {
        Place places[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) places[i] = place_of(block, first + i);
        epilogue.finish(reinterpret_cast<float (&)[BATCH][RUN]>(sums[first]), places);
      }
    }

    __device__ int row_of(int run) const {
      const int warp = ptx::cluster_ctarank() * BLOCK_WARPS + threadIdx.x / WARP_THREADS;
      return run / ROW_RUNS * WARPS + warp;
    }
    __device__ static int column_of(int run) {
      return (run % ROW_RUNS * WARP_THREADS + lane()) * RUN;
    }

    // A run that overhangs the tile repeats the last row or run, and is never stored.
    __device__ void add_up(float (&sums)[RUNS][RUN]) const {
#pragma unroll
      for (int rank = 0; rank < SPLITS; ++rank) {
        const ptx::ClusterAddress start = ptx::mapa(Stage::start(), rank);
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
          const int row = ROWS % WARPS ? min(row_of(run), ROWS - 1) : row_of(run);
          float partial[RUN];
          ptx::ld_shared_cluster(partial,
                                 start + offset_bytes(row, min(column_of(run), COLUMNS - RUN)));
#pragma unroll
          for (int e = 0; e < RUN; ++e)
            sums[run][e] = rank ? sums[run][e] + partial[e] : partial[e];
        }
      }
    }

    template <class Tile>
    __device__ Place place_of(const Tile& block, int run) const {
      const int channel = PIXEL_COLUMNS ? row_of(run) : column_of(run);
      const int pixel = PIXEL_COLUMNS ? column_of(run) : row_of(run);
      const bool exists = channel < block.channels && pixel < TILE_PIXELS;
      return block.place_of_pixel(epilogue, pixel) +
             epilogue.place_of({.channel = block.first_k + channel}, exists);
    }
  };
};
