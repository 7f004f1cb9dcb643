"""The types that every launcher shares with the supervisor: a recipe in, and processes out."""

import contextlib
import os
import signal
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rankwise._events import wire
from rankwise._events.commands import Call, Context
from rankwise._launch import tree
from rankwise._launch.client import ForkClient, Handle, Keeper
from rankwise._oplog import status_page

STACK_SIGNAL = signal.SIGRTMIN + 7  # makes a rank write its Python stacks, GIL or no GIL


@dataclass(frozen=True)
class Recipe(wire.Record):
    """How to make a process that can run a test."""

    base: tuple[Call, ...]  # imports shared by all test modules
    module: Call  # imports one test module
    serve: Call  # the rank's main loop
    defaults: Mapping[str, str]  # variables for the imports, unless the user has set them
    ranks_per_node: int | None = None  # on simulated nodes, where imports can count its devices
    uses_roots: bool = True  # a root makes later templates quick, but holds another copy of torch

    def same_base(self, other: "Recipe") -> bool:
        return (self.base, self.serve, self.defaults) == (other.base, other.serve, other.defaults)


class Elsewhere(Protocol):
    """Acts on a process of another host. The handle of such a process has the pid 0."""

    name: str  # of its node

    def stop(self) -> None:
        """As in Process. A later SIGCONT or SIGKILL reaches the descendants too."""

    def ask_stack(self) -> Callable[[], str]:
        """Returns a function that waits for the stack."""


@dataclass(eq=False)
class Process:
    """A rank or a template. Its files are named `stem` plus an extension."""

    handle: Handle
    channel: wire.Channel
    stem: str
    context: Context  # what it was last told of the parent
    server: ForkClient
    remote: Elsewhere | None = field(default=None, kw_only=True)

    @property
    def log(self) -> str:
        return f"{self.stem}.log"

    def status(self) -> status_page.Status:
        return status_page.read(f"{self.stem}.status")

    def stop(self) -> list[int]:
        """SIGSTOP it and its descendants, which are returned."""
        if self.remote is not None:
            self.remote.stop()
            return []
        self.handle.await_pid()
        self.handle.signal(signal.SIGSTOP)
        ended = self.handle.poll() or self.handle.pid is None
        return [] if ended else tree.stop_descendants(self.handle.pid or 0)

    def launcher_output(self) -> str:
        """What another process, such as mpiexec, printed on behalf of this one as it died."""
        return ""

    def discard(self) -> None:
        self.handle.close()
        self.channel.close()
        for extension in ("log", "log.shown", "out", "out.shown", "status", "stack", "ring"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self.stem}.{extension}")


def fork_rank(server: ForkClient, keeper: Keeper, context: Context) -> Process:
    """Have a fork server whose imports saw `context` start one rank."""
    channel, far = wire.pair()
    stem = keeper.path("rank")
    handle = server.ask("spawn", [far], role="rank", stem=stem, log=f"{stem}.log")
    return Process(handle, channel, stem, context, server)


class Readable(Protocol):
    def fileno(self) -> int: ...


# Blocks until the first argument is readable. Launchers wait only through this, so that deadlines
# and cancellation stay with the supervisor; the process is the one to blame if time runs out.
Waiter = Callable[[Readable, Process], None]


class Launcher(Protocol):
    labels: dict[str, str]  # facts about the ranks that it has started, for their tests' reports

    def start(self, contexts: Sequence[Context], wait: Waiter) -> list[Process]:
        """An idle process for each rank, whose imports saw that rank's context."""

    def prepare(self, imported: Collection[str] = ()) -> None:
        """A hint that `start` will be called again, and of what ranks had to import."""
