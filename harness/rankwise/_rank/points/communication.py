"""Finds the points around communication: operations, the creation of a group, and RPC."""

import functools
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from torch.distributed import rpc

from rankwise import _patches
from rankwise._events.injection import COMMUNICATIONS
from rankwise._events.waits import Operation, describe
from rankwise._oplog import operation_log
from rankwise._rank import frames
from rankwise._rank.points.visits import Visit, reach

__tracebackhide__ = True

# Code that only carries out the operation that a point already names.
_PLUMBING = tuple(
    frames.TORCH + path
    for path in ("distributed/distributed_c10d", "distributed/c10d_logger", "distributed/rpc/")
) + tuple(frames.TORCH + path for path in ("futures/", "utils/"))

_thread = threading.local()


def caller() -> tuple[str, int, str] | None:
    """The user's innermost file and line, and words for the function of torch that it has called.

    None means that the call is not the test's: the harness makes it, or it is a part of another.
    """
    if getattr(_thread, "inside", False):
        return None
    inside = ""
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        path = frame.f_code.co_filename
        if frames.is_users(path):
            return path, line, inside
        if path.startswith(frames.TORCH) and not path.startswith(_PLUMBING):
            inside = f" inside {frame.f_code.co_name}()"
    return None


def _on_operation(moment: str, operation: Operation) -> None:
    kind, name = operation.kind, operation.name
    # RPC and the creation of a group get their points from `follow_calls`.
    if moment == "wait" or kind == "outside" or name in ("new_group", "init_process_group"):
        return
    partner = "" if kind == "collective" else describe(operation).removeprefix(name)
    if moment == "issue":
        reach(Visit(f"before the {name}", kind if kind in COMMUNICATIONS else "", partner))
    else:
        reach(Visit(f"after the {name}", "", partner))


def _around(what: str, before: bool = True, after: bool = True) -> Callable[..., Any]:
    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if before:
            reach(Visit(f"before {what}"))
        # The RPCs of which this call is made are torch's affair, not the test's.
        outer, _thread.inside = getattr(_thread, "inside", False), True
        try:
            result = original(*args, **kwargs)
        finally:
            _thread.inside = outer
        if after:
            reach(Visit(f"after {what}"))
        return result

    return call


def _wait(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    synchronous = sys._getframe(2).f_code.co_name == "rpc_sync"  # past the wrapper of `_patch`
    reach(Visit("after the RPC" if synchronous else "after the wait for a future"))
    return result


def _serve(original: Any, request: Any) -> Any:
    code = getattr(getattr(request, "func", None), "__code__", None)
    if code is not None and frames.is_users(code.co_filename):
        source = code.co_filename, code.co_firstlineno
        reach(Visit(f"before serving the RPC {code.co_name}()", source=source))
    return original(request)


def _patch(target: str, ours: Callable[..., Any]) -> None:
    original = _patches.get(target)
    _patches.put(target, functools.wraps(original)(lambda *a, **k: ours(original, *a, **k)))


@functools.cache
def follow_operations() -> None:
    operation_log.listeners.append(_on_operation)


@functools.cache
def follow_calls() -> None:
    """Add the points that the operation log does not show. Only a delay can be at these."""
    c10d, creation = "torch.distributed.distributed_c10d", "the creation of the process group"
    _patch(f"{c10d}:_process_group_name", _around(creation, after=False))
    _patch(f"{c10d}:_register_process_group", _around(creation, before=False))
    _patch("torch._C:Future.wait", _wait)
    if not rpc.is_available():
        return
    _patch("torch.distributed.rpc:_init_rpc_backend", _around("init_rpc"))
    _patch("torch.distributed.rpc.api:_invoke_rpc", _around("the RPC", after=False))
    for kind in ("builtin", "python_udf", "torchscript"):
        _patch(f"torch.distributed.rpc.api:_invoke_remote_{kind}", _around("the rpc.remote"))
    _patch("torch.distributed.rpc.api:_all_gather", _around("the RPC barrier"))
    _patch("torch.distributed.rpc.api:_finalize_shutdown", _around("the RPC shutdown"))
    _patch("torch.distributed.rpc.api:PyRRef.to_here", _around("the to_here"))
    _patch("torch.distributed.rpc.internal:_run_function", _serve)
