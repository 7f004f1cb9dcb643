"""What pytest's reports say: the one reading of them for records, bundles, hunts and budgets."""

from collections.abc import Sequence
from typing import Any

import pytest

from rankwise._diagnosis import stack_text
from rankwise._events.causes import CauseFacts
from rankwise._formats import properties, schema
from rankwise._formats.schema import NEVER_CALLED, StoredCause

PytestReport = pytest.TestReport | pytest.CollectReport

# Attributes of a report. They hold plain data, which xdist can send from a worker.
_FACTS, _LINES = "rankwise_facts", "rankwise_lines"
_LISTED = pytest.StashKey[dict[str, dict[str, str]]]()  # by property: each line, and its subject


def add_line(item: pytest.Item, name: str, line: str, subject: str = "") -> None:
    """Add to a property that has a line for each thing. `subject` is for `lines_of`."""
    listed = item.stash.setdefault(_LISTED, {})
    lines = listed[name] = {**listed.get(name, {}), line: subject}
    _set_property(item.user_properties, name, "\n".join(lines))


def lines_of(report: object, name: str) -> dict[str, str]:
    """The lines that `add_line` gave the report's test, each with its subject."""
    return dict(getattr(report, _LINES, {}).get(name, {}))


def complete(report: pytest.TestReport, item: pytest.Item, error: BaseException | None) -> None:
    """Put on a new report, as data, what its text and properties only say in words."""
    if listed := item.stash.get(_LISTED, None):
        setattr(report, _LINES, dict(listed))
        if report.when == "teardown":  # a repeat of the test starts without lines
            del item.stash[_LISTED]
    if facts := getattr(error, _FACTS, None):
        setattr(report, _FACTS, schema.dump(facts))
        places = (f"{frame.file}:{frame.line}" for frame in facts.frames if not frame.quoted)
        label(report, item, properties.FRAMES, "\n".join(places))


def label(report: pytest.TestReport, item: pytest.Item, name: str, value: str) -> None:
    """The item gets the property too, since JUnit takes those of a test's last report."""
    for pairs in (item.user_properties, report.user_properties):
        _set_property(pairs, name, value)


def _set_property(pairs: list[tuple[str, object]], name: str, value: str) -> None:
    pairs[:] = [*(pair for pair in pairs if pair[0] != name), (name, value)]


def property_of(report: object, name: str) -> Any:
    return dict(getattr(report, "user_properties", ())).get(name)


def cause_of(report: PytestReport) -> StoredCause:
    text = report.longreprtext
    crash = getattr(report.longrepr, "reprcrash", None)
    # Without a crash line, the cause is the last line of a traceback.
    lines = crash.message.splitlines() if crash else text.splitlines()[-1:]
    summary = lines[0].removeprefix("E   ") if lines else "failed"
    if hasattr(report, _FACTS):
        facts = schema.load(CauseFacts, getattr(report, _FACTS))
    else:  # the failure came from outside the ranks, and the text is pytest's
        facts = CauseFacts(message=summary, frames=stack_text.of_failure(text))
    return StoredCause(summary, text, facts=facts)


def output_of(report: PytestReport) -> str:
    return "".join(f"--- {title} ---\n{text}\n" for title, text in report.sections)


def deciding(reports: Sequence[PytestReport]) -> PytestReport:
    """Of the reports of one run of a test, the one that gives its outcome."""
    failed = (report for report in reports if report.failed)
    # Subtests come before their test's own report.
    calls = (report for report in reversed(reports) if report.when == "call")
    return next(failed, None) or next(calls, None) or reports[0]


def outcome_of(report: PytestReport) -> tuple[str, str]:
    """The outcome and the reason, as a run record has them, of a `deciding` report."""
    expected = getattr(report, "wasxfail", None)
    if report.skipped and expected is not None:
        return ("xfailed" if report.when == "call" else "skipped"), expected
    if report.skipped:
        said = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        return "skipped", said.removeprefix("Skipped: ")
    if report.passed and report.when != "call":
        return "skipped", NEVER_CALLED
    return str(report.outcome), ""


class ResultListener:
    """A base for plugins that want each run of a test once, with all of its reports."""

    def __init__(self) -> None:
        self.pending: dict[str, list[PytestReport]] = {}

    def on_failure(self, report: PytestReport) -> None:
        """Called at once, while the test may still have phases to run."""

    def on_result(self, reports: Sequence[PytestReport]) -> None:
        raise NotImplementedError

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.on_failure(report)
        if not report.passed:
            self.on_result([report])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.on_failure(report)
        self.pending.setdefault(report.nodeid, []).append(report)
        if report.when not in ("setup", "call"):  # xdist has a word of its own for a crash
            self.on_result(self.pending.pop(report.nodeid))
