"""The tiles of wgmma.cu, and the shared memory that they take. See stage_ring.cuh."""

from typing import NamedTuple

from gpuconv.core.target import MBARRIER_BYTES, WARPGROUP_THREADS, Target
from gpuconv.families.common.config import Macro
from gpuconv.families.hopper.tensor_maps import LINE_BYTES

CONSUMERS = 2  # of most tiles
THREADS = (1 + CONSUMERS) * WARPGROUP_THREADS  # the producer has a warpgroup to itself
BAND_CHANNELS = 64  # the rows of one wgmma
MOST_STAGES = 8
STAGING_BYTES = 128 * LINE_BYTES  # of each consumer
OUTPUT_MBARRIERS = 8  # for the residual's slabs
OUTPUT_BYTES = CONSUMERS * STAGING_BYTES + OUTPUT_MBARRIERS * MBARRIER_BYTES


class Tile(NamedTuple):
    pixels: int
    channels: int
    ping_pong: bool  # the consumers alternate tiles; otherwise they cooperate on each
    splits: int = 1  # the blocks of a cluster, each of which sums a part of GEMM K
    shortlisted: bool = False

    @property
    def name(self) -> str:
        kind = f"split{self.splits}_" * (self.splits > 1)
        kind += "ping_pong_" * (self.ping_pong and self.channels > BAND_CHANNELS)
        return f"{kind}{self.pixels}x{self.channels}"

    @property
    def cluster_dims(self) -> Macro:
        return Macro(f"__cluster_dims__({self.splits}, 1, 1)" * (self.splits > 1))

    @property
    def consumers(self) -> int:
        """Two cannot divide an odd number of bands."""
        bands = self.channels // BAND_CHANNELS
        return CONSUMERS if self.ping_pong or bands % 2 == 0 else bands

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * WARPGROUP_THREADS

    @property
    def thread_accumulators(self) -> int:
        tile_consumers = 1 if self.ping_pong else self.consumers
        return self.pixels * self.channels // (tile_consumers * WARPGROUP_THREADS)

    @property
    def stage_bytes(self) -> int:
        return (self.pixels + self.channels) * LINE_BYTES

    def stages(self, target: Target) -> int:
        room_bytes = target.limits.shared_bytes_per_block - self._output_bytes
        return min(room_bytes // (self.stage_bytes + 2 * MBARRIER_BYTES), MOST_STAGES)

    def shared_bytes(self, target: Target) -> int:
        ring_bytes = self.stages(target) * (self.stage_bytes + 2 * MBARRIER_BYTES)
        return ring_bytes + self._output_bytes

    @property
    def _output_bytes(self) -> int:
        return OUTPUT_BYTES // CONSUMERS * self.consumers


# Widths between the powers of two fill the last wave where those would leave it part empty.
TILES = (
    Tile(256, 128, ping_pong=False, shortlisted=True),
    Tile(224, 128, ping_pong=False),
    Tile(192, 128, ping_pong=False, shortlisted=True),
    Tile(112, 128, ping_pong=False),
    Tile(96, 128, ping_pong=False, shortlisted=True),
    Tile(128, 128, ping_pong=True),
    Tile(64, 128, ping_pong=True, shortlisted=True),
    # These fetch the input less often.
    Tile(192, 192, ping_pong=False),
    Tile(128, 256, ping_pong=False, shortlisted=True),
    # For 64 channels, and for the smallest layers.
    Tile(192, 64, ping_pong=True),
    Tile(128, 64, ping_pong=True, shortlisted=True),
    Tile(96, 64, ping_pong=True),
    Tile(64, 64, ping_pong=True, shortlisted=True),
    Tile(32, 64, ping_pong=True),
    # For few pixels and a long GEMM K.
    Tile(64, 128, ping_pong=False, splits=4),
    Tile(128, 64, ping_pong=False, splits=4),
    Tile(64, 64, ping_pong=False, splits=3),
    Tile(64, 64, ping_pong=False, splits=4, shortlisted=True),
    Tile(64, 64, ping_pong=False, splits=8),
)
