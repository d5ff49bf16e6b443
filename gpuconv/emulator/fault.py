"""A broken rule on its way out of the interpreter."""


class Fault(Exception):
    """An EmulationError in the making: what the code that found it knows.

    `lane` is (block's row in the cohort, thread). `place` is a source location, and may be left
    out when it is that of the instruction being run.
    """

    def __init__(self, what: str, lane: tuple[int, int] = (0, 0), place: str = "") -> None:
        super().__init__(what)
        self.lane = lane
        self.place = place
