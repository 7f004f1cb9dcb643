"""The pytest run behind `rankwise bisect`: it finds the earlier tests that make a test fail."""

import dataclasses
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from rankwise._diagnosis.text import printable
from rankwise._events.reports import Finished, Started
from rankwise._flakes import rates, shrink
from rankwise._plugin.flakes.reruns import Trials, command_for, rerun_options
from rankwise._plugin.keys import BISECT, BUNDLING, EXEMPT
from rankwise._plugin.runner import runner_of
from rankwise._supervisor.plan import Outcome, Plan
from rankwise._supervisor.rank_set import Extension, RankSet

_SHORTEST_HANG = 5.0  # seconds
_HANG_FACTOR = 20  # times what the test takes alone


class Bisect(Extension):
    """`exit_code` is 0 once polluters are found, and 1 if the search ends without any."""

    def __init__(self, path: Path, inside: str, timeout: float | None) -> None:
        self.__name__ = BISECT
        self.exit_code = 2
        self._path, self._inside, self._timeout = path, inside, timeout
        self._hang_after: float | None = None
        self._terminal: Any = None
        self._runs = 0
        self._headline = ""

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if self._is_target(item):
            item.stash[EXEMPT] = True

    def _is_target(self, item: pytest.Item) -> bool:
        return item.nodeid.partition("::")[2] == self._inside and item.path == self._path

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if session.testsfailed:
            return None
        config = session.config
        target = next(filter(self._is_target, session.items), None)
        if target is None:
            names = [item.nodeid for item in session.items]
            close = [name for name in names if self._inside in name] or names
            like = f", such as {close[-1]}" if close else ""
            raise pytest.UsageError(f"{self._inside} is not the id of one test of its file{like}")
        self._target, self._config = target, config
        self._terminal = config.pluginmanager.get_plugin("terminalreporter")
        self._trials = Trials(config)
        runner_of(config).session.extensions.append(self)
        config.stash[BUNDLING] = False
        found, lines = self._search(session.items)
        self.exit_code = 0 if found else 1
        self._terminal.section(f"bisect, in {rates.counted(self._runs, 'run')}")
        for line in lines:
            self._terminal.line(printable(line))
        return True

    def in_ranks(self, test: Plan, world: RankSet) -> None:
        """A hang that is no deadlock would cost the whole timeout in every run."""
        if test.name == self._target.nodeid and self._timeout is not None:
            world.settings = dataclasses.replace(world.settings, timeout=self._timeout)

    def concluded(self, test: Plan | None, world: RankSet, result: Outcome) -> None:
        """Note how long the ranks took, which for the test alone tells what counts as a hang."""
        times = [event.at for event in result.events if isinstance(event, Started | Finished)]
        if test is not None and times:
            self._hang_after = max(_SHORTEST_HANG, _HANG_FACTOR * (max(times) - min(times)))

    def _fails(self, earlier: Sequence[pytest.Item]) -> bool:
        *_, attempt = self._trials.series([*earlier, self._target])
        if attempt.skipped:
            raise pytest.UsageError(f"{self._target.nodeid} is skipped here, so it cannot fail")
        self._runs += 1
        count = f"after {rates.counted(len(earlier), 'test')}" if earlier else "alone"
        outcome = "passes"
        if attempt.failed:
            self._headline, outcome = attempt.headline, f"fails: {attempt.headline}"
        self._terminal.write(
            printable(f"run {self._runs}: {count}, it {outcome}") + "\n", flush=True
        )
        return attempt.failed

    def _search(self, items: list[pytest.Item]) -> tuple[bool, list[str]]:
        name, position = self._target.nodeid, items.index(self._target)
        hunt = f"Try: {command_for('hunt', self._address(self._target))}"
        if self._fails([]):
            return False, [f"{name} fails alone, so no earlier test is to blame.", hunt]
        self._timeout = self._timeout or self._hang_after
        before, after = items[:position], items[position + 1 :]
        earlier = [item for item in before if item.parent is self._target.parent]
        if not (earlier and self._fails(earlier)):
            # Another order may have put any test of its class before it.
            tried, earlier = earlier, before + [i for i in after if i.parent is self._target.parent]
            if earlier == tried or not self._fails(earlier):
                return False, [f"{name} passes after every other test that shares its ranks.", hunt]
        found = shrink.polluters(earlier, self._fails)
        headline = self._headline
        if found is None:
            return False, [f"{name} does not always fail after the same tests: it is flaky.", hunt]
        # If runs pollute each other, all of them fail, and the blame falls on the first test.
        if found == earlier[:1] and self._fails([]):
            return False, [
                f"{name} passed alone at first, and now fails alone. It is flaky, or a test has "
                "left state that outlives the ranks: in a file, or in pytest's own process."
            ]
        command = shlex.join(
            ["pytest", *map(self._address, [*found, self._target]), *rerun_options()]
        )
        return True, [
            f"{name} fails after {'this test' if len(found) == 1 else 'these tests together'}:",
            *(f"  {item.nodeid}" for item in found),
            f"Failure: {headline}",
            f"Rerun: {command}",
        ]

    def _address(self, item: pytest.Item) -> str:
        path = os.path.relpath(item.path, self._config.invocation_params.dir)
        return f"{path}::{item.nodeid.partition('::')[2]}"
