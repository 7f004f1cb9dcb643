"""Creating sharded tensors: which rank gets which elements."""

import io

import torch
from torch.distributed._shard import _shard_tensor, sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec

from rankwise import MultiProcContinuousTest, parametrize
from suites.sharded_tensor import reference
from suites.sharded_tensor.reference import Block


class TestLayout(MultiProcContinuousTest):
    @parametrize(
        "rows, lengths",
        [(8, [2, 2, 2, 2]), (10, [3, 3, 3, 1]), (9, [3, 3, 3, 0]), (1, [1, 0, 0, 0])],
        ids=["even", "short_last", "empty_last", "one_row"],
    )
    def test_rows_over_four_ranks(self, rows, lengths):
        whole = reference.numbered(self, rows, 5)
        tensor = reference.distribute(whole, reference.chunk_spec(self, 0))
        self.assertEqual(tensor.local_tensor().shape, (lengths[self.rank], 5))
        reference.check(self, tensor, whole, reference.chunks(whole, 0))

    @parametrize("dim", [0, 1, 2, -2])
    def test_each_dimension_of_a_cube(self, dim):
        whole, owners = reference.numbered(self, 4, 7, 9), [3, 0, 2, 1]
        tensor = reference.distribute(whole, reference.chunk_spec(self, dim, owners))
        reference.check(self, tensor, whole, reference.chunks(whole, dim, owners))

    def test_blocks_of_different_sizes(self):
        whole = reference.numbered(self, 5, 6)
        blocks = [
            Block(2, [0, 0], [1, 6]),
            Block(0, [1, 0], [4, 1]),
            Block(3, [1, 1], [3, 5]),
            Block(1, [4, 1], [1, 5]),
        ]
        tensor = reference.distribute(whole, reference.enumerable_spec(self, blocks))
        reference.check(self, tensor, whole, blocks)

    @parametrize("factory", ["zeros", "ones"])
    @parametrize("dtype", [torch.bfloat16, torch.int64], ids=["bfloat16", "int64"])
    def test_constant_factories(self, factory, dtype):
        tensor = getattr(sharded_tensor, factory)(reference.chunk_spec(self, 1), 3, 9, dtype=dtype)
        whole = getattr(torch, factory)(3, 9, dtype=dtype, device=self.device)
        reference.check(self, tensor, whole, reference.chunks(whole, 1))

    def test_full(self):
        tensor = sharded_tensor.full(reference.chunk_spec(self, 0), (10, 2), -2.5)
        whole = torch.full((10, 2), -2.5, device=self.device)
        reference.check(self, tensor, whole, reference.chunks(whole, 0))

    @parametrize("dim, source", [(0, 0), (1, 3)], ids=["rows_from_0", "columns_from_3"])
    def test_scatter_takes_only_the_source_ranks_values(self, dim, source):
        whole, owners = reference.numbered(self, 9, 10), [1, 0, 3, 2]
        offered = whole if self.rank == source else -whole
        tensor = _shard_tensor(offered, reference.chunk_spec(self, dim, owners), src_rank=source)
        reference.check(self, tensor, whole, reference.chunks(whole, dim, owners))

    def test_a_chunk_spec_is_inferred_from_local_shards(self):
        whole, owners = reference.numbered(self, 3, 8), [2, 3, 1, 0]
        blocks = reference.chunks(whole, 1, owners)
        mine = reference.local_shards(self, whole, blocks)
        tensor = sharded_tensor.init_from_local_shards(mine, 3, 8)
        assert isinstance(tensor.sharding_spec(), ChunkShardingSpec)
        self.assertEqual(tensor.sharding_spec(), reference.chunk_spec(self, 1, owners))
        reference.check(self, tensor, whole, blocks)

    def test_ranks_without_local_shards_learn_the_metadata(self):
        whole = reference.numbered(self, 4, 6)
        blocks = reference.quadrants(whole, [1, 1, 3, 3])
        mine = reference.local_shards(self, whole, blocks)
        reference.check(self, sharded_tensor.init_from_local_shards(mine, 4, 6), whole, blocks)

    def test_pickling_keeps_shards_and_metadata(self):
        whole, buffer = reference.numbered(self, 9, 2), io.BytesIO()
        torch.save(reference.distribute(whole, reference.chunk_spec(self, 0)), buffer)
        buffer.seek(0)
        loaded = torch.load(buffer, weights_only=False)
        reference.check(self, loaded, whole, reference.chunks(whole, 0))

    def test_assertions_see_values_and_placements(self):
        whole = reference.numbered(self, 8, 4)
        rows = reference.chunk_spec(self, 0)
        tensor = reference.distribute(whole, rows)
        self.assertEqual(tensor, whole, exact_device=True)
        self.assertEqual(tensor, reference.distribute(whole, rows), exact_device=True)
        self.assertNotEqual(tensor, whole + 1)
        self.assertNotEqual(tensor, reference.distribute(whole + 1, rows))
        self.assertNotEqual(tensor, reference.distribute(whole, reference.chunk_spec(self, 1)))
