"""What each block did to its shared memory, kept so that blocks that did the same share a check."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeAlias

from gpuconv.emulator.counters import Counters
from gpuconv.emulator.fault import Fault
from gpuconv.emulator.hopper.layouts import CHUNK_BYTES, Chunks, addresses_of
from gpuconv.emulator.hopper.replay import Replay
from gpuconv.emulator.lanes import EVERY_LANE, Array, raw_dtype
from gpuconv.emulator.races import Event
from gpuconv.emulator.segment import Segment
from gpuconv.emulator.shared_memory import Logged, SharedMemory

_Arguments = ParamSpec("_Arguments")
_Entry: TypeAlias = tuple[str, Callable[..., None], tuple[Any, ...]]


class TracedMemory(SharedMemory):
    """Shared memory in which any two threads may synchronise, and not only the whole block."""

    def __init__(self, segment: Segment, shape: tuple[int, int], counters: Counters) -> None:
        super().__init__(segment, shape, counters)
        self.chunks = self._bytes.view(raw_dtype(CHUNK_BYTES))  # by block
        self._traces: dict[int, list[_Entry]] = defaultdict(list)
        self._cell_bytes = CHUNK_BYTES
        self._located: dict[Chunks, Array] = {}
        self._events: dict[Event, Event] = {}

    def locate(self, chunks: Chunks) -> Array:
        """Check their bounds, and return their indices in a row of `self.chunks`."""
        if chunks not in self._located:
            addresses = addresses_of(chunks)[None]
            self._located[chunks] = self.segment.locate(addresses, EVERY_LANE, CHUNK_BYTES)[0]
        return self._located[chunks]

    def record(
        self,
        block: int,
        place: str,
        event: Callable[Concatenate[Replay, _Arguments], None],
        *arguments: _Arguments.args,
        **_: _Arguments.kwargs,
    ) -> None:
        self._traces[block].append((place, event, arguments))

    def check_races(self) -> None:
        sizes = (self._threads, self.segment.size_bytes, self._cell_bytes)
        for block, trace in self._traces.items():
            try:
                _replay(tuple(trace), *sizes)
            except Fault as fault:
                fault.lane = (block, fault.lane[1])
                raise

    def _append(self, entry: Logged) -> None:
        self._cell_bytes = min(self._cell_bytes, entry.width_bytes or CHUNK_BYTES)
        events = [Event(entry.kind, entry.width_bytes, row) for row in entry.rows]
        events = [self._events.setdefault(event, event) for event in events]  # to save memory
        place = entry.by.place
        for block in range(self._blocks):
            self.record(block, place, Replay.access, events[block % len(events)])


@functools.lru_cache(maxsize=32)
def _replay(trace: tuple[_Entry, ...], threads: int, size_bytes: int, cell_bytes: int) -> None:
    replay = Replay(threads, size_bytes, cell_bytes)
    for place, event, arguments in trace:
        replay.clocks.places.append(place)
        event(replay, *arguments)
