"""What the kernel says of this process's threads. Any of them may end while it is looked at."""

import contextlib
import os
import platform
import threading
import time
from collections.abc import Collection, Iterable

_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(platform.machine())
_SPINNERS = ("TP_SHM_reactor",)  # TensorPipe polls its shared memory without a pause

serving_rpc: dict[int, int] = {}  # the kernel's id of each thread that does, by Python's
_open, _listdir = open, os.listdir  # a test may mock these


def _read(task: int | str, name: str) -> str:
    try:
        with _open(f"/proc/self/task/{task}/{name}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _tasks() -> list[int]:
    try:
        return [int(task) for task in _listdir("/proc/self/task")]
    except OSError:  # the test has used up its descriptors
        return []


def _task(thread: int) -> int | None:
    """The kernel's id of the thread that has this Python id."""
    if thread == threading.main_thread().ident:
        return os.getpid()  # Python keeps its id from before the fork
    known = (each.native_id for each in threading.enumerate() if each.ident == thread)
    return serving_rpc.get(thread) or next(known, None)


def _clock(task: int | None) -> int | None:
    """pthread_getcpuclockid would crash on a thread that has just ended."""
    if task is not None:
        with contextlib.suppress(OSError):
            return time.clock_gettime_ns(~task << 3 | 6)  # the kernel's name for a thread's clock
    return None


def cpu_time(thread: int) -> int | None:
    return _clock(_task(thread))


def effort(polling: Iterable[int], spinners: Iterable[int]) -> float | None:
    """CPU seconds so far, less those of this thread and of threads that only poll.

    None if another thread wants a CPU now: on a crowded machine its clock may hardly move.
    """
    idle, tasks = {threading.get_native_id(), *map(_task, polling), *spinners}, _tasks()
    for task in set(tasks) - idle:
        name, _, rest = _read(task, "stat").partition("(")[2].rpartition(") ")
        if name in _SPINNERS:
            idle.add(task)
        elif rest.startswith(("R", "D")):
            return None
    spared = sum(_clock(task) or 0 for task in idle)
    return (time.process_time_ns() - spared) / 1e9 if tasks else None


def effort_of(tasks: Collection[int]) -> float | None:
    """CPU seconds of these threads, given by the kernel's ids. None if any wants a CPU now."""
    if any(_read(task, "stat").rpartition(") ")[2].startswith(("R", "D")) for task in tasks):
        return None
    return sum(_clock(task) or 0 for task in tasks) / 1e9


def sleeps_on_lock(thread: int) -> bool:
    """Whether it sleeps, with no timeout, until another thread of this process wakes it."""
    call = _read(_task(thread) or 0, "syscall").split()
    return len(call) > 4 and call[0] == _FUTEX and call[4] == "0x0"


def has_children() -> bool:
    return any(_read(task, "children") for task in _tasks())
