"""The search of `rankwise hunt`: it makes ranks late, then finds the delays that matter."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from rankwise._events.points import Delay
from rankwise._flakes import explore, rates, schedule, shrink
from rankwise._plugin.flakes.hunt import REPLAYS, FoundCause, Hunt, HuntedTest
from rankwise._plugin.flakes.reruns import Trial, command_for

_SAMPLES = 4  # failures of one cause whose delays are searched
_SHRINK_SECONDS = 120.0  # for one cause


class _OutOfTime(Exception):
    pass


class _Lateness(NamedTuple):
    """What came before one failure."""

    delays: list[Delay]
    earlier: tuple[str, ...]  # the tests that had run on its ranks
    shrunk: bool = False


@dataclass(kw_only=True)
class _RacedTest(HuntedTest):
    explorer: explore.Explorer
    ranked: bool = False


class RaceSearch(Hunt):
    tests: list[_RacedTest]

    def __init__(self, runs: int | None, seconds: float | None, seed: int) -> None:
        super().__init__(runs, seconds)
        self._seed, self.title = seed, f"hunt with --seed {seed}"

    def search(self, items: Sequence[pytest.Item]) -> None:
        self._began = time.monotonic()
        self.tests = [_RacedTest(i, explorer=explore.Explorer(self._seed, i.nodeid)) for i in items]
        self.say(f"hunting in {rates.counted(len(items), 'test')} with --seed {self._seed}")
        files = [list(same) for _, same in itertools.groupby(self.tests, lambda t: t.item.path)]
        if self.seconds < math.inf or len(files) == 1:  # every test gets its share of the time
            self._run_through(self.tests, "")
        else:  # only a few files' imports are kept warm
            for number, same in enumerate(files, 1):
                self._run_through(same, f"file {number}/{len(files)}, ")
        deadline = time.monotonic() + self.seconds
        for test in self.tests:
            for cause in test.causes.values() if test.ranked else ():
                with contextlib.suppress(_OutOfTime):
                    self._shrink(cause, min(deadline, time.monotonic() + _SHRINK_SECONDS))

    def _run_through(self, tests: Sequence[_RacedTest], where: str) -> None:
        """A run goes through the tests in order, so a class's ranks never see a test twice."""
        following = [*(test.item for test in tests[1:]), None]
        for run in itertools.islice(itertools.count(1), self.most_runs):
            for test, nextitem in zip(tests, following, strict=True):
                last = run > 1 and self._elapsed >= self.seconds
                self._try(test, None if last else nextitem, run)
                failures = sum(each.failures for each in self.tests)
                count = f"{run}/{self.most_runs}" if self.most_runs else run
                self.say(f"{where}run {count}: {failures} failed, {self._elapsed:.0f} s", True)
                if last:
                    return
            all_skip = not any(test.runs for test in tests)
            if all_skip or self._elapsed >= self.seconds:
                return

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _try(self, test: _RacedTest, nextitem: pytest.Item | None, run: int) -> None:
        explorer, perturber = test.explorer, self.perturber
        perturber.listing = explorer.wants_survey
        perturber.choose = lambda name, size, limit: explore.fitting(explorer.draw(size), limit)
        attempt = self.run(test.item, nextitem)
        explorer.learn(body["point"] for body in perturber.notes("point"))
        test.ranked |= perturber.result is not None
        if not (attempt.skipped and test.runs):
            test.shown = attempt
        if not attempt.skipped and self.count(test, attempt, self._lateness()):
            self.say(f"run {run}: {test.item.nodeid}: {attempt.headline}")

    def _lateness(self, shrunk: bool = False) -> _Lateness:
        result = self.perturber.result
        return _Lateness(self.perturber.taken, result.earlier if result else (), shrunk)

    def _replay(
        self,
        cause: FoundCause,
        items: Sequence[pytest.Item],
        deadline: float,
        delays: Sequence[Delay],
        bundles: bool = False,
    ) -> Trial | None:
        """The attempt at the last of `items`, under these delays, if it failed for this cause."""
        if time.monotonic() >= deadline:
            raise _OutOfTime
        self.perturber.listing = False
        self.perturber.choose = lambda name, size, limit: (
            explore.fitting(delays, limit) if name == items[-1].nodeid else []
        )
        attempt = self.rerun(items, bundles)
        if self.failure_of(attempt) == cause.signature:
            return attempt
        attempt.discard()
        return None

    def _shrink(self, cause: FoundCause, deadline: float) -> None:
        """Shrink the cause's delays, and take as its sample a failure under those alone."""
        target, first = cause.sample.item, cause.triggers[0]
        self.say(f"shrinking the delays of {target.nodeid}")
        earlier = [test.item for test in self.tests if test.item.nodeid in first.earlier]
        failures = [trigger.delays for trigger in cause.triggers[:_SAMPLES]]
        for items in [[target], [*earlier, target]] if earlier else [[target]]:
            replay = functools.partial(self._replay, cause, items, deadline)
            if (delays := shrink.delays_that_matter(failures, replay)) is not None:
                break
        for _ in range(REPLAYS):
            if attempt := replay(cause.triggers[0].delays if delays is None else delays, True):
                cause.sample.discard()
                cause.sample, cause.triggers[0] = attempt, self._lateness(delays is not None)
            cause.replays.append(attempt is not None)

    def summary(self) -> Iterator[tuple[list[str], bool]]:
        for test in sorted(self.tests, key=lambda test: bool(test.causes)):
            yield _account(test), bool(test.causes)
        if not any(test.runs for test in self.tests):
            yield ["No test ran, so this hunt shows nothing."], True


def _account(test: _RacedTest) -> list[str]:
    if not test.runs:
        return [f"{test.item.nodeid}: {'skipped' if test.shown else 'not run'}"]
    plain = "" if test.ranked else "; it started no ranks, so nothing was delayed"
    lines = [f"{test.item.nodeid}: {rates.describe(test.failures, test.runs)}{plain}"]
    for cause in sorted(test.causes.values(), key=lambda cause: -len(cause.triggers)):
        lines += cause.account(_explanation(cause))
    return lines


def _explanation(cause: FoundCause) -> Iterator[str]:
    delays, earlier, shrunk = cause.triggers[0]
    if shrunk and delays:
        lengths = ", ".join(f"{delay.ms:g} ms" for delay in delays)
        yield f"fails when {schedule.describe(delays)} (by {lengths})"
    elif shrunk:
        yield "fails with no delay at all"
    elif delays:
        yield "not narrowed down; it failed with these delays, which may not be to blame:"
        yield from (f"  {delay}" for delay in delays)
    if shrunk and earlier:
        command = command_for("bisect", cause.sample.item.nodeid)
        yield f"only after earlier tests on the same ranks; to find which: {command}"
    if cause.replays:
        yield f"came back in {sum(cause.replays)} of {len(cause.replays)} replays"
