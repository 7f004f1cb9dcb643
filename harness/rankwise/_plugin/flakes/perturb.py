"""Hands schedules to the ranks, for a hunt or for RANKWISE_SCHEDULE."""

from collections.abc import Callable, Generator
from typing import Any

import pytest

from rankwise._events.commands import Call
from rankwise._flakes.schedule import Delay, Point, Schedule, short_name
from rankwise._plugin.keys import SCHEDULE
from rankwise._plugin.runner import runner_of
from rankwise._supervisor.plan import Outcome, Plan
from rankwise._supervisor.rank_set import Extension, RankSet


class Perturber(Extension):
    """Delays each ranked test as `choose` says, and keeps what came of the latest one."""

    def __init__(self, config: pytest.Config) -> None:
        self.choose: Callable[[Plan, RankSet], list[Delay]] = lambda test, world: []
        self.survey = False  # whether ranks list the points that they come to
        self.result: Outcome | None = None
        self.history: list[str] = []
        self._delays: list[Delay] = []
        self._config = config
        config.pluginmanager.register(self)
        runner_of(config).session.extensions.append(self)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self.result, self.history, self._delays = None, [], []
        try:
            return (yield)
        finally:
            if SCHEDULE in self._config.stash:
                del self._config.stash[SCHEDULE]

    def in_ranks(self, test: Plan, world: RankSet) -> Call:
        self._delays = self.choose(test, world)
        text = Schedule(short_name(test.name), tuple(self._delays)).to_json()
        if self._delays:
            self._config.stash[SCHEDULE] = text
        # Even with no delays: torch looks up its RPC server once, maybe in an earlier test.
        return Call("rankwise._flakes.delays:perturb", {"schedule": text, "survey": self.survey})

    def concluded(self, test: Plan | None, world: RankSet, result: Outcome) -> None:
        if test is not None:
            self.result, self.history = result, list(world.history)

    def _notes(self, topic: str) -> list[Any]:
        notes = self.result.notes if self.result else []
        return [note.body for note in notes if note.topic == topic]

    @property
    def points(self) -> list[Point]:
        return [Point(**body) for body in self._notes("point")]

    @property
    def taken(self) -> list[Delay]:
        """The delays that the ranks came to."""
        indices = {body["index"] for body in self._notes("delay")}
        return [delay for index, delay in enumerate(self._delays) if index in indices]


class Replay:
    """The plugin behind RANKWISE_SCHEDULE."""

    def __init__(self, config: pytest.Config, text: str) -> None:
        try:
            self._schedule = Schedule.from_json(text)
        except ValueError as error:
            raise pytest.UsageError(f"RANKWISE_SCHEDULE cannot be replayed: {error}") from None
        self._perturber = Perturber(config)
        self._perturber.choose = self._choose

    def _choose(self, test: Plan, world: RankSet) -> list[Delay]:
        return list(self._schedule.delays) if short_name(test.name) == self._schedule.test else []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "call" and short_name(item.nodeid) == self._schedule.test:
            # On the report, which unlike this object reaches the terminal from an xdist worker.
            report.rankwise_delays = list(map(str, self._perturber.taken))  # type: ignore[attr-defined]
        return report

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        reports = [report for group in terminalreporter.stats.values() for report in group]
        taken = {delay for report in reports for delay in getattr(report, "rankwise_delays", ())}
        terminalreporter.section(f"schedule of {self._schedule.test}")
        for delay in map(str, self._schedule.delays):
            if delay in taken:
                terminalreporter.line(f"replayed: {delay}")
            else:
                terminalreporter.line(f"NOT REPLAYED, as no rank came there: {delay}", yellow=True)
