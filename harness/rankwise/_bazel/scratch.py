"""Files that the runner's two processes share, and that no test can find or remove."""

import fcntl
import os
import tempfile


def create() -> int:
    """Returns an append-only file without a name, shared with any process forked later."""
    descriptor, path = tempfile.mkstemp()
    os.unlink(path)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return descriptor


def read(descriptor: int, start: int = 0) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size - start, start)


def read_text(descriptor: int) -> str:
    return read(descriptor).decode(errors="replace")
