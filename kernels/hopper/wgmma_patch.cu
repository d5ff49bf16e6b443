// Convolution on Hopper from halo patches, through wgmma: float16 and bfloat16.
//
// wgmma.cu fetches the input from L2 once for each tap, and L2 limits it. Here a tile is a run of
// cells (cell_grid.cuh), whose inputs are loaded once with their halo, and a tap is a shift within
// that patch. Threads load it, so NCHW needs no pass of its own, and neither does a small filter in
// PyTorch's order (filter_by_steps.cuh). The price is the cells that are no output. The tensor
// cores limit large layers, and L2's delivery of the filter small ones.
//
// The kernel is persistent and warp-specialised. In the producer warpgroup one thread has TMA fill
// a ring of the filter's stages, and three warps fill a ring of patches. The two consumers halve a
// tile of 128 channels, or with PING_PONG alternate tiles of 64. Where tiles are few, the SPLITS
// blocks of a cluster divide one tile's input channels.

#include "config.cuh"
#include "dependent_launch.cuh"
#include "filter_by_steps.cuh"
#include "filter_by_taps.cuh"
#include "slab_output.cuh"
#include "split_output.cuh"

// Together these are the registers that the block starts with: 168 for each thread.
constexpr int PRODUCER_REGISTERS = VECTOR_LOADS ? 56 : 104;
constexpr int CONSUMER_REGISTERS = VECTOR_LOADS ? 224 : 200;
constexpr int CONSUMER_THREADS = CONSUMERS * WARPGROUP_THREADS;
constexpr int PATCH_WRITERS = CONSUMER_THREADS + LOADER_WARPS * WARP_THREADS;
constexpr int FIRST_PATCH_BARRIER = FIRST_STAGING_BARRIER + CONSUMERS;
constexpr int SECOND_LAP_BARRIER = FIRST_PATCH_BARRIER + 1;
static_assert(THREADS == CONSUMER_THREADS + (1 + LOADER_WARPS) * WARP_THREADS);
static_assert(BANDS == 1 && sizeof(Element) == 2 && PADDING == Padding::zeros);

struct PatchSchedule {
  Divisor channel_tiles;
  FilterRows filter_rows;
  Index tiles;                      // with each split as one
  Index tile_stages, tile_patches;  // that PING_PONG skips
  Index output_run;
};

struct Layer {
  const Geometry& geometry;
  const CellGrid& grid;
  const PatchSchedule& schedule;
  Channels channels;

  __device__ CellBlock block(Index tile) const {
    return {Block(geometry, schedule.channel_tiles, as_unsigned(tile) / SPLITS), grid};
  }

  __device__ auto filter() const {
    if constexpr (TAPS_FASTEST) {
      return FilterBySteps{grid, channels};
    } else {
      return FilterByTaps{geometry, grid, schedule.filter_rows, channels};
    }
  }
};

__device__ void load_filters(const Layer& layer, const TensorMap& w) {
  Stage stage;
  for (Index tile = blockIdx.x; tile < layer.schedule.tiles; tile += gridDim.x) {
    layer.filter().load(w, layer.block(tile).first_k, stage);
  }
}

// The consumers load the first patch. Its mbarrier orders their stores before those of the second
// lap, but only through one lane of each warp, which compute-sanitizer's racecheck does not follow.
__device__ void load_patches(const Layer& layer, const CellLoader& loader) {
  Patch patch;
  int begun = 0;  // counted up to the second lap
  for (Index tile = blockIdx.x; tile < layer.schedule.tiles; tile += gridDim.x) {
    const CellBlock block = layer.block(tile);
#pragma unroll 1
    for (int channel = layer.channels.first; channel < layer.channels.end; channel += TILE_K) {
      Position phase = {};
#pragma unroll 1
      do {
        if (begun == PATCHES) ptx::bar_sync<PATCH_WRITERS>(SECOND_LAP_BARRIER);
        patch.claim();
        if (begun > 0) loader.load(patch, block, channel, phase);
        begun += begun <= PATCHES;
        patch.hand_over();
        patch.advance();
      } while (layer.grid.advance(phase));
    }
  }
  if (begun <= PATCHES) ptx::bar_sync<PATCH_WRITERS>(SECOND_LAP_BARRIER);
}

