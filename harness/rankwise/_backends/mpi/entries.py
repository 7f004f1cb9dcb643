"""Enters the MPI backend's calls in the operation log."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch

from rankwise._events.waits import Kind, Operation
from rankwise._oplog import operation_log
from rankwise._oplog.operation_log import GroupLog
from rankwise._oplog.signatures import Signature, in_words, layout, share, shares

Tensors = Sequence[torch.Tensor]

_IN_PLACE = ("all_reduce", "broadcast", "reduce")


def distinct(parts: Sequence[Tensors]) -> list[torch.Tensor]:
    return list({id(tensor): tensor for part in parts for tensor in part}.values())


def collective(
    group_log: GroupLog,
    name: str,
    sends: Sequence[Tensors],
    recvs: Sequence[Tensors],
    timeout: timedelta,
    **details: Any,
) -> Operation:
    """`sends` and `recvs` have the tensors for, and from, each member."""
    reads, writes = distinct(sends), distinct(recvs)
    with torch._C.DisableTorchFunction():
        layouts = {id(tensor): layout(tensor) for tensor in (*reads, *writes)}
    sent, received = ([[layouts[id(t)] for t in part] for part in each] for each in (sends, recvs))
    own = [layouts[id(t)] for t in (writes if "scatter" in name else reads or writes)]
    even = len({share(part) for part in (*sent, *received) if part}) == 1
    checked = own if name in ("all_gather", "reduce_scatter") else layouts.values()
    signature = group_log.signature(
        "collective",
        name,
        tensors=in_words(own),
        sends=(share(own),) if name in _IN_PLACE else shares(sent),
        recvs=(share(own),) if name in _IN_PLACE else shares(received),
        shape=tuple(each.shape for each in own) if even and name != "all_to_all" else None,
        contiguous=all(each.contiguous for each in checked),
        timeout=timeout.total_seconds(),
        site=operation_log.locate(),
        **details,
    )
    if name in _IN_PLACE:
        reads, writes = [], writes or reads
    return _enter(group_log, signature, 0, reads, writes)


def message(
    group_log: GroupLog,
    kind: Kind,
    tensors: Tensors,
    peer: int | None,
    tag: int,
    timeout: timedelta,
) -> Operation:
    with torch._C.DisableTorchFunction():
        own = [layout(tensor) for tensor in tensors]
    signature = group_log.signature(
        kind,
        kind,
        peer=peer,
        tensors=in_words(own),
        sends=(share(own),),
        recvs=(share(own),),
        shape=tuple(each.shape for each in own),
        contiguous=all(each.contiguous for each in own),
        timeout=timeout.total_seconds(),
        site=operation_log.locate(),
    )
    reads, writes = (tensors, ()) if kind == "send" else ((), tensors)
    return _enter(group_log, signature, tag, reads, writes)


def _enter(
    group_log: GroupLog, signature: Signature, tag: int, reads: Tensors, writes: Tensors
) -> Operation:
    operation = group_log.issue(signature, tag)
    operation_log.accept(operation, needs_wait=signature.site.direct)
    watch = operation_log.watch if signature.site.direct else None
    if watch and (inspect := watch(signature, reads, writes)):
        operation_log.inspections[operation.serial] = inspect
    return operation
