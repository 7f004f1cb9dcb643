"""What can happen at a point: a delay, or a planned fault.

The two differ in how they name a point. A schedule says "the second visit to the barrier on line
12", and a fault says "the fifth collective". Bundles store both kinds of name.
"""

import fnmatch
import functools
import linecache
import os
import sys
import threading
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rankwise._events.injection import COMMUNICATIONS, FILE, WRITE, PlannedFault
from rankwise._events.points import BODY, EXIT, SHUTDOWN, START_UP, TEARDOWN, Delay, Point
from rankwise._events.reports import Passed, Phase, Reached
from rankwise._rank import frames
from rankwise._rank.member import Member
from rankwise._rank.points import communication
from rankwise._rank.points.visits import Action, Visit, armed, reach

__tracebackhide__ = True

# How much one rank lists of one test.
_MOST_SITES, _MOST_FAULT_POINTS = 400, 5000


class DelayAction(Action):
    """Makes the rank late. It counts visits by site, which is a Point whose `nth` is 1."""

    def __init__(self, member: Member, listing: bool, delays: Sequence[Delay]) -> None:
        super().__init__(member, listing)
        self._delays = [(i, d) for i, d in enumerate(delays) if d.point.rank == member.spec.rank]
        # Those that are still to come. Each is a point only once, though a rank may enter it again.
        self._phases = {"init": START_UP, "test": BODY, "teardown": TEARDOWN, "exit": EXIT}
        if _on_phase not in member.phase_listeners:
            member.phase_listeners.append(_on_phase)

    def names(self, visit: Visit) -> list[Point]:
        if not (self._delays or self.listing) or visit.at not in ("", *COMMUNICATIONS):
            return []
        if (found := (*visit.source, "") if visit.source else communication.caller()) is None:
            return []
        path, line, inside = found
        moment, file = visit.words + visit.partner + inside, os.path.basename(path)
        return [Point(self.member.spec.rank, moment, file, line, 1, *_source(path, line))]

    def happen(self, visit: Visit, names: list[Point]) -> float:
        point = replace(names[0], nth=self.visits[names[0]])
        # A new site is listed at once, because the rank may never come to the end of the test.
        if self.listing and point.nth == 1 and len(self.visits) <= _MOST_SITES:
            self.member.note("point", point=point)
        due = [(index, delay) for index, delay in self._delays if delay.point.is_at(point)]
        for index, delay in due:
            self.member.note("delay", index=index, ms=delay.ms, words=str(delay))
        return sum(delay.ms for _, delay in due) / 1000

    def enter(self, phase: Phase) -> None:
        if moment := self._phases.pop(phase, None):
            reach(Visit(moment, source=("", 0)))
        if phase != "idle":
            return
        self._phases["teardown"] = SHUTDOWN
        # The last visit to each site is listed too, so that a hunt can delay any round of a loop.
        for site, visits in list(self.visits.items())[:_MOST_SITES]:
            if self.listing and visits > 1:
                self.member.note("point", point=replace(site, nth=visits))
        if self.member.spec.continuous:  # the exit of shared ranks belongs to no one test
            del armed[DelayAction]


def _on_phase(phase: Phase) -> None:
    if isinstance(action := armed.get(DelayAction), DelayAction):
        action.enter(phase)


@functools.cache
def _source(path: str, line: int) -> tuple[str, int]:
    """The text of the line and the checksum of its file. A phase has no file: "" and 0."""
    checksum = zlib.crc32("".join(linecache.getlines(path)).encode(errors="replace"))
    return linecache.getline(path, line).strip()[:200], checksum


class FaultAction(Action):
    """Stops the rank until the supervisor has carried out a fault.

    It counts visits by their kind, and again for each fault, since a fault's `path` lets only some
    of them count. Only the test's body has such points.
    """

    def __init__(self, member: Member, listing: bool) -> None:
        super().__init__(member, listing)
        spec, faults = member.spec, dict.fromkeys(member.job.faults)
        self._faults = [fault for fault in faults if fault.trigger(spec.layout) == spec.rank]
        self.needs_files = listing or any(fault.at in (WRITE, FILE) for fault in self._faults)
        self._unlisted = 0

    def names(self, visit: Visit) -> list[Any]:
        if not (visit.at and self.member.ran and self.member.phase == "test"):
            return []
        return [visit.at, *(fault for fault in self._faults if _counts_for(fault, visit))]

    def happen(self, visit: Visit, names: list[Any]) -> float:
        at, *faults = names
        if self.listing and self.visits.total() <= _MOST_FAULT_POINTS:
            crash = PlannedFault("kill", self.member.spec.rank, at=at, nth=self.visits[at])
            self.member.note("fault point", fault=crash, place=_place(visit))
        elif self.listing:
            self._unlisted += 1
        for fault in faults:
            if self.visits[fault] == fault.nth:
                if visit.before_stopping:
                    visit.before_stopping()
                self.member.tell(Reached, fault, _place(visit))
                # The lock is held, so the rank's other threads stop at their next point too.
                self.member.proceeds.get()
        return self.member.lag if at in COMMUNICATIONS else 0

    def finish(self) -> None:
        if self._unlisted:
            self.member.note("unlisted fault points", count=self._unlisted)
        for fault in self._faults:
            if self.visits[fault] < int(fault.nth):
                self.member.tell(Passed, fault, self.visits[fault])


def _counts_for(fault: PlannedFault, visit: Visit) -> bool:
    if fault.at != visit.at or fault.path is None:
        return fault.at == visit.at
    return bool(fnmatch.filter([*visit.paths, *map(os.path.basename, visit.paths)], fault.path))


def _place(visit: Visit) -> str:
    line = frames.source_line(sys._getframe(), threading.main_thread().ident or 0)
    return f"{visit.words} at {line}" if line else visit.words
