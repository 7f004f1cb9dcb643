"""Results as Markdown, short enough for a CI job's summary or a comment."""

import re

from rankwise._diagnosis import words
from rankwise._diagnosis.text import printable
from rankwise._reports import history, results
from rankwise._reports.matrix import Cell, ResultMatrix

_MOST_ITEMS = 30
_SECTIONS = {
    "Failed": results.FAILED,
    "Passed only on a retry": results.FLAKY,
    "Left state behind": results.LEAK,
    "Not checked in full": results.UNCHECKED,
    "Quarantined": results.QUARANTINED,
    "Not run": results.NOT_RUN,
}


def _backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _code(text: str) -> str:
    """A code span, in which no markup, link or mention has any effect."""
    text = printable(words.first_line(text))
    fence = "`" * (_backticks(text) + 1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}" if text else ""


def _plain(text: str) -> str:
    """For names that are nearly always plain words, but come from a file."""
    return text if re.fullmatch(r"[\w +-]*( \(simulated\))?( \[[\w.+-]*\])?", text) else _code(text)


def _cell(cell: Cell) -> str:
    counts = results.in_words(cell.counts)
    if cell.status == results.PASSED:
        return counts
    status = "_not run_" if cell.status == results.NOT_RUN else f"**{cell.status}**"
    return f"{status}: {counts}" if counts else status


def _section(title: str, items: list[str]) -> list[str]:
    if more := items[_MOST_ITEMS:]:
        items = [*items[:_MOST_ITEMS], f"and {len(more)} more"]
    return ["", f"### {title}", "", *(f"- {item}" for item in items)] if items else []


def _item(test: str, cell: Cell, note: str) -> str:
    line = f"{_code(test)} in {_code(cell.suite)} on {_plain(cell.hardware)}"
    return f"{line}: {_code(note)}" if note.strip() else line


def render(found: ResultMatrix, proposals: str = "") -> str:
    rows = [["Suite", *map(_plain, found.hardware)], ["---"] * (1 + len(found.hardware))]
    for suite, cells in found.matrix.items():
        rows.append([_code(suite), *map(_cell, cells)])
    lines = [f"## rankwise: {results.in_words(found.counts)}", ""]
    if known := [f"{name} {_code(', '.join(values))}" for name, values in found.origins.items()]:
        lines += ["; ".join(known), ""]
    lines += ["| " + " | ".join(text.replace("|", "\\|") for text in row) + " |" for row in rows]
    lines += _section("Damaged or unfinished files", list(map(_code, found.problems)))
    for state, title in history.TITLES.items():
        tests = [(cell, past) for cell, past in found.troubled if past.state == state]
        lines += _section(title, [_item(past.test, cell, past.in_words) for cell, past in tests])
    workers = [
        f"{_code(each.name)}: {each.failures} of {each.results} results failed; "
        f"tests that failed only there: {each.tests}"
        for each in found.workers
    ]
    lines += _section("Workers", workers)
    for title, status in _SECTIONS.items():
        lines += _section(title, [_item(e.test, cell, e.note) for cell, e in found.having(status)])
    if proposals:
        fence = "`" * max(3, _backticks(proposals) + 1)
        shown = "\n\n".join(printable(proposals).strip().split("\n\n")[:_MOST_ITEMS])
        lines += ["", "### Proposed for quarantine", "", fence, shown, fence]
    return "\n".join(lines) + "\n"
