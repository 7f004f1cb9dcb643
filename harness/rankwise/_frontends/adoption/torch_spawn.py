"""Takes over `torch.multiprocessing.spawn` and `start_processes`, and keeps their contracts."""

import functools
import multiprocessing
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any

from torch.multiprocessing import ProcessContext, ProcessExitedException, ProcessRaisedException

from rankwise._events.reports import Exited, Problem
from rankwise._frontends import running
from rankwise._frontends.launchers.launches import Launch, Passthrough, current_runner
from rankwise._frontends.runner import as_torchs
from rankwise._launch import tree
from rankwise._launch.client import Handle
from rankwise._supervisor.plan import Outcome, Plan

__tracebackhide__ = True
_ENDED_BY_OTHERS = (None, -signal.SIGTERM, -signal.SIGKILL)
_EXCEPTION = "builtins.Exception"  # torch catches no others, which end the process with 1


def _settle(launch: Launch, observer: Passthrough, outcome: Outcome) -> None:
    """Raise what torch would. For what it would not have noticed, raise the usual report."""
    end = outcome.first_bad_end()
    if end is None:
        launch.runner.settle(launch.name, outcome)
        return
    make = functools.partial(_error, end, observer.handles[end.rank].pid or 0)
    raise as_torchs(make, launch.runner, launch.name, outcome)


def _error(end: Problem | Exited, pid: int, report: str) -> Exception:
    index = end.rank
    if isinstance(end, Problem) and _EXCEPTION in (end.ancestry or [_EXCEPTION]):
        text = f"\n\n-- Process {index} terminated with the following error:\n{report}"
        return ProcessRaisedException(text, index, pid)
    code = 1 if isinstance(end, Problem) or end.code is None else end.code
    name = next((each.name for each in signal.Signals if each == -code), None)
    how = f"signal {name or -code}" if code < 0 else f"exit code {code}"
    text = f"process {index} terminated with {how}\n\n{report}"
    return ProcessExitedException(text, index, pid, code, name)


class _RankProcess:
    """Stands for a running rank's `multiprocessing.Process`."""

    def __init__(self, launch: Launch, rank: int, handle: Handle, daemon: bool) -> None:
        self.pid = self.ident = handle.pid
        self.name, self.daemon = f"SpawnProcess-{rank + 1}", daemon
        self._launch, self._rank, self._handle = launch, rank, handle

    @functools.cached_property
    def sentinel(self) -> int:
        """Readable once the process has ended."""
        fd = tree.watch(self.pid or 0) if self.is_alive() else None
        fd = os.open(os.devnull, os.O_RDONLY) if fd is None else fd
        weakref.finalize(self, os.close, fd)
        return fd

    @property
    def exitcode(self) -> int | None:
        code = self._handle.code
        if code is None and self._handle.ended:
            return -signal.SIGKILL
        return 1 if code == 0 and self._launch.has_raised(self._rank) else code

    def is_alive(self) -> bool:
        return not self._handle.ended

    def join(self, timeout: float | None = None) -> None:
        began = time.monotonic()
        while self.is_alive() and (timeout is None or time.monotonic() - began < timeout):
            time.sleep(0.005)  # the thread that watches the ranks reads their handles

    def terminate(self) -> None:
        self._handle.signal(signal.SIGTERM)

    def kill(self) -> None:
        self._handle.signal(signal.SIGKILL)

    def close(self) -> None:
        """The session releases what a rank holds."""


class _InBackground(ProcessContext):
    """What `join=False` returns. A thread watches the ranks while the test goes on."""

    def __init__(self, launch: Launch, plan: Plan, observer: Passthrough, daemon: bool) -> None:
        self._launch, self._observer = launch, observer
        self._outcome: Future[Outcome] = Future()
        self._joined = False
        weakref.finalize(self, launch.__exit__)
        threading.Thread(target=self._watch, args=(plan,), name="rankwise", daemon=True).start()
        observer.begun.wait()
        if not observer.handles:
            self.join()
        self.processes = [
            _RankProcess(launch, *each, daemon) for each in enumerate(observer.handles)
        ]

    @property
    def sentinels(self) -> dict[int, int]:  # type: ignore[override]
        return {} if self._joined else {p.sentinel: rank for rank, p in enumerate(self.processes)}

    def _watch(self, plan: Plan) -> None:
        try:
            outcome = self._launch.runner.session.run(plan, self._observer)
        except BaseException as error:
            self._outcome.set_exception(error)
            return
        finally:
            self._observer.begun.set()
        self._outcome.set_result(outcome)
        # The test may be waiting for something that these ranks will now never send.
        by_others = getattr(outcome.first_bad_end(), "code", 1) in _ENDED_BY_OTHERS
        if outcome.verdict.outcome == "failed" and not (self._observer.awaited or by_others):
            self._observer.notify(f"rankwise: in {plan.name}, {outcome.verdict.causes[0].summary}")

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        self._observer.awaited = True
        if not wait([self._outcome], timeout).done:
            return False
        if not self._joined:
            self._joined = True
            _settle(self._launch, self._observer, self._outcome.result())
        return True


def start_processes(
    upstream: Callable[..., Any],
    fn: Callable[..., object],
    args: Iterable[object] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> Any:
    chosen = current_runner()
    if nprocs < 1:
        return upstream(fn, args, nprocs, join, daemon, start_method)
    chosen.label(running.ADOPTED, "torch.multiprocessing.spawn")
    observer, given = Passthrough(chosen, range(nprocs)), tuple(args)
    observer.awaited = join
    calls = [(rank, *given) for rank in range(nprocs)]
    forks = multiprocessing.get_context(start_method).get_start_method() == "fork"
    launch = Launch(chosen, fn, calls, passthrough=observer, forks=forks, daemon=daemon)
    plan = launch.plan(nodes=1, raises=True)  # to code that calls `spawn`, there is one node
    if not join:
        return _InBackground(launch, plan, observer, daemon)
    with launch:
        _settle(launch, observer, launch.run(plan))
    return None
