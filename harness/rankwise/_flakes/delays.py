"""Inside a rank: makes it late where a schedule says, and reports where else it could be.

A delay is a plain sleep in a frame of this module. It releases the GIL, so the rank still serves
RPC, and a snapshot counts the rank as running, so no delay can be taken for a deadlock.
"""

import contextlib
import functools
import linecache
import os
import sys
import threading
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from time import sleep  # by name, as a test may mock time.sleep
from typing import Any

from torch.distributed import rpc

from rankwise import _patches
from rankwise._events.reports import Phase
from rankwise._events.waits import Operation, describe
from rankwise._flakes import schedule as schedules
from rankwise._flakes.schedule import Point, Schedule
from rankwise._oplog import operation_log
from rankwise._rank import frames
from rankwise._rank.member import Member

__tracebackhide__ = True

_MOST_SITES = 400  # that one rank reports of one test
# Code that only carries out the operation that a moment already names.
_PLUMBING = tuple(
    frames.TORCH + path
    for path in ("distributed/distributed_c10d", "distributed/c10d_logger", "distributed/rpc/")
) + tuple(frames.TORCH + path for path in ("futures/", "utils/"))

_current: "_Delayer | None" = None
_thread = threading.local()
_is_users = functools.cache(frames.is_users)


@functools.cache
def _source(path: str, line: int) -> tuple[str, int]:
    checksum = zlib.crc32("".join(linecache.getlines(path)).encode(errors="replace"))
    return linecache.getline(path, line).strip()[:200], checksum


class _Delayer:
    def __init__(self, member: Member, schedule: Schedule, survey: bool) -> None:
        self._member, self._survey = member, survey
        self._delays = [
            (index, delay)
            for index, delay in enumerate(schedule.delays)
            if delay.point.rank == member.spec.rank
        ]
        self._visits: Counter[Point] = Counter()
        self._lock = threading.RLock()
        self._phases: set[str] = set()

    def reach(self, moment: str, path: str = "", line: int = 0) -> None:
        if not (self._delays or self._survey) or os.getpid() != self._member.pid:
            return
        code, checksum = _source(path, line) if path else ("", 0)
        site = Point(
            self._member.spec.rank, moment, os.path.basename(path), line, 1, code, checksum
        )
        with self._lock:
            self._visits[site] += 1
            point = replace(site, nth=self._visits[site])
        # At once, because the rank may never come to the end of the test.
        if point.nth == 1 and len(self._visits) <= _MOST_SITES:
            self._tell(point)
        for index, delay in self._delays:
            if delay.point.is_at(point):
                self._member.note("delay", index=index, ms=delay.ms, words=str(delay))
                sleep(delay.ms / 1000)

    def _tell(self, point: Point) -> None:
        if self._survey:
            self._member.note("point", **asdict(point))

    def enter(self, phase: Phase) -> None:
        global _current
        if phase == "idle":
            for site, visits in list(self._visits.items())[:_MOST_SITES]:
                if visits > 1:
                    self._tell(replace(site, nth=visits))
            self._phases.add(phase)
            if self._member.spec.continuous:
                _current = None
            return
        moment = {
            "init": schedules.START_UP,
            "test": schedules.BODY,
            "teardown": schedules.SHUTDOWN if "idle" in self._phases else schedules.TEARDOWN,
            "exit": schedules.EXIT,
        }.get(phase)
        if moment is not None and moment not in self._phases:
            self._phases.add(moment)
            self.reach(moment)


def _reach(moment: str) -> None:
    """Come to `moment` on the user's innermost line. The harness's own calls have no such line."""
    if (delayer := _current) is None or getattr(_thread, "inside", False):
        return
    called = ""
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        path = frame.f_code.co_filename
        if _is_users(path):
            delayer.reach(moment + (f" inside {called}()" if called else ""), path, line)
            return
        if path.startswith(frames.TORCH) and not path.startswith(_PLUMBING):
            called = frame.f_code.co_name


def _on_operation(moment: str, operation: Operation) -> None:
    name = operation.name if operation.kind == "collective" else describe(operation)
    # The creation of a group and RPC have points of their own.
    covered = operation.kind == "outside" or name in ("new_group", "init_process_group")
    if moment != "wait" and not covered:
        _reach(f"{'before' if moment == 'issue' else 'after'} the {name}")


def _on_phase(phase: Phase) -> None:
    if _current is not None:
        _current.enter(phase)


def _patch(target: str, wrap: Callable[[Any], Any]) -> None:
    original = _patches.get(target)
    _patches.put(target, functools.wraps(original)(wrap(original)))


def _around(what: str, before: bool = True, after: bool = True) -> Callable[[Any], Any]:
    def wrap(original: Any) -> Any:
        def delayed(*args: Any, **kwargs: Any) -> Any:
            if before:
                _reach(f"before {what}")
            # The RPCs of which this call is made are torch's affair, not the test's.
            outer, _thread.inside = getattr(_thread, "inside", False), True
            try:
                result = original(*args, **kwargs)
            finally:
                _thread.inside = outer
            if after:
                _reach(f"after {what}")
            return result

        return delayed

    return wrap


def _waiting(wait: Any) -> Any:
    def delayed(*args: Any, **kwargs: Any) -> Any:
        result = wait(*args, **kwargs)
        synchronous = sys._getframe(1).f_code.co_name == "rpc_sync"
        _reach("after the RPC" if synchronous else "after the wait for a future")
        return result

    return delayed


def _serving(run_function: Any) -> Any:
    def delayed(request: Any) -> Any:
        code = getattr(getattr(request, "func", None), "__code__", None)
        if (delayer := _current) and code is not None and _is_users(code.co_filename):
            moment = f"before serving the RPC {code.co_name}()"
            delayer.reach(moment, code.co_filename, code.co_firstlineno)
        return run_function(request)

    return delayed


@functools.cache
def _install(member: Member) -> None:
    operation_log.listeners.append(_on_operation)
    member.phase_listeners.append(_on_phase)
    creation = "the creation of the process group"
    _patch("torch.distributed.distributed_c10d:_process_group_name", _around(creation, after=False))
    _patch(
        "torch.distributed.distributed_c10d:_register_process_group",
        _around(creation, before=False),
    )
    _patch("torch._C:Future.wait", _waiting)
    if not rpc.is_available():
        return
    _patch("torch.distributed.rpc:_init_rpc_backend", _around("init_rpc"))
    _patch("torch.distributed.rpc.api:_invoke_rpc", _around("the RPC", after=False))
    for kind in ("builtin", "python_udf", "torchscript"):
        _patch(f"torch.distributed.rpc.api:_invoke_remote_{kind}", _around("the rpc.remote"))
    _patch("torch.distributed.rpc.api:_all_gather", _around("the RPC barrier"))
    _patch("torch.distributed.rpc.api:_finalize_shutdown", _around("the RPC shutdown"))
    _patch("torch.distributed.rpc.api:PyRRef.to_here", _around("the to_here"))
    _patch("torch.distributed.rpc.internal:_run_function", _serving)


@contextlib.contextmanager
def perturb(member: Member, schedule: str, survey: bool) -> Iterator[None]:
    """It stays in force past the block, through the rank's teardown and, if that follows, exit."""
    global _current
    _install(member)
    _current = _Delayer(member, Schedule.from_json(schedule), survey)
    yield
