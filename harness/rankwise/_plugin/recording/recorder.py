"""The plugin that writes the run record, for --rankwise-record and for the Bazel runner."""

from collections.abc import Callable, Sequence

import pytest

from rankwise._formats import schema
from rankwise._formats.run_record import RecordWriter
from rankwise._formats.schema import FailedPhase, Failure, Property, Result, StoredCause
from rankwise._plugin import outcomes
from rankwise._plugin.keys import ERRORS, FINDINGS
from rankwise._plugin.outcomes import PytestReport, ResultListener


class RunRecorder(ResultListener):
    """Runs where the reports arrive. The writer's owner adds the exit code, once it is final."""

    def __init__(self, writer: RecordWriter, clip: Callable[[str], str] = str) -> None:
        super().__init__()
        self._writer, self._clip = writer, clip

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._writer.select(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._writer.select(ids)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._writer.start(nodeid)

    def pytest_internalerror(self, excrepr: object) -> None:
        self._writer.error("pytest failed internally", self._clip(str(excrepr)))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for reports in self.pending.values():
            if any(report.failed for report in reports):
                self.on_result(reports)
        for message in session.config.stash.get(ERRORS, []):
            self._writer.error(message)

    def _cause(self, report: PytestReport) -> StoredCause:
        return outcomes.cause_of(report).clipped(self._clip)

    def on_failure(self, report: PytestReport) -> None:
        output = self._clip(outcomes.output_of(report))
        self._writer.fail(FailedPhase(report.nodeid, str(report.when), self._cause(report), output))

    def on_result(self, reports: Sequence[PytestReport]) -> None:
        main = outcomes.deciding(reports)
        outcome, reason = outcomes.outcome_of(main)
        findings, failure = getattr(main, FINDINGS, {}), None
        if findings.get("failure"):
            failure = schema.load(Failure, findings["failure"])
        elif main.failed:
            cause = self._cause(main)
            failure = Failure((cause,), cause.detail)
        # Each report repeats the properties that the test had by then.
        pairs = dict.fromkeys(
            (str(name), str(value))
            for report in reports
            for name, value in getattr(report, "user_properties", ())
        )
        ours = {name: value for name, value in pairs if name.startswith("rankwise_")}
        self._writer.add(
            Result(
                main.nodeid,
                outcome,
                findings.get("hardware") or self._writer.header.hardware,
                round(sum(getattr(report, "duration", 0) for report in reports), 4),
                reason,
                ours,
                failure,
                tuple(Property(n, self._clip(value)) for n, value in pairs if n not in ours),
            )
        )
