"""Cuts a failure's delays, or the tests before it, down to those that matter."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from rankwise._flakes.schedule import Delay

T = TypeVar("T")

_STRONG = 200.0  # milliseconds; enough to decide a race on a busier machine too
_STREAK = 3  # failures in a row, lest a test that also fails by itself frame an innocent delay


def delays_that_matter(
    delays: Sequence[Delay], fails: Callable[[Sequence[Delay]], bool]
) -> list[Delay] | None:
    """The fewest delays, made longer, that bring the failure back every time. None if none do."""

    def always(chosen: Sequence[Delay]) -> bool:
        return all(fails(chosen) for _ in range(_STREAK))

    def lengthened(chosen: Sequence[Delay], factor: float) -> list[Delay]:
        return [replace(delay, ms=round(delay.ms * factor, 3)) for delay in chosen]

    if always([]) and always([]):
        return []
    # A line of the test says more than a phase does.
    likeliest = sorted(delays, key=lambda delay: (not delay.point.file, -delay.ms))
    for delay in likeliest:
        if always(alone := [replace(delay, ms=_STRONG)]):
            return alone
    for factor in (3, 1.5, 1) if delays else ():
        if always(kept := lengthened(likeliest, factor)):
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
    while earlier:
        passing, failing = 0, len(earlier)
        while failing - passing > 1:
            middle = (passing + failing) // 2
            if fails([*earlier[:middle], *found]):
                failing = middle
            else:
                passing = middle
        found.insert(0, earlier[passing])
        if fails(found):
            return found
        earlier = earlier[:passing]
    return None
