"""Running one pytest item more than once: repeats, retries, and the trials of hunt and bisect."""

import functools
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import pytest

from rankwise import _patches, _secrets, _settings
from rankwise._formats.schema import StoredCause
from rankwise._plugin.keys import BUNDLE, FLAKY
from rankwise._plugin.outcomes import cause_of, property_of

_FIRST_FAILURE = "failure before the retry"


def rerun_options() -> list[str]:
    return _settings.as_options(_settings.for_rerun(_settings.current()))


def command_for(search: str, test: str) -> str:
    """The command that hunts in `test`, or bisects it, with this run's settings."""
    options = rerun_options()
    return shlex.join(["rankwise", search, test, *(["--", *options] if options else [])])


@dataclass
class Trial:
    """One run of a test, which pytest's reporters have not been told about."""

    item: pytest.Item
    reports: list[pytest.TestReport]
    subtest_failed: bool  # a subtest outside the ranks goes to the reporters by itself

    @property
    def failure(self) -> pytest.TestReport | None:
        return next((report for report in self.reports if report.failed), None)

    @property
    def failed(self) -> bool:
        return self.subtest_failed or self.failure is not None

    @property
    def passed(self) -> bool:
        return not self.subtest_failed and all(report.passed for report in self.reports)

    @property
    def skipped(self) -> bool:
        return not self.failed and any(
            report.skipped and not hasattr(report, "wasxfail") for report in self.reports
        )

    @property
    def cause(self) -> StoredCause:
        return cause_of(self.failure) if self.failure else StoredCause("a subtest failed")

    @property
    def headline(self) -> str:
        return self.cause.summary

    @property
    def bundle(self) -> str | None:
        return next(filter(None, (property_of(report, BUNDLE) for report in self.reports)), None)

    def discard(self) -> None:
        """Delete the bundle of an attempt that will not be shown."""
        if self.bundle:
            Path(self.bundle).unlink(missing_ok=True)

    def label(self, name: str, value: object) -> None:
        for report in self.reports:
            report.user_properties.append((name, value))

    def publish(self) -> None:
        hook, place = self.item.ihook, {"nodeid": self.item.nodeid, "location": self.item.location}
        hook.pytest_runtest_logstart(**place)
        self.log()
        hook.pytest_runtest_logfinish(**place)

    def log(self) -> None:
        for report in self.reports:
            self.item.ihook.pytest_runtest_logreport(report=report)


@functools.cache
def _protocol() -> Any:
    """pytest's way to run a test, once it is sure that what we undo between runs is still there."""
    _patches.get("_pytest.nodes:Item._report_sections")
    _patches.get("_pytest.unittest:TestCaseFunction._excinfo")
    return _patches.get("_pytest.runner:runtestprotocol")


def _attempt(item: pytest.Item, nextitem: pytest.Item | None) -> Trial:
    properties, failures = list(item.user_properties), item.session.testsfailed
    reports = _protocol()(item, log=False, nextitem=nextitem)
    # An item gathers these as it runs, and the next attempt must not inherit them.
    item.user_properties[:] = properties
    item._report_sections.clear()
    vars(item).pop("_excinfo", None)
    return Trial(item, reports, item.session.testsfailed > failures)


def _keeping(node: object) -> pytest.Item:
    """A `nextitem` that keeps `node` set up and nothing below it: pytest only walks its chain."""
    return cast(pytest.Item, node)


class Trials:
    """A plugin that runs tests on request, and keeps their reports from the reporters."""

    def __init__(self, config: pytest.Config) -> None:
        self._latest: Trial
        self._environment, self._directory = dict(os.environ), os.getcwd()
        config.pluginmanager.register(self)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        self._latest = _attempt(item, nextitem)
        return True

    def one(self, item: pytest.Item, nextitem: pytest.Item | None) -> Trial:
        # Through the hook, as other plugins wrap it to prepare for each test.
        item.ihook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        if item.session.shouldstop:
            raise item.session.Interrupted(item.session.shouldstop)
        if nextitem is None:
            self._restore()
        return self._latest

    def _restore(self) -> None:
        """What a test's setUp left in this process would reach the ranks of the next run."""
        os.chdir(self._directory)
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment)

    def series(self, items: Sequence[pytest.Item]) -> Iterator[Trial]:
        """Run `items` as a session of their own would: on new ranks, all torn down at the end."""
        for item, nextitem in zip(items, [*items[1:], None], strict=True):
            yield self.one(item, nextitem)


class RepeatsAndRetries:
    """The plugin behind --rankwise-repeat and --rankwise-retries."""

    def __init__(self, repeat: int, retries: int) -> None:
        self._repeat, self._retries = repeat, retries

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        for left in reversed(range(self._repeat)):
            item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
            self._with_retries(item, _keeping(item.parent) if left else nextitem).log()
            item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
            if item.session.shouldfail or item.session.shouldstop:
                break
        return True

    def _with_retries(self, item: pytest.Item, nextitem: pytest.Item | None) -> Trial:
        first = latest = _attempt(item, nextitem)
        for failures in range(1, self._retries + 1):
            # A teardown may be a whole class's, and running this one test again would not try it.
            if latest.failure is None or latest.reports[-1].failed or latest.subtest_failed:
                break
            if item.session.shouldstop or not _end_ranks(latest):
                break
            latest = _attempt(item, nextitem)
            if latest.passed:
                _mark_flaky(latest, first, failures)
                return latest
        if latest.reports[-1].failed and not first.reports[-1].failed:
            first.reports[-1] = latest.reports[-1]
        return first

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, Any] | None:
        if report.when == "call" and report.passed and property_of(report, FLAKY):
            return "flaky", "R", ("FLAKY", {"yellow": True})
        return None

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (reports := terminalreporter.stats.get("flaky")):
            return
        lines = [f"FLAKY {report.nodeid}: {property_of(report, FLAKY)}" for report in reports]
        terminalreporter.section("passed only on a retry", yellow=True)
        for line, report in zip(lines, reports, strict=True):
            terminalreporter.line(f"{line}\n{dict(report.sections)[_FIRST_FAILURE].rstrip()}\n")
        if path := os.environ.get("TEST_WARNINGS_OUTPUT_FILE"):  # Bazel's
            with open(path, "a", encoding="utf-8", errors="backslashreplace") as warnings:
                print(*map(_secrets.cut, lines), sep="\n", file=warnings)


def _end_ranks(failed: Trial) -> bool:
    """Tear down the test's class and module, and with them any ranks that outlived the failure."""
    item, tear_down = failed.item, _patches.get("_pytest.runner:SetupState.teardown_exact")
    call = pytest.CallInfo.from_call(
        lambda: tear_down(item.session._setupstate, _keeping(item.session)),
        "teardown",
        reraise=(KeyboardInterrupt, pytest.exit.Exception),
    )
    if call.excinfo is not None:
        failed.reports[-1] = item.ihook.pytest_runtest_makereport(item=item, call=call)
    return call.excinfo is None


def _mark_flaky(passed: Trial, first: Trial, failures: int) -> None:
    assert first.failure is not None
    passed.label(FLAKY, f"failed {failures} of {failures + 1} attempts: {first.headline}")
    if first.bundle:
        passed.label(BUNDLE, first.bundle)
    for report in passed.reports:
        report.sections.append((_FIRST_FAILURE, first.failure.longreprtext))
