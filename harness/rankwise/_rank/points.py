"""The points at which a planned fault can happen. The rank counts them, and stops at its own.

Only those inside the test's body count, and none that an import causes: which modules a rank still
has to import depends on the tests before it.
"""

import contextlib
import fnmatch
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from time import sleep  # by name, as a test may mock time.sleep

from rankwise._events.injection import FILE, WRITE, PlannedFault
from rankwise._events.reports import Passed, Reached
from rankwise._events.waits import Operation
from rankwise._oplog import operation_log
from rankwise._rank import file_points, frames
from rankwise._rank.member import Member

__tracebackhide__ = True

_MOST_LISTED = 5000  # by one rank

_counter: "_PointCounter | None" = None


class _PointCounter:
    def __init__(self, member: Member, listing: bool) -> None:
        self._member, self._listing = member, listing
        spec, faults = member.spec, member.job.faults
        own = (fault for fault in faults if fault.trigger(spec.layout) == spec.rank)
        self.waiting: dict[PlannedFault, int] = dict.fromkeys(own, 0)  # with its points so far
        self._counts: Counter[str] = Counter()
        self._lock = threading.RLock()

    def reach(
        self, at: str, what: str, paths: Sequence[str] = (), lead: Callable[[], object] = bool
    ) -> None:
        """`lead` is what must be done before the rank stops here, if it does."""
        member = self._member
        if not (member.ran and member.phase == "test" and os.getpid() == member.pid):
            return
        with self._lock:
            self._counts[at] += 1
            if self._listing and self._counts.total() <= _MOST_LISTED:
                member.note("fault point", at=at, nth=self._counts[at], place=_place(what))
            for fault in [each for each in self.waiting if _is_at(each, at, paths)]:
                self.waiting[fault] += 1
                if self.waiting[fault] == fault.nth:
                    del self.waiting[fault]
                    lead()
                    member.tell(Reached, fault, _place(what))
                    member.proceeds.get()

    def on_operation(self, moment: str, operation: Operation) -> None:
        if moment == "issue" and operation.kind in ("collective", "send", "recv"):
            self.reach(operation.kind, f"before the {operation.name}")
            if self._member.lag and self._member.phase == "test":
                sleep(self._member.lag)


def _is_at(fault: PlannedFault, at: str, paths: Sequence[str]) -> bool:
    if fault.at != at or fault.path is None:
        return fault.at == at
    return bool(fnmatch.filter([*paths, *map(os.path.basename, paths)], fault.path))


def _place(what: str) -> str:
    line = frames.source_line(sys._getframe(), threading.main_thread().ident or 0)
    return f"{what} at {line}" if line else what


def step(name: str) -> None:
    if _counter is not None:
        _counter.reach(name, f"at the step {name!r}")


@contextlib.contextmanager
def counted(member: Member, listing: bool = False) -> Iterator[None]:
    """With `listing`, the rank tells of every point that it passes."""
    global _counter
    if _counter is not None:  # a listing is under way, and sees to the faults too
        yield
        return
    _counter = counter = _PointCounter(member, listing)
    operation_log.listeners.append(counter.on_operation)
    follows_files = listing or any(fault.at in (WRITE, FILE) for fault in counter.waiting)
    try:
        with file_points.followed(counter.reach) if follows_files else contextlib.nullcontext():
            yield
    finally:
        _counter = None
        operation_log.listeners.remove(counter.on_operation)
        for fault, times in counter.waiting.items():
            member.tell(Passed, fault, times)
