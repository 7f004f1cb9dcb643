"""The node that this process is on."""

import contextlib
import functools
import mmap
import os
import platform
import tempfile
from collections.abc import Iterable, Iterator

from rankwise._events.layout import NodeEntrance
from rankwise._launch.nodes import kernel

_entrance: NodeEntrance | None = None


def _move(entrance: NodeEntrance, namespaces: Iterable[str]) -> None:
    """Only this thread moves. Into the user namespace, it must be the only one."""
    directory = os.getcwd()
    if entrance.user and not os.path.samefile(entrance.user, "/proc/self/ns/user"):
        kernel.enter(entrance.user)
    kernel.own_directories()
    kernel.enter(*namespaces)
    os.chdir(directory)
    platform._uname_cache = None  # type: ignore[attr-defined]


def enter(entrance: NodeEntrance | None) -> None:
    """For the rest of this process's life."""
    global _entrance
    if entrance is None or entrance == _entrance:
        return
    _entrance = entrance
    _move(entrance, entrance.namespaces)
    if entrance.user:
        kernel.drop_capabilities()
    if entrance.tmpdir:
        os.environ["TMPDIR"] = tempfile.tempdir = entrance.tmpdir


@contextlib.contextmanager
def visiting(entrance: NodeEntrance | None) -> Iterator[None]:
    """For a template, whose imports run on a node, and whose ranks may be on any."""
    if entrance is None or not entrance.namespaces:
        yield
        return
    _move(entrance, entrance.namespaces)
    try:
        yield
    finally:
        _move(entrance, entrance.lobby)


def is_simulated() -> bool:
    return _entrance is not None


def node() -> int:
    return _entrance.node if _entrance else 0


@functools.cache
def _sides(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def reaches(other: int) -> bool:
    """Whether no partition lies between. For traffic that does not go through the network."""
    if _entrance is None or other == _entrance.node:
        return True
    sides = _sides(_entrance.sides)
    return sides[other] == sides[_entrance.node]
