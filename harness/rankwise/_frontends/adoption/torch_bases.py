"""Runs classes built on PyTorch's own multi-process bases through our supervisor.

Only the methods that start and join processes are replaced. All that a subclass adds, such as its
`setUp`, `_run` or `_init_pg`, runs where and when it did before.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from rankwise import _patches, _settings
from rankwise._events.commands import Call, Context
from rankwise._frontends import runner
from rankwise._frontends.cases import methods
from rankwise._frontends.decorators import mark_of
from rankwise._frontends.planning import UPSTREAM
from rankwise._settings import UsageError
from rankwise._supervisor.plan import Plan

__unittest = True
_JOBS = "rankwise._frontends.adoption.base_jobs"

# A class that overrides one of these manages its processes in a way of its own.
_SEAMS = {
    "MultiProcessTestCase": (
        "_start_processes",
        "_join_processes",
        "_check_return_codes",
        "join_or_run",
    ),
    "MultiProcContinuousTest": (
        "_spawn_processes",
        "_ensure_processes_spawned",
        "_worker_loop",
        "_worker_run_main_wait",
    ),
}


@functools.cache
def obstacle(cls: type) -> str | None:
    """Why `cls` must run as before, if it derives from one of PyTorch's bases and must."""
    for name, seams in _SEAMS.items():
        upstream = getattr(sys.modules.get(UPSTREAM), name, None)
        if upstream is not None and issubclass(cls, upstream):
            for owner in cls.__mro__[: cls.__mro__.index(upstream)]:
                if overridden := [seam for seam in seams if seam in vars(owner)]:
                    return f"{owner.__name__} overrides {overridden[0]}"
    return None


def is_adopted(cls: type) -> bool:
    bases = tuple(getattr(sys.modules.get(UPSTREAM), name, ()) for name in _SEAMS)
    return _settings.current().adopt and issubclass(cls, bases) and obstacle(cls) is None


def _plan(case: Any, body: methods.Body, job: Call, **options: Any) -> Plan:
    if mark_of("comms", body, case):
        raise UsageError("rankwise.with_comms needs rankwise's own bases: use PyTorch's with_comms")
    return methods.plan(case, body, job, loader=f"{_JOBS}:load", **options)


def _isolated(case: Any, body: methods.Body) -> Plan:
    # Where setUp starts no processes, PyTorch passes the test without running it. We run it.
    context = vars(case).pop("_rankwise_context", None)
    file_name = getattr(case, "file_name", "") or runner.of(case).session.scratch_path("rendezvous")
    arguments = {"file_name": file_name, "fake_pg": bool(getattr(case, "fake_pg", False))}
    return _plan(case, body, Call(f"{_JOBS}:isolated", arguments), context=context)


def _continuous(case: Any, body: methods.Body) -> Plan:
    return _plan(case, body, Call(f"{_JOBS}:continuous"), shared=True)


def _replace(target: str, ours: Callable[..., Any]) -> None:
    """Put `ours` in place of a method, for the classes that can be adopted."""

    def choosing(upstream: Any) -> Any:
        def either(first: Any, *args: Any, **kwargs: Any) -> Any:
            adopted = is_adopted(first if isinstance(first, type) else type(first))
            method = ours if adopted else getattr(upstream, "__func__", upstream)
            return method(first, *args, **kwargs)

        return classmethod(either) if isinstance(upstream, classmethod) else either

    _patches.wrap(f"{UPSTREAM}:{target}", choosing)


def _start(case: Any, *_: object) -> None:
    case._rankwise_context = Context.capture()


def _spawn_pool(cls: Any, *_: object) -> None:
    cls.processes, cls.task_queues, cls.completion_queues = [], [], []
    cls.rdvz_file = ""  # tearDownClass tries to remove it


@functools.cache
def take_over() -> None:
    """Patch PyTorch's `common_distributed`, in the parent, before any instance is made."""
    _replace("MultiProcessTestCase._start_processes", _start)
    _replace(
        "MultiProcessTestCase.join_or_run",
        functools.partial(methods.supervised, describe=_isolated),
    )
    _replace("MultiProcContinuousTest._spawn_processes", _spawn_pool)
    _replace(
        "MultiProcContinuousTest._worker_run_main_wait",
        functools.partial(methods.supervised, describe=_continuous),
    )
