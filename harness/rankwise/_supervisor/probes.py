"""Asks the ranks what they wait for, in rounds. Deadlock proofs and the SLOW notice use these."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from rankwise._diagnosis import words
from rankwise._diagnosis.text import printable
from rankwise._events.commands import Probe
from rankwise._events.waits import Snapshot
from rankwise._launch import tree
from rankwise._launch.process import Process

_numbers = itertools.count(1)  # shared, as an answer can outlast the test that asked for it
_IDLE = 0.05  # share of a CPU below which a rank only keeps its timers and answers our probes
_BUSY = 0.5  # share of a CPU above which hundreds of ranks, each with very little, are computing
_PATIENCE = 10  # how many times longer ranks may keep a peer waiting if they are computing


class Round(NamedTuple):
    at: float
    number: int
    snapshots: dict[int, Snapshot]


class Probes:
    def __init__(self, processes: Sequence[Process]) -> None:
        self.rounds: list[Round] = []
        self.unanswered: set[int] = set()
        self._processes = processes

    def ask(self, now: float, ranks: set[int], gone: Collection[int]) -> None:
        known = {rank: Snapshot(rank, False, effort=0) for rank in gone}
        self.rounds.append(Round(now, next(_numbers), known))
        # A rank that holds the GIL answers late. Asking again would only fill its socket.
        for rank in ranks - self.unanswered:
            self._processes[rank].channel.send(Probe(self.rounds[-1].number))
            self.unanswered.add(rank)

    def take(self, snapshot: Snapshot) -> None:
        self.unanswered.discard(snapshot.rank)
        if self.rounds and snapshot.round == self.rounds[-1].number:
            self.rounds[-1].snapshots[snapshot.rank] = snapshot

    def apart(self, seconds: float) -> tuple[Round, Round] | None:
        """An earlier round and the latest, at least `seconds` apart. Older rounds are dropped."""
        rounds = self.rounds
        while len(rounds) > 2 and rounds[-1].at - rounds[1].at >= seconds:
            del rounds[0]
        if rounds and rounds[-1].at - rounds[0].at >= seconds:
            return rounds[0], rounds[-1]
        return None

    def slow_notice(self, name: str, seconds: float, active: set[int], likely_cause: str) -> str:
        """What the user is told of a test that is taking long: the ranks that it waits for."""
        latest = self.rounds[-2].snapshots if len(self.rounds) > 1 else {}
        running = {r for r in active if r not in latest or latest[r].busy} or active
        phase = self._processes[min(running)].status().phase
        return (
            f"SLOW [{seconds:.0f} s] {printable(name)}: "
            f"waiting for {words.ranks(running)} in phase {phase}"
            + (f"; {printable(likely_cause)}" if likely_cause else "")
        )


class Pulse:
    """Tells a run that is stuck from one that is only long, where no time limit says which."""

    def __init__(self, processes: Sequence[Process], period: float, now: float) -> None:
        self._processes, self._period = processes, period
        self._calls: object = {}
        self._spent = self._cpu_seconds()
        self._taken_at = self._moved_at = now
        self._silent_for = 0.0  # a standstill must last this long before it is announced again

    def _cpu_seconds(self) -> list[float]:
        handles = (process.handle for process in self._processes)
        return [
            tree.cpu_seconds(each.pid) if each.pid and not each.ended else each.news.get("cpu", 0)
            for each in handles
        ]

    def is_stuck(self, now: float, calls: object, awaited: bool) -> bool:
        """`calls` changes when a rank communicates. `awaited` says that a call lacks some rank.

        A rank that computes while the others wait may be evaluating a model, or spinning for ever.
        """
        before, self._spent = self._spent, self._cpu_seconds()
        used = [after - earlier for earlier, after in zip(before, self._spent, strict=True)]
        period, self._taken_at = now - self._taken_at, now
        computing = max(used) > _IDLE * period or sum(used) > _BUSY * period
        if calls != self._calls:
            self._calls, self._moved_at, self._silent_for = calls, now, 0
            return False
        still = now - self._moved_at
        overdue = awaited and still >= _PATIENCE * self._period
        if (computing and not overdue) or still < self._silent_for:
            return False
        self._silent_for = 3 * still
        return True
