"""Fresh ranks for every test."""

import functools
from collections.abc import Sequence
from typing import Any

from rankwise._events.commands import Call, Context
from rankwise._frontends.cases import base, methods
from rankwise._supervisor.plan import Plan

__unittest = True
_JOBS = "rankwise._frontends.cases.jobs"


class MultiProcessTestCase(base.RankedTestCase):
    """Runs each test method on `world_size` new processes.

    `setUp`, `tearDown` and their class forms run in the parent alone, as in PyTorch's class of
    this name. Each rank makes its own instance, so attributes set in `setUp` do not reach it.
    """

    destroy_pg_upon_exit: Any = True
    processes: Sequence[methods.EndedProcess] = ()  # filled once the test has run
    _context: Context | None = None

    @functools.cached_property
    def special_return_code_checks(self) -> dict[Any, int]:
        return {}

    @functools.cached_property
    def skip_return_code_checks(self) -> list[Any]:
        return []

    @property
    def is_master(self) -> bool:
        return self.rank == 0

    def _spawn_processes(self) -> None:
        """Fix the environment, directory and `sys.path` that the ranks get, as they are now.

        The call is optional: without it, the ranks get them as they are once `setUp` is over.
        """
        self._context = Context.capture()

    def _current_test_name(self) -> str:
        return self._testMethodName

    @classmethod
    def _run(cls, rank: int, test_name: str, file_name: str, parent_pipe: Any, **_: Any) -> None:
        """A rank's entry. An override must end by calling `run_test`."""
        self = cls(test_name)
        self.rank, self.file_name = rank, file_name
        self.run_test(test_name, parent_pipe)

    def run_test(self, test_name: str, parent_pipe: Any) -> None:
        member = methods.member()
        assert member is not None, "run_test belongs in a rank"
        Call(f"{_JOBS}:run_isolated")(member, self, test_name)

    def _plan(self, body: methods.Body) -> Plan:
        job, size = Call(f"{_JOBS}:isolated", self._paths()), self._default_size()
        return methods.plan(self, body, job, default_size=size, context=self._context)
