// A tile of a 16-bit operand whose neighbours in memory lie along M or N rather than GEMM K, as the
// channels of a wgrad's operands and of a dgrad's filter may. It stays that way, and ldmatrix
// transposes it.
#pragma once

#include "config.cuh"
#include "shared_memory.cuh"
#include "warp_accumulators.cuh"

// A panel holds 16 lines, in a row of two vectors for each index of GEMM K. The two change places
// every four rows, so that the same vector of eight neighbouring rows covers all banks.
template <int PIECE_LINES, int LEAST_LINES, class Side>
struct TransposedTile {
  using Stored = Element;
  static constexpr bool IS_SCATTERED = true;  // a line of memory lands in several panels
  static constexpr int PANEL_LINES = 2 * VECTOR, ROW_BYTES = 2 * VECTOR_BYTES;
  static constexpr int ROW_LANES = THREADS / TILE_K, LINE_STEP = ROW_LANES * PIECE_LINES;
  static constexpr int PIECE = PIECE_LINES, PIECES = (LEAST_LINES + LINE_STEP - 1) / LINE_STEP;
  static constexpr int STEP_PANELS = LINE_STEP / PANEL_LINES;
  // The padding spreads the panels that neighbouring lanes fill over the banks.
  static constexpr int PANEL_BYTES = TILE_K * ROW_BYTES + 128 / STEP_PANELS % 128;
  static constexpr int PIECE_STEP_BYTES = STEP_PANELS * PANEL_BYTES;
  static constexpr int BYTES = PIECES * PIECE_STEP_BYTES;
  static_assert(sizeof(Element) == 2 && LINE_STEP % PANEL_LINES == 0 && STEP_PANELS <= 4);
  static_assert(Side::RUN <= 2, "neighbouring slots must hold neighbouring lines");

  __device__ static int k_offset() { return threadIdx.x / ROW_LANES; }
  __device__ static int first_line() { return threadIdx.x % ROW_LANES * PIECE; }
  __device__ static constexpr int line_step(int piece) { return piece * LINE_STEP; }
  __device__ static int first_bytes() { return offset_bytes(first_line(), k_offset()); }

  __device__ static int offset_bytes(unsigned line, unsigned k_index) {
    const unsigned swizzled = line % PANEL_LINES ^ k_index / 4 % 2 * VECTOR;
    return line / PANEL_LINES * PANEL_BYTES + k_index * ROW_BYTES + swizzled * sizeof(Element);
  }

  __device__ static void load(typename Side::Fragment& words, int tile_bytes, int step) {
    tile_bytes += offset_bytes(Side::lane_slot() & -8, Side::lane_vector() * 8 + lane() % 8);
    tile_bytes += step * WarpAccumulators::STEP_K * ROW_BYTES;
#pragma unroll
    for (int i = 0; i < Side::MATRICES; ++i) {
      ptx::ldmatrix_x4_trans(words[i], shared_address(tile_bytes + i * PANEL_BYTES));
    }
  }
};
