"""The runner's handles on the node server, and on one world's nodes."""

import os
import threading
from collections.abc import Collection, Sequence
from pathlib import Path

from rankwise._events import wire
from rankwise._events.commands import Context
from rankwise._events.layout import NodeEntrance, host_name
from rankwise._launch.client import Keeper, python
from rankwise._launch.nodes import folders
from rankwise._launch.nodes.records import BuildNodes, DropNodes, NodeAnswer, SplitNodes
from rankwise._launch.process import Process, Waiter


class NodeError(RuntimeError):
    """The kernel has refused a node, though it allows them."""

    infrastructure = True


class NodeServer:
    def __init__(self, keeper: Keeper) -> None:
        stem, (channel, far) = keeper.path("nodes"), wire.pair()
        os.mkdir(stem)
        command, context = python("rankwise._launch.nodes.server", "main()"), Context.capture()
        handle = keeper.execute([*command, stem], context, f"{stem}.log", [far])
        self.process = Process(handle, channel, stem, context, keeper)
        self.scratch = keeper.scratch
        self._greeting: NodeAnswer | None = None
        self._lock = threading.Lock()

    @property
    def is_lost(self) -> bool:
        return self.process.handle.poll()

    def greeting(self, wait: Waiter) -> NodeAnswer:
        """The server's first answer. Its `problem` says why this machine allows no namespaces."""
        if self._greeting is None:
            wait(self.process.channel, self.process)
            self._greeting = self._receive()
        return self._greeting

    def ask(self, request: BuildNodes | SplitNodes) -> NodeAnswer:
        with self._lock:
            self.process.channel.send(request)
            try:
                answer = self._receive()
            except BaseException:  # its answer would be taken for the next request's
                self.process.discard()
                raise
        if answer.problem:
            raise NodeError(f"nodes cannot be made ({answer.problem}): try fewer, or fewer at once")
        return answer

    def _receive(self) -> NodeAnswer:
        answer: NodeAnswer | None = self.process.channel.receive()
        if answer is None:
            said = Path(self.process.log).read_text(errors="replace")
            raise NodeError(f"the process that makes nodes has died:\n{said}")
        return answer


class Cluster:
    """The nodes of one world."""

    def __init__(
        self,
        server: NodeServer,
        count: int,
        folder: str,
        disks: str,
        context: Context,
        needed: Collection[str],
        wait: Waiter,
    ) -> None:
        """`folder` is the world's, and `disks` holds each node's own files. `needed` are paths
        that every node must see."""
        greeting = server.greeting(wait)
        self.obstacle = greeting.problem  # why the nodes have no namespaces
        self._server, self._world, self._sides = server, folder, f"{folder}/sides"
        Path(self._sides).write_bytes(bytes(count))
        own = tuple(disk_of(disks, node) for node in range(count))
        for disk in own:
            os.makedirs(disk, exist_ok=True)
        private = folders.private(context, [*needed, server.scratch, disks])
        self._lasting, self._private = own if disks != folder else (), private
        if self.obstacle:
            self.entrances = [
                NodeEntrance(node, self._sides, tmpdir=disk, uncovered=private)
                for node, disk in enumerate(own)
            ]
            return
        covered = folders.temporary(context) in private
        lobby, user = greeting.namespaces
        built = server.ask(BuildNodes(folder, own, private, lasting=disks != folder)).namespaces
        self.entrances = [
            NodeEntrance(node, self._sides, built[node], lobby, "".join(user), "" if covered else d)
            for node, d in enumerate(own)
        ]

    def split(self, sides: Sequence[int]) -> None:
        """Only the nodes with the same number in `sides` reach each other."""
        self._server.ask(SplitNodes(self._world, tuple(sides)))
        with open(self._sides, "r+b") as file:
            file.write(bytes(sides))

    def close(self) -> None:
        if not (self.obstacle or self._server.is_lost):
            self._server.process.channel.send(DropNodes(self._world))
        for disk in () if self.obstacle else self._lasting:
            folders.clear_mount_points(disk, self._private)


def disk_of(disks: str, node: int) -> str:
    return f"{disks}/{host_name(node)}"
