"""Applies quarantine files to a pytest run, and says what they did."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from rankwise import _hardware, _settings
from rankwise._diagnosis.text import printable
from rankwise._flakes import quarantine, rates
from rankwise._flakes.quarantine import QuarantineEntry
from rankwise._plugin.keys import EXEMPT, FLAKY, QUARANTINED, RUNS, CollectWrapper
from rankwise._plugin.outcomes import property_of

_RUNS_NEEDED = "rankwise_runs_needed"  # passes in a row, before a test can return
# By test file or class name: an imported list is long.
_Index = dict[Path | str, list[QuarantineEntry]]


def _inside(node: pytest.Item | pytest.Collector) -> str:
    return "".join(node.nodeid.partition("::")[1:])


def _runs_on(item: pytest.Item) -> str:
    """A device-generic class runs on the device that it was instantiated for."""
    own = _settings.current().device
    wanted = getattr(getattr(item, "cls", None), "device_type", None)
    if isinstance(wanted, str):
        with contextlib.suppress(_hardware.UnknownHardware):
            return _hardware.resolve(wanted, own=own).name
    return own


class Quarantine:
    def __init__(self, config: pytest.Config, file: str | None, mode: str) -> None:
        self.flags: list[str] = []  # entries that need attention
        self.sees_everything = False  # the caller's word that no test lies outside this run
        self._config, self._mode = config, mode
        self._given = Path(os.path.abspath(config.invocation_params.dir / file)) if file else None
        self.files: dict[Path, list[QuarantineEntry]] = {}
        self._index = functools.cache(self._read)
        self._indexes_for = functools.cache(self._find)
        self._children: dict[pytest.Collector, list[pytest.Item | pytest.Collector]] = {}
        self.matched: set[QuarantineEntry] = set()
        self._elsewhere = 0
        self._indexes_for(config.rootpath)  # so that a mistake shows before the slow imports

    @property
    def entries(self) -> list[QuarantineEntry]:
        return [entry for entries in self.files.values() for entry in entries]

    def _find(self, folder: Path) -> list[_Index]:
        """Like conftest.py, a file serves the tests in its folder and below."""
        file = self._given or folder / quarantine.FILE_NAME
        own = [self._index(file)] if self._given or os.path.lexists(file) else []
        climbs = not self._given and self._config.rootpath in folder.parents
        return own + (self._indexes_for(folder.parent) if climbs else [])

    def _read(self, file: Path) -> _Index:
        try:
            self.files[file] = quarantine.read(file)
        except _settings.UsageError as error:
            raise pytest.UsageError(printable(str(error))) from None
        index: _Index = {}
        for entry in self.files[file]:
            for key in {*self._paths(entry)} if entry.path else [entry.cls]:
                index.setdefault(key, []).append(entry)
        return index

    def _paths(self, entry: QuarantineEntry) -> list[Path]:
        bases = (entry.file.parent, self._config.rootpath)
        return [Path(os.path.normpath(base / entry.path)) for base in bases]

    def _matching(self, item: pytest.Item) -> Iterator[QuarantineEntry]:
        inside, owner = _inside(item), getattr(item.parent, "name", "")
        for index in self._indexes_for(item.path.parent):
            for key in (item.path, *itertools.accumulate(owner)):  # a title gives a class's prefix
                yield from (entry for entry in index.get(key, ()) if entry.means(inside))

    def place(self, entry: QuarantineEntry) -> str:
        return f"{os.path.relpath(entry.file, self._config.invocation_params.dir)}:{entry.line}"

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> CollectWrapper:
        """These reports list a file's tests in full, even when the command names only one."""
        report = yield
        if report.passed and not isinstance(collector, pytest.Session):
            self._children[collector] = list(report.result)
        return report

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        kept = []
        for item in items:
            entries = [
                e for e in self._matching(item) if not e.hardware or _runs_on(item) in e.hardware
            ]
            if entries and EXEMPT not in item.stash:
                why = printable(f"({self.place(entries[0])}): {entries[0].why}")
                item.user_properties.append((QUARANTINED, why))
                if self._mode == "only":
                    needed = max(rates.runs_to_clear(entry.rate) for entry in entries)
                    item.user_properties.append((_RUNS_NEEDED, needed))
                if self._mode == "skip":
                    item.add_marker(pytest.mark.skip(reason=f"quarantined {why}"), append=False)
            if entries or self._mode != "only":
                kept.append(item)
        if len(kept) < len(items):
            chosen = set(kept)
            self._config.hook.pytest_deselected(items=[i for i in items if i not in chosen])
            items[:] = kept
        self._flag()

    def _flag(self) -> None:
        nodes = [node for children in self._children.values() for node in children]
        tests = [node for node in nodes if isinstance(node, pytest.Item)]
        scopes = [node for node in nodes if isinstance(node, pytest.File | pytest.Class)]
        self.matched = {entry for test in tests for entry in self._matching(test)}
        for entry in self.entries:
            if entry.expired:
                place = self.place(entry)
                self.flags.append(quarantine.expiry_notice(place, entry.name, entry.expires))
            if entry in self.matched:
                continue
            if self._is_gone(entry, scopes):
                self.flags.append(quarantine.mismatch_notice(self.place(entry), entry.name))
            else:
                self._elsewhere += 1
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output["rankwise_quarantine"] = (self.flags, self._elsewhere)

    def _is_gone(self, entry: QuarantineEntry, scopes: list[pytest.File | pytest.Class]) -> bool:
        """Whether this run has seen every place in which the entry's test could be."""
        if self._config.getoption("lf", False):  # it hides tests as they are collected
            return False
        if entry.path:
            paths = self._paths(entry)
            if not any(map(os.path.exists, paths)):
                # Bazel shows a test only the files of its own target.
                return "TEST_SRCDIR" not in os.environ
            places = [
                scope
                for scope in scopes
                if scope.path in paths and f"{entry.inside}::".startswith(f"{_inside(scope)}::")
            ]
        else:
            places = [
                scope
                for scope in scopes
                if isinstance(scope, pytest.Class) and scope.name.startswith(entry.cls)
            ]
            if not places and self._covers(entry):
                places = scopes
        return all(place in self._children for place in places) if places else self.sees_everything

    def _covers(self, entry: QuarantineEntry) -> bool:
        """Whether the run was asked for all the tests that the entry's file serves."""
        config = self._config
        if self.sees_everything or config.args_source is pytest.Config.ArgsSource.TESTPATHS:
            return True
        folder = config.rootpath if self._given else entry.file.parent
        asked = (os.path.abspath(config.invocation_params.dir / path) for path in config.args)
        return any(map(folder.is_relative_to, asked))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Under xdist, only the workers collect."""
        if found := getattr(node, "workeroutput", {}).get("rankwise_quarantine"):
            self.flags, self._elsewhere = found

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        tests: dict[str, list[pytest.TestReport]] = {}
        for reports in terminalreporter.stats.values():
            for report in reports:
                if isinstance(report, pytest.TestReport) and property_of(report, QUARANTINED):
                    tests.setdefault(report.nodeid, []).append(report)
        lines = [
            f"{self._status(name, reports)} {property_of(reports[0], QUARANTINED)}"
            for name, reports in sorted(tests.items())
        ]
        if self._mode == "only" and not lines:
            lines.append("None of the selected tests is quarantined on this hardware.")
        if self._elsewhere:
            lines.append(f"Entries that match no test of this run: {self._elsewhere}")
        if lines or self.flags:
            terminalreporter.section("quarantine", yellow=True)
            for line in (*lines, *self.flags):
                terminalreporter.line(printable(line), yellow=line in self.flags)

    def _status(self, name: str, reports: list[pytest.TestReport]) -> str:
        if self._mode != "only":
            return f"QUARANTINED {name}, but run" if self._mode == "run" else f"QUARANTINED {name}"
        calls = [r for r in reports if r.when == "call" and (r.passed or hasattr(r, "wasxfail"))]
        passed = sum(not property_of(report, FLAKY) for report in calls)
        tried = len(calls) + sum(r.failed and r.when != "teardown" for r in reports)
        if hunted := property_of(reports[0], RUNS):
            passed, tried = map(int, hunted.split("/"))
        if not tried:
            return f"STAYS {name}: it was skipped, so nothing is known"
        count = f"passed {passed} of {tried}"
        if passed < tried or any(report.failed for report in reports):
            return f"STAYS {name}: {count}"
        if tried < (needed := property_of(reports[0], _RUNS_NEEDED)):
            return f"STAYS {name}: {count}, but it takes {needed} runs to tell"
        return f"CAN RETURN {name}: {count}"
