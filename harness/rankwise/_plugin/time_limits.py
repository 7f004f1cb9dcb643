"""pytest-timeout. While ranks run, its limit becomes theirs, so that their stacks are shown."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import pytest

_TIMER = pytest.StashKey[tuple[Any, float]]()  # its settings, and when it fires
_LEAST = 1.0  # seconds, in which to report the ranks' verdict


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_set_timer(item: pytest.Item, settings: Any) -> None:
    item.stash[_TIMER] = settings, time.monotonic() + settings.timeout


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_cancel_timer(item: pytest.Item) -> None:
    if _TIMER in item.stash:
        del item.stash[_TIMER]


def left(item: pytest.Item) -> float | None:
    """The seconds until the test's timer fires, if it has one."""
    return _left(item.stash[_TIMER][1]) if _TIMER in item.stash else None


@contextlib.contextmanager
def taken_over(item: pytest.Item) -> Iterator[None]:
    """Pause the timer, if one runs, while the ranks run. Their plan enforces the time left."""
    if _TIMER not in item.stash:
        yield
        return
    settings, fires = item.stash[_TIMER]
    if fires < time.monotonic():  # earlier ranks of this test have used it up
        pytest.fail(f"Timeout (>{settings.timeout}s) from pytest-timeout.", pytrace=False)
    item.config.hook.pytest_timeout_cancel_timer(item=item)
    try:
        yield
    finally:
        rest = settings._replace(timeout=_left(fires))
        item.config.hook.pytest_timeout_set_timer(item=item, settings=rest)
        item.stash[_TIMER] = settings, fires


def _left(fires: float) -> float:
    return max(_LEAST, round(fires - time.monotonic(), 1))
