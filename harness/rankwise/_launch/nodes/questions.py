"""Notices code whose result depends on the node that it runs on."""

import contextlib
import functools
import os
import platform
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

from rankwise._launch.importing import audit

HOST_NAME, ADDRESS = "host name", "network address"
_LOOK_UPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")

_listeners: list[Callable[[str], None]] = []


def _tell(what: str) -> None:
    for listener in _listeners:
        listener(what)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.gethostname":
        _tell(HOST_NAME)
    elif event in _LOOK_UPS or (
        event in ("socket.bind", "socket.connect") and arguments[0].family != socket.AF_UNIX
    ):
        _tell(ADDRESS)


def _naming(function: Callable[[], Any]) -> Callable[[], Any]:
    @functools.wraps(function)
    def ask() -> Any:
        if sys._getframe(1).f_globals is not vars(platform):  # which wants the system's name
            _tell(HOST_NAME)
        return function()

    return ask


@functools.cache
def _wrap() -> None:
    os.uname, platform.node = _naming(os.uname), _naming(platform.node)


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    listeners, _listeners[:] = _listeners[:], []
    try:
        yield
    finally:
        _listeners[:] = listeners


@contextlib.contextmanager
def heard_by(listener: Callable[[str], None]) -> Iterator[None]:
    """`listener` is told what of its node the current thread has asked for."""
    _wrap()
    _listeners.append(listener)
    try:
        with audit.hooked(_hear):
            yield
    finally:
        _listeners.remove(listener)
