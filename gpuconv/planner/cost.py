"""The estimate that ranks plans: a launch's counted features, times coefficients.

coefficients.json has those of each architecture, and says where they come from. `bench.fit` fits
them to a benchmark's timings.
"""

import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gpuconv.core.target import SCHEDULERS, Target, capability_of
from gpuconv.core.work import Counts, Work

COEFFICIENTS_FILE = Path(__file__).with_name("coefficients.json")


class Coefficients(NamedTuple):
    """The cycles of an SM that one of each feature takes, unless said otherwise."""

    launch_us: float  # before a plan's first kernel, or an ordinary later one
    dependent_launch_us: float  # and before a programmatic dependent launch, from sm_90
    fma_cycle: float
    mma_cycle: float
    wgmma_cycle: float
    instruction: float  # these three of one scheduler
    access: float
    address: float
    wavefront: float
    l2_byte: float  # while all SMs are asking
    lone_l2_byte: float  # while few are
    round_trip: float
    barrier: float
    dram: float  # times the microseconds at the data sheet's bandwidth
    depthwise_dram: float
    kernels: Mapping[str, float]  # a factor on the cycles of a kernel's SMs; by default 1


@functools.cache
def coefficients_of(arch: str) -> Coefficients:
    """An architecture without coefficients takes those of the nearest below it."""
    by_arch = json.loads(COEFFICIENTS_FILE.read_bytes())
    older = (each for each in by_arch if capability_of(each) <= capability_of(arch))
    return Coefficients(**by_arch[max(older, key=capability_of)]["coefficients"])


def estimate_us(work: Work, target: Target, per: Coefficients | None = None) -> float:
    per = per or coefficients_of(target.arch)
    source, blocks, warps, resident, loop, edges, dram_bytes, is_depthwise, is_dependent = work
    filling = blocks * target.repeats / target.sm_count
    l2_byte = max(per.lone_l2_byte, per.l2_byte * min(filling, 1))
    loop_issue, loop_shared, loop_l2, loop_wait = _cycles(loop, per, l2_byte)
    edge_issue, edge_shared, edge_l2, edge_wait = _cycles(edges, per, l2_byte)

    # One block keeps the busiest unit so long. With the SM to itself it also waits, and with fewer
    # warps than there are schedulers it leaves some of those idle.
    busy = _overlapped(loop_issue + edge_issue, loop_shared + edge_shared, loop_l2 + edge_l2)
    idle = max(1, SCHEDULERS / warps)
    alone = _overlapped(idle * loop_issue, loop_shared, loop_l2, loop.prefetches * per.round_trip)
    alone += _overlapped(idle * edge_issue, edge_shared, edge_l2) + loop_wait + edge_wait

    # The blocks of a wave share the units, and hide each other's waiting.
    sm_blocks = math.ceil(filling) or 1
    waves = math.ceil(sm_blocks / resident)
    together = sm_blocks / waves
    sm_us = waves * max(alone, together * busy + (alone - busy) / together) / target.clock_mhz

    dram_us = dram_bytes * target.repeats / (1e3 * target.dram_gb_per_s)
    dram_us *= per.depthwise_dram if is_depthwise else per.dram
    gap_us = per.dependent_launch_us if is_dependent else per.launch_us
    return gap_us + _overlapped(per.kernels.get(source, 1) * sm_us, dram_us)


def floor_us(source: str, per_term: Counts, terms: int, target: Target) -> float:
    """The estimate of so many terms, spread evenly over all SMs, and of nothing else."""
    per = coefficients_of(target.arch)
    cycles = _cycles(per_term, per, per.l2_byte)[0] * terms / target.sm_count
    return per.launch_us + per.kernels.get(source, 1) * cycles / target.clock_mhz


def _cycles(counts: Counts, per: Coefficients, l2_byte: float) -> tuple[float, float, float, float]:
    """The cycles of the schedulers with their math units, of smem, of L2, and of waiting."""
    fma, mma, wgmma, instructions, accesses, addresses, wavefronts, l2, trips, _, barriers = counts
    issue = instructions * per.instruction + accesses * per.access + addresses * per.address
    tensor_cores = mma * per.mma_cycle + wgmma * per.wgmma_cycle
    return (
        max(issue / SCHEDULERS, fma * per.fma_cycle, tensor_cores),
        wavefronts * per.wavefront,
        l2 * l2_byte,
        trips * per.round_trip + barriers * per.barrier,
    )


def _overlapped(a: float, b: float, c: float = 0, d: float = 0) -> float:
    """About the longest of times that run side by side, and a little more where they are close."""
    return math.sqrt(math.hypot(a * a, b * b, c * c, d * d))
