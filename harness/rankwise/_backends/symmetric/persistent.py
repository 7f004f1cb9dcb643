"""Keeps the persistent allocations of one test from reaching the next.

torch remembers an `alloc_id` for good: its size, its contents, its signals and whether its tensor
is alive. It cannot be made to forget one. So once an id is retired here, its next use is given to
torch under a spare id.
"""

import gc
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch.multiprocessing.reductions import StorageWeakRef


@dataclass(frozen=True)
class _Allocation:
    torch_id: int
    storage: StorageWeakRef
    free: Callable[[], None]


_in_use: dict[int, _Allocation] = {}
_retired: set[int] = set()
_spare_ids = itertools.count(2**64 - 2**32)


def allocate(
    alloc_id: int, create: Callable[[int], torch.Tensor], free: Callable[[int], None]
) -> torch.Tensor:
    """`create` takes the id for torch. `free` takes an address that nothing can reach any more."""
    if alloc_id in _in_use:
        torch_id = _in_use[alloc_id].torch_id
    else:
        torch_id = next(_spare_ids) if alloc_id in _retired else alloc_id
    try:
        tensor = create(torch_id)
    except RuntimeError as error:
        error.args = (str(error).replace(str(torch_id), str(alloc_id)),)
        raise
    storage = tensor.untyped_storage()
    address = storage.data_ptr()
    _in_use[alloc_id] = _Allocation(torch_id, StorageWeakRef(storage), lambda: free(address))
    return tensor


def alive() -> list[int]:
    """The ids whose tensors can still be reached."""
    if not _in_use:
        return []
    if not all(use.storage.expired() for use in _in_use.values()):
        gc.collect()  # a caught exception often holds the test's variables in a cycle
    return sorted(alloc_id for alloc_id, use in _in_use.items() if not use.storage.expired())


def retire(spared: Collection[int]) -> None:
    """Make every id but the `spared` ones as good as new. A tensor that is alive stays valid."""
    for alloc_id in _in_use.keys() - set(spared):
        use = _in_use.pop(alloc_id)
        _retired.add(alloc_id)
        if use.storage.expired():
            use.free()
