"""Decorators for tests and test classes. They only leave a mark, so their order never matters."""

import inspect
import re
import signal
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from rankwise import _hardware, _settings
from rankwise._diagnosis.expectation import ExpectedExit
from rankwise._events.findings import CURES
from rankwise._settings import UsageError

T = TypeVar("T")


@dataclass(frozen=True)
class Comms:
    backend: str | None = None
    rpc: bool = False


@dataclass(frozen=True)
class KnownBug:
    reason: str
    pattern: re.Pattern[str]
    devices: Collection[str] | None


def marker(name: str, value: object) -> Callable[[T], T]:
    def mark(target: T) -> T:
        setattr(target, f"_rankwise_{name}", value)
        return target

    return mark


def mark_of(name: str, *holders: object) -> Any:
    """The mark on the first of `holders` (a method, then its class) that has one."""
    marks = (getattr(holder, f"_rankwise_{name}", None) for holder in holders)
    return next((mark for mark in marks if mark is not None), None)


@overload
def with_comms(target: T, /) -> T: ...
@overload
def with_comms(*, backend: str | None = None, rpc: bool = False) -> Callable[[T], T]: ...
def with_comms(target: Any = None, /, *, backend: str | None = None, rpc: bool = False) -> Any:
    """Give a test, or each test of a class, a ready default process group and its device.

    `backend` defaults to the hardware's. With `rpc`, RPC is up too, on workers named worker0,
    worker1 and so on. No rank takes either down until every rank has finished the test.
    """
    if target is not None and not callable(target):
        raise UsageError(f"with_comms takes keywords, such as backend={target!r}")
    mark: Callable[[Any], Any] = marker("comms", Comms(backend, rpc))
    return mark if target is None else mark(target)


def isolated(test: T) -> T:
    """Run this test of a continuous class on ranks of its own."""
    return marker("isolated", True)(test)


def outside_ranks(fixture: T) -> T:
    """Run this pytest fixture in the parent, as often as its scope says. Ranks get a copy."""
    if not callable(fixture):
        raise UsageError("outside_ranks takes no arguments: write it beside @pytest.fixture")
    marker("outside", True)(inspect.unwrap(fixture))
    return fixture


def time_limit(seconds: float) -> Callable[[T], T]:
    """Fail the test, with every rank's stack, if it runs longer. Imports do not count."""
    try:
        return marker("time_limit", _settings.seconds(str(seconds)))
    except ValueError as error:
        raise UsageError(f"time_limit({seconds!r}) needs {error}") from None


def allow(*findings: str) -> Callable[[T], T]:
    """The test, or each test of the class, means to do what these findings of the checks name."""
    for name in findings or ("",):
        if not isinstance(name, str) or name not in CURES:
            raise UsageError(
                f'allow takes the names of findings, as in @allow("dtype"), and not {name!r}: '
                f"choose from {', '.join(CURES)}"
            )

    def mark(target: T) -> T:
        names = {*findings, *(mark_of("allowed", target) or ())}
        return marker("allowed", frozenset(names))(target)

    return mark


def exit_codes(code: int) -> frozenset[int]:
    """How a parent may see `code`: a signal can also arrive as an exit code, from a handler."""
    return frozenset({-code, int(code)} if isinstance(code, signal.Signals) else {code})


def expect_exit(code: int, *, ranks: Collection[int] | None = None) -> Callable[[T], T]:
    """The test passes only if `ranks` (by default all) end with this exit code or signal.

    The other ranks must pass as usual.
    """
    if not isinstance(code, int):
        raise UsageError(f"expect_exit takes an exit code or a signal.Signals, not {code!r}")
    if ranks is not None and not ranks:
        raise UsageError("expect_exit was given no ranks: omit `ranks` to mean all of them")
    codes = frozenset({-code if isinstance(code, signal.Signals) else code})
    return marker("exit", ExpectedExit(codes, frozenset(ranks or ()), lenient=False))


def expect_failure(
    reason: str, *, match: str = "", devices: Collection[str] | None = None
) -> Callable[[T], T]:
    """A known bug: on `devices` (by default all) the test's body must fail.

    `match` must be found for each cause, in its report or in the output of its ranks.
    """
    if not isinstance(reason, str):
        raise UsageError('expect_failure needs a reason: @expect_failure("why it fails")')
    if devices is not None and (isinstance(devices, str) or set(devices) - set(_hardware.names())):
        kinds = ", ".join(_hardware.names())
        raise UsageError(f"expect_failure: devices={devices!r} must be a list drawn from {kinds}")
    return marker("failure", KnownBug(reason, re.compile(match), devices))
