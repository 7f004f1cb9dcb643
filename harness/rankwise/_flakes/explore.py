"""Draws the delays of each run of a hunt, from the points that earlier runs came to."""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rankwise._events.points import PHASES, Delay, Point

_LONG = (30.0, 90.0)  # milliseconds, like the next two
_ANY = (0.005, 60.0)
_SLIGHT = (0.005, 1.0)
_MOST_AT_ONCE = 6
_SHARE_OF_LIMIT = 0.1  # of a test's time limit, which its delays may take together
_SURVEY_EVERY = 10  # runs; a test may take other paths under other delays


class Explorer:
    """Most races need one rank to be late at one point, so half of the runs work through every
    point of each rank in turn. The others try several ranks at once, and short delays."""

    def __init__(self, seed: int, test: str) -> None:
        self._random = random.Random(f"{seed} {test}")
        self._visits: dict[Point, int] = {}  # by the first visit, how many there are
        self._untried: dict[object, list[Point]] = {}
        self._runs = 0

    @property
    def wants_survey(self) -> bool:
        return self._runs % _SURVEY_EVERY == 0

    def learn(self, points: Iterable[Point]) -> None:
        for point in points:
            site = replace(point, nth=1)
            self._visits[site] = max(point.nth, self._visits.get(site, 0))

    def draw(self, size: int) -> list[Delay]:
        self.learn(Point(rank, phase) for rank in range(size) for phase in PHASES)
        run, self._runs = self._runs, self._runs + 1
        if run == 0:
            return self._scatter(_SLIGHT)
        if run % 2:
            return self._straggler(run // 2 % size)
        return self._scatter(_ANY) if run % 4 else self._head_start(size)

    def _points(self, rank: int | None = None) -> list[Point]:
        """Of a loop, the first and last rounds and one other. Sorted, so that the seed decides."""
        return [
            replace(site, nth=nth)
            for site, visits in sorted(self._visits.items())
            if rank in (None, site.rank)
            for nth in sorted({1, self._random.randint(1, visits), visits})
        ]

    def _long(self, point: Point) -> Delay:
        return Delay(point, round(self._random.uniform(*_LONG)))

    def _straggler(self, rank: int) -> list[Delay]:
        """Delays of a single rank seldom cancel each other, so several can be tried at once."""
        points = self._points(rank)
        lines = [point for point in points if point.file]
        count = min(_MOST_AT_ONCE, math.ceil(len(lines) / 4))
        chosen = self._deal((rank, "lines"), lines, count)
        chosen += self._deal((rank, "phases"), [point for point in points if not point.file], 1)
        return [self._long(point) for point in chosen]

    def _deal(self, deck: object, points: list[Point], count: int) -> list[Point]:
        """The next few of `points`. None comes again until all have come."""
        untried = self._untried.get(deck) or self._random.sample(points, len(points))
        self._untried[deck] = untried[count:]
        return untried[:count]

    def _head_start(self, size: int) -> list[Delay]:
        """Every rank but one is late: at the same point, or at one of its own if it has no such."""
        early, model = self._random.randrange(size), self._random.choice(self._points())
        chosen = []
        for rank in sorted(set(range(size)) - {early}):
            same, own = replace(model, rank=rank), self._points(rank)
            known = replace(same, nth=1) in self._visits
            chosen.append(same if known else self._random.choice(own))
        return [self._long(point) for point in chosen]

    def _scatter(self, span: tuple[float, float]) -> list[Delay]:
        points = self._points()
        low, high = map(math.log, span)
        return [
            Delay(point, round(math.exp(self._random.uniform(low, high)), 3))
            for point in self._random.sample(points, min(len(points), 2 * _MOST_AT_ONCE))
        ]


def fitting(delays: Sequence[Delay], limit: float) -> list[Delay]:
    """`delays`, shortened if need be so that a test does not miss its time limit, in seconds."""
    total, milliseconds = sum(delay.ms for delay in delays), 1000 * limit * _SHARE_OF_LIMIT
    if total <= milliseconds:
        return list(delays)
    return [replace(delay, ms=round(delay.ms * milliseconds / total, 3)) for delay in delays]
