"""The process that makes nodes. It has one thread, as moving between namespaces demands."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterable

from pyroute2 import NetlinkError

from rankwise._events import wire
from rankwise._events.layout import host_name
from rankwise._launch.nodes import folders, kernel, network
from rankwise._launch.nodes.records import BuildNodes, DropNodes, NodeAnswer, SplitNodes


def _paths(descriptors: Iterable[int]) -> tuple[str, ...]:
    return tuple(f"/proc/{os.readlink('/proc/self')}/fd/{fd}" for fd in descriptors)


class _Nodes:
    def __init__(self, request: BuildNodes, lobby: tuple[str, ...]) -> None:
        self.namespaces: list[tuple[str, ...]] = []
        with contextlib.ExitStack() as held:
            try:
                kernel.unshare("net")
                self.switch = held.enter_context(contextlib.closing(network.Switch()))
                for node in range(len(request.disks)):
                    kernel.enter(*lobby)
                    self._add(node, request, held)
            finally:
                kernel.enter(*lobby)
            self.close = held.pop_all().close

    def _add(self, node: int, request: BuildNodes, held: contextlib.ExitStack) -> None:
        kernel.unshare(*kernel.KINDS)
        own = {kind: kernel.hold(kind) for kind in kernel.KINDS}
        for descriptor in own.values():
            held.callback(os.close, descriptor)
        self.namespaces.append(_paths(own.values()))
        socket.sethostname(host_name(node))
        self.switch.plug_in(node, own["net"])
        disk = request.disks[node]
        folders.name_hosts(network.hosts_file(len(request.disks)), disk)
        for folder, shared in request.private.items():
            folders.cover(folder, disk, shared, request.lasting)


def _open_lobby(trial: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Makes the lobby, the namespaces that we return to between nodes, and tries a node in it."""
    user = []
    if not kernel.is_privileged():
        kernel.own_users()
        user.append(kernel.hold("user"))
    kernel.unshare(*kernel.KINDS)
    lobby = _paths(map(kernel.hold, kernel.KINDS))
    # Some systems allow the namespaces, and then nothing inside them.
    _Nodes(BuildNodes("", (trial,), {folders.SHARED_MEMORY: ()}), lobby).close()
    return lobby, _paths(user)


def main() -> None:
    channel = wire.attach(int(sys.argv[2]))
    try:
        lobby, user = _open_lobby(sys.argv[1])
    except (OSError, NetlinkError) as error:
        channel.send(NodeAnswer(problem=str(error)))
        channel.receive()  # to end now would be to seem lost
        return
    channel.send(NodeAnswer((lobby, user)))
    worlds: dict[str, _Nodes] = {}
    while request := channel.receive():
        if isinstance(request, DropNodes):
            worlds.pop(request.world).close()
            continue
        try:
            if isinstance(request, SplitNodes):
                worlds[request.world].switch.split(request.sides)
            else:
                worlds[request.world] = _Nodes(request, lobby)
            channel.send(NodeAnswer(tuple(worlds[request.world].namespaces)))
        except (OSError, NetlinkError) as error:
            channel.send(NodeAnswer(problem=str(error)))
