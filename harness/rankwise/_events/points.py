"""A point of a rank as a schedule names it, and a delay there.

Schedules store these names as text, so a change of wording would break every bundle that has one.
"""

from dataclasses import dataclass, replace

from rankwise._events.wire import Record

# The moments that every rank passes.
START_UP, BODY, TEARDOWN = "at start-up", "at the start of the test", "at teardown"
SHUTDOWN, EXIT = "in shutting down", "at exit"
PHASES = (START_UP, BODY, TEARDOWN, SHUTDOWN, EXIT)


@dataclass(frozen=True, order=True)
class Point(Record):
    """The `nth` time that a rank comes to a moment, such as "after the barrier", on one line."""

    rank: int
    moment: str
    file: str = ""
    line: int = 0
    nth: int = 1
    # With these a delay finds its line again once the file has been edited, to check a fix.
    code: str = ""
    checksum: int = 0

    @property
    def place(self) -> str:
        where = f" at {self.file}:{self.line}" if self.file else ""
        return f"{self.moment}{where}" + (f" (visit {self.nth})" if self.nth > 1 else "")

    def is_at(self, other: "Point") -> bool:
        """Whether `other`, which a rank has come to, is this point in the source as it now is."""
        if self.checksum == other.checksum:
            return self == other
        return self == replace(other, line=self.line, checksum=self.checksum)


@dataclass(frozen=True)
class Delay(Record):
    point: Point
    ms: float

    def __str__(self) -> str:
        return f"rank {self.point.rank} is late {self.point.place} ({self.ms:g} ms)"
