"""Follows a world's ranks through one test, or through their exit, and records what happens."""

import math
import signal
from collections.abc import Callable, Collection, Sequence

from rankwise._diagnosis import deadlock
from rankwise._diagnosis.expectation import Expectation
from rankwise._diagnosis.text import printable
from rankwise._events.commands import Quit, Typed
from rankwise._events.findings import Checked
from rankwise._events.layout import NodeLayout
from rankwise._events.reports import (
    Abandoned,
    Exited,
    Finished,
    Problem,
    Prompt,
    Reached,
    Stalled,
    Started,
    TimedOut,
)
from rankwise._events.waits import Snapshot
from rankwise._events.wire import Record
from rankwise._launch import tree
from rankwise._launch.process import Process
from rankwise._supervisor import exits, grace
from rankwise._supervisor.grace import Limits as Limits
from rankwise._supervisor.injector import Injector
from rankwise._supervisor.log_reader import LogReader
from rankwise._supervisor.logs import RankLog
from rankwise._supervisor.observer import Observer
from rankwise._supervisor.probes import Probes, Pulse
from rankwise._supervisor.signals import Poller

# All in seconds. A test that ends sooner than _PROBE_EVERY is never probed.
_PROBE_EVERY = 0.25
_READ_EVERY = 0.1  # a rank that gets a whole ring ahead has to wait
_CONFIRM = 1.0  # how long ranks must stand still for a deadlock that the logs do not prove
_LINGER = 1.0  # how long a finished rank stays for its peers, in a test that set up its own group
_GRACE_PROBE_EVERY = 0.025
_SETTLE = 1.0  # how long a fault waits for the other ranks to come to a stand
_SETTLE_PROBE_EVERY = 0.003
_STREAM_EVERY = 0.05
_GATHER = 0.005  # how long the news of a large world may pile up, for each unit of its pace
_MOST_EVENTS = 2000  # beyond which a failed test's further problems are dropped


