"""One run of the MPI launcher, and the places that it hands out."""

import contextlib
import json
import os
import secrets
import select
import shlex
import shutil
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

from rankwise._events import wire
from rankwise._events.commands import Context
from rankwise._launch.client import Keeper
from rankwise._launch.mpi import shim
from rankwise._launch.mpi.records import DEFAULTS, Place
from rankwise._launch.process import Process, Readable, Waiter
from rankwise._settings import UsageError

# MPICH's other launcher, hydra, listens on every interface whatever it is told.
_DEFAULT = "mpiexec.gforker"
_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PMI_ID", "SLURM_PROCID")
_OUTER_JOB = (*_RANK_VARIABLES, "PMI_FD", "PMI_PORT", "PMI_SIZE")
_PATIENCE = 3.0  # seconds for a launcher to notice that its job is over, and tidy up


class LauncherError(RuntimeError):
    """No MPI job could be started. That is the machine's fault, and never a reason to skip."""

    infrastructure = True


def find_command(setting: str | None, context: Context) -> list[str]:
    try:
        program, *options = shlex.split(setting or _DEFAULT)
    except ValueError as error:
        raise UsageError(f"RANKWISE_MPIEXEC is {setting!r}, which is no command: {error}") from None
    # An environment's own launcher is the one that fits its MPI library, activated or not.
    folders = [os.path.dirname(sys.executable), context.environment.get("PATH") or os.defpath]
    found = shutil.which(program, path=os.pathsep.join(folders))
    if found is None:
        raise LauncherError(
            f"the MPI launcher {program!r} was not found, or is not executable. Install MPICH "
            "with `pip install 'rankwise[mpi]'`, or name your launcher in RANKWISE_MPIEXEC "
            "(--rankwise-mpiexec)"
        )
    return [os.path.abspath(found), *options]


class Job:
    def __init__(self, keeper: Keeper, command: Sequence[str], size: int, context: Context) -> None:
        self.program = os.path.basename(command[0])
        self._size = self._occupied = size
        self._folder = keeper.path("job")
        os.mkdir(self._folder)
        self._listener = shim.listen(f"{self._folder}/runner")
        self._shims: list[socket.socket] = []
        inherited = {k: v for k, v in context.environment.items() if k not in _OUTER_JOB}
        # Whatever a killed launcher leaves in its temporary folder then goes with the job's.
        self._environment = {**DEFAULTS, **inherited, "TMPDIR": self._folder}
        self._command = [*command, "-n", str(size)]
        script = [sys.executable, "-I", "-S", shim.__file__, self._folder, secrets.token_hex(8)]
        context, stem = replace(context, environment=self._environment), f"{self._folder}/launcher"
        lifeline = keeper.execute([*self._command, *script], context, f"{stem}.log")
        channel, unused = wire.pair()
        os.close(unused)
        self._launcher = Process(lifeline, channel, stem, context, keeper)

    def places(self, wait: Waiter) -> list[Place]:
        """Wait for every shim, and return their places in rank order."""
        places: dict[int, Place] = {}
        while len(places) < self._size:
            self.wait_for([self._listener], self._launcher, wait)
            place = self._meet()
            if place.rank in places or place.rank >= self._size:
                raise self.error(f"it did not start ranks 0 to {self._size - 1}, once each")
            places[place.rank] = place
        return [places[rank] for rank in range(self._size)]

    def _meet(self) -> Place:
        connection = self._listener.accept()[0]
        self._shims.append(connection)
        connection.settimeout(10 * _PATIENCE)
        try:
            with connection.makefile("rb") as stream:
                given = json.loads(stream.readline())
        except (OSError, ValueError):
            raise self.error("one of its processes died as it started") from None
        added = dict(given["environment"].items() - self._environment.items())
        rank = next((added[name] for name in _RANK_VARIABLES if name in added), "")
        if not rank.isdecimal():
            raise self.error(f"it set none of {', '.join(_RANK_VARIABLES)}, as a launcher would")
        return Place(int(rank), self._size, added, tuple(given["cpus"]), given["relay"])

    def wait_for(self, sources: Sequence[Readable], culprit: Process, wait: Waiter) -> None:
        """Return when one of `sources` is readable. The launcher must live that long."""
        lifeline = self._launcher.lifeline
        with select.epoll() as any_source:
            for source in (*sources, lifeline):
                any_source.register(source.fileno(), select.EPOLLIN)
            while not any(map(self.is_ready, sources)):
                if lifeline.poll():
                    raise self.error(
                        f"it ended, with code {lifeline.code}, before its ranks were up"
                    )
                wait(any_source, culprit)

    @staticmethod
    def is_ready(source: Readable) -> bool:
        poll = select.poll()
        poll.register(source, select.POLLIN)
        return bool(poll.poll(0))

    def error(self, what: str, *logs: str) -> LauncherError:
        parts = [f"`{shlex.join(self._command)}` started no MPI job: {what}"]
        for log in (*logs, self._launcher.log):
            with contextlib.suppress(FileNotFoundError), open(log, errors="replace") as file:
                parts.append(file.read()[-3000:].strip())
        return LauncherError("\n".join(filter(None, parts)))

    def vacate(self) -> None:
        """One rank is gone for good. The job ends with the last."""
        self._occupied -= 1
        if self._occupied == 0:
            self.close()

    def close(self) -> None:
        for connection in (*self._shims, self._listener):
            with connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # a fork of the runner may hold a copy
        launcher = self._launcher
        if not launcher.lifeline.wait(time.monotonic() + _PATIENCE):
            launcher.lifeline.signal(9)
            launcher.lifeline.wait(time.monotonic() + _PATIENCE)
        launcher.discard()
        if launcher.lifeline.news.get("strays"):
            launcher.nursery.sweep()
        shutil.rmtree(self._folder, ignore_errors=True)
