"""A page of shared memory on which a rank posts its phase.

Reading it needs nothing from the rank, so it works when the rank holds the GIL, or is dead.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from rankwise._events.reports import Phase
from rankwise._oplog.ring import allocated

_RAN, _COMPILING, _PHASE, _SIZE = 0, 1, 2, 16  # offsets


@dataclass(frozen=True)
class Status:
    phase: Phase = "start-up"
    ran: bool = False  # whether the body of the latest test was called
    compiling: bool = False  # whether it waits for rankwise's own native code to be built


class StatusPage:
    def __init__(self, path: str) -> None:
        self._page = allocated(path, _SIZE)

    def post_phase(self, phase: Phase) -> None:
        self._page[_PHASE:] = phase.encode().ljust(_SIZE - _PHASE)

    def post_ran(self, ran: bool) -> None:
        self._page[_RAN] = ran

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        self._page[_COMPILING] = True
        try:
            yield
        finally:
            self._page[_COMPILING] = False


def read(path: str) -> Status:
    try:
        with open(path, "rb") as file:
            page = file.read().ljust(_SIZE, b"\0")
    except FileNotFoundError:
        return Status()
    phase = page[_PHASE:].decode(errors="replace").strip(" \0")
    return Status(cast(Phase, phase or "start-up"), bool(page[_RAN]), bool(page[_COMPILING]))
