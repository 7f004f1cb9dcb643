"""A private PostgreSQL, which listens only on a socket inside the pool's directory."""

import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from rankwise._settings import UsageError

from .. import programs

_DATA = Path("postgres")
_USER = "rankwise"


def create() -> None:
    """Makes the database, whole or not at all."""
    if _DATA.exists():
        _await_predecessor()
        return
    partial = "postgres.partial"
    shutil.rmtree(partial, ignore_errors=True)
    options = [f"--username={_USER}", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
    process = programs.start(
        _program("initdb", *options, partial), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    output = process.communicate()[0].decode(errors="replace")
    if process.returncode != 0:
        raise UsageError(f"creating the pool's database failed:\n{output}")
    os.rename(partial, _DATA)


def command() -> list[str]:
    settings = {
        "listen_addresses": "",
        # The server's working directory is its data directory, whose own path may be too long.
        "unix_socket_directories": "/proc/self/cwd",
        "synchronous_commit": "off",
        "timezone": "UTC",
        # Unlike the default, this leaves nothing in /dev/shm if the server is killed.
        "dynamic_shared_memory_type": "mmap",
    }
    options = [f"--{name}={value}" for name, value in settings.items()]
    return _program("postgres", "-D", str(_DATA.resolve()), *options)


def url() -> str:
    return f"postgresql+psycopg://{_USER}@/postgres?host={programs.short(str(_DATA))}"


def is_ready() -> bool:
    probe = [programs.path("pg_isready"), "-q", "-U", _USER, "-d", "postgres"]
    return subprocess.call([*probe, "-h", programs.short(str(_DATA))]) == 0


def _await_predecessor() -> None:
    """Waits for a killed server's PostgreSQL to exit, and removes its lock files.

    After a reboot another process may have the recorded PID, so we check its working directory too.
    """
    claim = _DATA / "postmaster.pid"
    with suppress(OSError, ValueError, psutil.Error):
        process = psutil.Process(int(claim.read_text().partition("\n")[0]))
        while process.cwd() == str(_DATA.resolve()):
            time.sleep(0.05)
    for name in (claim.name, ".s.PGSQL.5432.lock"):
        (_DATA / name).unlink(missing_ok=True)


def _program(name: str, *arguments: str) -> list[str]:
    return programs.not_as_root([programs.path(name), *arguments])
