"""The pytest run behind `rankwise hunt`: it reruns tests, and groups their failures by cause.

A subclass is a search, which chooses what happens at the ranks' points in each run. See
`race_search` and `crash_search`. Each test is reported to pytest once, when the hunt is over.
"""

import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest

from rankwise._diagnosis.signature import FailureSignature, signature
from rankwise._diagnosis.text import printable
from rankwise._plugin.flakes.perturb import Perturber
from rankwise._plugin.flakes.reruns import Trial, Trials
from rankwise._plugin.keys import BUNDLING, RUNS

REPLAYS = 5  # of each cause, to show how surely it comes back


@dataclass
class FoundCause:
    signature: FailureSignature
    sample: Trial  # the failure that is shown, and the only one whose bundle is kept
    # For each failure, what the search had done to the ranks. The sample's comes first.
    triggers: list[Any] = field(default_factory=list)
    replays: list[bool] = field(default_factory=list)  # whether each brought the failure back

    def account(self, explanation: Iterable[str]) -> Iterator[str]:
        yield f"  {len(self.triggers)} x {self.sample.headline}"
        yield from (f"    {line}" for line in explanation)
        if bundle := self.sample.bundle:
            # Under Bazel it lies in a sandbox or on a worker, and the command says where it went.
            in_bazel = "TEST_UNDECLARED_OUTPUTS_DIR" in os.environ
            yield f"    bundle: {os.path.basename(bundle) if in_bazel else bundle}"


@dataclass
class HuntedTest:
    item: pytest.Item
    shown: Trial | None = None  # stands for the test if no cause is found
    runs: int = 0
    causes: dict[FailureSignature, FoundCause] = field(default_factory=dict)

    @property
    def failures(self) -> int:
        return sum(len(cause.triggers) for cause in self.causes.values())


class Hunt:
    title: str  # of its section in the summary

    def __init__(self, runs: int | None, seconds: float | None) -> None:
        self.most_runs, self.seconds = runs, seconds or math.inf
        self.tests: list[Any] = []  # the search adds a HuntedTest for each
        self._said_at = -math.inf

    def search(self, items: Sequence[pytest.Item]) -> None:
        raise NotImplementedError

    def summary(self) -> Iterator[tuple[list[str], bool]]:
        """Groups of lines, each with whether it is bad news."""
        raise NotImplementedError

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if session.testsfailed or session.config.option.collectonly or not session.items:
            return None
        self._config = config = session.config
        self._trials, self.perturber = Trials(config), Perturber(config)
        try:
            self.search(session.items)
        finally:  # after Ctrl-C too
            self.say("")
            for test in self.tests:
                if shown := next((cause.sample for cause in test.causes.values()), test.shown):
                    if test.runs:
                        shown.label(RUNS, f"{test.runs - test.failures}/{test.runs}")
                    shown.publish()
        return True

    def run(self, item: pytest.Item, nextitem: pytest.Item | None = None) -> Trial:
        self._config.stash[BUNDLING] = True
        return self._trials.one(item, nextitem)

    def rerun(self, items: Sequence[pytest.Item], bundles: bool = False) -> Trial:
        """Run the tests on new ranks, and return the attempt at the last."""
        self._config.stash[BUNDLING] = bundles
        *earlier, attempt = self._trials.series(items)
        for unwanted in earlier:
            unwanted.discard()
        return attempt

    def failure_of(self, attempt: Trial) -> FailureSignature | None:
        """`attempt` is the latest. What its ranks said counts, not how a launcher passed it on."""
        if not attempt.failed:
            return None
        result = self.perturber.result
        cause = result.verdict.causes[0] if result and result.verdict.causes else attempt.cause
        return signature(cause.facts)

    def count(self, test: HuntedTest, attempt: Trial, trigger: object) -> bool:
        """Enter the latest attempt as a run of the test. Returns whether it shows a new cause."""
        test.runs += 1
        if (failure := self.failure_of(attempt)) is None:
            return False
        cause = test.causes.setdefault(failure, FoundCause(failure, attempt))
        cause.triggers.append(trigger)
        if cause.sample is not attempt:
            attempt.discard()
        return cause.sample is attempt

    def say(self, text: str, passing: bool = False) -> None:
        """A `passing` line is replaced by the next on a terminal, and rare elsewhere."""
        terminal: Any = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal.isatty():
            end = "\n" if text and not passing else ""
            terminal.write(f"\r\x1b[K{printable(text)}{end}", flush=True)
        elif text and not (passing and time.monotonic() < self._said_at + 5):
            self._said_at = time.monotonic()
            terminal.write(f"{printable(text)}\n", flush=True)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """A hunt that tried nothing must not look like one that found nothing."""
        if self.tests and not (session.exitstatus or any(test.runs for test in self.tests)):
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.tests:
            terminalreporter.section(self.title)
            for lines, is_bad in self.summary():
                for line in lines:
                    terminalreporter.line(printable(line), red=is_bad)
