"""Splits the active lanes into teams, for instructions that are run block by block."""

from collections.abc import Iterator

import numpy as np

from gpuconv.emulator.cohort import Cohort
from gpuconv.emulator.hopper.clocks import Threads
from gpuconv.emulator.hopper.waits import Team
from gpuconv.emulator.lanes import Array, forbid, widen
from gpuconv.target import WARPGROUP_THREADS


def teams(cohort: Cohort, place: str, *values: Array) -> Iterator[tuple[Team, list[int]]]:
    """The active threads of each block that agree on all the values, with those values."""
    blocks, threads = cohort.shape
    rows = max(len(each) for each in (cohort.active, *values))
    table = np.empty((rows, len(values), threads), np.int64)
    for position, value in enumerate(values):
        table[:, position] = value
    active = widen(cohort.active, (rows, threads))
    splits = [list(_split(np.flatnonzero(active[row]), table[row])) for row in range(rows)]
    for block in range(blocks):
        for members, operands in splits[block % rows]:
            yield Team(block, members, place), operands


def _split(threads: Array, table: Array) -> Iterator[tuple[Threads, list[int]]]:
    while threads.size:
        own = table[:, threads]
        agrees = (own == own[:, :1]).all(axis=0)
        yield threads[agrees].tobytes(), own[:, 0].tolist()
        threads = threads[~agrees]


def warpgroup_numbers(cohort: Cohort) -> Array:
    return np.arange(cohort.shape[1])[None] // WARPGROUP_THREADS


def check_whole_warpgroups(cohort: Cohort) -> None:
    rows, threads = len(cohort.active), cohort.shape[1]
    padded = np.zeros((rows, threads + -threads % WARPGROUP_THREADS), bool)
    padded[:, :threads] = cohort.active
    is_whole = padded.reshape(rows, -1, WARPGROUP_THREADS).all(axis=2)
    forbid(
        ~is_whole.repeat(WARPGROUP_THREADS, axis=1)[:, :threads],
        cohort.active,
        lambda _: "warpgroup divergence: all 128 threads must run this instruction together",
    )
