"""NCCL's communicators in a dry run. They hold streams and the host as in any simulated run."""

import itertools
import os
import struct
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch

from rankwise._events.waits import Operation, describe
from rankwise._simulator.collectives import probing
from rankwise._simulator.collectives.communicator import Batch, CommunicatorQueue
from rankwise._simulator.collectives.meeting import identify, refuse_shared_devices
from rankwise._simulator.cuda_driver import communicators, nccl
from rankwise._simulator.cuda_driver.communicators import NCCL, NcclCommunicator, NcclRefusal
from rankwise._simulator.dry import meetings, traffic, transfers
from rankwise._simulator.dry.meetings import Bell, Meeting
from rankwise._simulator.dry.series import TransferSeries
from rankwise._simulator.dry.transfers import Transfer

__tracebackhide__ = True

_CARD = struct.Struct("q16p64p")  # a member's rank, and the name and identity of its device
_WISH = struct.Struct("qq")  # in a split: a colour and a key


class DryTransport(CommunicatorQueue):
    """Every operation waits for all its parties, whether or not it has data."""

    def __init__(self, name: str, member: int, ranks: Sequence[int], device: torch.device) -> None:
        super().__init__(NCCL, device)
        self.name, self.member, self.ranks = name, member, ranks
        self._hosts_bell, self._bell = Bell(f"{name}.host", member), Bell(f"{name}.work", member)
        self._counts: Counter[object] = Counter()
        self._connected: set[tuple[int, ...]] = set()

    def share(self, key: str, data: bytes, operation: Operation) -> bytes:
        """Holds the host until all members have given as many bytes. Returns those."""
        meeting = Meeting(f"{self.name}.{key}", range(len(self.ranks)), self._hosts_bell)
        meeting.attend(1, data=data, offset=self.member * len(data))
        self._hold_host(meeting, operation)
        return meeting.read(len(self.ranks) * len(data))

    def _lacking(self, operation: Operation, meeting: Meeting) -> Operation:
        return replace(operation, lacks=tuple(self.ranks[each] for each in meeting.lacking()))

    def submit(self, batch: Batch, stream: int) -> None:
        traffic.count(self.ranks, self.member, (step for step, _ in batch.steps))
        super().submit(batch, stream)

    def _connect_paths(self, batch: Batch) -> None:
        """The first message to a peer holds the host until that peer makes its call."""
        ends = {
            self._ends(step): operation
            for step, operation in cast(list[tuple[Transfer, Operation]], batch.steps)
            if step.root != self.member or step.kind == "collective"
        }
        new = {pair: each for pair, each in ends.items() if pair not in self._connected}
        self._connected.update(new)
        everyone = range(len(self.ranks))
        met = [
            (Meeting(f"{self.name}.path{pair}", pair or everyone, self._hosts_bell), operation)
            for pair, operation in new.items()
        ]
        for meeting, _ in met:
            meeting.attend(1)
        for meeting, operation in met:
            self._hold_host(meeting, operation)

    def _hold_host(self, meeting: Meeting, operation: Operation) -> None:
        with probing.blocked() as declare:
            self._hosts_bell.wait(
                lambda: meeting.outcome() is not None,
                lambda: declare(self._lacking(operation, meeting)),
            )

    def _ends(self, step: Transfer) -> tuple[int, ...]:
        """Of a message: the sender and the receiver."""
        if step.root is None or step.kind == "collective":
            return ()
        return (self.member, step.root) if step.kind == "send" else (step.root, self.member)

    def abort(self, error: Exception | None = None) -> None:
        super().abort(error)
        meetings.ring(self._bell.channel, self.member)

    def _exchange(self, batch: Batch) -> None:
        if self.error:
            raise self.error
        self._meet(cast(list[tuple[Transfer, Operation]], batch.steps))

    def _meet(self, steps: list[tuple[Transfer, Operation]]) -> None:
        own = [step for step, _ in steps if step.kind != "collective" and step.root == self.member]
        sends, recvs = ([each for each in own if each.kind == kind] for kind in ("send", "recv"))
        for send, recv in zip(sends, recvs, strict=True):
            _require_equal(recv, send.volume, steps[0][1], self.ranks)
            truth, data = send.offer()
            recv.take(truth, lambda size, _, data=data: bytes(data))  # type: ignore[misc]
        met: list[tuple[Transfer | TransferSeries, Operation, Meeting]] = []
        others = [each for each in steps if not any(each[0] is step for step in own)]
        for _, run in itertools.groupby(others, lambda each: id(each[1])):
            parts, (operation, *_) = zip(*run, strict=True)
            for step in [TransferSeries(parts)] if TransferSeries.suits(parts) else parts:
                ends = self._ends(step) if isinstance(step, Transfer) else ()
                self._counts[ends] += 1
                name = f"{self.name}.{ends}{self._counts[ends]}"
                step.attend(meeting := Meeting(name, ends or range(len(self.ranks)), self._bell))
                met.append((step, operation, meeting))
        pending = met[::-1]

        def is_over() -> bool:
            if self.error:
                raise self.error
            while pending and pending[-1][2].outcome() is not None:
                pending.pop()
            for step, operation, meeting in pending[-1:]:
                if isinstance(step, TransferSeries) or step.kind == "collective":
                    break
                if 0 not in (marks := meeting.marks()):
                    _require_equal(step, sum(marks) - step.mark - 1, operation, self.ranks)
            return not pending

        def show() -> None:
            waits = (self._lacking(operation, meeting) for _, operation, meeting in pending[::-1])
            self._stalled_in = stalled_in = next((each for each in waits if each.lacks), None)
            resting = stalled_in is not None and len(self._queue) == 1
            probing.show_worker(stalled_in, resting=resting, thread=self._worker)

        self._bell.wait(is_over, show)
        for step, _, meeting in met:
            step.leave(meeting)


