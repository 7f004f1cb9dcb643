"""Finds collectives of different groups that ranks issue in orders which cannot all hold.

An accelerator may run a rank's collectives one at a time, so they are replayed as though each one
blocked. If the replay gets stuck on collectives that everybody has issued, a cluster can too.
"""

import functools
from collections import Counter, deque
from collections.abc import Iterator

from rankwise._diagnosis.checks import comparison
from rankwise._diagnosis.checks.matching import LoggedCall, Match
from rankwise._events.findings import CheckFinding
from rankwise._oplog.signatures import NATIVE_THREAD

_LONGEST = 20_000  # a queue grows only behind a collective that some rank never issues

Lane = tuple[int, str]  # a rank, and one of its threads


class GroupOrder:
    """For one backend. Each thread has its own queue: between threads, timing gives the order."""

    def __init__(self) -> None:
        self._queues: dict[Lane, deque[Match]] = {}
        self._queued: dict[Match, list[LoggedCall]] = {}
        self._latest: dict[Lane, int] = {}

    def add(self, match: Match, call: LoggedCall) -> None:
        lane = _lane(call)
        # A call that was held back until its world was known would be out of its place.
        if lane[1].startswith(NATIVE_THREAD) or call.serial < self._latest.get(lane, 0):
            return
        self._latest[lane] = call.serial
        self._queued.setdefault(match, []).append(call)
        queue = self._queues.get(lane)
        if queue is None:
            queue = self._queues[lane] = deque()
        queue.append(match)

    def replay(self, final: bool) -> Iterator[CheckFinding]:
        """Blame goes by the majority, so until the `final` replay it waits for every member."""
        queues = self._queues
        while True:
            self._advance()
            cycle = self._cycle()
            overlong = [queue for queue in queues.values() if len(queue) > _LONGEST]
            if cycle and (final or overlong or all(_issued(queues[lane][0]) for lane in cycle)):
                odd, found = self._blame(cycle)
                yield found
                self._remove(queues[odd][0])
            elif overlong:
                self._remove(overlong[0][0])
            else:
                return

    def _remove(self, match: Match) -> None:
        for call in self._queued.pop(match):
            self._queues[_lane(call)].remove(match)

    def _behind(self, match: Match) -> Lane | None:
        """A thread that has another collective to get through first."""
        for call in self._queued[match]:
            if self._queues[lane := _lane(call)][0] is not match:
                return lane
        return None

    def _advance(self) -> None:
        moved = True
        while moved:
            moved = False
            for queue in self._queues.values():
                while queue and _issued(queue[0]) and self._behind(queue[0]) is None:
                    self._remove(queue[0])
                    moved = True
        # Or a test that starts a thread for every step would get ever slower.
        for lane in [lane for lane, queue in self._queues.items() if lane[1] and not queue]:
            del self._queues[lane], self._latest[lane]

    def _cycle(self) -> list[Lane]:
        behind = functools.cache(self._behind)  # every member of a collective asks the same
        for start, queue in self._queues.items():
            path: list[Lane] = []
            lane = start if queue else None
            while lane is not None and lane not in path:
                path.append(lane)
                lane = behind(self._queues[lane][0])
            if lane is not None:
                return path[path.index(lane) :]
        return []

    def _blame(self, cycle: list[Lane]) -> tuple[Lane, CheckFinding]:
        """The rank whose order the fewest share, among those that have both collectives."""
        heads = {lane: self._queues[lane][0] for lane in cycle}
        passed = {lane: heads[cycle[index - 1]] for index, lane in enumerate(cycle)}
        support: Counter[Lane] = Counter()
        for lane in cycle:
            theirs = {call.rank: call.serial for call in self._queued[passed[lane]]}
            calls = self._queued[heads[lane]]
            support[lane] = sum(call.serial < theirs.get(call.rank, 0) for call in calls)
        odd = min(cycle, key=lambda lane: (support[lane], -lane[0]))

        def own(lane: Lane) -> list[LoggedCall]:
            both = heads[lane], passed[lane]
            return [call for match in both for call in self._queued[match] if _lane(call) == lane]

        first, second = own(odd)
        other, _ = cycle[cycle.index(odd) - 1]
        text = (
            f"calls {first.located()} on group {first.signature.group} before {second} on group "
            f"{second.signature.group}, against the order of rank {other}, which can deadlock"
        )
        table = comparison.table([call for lane in cycle for call in own(lane)])
        where = first.signature.site.line
        return odd, CheckFinding("group-order", odd[:1], second.at, text, where, table)


def _lane(call: LoggedCall) -> Lane:
    return call.rank, call.signature.site.thread


def _issued(match: Match) -> bool:
    return match.accepted == len(match.parties)
