"""The pytest plugin that selects this run's tests and records what only Bazel asks about."""

import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from .. import _settings
from .._formats import durations
from .._formats.run_record import RecordWriter
from .._formats.schema import hardware_name
from . import selection


class BazelPlugin:
    def __init__(self, writer: RecordWriter, sources: list[str]) -> None:
        self.session: pytest.Session | None = None
        self._writer = writer
        self._without_tests = {Path(os.path.abspath(source)): source for source in sources}
        self._filter = os.environ.get("TESTBRIDGE_TEST_ONLY", "")
        self._shard_count = int(os.environ.get("TEST_TOTAL_SHARDS") or 1)
        self._shard = int(os.environ.get("TEST_SHARD_INDEX") or 0)
        self._collection_failed = False

    def pytest_configure(self, config: pytest.Config) -> None:
        # Not before: pytest warns of a plugin that was imported before it asked for it.
        from .._plugin.recording.deselection import Deselection
        from .._plugin.recording.recorder import RunRecorder

        config.pluginmanager.register(RunRecorder(self._writer))
        self._deselection = Deselection(self._writer.deselect)
        config.pluginmanager.register(self._deselection)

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
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        yield
        if self._collection_failed:
            return
        for source in self._without_tests.values():
            self._writer.error(f"{source} has no tests; list a helper in deps, not in srcs")
        wanted = selection.filtered(items, self._filter) if self._filter else items
        if items and not wanted:
            self._writer.error(
                f"--test_filter={self._filter} matches none of the {len(items)} tests, "
                f"which are named like {items[0].nodeid}"
            )
        self._deselection.elsewhere.update(item.nodeid for item in wanted)
        dealt = selection.shards(wanted, self._shard_count, self._recorded_seconds(config, items))
        if self._shard_count > 1 and _settings.current().max_skips:
            print("\nrankwise: shards cannot add up their skips, so the first runs every test")
            dealt = [wanted, *([] for _ in dealt[1:])]
        ours = dealt[self._shard]
        kept = set(ours)
        if deselected := [item for item in items if item not in kept]:
            config.hook.pytest_deselected(items=deselected)
        is_a_check = config.getoption("rankwise_check_quarantine")
        if is_a_check or (wanted and self._shard != selection.shard_that_must_run(dealt)):
            self._writer.allow_running_nothing()
        items[:] = ours

    def _recorded_seconds(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> dict[str, float]:
        """From the files in the tests' folders and above them. The nearest has the last word."""
        if self._shard_count == 1:
            return {}
        header = self._writer.header
        seconds: dict[str, float] = {}
        folders = {folder for item in items for folder in item.path.parents}
        for path in (folder / durations.FILE_NAME for folder in sorted(folders)):
            if path.is_relative_to(config.rootpath) and path.is_file():
                try:
                    recorded = durations.read(path)
                except _settings.UsageError as error:
                    self._writer.error(str(error))
                    raise pytest.UsageError(str(error)) from None
                seconds |= recorded.on(hardware_name(header.hardware, header.simulated))
        return seconds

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
            self._writer.blame_infrastructure(str(error))
