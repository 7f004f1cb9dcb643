"""One meeting for all the broadcasts, or reductions, of which torch makes one collective.

An `all_gather` into a list is a broadcast from each member. With a meeting for each of those, every
rank would be woken as often as there are ranks.
"""

import itertools
import zlib
from array import array
from collections.abc import Sequence

from rankwise._simulator.dry.meetings import Meeting
from rankwise._simulator.dry.transfers import Transfer
from rankwise._simulator.dry.values import Truth

__tracebackhide__ = True


def _room(step: Transfer) -> int:
    parts = 0 if step.is_large else step.members if step.reducer else 1
    return step.members + parts * step.volume


class TransferSeries:
    """Each step has a stretch of the meeting's data: a truth for each member, and then bytes."""

    def __init__(self, steps: Sequence[Transfer]) -> None:
        self._steps = list(
            zip(steps, itertools.accumulate(map(_room, steps), initial=0), strict=False)
        )

    @staticmethod
    def suits(steps: Sequence[Transfer]) -> bool:
        return len(steps) > 1 and all(step.name in ("broadcast", "reduce") for step in steps)

    def attend(self, meeting: Meeting) -> None:
        for step, start in self._steps:
            truth, data = step.offer()
            if truth != Truth.TRUE and not step.is_large:
                meeting.write(bytes([truth]), start + step.member)
            meeting.write(data, start + step.members + step.offset)
        mark = 1 + zlib.crc32(array("q", [step.mark for step, _ in self._steps]))
        meeting.attend(mark, combine=self._reduce)

    @staticmethod
    def _truth(meeting: Meeting, step: Transfer, start: int) -> Truth:
        truths = bytes([Truth.ABSENT]) if step.is_large else meeting.read(step.members, start)
        return next((each for each in reversed(Truth) if each in truths), Truth.TRUE)

    def _reduce(self, meeting: Meeting) -> None:
        for step, start in self._steps:
            if step.reducer and self._truth(meeting, step, start) != Truth.ABSENT:
                step.reduce(meeting, start + step.members)

    def leave(self, meeting: Meeting) -> None:
        for step, start in self._steps:

            def read(size: int, offset: int, begin: int = start + step.members) -> bytes:
                return meeting.read(size, begin + offset)

            step.take(self._truth(meeting, step, start), read)
