"""Waits outside any process group: for a key of a store, and for an RPC."""

import itertools
import threading
from typing import Any

from torch.distributed import rpc

from rankwise import _patches
from rankwise._events.waits import Group, Operation
from rankwise._oplog import operation_log
from rankwise._rank import threads
from rankwise._rank.tracing import works
from rankwise._rank.tracing.methods import C10D, Method, patch, seconds

__tracebackhide__ = True

STORE, RPC = Group("store", ()), Group("rpc", ())
parent_takes_part = False  # whether the test goes on outside the ranks, and so may set a key
_numbers = itertools.count(1)  # two waits must differ, or a rank in a loop would seem not to move


def _wait(group: Group, name: str, timeout: float | None) -> Operation:
    return Operation("outside", name, group, next(_numbers), timeout=timeout)


def _store_wait(wait: Method) -> Method:
    def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        # A store written in Python may get its keys from anywhere.
        if not given or not type(self).__module__.startswith("torch."):
            return wait(self, *args, **kwargs)
        keys = given[0] if isinstance(given[0], list | tuple) else given[:1]
        name = f"the store for {', '.join(map(repr, keys[:4]))}"
        timeout = seconds(given[-1]) or seconds(self.timeout)
        with operation_log.waiting(_wait(STORE, name, timeout)):
            return wait(self, *args, **kwargs)

    return traced


def _rpc_timeout(given: object) -> float | None:
    """torch's -1 is the agent's timeout, and its 0 is none."""
    if isinstance(given, int | float) and given >= 0:
        return given or None
    return rpc.get_rpc_timeout() or None


def _invoking(invoke: Method) -> Method:
    def traced(to: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        future = invoke(to, func, *args, **kwargs)
        timeout = _rpc_timeout(kwargs.get("rpc_timeout", args[3] if args[3:] else None))
        name = f"the RPC {getattr(func, '__name__', 'call')}() on {getattr(to, 'name', to)}"
        works.remember(future, works.TracedWork(None, _wait(RPC, name, timeout), True, seen=True))
        return future

    return traced


def _fetching(to_here: Method) -> Method:
    def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not rpc.api._is_current_rpc_agent_set():
            return to_here(self, *args, **kwargs)
        timeout = _rpc_timeout(kwargs.get("timeout", args[0] if args else None))
        with operation_log.waiting(_wait(RPC, f"to_here() from {self.owner_name()}", timeout)):
            return to_here(self, *args, **kwargs)

    return traced


def _serving(run: Method) -> Method:
    def traced(request: Any) -> Any:
        threads.serving_rpc[threading.get_ident()] = threading.get_native_id()
        try:
            return run(request)
        finally:
            threads.serving_rpc.pop(threading.get_ident(), None)

    return traced


def install() -> None:
    for method in ("get", "wait", "multi_get", "queue_pop"):
        patch(f"{C10D}:Store.{method}", _store_wait)
    if rpc.is_available():
        patch("torch.distributed.rpc.api:_invoke_rpc", _invoking)
        _patches.wrap("torch.distributed.rpc.internal:_run_function", _serving)
        patch("torch._C._distributed_rpc:PyRRef.to_here", _fetching)
