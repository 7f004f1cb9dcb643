"""One world's network: a switch in a namespace of its own, and a cable to each node."""

from collections.abc import Sequence

from pyroute2 import IPRoute

from rankwise._events.layout import INTERFACE, address, host_name

_LOOPBACK, _CARD = 1, 2  # interface numbers in a node
# And in the switch. The kernel delays the news of a link whose two ends have the same number.
_PORTS, _BRIDGES = 100, 1000


def hosts_file(count: int) -> str:
    lines = ["127.0.0.1 localhost", "::1 localhost", "::ffff:127.0.0.1 localhost"]
    for node in range(count):  # TCPStore looks its peers up by their IPv6 form
        lines += [f"{form}{address(node)} {host_name(node)}" for form in ("", "::ffff:")]
    return "\n".join([*lines, ""])


class Switch:
    """Bridges that join the nodes. They stay in the namespace where the switch was made."""

    def __init__(self) -> None:
        self._netlink = IPRoute()
        self._bridges: set[int] = set()
        self._sides: dict[int, int] = {}
        self._bridge(0)

    def _bridge(self, side: int) -> int:
        if side not in self._bridges:
            index = _BRIDGES + side
            self._netlink.link("add", ifname=f"side{side}", kind="bridge", index=index, state="up")
            self._bridges.add(side)
        return _BRIDGES + side

    def plug_in(self, node: int, namespace: int) -> None:
        """Connects a node. This process must be in `namespace`, the node's network namespace."""
        far = {"ifname": INTERFACE, "index": _CARD, "net_ns_fd": namespace}
        near = {"ifname": f"port{node}", "index": _PORTS + node, "master": self._bridge(0)}
        self._netlink.link("add", kind="veth", peer=far, state="up", **near)
        self._sides[node] = 0
        with IPRoute() as netlink:
            netlink.addr("add", index=_CARD, address=address(node), prefixlen=24)
            for index in (_LOOPBACK, _CARD):
                netlink.link("set", index=index, state="up")

    def split(self, sides: Sequence[int]) -> None:
        """Moves each node to the bridge of its side. Packets vanish, and no connection is told."""
        for node, side in enumerate(sides):
            if side != self._sides[node]:
                self._netlink.link("set", index=_PORTS + node, master=self._bridge(side))
                self._sides[node] = side

    def close(self) -> None:
        self._netlink.close()
