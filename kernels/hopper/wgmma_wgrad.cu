// The weight gradient on Hopper, through TMA and wgmma: float16 and bfloat16.
//
// GEMM K runs over the pixels, so channels-last operands are both mn-major. A stage holds 64 pixels
// as panels of 64 channels: those of grad_y are the GEMM's rows, and those of x, each under one
// tap, its columns. The ring, the accumulators and the outputs are wgmma.cu's, whose "filter" is
// here grad_y and whose "pixels" are the columns. TMA gives zeros in the padding and past the last
// pixel. With PLANAR the filter has one tap and both operands are planes of pixels (NCHW), whose
// panels are k-major.
//
// Gradients are small and their sums long, so a block has a single tile, and a share of its GEMM K.
// SPLITS blocks of a cluster add their shares up among themselves, and gridDim.y such sums go to
// scratch for wgrad_reduce.cu. What an SM can take in limits it.

#include "block.cuh"
#include "config.cuh"
#include "dependent_launch.cuh"
#include "plane_panels.cuh"
#include "slab_output.cuh"
#include "split_output.cuh"
#include "stage_ring.cuh"
#include "warpgroup_accumulators.cuh"

// Two consumers share with the producer what the block starts with: 168 registers for each thread.
constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;

constexpr int PANEL_CHANNELS = BAND_CHANNELS, PANEL_BYTES = TILE_K * LINE_BYTES;
constexpr int X_PANELS = TILE_PIXELS / PANEL_CHANNELS, GRAD_PANELS = TILE_CHANNELS / PANEL_CHANNELS;
constexpr auto MAJOR = PLANAR ? ptx::Major::k : ptx::Major::mn;
static_assert(sizeof(Element) == 2 && TILE_PIXELS % PANEL_CHANNELS == 0 && !PING_PONG);
static_assert(CONSUMERS <= 2);

// A group's panels of x are numbered by their block of channels, and then by their tap.
struct Schedule {
  Divisor channel_tiles, column_tiles, taps;
  PlanePanels planes;
  Index panels;
  Index split_k_iterations, longer_splits;  // the first so many have one more
  Index split_stride;                       // in scratch
};

// As a Block is to the outputs. `geometry.y` has the strides of their (c, k, r, s).
struct Tile {
  const Geometry& geometry;
  const Schedule& schedule;
  Index first_panel, group, first_k;
  int channels;

  __device__ Tile(const Geometry& geometry, const Schedule& schedule)
      : geometry(geometry), schedule(schedule) {
    Index number = blockIdx.x / SPLITS;
    const Index first_in_group = schedule.channel_tiles.peel(number) * TILE_CHANNELS;
    first_panel = schedule.column_tiles.peel(number) * X_PANELS;
    group = number;
    first_k = group * geometry.group_outputs.value + first_in_group;
    channels = min(geometry.group_outputs.value - first_in_group, Index(TILE_CHANNELS));
  }

  // (0, c, r, s) of the first column.
  __device__ Position term_of(Index panel) const {
    Position term = geometry.tap_at(schedule.taps.peel(panel));
    term.channel = panel * PANEL_CHANNELS;
    return term;
  }

  __device__ Place place_of_pixel(const Epilogue& epilogue, unsigned column) const {
    Position at = term_of(first_panel + column / PANEL_CHANNELS);
    at.outer = at.channel + column % PANEL_CHANNELS;
    at.channel = 0;
    return epilogue.place_of(at, at.outer < geometry.group_inputs.value);
  }
};

// This block's k-iterations. Every split has some.
struct Share {
  Index first, count;

  __device__ Share(const Schedule& schedule) {
    const Index split = blockIdx.y * SPLITS + blockIdx.x % SPLITS;
    first = split * schedule.split_k_iterations + min(split, schedule.longer_splits);
    count = schedule.split_k_iterations + (split < schedule.longer_splits);
  }
};

// Of the 64 pixels from `pixel` on, whose first window starts at `origin`.
template <bool WINDOWS>
__device__ void load_panel(ptx::SharedAddress panel, const TensorMap& map,
                           const PlanePanels& planes, Index pixel, const Position& origin,
                           const Position& reach, const Stage& stage) {
  if constexpr (PLANAR) {
    ptx::tma_load(panel, map, planes.at(pixel).pixel, reach.channel, planes.at(pixel).image,
                  stage.full());
  } else if constexpr (WINDOWS) {
    ptx::tma_load_im2col(panel, map, reach.channel, origin.outer, origin.spatial, reach.spatial,
                         stage.full());
  } else {
    ptx::tma_load(panel, map, reach.channel, pixel, stage.full());
  }
}

