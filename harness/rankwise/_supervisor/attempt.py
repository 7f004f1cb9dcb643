"""One start of a plan's ranks. A restart is another attempt, and so is a test's second stage."""

import zlib
from dataclasses import dataclass, replace

from rankwise._diagnosis.expectation import Expectation
from rankwise._diagnosis.symptoms import only
from rankwise._events.commands import Context
from rankwise._events.injection import Injected
from rankwise._settings import Settings
from rankwise._supervisor.plan import Outcome, Plan


def seed_of(settings: Settings, launch: str, attempt: int = 0) -> int:
    """The run's own seed for a test's first ranks, and one that follows from it for later ranks.

    If later ranks drew the same numbers, their new model would equal the one that the first ranks
    saved, and a load that loads nothing would pass.
    """
    if not (launch or attempt):
        return settings.seed
    return zlib.crc32(f"{settings.seed} {launch} {attempt}".encode())


@dataclass(frozen=True)
class Attempt:
    plan: Plan
    context: Context  # the plan's, with a TMPDIR that is short enough for a socket's path
    expectation: Expectation  # the plan's, with this attempt's number and the restarts it has left
    disks: str | None  # where the nodes' own files outlast a restart
    injected: tuple[str, ...] = ()  # the faults of earlier attempts, in words
    restarts: int = 0  # of this plan so far

    @classmethod
    def first(
        cls, plan: Plan, context: Context, disks: str | None, after: Outcome | None
    ) -> "Attempt":
        """`after` is how the test's earlier stage ended, if it has one."""
        if after is None:
            return cls(plan, context, plan.expectation, disks)
        expectation = replace(plan.expectation, attempt=after.attempt + 1)
        return cls(plan, context, expectation, disks, after.injected)

    def restarted(self, outcome: Outcome) -> "Attempt":
        """The attempt after this one. A fault that these ranks ended too early for is still due."""
        old = self.expectation
        missed = set(old.due) - {each.fault for each in only(Injected, outcome.events)}
        new = replace(
            old,
            attempt=old.attempt + 1,
            faults=tuple(
                replace(f, attempt=f.attempt + 1) if f in missed else f for f in old.faults
            ),
            restarts_left=old.restarts_left - 1,
        )
        return replace(self, expectation=new, injected=outcome.injected, restarts=self.restarts + 1)

    @property
    def seed(self) -> int:
        return seed_of(self.plan.settings, self.plan.options.launch or "", self.expectation.attempt)
