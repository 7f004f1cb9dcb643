"""Checks that all ranks mean the same collective, before MPI gets to see it.

MPI does not check. It pairs one rank's broadcast with another's reduction, or fills half a buffer,
and reports success: a false green. So the ranks first exchange what each is about to do.
This module only refuses. `_diagnosis/checks/comparison.py` finds the rank to blame, from the logs.
"""

import struct
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import torch.distributed as dist
from mpi4py import MPI

from rankwise._events.waits import Group

_WIDTH = 48  # bytes for each piece of text


@dataclass(frozen=True)
class Intent:
    """One rank's part in a collective. `sends` and `recvs` are in bytes, for each peer."""

    call: str  # such as "broadcast (root 0)"
    sends: Sequence[int]
    recvs: Sequence[int]
    reduction: str = ""  # such as "SUM of float32"


def exchange(
    comm: MPI.Intracomm, mine: Intent
) -> Generator[MPI.Request | None, None, list[Intent]]:
    size = comm.size
    row = struct.Struct(f"{_WIDTH}s{_WIDTH}s{2 * size}q")
    own = row.pack(mine.call.encode(), mine.reduction.encode(), *mine.sends, *mine.recvs)
    rows = bytearray(row.size * size)
    yield comm.Iallgather([own, MPI.BYTE], [rows, MPI.BYTE])
    return [
        Intent(_text(call), counts[:size], counts[size:], _text(reduction))
        for call, reduction, *counts in row.iter_unpack(rows)
    ]


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode()


def are_in_one_call(intents: Sequence[Intent]) -> bool:
    return len({intent.call for intent in intents}) == 1


def check(intents: Sequence[Intent], group: Group) -> None:
    """Raise the same error on every rank if their tensors do not fit together."""
    lead = f"{intents[0].call} does not fit together"
    for rank, intent in zip(group.ranks, intents, strict=True):
        if intent.reduction != intents[0].reduction:
            raise dist.DistBackendError(
                f"{lead}: rank {rank} asks for the {intent.reduction}, "
                f"but rank {group.ranks[0]} asks for the {intents[0].reduction}"
            )
    for source, intent in enumerate(intents):
        for target, sent in enumerate(intent.sends):
            if sent != (room := intents[target].recvs[source]):
                code = " (MPI_ERR_TRUNCATE: message truncated)" if sent > room else ""
                raise dist.DistBackendError(
                    f"{lead}: rank {group.ranks[source]} sends {sent} bytes, "
                    f"but rank {group.ranks[target]} expects {room}{code}"
                )
