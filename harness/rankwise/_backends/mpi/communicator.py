"""One MPI communicator, and each kind of operation on it. Ranks here are the communicator's own."""

import itertools
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
from mpi4py import MPI

from rankwise._backends.mpi import agreement, buffers, entries
from rankwise._backends.mpi.agreement import Intent
from rankwise._backends.mpi.buffers import Reduction, empty, nbytes, pack, ragged, raw, unpack
from rankwise._backends.mpi.engine import MPIWork, Steps, explain
from rankwise._events.waits import Group, Operation
from rankwise._oplog import operation_log

__tracebackhide__ = True

Tensors = Sequence[torch.Tensor]
Parts = Sequence[Tensors]  # the tensors for, or from, each rank

_DESTROY = "destroy_process_group"
_epochs: defaultdict[Group, Iterator[int]] = defaultdict(itertools.count)
_LEAST_TAG_LIMIT = 32767  # what every MPI allows


def _join(parts: Parts) -> list[torch.Tensor]:
    return list(itertools.chain.from_iterable(parts))


class Communicator:
    def __init__(self, group: Group, timeout: timedelta) -> None:
        # Create_group involves the members alone, and they are all that torch lets call it.
        world = MPI.COMM_WORLD.Get_group()
        members = world.Incl(group.ranks)
        tag = zlib.crc32(repr(group).encode()) % _LEAST_TAG_LIMIT
        try:
            self._comm = MPI.COMM_WORLD.Create_group(members, tag)
        except MPI.Exception as error:
            raise explain(error, "the creation of a process group") from None
        finally:
            members.Free()
            world.Free()
        self.rank, self.size, self.timeout = self._comm.rank, self._comm.size, timeout
        self._group_log = operation_log.GroupLog(group, "mpi", next(_epochs[group]))
        self._lane: deque[MPIWork] = deque()
        self._sent = [0] * self.size
        self._received = 0
        self._posted: dict[MPIWork, MPI.Request] = {}
        self._closed = False

    def _admit(self, tensors: Tensors, peer: int | None) -> None:
        if self._closed:
            raise RuntimeError("this process group has been destroyed")
        if peer is not None and not 0 <= peer < self.size:
            raise ValueError(f"there is no rank {peer} in a group of {self.size}")
        buffers.admit(tensors)

    def _collective(
        self,
        name: str,
        options: Any,
        sends: Parts,
        recvs: Parts,
        transfer: Callable[[], Steps],
        root: int | None = None,
        reduction: Reduction | None = None,
    ) -> MPIWork:
        inputs, outputs = entries.distinct(sends), entries.distinct(recvs)
        self._admit([*inputs, *outputs], root)
        group = self._group_log.group
        peer = None if root is None else group.ranks[root]
        call = name if root is None else f"{name} (root {peer})"
        intent = Intent(call, [*map(nbytes, sends)], [*map(nbytes, recvs)], str(reduction or ""))
        timeout = getattr(options, "timeout", options)
        if not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
            timeout = self.timeout

        def steps(work: MPIWork) -> Steps:
            intents = yield from agreement.exchange(self._comm, intent)
            if not agreement.are_in_one_call(intents):
                work.obstacle = "its ranks are in different collectives"
            while work.obstacle:  # a deadlock, for the supervisor or a timeout to report
                yield None
            agreement.check(intents, group)
            yield from transfer()

        details = {"peer": peer, "reduction": reduction.name if reduction else ""}
        operation = entries.collective(self._group_log, name, sends, recvs, timeout, **details)
        return MPIWork(operation, steps, outputs or inputs, self._lane)

    def _only(self, rank: int, tensors: Tensors) -> Parts:
        return [tensors if peer == rank else () for peer in range(self.size)]

    def _at_root(self, root: int, parts: Parts) -> Parts:
        return parts if self.rank == root else [()] * self.size

    def barrier(self, options: Any) -> MPIWork:
        def transfer() -> Steps:
            yield self._comm.Ibarrier()

        nothing = [()] * self.size
        return self._collective("barrier", options, nothing, nothing, transfer)

    def broadcast(self, tensors: Tensors, root: int, options: Any) -> MPIWork:
        def transfer() -> Steps:
            data = pack(tensors) if self.rank == root else empty(nbytes(tensors))
            yield self._comm.Ibcast(raw(data), root)
            if self.rank != root:
                unpack(data, tensors)

        sends, recvs = self._at_root(root, [tensors] * self.size), self._only(root, tensors)
        return self._collective("broadcast", options, sends, recvs, transfer, root)

    def all_reduce(self, tensors: Tensors, op: Any, options: Any) -> MPIWork:
        how = Reduction.of(op, tensors)

        def transfer() -> Steps:
            flat = how.operand(tensors)
            yield self._comm.Iallreduce(MPI.IN_PLACE, how.typed(flat), how.op)
            how.deliver(flat, tensors, self.size)

        parts = [tensors] * self.size
        return self._collective("all_reduce", options, parts, parts, transfer, reduction=how)

    def reduce(self, tensors: Tensors, root: int, op: Any, options: Any) -> MPIWork:
        how = Reduction.of(op, tensors)

        def transfer() -> Steps:
            flat = how.operand(tensors)
            total = torch.empty_like(flat)
            yield self._comm.Ireduce(how.typed(flat), how.typed(total), how.op, root)
            if self.rank == root:
                how.deliver(total, tensors, self.size)

        sends, recvs = self._only(root, tensors), self._at_root(root, [tensors] * self.size)
        return self._collective("reduce", options, sends, recvs, transfer, root, how)

    def reduce_scatter(self, outputs: Tensors, inputs: Parts, op: Any, options: Any) -> MPIWork:
        how = Reduction.of(op, [*outputs, *_join(inputs)])

        def transfer() -> Steps:
            counts = [sum(tensor.numel() for tensor in part) for part in inputs]
            flat = how.operand(_join(inputs))
            own = empty(counts[self.rank], flat.dtype)
            yield self._comm.Ireduce_scatter(how.typed(flat), how.typed(own), counts, how.op)
            how.deliver(own, outputs, self.size)

        recvs = [outputs] * self.size
        return self._collective("reduce_scatter", options, inputs, recvs, transfer, reduction=how)

    def all_gather(self, outputs: Parts, inputs: Tensors, options: Any) -> MPIWork:
        def transfer() -> Steps:
            own, counts = pack(inputs), [*map(nbytes, outputs)]
            data = empty(sum(counts))
            yield self._comm.Iallgatherv(raw(own), ragged(data, counts))
            unpack(data, _join(outputs))

        return self._collective("all_gather", options, [inputs] * self.size, outputs, transfer)

    def gather(self, outputs: Parts, inputs: Tensors, root: int, options: Any) -> MPIWork:
        def transfer() -> Steps:
            own, counts = pack(inputs), [*map(nbytes, recvs)]
            data = empty(sum(counts))
            yield self._comm.Igatherv(raw(own), ragged(data, counts), root)
            unpack(data, _join(recvs))

        recvs = self._at_root(root, outputs)
        return self._collective("gather", options, self._only(root, inputs), recvs, transfer, root)

    def scatter(self, outputs: Tensors, inputs: Parts, root: int, options: Any) -> MPIWork:
        def transfer() -> Steps:
            data, own = pack(_join(sends)), empty(nbytes(outputs))
            yield self._comm.Iscatterv(ragged(data, [*map(nbytes, sends)]), raw(own), root)
            unpack(own, outputs)

        sends, recvs = self._at_root(root, inputs), self._only(root, outputs)
        return self._collective("scatter", options, sends, recvs, transfer, root)

    def all_to_all(self, outputs: Parts, inputs: Parts, options: Any) -> MPIWork:
        def transfer() -> Steps:
            sizes, counts = [*map(nbytes, inputs)], [*map(nbytes, outputs)]
            own, data = pack(_join(inputs)), empty(sum(counts))
            yield self._comm.Ialltoallv(ragged(own, sizes), ragged(data, counts))
            unpack(data, _join(outputs))

        return self._collective("all_to_all", options, inputs, outputs, transfer)

    def _message(
        self,
        kind: Literal["send", "recv"],
        tensors: Tensors,
        peer: int | None,
        tag: int,
        steps: Callable[[MPIWork], Steps],
    ) -> MPIWork:
        self._admit(tensors, peer)
        limit = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or _LEAST_TAG_LIMIT
        if not 0 <= tag <= limit:
            raise ValueError(f"the tag is {tag}, but this MPI's tags go from 0 to {limit}")
        partner = None if peer is None else self._group_log.group.ranks[peer]
        operation = entries.message(self._group_log, kind, tensors, partner, tag, self.timeout)
        return MPIWork(operation, steps, list(tensors))

    def send(self, tensors: Tensors, target: int, tag: int) -> MPIWork:
        def steps(_: MPIWork) -> Steps:
            data = pack(tensors)
            request = self._comm.Isend(raw(data), target, tag)
            self._sent[target] += 1
            yield request

        return self._message("send", tensors, target, tag, steps)

    def recv(self, tensors: Tensors, source: int | None, tag: int) -> MPIWork:
        def steps(work: MPIWork) -> Steps:
            data = pack(tensors)  # a shorter message leaves the rest as it was
            sender = MPI.ANY_SOURCE if source is None else source
            self._posted[work] = self._comm.Irecv(raw(data), sender, tag)
            try:
                yield self._posted[work]
            finally:
                del self._posted[work]
                self._received += 1
            if work.status.Is_cancelled():
                raise RuntimeError("the group was destroyed, and no rank had sent this message")
            unpack(data, tensors)
            if source is None:
                self._group_log.received(work.operation, work.status.Get_source())

        return self._message("recv", tensors, source, tag, steps)

    def close(self, patient: bool) -> None:
        """Take no more operations, and free the communicator once every rank has said the same."""
        if self._closed:
            return
        self._closed = True
        try:
            in_flight = list(self._lane)
            if patient and in_flight and not any(work.given_up for work in in_flight):
                in_flight[-1].finish()
        finally:
            self._group_log.close()
            for work in list(self._lane):  # nobody waits for these any more
                operation_log.unfinished.pop(id(work), None)
            operation = Operation("collective", _DESTROY, self._group_log.group)
            MPIWork(operation, self._retire, [], self._lane, silent=True)

    def _retire(self, work: MPIWork) -> Steps:
        """MPI reuses a freed communicator's id, so a message left in it would reach another."""
        mine = Intent(_DESTROY, self._sent, [0] * self.size)
        intents = yield from agreement.exchange(self._comm, mine)
        if not agreement.are_in_one_call(intents):
            return  # a peer still uses the group, and the supervisor will say so
        due, status = sum(intent.sends[self.rank] for intent in intents), MPI.Status()
        while self._received < due:
            if message := self._comm.Improbe(MPI.ANY_SOURCE, MPI.ANY_TAG, status):
                self._received += 1
                unwanted = empty(status.Get_count(MPI.BYTE))
                yield message.Irecv(raw(unwanted))
            else:
                yield None
        for request in self._posted.values():
            request.Cancel()
        self._comm.Free()
