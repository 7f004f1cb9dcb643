"""Calls a test's body or hook, and refuses one that a call does not run."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from rankwise._settings import UsageError

_DEFERS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_CURE = "Remove `yield`, or wrap async code in asyncio.run()"


@contextlib.contextmanager
def _entries(code: CodeType) -> Iterator[list[bool]]:
    """A list that is not empty once `code` has begun to run."""
    seen: list[bool] = []
    places: set[int] = set()

    def profile(frame: FrameType, event: str, _: object) -> None:
        # Before Python 3.12, closing a generator that never began enters it, but does not move it.
        if frame.f_code is code:
            places.add(frame.f_lasti)
        if len(places) > 1:
            seen.append(True)
            sys.setprofile(earlier)

    earlier, for_threads = sys.getprofile(), threading.getprofile()
    sys.setprofile(profile)
    threading.setprofile(profile)
    try:
        yield seen
    finally:
        sys.setprofile(earlier)
        threading.setprofile(for_threads)


def refuse_deferred(what: str, function: object) -> None:
    if (code := getattr(function, "__code__", None)) and code.co_flags & _DEFERS:
        raise UsageError(f"{what} would never run: it is async, or a generator. {_CURE}")


def call(what: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`what` names `function` for the user."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is not None and code.co_flags & _DEFERS:
        # A decorator may drive it, as one that calls asyncio.run() does, or just drop it.
        with _entries(code) as seen:
            result = function(*args, **kwargs)
        if not seen and not _is_deferred(result):
            raise UsageError(f"{what} never ran: a decorator only called it. {_CURE}")
    else:
        result = function(*args, **kwargs)
    if result is not None and _is_deferred(result):
        with contextlib.suppress(AttributeError):
            result.close()
        kind = type(result).__name__
        raise UsageError(f"{what} never ran: calling it only made a {kind}. {_CURE}")
    return result


def _is_deferred(result: object) -> bool:
    return inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result)
