// A thread's tile of accumulators, and the windows that it slides a filter over. See stencil.cu.
#pragma once

#include "box_output.cuh"
#include "ptx_opaque.cuh"
#include "tile_terms.cuh"

using WeightArray = SharedArray<Sum, STAGGERED_WEIGHTS>;  // (k, c, r, s)

// What a thread multiplies of a chunk, apart from the columns.
struct Terms {
  int inputs, slices;
  Range rows;
};

// A tile's first input and first weight in shared memory.
struct Cursor {
  int input_bytes, weight_bytes;

  __device__ Cursor beside(int taps) const {
    const int bytes = taps * sizeof(Sum);
    return {input_bytes + bytes * COLUMN_DILATION, weight_bytes + bytes};
  }
};

// Neighbours in shared memory from a 16-byte boundary on.
template <int LENGTH>
struct Line {
  static constexpr int SIZE = LENGTH, WIDTH = LENGTH > 2 || SUM_VECTOR == 1 ? SUM_VECTOR : LENGTH;

  Vector<Sum, WIDTH> vectors[(LENGTH + WIDTH - 1) / WIDTH];

  __device__ void load(int offset_bytes) {
#pragma unroll
    for (int v = 0; v * WIDTH < LENGTH; ++v) {
      vectors[v] = Vector<Sum, WIDTH>::load(shared + offset_bytes + v * VECTOR_BYTES);
    }
  }

  __device__ Sum operator[](int i) const { return vectors[i / WIDTH].at[i % WIDTH]; }
};

// The column of a window at which a column of the tile meets a tap.
__device__ constexpr int meeting(int column, int tap) {
  return PLANE_SKEW + column * COLUMN_STRIDE + tap * COLUMN_DILATION;
}

// A tile that is as wide as the output loads the input's row without the zeros around it.
template <int TAPS>
using Window = Line<WHOLE_ROW_INPUTS ? WHOLE_ROW_INPUTS : meeting(TILE_COLUMNS - 1, TAPS - 1) + 1>;

struct SlidingAccumulators {
  const SharedArray<Sum>& planes;
  const WeightArray& weights;
  Sum at[TILE_CHANNELS][TILE_ROWS][TILE_COLUMNS] = {};
  TileTerms<Sum> tile_terms = {};

  // Adds TAPS columns of the filter.
  template <int TAPS>
  __device__ void add_columns(Cursor cursor, const Terms& terms) {
#pragma unroll 1
    for (int c = 0; c < terms.inputs; ++c) {
#pragma unroll 1
      for (int t = 0; t < terms.slices; ++t) add_slice<TAPS>(behind(cursor, t), terms.rows);
      cursor.input_bytes += planes.channel_bytes;
      cursor.weight_bytes += weights.channel_bytes;
    }
  }

  // Adds the bias to the tile's k-th channel, and for int8 requantises it.
  __device__ void complete(int k, const Epilogue& epilogue, Index channel) {
    tile_terms.finish(at[k], k, epilogue, channel);
  }

  // Where the lanes' runs make whole sectors. A run is the tile's channels or else its columns.
  template <int RUN>
  __device__ void finish(const BoxOutput& output, const Position& corner) {
    constexpr int RUNS = TILE_CHANNELS * TILE_COLUMNS / RUN;
    constexpr int RUNS_AXIS = OUTPUT_CHANNELS_LAST ? SPATIAL_AXIS + ACROSS : CHANNEL_AXIS;
    const Place first = output.place_of(corner);
#pragma unroll
    for (int row = 0; row < TILE_ROWS; ++row) {
      const Place line = first + output.move(corner, SPATIAL_AXIS + DOWN, row);
      Sum runs[RUNS][RUN];
      Place places[RUNS];
#pragma unroll
      for (int r = 0; r < RUNS; ++r) {
        places[r] = line + output.move(corner, RUNS_AXIS, r);
#pragma unroll
        for (int e = 0; e < RUN; ++e) {
          runs[r][e] = OUTPUT_CHANNELS_LAST ? at[e][row][r] : at[r][row][e];
        }
      }
      output.epilogue.finish(runs, places);
    }
  }

