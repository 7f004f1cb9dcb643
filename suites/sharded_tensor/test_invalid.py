"""Specs and shards that do not describe a tensor are refused, on every rank."""

import pytest
import torch
from torch.distributed._shard import _shard_tensor, sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec

from rankwise import MultiProcContinuousTest, parametrize
from suites.sharded_tensor import reference
from suites.sharded_tensor.reference import Block


class TestInvalid(MultiProcContinuousTest):
    @parametrize("dim", [2, -3])
    def test_dimension_out_of_range(self, dim):
        with pytest.raises(ValueError, match=f"Invalid sharding dim: {dim}"):
            sharded_tensor.empty(reference.chunk_spec(self, dim), 4, 4)

    def test_malformed_placement(self):
        with pytest.raises(ValueError, match="Could not parse remote_device"):
            ChunkShardingSpec(0, [f"rank:first/{self.device}"])

    def test_owner_outside_the_world(self):
        with pytest.raises(ValueError, match="Global rank 4 does not exist"):
            sharded_tensor.empty(reference.chunk_spec(self, 0, [0, 4]), 4, 4)

    def test_owner_outside_the_group(self):
        halves = [reference.subgroup(self, ranks) for ranks in ([0, 1], [2, 3])]
        stranger = (self.rank + 2) % 4
        spec = reference.chunk_spec(self, 0, [self.rank, stranger])
        with pytest.raises(ValueError, match=f"Global rank {stranger} does not exist"):
            sharded_tensor.empty(spec, 4, 4, process_group=halves[self.rank // 2])

    @parametrize(
        "second, complaint",
        [
            (Block(1, [1, 0], [3, 4]), "overlap"),
            (Block(1, [3, 0], [1, 4]), "do not cover the entire tensor"),
            (Block(1, [2, 0], [3, 4]), "exceeds tensor dim"),
            (Block(1, [2], [2]), "inconsistent ranks"),
        ],
        ids=["overlap", "gap", "overhang", "fewer_dimensions"],
    )
    def test_blocks_that_do_not_tile(self, second, complaint):
        blocks = [Block(0, [0, 0], [2, 4]), second]
        with pytest.raises(ValueError, match=complaint):
            sharded_tensor.empty(reference.enumerable_spec(self, blocks), 4, 4)

    def test_one_rank_brings_another_dtype(self):
        whole = reference.numbered(self, 4, 2, dtype=torch.int32 if self.rank == 2 else torch.float)
        mine = reference.local_shards(self, whole, reference.chunks(whole, 0))
        with pytest.raises(ValueError, match=r"dtype=torch\.int32 on rank:2"):
            sharded_tensor.init_from_local_shards(mine, 4, 2)

    def test_one_rank_brings_no_shard(self):
        whole = reference.numbered(self, 4, 2)
        mine = reference.local_shards(self, whole, reference.chunks(whole, 0)[:-1])
        with pytest.raises(ValueError, match="do not cover the entire tensor"):
            sharded_tensor.init_from_local_shards(mine, 4, 2)

    def test_one_rank_scatters_under_another_spec(self):
        spec = reference.chunk_spec(self, 1 if self.rank == 3 else 0)
        with pytest.raises(ValueError, match="does not match with sharding_spec"):
            _shard_tensor(reference.numbered(self, 4, 4), spec)

    def test_remote_shards_need_rpc(self):
        spec = reference.chunk_spec(self, 0)
        with pytest.raises(RuntimeError, match="RPC Framework needs to be initialized"):
            sharded_tensor.empty(spec, 4, 4, init_rrefs=True)
        with pytest.raises(RuntimeError, match="init_rrefs=False"):
            sharded_tensor.empty(spec, 4, 4).remote_shards()
