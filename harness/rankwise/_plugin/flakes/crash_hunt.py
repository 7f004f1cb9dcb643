"""The pytest run behind `rankwise hunt --crashes`: a rank is killed at each point in turn."""

import dataclasses
import math
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pytest

from rankwise import _settings
from rankwise._diagnosis.signature import FailureSignature, signature
from rankwise._diagnosis.text import printable
from rankwise._events import injection
from rankwise._events.commands import Call
from rankwise._events.injection import PlannedFault
from rankwise._flakes import rates
from rankwise._plugin.flakes.hunting import HuntProgress, bundle_name, discard
from rankwise._plugin.flakes.reruns import Attempt, Trials
from rankwise._plugin.keys import BUNDLING, RUNS
from rankwise._plugin.runner import runner_of
from rankwise._supervisor.plan import Outcome, Plan
from rankwise._supervisor.rank_set import Extension, RankSet

_REPLAYS = 5
_MOST_SHOWN = 5  # points, for one cause
# A crash in the files leaves most behind, and one before a message least.
_PROMISE = {injection.WRITE: 0, injection.FILE: 1, injection.COLLECTIVE: 3, "send": 4, "recv": 4}


@dataclass(frozen=True)
class _CrashPoint:
    fault: PlannedFault
    place: str

    def __str__(self) -> str:
        return f"a crash of rank {self.fault.rank} {self.place}: {self.fault!r}"


@dataclass
class _CrashCause:
    sample: Attempt
    points: list[_CrashPoint] = field(default_factory=list)
    replays: int = 0  # that failed again, at its first point


@dataclass
class _CrashedTest:
    shown: Attempt  # its run as it is written
    points: list[_CrashPoint] = field(default_factory=list)
    tried: int = 0
    missed: int = 0  # points that the rank did not come to again
    causes: dict[FailureSignature, _CrashCause] = field(default_factory=dict)
    resumes: bool = False


class _Lister(Extension):
    """Has the first ranks of a test list their points, and keeps how the last ones ended."""

    def __init__(self) -> None:
        self.begin(listing=False)

    def begin(self, listing: bool) -> None:
        self._listing, self.resumes = listing, False
        self.points: list[_CrashPoint] = []
        self.unfired = False

    def in_ranks(self, test: Plan, world: RankSet) -> Call | None:
        return Call("rankwise._rank.points:counted", {"listing": True}) if self._listing else None

    def concluded(self, test: Plan | None, world: RankSet, result: Outcome) -> None:
        self.unfired |= any(cause.unfired for cause in result.verdict.causes)
        if test is not None and self._listing:
            self._listing, self.resumes = False, test.expectation.resumes
            for note in (note for note in result.notes if note.topic == "fault point"):
                fault = PlannedFault("kill", note.rank, at=note.body["at"], nth=note.body["nth"])
                self.points.append(_CrashPoint(fault, note.body["place"]))


def _in_order(points: list[_CrashPoint]) -> list[_CrashPoint]:
    """Every place once before any comes again, on another rank or in another round of a loop."""
    visits: Counter[tuple[int | None, str]] = Counter()
    ranks: dict[str, list[int | None]] = {}
    keys = {}
    for point in sorted(points, key=lambda point: point.fault.rank or 0):
        rank, others = point.fault.rank, ranks.setdefault(point.place, [])
        if rank not in others:
            others.append(rank)
        keys[point] = (
            visits[rank, point.place] + others.index(rank),
            _PROMISE.get(point.fault.at, 2),
        )
        visits[rank, point.place] += 1
    return sorted(keys, key=keys.__getitem__)


