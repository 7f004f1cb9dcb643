"""Waits for the ranks in such a way that SIGTERM or Ctrl-C ends the wait at once."""

import contextlib
import os
import select
import signal
import threading
import time
from collections.abc import Iterable
from typing import Any, TextIO

from rankwise._launch.process import Readable


class Poller:
    """While entered, SIGTERM only sets `terminated`, so that there is time to take stacks.

    Unless it was `heeded`, by failing a test for it, the signal is raised again on leaving. So is
    SIGINT in any case, as the caller expects its KeyboardInterrupt.
    """

    def __init__(self) -> None:
        self.terminated = False
        self.heeded = False
        self.signal = signal.SIGTERM  # the first that came, which is the one for the ranks
        self.interrupts = 0  # how often Ctrl-C was pressed
        self._reading = False

    def __enter__(self) -> "Poller":
        self._wake, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._previous: dict[int, Any] = {}
        self._catch(signal.SIGTERM)
        return self

    def catch_as_torchrun(self) -> None:
        """Treat the other signals that torchrun passes on like SIGTERM. `nohup` still holds."""
        self._catch(signal.SIGINT)
        self._catch(signal.SIGQUIT)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            self._catch(signal.SIGHUP)

    def _catch(self, number: int) -> None:
        if threading.current_thread() is threading.main_thread():
            self._previous.setdefault(number, signal.signal(number, self._handle))

    def __exit__(self, *_: object) -> None:
        for number, previous in self._previous.items():
            if previous is not None:
                signal.signal(number, previous)
        os.close(self._wake)
        os.close(self._waker)
        if self.terminated and (self.signal == signal.SIGINT or not self.heeded):
            signal.raise_signal(self.signal)

    def _handle(self, number: int, _: object) -> None:
        if not self.terminated:
            self.terminated, self.signal = True, signal.Signals(number)
        self.interrupts += number == signal.SIGINT
        if self._reading:
            raise EOFError
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b"!")

    def now(self) -> float:
        """The clock of `wait`, which the ranks' events are stamped with too."""
        return time.monotonic()

    def wait(self, sources: Iterable[Readable], until: float) -> set[int]:
        """The descriptors that are readable, as soon as any is, or at `until`."""
        poll = select.poll()
        poll.register(self._wake, select.POLLIN)
        for source in sources:
            poll.register(source, select.POLLIN)
        ready = {fd for fd, _ in poll.poll(min(3600, max(0, until - time.monotonic())) * 1000)}
        if self._wake in ready:
            os.read(self._wake, 64)
        return ready - {self._wake}

    def read_line(self, keyboard: TextIO) -> str:
        """A line, or "" if there is no keyboard or SIGTERM comes first."""
        try:
            self._reading = True
            return keyboard.readline()
        except (EOFError, OSError, ValueError):
            return ""
        finally:
            self._reading = False
