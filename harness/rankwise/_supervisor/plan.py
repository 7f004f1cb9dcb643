"""What a front end gives the session, and what it gets back."""

import zlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace

from rankwise._diagnosis.expectation import Expectation
from rankwise._diagnosis.symptoms import lost, only
from rankwise._diagnosis.verdict import Verdict
from rankwise._events.commands import Call, Context
from rankwise._events.injection import Injected
from rankwise._events.layout import NodeLayout
from rankwise._events.reports import Exited, Note, Problem
from rankwise._events.wire import Record
from rankwise._settings import Settings


def seed_of(settings: Settings, launch: str, attempt: int = 0) -> int:
    """The run's own seed for a test's first ranks, and one that follows from it for later ranks.

    If later ranks drew the same numbers, their new model would equal the one that the first ranks
    saved, and a load that loads nothing would pass.
    """
    if not (launch or attempt):
        return settings.seed
    return zlib.crc32(f"{settings.seed} {launch} {attempt}".encode())


@dataclass(frozen=True)
class Plan:
    """One test, described in full."""

    name: str
    module: Call  # imports the test
    job: Call  # runs in each rank, and is given its Member
    context: Context
    size: int
    device: str  # a kind of hardware
    settings: Settings
    shares: Hashable | None = None  # tests with an equal value run on the same ranks
    mpi: bool = False
    timeout: float | None = None
    expectation: Expectation = field(default_factory=Expectation)
    like_torchrun: bool = True  # whether ranks get the variables that env:// needs
    sends_exceptions: bool = False  # whether the expectation has to see the exceptions themselves
    devices: int | None = None  # how many it needs, if not one for each rank
    forks_runner: bool = False  # whether its ranks inherit the runner's memory, and import nothing
    keeps_state: bool = False  # whether what a test leaves on shared ranks is meant to stay
    warns_like_parent: bool = True  # whether the runner's warning filters hold in the ranks
    # What the test itself asks for, in place of the settings of these names.
    checks: str | None = None
    seeds: str | None = None  # or "separate" (distinct, once, unless imports seeded) or "inherited"
    usual_seeds: str = "distinct"  # if neither the test nor the settings choose
    launch: str | None = None  # if the test launches these ranks itself: which of its launches
    allowed: frozenset[str] = frozenset()  # the names of findings that it means to have
    nodes: int = 1
    needs_paths: tuple[str, ...] = ()  # that every node must see, though they are in /tmp
    disks: str | None = None  # where the nodes' own files outlast a restart
    restarted: int = 0  # how often so far; the expectation says how many restarts are left
    restarts_any_failure: bool = False  # as torchrun does, and not only after a planned fault
    before_restart: Callable[[], object] | None = None
    injected: tuple[str, ...] = ()  # the faults of earlier attempts, in words

    @property
    def layout(self) -> NodeLayout:
        return NodeLayout(self.size, self.nodes)

    @property
    def seed(self) -> int:
        return seed_of(self.settings, self.launch or "", self.expectation.attempt)

    def raising_crashes(self) -> "Plan":
        """For a launcher that raises when a planned fault ends a rank: the test goes on from it."""
        return replace(self, expectation=replace(self.expectation, has_next_stage=True))

    def after(self, outcome: "Outcome") -> "Plan":
        """This plan, as the attempt that follows `outcome`."""
        expectation = replace(self.expectation, attempt=outcome.attempt + 1)
        return replace(self, expectation=expectation, injected=outcome.injected)

    def restarted_after(self, outcome: "Outcome") -> "Plan":
        """A fault that these ranks failed too early for is still due."""
        plan, fired = self.after(outcome), {each.fault for each in only(Injected, outcome.events)}
        missed = set(self.expectation.due) - fired
        faults = self.expectation.faults
        faults = tuple(replace(f, attempt=f.attempt + 1) if f in missed else f for f in faults)
        left = self.expectation.restarts_left - 1
        expectation = replace(plan.expectation, faults=faults, restarts_left=left)
        return replace(plan, expectation=expectation, restarted=self.restarted + 1)


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    settings: Settings  # as they were in force, with each rank's hash seed
    earlier: tuple[str, ...] = ()  # the tests that had run on these ranks
    events: tuple[Record, ...] = ()
    logs: Mapping[int, str] = field(default_factory=dict)  # those that hold more than was shown
    interrupted: bool = False  # by SIGTERM, or by quitting the debugger: no further test should run
    labels: Mapping[str, str] = field(default_factory=dict)  # facts for the test's report
    layout: NodeLayout | None = None
    attempt: int = 0
    injected: tuple[str, ...] = ()  # the faults of this attempt and those before, in words

    @property
    def notes(self) -> list[Note]:
        return [event for event in self.events if isinstance(event, Note)]

    def first_bad_end(self) -> Problem | Exited | None:
        """The exception or exit that any launcher would have noticed. A cause comes first."""
        if self.verdict.outcome not in ("failed", "xfailed") and not self.verdict.crashed:
            return None
        blamed = [each.rank for cause in self.verdict.causes for each in cause.symptoms]
        blamed += sorted(lost(self.events))
        ends = [
            event
            for event in self.events
            if (isinstance(event, Problem) and not (event.misuse or event.within))
            or (isinstance(event, Exited) and event.code != 0 and not event.ours)
        ]
        return min(ends, key=lambda end: end.rank not in blamed[:1], default=None)
