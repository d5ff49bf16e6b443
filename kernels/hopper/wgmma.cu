// Implicit GEMM on Hopper, through TMA and wgmma: float16, bfloat16 and TF32.
//
// The kernel is persistent and warp-specialised: a block takes every gridDim.x-th tile. One
// producer thread has TMA fill a ring of stages, and runs ahead into the next tile; in im2col mode
// TMA finds the windows and the padding by itself. Two or three consumer warpgroups multiply the
// stages where they lie. In the cooperative schedule they divide a tile's channels. With PING_PONG
// they alternate whole tiles, so that the epilogue of one overlaps the main loop of the other.
//
// With PLANAR the filter has one tap, and the input and the output are planes of pixels (NCHW). TMA
// moves those in panels (plane_panels.cuh), and wgmma transposes the input.
//
// An SM takes in about 64 bytes a cycle, which limits all but the largest tiles. So where only
// small tiles could occupy the GPU, the SPLITS blocks of a cluster divide the GEMM K of a larger
// one.

#include "block.cuh"
#include "config.cuh"
#include "dependent_launch.cuh"
#include "plane_panels.cuh"
#include "slab_output.cuh"
#include "split_output.cuh"
#include "stage_ring.cuh"
#include "tma_output.cuh"
#include "warpgroup_accumulators.cuh"

// Together these are the registers that the block starts with: 168 or 128 for each thread.
constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : SPLITS > 1 ? 40 : 24;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 3 ? 160 : SPLITS > 1 ? 232 : 240;
static_assert(STAGE_BYTES == FILTER_BYTES + TILE_PIXELS * LINE_BYTES);
static_assert(!PLANAR || (TMA_STORES && PIXEL_COLUMNS && TILE_PIXELS % PANEL_PIXELS == 0));
static_assert(CONSUMERS == 2 || (!PING_PONG && (CONSUMERS == 1 || SPLITS == 1)));

// A tile's GEMM K takes `k_iterations` stages: every tap of a block of channels, then the next
// block. In the last block only TAIL_STEPS hold the group's own channels, unless it is whole.
struct Schedule {
  Divisor channel_tiles, taps;
  PlanePanels planes;
  // Each split counts as a tile.
  Index tiles, whole_k_iterations, k_iterations;
  // Turn the offset of a weight, from the lowest address on, into coordinates of the filter's map.
  Divisor filter_row, filter_run;
  Index first_weight;
  Index output_run;
};

__device__ Block block_of(const Geometry& geometry, const Schedule& schedule, Index tile) {
  return Block(geometry, schedule.channel_tiles, as_unsigned(tile) / SPLITS);
}

// This block's k-iterations of each tile. Every split has some.
struct Split {
  int first, count;

  __device__ Split(const Schedule& schedule) {
    const unsigned all = schedule.k_iterations, rank = SPLITS > 1 ? ptx::cluster_ctarank() : 0;
    first = rank * (all / SPLITS) + min(rank, all % SPLITS);
    count = all / SPLITS + (rank < all % SPLITS);
  }
};

// `weight` is the offset of this tap of the tile's first output channel.
__device__ void load_filter(const Stage& stage, const TensorMap& w, const Schedule& schedule,
                            int first_k, Index weight, int tap, int channel) {
  Index row = weight, run = schedule.filter_row.peel(row);
  if constexpr (TRANSPOSED_FILTER) {
    const int column = schedule.filter_run.peel(run);
#pragma unroll
    for (int first = 0; first < TILE_CHANNELS; first += BAND_CHANNELS) {
      // A band's lines are its input channels.
      ptx::tma_load(stage.filter() + first * LINE_BYTES, w, column + first, run, channel, row,
                    stage.full());
    }
  } else if constexpr (STRIDED_FILTER) {
    ptx::tma_load(stage.filter(), w, run + channel, 0, row, stage.full());
  } else {
    ptx::tma_load(stage.filter(), w, channel, tap, first_k, stage.full());
  }
}

__device__ void load_panels(const Stage& stage, const TensorMap& x, const PlanePanels& planes,
                            Index first_pixel, int channel) {
#pragma unroll
  for (int first = 0; first < TILE_PIXELS; first += PANEL_PIXELS) {
    const PlanePanels::Panel panel = planes.at(first_pixel + first);
    ptx::tma_load(stage.input() + first * LINE_BYTES, x, panel.pixel, channel, panel.image,
                  stage.full());
  }
}

__device__ void produce(const TensorMap& x, const TensorMap& w, const Geometry& geometry,
                        const Schedule& schedule) {
  const Split split(schedule);
  Stage stage;
  for (Index tile = blockIdx.x; tile < schedule.tiles; tile += gridDim.x) {
    const Block block = block_of(geometry, schedule, tile);
    const Index pixel = block.first_pixel;
    const Position origin = geometry.origin(geometry.pixel_at(pixel), block.group);
    const Index first_weight = schedule.first_weight + geometry.filter_offset({block.first_k});
#pragma unroll 1
    for (int done = 0; done < split.count; ++done, stage.advance()) {
      Index channel_block = split.first + done;
      const int tap = schedule.taps.peel(channel_block), channel = channel_block * TILE_K;
      const Position term = geometry.tap_at(tap);
      stage.claim();
      if constexpr (PLANAR) {
        load_panels(stage, x, schedule.planes, pixel, origin.channel + channel);
      } else if constexpr (IM2COL) {
        ptx::tma_load_im2col(stage.input(), x, origin.channel + channel, origin.outer,
                             origin.spatial, geometry.reach(term).spatial, stage.full());
      } else {
        ptx::tma_load(stage.input(), x, origin.channel + channel, pixel, stage.full());
      }
      load_filter(stage, w, schedule, block.first_k, first_weight + geometry.w.offset(term), tap,
                  channel);
    }
  }
}

