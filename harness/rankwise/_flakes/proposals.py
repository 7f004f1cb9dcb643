"""Turns the flaky tests of a history into entries for a quarantine file."""

import datetime
from pathlib import Path

from rankwise._diagnosis import words
from rankwise._diagnosis.text import printable
from rankwise._flakes.quarantine import QuarantineEntry
from rankwise._reports import history, results
from rankwise._reports.history import History
from rankwise._reports.matrix import Cell, ResultMatrix

_TERM = datetime.timedelta(days=30)


def propose(found: ResultMatrix) -> str:
    """A test that always fails, or fails on one worker only, gets no entry to hide the cause."""
    flaky: dict[str, list[tuple[Cell, History]]] = {}
    for cell, past in found.troubled:
        test = results.pytest_id(past.test)
        is_wanted = past.state == history.FLAKY and not past.blames_a_worker
        if is_wanted and not past.absence and "::" in test and past.trials[0].entry.is_test:
            flaky.setdefault(test, []).append((cell, past))
    return "\n".join(f"{_entry(test, pairs)}\n" for test, pairs in flaky.items())


def _entry(test: str, pairs: list[tuple[Cell, History]]) -> QuarantineEntry:
    path, separator, inside = printable(test).replace("\n", "\\n").partition("::")
    worst = max((past for _, past in pairs), key=lambda past: past.rate)
    cause = printable(words.first_line(worst.failures[-1].entry.note, 120))
    return QuarantineEntry(
        Path(),
        0,
        path,
        separator + inside,
        reason=f"flaky, failed in {worst.rate_in_words}: {cause}",
        hardware=tuple(dict.fromkeys(cell.latest.hardware for cell, _ in pairs)),
        expires=datetime.date.today() + _TERM,
        rate=worst.rate,
    )
