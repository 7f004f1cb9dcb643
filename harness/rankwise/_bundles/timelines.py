"""Turns the end of a rank's log, and what the supervisor saw, into its stored timeline."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rankwise._diagnosis import blame, words
from rankwise._events.findings import Checked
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
            found[serial] = StoredOperation(*known, data.peer, tag, data.tensors, data.site.line)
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
                operations.append(new)
                return


def _marks(rank: int, began: float, events: Sequence[Record]) -> Iterator[Mark]:
    problems = [event for event in events if isinstance(event, Problem) and event.rank == rank]
    for problem in problems[:_MOST_ERRORS]:
        text = f"{problem.kind}: {words.first_line(problem.message)}".removesuffix(": ")
        yield Mark(round(max(0, problem.at - began), 6), "error", text)
    for checked in events:
        for found in checked.findings if isinstance(checked, Checked) else ():
            if rank in found.ranks:
                text = f"{found.name}: {blame.sentence(found)}"
                yield Mark(round(max(0, found.at - began), 6), "finding", text)
    for note in events:
        if isinstance(note, Note) and (note.rank, note.topic) == (rank, "delay"):
            at = round(max(0, note.at - began), 6)
            yield Mark(at, "delay", note.body["words"], note.body["ms"] / 1000)
    for injected in events:
        if isinstance(injected, Injected) and (rank in injected.ranks or not injected.ranks):
            yield Mark(round(max(0, injected.at - began), 6), "planned", injected.text)
    for end in events:
        if isinstance(end, Exited) and end.rank == rank:
            at = round(max(0, end.at - began), 6)
            if end.ours:
                yield Mark(at, "stopped", "stopped by rankwise")
            else:
                yield Mark(at, "exit", words.ending(end.code))
