"""Notices what a test file's import makes that a fork does not copy: files and shared memory.

Separate interpreters would each make their own, so a template that has any serves one rank only.

Python announces the files that it opens. Native code, such as `torch.save`, does not. It is noticed
by the kernel's count of the bytes written, less those that are known to be harmless.
"""

import contextlib
import fcntl
import os
import re
import stat
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from rankwise._launch.importing import audit

_SHARED_PAGES = re.compile(r"^(\S+) rw-s \S+ \S+ \S+ *(.*)$", re.MULTILINE)
_OPENMP_MARKER = "__KMP_REGISTERED_LIB_"

_made: dict[object, str] = {}  # a description of each path, descriptor and mapping


def descriptors() -> dict[int, str]:
    found = {}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found[int(fd)] = os.readlink(f"/proc/self/fd/{fd}")
    return found


def _held() -> dict[object, str]:
    held: dict[object, str] = {}
    with open("/proc/self/maps", errors="replace") as maps:
        for address, path in _SHARED_PAGES.findall(maps.read()):
            if _OPENMP_MARKER not in path:
                held[address] = "made shared memory"
    for fd, path in descriptors().items():
        appends = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND
        if not (appends or stat.S_ISCHR(os.fstat(fd).st_mode)):  # those have no position to share
            is_named = path.startswith("/") and os.path.exists(path)
            held[fd, path] = f"left {path if is_named else 'a file, pipe or socket'} open"
    return held


def _counted(who: str, name: str) -> int:
    with contextlib.suppress(OSError), open(f"/proc/{who}/io") as file:  # a kernel may not count
        return int(dict(map(str.split, file))[f"{name}:"])
    return 0


def _written() -> int:
    """Bytes that this thread wrote anywhere but its log, and that others wrote to disks for it."""
    by_others = _counted("self", "write_bytes") - _counted("thread-self", "write_bytes")
    return _counted("thread-self", "wchar") - os.fstat(2).st_size + by_others


class _Tally:
    """Counts the bytes that are written while it is switched on."""

    def __init__(self) -> None:
        self.total, self._on = 0, False

    def excuse(self, count: int) -> None:
        self.total -= count if self._on else 0

    def switch(self, on: bool) -> None:
        if on != self._on:
            self._on = on
            self.total += -_written() if on else _written()


_unexplained = _Tally()
_watching = False


def write_own(fd: int, data: bytes) -> None:
    """For rankwise's own notes during an import, which would otherwise count as the import's."""
    _unexplained.excuse(os.write(fd, data))


def _is_torchs_doing() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "<module>":
            return str(frame.f_globals.get("__name__")).startswith("torch.")
    return False


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("os.rename", "os.remove", "exec"):  # Python is through with the file that it made
        _unexplained.switch(_watching)
    if event not in ("open", "os.mkdir") or isinstance(arguments[0], int):
        return
    flags = arguments[2] if event == "open" else os.O_CREAT
    if flags & (os.O_CREAT | os.O_TRUNC):
        path = os.path.abspath(os.fsdecode(arguments[0]))
        is_bytecode = "__pycache__" in path or path.startswith(sys.pycache_prefix or "\0")
        is_new = not os.path.lexists(path) or (flags & os.O_TRUNC and os.path.isfile(path))
        if is_new and not is_bytecode and not _is_torchs_doing():
            _made[path] = f"made {path}"
        if is_new and event == "open":  # it is judged by its name
            _unexplained.switch(False)


@contextlib.contextmanager
def _counting(on: bool) -> Iterator[None]:
    global _watching
    earlier, _watching = _watching, on
    _unexplained.switch(on)
    try:
        yield
    finally:
        _watching = earlier
        _unexplained.switch(earlier)


@contextlib.contextmanager
def watched() -> Iterator[None]:
    before = _held()
    try:
        with _counting(True), audit.hooked(_hear):
            yield
    finally:
        _made.update((key, what) for key, what in _held().items() if key not in before)
        if _unexplained.total > 0:
            _made["bytes"] = "wrote to a file"


_unwatched: set[object] = set()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """What the block makes belongs to the run, as a plugin's files do, and is not counted."""
    before = _made.keys() | _held().keys()
    try:
        with _counting(False):
            yield
    finally:
        _unwatched.update((_made.keys() | _held().keys()) - before)


def made() -> str | None:
    """The first thing that the watched imports made, and that still exists."""
    for key, what in _made.items():
        is_path = isinstance(key, str) and key.startswith("/")
        if key not in _unwatched and (not is_path or os.path.lexists(str(key))):
            return f"an import {what}"
    return None
