"""Tells the supervisor of an error that the test may yet look at, and later that it has looked."""

import itertools
from typing import Any

from rankwise._events.reports import Heeded
from rankwise._rank import member as members

_numbers = itertools.count()


class Ticket:
    """Stands for one error, which may not have happened yet. Any thread may use it.

    A pickled copy stands for the same error on another rank.
    """

    def __init__(self) -> None:
        self.heeded = False
        self._key = ""  # empty until the supervisor has been told

    def report(self, error: BaseException, within: str) -> None:
        if members.current and (key := self._take_key()):
            members.current.report(error, within, key)

    def complain(self, kind: str, message: str, whole: str, within: str, **facts: Any) -> None:
        if members.current and (key := self._take_key()):
            members.current.complain(kind, message, whole, within, key, **facts)

    def heed(self) -> None:
        self.heeded = True
        if members.current and self._key:
            members.current.tell(Heeded, self._key)

    def _take_key(self) -> str:
        assert members.current is not None
        # The key comes first, so that a thread which heeds the error at this moment sees it.
        self._key = f"{members.current.spec.rank}.{next(_numbers)}"
        return "" if self.heeded else self._key
