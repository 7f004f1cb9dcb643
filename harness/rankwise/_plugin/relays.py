"""Carries what a pytest user expects to see from the ranks to the parent, such as warnings."""

import contextlib
import gc
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest
from _pytest.config import parse_warning_filter

from rankwise._events.commands import Call
from rankwise._supervisor.plan import Outcome, Plan
from rankwise._supervisor.rank_set import Extension, RankSet

if TYPE_CHECKING:
    from rankwise._rank.member import Member

_MOST_WARNINGS = 100  # of one rank in one test
_COVERAGE_OPTIONS = ("branch", "cover_pylib", "source", "source_pkgs", "run_include", "run_omit")


class Warnings(Extension):
    """The test's filters apply in its ranks, and each warning is shown once, not once a rank."""

    def __init__(self, running: Callable[[], pytest.Item | None]) -> None:
        self._running = running

    def in_ranks(self, test: Plan, world: RankSet) -> Call | None:
        item = self._running()
        if item is None or not item.config.pluginmanager.has_plugin("warnings"):
            return None
        if not test.options.warns_like_parent:
            return None
        filters = [(text, False) for text in item.config.getini("filterwarnings")]
        filters += [(text, True) for text in item.config.getoption("pythonwarnings") or ()]
        marks = item.iter_markers("filterwarnings")
        filters += [(text, False) for mark in marks for text in mark.args]
        unraisable = item.config.pluginmanager.has_plugin("unraisableexception")
        return Call(f"{__name__}:catching", {"filters": filters, "unraisable": unraisable})

    def concluded(self, test: Plan | None, world: RankSet, result: Outcome) -> None:
        item = self._running()
        seen = {tuple(n.body.values()): None for n in result.notes if n.topic == "warning"}
        for message, module, name, path, line in seen if item else ():
            category = getattr(sys.modules.get(module), name, None) or type(name, (Warning,), {})
            warning = warnings.WarningMessage(message, category, path, line)
            details = {"when": "runtest", "nodeid": item and item.nodeid, "location": None}
            hook = item.ihook.pytest_warning_recorded  # type: ignore[union-attr]
            hook.call_historic(kwargs={"warning_message": warning, **details})


@contextlib.contextmanager
def catching(member: "Member", filters: list[tuple[str, bool]], unraisable: bool) -> Iterator[None]:
    told: set[tuple[str, str, int]] = set()
    begun = False

    def tell(message: object, category: type, path: str, line: int, *_: object) -> None:
        if (key := (str(message)[:4000], path, line)) not in told and len(told) < _MOST_WARNINGS:
            told.add(key)
            module, name = category.__module__, category.__name__
            member.note("warning", message=key[0], module=module, name=name, path=path, line=line)

    def begin(phase: str) -> None:
        # Not sooner: what torch says while we bring it up is not the test's doing.
        nonlocal begun
        if phase == "test" and not begun:
            begun = True
            stack.enter_context(warnings.catch_warnings())
            if not sys.warnoptions:
                warnings.filterwarnings("always", category=DeprecationWarning)
                warnings.filterwarnings("always", category=PendingDeprecationWarning)
            for text, escape in filters:
                warnings.filterwarnings(*parse_warning_filter(text, escape=escape))
            warnings.showwarning = tell  # type: ignore[assignment]
            if unraisable:
                stack.callback(setattr, member, "on_unraisable", member.on_unraisable)
                member.on_unraisable = lambda failure: _warn_of(member, failure)
            if any(text.startswith("e") for text, _ in filters):  # "error", or short for it
                stack.callback(gc.collect)  # while the test's filters still judge its garbage

    with contextlib.ExitStack() as stack:
        member.phase_listeners.append(begin)
        stack.callback(member.phase_listeners.remove, begin)
        yield


def _warn_of(member: "Member", failure: Any) -> None:
    """An exception that Python could not raise, as in `__del__`, is a warning to pytest."""
    origin = f"{failure.err_msg or 'Exception ignored in'}: {failure.object!r}"
    text = "".join(traceback.format_exception(failure.exc_value))
    try:
        warnings.warn(pytest.PytestUnraisableExceptionWarning(f"{origin}\n\n{text}"), stacklevel=1)
    except Warning as error:
        member.report(error)


def properties(outcome: Outcome) -> list[tuple[str, str]]:
    """What `record_property` was given. Where ranks differ, each value is under its rank."""
    values: dict[str, dict[int, list[str]]] = {}
    for note in sorted(outcome.notes, key=lambda note: note.rank):
        for name, value in note.body["pairs"] if note.topic == "properties" else ():
            values.setdefault(name, {}).setdefault(note.rank, []).append(value)
    pairs = []
    for name, by_rank in values.items():
        first, *others = by_rank.values()
        if all(other == first for other in others):
            pairs += [(name, value) for value in first]
        else:
            pairs += [(f"{name}[rank {r}]", value) for r, own in by_rank.items() for value in own]
    return pairs


def _measuring() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage.Coverage.current() if coverage else None


class Coverage(Extension):
    """Adds the ranks' lines to whichever measurement is running in the parent."""

    def in_ranks(self, test: Plan, world: RankSet) -> Call | None:
        if (parent := _measuring()) is None:
            return None
        options = {name: getattr(parent.config, name) for name in _COVERAGE_OPTIONS}
        return Call(f"{__name__}:measuring", {"options": options})

    def concluded(self, test: Plan | None, world: RankSet, result: Outcome) -> None:
        if (parent := _measuring()) is None:
            return
        data = parent.get_data()
        for files in (note.body for note in result.notes if note.topic == "coverage"):
            if parent.config.branch:
                data.add_arcs({path: list(map(tuple, arcs)) for path, arcs in files.items()})
            else:
                data.add_lines(files)


@contextlib.contextmanager
def measuring(member: "Member", options: dict[str, Any]) -> Iterator[None]:
    import coverage

    arguments = {name.removeprefix("run_"): value for name, value in options.items()}
    own = coverage.Coverage(data_file=None, config_file=False, **arguments)
    quiet = ["no-data-collected", "module-not-measured", "module-not-imported", "already-imported"]
    own.set_option("run:disable_warnings", quiet)
    own.start()
    try:
        yield
    finally:
        own.stop()
        data = own.get_data()
        read = data.arcs if options["branch"] else data.lines
        member.note(
            "coverage", **{path: hit for path in data.measured_files() if (hit := read(path))}
        )
