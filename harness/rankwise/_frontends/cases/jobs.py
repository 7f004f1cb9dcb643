"""What a rank does to run one method of a test class."""

import contextlib
import sys
import unittest
import warnings
from collections.abc import Callable
from typing import Any

from rankwise._frontends import inline, locate
from rankwise._frontends.decorators import mark_of
from rankwise._rank import calls, comms
from rankwise._rank.member import Member

_Cleanups = list[tuple[Callable[..., object], Any, Any]]


def prepare() -> None:
    """Have the template import what its ranks will need."""
    import rankwise._frontends.cases.continuous
    import rankwise._frontends.cases.isolated

    with contextlib.suppress(ImportError):  # a vendor's environment may lack cloudpickle
        import rankwise._frontends.launchers.launch_jobs  # noqa: F401


def enter_class(member: Member, cls: Any) -> None:
    """The rank's first test is about to be set up."""
    inline.propose_from(member)
    # Those that the import registered are the parent's to run.
    cls._class_cleanups.clear()
    unittest.case._module_cleanups.clear()  # type: ignore[attr-defined]


def leave_class(member: Member, cls: Any) -> None:
    _clean_up(member, cls._class_cleanups)
    _clean_up(member, unittest.case._module_cleanups)  # type: ignore[attr-defined]


def isolated(member: Member, names: list[str], method: str, file_name: str, shared: str) -> None:
    member.kept["shared"] = shared
    cls = locate.find(names)
    enter_class(member, cls)
    member.at_quit(comms.stop_group)
    calls.call("_run", cls._run, member.spec.rank, method, file_name, None)


def run_isolated(member: Member, case: Any, method: str) -> None:
    with contextlib.suppress(AttributeError):  # a property
        if int(case.world_size) != member.spec.size:
            case.world_size = member.spec.size
    if not case.destroy_pg_upon_exit:
        member.closers.clear()
    if wanted := mark_of("comms", getattr(case, method), case):
        comms.start_group(member, wanted.backend)
        if wanted.rpc:
            comms.start_rpc(member)
    member.begin_test()
    run_method(member, case, getattr(case, method))
    leave_class(member, type(case))


def continuous(
    member: Member, names: list[str], method: str, file_name: str, shared: str, rpc: bool
) -> None:
    member.kept["shared"] = shared
    cls, spec = locate.find(names), member.spec
    if cls not in member.kept:
        enter_class(member, cls)
        cls.rank, cls.world_size, cls.rdvz_file = spec.rank, spec.size, f"{spec.folder}/group"
        member.kept["comms"] = mark_of("comms", getattr(cls, method), cls)
        comms.select_device(member)
        calls.call("_init_pg", cls._init_pg, spec.rank, spec.size, cls.rdvz_file)
        comms.hold_group(member)
        if rpc:
            comms.start_rpc(member)
        member.at_quit(lambda: leave_class(member, cls))
        member.kept[cls] = True
    case = cls(method)
    case.file_name = file_name
    member.begin_test()
    run_method(member, case, getattr(case, method))


def run_method(member: Member, case: Any, body: Callable[[], object]) -> bool:
    """Run `body` between the rank's hooks, and say whether it returned."""
    returned = False
    with member.reporting():
        calls.call("setUpRank", getattr(case, "setUpRank", bool))
        with member.reporting():
            if member.call_body(body) is not None and sys.version_info >= (3, 11):
                text = f"a test case must return None, and {case.id()} returned a value"
                warnings.warn(text, DeprecationWarning, stacklevel=1)  # as unittest does
            returned = True
        member.enter("teardown")
        calls.call("tearDownRank", getattr(case, "tearDownRank", bool))
    member.enter("teardown")
    _clean_up(member, case._cleanups)
    return returned


def _clean_up(member: Member, cleanups: _Cleanups) -> None:
    # doCleanups would keep their errors to itself.
    while cleanups:
        function, args, kwargs = cleanups.pop()
        with member.reporting():
            calls.call("a cleanup", function, *args, **kwargs)
