"""EXPECTTEST_ACCEPT=1: each rank proposes the new text, and the parent edits the file once."""

import atexit
import os
import sys
import traceback
from collections.abc import Iterable
from typing import Any

from rankwise._events.reports import Note

_TOPIC = "inline"

_accepted: dict[tuple[str, int], tuple[str, str]] = {}  # by place: the new text, and the old


def propose_from(member: Any) -> None:
    """In a rank, have expecttest tell the parent what it saw, where it would have edited."""
    if not os.environ.get("EXPECTTEST_ACCEPT"):
        return
    import expecttest

    def propose(
        actual: str, expect: str, skip: int = 0, *, pos: Any = None, **options: Any
    ) -> None:
        if filters := options.get("expect_filters"):
            actual = expecttest.replace_many(filters, actual)
        pos = pos or traceback.extract_stack(limit=2 + skip)[0]
        # Matches are told too: rank 0 may match a text that rank 1 wants to change.
        member.note(_TOPIC, path=pos.filename, line=pos.lineno, actual=actual, expect=expect)

    original = expecttest.assert_expected_inline
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("assert_expected_inline") is original:
            module.assert_expected_inline = propose  # type: ignore[attr-defined]


def accept(notes: Iterable[Note]) -> str | None:
    """Take the ranks' proposals. Returns a complaint if two differ about one place."""
    proposed: dict[tuple[str, int], tuple[str, str]] = {}
    for note in sorted((n for n in notes if n.topic == _TOPIC), key=lambda note: note.rank):
        place, texts = (note.body["path"], note.body["line"]), note.body
        other = proposed.setdefault(place, _accepted.get(place, (texts["actual"], texts["expect"])))
        if other[0] != texts["actual"]:
            return (
                f"rank {note.rank} wants {texts['actual'][:500]!r} at {place[0]}:{place[1]}, but "
                f"another rank or test wants {other[0][:500]!r}: give each its own assertion"
            )
    _accepted.update(proposed)
    return None


@atexit.register
def write() -> None:
    """Edit only when the run is over, as ranks count lines in the file as they imported it."""
    while _accepted:
        import expecttest

        place = max(_accepted)  # from the bottom up, so that no edit moves a later one
        actual, expect = _accepted.pop(place)
        if actual != expect:
            expecttest._accept_output(expecttest.PositionInfo(*place), actual, "")