  // Only the first `channels` of the tile.
  __device__ void store(const SharedArray<Sum>& outputs, Position corner, Index channels) const {
#pragma unroll
    for (int k = 0; k < TILE_CHANNELS; ++k) {
      if (k >= channels) break;
#pragma unroll
      for (int i = 0; i < TILE_ROWS * TILE_COLUMNS; i += SUM_VECTOR) {
        const int row = i / TILE_COLUMNS, column = i % TILE_COLUMNS;
        Vector<Sum, SUM_VECTOR> vector;
#pragma unroll
        for (int e = 0; e < SUM_VECTOR; ++e) vector.at[e] = at[k][row][column + e];
        vector.store(shared + outputs.offset_bytes(corner + position(0, k, 0, row, column)));
      }
    }
  }

 private:
  __device__ Cursor below(Cursor cursor, int rows) const {
    return {cursor.input_bytes + rows * int(planes.line_bytes[DOWN]),
            cursor.weight_bytes + rows * WEIGHT_ROW_BYTES};
  }

  __device__ Cursor behind(Cursor cursor, int slices) const {
    return {cursor.input_bytes + slices * int(planes.line_bytes[DEEP]),
            cursor.weight_bytes + slices * int(weights.line_bytes[DEEP])};
  }

  template <int TAPS>
  __device__ void add_slice(Cursor cursor, Range rows) {
    // The last few columns are not worth more code.
    constexpr int ROWS = TAPS == UNROLLED_COLUMNS ? UNROLLED_ROWS : 1;
    if constexpr (ROWS == TAP_ROWS) {
      add_rows<ROWS, TAPS>(cursor);
    } else {
      // A compiler that sees the passes overlap keeps every row's window for the next, and spills.
      int r = rows.first;
#pragma unroll 1
      for (; r + ROWS <= rows.end; r += ROWS) add_rows<ROWS, TAPS>(below(cursor, ptx::opaque(r)));
      if constexpr (ROWS > 1 && TAP_ROWS % ROWS != 0) {
#pragma unroll 1
        for (; r < rows.end; ++r) add_rows<1, TAPS>(below(cursor, ptx::opaque(r)));
      }
    }
  }

  // Each window and each row of weights is loaded once. Whichever are fewer stay in registers while
  // the others pass by.
  template <int ROWS, int TAPS>
  __device__ void add_rows(Cursor cursor) {
    constexpr int INPUT_ROWS = (TILE_ROWS - 1) * ROW_STRIDE + ROWS;
    Window<TAPS> windows[INPUT_ROWS];
    Line<TAPS> taps[ROWS];
    if constexpr (TILE_CHANNELS == 1) {
#pragma unroll
      for (int i = 0; i < INPUT_ROWS; ++i) {
        if (i < ROWS) taps[i].load(below(cursor, i).weight_bytes);
        if (i % ROW_STRIDE < ROWS) windows[i].load(below(cursor, i).input_bytes);
#pragma unroll
        for (int row = 0; row < TILE_ROWS; ++row) {
          const int r = i - row * ROW_STRIDE;
          if (0 <= r && r < ROWS) microkernel(0, row, windows[i], taps[r]);
        }
      }
    } else {
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
#pragma unroll
        for (int row = 0; row < TILE_ROWS; ++row) {
          const int i = row * ROW_STRIDE + r;
          if (r < ROW_STRIDE || row == TILE_ROWS - 1) windows[i].load(below(cursor, i).input_bytes);
        }
#pragma unroll
        for (int k = 0; k < TILE_CHANNELS; ++k) {
          taps[r].load(below(cursor, r).weight_bytes + k * int(weights.outer_bytes));
#pragma unroll
          for (int row = 0; row < TILE_ROWS; ++row) {
            microkernel(k, row, windows[row * ROW_STRIDE + r], taps[r]);
          }
        }
      }
    }
  }

  template <int TAPS>
  __device__ void microkernel(int k, int row, const Window<TAPS>& window, const Line<TAPS>& taps) {
#pragma unroll
    for (int s = 0; s < TAPS; ++s) {
#pragma unroll
      for (int q = 0; q < MULTIPLIED_COLUMNS; ++q) {
        const int column = meeting(q, s);
        if (0 <= column && column < Window<TAPS>::SIZE) {
          at[k][row][q] = tile_terms.add(at[k][row][q], window[column], taps[s], k, row, q);
        }
      }
    }
  }
};
