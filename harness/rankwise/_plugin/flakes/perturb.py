"""The runner's half of `_rank/points`: it arms the ranks, for a hunt or for RANKWISE_SCHEDULE."""

from collections.abc import Callable, Generator
from typing import Any

import pytest

from rankwise._events.commands import Call
from rankwise._events.points import Delay
from rankwise._flakes.schedule import Schedule, short_name
from rankwise._plugin.keys import SCHEDULE, ReportWrapper
from rankwise._plugin.runner import runner_of
from rankwise._supervisor.plan import Outcome, Plan
from rankwise._supervisor.rank_set import Extension, RankSet


class Perturber(Extension):
    """Delays each ranked test as `choose` says, and keeps what came of the latest test."""

    def __init__(self, config: pytest.Config) -> None:
        # It is given the test's name, its number of ranks and its time limit in seconds.
        self.choose: Callable[[str, int, float], list[Delay]] | None = None
        # Whether ranks list the points that they pass: those for delays, if there is a `choose`.
        # Otherwise the test's first ranks list those for faults.
        self.listing = False
        self.results: list[Outcome] = []  # one for each start of the ranks
        self.resumes = False  # whether new ranks would follow a crash of the first
        self._delays: list[Delay] = []
        self._config = config
        config.pluginmanager.register(self)
        runner_of(config).session.extensions.append(self)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self.results, self._delays = [], []
        try:
            return (yield)
        finally:
            if SCHEDULE in self._config.stash:
                del self._config.stash[SCHEDULE]

    def in_ranks(self, test: Plan, world: RankSet) -> Call | None:
        if self.choose is None:
            lists = self.listing and not self.results
            return Call("rankwise._rank.points:counted", {"listing": True}) if lists else None
        self._delays = self.choose(test.name, world.size, test.timeout or world.settings.timeout)
        if self._delays:
            schedule = Schedule(short_name(test.name), tuple(self._delays))
            self._config.stash[SCHEDULE] = schedule.to_json()
        # Even with no delays: torch looks up its RPC server once, maybe in an earlier test.
        arguments = {"delays": self._delays, "listing": self.listing}
        return Call("rankwise._rank.points:delayed", arguments)

    def concluded(self, test: Plan | None, world: RankSet, result: Outcome) -> None:
        if test is not None:
            self.resumes = self.resumes if self.results else test.expectation.resumes
            self.results.append(result)

    @property
    def result(self) -> Outcome | None:
        return self.results[-1] if self.results else None

    def notes(self, topic: str) -> list[Any]:
        """What the ranks said, in the latest start in which they were armed."""
        armed = self.results[-1:] if self.choose else self.results[:1]
        return [note.body for result in armed for note in result.notes if note.topic == topic]

    @property
    def taken(self) -> list[Delay]:
        """The delays that the ranks came to."""
        indices = {body["index"] for body in self.notes("delay")}
        return [delay for index, delay in enumerate(self._delays) if index in indices]


class Replay(Perturber):
    """The plugin behind RANKWISE_SCHEDULE."""

    def __init__(self, config: pytest.Config, text: str) -> None:
        try:
            self._schedule = Schedule.from_json(text)
        except ValueError as error:
            raise pytest.UsageError(f"RANKWISE_SCHEDULE cannot be replayed: {error}") from None
        super().__init__(config)
        delays, test = list(self._schedule.delays), self._schedule.test
        self.choose = lambda name, size, limit: delays if short_name(name) == test else []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> ReportWrapper:
        report = yield
        if report.when == "call" and short_name(item.nodeid) == self._schedule.test:
            # On the report, which unlike this object reaches the terminal from an xdist worker.
            report.rankwise_delays = list(map(str, self.taken))  # type: ignore[attr-defined]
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