class Loop:
    def __init__(
        self,
        name: str,
        processes: Sequence[Process],
        logs: Sequence[RankLog],
        limits: Limits,
        expectation: Expectation,
        observer: Observer,
        poller: Poller,
        operations: LogReader,
        injector: Injector | None = None,
    ) -> None:
        self.events: list[Record] = []
        self.finished: dict[int, Finished] = {}
        self.abandoned = False  # somebody quit the debugger
        self._name, self._limits, self._expectation = name, limits, expectation
        self._processes, self._logs = processes, logs
        self._observer, self._poller = observer, poller
        self._operations = operations
        self._size = len(processes)
        self._pace = grace.pace(self._size)
        self._injector = injector or Injector(NodeLayout(self._size), processes)
        self._alive = {r for r, process in enumerate(processes) if not process.handle.ended}
        self._starting: set[int] = set()
        self._released: set[int] = set()
        self._signalled: set[int] = set()
        self._over = False  # a deadlock or a timeout was recorded
        self._trouble = grace.Trouble(expectation)
        self._unheeded = False  # something may have gone wrong while nobody awaited the verdict
        self._probes = Probes(processes)
        self._excused = self._relay_at = 0.0
        self._may_release = False
        self._restart_clock()
        if expectation.launched:
            poller.catch_as_torchrun()

    @property
    def failed(self) -> bool:
        return self._over or self._trouble.at is not None

    @property
    def _unfinished(self) -> set[int]:
        return self._alive - self.finished.keys()

    def _restart_clock(self) -> None:
        self._began = self._probed_at = self._read_at = self._poller.now()
        self._slow_at = self._began + min(self._limits.slow, self._limits.timeout / 2)
        self._pulse = None
        if self._limits.timeout == math.inf:
            self._pulse = Pulse(self._processes, self._limits.slow, self._began)

    def follow_test(self, starting: bool, continuous: bool) -> None:
        """Follow the ranks until all have finished the test, or waiting has no point."""
        self._starting = set(self._alive) if starting else set()
        self._may_release = not continuous
        self._follow(lambda: self._alive <= {*self.finished, *self._injector.paused(for_good=True)})
        self._injector.finish()
        if self._trouble.at is not None and not (self._trouble.explained or self._over):
            # A dying rank's peers see it go before we do. Its death must not pass for our doing.
            self._call_roll(grace.AFTER_FAILURE)
        if self._poller.terminated and self._trouble.at is not None and not self._over:
            self._time_out(self._poller.now())  # a scheduler's signal came to the ranks first

    def follow_exit(self, orderly: bool) -> None:
        self._probes.rounds.clear()  # the waits that they show have ended
        self._release(self._alive, orderly)
        self._may_release = False
        self._follow(lambda: not self._alive)

    def follow_hasty_exit(self, orderly: bool) -> None:
        """After a failure, end the unfinished ranks, and give the others a moment to exit."""
        if self.abandoned or self._poller.terminated:
            return
        self._end(self._unfinished)
        self._release(self._alive, orderly, hasty=True)
        self._await_exit(set(self._alive), grace.AFTER_FAILURE)

    def check(self) -> None:
        """Bring the events up to date with what the ranks' logs show."""
        if self._signalled:  # the errors that ending some ranks gives the others say nothing
            return
        self._operations.read()
        stopped = any(each.stopped for each in self.finished.values())
        checked = self._operations.world.conclude(len(self.finished) == self._size, stopped)
        self.events[:] = [*(each for each in self.events if not isinstance(each, Checked)), checked]

    def end(self) -> None:
        """TERM, then KILL, the ranks that are left."""
        self._end(set(self._alive))

    def _end(self, ranks: set[int]) -> None:
        self._collect(None)
        if ranks:
            self.check()
        self._signalled |= ranks
        launched, patience = self._expectation.launched, grace.to_exit(self._expectation)
        for rank in ranks & self._alive - (self.finished.keys() - self._released):
            self._processes[rank].handle.signal(self._poller.signal if launched else signal.SIGTERM)
        deadline = self._poller.now() + patience
        self._await_exit(ranks, tree.GRACE)
        interrupts = launched and self._poller.interrupts  # one more Ctrl-C ends the wait
        while ranks & self._alive and self._poller.now() < deadline:
            self._call_roll(tree.GRACE)
            impatient = launched and self._poller.interrupts > interrupts
            if impatient or grace.are_deaf(self._probes.rounds[-1].snapshots, self._size):
                break
            self._await_exit(ranks, tree.GRACE)
        for rank in ranks & self._alive:
            self._processes[rank].handle.signal(signal.SIGKILL)
        self._await_exit(ranks, 10 * tree.GRACE)

    def _await_exit(self, ranks: set[int], patience: float) -> None:
        deadline = self._poller.now() + patience
        while ranks & self._alive and self._poller.now() < deadline:
            # A finished rank exits by itself, or its files and its exit handlers would be lost.
            self._release(ranks & self._alive & self.finished.keys(), orderly=False, hasty=True)
            self._listen(min(deadline, self._relay()))

    def _relay(self) -> float:
        """Show the new output, if it is shown as it comes. Returns when to look again."""
        if not self._observer.streams:
            return math.inf
        if (now := self._poller.now()) >= self._relay_at:
            self._observer.relay(self._logs, whole_lines=True)
            self._relay_at = now + _STREAM_EVERY * self._pace
        return self._relay_at

    def _follow(self, done: Callable[[], bool]) -> None:
        while not (done() or self._over):
            if self._injector.reached:
                self._inject()
                continue
            now = self._poller.now()
            if self._injector.tick(now):
                self._probes.rounds.clear()
            deadline = self._deadline()
            if self._poller.terminated or now >= deadline:
                if self._poller.terminated or self._trouble.at is None:
                    self._time_out(now)
                elif self._trouble.as_planned:
                    late = "was still running long after the planned fault, and had to be ended"
                    self._operations.world.unchecked(tuple(sorted(self._unfinished)), now, late)
                return
            if now >= self._slow_at:
                self._announce_slow(now)
            is_fresh = now < (self._trouble.at or -math.inf) + grace.AFTER_FAILURE
            interval = (_GRACE_PROBE_EVERY if is_fresh else _PROBE_EVERY) * self._pace
            if now >= self._probed_at + interval:
                if self._assess():
                    return
                self._excuse_compiling(now - self._probed_at)
                self._probe(now)
            if now >= self._read_at + _READ_EVERY:
                self._read_at = now
                self._operations.read()
            timers = self._probed_at + interval, self._read_at + _READ_EVERY
            wake = min(deadline, self._slow_at, self._injector.next_end, *timers)
            self._listen(min(wake, self._relay()))
            if self._unheeded and self._observer.awaited:
                self._note_trouble()

    def _inject(self) -> None:
        """The other ranks first go as far as they can, so that a fault always meets one state."""
        deadline = self._poller.now() + _SETTLE
        before: dict[int, Snapshot] = {}
        while self._poller.now() < deadline and not self._starting:
            self._call_roll(deadline - self._poller.now())
            held = {each.rank for each in self._injector.reached} | self._injector.paused()
            others = self._unfinished - held
            after = self._probes.rounds[-1].snapshots
            if self._injector.is_settled(others, before, after):
                break
            before = after
            self._listen(self._poller.now() + _SETTLE_PROBE_EVERY)
        self._probes.rounds.clear()
        for injected in self._injector.strike(self._poller.now()):
            self.events.append(injected)
            if injected.fault.kind == "kill":
                self._operations.world.queues.give_up()
            if injected.fault.kind == "kill" and self._expectation.restarts_left:
                self._trouble.note(self.events, injected.at, killed=True)  # torchrun ends the rest

    def _deadline(self) -> float:
        limit = self._limits.startup if self._starting else self._limits.timeout
        return self._trouble.deadline(self._began + limit)

    def _listen(self, until: float) -> None:
        processes = [self._processes[rank] for rank in self._alive]
        channels = [process.channel for process in processes if not process.channel.ended]
        self._collect(self._poller.wait([*channels, *(p.handle for p in processes)], until))
        if self._pace > 1:  # or each of hundreds of ranks would make us look at all the others
            self._poller.wait([], min(until, self._poller.now() + _GATHER * self._pace))

    def _collect(self, ready: Collection[int] | None) -> None:
        snapshots = []
        for rank in sorted(self._alive):
            channel, handle = self._processes[rank].channel, self._processes[rank].handle
            ended = (ready is None or handle.fileno() in ready) and handle.poll()
            if ended or ready is None or channel.fileno() in ready:
                for record in channel.drain(to_the_end=ended or ready is None):
                    if isinstance(record, Snapshot):
                        snapshots.append(record)
                    else:
                        self._take(record)
            if ended:
                self._alive.remove(rank)
                self._probes.unanswered.discard(rank)
                self._starting.discard(rank)
                log, signalled = self._logs[rank], rank in self._signalled
                process, now = self._processes[rank], self._poller.now()
                self._take(exits.record(process, log, self._operations, signalled, now))
        if snapshots:
            self._operations.read()  # once for all of them, as that looks at every rank
        for snapshot in snapshots:
            self._probes.take(self._operations.world.explain(snapshot))

    def _take(self, record: Record) -> None:
        if isinstance(record, Started):
            self._starting.discard(record.rank)
            if not self._starting:
                self._restart_clock()
        elif isinstance(record, Prompt):
            self._converse(record)
        elif isinstance(record, Reached):
            self._injector.reached.append(record)
        elif isinstance(record, Abandoned):
            self.abandoned = self._over = True
        elif not (isinstance(record, Problem) and self.failed and len(self.events) > _MOST_EVENTS):
            self._record(record)

    def _record(self, record: Record) -> None:
        if self._signalled and grace.is_our_doing(record):
            return
        self.events.append(record)
        if isinstance(record, Finished):
            self.finished[record.rank] = record
        clean = isinstance(record, Exited) and record.code == 0 and record.rank in self._released
        suspect = isinstance(record, Problem | Exited) and not (clean and record.phase == "exit")
        if suspect:
            self._note_trouble()

    def _note_trouble(self) -> None:
        self._unheeded = not self._observer.awaited
        if not self._unheeded:
            self._trouble.note(self.events, self._poller.now())

    def _converse(self, prompt: Prompt) -> None:
        """Be the debugger's terminal. The clocks stand still meanwhile."""
        if self._signalled or self._over:
            return
        paused = self._poller.now()
        with self._observer.terminal() as (keyboard, screen):
            screen.write("".join(log.unshown() for log in self._logs) + printable(prompt.text))
            screen.flush()
            if prompt.asks:
                self._processes[prompt.rank].channel.send(Typed(self._poller.read_line(keyboard)))
        pause = self._poller.now() - paused
        self._began += pause
        self._slow_at += pause
        self._trouble.at = self._trouble.at and self._trouble.at + pause
        self._probes.rounds.clear()
        self._operations.mismatch_seen = None

    def _excuse_compiling(self, seconds: float) -> None:
        """The first use of symmetric memory compiles it. Like imports, that has its own limit."""
        statuses = (self._processes[rank].status() for rank in self._alive)
        if self._excused < self._limits.startup and any(each.compiling for each in statuses):
            self._excused += seconds
            self._began += seconds
            self._slow_at += seconds

    def _probe(self, now: float) -> None:
        self._probed_at = now
        gone = set(range(self._size)) - self._alive
        self._probes.ask(now, self._alive - self._starting - self._injector.paused(), gone)

    def _assess(self) -> bool:
        """Act on the latest round of snapshots, and say whether to stop waiting."""
        if self._trouble.at is None and not self._injector.in_force and self._logs_decide():
            self._over = True
            return True
        # A survivor seems stuck until the news of the death comes, and may fail after that.
        brief = _PROBE_EVERY if self._trouble.as_planned else 2 * _GRACE_PROBE_EVERY
        rounds = self._probes.apart(_CONFIRM if self._trouble.at is None else brief)
        if rounds is None:
            return False
        (since, _, earlier), (at, _, latest) = rounds
        resting = deadlock.at_rest(earlier, latest)
        if self._trouble.at is not None:
            stuck = deadlock.WaitGraph(resting.values()).stuck(self._size)
            return self._trouble.explained and self._unfinished <= stuck
        if self._injector.in_force:
            waiting = self._unfinished - self._injector.paused()
            if self._injector.holds_for_good(waiting, resting, self._deadline() - self._began):
                self.events.append(Stalled(tuple(resting.values()), final=True, by_fault=True))
                self._over = True
            return self._over
        if self._let_go(at, latest):
            return False
        if deadlock.deadlocked(self._size, earlier, latest, at - since):
            self.events.append(Stalled(tuple(resting.values()), final=True))
            self._over = True
        elif deadlock.WaitGraph(resting.values()).stuck(self._size, patient=True):
            # A short timeout will end this wait. If the test does not expect that, this says why.
            self.events[:] = [event for event in self.events if not isinstance(event, Stalled)]
            self.events.append(Stalled(tuple(resting.values()), final=False))
        return self._over

    def _logs_decide(self) -> bool:
        """Whether the last two rounds and the logs prove a deadlock, or a mismatch has stood."""
        if len(self._probes.rounds) < 2:
            return False
        (_, _, earlier), (at, _, latest) = self._probes.rounds[-2:]
        # A rank that has gone, or is about to, ends its peers' waits with an error.
        settled = len(self._alive) == self._size and not (self._lingering() or self._released)
        decided = self._operations.mismatch_stands(at, earlier, latest, settled)
        decided |= settled and bool(deadlock.proved(self._size, earlier, latest))
        if decided:
            self.events.append(Stalled(tuple(latest.values()), final=True))
        return decided

    def _lingering(self) -> set[int]:
        lingering = {r for r, f in self.finished.items() if not f.holds} & self._alive
        return lingering - self._released if self._may_release else set()

    def _let_go(self, now: float, latest: dict[int, Snapshot]) -> bool:
        """PyTorch's ranks exit when they are done, and a test may count on its peers seeing it."""
        if not (lingering := self._lingering()):
            return False
        if due := {rank for rank in lingering if now - self.finished[rank].at >= _LINGER}:
            if deadlock.WaitGraph(latest.values()).stuck(self._size):
                self.events.append(Stalled(tuple(latest.values()), final=False))
            self._release(due, orderly=False)
            del self._probes.rounds[:-1]
        return True

    def _release(self, ranks: set[int], orderly: bool, hasty: bool = False) -> None:
        for rank in ranks - self._released:
            self._processes[rank].channel.send(Quit(orderly, hasty))
        self._released |= ranks

    def _announce_slow(self, now: float) -> None:
        self._slow_at = now + (self._limits.slow if self._pulse else 2 * (now - self._began))
        active = self._unfinished - self._injector.paused() or self._alive
        likely, calls = self._operations.likely_cause(), self._operations.world.latest.copy()
        if self._pulse and not self._pulse.is_stuck(now, calls, awaited=bool(likely)):
            return
        self._observer.notify(
            self._probes.slow_notice(self._name, now - self._began, active, likely)
        )

    def _call_roll(self, patience: float) -> None:
        """Probe the ranks, and wait up to `patience` seconds until each has answered or died."""
        now = self._poller.now()
        self._probe(now)
        paused = self._injector.paused()
        while self._probes.unanswered - paused and self._poller.now() < now + patience:
            self._listen(now + patience)

    def _time_out(self, now: float) -> None:
        self._call_roll(_PROBE_EVERY)
        ranks = sorted(self._alive - self._injector.paused())
        samples = exits.samples({r: self._processes[r] for r in ranks}, self._operations.latest)
        snapshots = tuple(self._probes.rounds[-1].snapshots.values()) if self._probes.rounds else ()
        self._poller.heeded = self._poller.terminated
        by = self._poller.signal.name if self._expectation.launched else signal.SIGTERM.name
        self.events.append(TimedOut(now - self._began, self._poller.heeded, samples, snapshots, by))
        self._over = True
