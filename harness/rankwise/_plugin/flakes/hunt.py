"""The pytest run behind `rankwise hunt`. Each test is reported once, when the hunt is over."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest

from rankwise._diagnosis.signature import FailureSignature, signature
from rankwise._diagnosis.text import printable
from rankwise._flakes import explore, rates, schedule, shrink
from rankwise._flakes.schedule import Delay
from rankwise._plugin.flakes.hunting import HuntProgress, bundle_name, discard
from rankwise._plugin.flakes.perturb import Perturber
from rankwise._plugin.flakes.reruns import Attempt, Trials, command_for
from rankwise._plugin.keys import BUNDLING, RUNS
from rankwise._supervisor.plan import Plan
from rankwise._supervisor.rank_set import RankSet

_REPLAYS = 5
_SAMPLES = 4  # failures of one cause whose delays are searched
_SHRINK_SECONDS = 120.0  # for one cause
_SHARE_OF_LIMIT = 0.1  # of a test's time limit, which its delays must not make it miss


class _OutOfTime(Exception):
    pass


@dataclass
class _FoundCause:
    signature: FailureSignature
    sample: Attempt
    delays: list[Delay]
    history: list[str]  # the tests before the sample on its ranks
    failures: list[list[Delay]] = field(default_factory=list)  # the delays of each
    shrunk: bool = False
    replays: tuple[int, int] | None = None  # how many failed, of how many


@dataclass
class _HuntedTest:
    explorer: explore.Explorer
    runs: int = 0
    ranked: bool = False
    latest: Attempt | None = None
    causes: dict[FailureSignature, _FoundCause] = field(default_factory=dict)

    @property
    def failures(self) -> int:
        return sum(len(cause.failures) for cause in self.causes.values())


def _allowed(delays: Sequence[Delay], test: Plan, world: RankSet) -> list[Delay]:
    limit = test.timeout or world.settings.timeout
    return explore.within(list(delays), 1000 * limit * _SHARE_OF_LIMIT)


class Hunt:
    def __init__(self, runs: int | None, seconds: float | None, seed: int) -> None:
        self._runs, self._seconds, self._seed = runs, seconds or math.inf, seed
        self._records: dict[pytest.Item, _HuntedTest] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if session.testsfailed or session.config.option.collectonly or not session.items:
            return None
        self._config = config = session.config
        self._say = HuntProgress(config).say
        self._trials, self._perturber = Trials(config), Perturber(config)
        for item in session.items:
            self._records[item] = _HuntedTest(explore.Explorer(self._seed, item.nodeid))
        try:
            self._search(session.items)
            deadline = time.monotonic() + self._seconds
            for record in self._records.values():
                for cause in record.causes.values():
                    self._explain(cause, min(deadline, time.monotonic() + _SHRINK_SECONDS))
        finally:
            self._say("")
            self._publish()
        return True

    def _search(self, items: Sequence[pytest.Item]) -> None:
        self._began = time.monotonic()
        self._say(f"hunting in {rates.counted(len(items), 'test')} with --seed {self._seed}")
        files = [list(same) for _, same in itertools.groupby(items, lambda item: item.path)]
        if self._seconds < math.inf or len(files) == 1:  # every test gets its share of the time
            self._run_through(items, "")
            return
        for number, same in enumerate(files, 1):  # only a few files' imports are kept warm
            self._run_through(same, f"file {number}/{len(files)}, ")

    def _run_through(self, items: Sequence[pytest.Item], where: str) -> None:
        """A run goes through the tests in order, so a class's ranks never see a test twice."""
        for run in itertools.islice(itertools.count(1), self._runs):
            for item, nextitem in zip(items, [*items[1:], None], strict=True):
                last = run > 1 and self._elapsed >= self._seconds
                self._try(item, None if last else nextitem, run)
                failures = sum(record.failures for record in self._records.values())
                count = f"{run}/{self._runs}" if self._runs else run
                self._say(f"{where}run {count}: {failures} failed, {self._elapsed:.0f} s", True)
                if last:
                    return
            all_skip = not any(self._records[item].runs for item in items)
            if all_skip or self._elapsed >= self._seconds:
                return

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _try(self, item: pytest.Item, nextitem: pytest.Item | None, run: int) -> None:
        record, perturber = self._records[item], self._perturber
        perturber.survey = record.explorer.wants_survey
        perturber.choose = lambda test, world: _allowed(
            record.explorer.draw(world.size), test, world
        )
        attempt = self._trials.one(item, nextitem)
        record.explorer.learn(perturber.points)
        record.ranked |= perturber.result is not None
        if not (attempt.skipped and record.runs):
            record.latest = attempt
        record.runs += not attempt.skipped
        if not attempt.failed:
            return
        key = self._signature(attempt)
        if key in record.causes:
            discard(attempt)
        else:
            cause = _FoundCause(key, attempt, perturber.taken, perturber.history)
            record.causes[key] = cause
            self._say(printable(f"run {run}: {item.nodeid}: {attempt.headline}"))
        record.causes[key].failures.append(perturber.taken)

    def _signature(self, attempt: Attempt) -> FailureSignature:
        result = self._perturber.result
        if result is not None and result.verdict.causes:
            return signature(result.verdict.causes[0].facts)
        return signature(attempt.cause.facts)

    def _replay(
        self,
        cause: _FoundCause,
        items: Sequence[pytest.Item],
        deadline: float,
        delays: Sequence[Delay],
    ) -> Attempt | None:
        """The attempt at the last of `items`, if it failed for this cause."""
        if time.monotonic() >= deadline:
            raise _OutOfTime
        name = cause.sample.item.nodeid
        self._perturber.survey = False
        self._perturber.choose = lambda test, world: (
            _allowed(delays, test, world) if test.name == name else []
        )
        *others, attempt = self._trials.series(items)
        same = attempt.failed and self._signature(attempt) == cause.signature
        for unwanted in others if same else [*others, attempt]:
            discard(unwanted)
        return attempt if same else None

    def _explain(self, cause: _FoundCause, deadline: float) -> None:
        """Shrink the cause's delays, and take as its sample a failure under those alone."""
        target = cause.sample.item
        if not self._records[target].ranked:
            return
        self._say(printable(f"shrinking the delays of {target.nodeid}"))
        earlier = [item for item in self._records if item.nodeid in cause.history]
        with contextlib.suppress(_OutOfTime):
            for items in [[target], [*earlier, target]] if earlier else [[target]]:
                replay = functools.partial(self._replay, cause, items, deadline)
                self._config.stash[BUNDLING] = False
                delays = shrink.delays_that_matter(cause.failures[:_SAMPLES], replay)
                if delays is not None:
                    break
            self._config.stash[BUNDLING] = True
            for tried in range(1, _REPLAYS + 1):
                failed = cause.replays[0] if cause.replays else 0
                if attempt := replay(cause.delays if delays is None else delays):
                    discard(cause.sample)
                    cause.sample, cause.delays = attempt, self._perturber.taken
                    cause.history, cause.shrunk = self._perturber.history, delays is not None
                cause.replays = (failed + bool(attempt), tried)

    def _publish(self) -> None:
        for record in self._records.values():
            samples = [cause.sample for cause in record.causes.values()]
            if shown := samples[0] if samples else record.latest:
                shown.label(RUNS, f"{record.runs - record.failures}/{record.runs}")
                shown.publish()

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._records and not session.exitstatus and not self._tried():
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def _tried(self) -> dict[pytest.Item, _HuntedTest]:
        return {item: record for item, record in self._records.items() if record.runs}

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._records:
            return
        terminalreporter.section(f"hunt with --seed {self._seed}")
        records = sorted(self._records.items(), key=lambda pair: bool(pair[1].causes))
        for item, record in records:
            for line in _account(item, record):
                terminalreporter.line(printable(line), red=bool(record.causes))
        if not self._tried():
            terminalreporter.line("No test ran, so this hunt shows nothing.", red=True)


