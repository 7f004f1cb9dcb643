"""The search of `rankwise hunt --crashes`: it kills a rank at each point in turn."""

import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pytest

from rankwise import _settings
from rankwise._events import injection
from rankwise._events.injection import PlannedFault
from rankwise._flakes import rates
from rankwise._plugin.flakes.hunt import REPLAYS, FoundCause, Hunt, HuntedTest

_MOST_SHOWN = 5  # points, for one cause
# Lower is tried sooner: a crash in the files leaves most behind, and one before a message least.
_PROMISE = {injection.WRITE: 0, injection.FILE: 1, injection.COLLECTIVE: 3, "send": 4, "recv": 4}
_PROMISE_OF_A_STEP = 2
_NATIVE_WRITERS = "Writes by native code, such as NumPy's tofile or safetensors, have no points."


@dataclass(frozen=True)
class _CrashPoint:
    fault: PlannedFault
    place: str

    def __str__(self) -> str:
        return f"a crash of rank {self.fault.rank} {self.place}: {self.fault!r}"


@dataclass
class _CrashedTest(HuntedTest):
    """It is `shown` as it is written, and has one run for each point that was tried."""

    points: list[_CrashPoint] = field(default_factory=list)
    unlisted: int = 0  # points beyond the most that a rank lists
    later_starts: int = 0  # how often it starts new ranks after the first, which alone are crashed
    missed: int = 0  # points that the rank did not come to again
    resumes: bool = False  # whether new ranks follow a crash


class CrashSearch(Hunt):
    tests: list[_CrashedTest]
    title = "hunt for crashes"

    def search(self, items: Sequence[pytest.Item]) -> None:
        for item in items:
            deadline = time.monotonic() + self.seconds / len(items)
            as_written = self.run(item)
            self.tests.append(test := _CrashedTest(item, as_written))
            if as_written.passed:
                self._list_points(test)
                self._try_points(test, deadline)
            for cause in test.causes.values():
                with _in_place_of_its_own(cause.triggers[0].fault):
                    for _ in range(REPLAYS):
                        cause.replays.append(self.failure_of(self.rerun([item])) == cause.signature)

    def _list_points(self, test: _CrashedTest) -> None:
        self.perturber.listing = True
        with _in_place_of_its_own():
            self.rerun([test.item])  # it may well fail, if it counts on its own faults
        self.perturber.listing, test.resumes = False, self.perturber.resumes
        listed = self.perturber.notes("fault point")
        test.points = _in_order([_CrashPoint(**body) for body in listed])
        test.unlisted = sum(body["count"] for body in self.perturber.notes("unlisted fault points"))
        test.later_starts = len(self.perturber.results[1:])

    def _try_points(self, test: _CrashedTest, deadline: float) -> None:
        name = test.item.nodeid
        for point in test.points[: self.most_runs]:
            if test.runs and time.monotonic() >= deadline:
                break
            with _in_place_of_its_own(point.fault):
                attempt = self.run(test.item)
            causes = [cause for each in self.perturber.results for cause in each.verdict.causes]
            if attempt.skipped or any(cause.unfired for cause in causes):
                test.missed += 1
                attempt.discard()
            elif self.count(test, attempt, point):
                self.say(f"run {test.runs}: {name} fails after {point}")
            self.say(f"{name}: {test.runs}/{len(test.points)} points", True)

    def summary(self) -> Iterator[tuple[list[str], bool]]:
        for test in self.tests:
            lines = [f"{test.item.nodeid}: {_headline(test)}", *_out_of_reach(test)]
            for cause in test.causes.values():
                lines += cause.account(_explanation(cause))
            if test.causes and not test.resumes:
                cure = f"To restart the ranks, add {_settings.option('restarts')}=1."
                lines.append(f"  Its survivors had to cope alone. {cure}")
            yield lines, bool(test.causes)


@contextlib.contextmanager
def _in_place_of_its_own(*faults: PlannedFault) -> Iterator[None]:
    """Give a test these faults. They are a setting, so that a failure's bundle replays them."""
    settings = _settings.current()
    _settings.use(dataclasses.replace(settings, faults=injection.as_text(faults)))
    try:
        yield
    finally:
        _settings.use(settings)


def _in_order(points: list[_CrashPoint]) -> list[_CrashPoint]:
    """Every place once before any comes again, on another rank or in another round of a loop."""
    visits: Counter[tuple[int | None, str]] = Counter()
    ranks: dict[str, list[int | None]] = {}
    keys = {}
    for point in sorted(points, key=lambda point: point.fault.rank or 0):
        rank, others = point.fault.rank, ranks.setdefault(point.place, [])
        if rank not in others:
            others.append(rank)
        promise = _PROMISE.get(point.fault.at, _PROMISE_OF_A_STEP)
        keys[point] = visits[rank, point.place] + others.index(rank), promise
        visits[rank, point.place] += 1
    return sorted(keys, key=keys.__getitem__)


def _headline(test: _CrashedTest) -> str:
    if not (test.shown and test.shown.passed):
        return "it does not pass as it is written, so no crash was tried"
    if not test.points:
        return "its ranks come to no point, so no crash was tried"
    left = len(test.points) + test.unlisted - test.runs - test.missed
    text = f"survives {test.runs - test.failures} of {rates.counted(test.runs, 'crash point')}"
    if test.missed:
        text += f"; {test.missed} more did not come again, as its runs differ"
    return f"{text}; {left} more were NOT TRIED" if left else text


def _out_of_reach(test: _CrashedTest) -> Iterator[str]:
    """What the headline cannot count. Nothing tells whether native code wrote, so it always may."""
    if test.later_starts:
        later = rates.counted(test.later_starts, "later start")
        yield f"  Only its first ranks are crashed. NOT TRIED: {later} of new ranks."
    if test.shown and test.shown.passed:
        writes = sum(point.fault.at == injection.WRITE for point in test.points)
        yield f"  It has {rates.counted(writes, 'write point')}. {_NATIVE_WRITERS}"


def _explanation(cause: FoundCause) -> Iterator[str]:
    yield from (f"after {point}" for point in cause.triggers[:_MOST_SHOWN])
    if cause.replays:
        yield f"the first came back in {sum(cause.replays)} of {len(cause.replays)} replays"
