"""Cuts a failure's delays, or the tests before it, down to those that matter."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from rankwise._events.points import Delay
from rankwise._flakes.first_bad import first_bad

T = TypeVar("T")

_STRONG = 200.0  # milliseconds; enough to decide a race on a busier machine too
# Failures in a row that a set of delays must bring. A test that also fails by itself needs more,
# lest it frame an innocent delay.
_STREAK, _LONG_STREAK = 3, 6


def delays_that_matter(
    failures: Sequence[Sequence[Delay]], fails: Callable[[Sequence[Delay]], object]
) -> list[Delay] | None:
    """The fewest delays, made longer, that bring a failure back every time. None if none do.

    `failures` holds the delays of several failed runs, as any one may have failed by chance.
    """
    by_itself = 0
    while fails([]):
        if (by_itself := by_itself + 1) == _LONG_STREAK:
            return []

    def always(chosen: Sequence[Delay]) -> bool:
        return all(fails(chosen) for _ in range(_LONG_STREAK if by_itself else _STREAK))

    def promise(delay: Delay) -> tuple[bool, int, float]:
        """A line of the test says more than a phase, and a place common to failures is suspect."""
        return not delay.point.file, -seen[delay.point], -delay.ms

    seen = Counter(delay.point for delays in failures for delay in delays)
    every = sorted((delay for delays in failures for delay in delays), key=promise)
    for point in dict.fromkeys(delay.point for delay in every):
        if always(alone := [Delay(point, _STRONG)]):
            return alone
    for delays, factor in itertools.product(filter(None, failures), (3, 1.5, 1)):
        kept = [Delay(d.point, round(d.ms * factor, 3)) for d in sorted(delays, key=promise)]
        if always(kept):
            for delay in reversed(kept):
                if (rest := [other for other in kept if other is not delay]) and always(rest):
                    kept = rest
            return kept
    return None


def polluters(earlier: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> list[T] | None:
    """The tests of `earlier` that a failure needs. It must come after all, and not after none.

    The shortest prefix that still fails ends in a polluter. Halving prefixes, and not the set,
    finds those that only work together, and is not misled by a test that cleans up after one.
    None means that the answers contradict each other.
    """
    found: list[T] = []
    left = len(earlier)
    while left:
        # The whole of what is left is known to fail, so it is not tried again.
        left = first_bad(left - 1, lambda last: fails([*earlier[: last + 1], *found])).start
        found.insert(0, earlier[left])
        if fails(found):
            return found
    return None
