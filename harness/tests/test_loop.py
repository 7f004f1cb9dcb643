"""The watch loop, on a fake clock and scripted ranks."""

import heapq
import itertools
import math
import signal
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from rankwise._diagnosis import judge
from rankwise._diagnosis.expectation import Expectation
from rankwise._events.commands import Probe, Quit
from rankwise._events.reports import Finished, Problem, Started
from rankwise._events.waits import Group, Operation, Snapshot, Wait
from rankwise._launch import tree
from rankwise._oplog.ring import Moment
from rankwise._oplog.signatures import Signature
from rankwise._oplog.status_page import Status
from rankwise._supervisor import stacks
from rankwise._supervisor.log_reader import LogReader
from rankwise._supervisor.logs import RankLog
from rankwise._supervisor.loop import Limits, Loop
from rankwise._supervisor.observer import Observer
from rankwise._supervisor.probes import Pulse

PAIR = Group("0", (0, 1))


class Clock:
    """Stands for the Poller. Waiting jumps to the next thing that is due."""

    terminated = heeded = False

    def __init__(self):
        self.time, self.due, self.order = 0.0, [], itertools.count()

    def at(self, time, action):
        heapq.heappush(self.due, (time, next(self.order), action))

    def now(self):
        return self.time

    def wait(self, sources, until):
        if self.due and self.due[0][0] <= until:
            time, _, action = heapq.heappop(self.due)
            self.time = max(self.time, time)
            action()
        else:
            self.time = max(self.time, until)
        return {source.fileno() for source in sources}


class Rank:
    """A process, with its handle and its channel."""

    def __init__(self, rank, clock, folder):
        self.rank, self.clock, self.pid = rank, clock, 1 + rank
        self.handle = self.channel = self
        self.stem = self.log = str(folder / f"rank{rank}")
        self.ended, self.code, self.news = False, None, {}
        self.posted, self.snapshot = Status("test", ran=True), Snapshot(rank, busy=True)
        self.unread, self.signals, self.obeys = [], [], {signal.SIGTERM, signal.SIGKILL}
        self.exit_takes = 0.01

    def says(self, time, kind, *fields):
        self.clock.at(time, lambda: self.unread.append(kind(self.rank, time, *fields)))

    def waits_for(self, peer):
        wait = Wait((Operation("recv", "recv", PAIR, 1, peer, lacks=(peer,)),))
        self.snapshot = Snapshot(self.rank, False, (wait,), position=1, effort=0)

    def dies(self, time, code):
        self.clock.at(time, lambda: setattr(self, "code", code))

    def send(self, command):
        if isinstance(command, Probe):
            answer = replace(self.snapshot, round=command.round)
            self.clock.at(self.clock.time + 0.001, lambda: self.unread.append(answer))
        elif isinstance(command, Quit):
            self.posted = Status("exit")
            self.dies(self.clock.time + self.exit_takes, 0)

    def signal(self, number):
        self.signals.append(number)
        if number in self.obeys:
            self.dies(self.clock.time + 0.01, -number)

    def poll(self):
        self.ended = self.code is not None
        return self.ended

    def drain(self, to_the_end=True):
        records, self.unread = self.unread, []
        return records

    def fileno(self):
        return self.rank

    def status(self):
        return self.posted

    def launcher_output(self):
        return ""


class Scene(Observer):
    def __init__(self, folder):
        self.clock, self.notices = Clock(), []
        self.ranks = [Rank(rank, self.clock, folder) for rank in range(2)]
        self.log = LogReader([rank.stem for rank in self.ranks])

    def calls(self, rank, name):
        signature = Signature("collective", name, PAIR.name, PAIR.ranks, "gloo")
        self.log.world.read([(0, rank, Moment.ISSUE, 1, 1, 0, signature)])

    def notify(self, text):
        self.notices.append((round(self.clock.time), text))

    def play(self, starting=False, timeout=300):
        """The verdict's first line, or the outcome if it has none."""
        logs = [RankLog(rank.rank, rank.log) for rank in self.ranks]
        limits = Limits(timeout, startup=120, slow=30)
        watch = Loop("it", self.ranks, logs, limits, Expectation(), self, self.clock, self.log)
        watch.follow_test(starting, continuous=False)
        self.decided = self.clock.time
        if not watch.failed:
            watch.follow_exit(orderly=True)
        watch.end()
        watch.check()
        verdict = judge.judge(2, watch.events)
        return verdict.causes[0].summary if verdict.causes else verdict.outcome


@pytest.fixture
def scene(tmp_path, monkeypatch):
    monkeypatch.setattr(stacks, "take", lambda processes: [""] * len(processes))
    return Scene(tmp_path)


def test_a_pass_ends_with_its_last_rank(scene):
    scene.ranks[0].says(0.1, Finished, True, True, True)
    scene.ranks[1].says(7, Finished, True, True, True)
    assert scene.play() == "passed"
    assert scene.decided == 7
    assert not any(rank.signals for rank in scene.ranks)


def test_a_busy_test_is_announced_ever_less_often_and_then_times_out(scene):
    assert "timed out after 300 s" in scene.play()
    assert [time for time, _ in scene.notices] == [30, 90, 270]


