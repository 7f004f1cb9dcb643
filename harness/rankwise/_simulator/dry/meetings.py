"""How the ranks of a dry run exchange data: in a file, in which every party has a seat.

The last to come combines the parts and rings the others' bells. So the work of a collective grows
only with its members, and a rank that waits takes no CPU.
"""

import contextlib
import os
import select
import threading
from array import array
from collections.abc import Callable, Sequence

from rankwise._oplog import operation_log
from rankwise._simulator.collectives.links import Buffer
from rankwise._simulator.dry.values import Truth

__tracebackhide__ = True

folder = ""  # which all ranks share
_MARK = 8  # bytes


def ring(channel: str, member: int, word: bytes = b".") -> None:
    with contextlib.suppress(OSError):  # it has ended, or has been rung often enough
        bell = os.open(f"{folder}/{channel}.{member}", os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(bell, word)
        finally:
            os.close(bell)


class Bell:
    """What one thread sleeps on."""

    def __init__(self, channel: str, member: int) -> None:
        self.channel, self.member = channel, member
        os.mkfifo(path := f"{folder}/{channel}.{member}", 0o600)
        self._pipe = open(os.open(path, os.O_RDWR), "rb", 0)  # noqa: SIM115 (see close)

    def wait(self, is_over: Callable[[], bool], show: Callable[[], None] = lambda: None) -> None:
        """`show` says what this thread lacks, whenever the deadlock probe is about to look."""
        lock, poller, waiting = threading.Lock(), select.poll(), True

        def refresh() -> None:
            with lock:
                if waiting:
                    show()

        poller.register(self._pipe, select.POLLIN)
        operation_log.refreshers.add(refresh)
        try:
            while not is_over():
                poller.poll()
                self._pipe.read(1 << 16)
        finally:
            with lock:
                waiting = False
            operation_log.refreshers.discard(refresh)

    def __del__(self) -> None:
        if pipe := vars(self).get("_pipe"):
            pipe.close()


class Meeting:
    """The file holds the outcome, a mark and a truth for each seat, and then the data."""

    def __init__(self, name: str, parties: Sequence[int], bell: Bell) -> None:
        """`parties` are members of a communicator, in the order of their seats."""
        self.parties, self._bell, self._seat = parties, bell, parties.index(bell.member)
        self._path = f"{folder}/{name}"
        self._truths = 1 + _MARK * len(parties)
        self._data = self._truths + len(parties)
        self._file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)

    def attend(
        self,
        mark: int,
        truth: Truth = Truth.TRUE,
        data: Buffer | bytes = b"",
        offset: int = 0,
        combine: Callable[["Meeting"], None] | None = None,
    ) -> None:
        """The meeting ends only if all give the same `mark`, which is not 0."""
        self.write(data, offset)
        os.pwrite(self._file, array("q", [mark]), 1 + _MARK * self._seat)
        os.pwrite(self._file, bytes([1 + truth]), self._truths + self._seat)
        if 0 in (truths := self._present()):
            return
        try:
            os.unlink(self._path)
        except FileNotFoundError:  # two came at once. A lock would make hundreds queue up instead.
            return
        if self.marks().count(mark) == len(truths):
            if combine and max(truths) != 1 + Truth.ABSENT:
                combine(self)
            os.pwrite(self._file, bytes([max(truths)]), 0)
        for member in self.parties:
            if member != self._bell.member:
                ring(self._bell.channel, member)

    def _present(self) -> bytes:
        """For each seat its truth plus one, which a party writes last, or else zero."""
        return os.pread(self._file, len(self.parties), self._truths).ljust(len(self.parties), b"\0")

    def marks(self) -> list[int]:
        present = self._present()
        marks = array("q", os.pread(self._file, self._truths - 1, 1))
        return [mark if has_come else 0 for mark, has_come in zip(marks, present, strict=True)]

    def outcome(self) -> Truth | None:
        """The worst truth of any part, once the meeting is over."""
        byte = os.pread(self._file, 1, 0)[0]
        return Truth(byte - 1) if byte else None

    def lacking(self) -> list[int]:
        """Those who have not come, or else those who came for something else."""
        marks = self.marks()
        absent = [member for member, mark in zip(self.parties, marks, strict=True) if not mark]
        own = marks[self._seat]
        return absent or [m for m, mark in zip(self.parties, marks, strict=True) if mark != own]

    def write(self, data: Buffer | bytes, offset: int) -> None:
        view = memoryview(data)
        while view:
            written = os.pwrite(self._file, view, self._data + offset)
            view, offset = view[written:], offset + written

    def read(self, size: int, offset: int = 0) -> bytes:
        return os.pread(self._file, size, self._data + offset)

    def __del__(self) -> None:
        if "_file" in vars(self):
            os.close(self._file)
