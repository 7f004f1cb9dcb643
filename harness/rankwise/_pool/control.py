"""Starts, asks and stops the process that is a pool's server."""

import fcntl
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rankwise._settings import UsageError

from . import programs
from .config import PoolConfig, prepare_directory, try_lock

# The server holds LOCK for as long as it lives, and answers each connection to SOCKET with JSON.
LOCK, PID, SOCKET, LOG = "server.lock", "server.pid", "status.sock", "logs/server.log"
_START_SECONDS = 180
_STOP_SECONDS = 45
_POLL_SECONDS = 0.05

Status = dict[str, Any]


def up(directory: Path, config: PoolConfig) -> Status:
    """Returns the status of a ready pool, which is the one already running if there is one."""
    prepare_directory(directory, "pool")
    python = programs.installed_python()
    log = directory / LOG
    log.parent.mkdir(exist_ok=True)
    deadline = time.monotonic() + _START_SECONDS
    server = None
    while time.monotonic() < deadline:
        if server is None:
            server = _start_unless_running(directory, python, config)
        elif server.poll() is not None:
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-20:])
            raise UsageError(f"the pool did not start:\n{tail}\nThe logs are in {log.parent}")
        if (found := status(directory)) and found["ready"]:
            return found
        time.sleep(_POLL_SECONDS)
    raise UsageError(
        f"the pool is not ready after {_START_SECONDS} s. The logs are in {log.parent}; "
        "`rankwise pool down` stops it."
    )


def status(directory: Path) -> Status | None:
    """Returns what the server says of itself, or None if it is not answering."""
    with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
        # The directory's own path may be too long for a socket's address.
        descriptor = os.open(directory, os.O_PATH)
        try:
            connection.settimeout(20)
            connection.connect(f"/proc/self/fd/{descriptor}/{SOCKET}")
        finally:
            os.close(descriptor)
        with connection.makefile() as answer:
            return dict(json.load(answer))
    return None


def is_running(directory: Path) -> bool:
    if not (directory / LOCK).exists():
        return False
    with _turn(directory):
        if (lock := try_lock(directory / LOCK)) is not None:
            os.close(lock)
        return lock is None


def down(directory: Path) -> bool:
    """Stops the pool, keeping its cache. Returns whether it was running."""
    if not is_running(directory):
        return False
    pid = (directory / PID).read_text()
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.kill(int(pid), number)
        deadline = time.monotonic() + _STOP_SECONDS
        while time.monotonic() < deadline:
            if not is_running(directory) or (directory / PID).read_text() != pid:
                return True
            time.sleep(_POLL_SECONDS)
    raise UsageError(f"the pool's server, process {pid}, does not stop; see {directory / LOG}")


@contextmanager
def _turn(directory: Path) -> Iterator[None]:
    """Locks out other commands. Otherwise one could find LOCK held, and PID not yet written."""
    with (directory / "command.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_unless_running(
    directory: Path, python: str, config: PoolConfig
) -> "subprocess.Popen[bytes] | None":
    with _turn(directory):
        if (lock := try_lock(directory / LOCK)) is None:
            return None
        try:
            (directory / LOG).unlink(missing_ok=True)
            with (directory / LOG).open("a") as log:
                server = subprocess.Popen(
                    programs.command_for(python, config),
                    cwd=directory,
                    env=programs.environment(),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock],
                    start_new_session=True,
                )
            (directory / PID).write_text(str(server.pid))
            return server
        finally:
            os.close(lock)
