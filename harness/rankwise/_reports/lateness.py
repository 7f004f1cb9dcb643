"""How long each wait in a failure's lanes took, and which late or absent rank it was for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rankwise._diagnosis import words
from rankwise._diagnosis.checks.matching import LoggedCall, Matcher
from rankwise._formats.schema import Failure, RankTimeline, StoredOperation
from rankwise._oplog.signatures import Signature

_NOISE = 0.0002  # seconds; a peer that is less late than this kept nobody waiting


@dataclass(frozen=True)
class TimedWait:
    rank: int
    operation: StoredOperation
    start: float
    end: float
    broken: bool  # it never ended, or ended in an error
    awaited: tuple[int, ...] = ()
    arrival: float | None = None  # when the awaited rank came, if it did
    instead: str = ""  # what it did in this operation's place

    @property
    def blame(self) -> str:
        if not self.awaited:
            return ""
        if self.arrival is not None:
            return f"{words.ranks(self.awaited)}, {duration(self.arrival - self.start)} late"
        fate = f"called {self.instead} instead" if self.instead else "never came"
        return f"{words.ranks(self.awaited)}, which {fate}"


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.3g} ms"


def _call(rank: int, op: StoredOperation) -> LoggedCall:
    kind: Any = op.kind
    signature = Signature(kind, op.name, op.group, op.members, op.backend, op.epoch, op.peer)
    return LoggedCall(rank, signature, op.number, op.tag, op.issued)


def name(op: StoredOperation) -> str:
    return str(_call(0, op))


def waits(failure: Failure) -> Iterator[TimedWait]:
    stored = {_call(lane.rank, op): (lane, op) for lane in failure.lanes for op in lane.operations}
    matcher, ranks = Matcher(), {lane.rank for lane in failure.lanes}
    matches = {call: matcher.enter(call) for call in sorted(stored, key=lambda call: call.at)}
    for call, (lane, op) in stored.items():
        if op.waited is not None:
            match = matches[call]
            peers: dict[int, StoredOperation | None] = {r: None for r in match.absent if r in ranks}
            peers |= {each.rank: stored[each][1] for each in match.calls if each.rank != lane.rank}
            yield _explain(lane, op, op.waited, failure.seconds, dict(sorted(peers.items())))


def _raised_from(lane: RankTimeline, done: float) -> bool:
    following = min((o.issued for o in lane.operations if o.issued > done), default=math.inf)
    errors = [mark for mark in lane.marks if mark.kind == "error" and done <= mark.at <= following]
    return any(mark.name.startswith(("RuntimeError", "Dist")) for mark in errors)


def _explain(
    lane: RankTimeline,
    op: StoredOperation,
    start: float,
    last: float,
    peers: dict[int, StoredOperation | None],
) -> TimedWait:
    ends = [mark.at for mark in lane.marks if mark.kind in ("exit", "stopped")]
    end = max(start, min(ends, default=last) if op.done is None else op.done)
    absent = tuple(peer for peer, theirs in peers.items() if theirs is None)
    present = {peer: theirs for peer, theirs in peers.items() if theirs}
    rivals = {p: o for p, o in present.items() if op.kind == "collective" and o.name != op.name}
    broken = op.done is None or (bool(absent or rivals) and _raised_from(lane, op.done))
    if broken and rivals:
        instead = " or ".join(sorted({theirs.name for theirs in rivals.values()}))
        return TimedWait(lane.rank, op, start, end, broken, tuple(rivals), instead=instead)
    if broken and absent:
        return TimedWait(lane.rank, op, start, end, broken, absent)
    late = {o.issued: peer for peer, o in present.items() if start + _NOISE < o.issued <= end}
    if late:
        return TimedWait(lane.rank, op, start, end, broken, (late[max(late)],), max(late))
    return TimedWait(lane.rank, op, start, end, broken)
