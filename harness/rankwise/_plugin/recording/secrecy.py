"""The plugin that learns a run's secrets, and takes them out of pytest's JUnit file."""

import os
import shlex
from collections.abc import Generator
from dataclasses import astuple
from pathlib import Path
from xml.etree import ElementTree

import pytest

from rankwise import _secrets
from rankwise._secrets import known

_CARRIED = "rankwise_secrets"  # an attribute of a report, on its way from a worker of xdist


class Secrecy:
    def __init__(self, config: pytest.Config) -> None:
        self._is_worker, self._told = hasattr(config, "workerinput"), 0
        added = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
        known.add_command([*added, *map(str, config.invocation_params.args)])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        """A worker's tests may set secrets, and it is xdist's controller that writes the files."""
        if not self._is_worker:
            # Taken off the report, or a plugin that stores reports would store them.
            for fields in vars(report).pop(_CARRIED, ()):
                known.add(known.Secret(*fields))
        elif new := known.everything()[self._told :]:
            self._told += len(new)
            setattr(report, _CARRIED, [astuple(secret) for secret in new])

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:  # xdist sends no other
            self.pytest_runtest_logreport(report)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            for plugin in session.config.pluginmanager.get_plugins():
                if hasattr(plugin, "add_global_property") and os.path.isfile(plugin.logfile):
                    _cut_from(Path(plugin.logfile))


def _cut_from(junit: Path) -> None:
    try:
        tree = ElementTree.parse(junit)
    except ElementTree.ParseError:  # pytest writes the names of properties unchecked
        junit.write_bytes(os.fsencode(_secrets.cut(os.fsdecode(junit.read_bytes()))))
        return
    if _secrets.cut_junit(tree.getroot()):
        tree.write(junit, encoding="utf-8", xml_declaration=True)
