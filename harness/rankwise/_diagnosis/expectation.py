"""How a test has said that it may end."""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

from rankwise._events.injection import PlannedFault
from rankwise._events.reports import Exited, Problem


@dataclass(frozen=True)
class ExpectedExit:
    """The test ends its own processes: each of `ranks` with one of `codes`.

    Without `codes`, any ending will do.
    """

    codes: frozenset[int] | None = None
    ranks: frozenset[int] = frozenset()
    # PyTorch's own checks look at nothing but the code: other ranks may end so too, and at exit.
    lenient: bool = True

    def allows(self, end: Exited, finished: bool) -> bool:
        """`finished` says that the rank had got through its body and its teardown."""
        if end.code is None or not (end.ran or finished):
            return False
        if not self.lenient:
            crashed_at_exit = finished and end.code != 0 and end.phase != "idle"
            if crashed_at_exit or end.rank not in self.ranks:
                return False
        return self.codes is None or end.code in self.codes


@dataclass(frozen=True)
class ExpectedFailure:
    """`expect_failure`, `expectedFailure` or an `xfail` mark."""

    reason: str
    pattern: re.Pattern[str] | None = None
    raises: Callable[[Problem], bool] | None = None
    covers_teardown: bool = True
    # Whether a pass is a failure. pytest and unittest see to that for their own marks.
    required: bool = False


@dataclass(frozen=True)
class Expectation:
    exit: ExpectedExit | None = None
    failure: ExpectedFailure | None = None
    heeds_ranks: bool = False  # whether a rank can declare an expected failure, as with pytest's
    skip_codes: Mapping[int, str] = field(default_factory=dict)  # torch's, if the test uses them
    last_stage: bool = True  # or else a later stage may still fail as expected
    parent_attributes: Container[str] = ()  # what the test's instance has outside the ranks
    faults: tuple[PlannedFault, ...] = ()  # of every attempt
    attempt: int = 0  # how often ranks have been started for the test before
    restarts_left: int = 0
    has_next_stage: bool = False
    parent_judges: bool = False  # whether the test goes on outside the ranks, with what they left
    launched: bool = False  # whether the ranks stand for torchrun's or torch.multiprocessing's

    @property
    def due(self) -> tuple[PlannedFault, ...]:
        return tuple(fault for fault in self.faults if fault.attempt == self.attempt)

    @property
    def resumes(self) -> bool:
        """Whether new ranks go on from where a planned fault has brought these down."""
        return self.has_next_stage or self.restarts_left > 0