// Panels past the last repeat it. Their sums are never stored.
__device__ void produce(const TensorMap& x, const TensorMap& grad_y, const Tile& tile) {
  const Geometry& geometry = tile.geometry;
  const PlanePanels& planes = tile.schedule.planes;
  Position reaches[X_PANELS];
#pragma unroll
  for (int i = 0; i < X_PANELS; ++i) {
    reaches[i] = geometry.reach(tile.term_of(min(tile.first_panel + i, tile.schedule.panels - 1)));
    reaches[i].channel += tile.group * geometry.group_inputs.value;
  }
  const Share share(tile.schedule);
  Stage stage;
#pragma unroll 1
  for (Index done = 0; done < share.count; ++done, stage.advance()) {
    const Index pixel = (share.first + done) * TILE_K;
    const Position output = geometry.pixel_at(pixel), origin = geometry.origin(output, 0);
    stage.claim();
#pragma unroll
    for (int i = 0; i < X_PANELS; ++i) {
      load_panel<X_IM2COL>(stage.input() + i * PANEL_BYTES, x, planes, pixel, origin, reaches[i],
                           stage);
    }
#pragma unroll
    for (int i = 0; i < GRAD_PANELS; ++i) {
      // A tiled copy may lie wholly past the last channel, and then costs nothing.
      const int panel = GRAD_IM2COL ? min(i, (tile.channels - 1) / PANEL_CHANNELS) : i;
      const Position k = {.channel = tile.first_k + panel * PANEL_CHANNELS};
      load_panel<GRAD_IM2COL>(stage.filter() + i * PANEL_BYTES, grad_y, planes, pixel, output, k,
                              stage);
    }
  }
}

// Each k-iteration starts its wgmma before it waits for those of the last, and then frees their
// stage.
template <class Output>
__device__ void consume(const Output& output, const Tile& tile, int consumer) {
  const Share share(tile.schedule);
  WarpgroupAccumulators acc;
  Stage stage, last;
#pragma unroll 1
  for (Index done = 0; done < share.count; ++done, stage.advance()) {
    stage.await_copies();
    acc.multiply<STEPS, MAJOR, MAJOR>(stage, consumer, done == 0);
    ptx::wgmma_wait_group<1>();
    if (done > 0) last.release();
    last = stage;
  }
  acc.await_all();
  last.release();
  output.write(acc, tile);
  output.finish();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) CLUSTER_DIMS
    KERNEL_NAME(const __grid_constant__ TensorMap x_map,
                const __grid_constant__ TensorMap grad_y_map, OutputElement* destination,
                const Geometry geometry, const Schedule schedule) {
  await_previous_launch();
  // The shuffle tells the compiler that a warp agrees on it, and on every address made from it.
  const int warpgroup = __shfl_sync(WHOLE_WARP, threadIdx.x / WARPGROUP_THREADS, 0);
  if (threadIdx.x == 0) {
    ptx::prefetch_tensormap(x_map);
    ptx::prefetch_tensormap(grad_y_map);
    Stage::initialise_all();
  }
  __syncthreads();  // the mbarriers are ready

  const Tile tile(geometry, schedule);
  if (warpgroup == CONSUMERS) {
    if constexpr (CONSUMERS > 1) ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    const bool is_first_warp = __shfl_sync(WHOLE_WARP, warp_in_warpgroup(), 0) == 0;
    if (is_first_warp && ptx::elect_sync()) produce(x_map, grad_y_map, tile);
    if constexpr (SPLITS > 1) {
      __syncwarp();
      SplitOutput::stand_by();
    }
  } else {
    if constexpr (CONSUMERS > 1) ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    const Epilogue epilogue{geometry, nullptr, nullptr,
                            destination + blockIdx.y * schedule.split_stride};
    if constexpr (SPLITS > 1) {
      consume(SplitOutput{epilogue, warpgroup, OUTPUT_RUN}, tile, warpgroup);
    } else {
      consume(SlabOutput{epilogue, warpgroup, OUTPUT_RUN}, tile, warpgroup);
    }
  }
}
