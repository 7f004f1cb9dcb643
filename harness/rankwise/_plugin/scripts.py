"""The script of `rankwise run` as pytest's one test, which gives it hunts, bundles and records."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from rankwise import _settings
from rankwise._frontends.launchers import elastic
from rankwise._plugin.runner import runner_of


class ScriptCollection:
    """Collects the file on the command line. The `script` setting says how to run it."""

    def __init__(self) -> None:
        os.environ.pop(_settings.variable("script"), None)  # the script may run a pytest of its own

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> Any:
        yield
        if not parent.session.isinitpath(file_path):
            return []
        return [_ScriptFile.from_parent(parent, path=file_path)]


class _ScriptFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield _ScriptRun.from_parent(self, name="run")


class _ScriptRun(pytest.Item):
    def runtest(self) -> None:
        __tracebackhide__ = True
        described, runner = json.loads(_settings.current().script or ""), runner_of(self.config)
        module = described["module"]
        # As it was typed, for sys.argv, unless this is a replay in another place.
        typed = described.get("target", "")
        is_here = typed and Path(os.path.abspath(typed)) in (self.path, self.path.parent)
        target = module or (typed if is_here else str(self.path))
        script = elastic.Script(target, bool(module), described["arguments"])
        runner.begin(self)
        runner.command = described["command"]
        outcome, _ = elastic.run_script(runner, elastic.Agent(**described["agent"]), script)
        elastic.require_end(runner, self.nodeid, outcome)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.path.name
