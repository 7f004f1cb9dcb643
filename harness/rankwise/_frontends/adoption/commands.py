"""Asks a launcher's command, such as `accelerate launch` or `deepspeed`, what it would start.

The command runs in a fork of this process, and reads its own options and configuration files. We
stop it as it is about to start its ranks. They then start as any script's do, so faults, hunts and
bundles work on them, and a bundle replays without the launcher.
"""

import argparse
import base64
import json
import os
import pickle
import runpy
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from rankwise import _hardware, _patches, _settings
from rankwise._events.commands import LOCAL_RANK
from rankwise._frontends.launchers import elastic
from rankwise._settings import UsageError
from rankwise._supervisor import session

_PROGRAMS = ("accelerate", "accelerate-launch", "deepspeed", "ds", "torchrun")
_MODULES = ("accelerate.commands.launch", "deepspeed.launcher.runner", "torch.distributed.run")
_OF_CLUSTERS = ("ssh", "pdsh", "mpirun", "mpiexec", "srun")

Started = tuple[elastic.Agent, elastic.Script]


def is_launcher(script: elastic.Script) -> bool:
    if script.is_module:
        return script.target in _MODULES
    return os.path.basename(script.target) in _PROGRAMS


def _of_deepspeed(arguments: Sequence[str]) -> Started | str:
    """Reads the command line by which `deepspeed` starts the ranks of one node."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("world_info", "master_addr", "master_port", "node_rank", "log_level", "save_pid"):
        parser.add_argument(f"--{name}")
    for name in ("module", "no_local_rank", "quiet"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--enable_each_rank_log", default="None")
    parser.add_argument("script", nargs=argparse.REMAINDER)
    options, others = parser.parse_known_args(arguments)
    cards, *other_nodes = json.loads(base64.urlsafe_b64decode(options.world_info)).values()
    if others or other_nodes:
        return f"with {others[0]}" if others else "on several machines"
    if options.enable_each_rank_log != "None":
        return "that redirects output to files"
    variables = {"CROSS_RANK": "0", "CROSS_SIZE": "1", "LOCAL_SIZE": str(len(cards))}
    if (hardware := _hardware.named(_settings.current().device)).is_accelerator:
        variables[hardware.mask_variable] = ",".join(map(str, cards))
    target, *words = options.script
    words = words if options.no_local_rank else [f"--local_rank={LOCAL_RANK}", *words]
    return elastic.Agent(len(cards), 0, variables), elastic.Script(target, options.module, words)


def _intercept(answer: Callable[[Started | str], NoReturn]) -> None:
    """Call `answer` with what the launcher starts, or with why rankwise cannot start that."""
    from rankwise._frontends.adoption import torch_launchers

    def launch_agent(_: object, config: Any, entrypoint: Any, args: Any, **__: Any) -> None:
        command = [entrypoint, *args]
        script = torch_launchers.script_in(command)
        if (why := torch_launchers.obstacle(config, command)) or not script:
            answer(why or "of a function")
        answer((torch_launchers.agent_of(config), script))

    start = subprocess.Popen.__init__

    def starting(self: Any, args: Any, *rest: Any, **options: Any) -> None:
        words = list(map(str, args)) if isinstance(args, list | tuple) else []
        script = torch_launchers.script_in(words)
        if words and os.path.basename(words[0]) in _OF_CLUSTERS:
            answer(f"through {words[0]}")
        if script and script.target == "deepspeed.launcher.launch":
            os.environ.update(options.get("env") or {})
            answer(_of_deepspeed(script.arguments))
        if script and script.target in sys.argv[1:]:  # accelerate, asked for a single process
            os.environ.update(options.get("env") or {})
            answer((elastic.Agent(1, plain=True), script))
        if words and words[0] in sys.argv[1:]:
            answer("of a program that is no Python script")
        start(self, args, *rest, **options)

    _patches.divert("torch.distributed.launcher.api:launch_agent", launch_agent)
    subprocess.Popen.__init__ = starting  # type: ignore[method-assign]


def _run(launcher: elastic.Script, pipe: int) -> None:
    session.simulate_here(_settings.current())

    def answer(found: Started | str) -> NoReturn:
        if isinstance(found, tuple):
            variables = {**dict(os.environ.items() - before), **found[0].variables}
            found = replace(found[0], variables=variables), found[1]
        with open(pipe, "wb") as file:
            pickle.dump(found, file)
        _leave()

    _intercept(answer)
    # accelerate copies each variable under its name in capitals, which a bundle need not store.
    before = {*os.environ.items(), *((name.upper(), text) for name, text in os.environ.items())}
    sys.argv[:] = [launcher.target, *launcher.arguments]
    if launcher.is_module:
        runpy.run_module(launcher.target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(launcher.target, run_name="__main__")


def _leave() -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)


def ask(launcher: elastic.Script) -> Started:
    """The ranks and the script that `launcher` would start. Raises UsageError if there are none."""
    ours, theirs = os.pipe()
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        try:
            _run(launcher, theirs)
        except SystemExit as leaving:
            if isinstance(leaving.code, str):
                print(leaving.code, file=sys.stderr)
        except UsageError as error:
            print(error, file=sys.stderr)
        except Exception:
            traceback.print_exc()
        finally:
            _leave()
    os.close(theirs)
    with open(ours, "rb") as file:
        data = file.read()
    os.waitpid(pid, 0)
    name = os.path.basename(launcher.target)
    if not data:
        raise UsageError(f"{name} ended without starting any ranks")
    found: Started | str = pickle.loads(data)
    if isinstance(found, str):
        raise UsageError(
            f"rankwise cannot take over {name}'s launch {found}: have it start a Python script on "
            "this machine, or start the script with `rankwise run --nproc-per-node N`"
        )
    return found
