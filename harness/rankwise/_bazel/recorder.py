"""The pytest plugin that selects this run's tests and writes their fate to the journal."""

from __future__ import annotations

import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from . import selection
from .journal import Journal


class Recorder:
    def __init__(self, journal: Journal, sources: list[str]) -> None:
        self.session: pytest.Session | None = None
        self._journal = journal
        self._without_tests = {Path(os.path.abspath(source)): source for source in sources}
        self._filter = os.environ.get("TESTBRIDGE_TEST_ONLY", "")
        self._shard_count = int(os.environ.get("TEST_TOTAL_SHARDS") or 1)
        self._shard = int(os.environ.get("TEST_SHARD_INDEX") or 0)
        self._collection_failed = False

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.session = session

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._without_tests.pop(item.path, None)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not report.passed:
            self._without_tests.pop(collector.path, None)
        if report.failed:
            self._collection_failed = True
            self._problem(report, "error")
        elif report.skipped and self._shard == 0:
            self._journal.write("skipped", test=report.nodeid, reason=_skip_reason(report))
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        yield
        if self._collection_failed:
            return
        for source in self._without_tests.values():
            self._refuse(f"{source} has no tests; list a helper in deps, not in srcs")
        wanted = selection.filtered(items, self._filter) if self._filter else items
        if items and not wanted:
            self._refuse(
                f"--test_filter={self._filter} matches none of the {len(items)} tests, "
                f"which are named like {items[0].nodeid}"
            )
        dealt = selection.shards(wanted, self._shard_count)
        ours = dealt[self._shard]
        kept = set(ours)
        if deselected := [item for item in items if item not in kept]:
            config.hook.pytest_deselected(items=deselected)
        self._journal.write(
            "selected",
            tests=[item.nodeid for item in ours],
            may_run_nothing=bool(wanted) and self._shard != selection.witness(dealt),
        )
        items[:] = ours

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._journal.write("started", test=nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._journal.write("ended", test=nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test = report.nodeid
        expected = getattr(report, "wasxfail", None)
        if report.failed:
            self._problem(report, "failure" if report.when == "call" else "error")
            output = "".join(f"--- {title} ---\n{text}\n" for title, text in report.sections)
            self._journal.write("output", test=test, text=output)
        elif report.when == "call" and (report.passed or expected is not None):
            self._journal.write("ran", test=test)
            if report.skipped:
                self._journal.write("properties", test=test, pairs=[("expected_failure", expected)])
        elif report.skipped:
            self._journal.write("skipped", test=test, reason=expected or _skip_reason(report))
        if report.when == "teardown":
            pairs = [(str(name), str(value)) for name, value in report.user_properties]
            self._journal.write("properties", test=test, pairs=pairs)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # pytest reports no exception that an xfail mark absorbs, whatever it was.
        if not report.failed:
            self.pytest_exception_interact(call)
        return report

    def pytest_exception_interact(self, call: pytest.CallInfo[Any]) -> None:
        error = call.excinfo.value if call.excinfo else None
        if getattr(error, "infrastructure", False):
            self._journal.write("infrastructure", message=str(error))

    def pytest_internalerror(self, excrepr: object) -> None:
        self._refuse("pytest failed internally", str(excrepr))

    def _problem(self, report: pytest.TestReport | pytest.CollectReport, tag: str) -> None:
        details = report.longreprtext
        crash = getattr(report.longrepr, "reprcrash", None)
        # Without a crash line, the cause is the last line of a traceback.
        lines = crash.message.splitlines() if crash else details.splitlines()[-1:]
        message = lines[0].removeprefix("E   ") if lines else "failed"
        self._journal.write(
            "problem", test=report.nodeid, tag=tag, message=message, details=details
        )

    def _refuse(self, message: str, details: str = "") -> None:
        self._journal.write("problem", tag="error", message=message, details=details)


def _skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return reason.removeprefix("Skipped: ")
