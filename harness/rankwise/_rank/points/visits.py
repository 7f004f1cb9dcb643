"""Counts a rank's visits to its points, and lets each armed action happen at them."""

import os
import threading
from collections import Counter
from collections.abc import Callable
from time import sleep  # by name, as a test may mock time.sleep
from typing import Any, NamedTuple

from rankwise._rank.member import Member

__tracebackhide__ = True


class Visit(NamedTuple):
    """The current thread has come to a point."""

    words: str  # such as "before the send"
    at: str = ""  # the kind of point, as a fault's `at` gives it; empty where no fault can be
    partner: str = ""  # such as " to rank 1", which a schedule adds to the words
    source: tuple[str, int] | None = None  # its file and line, if the stack does not show them
    paths: tuple[str, ...] = ()  # the files that are about to change
    before_stopping: Callable[[], object] | None = None


class Action:
    """Something that happens at the nth visit to a point.

    With `listing`, it tells the runner of the points that the rank passes, for a hunt to try.
    """

    def __init__(self, member: Member, listing: bool) -> None:
        self.member, self.listing = member, listing
        self.visits: Counter[Any] = Counter()  # by name
        self.lock = threading.RLock()

    def names(self, visit: Visit) -> list[Any]:
        """The names under which the visit counts. There are none if the action cannot be here."""
        raise NotImplementedError

    def happen(self, visit: Visit, names: list[Any]) -> float:
        """Do what is due now that the visit is counted. Returns the seconds to be late by."""
        raise NotImplementedError


armed: dict[type[Action], Action] = {}


def reach(visit: Visit) -> None:
    for action in tuple(armed.values()):
        # A process that the test has forked is not the rank.
        if os.getpid() == action.member.pid and (names := action.names(visit)):
            with action.lock:
                action.visits.update(names)
                seconds = action.happen(visit, names)
            # A plain sleep outside the lock lets the other threads go on, and serve RPC. A snapshot
            # counts a sleeping rank as running, so no delay can be taken for a deadlock.
            if seconds:
                sleep(seconds)
