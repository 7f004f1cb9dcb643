"""The unsharded truth that the tests compare with, and the checks that do the comparing.

Expected layouts are worked out here from plain tensors, never by the code under test.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import rpc
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor, ShardMetadata
from torch.distributed._shard.sharding_spec import (
    ChunkShardingSpec,
    EnumerableShardingSpec,
    ShardingSpec,
)

from rankwise import MultiProcContinuousTest, MultiProcessTestCase

Case = MultiProcessTestCase | MultiProcContinuousTest

ALL_RANKS = (0, 1, 2, 3)


class Block(NamedTuple):
    """One shard: who owns it, and which box of the whole tensor it is."""

    owner: int
    offsets: list[int]
    sizes: list[int]
    by_name: bool = False

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        sides = zip(self.offsets, self.sizes, strict=True)
        return whole[tuple(slice(start, start + size) for start, size in sides)]

    def metadata(self, case: Case) -> ShardMetadata:
        where = placement(case, self.owner, by_name=self.by_name)
        return ShardMetadata(list(self.offsets), list(self.sizes), where)


def numbered(case: Case, *size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """1, 2, 3...: no two elements are alike and none is zero, so a misplaced one shows."""
    return torch.arange(1, math.prod(size) + 1).reshape(size).to(case.device, dtype)


def placement(case: Case, rank: int, *, by_name: bool = False) -> str:
    device = "cpu" if case.device.type == "cpu" else f"{case.device.type}:{rank}"
    return f"worker{rank}/{device}" if by_name else f"rank:{rank}/{device}"


def chunks(whole: torch.Tensor, dim: int, owners: Sequence[int] = ALL_RANKS) -> list[Block]:
    """The blocks of ``torch.chunk``, then an empty one for each owner that it leaves out."""
    lengths = [piece.size(dim) for piece in whole.chunk(len(owners), dim)]
    blocks = []
    for index, owner in enumerate(owners):
        offsets, sizes = [0] * whole.dim(), list(whole.shape)
        offsets[dim] = index * lengths[0]
        sizes[dim] = lengths[index] if index < len(lengths) else 0
        blocks.append(Block(owner, offsets, sizes))
    return blocks


def quadrants(whole: torch.Tensor, owners: Sequence[int] = ALL_RANKS) -> list[Block]:
    rows, columns = (side // 2 for side in whole.shape)
    corners = [[0, 0], [0, columns], [rows, 0], [rows, columns]]
    return [Block(rank, at, [rows, columns]) for rank, at in zip(owners, corners, strict=True)]


def chunk_spec(case: Case, dim: int, owners: Sequence[int] = ALL_RANKS) -> ChunkShardingSpec:
    return ChunkShardingSpec(dim, [placement(case, owner) for owner in owners])


def enumerable_spec(case: Case, blocks: Sequence[Block]) -> EnumerableShardingSpec:
    return EnumerableShardingSpec([block.metadata(case) for block in blocks])


def local_shards(case: Case, whole: torch.Tensor, blocks: Sequence[Block]) -> list[Shard]:
    return [
        Shard(block.of(whole).clone(memory_format=torch.contiguous_format), block.metadata(case))
        for block in blocks
        if block.owner == case.rank
    ]


def distribute(
    whole: torch.Tensor,
    spec: ShardingSpec,
    *,
    group: dist.ProcessGroup | None = None,
    init_rrefs: bool = False,
) -> ShardedTensor:
    """A ShardedTensor with the values of ``whole``, which every rank already has."""
    tensor = sharded_tensor.empty(
        spec, whole.shape, dtype=whole.dtype, process_group=group, init_rrefs=init_rrefs
    )
    for shard in tensor.local_shards():
        box = Block(dist.get_rank(), shard.metadata.shard_offsets, shard.metadata.shard_sizes)
        shard.tensor.copy_(box.of(whole))
    if init_rrefs:
        dist.barrier()  # Peers have had RRefs to these shards since before they were filled.
    return tensor


def subgroup(case: Case, ranks: Sequence[int]) -> dist.ProcessGroup:
    """A new group that lasts until the end of the test. Every rank must call this."""
    group: dist.ProcessGroup = dist.new_group(list(ranks))
    if case.rank in ranks:
        case.addCleanup(dist.destroy_process_group, group)
    dist.barrier()  # A quick member must not destroy the group while a slow one is connecting.
    return group


def check(case: Case, tensor: ShardedTensor, whole: torch.Tensor, blocks: Sequence[Block]) -> None:
    """Check the global metadata, and that this rank holds exactly its blocks of ``whole``."""
    metadata = tensor.metadata()
    case.assertEqual(metadata.size, whole.shape)
    case.assertEqual(metadata.tensor_properties.dtype, whole.dtype)
    case.assertEqual(
        sorted(metadata.shards_metadata, key=lambda shard: shard.shard_offsets),
        [block.metadata(case) for block in sorted(blocks, key=lambda block: block.offsets)],
    )
    case.assertEqual(
        tensor.local_shards(), local_shards(case, whole, blocks), rtol=0, atol=0, exact_device=True
    )


def check_remote(
    case: Case, tensor: ShardedTensor, whole: torch.Tensor, blocks: Sequence[Block]
) -> None:
    """Fetch every shard that another rank owns, and check it against ``whole``."""
    expected: dict[int, list[Fetched]] = {}
    for block in blocks:
        if block.owner != case.rank:
            shard = Fetched(block.owner, block.metadata(case), block.of(whole).cpu())
            expected.setdefault(block.owner, []).append(shard)
    fetched = {
        owner: [fetch(case, rref) for rref in rrefs]
        for owner, rrefs in tensor.remote_shards().items()
    }
    case.assertEqual(fetched, expected, rtol=0, atol=0)


class Fetched(NamedTuple):
    owner: int
    metadata: ShardMetadata
    tensor: torch.Tensor


def fetch(case: Case, rref: rpc.RRef[Shard]) -> Fetched:
    if case.device.type != "cpu":
        return fetch_through_host(rref)
    shard = rref.to_here()
    return Fetched(rref.owner().id, shard.metadata, shard.tensor)


def fetch_through_host(rref: rpc.RRef[Shard]) -> Fetched:
    """TensorPipe carries CUDA tensors only with device maps, and XPU tensors not at all."""
    fetched: Fetched = rpc.remote(rref.owner(), _copy_to_host, args=(rref,)).to_here()
    return fetched


def _copy_to_host(rref: rpc.RRef[Shard]) -> Fetched:
    shard = rref.local_value()
    return Fetched(rpc.get_worker_info().id, shard.metadata, shard.tensor.cpu())


def wait_for(path: Path, seconds: float = 20) -> bool:
    """Whether another rank creates ``path`` in time. Orders ranks without a collective."""
    deadline = time.monotonic() + seconds
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.005)
    return path.exists()
