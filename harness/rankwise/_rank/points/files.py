"""Finds the points between which a crash leaves different files behind.

A buffered file is followed where it writes to the kernel, so what a killed rank had only buffered
is lost, as it would be. Native code that writes by itself is not seen, but for `torch.save`.
"""

import builtins
import contextlib
import functools
import io
import os
import pathlib
import stat
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from rankwise import _patches
from rankwise._events.injection import FILE, WRITE
from rankwise._launch.importing import audit
from rankwise._rank import frames
from rankwise._rank.points.visits import Visit, reach

__tracebackhide__ = True

_CHANGES = {
    "os.rename": "renaming",
    "os.remove": "removing",
    "os.rmdir": "removing",
    "os.truncate": "truncating",
    "os.link": "linking",
    "os.symlink": "linking",
}
_OF_TWO = ("os.rename", "os.link", "os.symlink")
_ZIP_WRITER = "torch.serialization:_open_zipfile_writer"
_IN_KERNEL = ("shutil:_USE_CP_SENDFILE", "shutil:_USE_CP_COPY_FILE_RANGE")
_write = os.write


def _is_the_tests(path: str) -> bool:
    """Whether the current thread changes this file for the test.

    What an import writes does not count. Which modules a rank still has to import depends on the
    tests before it, so a fault's `nth` would mean another point when the test runs alone.
    """
    if "/torchinductor_" in path:
        return False
    outside_python = False
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if file.startswith("<frozen importlib") or name == "_get_default_tempdir":
            return False
        if file != __file__ and frames.is_harness(file):
            return outside_python
        outside_python |= file != __file__ and not frames.is_python(file)
    return True


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    opens = event == "open" and arguments[2] & (os.O_CREAT | os.O_TRUNC)
    if (opens or event in _CHANGES) and not isinstance(arguments[0], int):
        path = os.fsdecode(arguments[0])
        if not path.startswith(("/dev/null", "/proc/")) and _is_the_tests(path):
            verb = _CHANGES.get(event, "opening")
            names = (path, os.fsdecode(arguments[1])) if event in _OF_TWO else (path,)
            reach(Visit(f"before {verb} {os.path.basename(path)}", FILE, paths=names))


def _followed_path(fd: int) -> str | None:
    if not stat.S_ISREG(os.fstat(fd).st_mode) or fd in (1, 2):  # those are the rank's log
        return None
    path = os.readlink(f"/proc/self/fd/{fd}")
    return path if _is_the_tests(path) else None


def _write_in_halves(fd: int, path: str, data: Any) -> int:
    whole, out = memoryview(data).cast("B"), 0

    def write_half() -> None:
        nonlocal out
        out = out or _write(fd, whole[: len(whole) // 2])

    if whole:
        words = f"in the middle of a write to {os.path.basename(path)}"
        reach(Visit(words, WRITE, paths=(path,), before_stopping=write_half))
    return out + _write(fd, whole[out:])


def _followed_write(fd: int, data: Any, /) -> int:
    path = _followed_path(fd)
    return _write_in_halves(fd, path, data) if path else _write(fd, data)


def _opening(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def follow(*args: Any, **kwargs: Any) -> Any:
        file = original(*args, **kwargs)
        buffered = getattr(file, "buffer", file)
        raw = getattr(buffered, "raw", buffered)
        if raw.writable() and (path := _followed_path(raw.fileno())):
            # A cycle would keep an unbuffered file open. A buffer closes its own.
            held = weakref.proxy(raw) if raw is file else raw
            raw.write = lambda data: _write_in_halves(held.fileno(), path, data)
        return file

    return follow


def _saving(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @contextlib.contextmanager
    def through_python(path: Any) -> Iterator[Any]:
        with open(path, "wb") as file, original(file) as writer:
            yield writer

    return lambda to: through_python(to) if isinstance(to, str | os.PathLike) else original(to)


@contextlib.contextmanager
def followed() -> Iterator[None]:
    """`torch.save` and `shutil` are made to write through Python, or they would have no points."""
    follow = _opening(io.open)
    private = {_ZIP_WRITER: _saving(_patches.get(_ZIP_WRITER)), **dict.fromkeys(_IN_KERNEL, False)}
    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.object(os, "write", _followed_write))
        for module in (builtins, io):
            undo.enter_context(mock.patch.object(module, "open", follow))
        if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10
            undo.enter_context(mock.patch.object(accessor, "open", follow))
        for target, value in private.items():
            undo.callback(_patches.put, target, _patches.get(target))
            _patches.put(target, value)
        with audit.hooked(_hear):
            yield
