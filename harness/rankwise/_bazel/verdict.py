"""Decides what a journal means. A run is green only if the journal proves it."""

from __future__ import annotations

import signal

from .journal import Problem, Run

_NO_TESTS_COLLECTED = 5


def conclude(run: Run, exit_code: int | None, stack: str | None, now: float) -> list[Problem]:
    """Adds to `run` the problems that pytest could not report itself, and returns them.

    `exit_code` is None while pytest still runs. `stack` is None unless we were told to stop.
    """
    found = []
    unfinished = run.interrupted or run.unfinished()
    ending = _abnormal_ending(run, exit_code, stack)
    for case in unfinished:
        case.ended = now
        found.append(ending or Problem("error", "pytest stopped during this test; see the log"))
        case.problems.append(found[-1])
    if unfinished:
        return found
    problem = ending or (None if is_red(run) else _unproven(run, exit_code))
    if problem is not None:
        run.problems.append(problem)
        found.append(problem)
    return found


def is_red(run: Run) -> bool:
    return bool(run.problems) or any(case.problems for case in run.cases.values())


def _abnormal_ending(run: Run, exit_code: int | None, stack: str | None) -> Problem | None:
    if stack is not None:
        message = "timed out or was cancelled: terminated by a signal"
        return Problem("error", message, run.stack_at_termination or stack)
    if not run.finished:
        return Problem("error", f"the test process {_describe(exit_code)} before pytest finished")
    return None


def _unproven(run: Run, exit_code: int | None) -> Problem | None:
    cases = run.cases.values()
    if run.infrastructure:
        return Problem("error", f"an expected failure hid this one: {run.infrastructure[0]}")
    if exit_code not in (0, _NO_TESTS_COLLECTED):
        return Problem("error", f"pytest {_describe(exit_code)}; see the log")
    if missed := [case for case in cases if not case.ran and not case.is_skipped]:
        return Problem("error", f"{len(missed)} of {len(cases)} tests did not run")
    if run.may_run_nothing or any(case.ran for case in cases):
        return None
    if cases:
        reasons = "; ".join(sorted({str(case.skip_reason) for case in cases}))
        return Problem("error", f"every test was skipped, so nothing was tested: {reasons}")
    return Problem("error", "no test was selected, so nothing was tested; check --test_arg")


def _describe(exit_code: int | None) -> str:
    if exit_code is not None and exit_code < 0:
        return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with code {exit_code}"
