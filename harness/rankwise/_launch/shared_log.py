"""A rank's log, which both the rank and the supervisor pass on to the launcher's stderr.

The supervisor looks only now and then, so a script passes on what it writes from Python itself.
Otherwise its stderr would fall behind its stdout. A file beside the log is their lock, and its
length says how much of the log has been passed on. A length takes no room on a full disk.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def turn(log: str, wait: bool) -> Iterator[Callable[[], bytes]]:
    """Locks the log, and yields a function that returns the bytes not yet passed on.

    Without `wait`, the function returns no bytes if the other process holds the lock.
    """
    with open(f"{log}.shown", "ab", 0) as mark:

        def take() -> bytes:
            with open(log, "rb") as file:
                file.seek(os.fstat(mark.fileno()).st_size)
                data = file.read()
                mark.truncate(file.tell())
            return data

        try:
            fcntl.lockf(mark, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except (BlockingIOError, PermissionError):
            yield bytes
        else:
            yield take
