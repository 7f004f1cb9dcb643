"""Decides what a run record means. A run is green only if the record proves it."""

import signal
from dataclasses import dataclass, field

from .._diagnosis import stack_text
from .._events.causes import CauseFacts
from .._formats.run_record import RunRecord
from .._formats.schema import NEVER_CALLED, StoredCause

_NO_TESTS_COLLECTED = 5


@dataclass
class JudgedTest:
    """All the runs of one test."""

    node_id: str
    seconds: float = 0.0
    ran: bool = False
    skip_reason: str | None = None
    causes: list[StoredCause] = field(default_factory=list)
    body_failed: bool = False  # JUnit calls that a failure, and all else that is red an error
    cut_short: bool = False  # its last cause is that pytest ended during it
    properties: list[tuple[str, str]] = field(default_factory=list)
    output: str = ""

    @property
    def is_skipped(self) -> bool:
        return not self.causes and not self.ran and self.skip_reason is not None


@dataclass
class JudgedRun:
    tests: list[JudgedTest]
    errors: list[StoredCause]  # of the run as a whole
    deselected: list[str] = field(default_factory=list)

    @property
    def is_red(self) -> bool:
        return bool(self.errors) or any(test.causes for test in self.tests)


def judge(
    record: RunRecord, exit_code: int | None, stack: str | None, now: float, first_shard: bool
) -> JudgedRun:
    """`exit_code` is None while pytest still runs. `stack` is None unless we were told to stop."""
    run = JudgedRun(_tests(record, first_shard), list(record.errors), record.deselected)
    ending = _abnormal_ending(record, exit_code, stack)
    unfinished = record.interrupted or record.running
    for test in run.tests:
        if test.node_id in unfinished:
            test.seconds, test.cut_short = max(0, now - unfinished[test.node_id]), True
            test.causes.append(
                ending or StoredCause("pytest stopped during this test; see the log")
            )
    if ending and not unfinished:
        run.errors.append(ending)
    if not run.is_red and (doubt := _unproven(record, run.tests, exit_code)):
        run.errors.append(StoredCause(doubt))
    return run


def _tests(record: RunRecord, first_shard: bool) -> list[JudgedTest]:
    selected = dict.fromkeys([*record.selected, *record.running])
    # Every shard collects a skipped file, and only the first reports it.
    results = [r for r in record.results if first_shard or r.test in selected or r.failure]
    names = [*selected, *(r.test for r in results), *(p.test for p in record.failed_phases)]
    tests = {name: JudgedTest(name) for name in names}
    for failed in record.failed_phases:
        test = tests[failed.test]
        if not test.causes:
            test.body_failed = failed.phase == "call"
        test.causes.append(failed.cause)
        test.output = failed.output
    for result in results:
        test = tests[result.test]
        test.seconds += result.seconds
        test.ran |= result.outcome in ("passed", "xfailed")
        if result.outcome == "xfailed":
            test.properties.append(("expected_failure", result.reason))
        elif result.outcome == "skipped" and result.reason != NEVER_CALLED:
            test.skip_reason = result.reason
        test.properties += [(each.name, each.value) for each in result.user_properties]
        test.properties += result.properties.items()
    return list(tests.values())


def _abnormal_ending(
    record: RunRecord, exit_code: int | None, stack: str | None
) -> StoredCause | None:
    if stack is not None:
        message = "timed out or was cancelled: terminated by a signal"
        stack = record.stack_at_termination or stack
        facts = CauseFacts(message=message, frames=stack_text.of_stack(stack))
        return StoredCause(message, stack, facts=facts)
    if record.exit_code is None:
        message = f"the test process {_describe(exit_code)} before pytest finished"
        return StoredCause(message, facts=CauseFacts("runner"))
    return None


def _unproven(record: RunRecord, tests: list[JudgedTest], exit_code: int | None) -> str | None:
    if record.infrastructure:
        return f"an expected failure hid this one: {record.infrastructure[0]}"
    if exit_code not in (0, _NO_TESTS_COLLECTED):
        return f"pytest {_describe(exit_code)}; see the log"
    if missed := [test for test in tests if not test.ran and not test.is_skipped]:
        return f"{len(missed)} of {len(tests)} tests did not run"
    if record.may_run_nothing or any(test.ran for test in tests):
        return None
    if tests:
        reasons = "; ".join(sorted({str(test.skip_reason) for test in tests}))
        return f"every test was skipped, so nothing was tested: {reasons}"
    return "no test was selected, so nothing was tested; check --test_arg"


def _describe(exit_code: int | None) -> str:
    if exit_code is not None and exit_code < 0:
        return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with code {exit_code}"
