"""What the supervisor tells a rank."""

import importlib
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rankwise._events.injection import PlannedFault
from rankwise._events.layout import NodeEntrance, NodeLayout
from rankwise._events.wire import Record

LOCAL_RANK = "${local_rank}"  # torchrun replaces this in a script's arguments


def _environment() -> dict[str, str]:
    """`dict(os.environ)`, in a fifth of the time."""
    raw: dict[bytes, bytes] | None = getattr(os.environ, "_data", None)
    if raw is None:  # a test has put a mapping of its own there
        return dict(os.environ)
    codec = sys.getfilesystemencoding(), "surrogateescape"
    return {name.decode(*codec): value.decode(*codec) for name, value in raw.items()}


@dataclass(frozen=True)
class Call(Record):
    """A function named as "module:function", and keyword arguments that JSON can hold."""

    entry: str
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, *first: object) -> Any:
        module, _, name = self.entry.partition(":")
        function = getattr(sys.modules.get(module), name, None)  # much quicker than an import
        function = function or getattr(importlib.import_module(module), name)
        return function(*first, **self.arguments)


@dataclass(frozen=True)
class Context(Record):
    """What a child inherits from its parent. In a difference, None removes a variable."""

    environment: Mapping[str, str | None]
    directory: str
    path: tuple[str, ...] | None
    argv: tuple[str, ...] | None
    node: NodeEntrance | None = None  # where the child is to be; `enter` does not go there

    @classmethod
    def capture(cls) -> "Context":
        path = tuple(os.fspath(entry) for entry in sys.path)
        return cls(_environment(), os.getcwd(), path, tuple(map(str, sys.argv)))

    def since(self, earlier: "Context") -> "Context":
        """Only the differences, so that what imports did in the child is not undone."""
        changed = dict(self.environment.items() - earlier.environment.items())
        removed = dict.fromkeys(earlier.environment.keys() - self.environment.keys())
        return Context(
            changed | removed,
            self.directory,
            None if self.path == earlier.path else self.path,
            None if self.argv == earlier.argv else self.argv,
            self.node,
        )

    def enter(self) -> None:
        for name, value in self.environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        os.chdir(self.directory)
        if self.path is not None:
            sys.path[:] = self.path
        if self.argv is not None:
            sys.argv[:] = self.argv


@dataclass(frozen=True)
class HostSpec(Record):
    """What a rank needs to know if its world is on real hosts."""

    address: str  # of the first host
    store_port: int | None  # of the store there that stands in for a shared file
    scratch: str  # the supervisor's scratch folder
    shares_scratch: bool  # whether every host sees it


@dataclass(frozen=True)
class RankSpec(Record):
    """A process's place in a world. It comes once, before the first test."""

    rank: int
    size: int
    device: str
    threads: int | None
    folder: str  # shared by the ranks for as long as they live
    continuous: bool
    settings: Mapping[str, Any]
    crowded: bool = False  # whether the ranks' threads outnumber the CPUs
    guarded: bool = False  # whether what a test leaves behind is noticed and undone
    nodes: int = 1
    entrance: NodeEntrance | None = None
    restarts: int = 0
    hosts: HostSpec | None = None

    @property
    def layout(self) -> NodeLayout:
        return NodeLayout(self.size, self.nodes)

    @property
    def node(self) -> int:
        return self.layout.node_of(self.rank)

    @property
    def local_rank(self) -> int:
        return self.layout.local_rank(self.rank)


@dataclass(frozen=True)
class RunJob(Record):
    job: Call
    context: Context
    seed: int
    extensions: tuple[Call, ...] = ()  # each is given the Member, and returns a context manager
    skips_by_code: bool = False  # whether the test is known to use torch's table of exit codes
    sends_exceptions: bool = False  # whether each Problem is to hold its exception
    checks: str = "default"
    seeds: str = "same"  # as in Plan
    faults: tuple[PlannedFault, ...] = ()
    outsiders: bool = False  # whether something of the test's goes on outside the ranks


@dataclass(frozen=True)
class Probe(Record):
    """Asks for a Snapshot."""

    round: int


@dataclass(frozen=True)
class Proceed(Record):
    """The answer to Reached, for a rank that the fault has left alive."""


@dataclass(frozen=True)
class Lag(Record):
    """From now on, be this late for each communication."""

    seconds: float


@dataclass(frozen=True)
class Typed(Record):
    """A line for the debugger; empty at the end of input."""

    line: str


@dataclass(frozen=True)
class Quit(Record):
    """Exit. Unless `orderly`, peers cannot be relied on, so nothing collective may be tried.

    After a failure a rank is `hasty`: it runs its exit handlers, but unloads no modules.
    """

    orderly: bool
    hasty: bool = False