@pytest.mark.parametrize(
    ("computes_until", "calls_until", "awaited", "expected"),
    [
        (1000, 0, False, []),
        (0, 1000, False, []),
        (0, 0, False, [30, 90, 270, 810]),
        (0, 500, False, [540, 600, 780]),
        (1000, 0, True, [330, 930]),
    ],
)
def test_without_a_limit_only_a_standstill_is_announced(
    scene, monkeypatch, computes_until, calls_until, awaited, expected
):
    monkeypatch.setattr(tree, "cpu_seconds", lambda pid: min(scene.clock.time, computes_until))
    alone = Signature("collective", "barrier", "1", (0,), "gloo")
    for time in range(10, calls_until, 20):
        entry = time, 0, Moment.ISSUE, time, time, 0, alone
        scene.clock.at(time, partial(scene.log.world.read, [entry]))
    if awaited:
        scene.calls(0, "barrier")
    for rank in scene.ranks:
        rank.says(1000, Finished, True)
    assert scene.play(timeout=math.inf) == "passed"
    assert [time for time, _ in scene.notices] == expected


def test_imports_have_their_own_limit(scene):
    scene.ranks[0].says(1, Started)
    assert "timed out after 120 s" in scene.play(starting=True)


def test_imports_do_not_count_against_the_test(scene):
    for rank in scene.ranks:
        rank.says(100, Started)
        rank.says(399, Finished, True)
    assert scene.play(starting=True) == "passed"


def test_compiling_is_excused_up_to_the_limit_of_imports(scene):
    scene.ranks[0].posted = Status("test", compiling=True)
    assert "timed out" in scene.play()
    assert scene.decided == pytest.approx(300 + 120, abs=1)


def test_a_cycle_is_a_deadlock_within_a_second(scene):
    scene.ranks[0].waits_for(1)
    scene.ranks[1].waits_for(0)
    assert scene.play().startswith("deadlock")
    assert scene.decided < 1


def test_a_mismatch_ends_a_test_whose_ranks_are_busy(scene):
    scene.calls(0, "barrier")
    scene.calls(1, "all_reduce")
    assert scene.play().startswith("mismatched collectives: rank 1 calls all_reduce #1")
    assert 3 < scene.decided < 4


def test_a_mismatch_is_left_to_a_short_timeout(scene):
    scene.calls(0, "barrier")
    scene.calls(1, "all_reduce")
    scene.ranks[0].snapshot = Snapshot(0, busy=True, timeout=10)
    failed = (10, 0, Moment.FAIL, 1, 0, 0, "Timed out")
    scene.clock.at(10, lambda: scene.log.world.read([failed]))
    for rank in scene.ranks:
        rank.says(11, Finished, True, True, True)
    assert scene.play() == "passed"


def test_a_slow_test_is_announced_with_its_likely_cause(scene):
    scene.calls(0, "barrier")
    scene.play()
    assert scene.notices[0][1].endswith("; the barrier #1 of rank 0 still lacks rank 1")


def test_waiting_for_a_busy_rank_is_no_deadlock(scene):
    scene.ranks[0].waits_for(1)
    for rank in scene.ranks:
        rank.says(250, Finished, True)
    assert scene.play() == "passed"


def test_waits_that_have_ended_are_not_judged_during_the_exit(scene):
    end = 1.3  # just after the round that would complete a second without progress
    wait = Wait((Operation("collective", "all_reduce", PAIR, 1, lacks=()),))
    for rank in scene.ranks:
        rank.snapshot = Snapshot(rank.rank, False, (wait,), effort=0, spinning=0, on_cpu=True)
        rank.exit_takes = 0.5
        rank.says(end, Finished, True, True, True)
        scene.clock.at(end, partial(setattr, rank, "snapshot", Snapshot(rank.rank, busy=True)))
    assert scene.play() == "passed"


def test_a_failure_gives_a_busy_peer_two_seconds(scene):
    scene.ranks[1].says(5, Problem, "test", "KeyError", "x")
    assert scene.play() == "rank 1 failed: KeyError: x"
    assert scene.decided == 7


def test_a_failure_does_not_wait_for_a_peer_that_is_stuck_on_it(scene):
    scene.ranks[0].waits_for(1)
    scene.ranks[1].says(0.1, Problem, "test", "KeyError", "x")
    scene.ranks[1].says(0.1, Finished, True)
    scene.ranks[1].snapshot = Snapshot(1, busy=False)
    assert scene.play() == "rank 1 failed: KeyError: x"
    assert scene.decided < 0.3


def test_fallout_waits_longer_for_its_cause(scene):
    scene.ranks[0].says(1, Problem, "test", "RuntimeError", "Connection closed by peer")
    scene.ranks[1].dies(5.5, -signal.SIGSEGV)
    assert scene.play().startswith("rank 1 was killed by SIGSEGV")


def test_a_rank_that_ignores_sigterm_is_killed_and_not_blamed(scene):
    scene.ranks[0].obeys = {signal.SIGKILL}
    scene.ranks[1].says(1, Problem, "test", "KeyError", "x")
    assert scene.play() == "rank 1 failed: KeyError: x"
    assert scene.ranks[0].signals == [signal.SIGTERM, signal.SIGKILL]


def test_sigterm_ends_the_wait_at_once(scene):
    scene.clock.at(3, lambda: setattr(scene.clock, "terminated", True))
    assert "SIGTERM" in scene.play()
    assert scene.decided < 3.5
    assert scene.clock.heeded


@pytest.mark.parametrize(("each", "is_stuck"), [(0.4, False), (0.01, True)])
def test_hundreds_of_ranks_that_share_the_cpus_are_not_stuck(each, is_stuck):
    news = {"cpu": 0}
    ranks = [SimpleNamespace(handle=SimpleNamespace(pid=0, news=news))] * 128
    pulse = Pulse(ranks, period=30, now=0)
    news["cpu"] = each
    assert pulse.is_stuck(30, {}, awaited=False) == is_stuck
