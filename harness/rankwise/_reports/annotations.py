"""Failures as GitHub's workflow commands, each at the line of the user's code that failed."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from rankwise._diagnosis.text import printable
from rankwise._reports import results
from rankwise._reports.matrix import ResultMatrix
from rankwise._reports.results import Entry

_MOST = 50  # GitHub shows no more for a job
_MOST_TEXT = 4000
_INSTALLED = re.compile(r"(^|/)(lib/python\d[^/]*|(site|dist)-packages|rankwise/_\w+)/")


class Checkout:
    """Finds its own file for a path from another machine, a sandbox, or a rank's short account."""

    def __init__(self, top: Path) -> None:
        self._top = top
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for here, folders, files in os.walk(top):
            folders[:] = [f for f in folders if not f.startswith(".") and f != "site-packages"]
            for name in files:
                if name.endswith(".py"):
                    self._by_name[name].append(os.path.relpath(os.path.join(here, name), top))

    def find(self, path: str, near: str) -> str | None:
        """Of several that fit, the one that fits best, and then the one nearest to `near`."""
        if _INSTALLED.search(path):
            return None
        path = re.sub(r"^(\.\.?/)+", "", path)
        known = {*self._by_name.get(os.path.basename(path), ()), near}
        fitting = [k for k in known if f"/{path}".endswith(f"/{k}") or k.endswith(f"/{path}")]

        def merit(file: str) -> tuple[int, int, int]:
            shared = len(set(Path(file).parents) & set(Path(near).parents))
            return min(len(file), len(path)), shared, -len(file)

        return max(sorted(fitting), key=merit, default=None)

    def line_of(self, file: str, names: list[str]) -> int:
        """Where a test is defined: each of its classes, and then its function."""
        try:
            source = (self._top / file).read_text(errors="replace")
        except OSError:
            return 1
        at = 0
        for name in names:
            pattern = rf"^[ \t]*(class|def|async def) {re.escape(name)}\b"
            if found := re.compile(pattern, re.MULTILINE).search(source, at):
                at = found.start()
        return source.count("\n", 0, at) + 1


def place_of(entry: Entry, checkout: Checkout) -> tuple[str, int] | None:
    path, *names = results.pytest_id(entry.test).partition("[")[0].split("::")
    own = checkout.find(path, "") or path
    for frame in entry.failure.causes[0].facts.frames if entry.failure else ():
        if not frame.quoted and (file := checkout.find(frame.file, own)):
            return file, frame.line
    return (own, checkout.line_of(own, names)) if own.endswith(".py") else None


def _escaped(text: str, special: str = "") -> str:
    return re.sub(f"[%\r\n{special}]", lambda found: f"%{ord(found[0]):02X}", printable(text))


def commands(found: ResultMatrix, top: Path) -> Iterator[str]:
    failures = found.having(results.FAILED, results.FLAKY)[:_MOST]
    if not failures:
        return
    checkout = Checkout(top)
    for cell, entry in failures:
        fields: dict[str, object] = {}
        if place := place_of(entry, checkout):
            fields["file"], fields["line"] = place
        name = entry.test if entry.is_test else cell.suite
        fields["title"] = f"{name} on {cell.hardware}"
        lines = [entry.note]
        if past := cell.histories.get(results.dotted(entry.test)):
            lines.append(f"{past.state}: {past.in_words}")
        if entry.failure:
            lines.append(entry.failure.causes[0].detail or entry.failure.text)
        level = "error" if entry.status == results.FAILED else "warning"
        settings = ",".join(f"{key}={_escaped(str(value), ':,')}" for key, value in fields.items())
        message = "\n".join(lines).strip()[:_MOST_TEXT]
        yield f"::{level} {settings}::{_escaped(message)}"
