"""Vector clocks: what each thread of a block knows to have happened.

An agent is anything that makes progress: a thread, whose time is the number of the event, a
barrier, which counts its phases, or a queue of wgmma or of TMA stores, which counts its groups.
Nothing here depends on the order in which the emulator happened to run the threads.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from gpuconv.emulator.fault import Fault
from gpuconv.emulator.lanes import Array

NEVER = 2**31 - 1
_OWN_PAST = NEVER - 1
_AGENTS_ADDED_AT_ONCE = 32

# The numbers of some threads of a block, as int64, in a form that can be hashed.
Threads: TypeAlias = bytes


def numbers_of(threads: Threads) -> Array:
    return np.frombuffer(threads, np.int64)


class Agent(NamedTuple):
    kind: str
    number: int


class Clocks:
    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self.known = np.diag(np.full(thread_count, _OWN_PAST, np.int32))  # by thread and agent
        self.agents = [Agent("thread", thread) for thread in range(thread_count)]
        self.places = [""]  # of the events so far
        self._columns: dict[Agent, int] = {}

    @property
    def now(self) -> int:
        return len(self.places) - 1

    def column(self, agent: Agent) -> int:
        if agent not in self._columns:
            self._columns[agent] = len(self.agents)
            self.agents.append(agent)
            if len(self.agents) > self.known.shape[1]:
                self.known = np.pad(self.known, ((0, 0), (0, _AGENTS_ADDED_AT_ONCE)))
        return self._columns[agent]

    def release(self, threads: Array, earlier: Array | None = None) -> Array:
        """What these threads pass on to whoever waits for them, joined to an earlier release."""
        news: Array = self.known[threads].max(axis=0)
        news[threads] = self.now
        if earlier is not None:
            news[: len(earlier)] = np.maximum(news[: len(earlier)], earlier)
        return news

    def acquire(self, threads: Array, news: Array) -> None:
        is_range = threads[-1] - threads[0] + 1 == len(threads)
        rows = slice(threads[0], threads[-1] + 1) if is_range else threads
        self.known[rows, : len(news)] = np.maximum(self.known[rows, : len(news)], news)

    def fault(self, problem: str, thread: int) -> Fault:
        return Fault(problem, (0, int(thread)), self.places[-1])
