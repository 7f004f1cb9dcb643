"""Takes over the launchers that a test calls: torch's in its own process, and commands."""

import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.distributed.elastic.multiprocessing import Std
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.elastic.utils import macros

from rankwise import _patches, _settings
from rankwise._events.commands import Context
from rankwise._events.reports import Exited, Problem
from rankwise._frontends import running
from rankwise._frontends.adoption import subprocesses, torch_spawn
from rankwise._frontends.launchers import elastic
from rankwise._frontends.launchers.launches import current_runner
from rankwise._frontends.runner import as_torchs

__tracebackhide__ = True


def script_in(command: Sequence[Any]) -> elastic.Script | None:
    """The script of `python [-u] [-m] NAME ...`, if this interpreter is to run it."""
    words = list(map(str, command))
    if words[:1] != [sys.executable]:
        return None
    words = words[2:] if words[1:2] == ["-u"] else words[1:]
    is_module = words[:1] == ["-m"]
    words = words[1:] if is_module else words
    if not words or words[0].startswith("-"):
        return None
    return elastic.Script(words[0], is_module, words[1:])


def obstacle(config: Any, command: Sequence[Any]) -> str | None:
    logs = config.logs_specs
    if config.max_nodes > 1:
        return "that spans several agents"
    if any(getattr(logs, name, Std.NONE) != Std.NONE for name in ("_redirects", "_tee")):
        return "that redirects output to files"
    if getattr(config, "virtual_local_rank", False):
        return "with virtual_local_rank"
    is_python = callable(command[0]) or script_in(command)
    return None if is_python else "of a program that is no Python script"


def agent_of(config: Any) -> elastic.Agent:
    variables = {"ROLE_NAME": config.role, "TORCHELASTIC_RUN_ID": config.run_id or "none"}
    return elastic.Agent(config.nproc_per_node, config.max_restarts, variables)


def _launch_agent(
    upstream: Callable[..., Any], config: Any, entrypoint: Any, args: Sequence[Any], **more: Any
) -> Any:
    chosen, command = current_runner(), [entrypoint, *args]
    if why := obstacle(config, command):
        chosen.label(running.NOT_ADOPTED, f"elastic_launch {why}")
        return upstream(config, entrypoint, args, **more)
    chosen.label(running.ADOPTED, "elastic_launch")
    agent = replace(agent_of(config), raises=True)
    if script := None if callable(entrypoint) else script_in(command):
        outcome, results = elastic.run_script(chosen, agent, script)
    else:
        given = [macros.substitute(list(args), str(rank)) for rank in range(agent.size)]
        forks = config.start_method == "fork"
        outcome, results = elastic.run(
            chosen, agent, entrypoint, given, Context.capture(), forks=forks
        )
    name = chosen.caller(entrypoint)[0]
    if (end := outcome.first_bad_end()) is None:
        chosen.settle(name, outcome)
        return dict(enumerate(results))
    target = script.target if script else entrypoint.__name__
    make = functools.partial(_child_failed, target, end, chosen.session.scratch_path("error"))
    raise as_torchs(make, chosen, name, outcome)


def _child_failed(target: str, end: Problem | Exited, file: str, report: str) -> Exception:
    extra = {"py_callstack": report, "timestamp": str(int(time.time()))}
    with open(file, "w") as stored:
        json.dump({"message": {"message": report.partition("\n")[0], "extraInfo": extra}}, stored)
    failure = ProcessFailure(end.rank, 0, getattr(end, "code", None) or 1, file)
    return ChildFailedError(target, {end.rank: failure})


def _starting(start: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(start)
    def adopting(self: Any, args: Any, *rest: Any, **options: Any) -> None:
        if _is_adopting():
            args, options = subprocesses.adopted(args, options)
        start(self, args, *rest, **options)

    return adopting


_PID = os.getpid()


def _is_adopting() -> bool:
    return running.runner is not None and _settings.current().adopt and os.getpid() == _PID


def _while_adopting(ours: Callable[..., Any]) -> Callable[..., Any]:
    def either(upstream: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return ours(upstream, *args, **kwargs) if _is_adopting() else upstream(*args, **kwargs)

    return either


@functools.cache
def take_over() -> None:
    start_processes = _while_adopting(torch_spawn.start_processes)
    _patches.divert("torch.multiprocessing.spawn:start_processes", start_processes)
    _patches.divert("torch.distributed.launcher.api:launch_agent", _while_adopting(_launch_agent))
    subprocess.Popen.__init__ = _starting(subprocess.Popen.__init__)  # type: ignore[method-assign]
