"""Maps every member's allocation into every other member, or fails on all of them."""

import contextlib
import json
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from rankwise._backends.symmetric import awaiting, habits, native
from rankwise._backends.symmetric.native import AllocationOffer, Refusal
from rankwise._events.waits import Group, Operation
from rankwise._launch.nodes import place

ACROSS_NODES = (
    "its ranks are on several nodes, and symmetric memory works within one: "
    "use a group of one node's ranks"
)
_FIRST_NAP, _LONGEST_NAP = 0.0002, 0.02  # seconds between looks at the store

_storeless_meetings: Counter[str] = Counter()


@dataclass(frozen=True)
class _Card:
    """What a member tells the others."""

    buffer_bytes: int
    pad_bytes: int
    inherited: bool
    machine: str
    node: int
    path: str
    inode: int
    device: str  # which accelerator, if no other member may be on it


def meet(handle: int, group_name: str, offer: AllocationOffer) -> None:
    process_group = distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
    ranks = dist.get_process_group_ranks(process_group)
    # torch gives a group on MPI no store.
    on_mpi = dist.get_backend(process_group) == "mpi"
    with (_by_collectives if on_mpi else _by_store)(process_group, ranks) as (name, share):
        cards = [_Card(**card) for card in share(asdict(_card(offer)))]
        complaint = _mismatch(cards, ranks) or _map(handle, name, cards, ranks)
        # This round also keeps each owner's descriptor open until every peer has used it.
        complaint = next(filter(None, share(complaint)), "")
    if complaint:
        raise Refusal(f"rendezvous in group {group_name} failed: {complaint}")


def _card(offer: AllocationOffer) -> _Card:
    return _Card(
        offer.buffer_bytes,
        offer.pad_bytes,
        inherited=offer.pid != os.getpid(),
        machine=Path("/proc/sys/kernel/random/boot_id").read_text(),
        node=place.node(),
        path=f"/proc/{os.readlink('/proc/self')}/fd/{offer.fd}",
        inode=os.fstat(offer.fd).st_ino,
        device=habits.of(offer.device).exclusive_name(torch.device(offer.device.decode())),
    )


def _mismatch(cards: Sequence[_Card], ranks: Sequence[int]) -> str:
    if any(card.inherited for card in cards):
        return (
            "the tensor was allocated before the ranks were forked, so they all have the same one. "
            "Allocate it in the test, not at import."
        )
    if len({card.machine for card in cards}) > 1:
        return "its ranks are on several machines, and CPU symmetric memory works within one"
    if len({card.node for card in cards}) > 1:
        return ACROSS_NODES
    devices = [card.device for card in cards if card.device]
    allowed = os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") == "1"
    if len(set(devices)) < len(devices) and not allowed:
        return "detected allocations from overlapping devices. Give each rank a device of its own"
    for what, field in (("tensors", "buffer_bytes"), ("signal pads", "pad_bytes")):
        sizes = [getattr(card, field) for card in cards]
        if len(set(sizes)) > 1:
            each = (f"{size} bytes on rank {rank}" for rank, size in zip(ranks, sizes, strict=True))
            return f"the {what} must have the same size on every rank, but have {', '.join(each)}"
    return ""


def _map(handle: int, name: str, cards: Sequence[_Card], ranks: Sequence[int]) -> str:
    own = dist.get_rank()
    for rank, card in zip(ranks, cards, strict=True):
        try:
            with _opened(card) if rank != own else contextlib.nullcontext(-1) as fd:
                if error := native.calls().rankwise_admit(handle, name.encode(), rank, fd):
                    raise OSError(error, os.strerror(error))
        except OSError as error:
            return f"rank {own} cannot map the memory of rank {rank}: {error}"
    return ""


@contextlib.contextmanager
def _opened(card: _Card) -> Iterator[int]:
    # In another PID namespace the path would be a stranger's, so look before opening it.
    if os.stat(card.path).st_ino != card.inode:
        raise OSError("the ranks do not see each other's processes in /proc")
    with open(card.path, "r+b", buffering=0) as file:
        yield file.fileno()


@contextlib.contextmanager
def _by_collectives(process_group: Any, ranks: Sequence[int]) -> Iterator[tuple[str, Any]]:
    def share(value: object) -> list[Any]:
        values = [None] * len(ranks)
        dist.all_gather_object(values, value, process_group)
        return values

    _storeless_meetings[process_group.group_name] += 1
    yield _name(process_group, _storeless_meetings[process_group.group_name]), share


@contextlib.contextmanager
def _by_store(process_group: Any, ranks: Sequence[int]) -> Iterator[tuple[str, Any]]:
    """Yields a name for the allocation, and a function that gathers a value from every member."""
    store, own = distributed_c10d._get_process_group_store(process_group), dist.get_rank()
    # Counted in the store: a new group can have the name, and the store, of a destroyed one.
    number = store.add(f"rankwise/symmetric/count/{own}", 1)
    name, timeout = _name(process_group, number), _timeout(process_group, store)
    rounds = ["cards", "complaints"]

    def key(round: str, rank: int) -> str:
        return f"rankwise/symmetric/{number}/{round}/{rank}"

    def await_all(round: str) -> list[str]:
        keys, nap = [key(round, rank) for rank in ranks], _FIRST_NAP

        # A store's own wait would sleep for longer, and lock other threads out of a TCPStore.
        def attempt() -> bool:
            nonlocal nap
            if store.check(keys):
                return True
            time.sleep(nap)
            nap = min(nap * 1.5, _LONGEST_NAP)
            return False

        if not until(attempt):
            late = ", ".join(f"rank {r}" for r in ranks if not store.check([key(round, r)]))
            complaint = f"rank {own} timed out after {timeout:g} s, waiting for {late}"
            for unplayed in (*rounds, "left"):  # so that a latecomer fails too, and at once
                store.set(key(unplayed, own), json.dumps(complaint))
            raise Refusal(f"rendezvous in group {process_group.group_name} failed: {complaint}")
        return keys

    def share(value: object) -> list[Any]:
        round = rounds.pop(0)
        store.set(key(round, own), json.dumps(value))
        return [json.loads(store.get(each)) for each in await_all(round)]

    operation = Operation("join", "rendezvous", Group(name, tuple(ranks)), -1, timeout=timeout)
    with awaiting.visibly(operation) as until:
        yield name, share
        store.set(key("left", own), "")
        if own == 0:  # it may be serving the store, and about to destroy it
            await_all("left")


def _name(process_group: Any, number: int) -> str:
    return f"{process_group.group_name}, allocation {number}"


def _timeout(process_group: Any, store: Any) -> float:
    with contextlib.suppress(AttributeError, IndexError, RuntimeError):
        backend = process_group._get_backend(process_group._device_types[0])
        return float(backend.options._timeout.total_seconds())
    return float(store.timeout.total_seconds())