def _account(item: pytest.Item, record: _HuntedTest) -> list[str]:
    if not record.runs:
        return [f"{item.nodeid}: {'skipped' if record.latest else 'not run'}"]
    plain = "" if record.ranked else "; it started no ranks, so nothing was delayed"
    lines = [f"{item.nodeid}: {rates.describe(record.failures, record.runs)}{plain}"]
    for cause in sorted(record.causes.values(), key=lambda cause: -len(cause.failures)):
        lines.append(f"  {len(cause.failures)} x {cause.sample.headline}")
        lines += [f"    {line}" for line in _explanation(cause)]
    return lines


def _explanation(cause: _FoundCause) -> list[str]:
    lines = []
    lengths = ", ".join(f"{delay.ms:g} ms" for delay in cause.delays)
    if cause.shrunk and cause.delays:
        lines.append(f"fails when {schedule.describe(cause.delays)} (by {lengths})")
    elif cause.shrunk:
        lines.append("fails with no delay at all")
    elif cause.delays:
        lines.append("not narrowed down; it failed with these delays, which may not be to blame:")
        lines += [f"  {delay}" for delay in cause.delays]
    if cause.shrunk and cause.history:
        command = command_for("bisect", cause.sample.item.nodeid)
        lines.append(f"only after earlier tests on the same ranks; to find which: {command}")
    if cause.replays:
        lines.append("came back in {} of {} replays".format(*cause.replays))
    if bundle := bundle_name(cause.sample):
        lines.append(f"bundle: {bundle}")
    return lines
