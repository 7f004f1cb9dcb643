"""A dry run of only some ranks. The others sleep, unless one that runs cannot do without them.

A rank needs the peers of its messages, so rank 0 brings a rank of every pipeline stage with it. It
also needs the first member of each of its groups, which hands out NCCL's id, and the root of a
small broadcast. In any other collective it assumes that every member gives what it gives itself.
"""

import contextlib
import fcntl
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rankwise import _patches
from rankwise._events.waits import Operation
from rankwise._oplog import operation_log
from rankwise._simulator.collectives import probing
from rankwise._simulator.collectives.communicator import Batch
from rankwise._simulator.collectives.steps import NOTHING
from rankwise._simulator.cuda_driver import communicators
from rankwise._simulator.dry import meetings
from rankwise._simulator.dry.meetings import Bell
from rankwise._simulator.dry.transfers import Transfer
from rankwise._simulator.dry.transport import DryCommunicator, DryTransport
from rankwise._simulator.dry.values import Truth

__tracebackhide__ = True

_ASLEEP, _AWAKE, _DONE = range(3)
_CHANNEL = "sleeper"
_woken: set[int] = set()
_newest: list[int] = []  # the ranks of the group that torch is making


class Roll:
    """A file with each rank's state."""

    def __init__(self, rank: int, size: int, chosen: Iterable[int]) -> None:
        self._rank, self.size, self._chosen = rank, size, {0, *chosen}  # 0 keeps the store

    @contextlib.contextmanager
    def _states(self) -> Iterator[bytearray]:
        with open(os.open(f"{meetings.folder}/roll", os.O_RDWR | os.O_CREAT), "r+b", 0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            first = bytes(rank in self._chosen for rank in range(self.size))
            yield (states := bytearray(file.read() or first))
            os.pwrite(file.fileno(), states, 0)

    def sleep(self) -> bool:
        """Returns true when this rank is needed, and false when the run is over without it."""

        def is_over() -> bool:
            with self._states() as states:
                found[:] = states
            return found[self._rank] == _AWAKE or _AWAKE not in found

        found = bytearray()
        Bell(_CHANNEL, self._rank).wait(is_over)
        return found[self._rank] == _AWAKE

    def wake(self, ranks: Iterable[int]) -> None:
        if new := set(ranks) - _woken:
            _woken.update(new)
            with self._states() as states:
                for rank in new:
                    states[rank] = max(states[rank], _AWAKE)
            for rank in new:
                meetings.ring(_CHANNEL, rank)

    def leave(self) -> None:
        with self._states() as states:
            states[self._rank] = _DONE
        for rank in range(self.size) if _AWAKE not in states else ():
            meetings.ring(_CHANNEL, rank)

    def listen(self, moment: str, operation: Operation) -> None:
        members = operation.group.ranks
        if operation.kind == "join" and moment == "issue":
            _newest[:] = members
        if moment == "wait" and operation.kind == "outside":  # any rank may be the one to set a key
            self.wake(range(self.size))
        if self._rank not in members:
            return
        if moment == "wait" and operation.kind == "join":  # gloo connects all its members
            self.wake(members)
        elif operation.kind in ("send", "recv"):
            self.wake(members if operation.peer is None else [operation.peer])
        self.wake(members[:1])


_roll: Roll


class SampledTransport(DryTransport):
    def share(self, key: str, data: bytes, operation: Operation) -> bytes:
        return data

    def _connect_paths(self, batch: Batch) -> None:
        super()._connect_paths(Batch([each for each in batch.steps if _is_message(each[1])]))

    def _meet(self, steps: list[tuple[Transfer, Operation]]) -> None:
        parts = [(step, operation) for step, operation in steps if not _is_message(operation)]
        # torch makes some collectives of a message or a broadcast for each member.
        own = {s.volume: s for s, _ in parts if s.root == self.member and s.kind != "recv"}
        for step, whole in parts:
            has_one_giver = whole.name.startswith(("broadcast", "scatter")) and not step.is_large
            if has_one_giver and step.kind == "collective":
                self._from_root(step, step.root or 0, "all", whole)
            elif has_one_giver and step.root != self.member:
                sender, receiver = self._ends(step)
                self._from_root(step, sender, f"{sender}>{receiver}", whole)
            elif step.name in ("recv", "broadcast", "scatter"):
                like = own.get(step.volume)
                _as_if_alike(step, *(like.offer() if like else (Truth.ABSENT, NOTHING)))
            else:
                _as_if_alike(step, *step.offer())
        super()._meet([each for each in steps if _is_message(each[1])])

    def _from_root(self, step: Transfer, root: int, route: str, operation: Operation) -> None:
        """The root leaves its bytes in a file, for whichever member may wake later."""
        self._counts[route] += 1
        path = Path(meetings.folder, f"{self.name}.{route}.{self._counts[route]}")
        if root == self.member:
            truth, data = step.offer()
            path.with_name(f"{path.name}.new").write_bytes(bytes([truth]) + data)
            path.with_name(f"{path.name}.new").rename(path)
        _roll.wake([self.ranks[root]])
        while not path.exists():
            if self.error:
                raise self.error
            self._stalled_in = replace(operation, lacks=(self.ranks[root],))
            probing.show_worker(self._stalled_in)
            time.sleep(0.005)
        posted = path.read_bytes()
        step.take(Truth(posted[0]), lambda size, offset: posted[1 + offset : 1 + offset + size])


def _is_message(operation: Operation) -> bool:
    return operation.kind != "collective"


def _as_if_alike(step: Transfer, truth: Truth, data: memoryview) -> None:
    if step.reducer and data:
        data = step.reducer.result([bytearray(data), *[data] * (step.members - 1)])
    whole = bytes(data)

    def read(size: int, offset: int) -> bytes:
        start = offset % len(whole)
        return (whole * (size // len(whole) or 1))[start : start + size]

    step.take(max(truth, Truth.MADE_UP if step.members > 1 else Truth.TRUE), read)


class SampledCommunicator(DryCommunicator):
    transport = SampledTransport

    def _wishes(
        self, name: str, color: int, key: int, operation: Operation
    ) -> dict[int, list[int]]:
        """The members come from torch, since they do not all run."""
        members = {rank: member for member, rank in enumerate(self.ranks)}
        mine = _newest.index(own) if (own := self.ranks[self.rank]) in _newest else 0
        return {members[rank]: [color, key + at - mine] for at, rank in enumerate(_newest)}


def _noting_members(split: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(split)
    def noted(parent: Any, members: Sequence[int], *args: Any, **kwargs: Any) -> Any:
        _newest[:] = (dist.get_global_rank(parent, each) for each in members)
        return split(parent, members, *args, **kwargs)

    return noted


def begin(roll: Roll) -> None:
    global _roll
    _roll, communicators.kind = roll, SampledCommunicator
    operation_log.listeners.append(roll.listen)
    _patches.wrap("torch._C._distributed_c10d:ProcessGroup.split_group", _noting_members)
    # For a group of over 128, torch would wait for ids from several members, who are asleep.
    os.environ["TORCH_NCCL_RANKS_PER_ROOT"] = str(roll.size)
    # Rank 0 keeps the store, and would wait until every rank has connected.
    _patches.wrap(
        "torch.distributed.rendezvous:TCPStore",
        lambda store: functools.partial(store, wait_for_workers=False),
    )
