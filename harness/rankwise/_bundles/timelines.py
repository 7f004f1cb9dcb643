"""Turns the end of a rank's log, and what the supervisor saw, into its stored timeline."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rankwise._diagnosis import blame, words
from rankwise._diagnosis.symptoms import only
from rankwise._events.injection import Injected
from rankwise._events.reports import Exited, Note, Problem, Stalled, TimedOut
from rankwise._events.wire import Record
from rankwise._formats.schema import Mark, RankTimeline, StoredOperation
from rankwise._oplog.ring import RECENT, Entry, Moment

_MOST_ERRORS = 20
_INSIDE = 0.002  # seconds; a call that takes longer has waited, as accelerators' backends may


def of_rank(
    rank: int, entries: Sequence[Entry], began: float, events: Sequence[Record]
) -> RankTimeline:
    """`began` is when the test was sent; entries from before that belong to earlier tests."""
    own = [entry for entry in entries if entry[0] >= began]
    marks = list(_marks(rank, began, events))
    found: dict[int, StoredOperation] = {}
    at = 0.0
    for time, _, moment, serial, number, tag, data in own:
        at = round(time - began, 6)
        if moment == Moment.PHASE:
            marks.append(Mark(at, "phase", data))
        elif moment == Moment.ISSUE and rank in (members := data.members or data.ranks):
            # Until the backend has taken the call, the rank waits inside it.
            known = data.kind, data.name, data.group, members, number, at, at, None
            given = data.peer, tag, data.tensors, data.site.line
            found[serial] = StoredOperation(*known, *given, data.backend, data.epoch)
        elif moment == Moment.REFUSE:
            found.pop(serial, None)
        elif serial in found:
            found[serial] = _advance(found[serial], moment, at, number, tag)
    operations = list(found.values())
    if not any(op.waited is not None and op.done is None for op in operations):
        _add_native_wait(operations, rank, at, events)
    marks.sort(key=lambda mark: mark.at)
    return RankTimeline(rank, tuple(operations), tuple(marks), partial=len(own) == RECENT)


def _advance(op: StoredOperation, moment: int, at: float, number: int, tag: int) -> StoredOperation:
    if moment == Moment.ACCEPT:
        return replace(op, done=at) if at - op.issued > _INSIDE else replace(op, waited=None)
    if moment == Moment.WAIT:
        return replace(op, waited=at, done=None)
    if moment in (Moment.DONE, Moment.FAIL) and op.waited is not None:
        return replace(op, done=at)
    return replace(op, peer=tag, number=number) if moment == Moment.SOURCE else op


def _add_native_wait(
    operations: list[StoredOperation], rank: int, since: float, events: Sequence[Record]
) -> None:
    """A wait in native code, such as DDP's, or outside any group shows only in a snapshot."""
    for event in events:
        if isinstance(event, TimedOut) or (isinstance(event, Stalled) and event.final):
            waits = [wait for seen in event.snapshots if seen.rank == rank for wait in seen.waits]
            for wait in waits[:1]:
                op = wait.operations[0]
                known = op.kind, op.name, op.group.name, op.group.ranks, op.number
                for index, old in reversed(list(enumerate(operations))):
                    if (old.kind, old.name, old.group, old.members, old.number) == known:
                        operations[index] = replace(old, waited=since, done=None)
                        return
                new = StoredOperation(*known, since, since, None, op.peer, op.tag, "", wait.where)
                operations.append(replace(new, backend=op.backend, epoch=op.epoch))
                return


def _marks(rank: int, began: float, events: Sequence[Record]) -> Iterator[Mark]:
    def mark(at: float, kind: str, text: str, seconds: float = 0.0, name: str = "") -> Mark:
        return Mark(round(max(0, at - began), 6), kind, text, seconds, name)

    for problem in [each for each in only(Problem, events) if each.rank == rank][:_MOST_ERRORS]:
        text = ": ".join(filter(None, (problem.kind, words.first_line(problem.message))))
        yield mark(problem.at, "error", text, name=problem.kind)
    for found in blame.findings(events):
        if rank in found.ranks:
            yield mark(found.at, "finding", f"{found.name}: {blame.sentence(found)}")
    for note in only(Note, events):
        if (note.rank, note.topic) == (rank, "delay"):
            yield mark(note.at, "delay", note.body["words"], note.body["ms"] / 1000)
    for injected in only(Injected, events):
        if rank in injected.ranks or not injected.ranks:
            brief = injected.text.removesuffix(f": {injected.fault!r}")
            yield mark(injected.at, "planned", injected.text, name=brief)
    for end in only(Exited, events):
        if end.rank == rank and end.ours:
            yield mark(end.at, "stopped", "stopped by rankwise")
        elif end.rank == rank:
            yield mark(end.at, "exit", words.ending(end.code), name=str(end.code))
