"""In the one rank of `rankwise run SCRIPT`: takes over the launchers that the script may call.

torch's launchers get a session of their own inside this rank, since the script goes on after them.
Lightning's would run the script again for each further rank, and be rank 0 itself. There we end
this rank, and `elastic.run_script` starts the script on all of them.
"""

import atexit
import functools
import math
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rankwise import _patches, _settings
from rankwise._diagnosis import text
from rankwise._frontends import running
from rankwise._frontends.adoption import torch_launchers
from rankwise._frontends.launchers import elastic
from rankwise._frontends.planning import Request
from rankwise._frontends.runner import ProgramRunner
from rankwise._oplog import operation_log
from rankwise._patches.after_import import AfterImport
from rankwise._patches.table import FABRICS, LIGHTNINGS
from rankwise._rank import exiting
from rankwise._rank import member as members
from rankwise._settings import UsageError
from rankwise._supervisor.plan import Outcome, Plan

__tracebackhide__ = True
_TORCH_SEES = ("exception", "exit", "death")  # the kinds of cause that a script may recover from
_YEAR = 365 * 24 * 3600.0  # the setting cannot say "no limit"


def _note(topic: str, **body: Any) -> None:
    assert members.current is not None
    members.current.note(topic, **body)


class _RunnerInRank(ProgramRunner):
    spawn_imports = ("__main__",)

    def __init__(self, originals: dict[str, str | None]) -> None:
        super().__init__(())
        self._originals = originals
        self._is_adopted = False  # whether the latest launch was written for another launcher
        atexit.register(self.session.close)

    def label(self, key: str, value: str) -> None:
        if key == running.NOT_ADOPTED:
            operation_log.unchecked(f"the ranks of {value}")
        if key in (running.ADOPTED, running.NOT_ADOPTED):
            _restore(self._originals)

    def plan(self, request: Request) -> Plan:
        """The time limit of the whole script covers its ranks."""
        self._is_adopted = request.expectation.launched
        return super().plan(replace(request, usual_timeout=math.inf))

    def rerun(self, names: list[str], outcome: Outcome) -> str:
        return ""  # the outer run adds its own command

    def report(self, name: str, outcome: Outcome, case: Any = None) -> None:
        """An `except` that was meant for torch's errors must not hide what only rankwise finds."""
        super().report(name, outcome, case)
        verdict = outcome.verdict
        if self._is_adopted and any(c.facts.kind not in _TORCH_SEES for c in verdict.causes):
            _note(elastic.FAILED, report=text.failure(verdict, "", outcome.logs, outcome.layout))


def _restore(originals: dict[str, str | None]) -> None:
    """The script is a launcher after all. Its ranks must not take themselves for rank 0 of 1."""
    for name, value in list(originals.items()):
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    originals.clear()


def _forgetting(originals: dict[str, str | None], put: Callable[..., None]) -> Callable[..., None]:
    """A variable that the script sets is its own, even if it keeps our value."""

    def putenv(name: Any, value: Any) -> None:
        originals.pop(os.fsdecode(name), None)
        put(name, value)

    return putenv


def _reporting(show: Callable[..., object]) -> Callable[..., None]:
    """The report of the script's ranks is to be the verdict, and is not shown before that."""

    def excepthook(kind: type, error: BaseException, frames: object) -> None:
        if hasattr(error, "rankwise_facts"):
            _note(elastic.FAILED, report=str(error).strip())
        else:
            show(kind, error, frames)

    return excepthook


def _start_again(before: Mapping[str, str], start: Callable[[Any], None]) -> Callable[[Any], None]:
    def call_children_scripts(launcher: Any) -> None:
        if launcher.num_nodes > 1:
            raise UsageError(
                f"Lightning asks for {launcher.num_nodes} nodes: give `rankwise run` the options "
                f"--nnodes {launcher.num_nodes} --nproc-per-node {launcher.num_processes}"
            )
        if launcher.num_processes == 1:
            return start(launcher)
        # Lightning's children inherit what the script has set so far, such as its random seed.
        variables = dict(os.environ.items() - before.items()) | {"NODE_RANK": "0"}
        _note(elastic.AGAIN, size=launcher.num_processes, variables=variables)
        exiting.flush_streams()
        os._exit(0)  # an exception would run the script's `finally` clauses, as if it had trained

    return call_children_scripts


def _meet_lightning(package: str, before: Mapping[str, str], _: object) -> None:
    launcher = f"{package}.strategies.launchers.subprocess_script:_SubprocessScriptLauncher"
    _patches.wrap(f"{launcher}._call_children_scripts", functools.partial(_start_again, before))
    if package in FABRICS:  # it is to choose its launcher as under a plain `python`
        folder = f"{package}.plugins.environments"
        _patches.put(f"{folder}:TorchElasticEnvironment.detect", staticmethod(lambda: False))
        _patches.put(f"{folder}:LightningEnvironment.creates_processes_externally", False)


def begin(originals: dict[str, str | None]) -> None:
    """`originals` has the variables that make this process a rank, with the user's own values."""
    ours = _settings.current()
    # The script's ranks draw their own hash seeds, and the whole script has the time limit.
    _settings.use(replace(ours, adopt=True, hash_seeds=None, timeout=_YEAR))
    running.runner = functools.cache(functools.partial(_RunnerInRank, originals))
    torch_launchers.take_over()
    _patches.wrap("os:putenv", functools.partial(_forgetting, originals))
    sys.excepthook = _reporting(sys.excepthook)
    for package in LIGHTNINGS:
        meet = functools.partial(_meet_lightning, package, dict(os.environ))
        AfterImport(package, meet).install()
