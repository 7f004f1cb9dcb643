"""The geometry of a failure's timeline: a lane for each rank, on one axis.

A test may spend microseconds in the operations that matter and seconds in a hang, so the axis is
not linear: the distance between two neighbouring events grows with the logarithm of their gap.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rankwise._diagnosis import words
from rankwise._formats.schema import Failure, RankTimeline
from rankwise._reports import lateness
from rankwise._reports.lateness import TimedWait, duration

WIDTH, LEFT, RIGHT, TOP, LANE = 1100, 64, 1084, 26, 44
_MOST_WAITS = 24  # drawn in one lane: the last ones
_MOST_ROWS = 12
_LETTER = 6.2  # pixels, at the size of a label
_TICK_GAP = 100


@dataclass(frozen=True)
class Shape:
    kind: str
    x: float
    width: float
    title: str
    label: str = ""


@dataclass(frozen=True)
class Arrow:
    """From a rank that waits to the rank that it waits for."""

    x: float
    start: int
    end: int
    broken: bool


@dataclass
class Track:
    rank: int
    y: int
    blamed: bool
    node: str
    phases: list[Shape] = field(default_factory=list)
    bars: list[Shape] = field(default_factory=list)
    marks: list[Shape] = field(default_factory=list)


@dataclass(frozen=True)
class Timeline:
    height: int
    tracks: list[Track]
    arrows: list[Arrow]
    ticks: list[tuple[float, str]]
    rows: list[tuple[str, ...]]  # who, in what, at which line, how long, and for whom
    partial: bool


class _Axis:
    def __init__(self, moments: Iterable[float]) -> None:
        self.moments = sorted(set(moments))
        gaps = (math.log1p((b - a) / 1e-4) for a, b in itertools.pairwise(self.moments))
        sums = [0.0, *itertools.accumulate(gaps)]
        self._xs = [round(LEFT + (RIGHT - LEFT) * each / (sums[-1] or 1), 1) for each in sums]

    def __call__(self, moment: float) -> float:
        return self._xs[min(bisect.bisect_left(self.moments, moment), len(self._xs) - 1)]

    def shape(self, kind: str, start: float, end: float, title: str, *labels: str) -> Shape:
        """It is labelled with the first of `labels` that fits."""
        width = round(max(self(end) - self(start), 2), 1)
        label = next((text for text in labels if len(text) * _LETTER + 8 <= width), "")
        return Shape(kind, self(start), width, title, label)

    def ticks(self) -> Iterator[tuple[float, str]]:
        last = -math.inf
        for moment, x in zip(self.moments, self._xs, strict=False):
            if x - last >= _TICK_GAP and (x <= RIGHT - _TICK_GAP or moment == self.moments[-1]):
                last, since = x, moment - self.moments[0]
                yield x, duration(since) if since else "0"


def draw(failure: Failure) -> Timeline | None:
    lanes = failure.lanes
    if not any(lane.marks or lane.operations for lane in lanes):
        return None
    everything = list(lateness.waits(failure))
    cuts = [lane.operations[-_MOST_WAITS].issued for lane in lanes if lane.operations[_MOST_WAITS:]]
    begin = max(cuts, default=-math.inf)
    shown = [wait for wait in everything if wait.end >= begin]
    moments = [t for wait in shown for t in (wait.start, wait.end)]
    moments += [op.issued for lane in lanes for op in lane.operations]
    moments += [t for lane in lanes for m in lane.marks for t in (m.at, m.at + m.seconds)]
    axis = _Axis(max(begin, moment) for moment in moments)
    blamed = {rank for cause in failure.causes for rank in cause.ranks}
    tracks = {
        lane.rank: _track(lane, TOP + index * LANE, lane.rank in blamed, axis, begin)
        for index, lane in enumerate(lanes)
    }
    arrows = []
    for wait in shown:
        tracks[wait.rank].bars.append(_bar(wait, axis))
        x = axis(wait.start) + 3 if wait.arrival is None else axis(wait.arrival)
        for peer in wait.awaited[:4]:
            start, end = tracks[wait.rank].y + 24, tracks[peer].y + 24
            edge = 10 if end > start else -10
            arrows.append(Arrow(x, start + edge, end - edge, wait.arrival is None))
    partial = bool(cuts) or any(lane.partial for lane in lanes)
    height = TOP + len(lanes) * LANE + 4
    ticks = list(axis.ticks())
    return Timeline(height, list(tracks.values()), arrows, ticks, _rows(everything), partial)


def _track(lane: RankTimeline, y: int, blamed: bool, axis: _Axis, begin: float) -> Track:
    track = Track(lane.rank, y, blamed, lane.node)
    changes = [mark for mark in lane.marks if mark.kind in ("phase", "exit", "stopped")]
    changes = [next(same) for _, same in itertools.groupby(changes, lambda mark: mark.text)]
    for mark, end in zip(changes, [*(m.at for m in changes[1:]), axis.moments[-1]], strict=False):
        if mark.kind == "phase" and end >= begin:
            kind = "test" if mark.text == "test" else "other"
            title = f"{mark.text}, {duration(end - mark.at)}"
            track.phases.append(axis.shape(kind, mark.at, end, title, mark.text))
    for mark in lane.marks:
        if mark.kind == "delay" and mark.at + mark.seconds >= begin:
            track.bars.append(
                axis.shape("delay", mark.at, mark.at + mark.seconds, mark.text, "delay")
            )
        elif mark.kind == "planned" and mark.at >= begin:
            label = words.first_line(mark.name, 48)
            track.marks.append(Shape("planned", axis(mark.at), 0, mark.text, label))
        elif mark.kind not in ("phase", "delay") and mark.at >= begin:
            calm = mark.kind == "stopped" or (mark.kind, mark.name) == ("exit", "0")
            kind = "end" if calm else "fault" if blamed or mark.kind == "finding" else "fallout"
            label = words.first_line(mark.text, 48) if kind == "fault" and not track.marks else ""
            track.marks.append(Shape(kind, axis(mark.at), 0, mark.text, label))
    for op in lane.operations:
        if op.waited is None and op.issued >= begin:
            title = f"{lateness.name(op)} at {op.where or '?'}: issued, and not waited for"
            track.bars.append(axis.shape("wait", op.issued, op.issued, title))
    return track


def _bar(wait: TimedWait, axis: _Axis) -> Shape:
    op, name = wait.operation, lateness.name(wait.operation)
    parts = [name, op.tensors, op.where and f"at {op.where}"]
    title = f"{' '.join(filter(None, parts))}: waited {duration(wait.end - wait.start)}"
    kind = "broken" if wait.broken else "held" if wait.awaited else "wait"
    whom = []
    if wait.awaited:
        title += f" for {wait.blame}"
        whom.append(f"{name}, for {words.ranks(wait.awaited)}")
    return axis.shape(kind, wait.start, wait.end, title, *whom, name, op.name)


def _rows(found: list[TimedWait]) -> list[tuple[str, ...]]:
    """The waits that never ended, then the longest. Ranks that waited alike share a row."""
    alike: dict[object, list[TimedWait]] = {}
    for wait in found:
        if wait.awaited or wait.broken:
            op = wait.operation
            key = lateness.name(op), op.group, op.number, op.where, wait.awaited, wait.broken
            alike.setdefault(key, []).append(wait)
    longest = [(max(same, key=lambda w: w.end - w.start), same) for same in alike.values()]
    longest.sort(key=lambda pair: (not pair[0].broken, pair[0].start - pair[0].end))
    return [
        (
            words.ranks(each.rank for each in same),
            lateness.name(wait.operation),
            wait.operation.where,
            duration(wait.end - wait.start),
            wait.blame,
        )
        for wait, same in longest[:_MOST_ROWS]
    ]
