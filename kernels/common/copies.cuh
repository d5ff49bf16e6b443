// The two ways in which a thread moves its pieces of a tile from global to shared memory.
#pragma once

#include "config.cuh"
#include "geometry.cuh"
#include "numbers.cuh"
#include "ptx.cuh"
#include "shared_memory.cuh"
#include "vector.cuh"

// Makes one group of the copies that this thread has started since the last.
__device__ inline void commit_copies() {
  if constexpr (ASYNC_COPIES) ptx::cp_async_commit_group();
}

// Waits for all its groups but the newest PENDING. Other threads' copies take a barrier as well.
template <int PENDING>
__device__ void await_copies() {
  if constexpr (ASYNC_COPIES) ptx::cp_async_wait_group<PENDING>();
}

__device__ inline void complete_copies() {
  commit_copies();
  await_copies<0>();
}

// Piece i goes to `destination_bytes + i * Tile::PIECE_STEP_BYTES`, or zeros do unless `wanted`.
template <class Tile, bool ASYNC = ASYNC_COPIES>
struct Copies {
  static constexpr auto CACHE =
      requires { Tile::IS_SCATTERED; } ? ptx::Cache::all_levels : ptx::Cache::global;

  int destination_bytes;

  __device__ void start(int i, const Element* source, bool wanted) {
    const auto destination = shared_address(destination_bytes + i * Tile::PIECE_STEP_BYTES);
    ptx::cp_async<Tile::PIECE * sizeof(Element), CACHE>(destination, source, wanted);
  }

  // All pieces, with `padding` in place of zeros. The stores stay together, since ptxas puts three
  // idle loads between a store and the next copy.
  __device__ void start_or(uint4 padding, const Element* x, const Source (&sources)[Tile::PIECES]) {
    const ptx::SharedAddress first = shared_address(destination_bytes);
#pragma unroll
    for (int i = 0; i < Tile::PIECES; ++i) {
      ptx::st_shared_if(!sources[i].is_read, first + i * Tile::PIECE_STEP_BYTES, padding);
    }
#pragma unroll
    for (int i = 0; i < Tile::PIECES; ++i) {
      ptx::cp_async_if(sources[i].is_read, first + i * Tile::PIECE_STEP_BYTES,
                       x + sources[i].offset);
    }
  }

  __device__ void finish() {}
};

// Before sm_80, or where the tile holds a wider type, the pieces wait in registers while the
// previous tile is multiplied.
template <class Tile>
struct Copies<Tile, false> {
  // As bits, or the compiler would take 16-bit elements apart and join them again.
  using Piece = Vector<typename Vector<Element, Tile::PIECE>::Raw, 1>;

  int destination_bytes;
  Piece pieces[Tile::PIECES];

  __device__ void start(int i, const Element* source, bool wanted) {
    pieces[i] = Piece::load_if(wanted, source);
  }

  __device__ void start_or(uint4 padding, const Element* x, const Source (&sources)[Tile::PIECES]) {
#pragma unroll
    for (int i = 0; i < Tile::PIECES; ++i) {
      pieces[i].at[0] = padding;
      if (sources[i].is_read) pieces[i] = Piece::load(x + sources[i].offset);
    }
  }

  __device__ void finish() {
#pragma unroll
    for (int i = 0; i < Tile::PIECES; ++i) {
      char* destination = shared + destination_bytes + i * Tile::PIECE_STEP_BYTES;
      if constexpr (IS_SAME<typename Tile::Stored, Element>) {
        pieces[i].store(destination);
      } else {
        static_assert(Tile::PIECE == 1);
        *reinterpret_cast<typename Tile::Stored*>(destination) =
            widen(__builtin_bit_cast(Element, pieces[i]));
      }
    }
  }
};
