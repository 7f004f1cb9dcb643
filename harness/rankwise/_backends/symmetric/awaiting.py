"""Waits for a peer, and enters the wait in the operation log so that deadlock reports show it.

No GroupLog counts these operations. A test may write to a signal pad itself, or catch a timeout and
go on, so counts would prove nothing. A waiting rank simply needs its peer (a send or a recv), or
the members that are not waiting in the same place (a join).
"""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from rankwise._events.waits import Operation
from rankwise._oplog import operation_log

Until = Callable[[Callable[[], bool]], bool]

_serial = itertools.count(1)


@contextlib.contextmanager
def visibly(operation: Operation) -> Iterator[Until]:
    """Yields `until(attempt)`, which repeats `attempt` and is false if the timeout passes first.

    An attempt that fails must have slept, or the loop would spin.
    """
    # Two waits must differ, or a rank that is seen twice in a loop would seem not to have moved.
    spare_field = "tag" if operation.kind == "join" else "number"
    operation = operation_log.post(replace(operation, **{spare_field: next(_serial)}))  # type: ignore[arg-type]
    deadline = time.monotonic() + (operation.timeout or math.inf)

    def until(attempt: Callable[[], bool]) -> bool:
        while True:
            # The last attempt comes after the deadline, in case this rank was the slow one.
            last = time.monotonic() >= deadline
            if attempt():
                return True
            if last:
                return False

    with operation_log.waiting(operation):
        yield until