def _require_equal(step: Transfer, theirs: int, operation: Operation, ranks: Sequence[int]) -> None:
    if theirs != step.volume:
        does, done = ("sends", "expected") if step.kind == "recv" else ("expects", "sent")
        raise torch.distributed.DistBackendError(
            f"NCCL error, invalid usage in {describe(operation)}: rank {ranks[step.root or 0]} "
            f"{does} {theirs} bytes where {step.volume} are {done}. Real devices would hang, or go "
            "on with wrong data"
        )


class DryCommunicator(NcclCommunicator):
    """Its `board` is only a name."""

    transport = DryTransport
    _transport: DryTransport

    def _connect(self, operation: Operation) -> DryTransport:
        name = uuid.uuid5(uuid.NAMESPACE_OID, f"{self._board}{self._name}").hex
        transport = self.transport(name, self.rank, self.ranks, self.device)
        own = self.ranks[self.rank], str(self.device).encode(), identify(self.device).encode()
        cards = list(_CARD.iter_unpack(transport.share("join", _CARD.pack(*own), operation)))
        refuse_shared_devices(NCCL, ((r, name.decode(), which) for r, name, which in cards))
        return transport

    def _wishes(
        self, name: str, color: int, key: int, operation: Operation
    ) -> dict[int, list[int]]:
        data = self._transport.share(name.rpartition("/")[2], _WISH.pack(color, key), operation)
        return dict(enumerate(map(list, _WISH.iter_unpack(data))))

    @staticmethod
    def new_address() -> str:
        if not meetings.folder:
            raise NcclRefusal("only the ranks of a dry run can use NCCL")
        return os.urandom(16).hex()

    @classmethod
    def join(
        cls, address: str, rank: int, ranks: Sequence[int], operation: Operation
    ) -> NcclCommunicator:
        return cls(address, "", rank, ranks, operation)


def install() -> None:
    communicators.kind, nccl.describe = DryCommunicator, transfers.describe