template <class Output>
__device__ void consume(const Layer& layer, const Epilogue& epilogue, int consumer) {
  const PatchSchedule& schedule = layer.schedule;
  const Output output{epilogue, consumer, int(schedule.output_run)};
  const int order = consumer / TILE_CONSUMERS;  // of its first tile; 0 if cooperative
  Stage stage;
  Patch patch;
  stage.advance(order * schedule.tile_stages);
  patch.advance(order * schedule.tile_patches);
  for (Index tile = blockIdx.x + order * gridDim.x; tile < schedule.tiles;
       tile += (PING_PONG ? 2 : 1) * gridDim.x) {
    const CellBlock block = layer.block(tile);
    WarpgroupAccumulators acc;
    if constexpr (HAS_BIAS) acc.load_biases(epilogue, block, consumer);
    output.prepare(block);

    // A parity tells only one lap from the next, so a consumer waits until the rings reach it.
    if (PING_PONG && tile >= gridDim.x) {
      ptx::bar_sync<CONSUMER_THREADS>(FIRST_ORDER_BARRIER + order);
    }
    layer.filter().multiply(acc, stage, patch, consumer, [&] {
      if (PING_PONG && tile + gridDim.x < schedule.tiles) {
        ptx::bar_arrive<CONSUMER_THREADS>(FIRST_ORDER_BARRIER + 1 - order);
      }
    });
    if (PING_PONG) stage.advance(schedule.tile_stages), patch.advance(schedule.tile_patches);

    if (HAS_BIAS && layer.channels.first == 0) acc.add_biases();
    output.write(acc, block);
    if (SPLITS > 1) break;
  }
  output.finish();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) CLUSTER_DIMS
    KERNEL_NAME(const __grid_constant__ TensorMap w_map, const Element* x, const Bias* bias,
                const Element* residual, Element* y, const Geometry geometry, const CellGrid grid,
                const PatchSchedule schedule) {
  await_previous_launch();
  constexpr int CONSUMER_WARPS = CONSUMER_THREADS / WARP_THREADS;
  // The shuffle tells the compiler that a warp agrees on it, and on every address made from it.
  const int warp = __shfl_sync(WHOLE_WARP, warp_in_block(), 0);
  const Layer layer{geometry, grid, schedule, Channels(geometry)};
  if (threadIdx.x == 0) {
    ptx::prefetch_tensormap(w_map);
    Patch::initialise_all();
    Stage::initialise_all();
  }
  __syncthreads();  // the mbarriers are ready

  if (warp >= CONSUMER_WARPS) {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (warp < CONSUMER_WARPS + LOADER_WARPS) {
      load_patches(layer, {geometry, x, warp - CONSUMER_WARPS, LOADER_WARPS});
    } else if (ptx::elect_sync()) {
      load_filters(layer, w_map);
    }
    if constexpr (SPLITS > 1) {
      __syncwarp();
      SplitOutput::stand_by();
    }
  } else {
    ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    // They would only wait for the block's first patch, and their warps load it sooner.
    CellLoader{geometry, x, warp, CONSUMER_WARPS}.load(Patch(), layer.block(blockIdx.x),
                                                       layer.channels.first, {});
    ptx::bar_arrive<PATCH_WRITERS>(SECOND_LAP_BARRIER);
    ptx::bar_sync<CONSUMER_THREADS>(FIRST_PATCH_BARRIER);  // that patch is whole
    const int consumer = warp / (CONSUMER_WARPS / CONSUMERS);
    if constexpr (SPLITS > 1) {
      consume<SplitOutput>(layer, {geometry, bias, residual, y}, consumer);
    } else {
      consume<SlabOutput>(layer, {geometry, bias, residual, y}, consumer);
    }
  }
}
