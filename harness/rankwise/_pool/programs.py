"""Finds and starts the programs of the locked `pool` environment."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rankwise import _hardware
from rankwise._hardware.builtin import BUILT_IN
from rankwise._provision import install
from rankwise._settings import UsageError

from .config import PoolConfig, WorkerConfig

_ENTER = str(Path(__file__).resolve().with_name("enter.py"))
_HARDWARE_PATH = "RANKWISE_HARDWARE_PATH"


def installed_python() -> str:
    """Returns the environment's interpreter, installing the environment on first use."""
    return str(install.environment("pool") / "bin/python")


def command_for(python: str, config: PoolConfig | WorkerConfig) -> list[str]:
    """The command that runs a server or a worker with this configuration."""
    module = "server.main" if isinstance(config, PoolConfig) else "worker.main"
    return [python, "-I", _ENTER, "module", module, json.dumps(asdict(config))]


def environment() -> dict[str, str]:
    # PostgreSQL's client library obeys PG* variables, which are meant for the user's own databases.
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
    kept["no_proxy"] = ",".join(filter(None, [kept.get("no_proxy"), "localhost,127.0.0.1,::1"]))
    if len(_hardware.kinds()) > len(BUILT_IN):
        kept[_HARDWARE_PATH] = os.pathsep.join(map(os.path.abspath, sys.path))
    # We fork only to exec, and gRPC's fork handlers would stall the other threads' calls.
    return kept | {"GRPC_ENABLE_FORK_SUPPORT": "0", "GRPC_VERBOSITY": "NONE"}


def load_added_hardware() -> None:
    """In a pool's process: loads the kinds of hardware that the user's own Python declares."""
    own = list(sys.path)
    sys.path += filter(None, os.environ.get(_HARDWARE_PATH, "").split(os.pathsep))
    try:
        _hardware.kinds()
    finally:
        sys.path[:] = own  # its other packages may be built for another Python


def path(name: str) -> str:
    """In a pool's process: the path of one of the environment's programs."""
    if name.startswith("buildbox-"):
        return f"{sysconfig.get_path('platlib')}/buildstream/subprojects/buildbox/{name}"
    return f"{sys.prefix}/bin/{name}"


def store_command(socket: str, limit: int, *options: str) -> list[str]:
    """buildbox-casd, which is the server's cache and each worker's local copy of it."""
    return [
        path("buildbox-casd"),
        f"--bind=unix:{short(socket)}",
        f"--quota-high={limit}",
        "--reserved=256M",
        "--shutdown-deadline=2",
        *options,
        os.path.abspath("store"),
    ]


def start(
    command: list[str], last_signal: int = signal.SIGKILL, **options: Any
) -> "subprocess.Popen[bytes]":
    """Starts a child that gets `last_signal` when the calling *thread* ends, however it ends."""
    tether = [sys.executable, "-IS", _ENTER, "tether", str(os.getpid()), str(int(last_signal))]
    options.setdefault("stdin", subprocess.DEVNULL)
    # buildbox looks for bwrap on PATH.
    env = os.environ | {"PATH": f"{sys.prefix}/bin:{os.environ.get('PATH', os.defpath)}"}
    # In a session of its own, so that Ctrl-C reaches only us, and we choose the order of stopping.
    return subprocess.Popen([*tether, *command], env=env, start_new_session=True, **options)


def not_as_root(command: list[str]) -> list[str]:
    return [sys.executable, "-IS", _ENTER, "demote", *command] if os.geteuid() == 0 else command


def stop(process: "subprocess.Popen[bytes]", number: int) -> None:
    process.send_signal(number)
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def require_sandbox() -> None:
    """Raises unless bubblewrap can make the namespaces that an action runs in."""
    namespaces = [f"--unshare-{kind}" for kind in ("user", "pid", "net", "ipc", "uts")]
    mounts = ["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
    command = [path("bwrap"), *namespaces, *mounts, "true"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        raise UsageError(
            f"the sandbox is unavailable, and no action runs without it: {result.stderr.strip()}\n"
            "It needs user namespaces. Allow them (sysctl user.max_user_namespaces, and on Ubuntu "
            "kernel.apparmor_restrict_unprivileged_userns=0), or run the container privileged."
        )


def short(name: str) -> str:
    """A path to `name` in our working directory that fits the 108 bytes of a socket's address."""
    return f"/proc/{os.getpid()}/cwd/{name}"