class CrashHunt:
    def __init__(self, runs: int | None, seconds: float | None) -> None:
        self._runs, self._seconds = runs, seconds or math.inf
        self._records: dict[pytest.Item, _CrashedTest] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if session.testsfailed or session.config.option.collectonly or not session.items:
            return None
        self._config = config = session.config
        self._trials, self._progress, self._lister = Trials(config), HuntProgress(config), _Lister()
        runner_of(config).session.extensions.append(self._lister)
        try:
            for item in session.items:
                self._search(item, self._seconds / len(session.items))
        finally:
            self._progress.say("")
            for record in self._records.values():
                failures = sum(len(cause.points) for cause in record.causes.values())
                shown = next((cause.sample for cause in record.causes.values()), record.shown)
                if record.tried:
                    shown.label(RUNS, f"{record.tried - failures}/{record.tried}")
                shown.publish()
        return True

    def _run(
        self, item: pytest.Item, faults: list[PlannedFault] | None, bundles: bool = True
    ) -> Attempt:
        """With None, the test has its own faults. With none, it lists its points."""
        settings = _settings.current()
        if faults is not None:
            _settings.use(dataclasses.replace(settings, faults=injection.as_text(faults)))
        self._config.stash[BUNDLING] = bundles
        self._lister.begin(listing=faults == [])
        try:
            return self._trials.one(item, None)
        finally:
            _settings.use(settings)

    def _search(self, item: pytest.Item, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        record = self._records[item] = _CrashedTest(self._run(item, None))
        if not record.shown.passed:
            return
        self._run(item, [], bundles=False)  # it may well fail, if it counts on its own faults
        record.points, record.resumes = _in_order(self._lister.points), self._lister.resumes
        for point in record.points[: self._runs]:
            if record.tried and time.monotonic() >= deadline:
                break
            self._try(item, record, point)
            self._progress.say(f"{item.nodeid}: {record.tried}/{len(record.points)} points", True)
        for key, cause in record.causes.items():
            for _ in range(_REPLAYS):
                again = self._run(item, [cause.points[0].fault], bundles=False)
                cause.replays += again.failed and _signature(again) == key

    def _try(self, item: pytest.Item, record: _CrashedTest, point: _CrashPoint) -> None:
        attempt = self._run(item, [point.fault])
        missed = self._lister.unfired or attempt.skipped
        record.tried, record.missed = record.tried + (not missed), record.missed + missed
        if missed or not attempt.failed:
            discard(attempt)
            return
        cause = record.causes.setdefault(_signature(attempt), _CrashCause(attempt))
        cause.points.append(point)
        if cause.sample is attempt:
            self._progress.say(printable(f"run {record.tried}: {item.nodeid} fails after {point}"))
        else:
            discard(attempt)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        tried = any(record.tried for record in self._records.values())
        if self._records and not (session.exitstatus or tried):
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._records:
            terminalreporter.section("hunt for crashes")
        for item, record in self._records.items():
            for line in (f"{item.nodeid}: {_headline(record)}", *_details(record)):
                terminalreporter.line(printable(line), red=bool(record.causes))


def _signature(attempt: Attempt) -> FailureSignature:
    return signature(attempt.cause.facts)


def _headline(record: _CrashedTest) -> str:
    if not record.shown.passed:
        return "it does not pass as it is written, so no crash was tried"
    if not record.points:
        return "its ranks come to no point, so no crash was tried"
    failures = sum(len(cause.points) for cause in record.causes.values())
    left = len(record.points) - record.tried - record.missed
    text = f"survives {record.tried - failures} of {rates.counted(record.tried, 'crash point')}"
    if record.missed:
        text += f"; {record.missed} more did not come again, as its runs differ"
    return f"{text}; {left} more were NOT TRIED" if left else text


def _details(record: _CrashedTest) -> list[str]:
    lines = []
    for cause in record.causes.values():
        lines.append(f"  {len(cause.points)} x {cause.sample.headline}")
        lines += [f"    after {point}" for point in cause.points[:_MOST_SHOWN]]
        lines.append(f"    the first came back in {cause.replays} of {_REPLAYS} replays")
        if bundle := bundle_name(cause.sample):
            lines.append(f"    bundle: {bundle}")
    if record.causes and not record.resumes:
        option = _settings.option("restarts")
        lines.append(f"  Its survivors had to cope alone. To restart the ranks, add {option}=1.")
    return lines
