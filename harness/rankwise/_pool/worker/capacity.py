"""A worker's devices or CPUs: how many are in use, and what it offers the server."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rankwise._hardware import count_devices, models, named

from ..offers import RECENT_SECONDS, Need, WorkerOffer


class Capacity:
    def __init__(self, worker: str, name: str, pool: str, hardware: str) -> None:
        self._identity = worker, name, pool, hardware
        self.hardware = hardware
        self.total = count_devices(hardware)
        self._described = ";".join(models.descriptions(named(hardware)))
        self.state = "serving"
        self._used = self._running = self._starts_since_idle = 0
        self._history = deque([(time.monotonic(), 0)])
        self._asker: Callable[[], object] | None = None
        self._changed = threading.Condition()

    def offer(self) -> WorkerOffer:
        with self._changed:
            largest = self.total if self._is_overdue() else max(self.total - self._used, 0)
            used = min(self._used, self.total)
            amounts = self.total, used, largest, self._running
            return WorkerOffer(*self._identity, *amounts, self.state, self._described, self._busy())

    def _is_overdue(self) -> bool:
        # A stream of small actions could keep us from ever having room for a large one. So now and
        # then we take the oldest action of any size, and let it wait here for its devices.
        return self._starts_since_idle >= 2 * self.total

    def _busy(self) -> int:
        now = time.monotonic()
        since = max(now - RECENT_SECONDS, self._history[0][0])
        while len(self._history) > 1 and self._history[1][0] < since:
            self._history.popleft()
        spans = itertools.pairwise([*self._history, (now, 0)])
        total = sum((end - max(start, since)) * used for (start, used), (end, _) in spans)
        return round(100 * total / (self.total * (now - since))) if now > since else 0

    def _count(self, size: int, actions: int) -> None:
        self._used += size
        self._running += actions
        self._history.append((time.monotonic(), min(self._used, self.total)))

    def drain(self) -> None:
        with self._changed:
            self.state = "draining"
            self._announce()

    @contextmanager
    def asking(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Waits for room, and for the right to ask for work, which one caller has at a time.

        The server counts actions, not devices, so two offers at once would promise the same
        devices twice. `interrupt` is called when the offer changes.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._asker is None and self._can_ask())
            self._asker = interrupt
        try:
            yield
        finally:
            with self._changed:
                self._asker = None
                self._changed.notify_all()

    def reserve(self, need: Need) -> Callable[[], None]:
        """Counts an action as running, until the returned function is called."""
        # Ranks share CPUs, so an action may want more of them than there are.
        size = need.devices or min(max(need.cpus, 1), self.total)
        with self._changed:
            resets = self._is_overdue() or not self._used
            self._starts_since_idle = 0 if resets else self._starts_since_idle + 1
            self._count(size, 1)

        def release() -> None:
            with self._changed:
                self._count(-size, -1)
                self._announce()

        return release

    def _can_ask(self) -> bool:
        return self._used < self.total or self.state != "serving"

    def _announce(self) -> None:
        if self._asker is not None:
            self._asker()
        self._changed.notify_all()
