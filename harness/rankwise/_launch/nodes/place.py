"""Moves this process onto a simulated node, and tells which node it is on."""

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
    """Moves the calling thread. To enter a user namespace, it must be the process's only thread."""
    directory = os.getcwd()
    if entrance.user and not os.path.samefile(entrance.user, "/proc/self/ns/user"):
        kernel.enter(entrance.user)
    kernel.own_directories()
    kernel.enter(*namespaces)
    os.chdir(directory)
    platform._uname_cache = None  # type: ignore[attr-defined]


def enter(entrance: NodeEntrance | None) -> None:
    """Moves this process onto the node for the rest of its life."""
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
    """Runs a template's imports on a node. It then leaves, as its ranks may be on any node."""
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
    """Whether no partition cuts us off from that node, for traffic that avoids the network."""
    if _entrance is None or other == _entrance.node:
        return True
    sides = _sides(_entrance.sides)
    return sides[other] == sides[_entrance.node]
