"""Keeps what a script wrote in its nodes' own folders, which would otherwise go with the nodes."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from rankwise._launch import tree

_MOST_NAMED = 5


@contextlib.contextmanager
def kept(notify: Callable[[str], None]) -> Iterator[str]:
    """A folder for the nodes' disks. It stays if they hold any file, however the run ends."""
    disks = tempfile.mkdtemp(prefix="rankwise-nodes-")
    try:
        yield disks
    finally:
        if files := _prune(disks):
            more = [f"and {len(files) - _MOST_NAMED} more"] if files[_MOST_NAMED:] else []
            heading = (
                "rankwise: each simulated node had its own /tmp, TMPDIR and /dev/shm. "
                f"What the script left there is kept in {disks}:"
            )
            notify("\n  ".join([heading, *files[:_MOST_NAMED], *more]))


def _prune(disks: str) -> list[str]:
    """Remove the empty folders and dead processes' shared memory. Returns the other files."""
    found = []
    for folder, _, names in os.walk(disks, topdown=False):
        for path in (Path(folder, name) for name in names):
            if path.parent.name == "_dev_shm" and tree.is_named_by_pid(path.name):
                path.unlink()
            else:
                found.append(str(path.relative_to(disks)))
        with contextlib.suppress(OSError):  # it is not empty
            os.rmdir(folder)
    return sorted(found)
