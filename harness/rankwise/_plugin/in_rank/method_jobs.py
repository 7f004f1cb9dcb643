"""Test methods and spawned functions in the template and its ranks, under pytest.

Their fixtures and hooks run in the parent. Only what judges a test by what it did in its own
process, as a plugin for soft assertions does, has to see the ranks too.
"""

import contextlib
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest
from _pytest import terminal
from _pytest.python import importtestmodule

from rankwise._events.commands import Call
from rankwise._launch.importing import fork_safety, imports
from rankwise._plugin.in_rank import judgements, mirror

if TYPE_CHECKING:
    from rankwise._rank.member import Member

# Asking plugins for a report costs a rank a third of a continuous test. These common ones have
# nothing to say in a rank, except for pytest-check once a check has failed.
_QUIET = {
    "hypothesis_pytestplugin",
    "pytest_check",
    "pytest_cov",
    "pytest_rerunfailures",
    "pytest_timeout",
}


class _Method(pytest.Item):
    """Stands for the running test."""

    job: Callable[[], None]

    def runtest(self) -> None:
        self.job()


class _Judges:
    """The plugins that look at each test's call or report."""

    def __init__(self, config: pytest.Config, path: Path, plugins: set[object]) -> None:
        manager = config.pluginmanager
        installed = plugins - manager._conftest_plugins
        others = manager.get_plugins() - installed
        with fork_safety.configuring_plugins():
            configure = manager.subset_hook_caller("pytest_configure", others)
            configure.call_historic(kwargs={"config": config})
        others.discard(manager.get_plugin("runner"))
        self._call = manager.subset_hook_caller("pytest_runtest_call", others)
        self._item = _Method.from_parent(pytest.Session.from_config(config), name="test", path=path)
        self._report: pytest.TestReport | None = None
        packages = {_module_of(plugin).partition(".")[0].lstrip("_") for plugin in plugins}
        self._are_quiet = packages <= _QUIET
        manager.register(self)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        self._report = report = yield
        return report

    def run(self, member: "Member", job: Call, within: str) -> None:
        """The plugins are not set up as in the parent, so only their failures count, not errors."""
        raised: list[BaseException | None] = []

        def run_once() -> None:
            if not raised:
                raised.append(None)
                try:
                    job(member)
                except BaseException as error:
                    raised[0] = error

        if self._are_quiet:
            run_once()
        if not self._are_quiet or _has_failed_checks():
            self._ask(member, run_once, within)
        if raised and raised[0] is not None:
            raise raised[0]

    def _ask(self, member: "Member", run_once: Callable[[], None], within: str) -> None:
        self._item.job, self._report = run_once, None
        try:
            self._call(item=self._item)
        except (AssertionError, pytest.fail.Exception) as error:
            with _of_the_body(member):
                member.report(error, within)
        except Exception:
            run_once()
        call = pytest.CallInfo.from_call(lambda: None, "call")
        with contextlib.suppress(Exception):
            self._item.ihook.pytest_runtest_makereport(item=self._item, call=call)
        if self._report is not None:
            with _of_the_body(member):
                judgements.relay(member, self._report, None, call, within)


def _has_failed_checks() -> bool:
    log = sys.modules.get("pytest_check.check_log")
    return bool(log and (log.get_failures() or getattr(log, "get_xfailed_failure", bool)()))


@contextlib.contextmanager
def _of_the_body(member: "Member") -> Iterator[None]:
    """Count a problem as the body's, although plugins report it only after the teardown."""
    phase, member.phase = member.phase, "test"
    try:
        yield
    finally:
        member.phase = phase


_judges: _Judges | None = None


def _module_of(plugin: Any) -> str:
    return str(plugin.__name__ if isinstance(plugin, type(pytest)) else type(plugin).__module__)


def load(path: str) -> None:
    config = mirror.config
    mirror.load_conftests([Path(path)])
    terminal.pytest_configure(config)  # explaining a comparison needs its highlighter
    mirror.explain_comparisons()
    _find_judges(path)
    imports.test_module = importtestmodule(Path(path), config)


def load_beside(path: str, module: Call) -> None:
    """For a function that the test in `path` spawns."""
    module()
    if _judges is None:
        _find_judges(path)


def _find_judges(path: str) -> None:
    global _judges
    config = mirror.config
    hooks = config.hook.pytest_runtest_call, config.hook.pytest_runtest_makereport
    plugins = {each.plugin for hook in hooks for each in hook.get_hookimpls()}
    if foreign := {p for p in plugins if not _module_of(p).startswith(("_pytest.", "rankwise."))}:
        _judges = _Judges(config, Path(path), foreign)


def run(member: "Member", job: Call, within: str = "") -> None:
    if _judges is None:
        job(member)
    else:
        _judges.run(member, job, within)
