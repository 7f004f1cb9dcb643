"""Removes MPI's files in /dev/shm. MPI does so only in MPI_Finalize, so a crash would leak them."""

import contextlib
import os
import re
from pathlib import Path

_SEGMENT = re.compile(rb"/dev/shm/(?:mpich_|sm_segment\.)\S+")


def unlink_segments(pid: int) -> None:
    """Drop the names of those that `pid` has mapped: the memory then goes with its last user."""
    with contextlib.suppress(OSError):
        for path in set(_SEGMENT.findall(Path(f"/proc/{pid}/maps").read_bytes())):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
