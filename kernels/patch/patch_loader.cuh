// Copies a patch to shared memory, as PLANES planes whose slots hold SLOT_CHANNELS channels each.
// Padding is resolved here, once for each element, and an NCHW input is transposed on the way.
//
// The channels come in units of UNIT_INPUTS, and each unit starts on a plane of its own. Zeros fill
// what is left of a unit's last plane, and the planes past the last channel. Padding is zeros too,
// or for int8 the input's zero point.
//
// In a volume it copies those planes under each of PATCH_SLICES slices of the filter, in turn.
#pragma once

#include "config.cuh"
#include "copies.cuh"
#include "patch_layout.cuh"

constexpr int UNIT_PLANES = (UNIT_INPUTS + SLOT_CHANNELS - 1) / SLOT_CHANNELS;

// A single element is padded as it is gathered.
constexpr bool PADS_VECTORS = !X_ZERO_IS_0 && SLOT_CHANNELS > 1;

struct PatchLoader {
  using Slot = Vector<Element, SLOT_CHANNELS>;

  // An element of the patch, with its channels from the first that is wanted.
  struct Column {
    Index offset;
    int channels;  // 0 on padding of zeros
    int destination_bytes;
    Index first_slice;  // of its window in a volume, which `offset` leaves out
  };

  const Patch& patch;
  const Element* x;
  int patch_bytes;  // where it goes
  Index first_channel = 0, first_slice_tap = 0;
  unsigned padding = patch.geometry.quantization.padding_word();

  // A barrier must follow before the patch is read.
  __device__ void load() const {
    if constexpr (CHANNEL_VECTORS && ASYNC_COPIES) {
      copy_vectors();
    } else {
      gather_elements();
    }
  }

  __device__ static int channel_in(unsigned plane) {
    return plane / UNIT_PLANES * UNIT_INPUTS + plane % UNIT_PLANES * SLOT_CHANNELS;
  }

  __device__ Column column_of(int element) const {
    Position at = patch.element_at(element);
    at.channel = first_channel;
    const Geometry& geometry = patch.geometry;
    Position input = with_own_slice(geometry, patch.corner + at);
    const Index first_slice = geometry.axes[DEEP].origin(slice_of(input));
    if (HAS_SLICES) input.spatial[DEEP] = 0;
    const Source source = geometry.source_of(input);
    const int channels = min(patch.inputs - first_channel, Index(PLANES * SLOT_CHANNELS));
    return {source.offset, source.is_read && element < patch.elements ? channels : 0,
            patch_bytes + patch.slot_bytes(at), first_slice};
  }

  __device__ Column in_slice(const Column& column, int slice) const {
    const Source source = slice_under(patch.geometry, column.first_slice, first_slice_tap + slice);
    return {wrapping_add(column.offset, source.offset), source.is_read ? column.channels : 0};
  }

  // Where the channels lie in aligned vectors, a few lanes share an element.
  __device__ void copy_vectors() const {
    constexpr int LANES = PLANES % 4 == 0 ? 4 : PLANES;
    constexpr auto CACHE = ptx::Cache::all_levels;
#pragma unroll 2
    for (unsigned item = threadIdx.x; item < patch.elements * LANES; item += THREADS) {
      const Column whole = column_of(item / LANES);
#pragma unroll
      for (int first = 0; first < PATCH_SLICES * PLANES; first += LANES) {
        const Column column = in_slice(whole, first / PLANES);
        const int plane = first + item % LANES;
        const int channel = (first % PLANES + item % LANES) * SLOT_CHANNELS;
        const int bytes = whole.destination_bytes + plane * int(patch.strips.plane_bytes);
        if constexpr (X_ZERO_IS_0) {
          ptx::cp_async<VECTOR_BYTES, CACHE>(shared_address(bytes), x + column.offset + channel,
                                             channel < column.channels);
        } else {
          ptx::cp_async_if<CACHE>(channel < column.channels, shared_address(bytes),
                                  x + column.offset + channel);
          ptx::st_shared_if(channel >= column.channels, shared_address(bytes),
                            padding_from(channel));
        }
      }
    }
    complete_copies();
  }

  // Otherwise lanes take neighbouring elements, and load a batch before they store any of it.
  __device__ void gather_elements() const {
#pragma unroll 1
    for (int first = threadIdx.x; first < patch.elements; first += BATCH_ELEMENTS * THREADS) {
      Column columns[BATCH_ELEMENTS];
#pragma unroll
      for (int i = 0; i < BATCH_ELEMENTS; ++i) columns[i] = column_of(first + i * THREADS);
#pragma unroll 1
      for (int first_plane = 0; first_plane < PATCH_SLICES * PLANES; first_plane += BATCH_PLANES) {
        Slot slots[BATCH_ELEMENTS][BATCH_PLANES];
#pragma unroll
        for (int b = 0; b < BATCH_ELEMENTS * BATCH_PLANES; ++b) {
          const int i = b / BATCH_PLANES, plane = b % BATCH_PLANES;
          slots[i][plane] = gather_slot(columns[i], first_plane + plane);
        }
#pragma unroll
        for (int b = 0; b < BATCH_ELEMENTS * BATCH_PLANES; ++b) {
          const int i = b / BATCH_PLANES, plane = b % BATCH_PLANES;
          const int plane_bytes = (first_plane + plane) * int(patch.strips.plane_bytes);
          if constexpr (PADS_VECTORS) pad(slots[i][plane], columns[i], first_plane + plane);
          if (first + i * THREADS < patch.elements) {
            slots[i][plane].store(shared + columns[i].destination_bytes + plane_bytes);
          }
        }
      }
    }
  }

  __device__ uint4 padding_from(int channel) const {
    return padding_vector(padding, patch.inputs - first_channel - channel);
  }

  template <class Bytes>
  __device__ void pad(Bytes& slot, const Column& column, unsigned plane) const {
    static_assert(PATCH_SLICES == 1 || sizeof(slot.at[0]) > 1);
    uint4 words = __builtin_bit_cast(uint4, slot);
    if (in_slice(column, 0).channels == 0) words = padding_from(channel_in(plane));
    slot = __builtin_bit_cast(Bytes, words);
  }

  __device__ Slot gather_slot(const Column& whole, unsigned plane) const {
    const Column column = in_slice(whole, PATCH_SLICES > 1 ? plane / PLANES : 0);
    if (PATCH_SLICES > 1) plane %= PLANES;
    const int channel = channel_in(plane);
    const Index stride = CHANNEL_VECTORS ? 1 : patch.geometry.x.channel;
    const Element* source = x + wrapping_add(column.offset, wrapping_mul(channel, stride));
    if (CHANNEL_VECTORS) return Slot::load_if(channel < column.channels, source);
    const int left_in_unit = UNIT_INPUTS - plane % UNIT_PLANES * SLOT_CHANNELS;
    const int count = min(column.channels - channel, left_in_unit);
    return Slot::gather(source, stride,
                        WHOLE_SLOTS ? (channel < column.channels) * SLOT_CHANNELS : count,
                        PADS_VECTORS ? 0 : padding);
  }
};
