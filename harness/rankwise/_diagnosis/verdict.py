"""What a test comes to."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Cause:
    ranks: tuple[int, ...]
    summary: str  # one line that starts with the rank to blame
    detail: str = ""


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["passed", "failed", "skipped"]
    causes: tuple[Cause, ...] = ()  # independent of each other; the earliest is first
    fallout: tuple[str, ...] = ()  # what only followed from the causes
    reason: str = ""  # of a skip
    leaks: tuple[str, ...] = ()
    reusable: bool = False  # whether these ranks may run another test
    void: bool = False  # it failed without being tried, which is never an expected failure
    clipped: frozenset[int] = frozenset()  # ranks whose errors are whole only in their logs


@dataclass(frozen=True)
class ExpectedExit:
    """The test ends its own processes: each of `ranks` with one of `codes`, and others may too.

    Without `codes`, any ending will do.
    """

    codes: frozenset[int] | None = None
    ranks: frozenset[int] = frozenset()
    others_may: bool = True

    def allows(self, rank: int, code: int | None) -> bool:
        if code is None or not (self.others_may or rank in self.ranks):
            return False
        return self.codes is None or code in self.codes