// Each k-iteration starts its wgmma before it waits for those of the last, and then frees their
// stage.
template <int COUNT>
__device__ void main_loop(WarpgroupAccumulators& acc, Stage& stage, Stage& last, int consumer,
                          int first_iteration, int end_iteration) {
  constexpr auto FILTER_MAJOR = TRANSPOSED_FILTER ? ptx::Major::mn : ptx::Major::k;
  constexpr auto INPUT_MAJOR = PLANAR ? ptx::Major::mn : ptx::Major::k;
#pragma unroll 1
  for (int k_iteration = first_iteration; k_iteration < end_iteration; ++k_iteration) {
    stage.await_copies();
    acc.multiply<COUNT, FILTER_MAJOR, INPUT_MAJOR>(stage, consumer, k_iteration == 0);
    ptx::wgmma_wait_group<1>();
    if (k_iteration > 0) last.release();
    last = stage;
    stage.advance();
  }
}

template <class Output>
__device__ void consume(Output output, const Epilogue& epilogue, const Schedule& schedule,
                        int consumer) {
  constexpr int CONSUMER_THREADS = CONSUMERS * WARPGROUP_THREADS;
  const int order = consumer / TILE_CONSUMERS;  // of its first tile; 0 if cooperative
  const Split split(schedule);
  const int whole = SPLITS > 1 ? clamp(schedule.whole_k_iterations - split.first, split.count)
                               : schedule.whole_k_iterations;
  const bool adds_bias = HAS_BIAS && split.first == 0;
  Stage stage, last;
  stage.advance(order * split.count);
  for (Index tile = blockIdx.x + order * gridDim.x; tile < schedule.tiles;
       tile += (PING_PONG ? 2 : 1) * gridDim.x) {
    const Block block = block_of(epilogue.geometry, schedule, tile);
    WarpgroupAccumulators acc;
    if constexpr (HAS_BIAS) acc.load_biases(epilogue, block, consumer);
    output.prepare(block);

    // A parity tells only one lap from the next, so a consumer waits until the ring reaches it.
    if (PING_PONG && tile >= gridDim.x) {
      ptx::bar_sync<CONSUMER_THREADS>(FIRST_ORDER_BARRIER + order);
    }
    main_loop<STEPS>(acc, stage, last, consumer, 0, whole);
    if constexpr (TAIL_STEPS > 0) {
      main_loop<TAIL_STEPS>(acc, stage, last, consumer, whole, split.count);
    }
    if (PING_PONG && tile + gridDim.x < schedule.tiles) {
      ptx::bar_arrive<CONSUMER_THREADS>(FIRST_ORDER_BARRIER + 1 - order);
    }
    acc.await_all();
    last.release();
    if (PING_PONG) stage.advance(split.count);

    if (adds_bias) acc.add_biases();
    output.write(acc, block);
    if (SPLITS > 1) break;
  }
  output.finish();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) CLUSTER_DIMS
    KERNEL_NAME(const __grid_constant__ TensorMap x_map, const __grid_constant__ TensorMap w_map,
                const __grid_constant__ TensorMap y_map,
                const __grid_constant__ TensorMap residual_map, const Bias* bias,
                const Element* residual, Element* y, const Geometry geometry,
                const Schedule schedule) {
  await_previous_launch();
  // The shuffle tells the compiler that a warp agrees on it, and on every address made from it.
  const int warpgroup = __shfl_sync(WHOLE_WARP, threadIdx.x / WARPGROUP_THREADS, 0);
  if (threadIdx.x == 0) {
    ptx::prefetch_tensormap(x_map);
    ptx::prefetch_tensormap(w_map);
    if constexpr (TMA_STORES) ptx::prefetch_tensormap(y_map);
    Stage::initialise_all();
  }
  __syncthreads();  // the mbarriers are ready

  if (warpgroup == CONSUMERS) {
    if constexpr (CONSUMERS > 1) ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    const bool is_first_warp = __shfl_sync(WHOLE_WARP, warp_in_warpgroup(), 0) == 0;
    if (is_first_warp && ptx::elect_sync()) produce(x_map, w_map, geometry, schedule);
    if constexpr (SPLITS > 1) {
      __syncwarp();
      SplitOutput::stand_by();
    }
  } else {
    if constexpr (CONSUMERS > 1) ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    const Epilogue epilogue{geometry, bias, residual, y};
    [[maybe_unused]] const int run = schedule.output_run;
    if constexpr (SPLITS > 1) {
      consume(SplitOutput{epilogue, warpgroup, run}, epilogue, schedule, warpgroup);
    } else if constexpr (TMA_STORES) {
      consume(TmaOutput(y_map, residual_map, geometry, schedule.planes, warpgroup), epilogue,
              schedule, warpgroup);
    } else {
      consume(SlabOutput{epilogue, warpgroup, run}, epilogue, schedule, warpgroup);
    }
  }
}
