"""The pytest plugin. It loads in every pytest run, so it imports nothing heavy until ranks come."""

import dataclasses
import re
import sys
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from rankwise import _settings

if TYPE_CHECKING:
    from rankwise._plugin.host import PytestHost

pytest_plugins = ["rankwise._plugin.flakes", "rankwise._plugin.records"]

LEAK = "rankwise_leak"  # the name of the property that a leaking test's reports carry
_HOST = pytest.StashKey["PytestHost"]()
_OPTIONS = [field for field in dataclasses.fields(_settings.Settings) if field.metadata["help"]]
_USES_RANKS = re.compile(rb"^\s*(from|import) rankwise\b", re.MULTILINE)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("rankwise", "multi-rank PyTorch tests")
    for field in _OPTIONS:
        text = f"{field.metadata['help']} ({_settings.variable(field.name)}"
        how: dict[str, Any] = {"action": "store_const", "const": "1", "help": f"{text}=1)"}
        if field.default is not False:
            default = "" if field.default is None else f"; default: {field.default}"
            how = {"metavar": field.name.split("_")[-1].upper(), "help": f"{text}{default})"}
        group.addoption(_settings.option(field.name), **how)


def given_options(config: pytest.Config) -> dict[str, str]:
    values = {field.name: config.getoption(_settings.option(field.name)) for field in _OPTIONS}
    return {name: value for name, value in values.items() if value is not None}


def pytest_configure(config: pytest.Config) -> None:
    try:
        previous = _settings.use(_settings.load(given_options(config)))
    except _settings.UsageError as error:
        raise pytest.UsageError(str(error)) from None

    def restore() -> None:
        _settings.use(previous)

    config.add_cleanup(restore)


def host_of(config: pytest.Config) -> "PytestHost":
    if _HOST not in config.stash:
        from rankwise._plugin.host import PytestHost

        config.stash[_HOST] = PytestHost(config)
    return config.stash[_HOST]


def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> None:
    """Let the template import torch while pytest does the same, not after it."""
    config = parent.config
    if _HOST not in config.stash and not config.option.collectonly:
        with module_path.open("rb") as source:
            if _USES_RANKS.search(source.read(1 << 16)):
                host_of(config).warm_up()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    if "rankwise._testcase.host" in sys.modules:
        host_of(item.config).item = item
    return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if host := item.config.stash.get(_HOST, None):
        host.amend(report, call)
    return report


def _leak(report: object) -> str | None:
    if getattr(report, "when", None) != "call":
        return None
    return dict(getattr(report, "user_properties", ())).get(LEAK)


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, Any] | None:
    if report.passed and _leak(report):
        return "passed", "L", ("PASSED (LEAK)", {"yellow": True})
    return None


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [report for group in terminalreporter.stats.values() for report in group]
    if leaks := [f"LEAK {r.nodeid}: {what}" for r in reports if (what := _leak(r))]:
        terminalreporter.section("state left behind", yellow=True)
        for line in leaks:
            terminalreporter.line(line)
