"""Tells the supervisor which number this rank has in each world that it joins.

A test may number its ranks as it likes, and split them into several worlds. The log keeps the
test's numbers, and `_diagnosis/checks/numbering.py` turns them into the harness's.
"""

import contextlib
import os
from typing import Any

from torch._C import _distributed_c10d as c10d

from rankwise._oplog import operation_log
from rankwise._oplog.ring import Moment
from rankwise._oplog.signatures import Seat

BY_ORDER = "by order"  # the address of worlds that only the order of their making tells apart

rank, size = 0, 1  # as the harness has them
_early: list[Seat] = []  # taken while the test's file was imported, before there was a log


def begin_rank(number: int, count: int) -> None:
    global rank, size
    rank, size = number, count
    while _early:
        tell(_early.pop(0))


def tell(seat: Seat) -> None:
    if operation_log.ring is None:
        _early.append(seat)
    operation_log.tell(Moment.SEAT, tuple(seat))


def address(store: Any, members: int) -> str | None:
    """What all members of a world have in common, and no other world has. None if nothing does.

    Neither a store's host nor its path will do: ranks spell them differently, and torch keeps a
    store's prefix to itself. So the first member to arrive leaves a token there, and all read it.
    """
    beneath = store
    while isinstance(beneath, c10d.PrefixStore):
        beneath = beneath.underlying_store
    if members < 2 or isinstance(beneath, c10d.HashStore):  # no other process can reach it
        return None
    if type(beneath) in (c10d.TCPStore, c10d.FileStore):
        with contextlib.suppress(RuntimeError):  # the backend is about to meet the same error
            return str(store.compare_set("rankwise/world", "", os.urandom(8).hex()).hex())
    # A store of the test's own may count its calls. Worlds of all ranks are paired by their order.
    return BY_ORDER if members == size else None
