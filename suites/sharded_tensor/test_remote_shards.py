"""With RPC up, every rank reads every other rank's shards.

No test ends with a barrier. A rank that is done returns at once, and it is the harness's teardown
that keeps it alive for its readers; otherwise they would see TensorPipe's ``eof``.
"""

import time

import pytest
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharded_tensor import (
    ShardedTensor,
    ShardedTensorMetadata,
    TensorProperties,
)

from rankwise import MultiProcessTestCase, with_comms
from suites.sharded_tensor import reference
from suites.sharded_tensor.reference import Block


def check_everywhere(case, tensor, whole, blocks):
    reference.check(case, tensor, whole, blocks)
    reference.check_remote(case, tensor, whole, blocks)


@with_comms(rpc=True)
class TestChunked(MultiProcessTestCase):
    def check_chunked(self, size, dim, owners, group=None):
        whole = reference.numbered(self, *size)
        spec = reference.chunk_spec(self, dim, owners)
        tensor = reference.distribute(whole, spec, group=group, init_rrefs=True)
        check_everywhere(self, tensor, whole, reference.chunks(whole, dim, owners))

    def test_complete_world_size(self):
        self.check_chunked((10, 6), 0, [0, 1, 2, 3])
        self.check_chunked((3, 8), -1, [2, 0, 3, 1])

    def test_partial_world_size(self):
        self.check_chunked((10, 6), 0, [2, 3])

    def test_multiple_local_shards(self):
        self.check_chunked((16, 3), 0, [0, 1, 2, 3, 3, 2, 1, 0])

    def test_new_group(self):
        self.check_chunked((10, 6), 0, [3, 1], reference.subgroup(self, [1, 2, 3]))

    def test_empty_shard(self):
        self.check_chunked((9, 2), 0, [0, 1, 2, 3])


@with_comms(rpc=True)
class TestEnumerable(MultiProcessTestCase):
    def setUpRank(self):
        self.whole = reference.numbered(self, 8, 6)

    def check_enumerable(self, blocks, group=None):
        spec = reference.enumerable_spec(self, blocks)
        tensor = reference.distribute(self.whole, spec, group=group, init_rrefs=True)
        check_everywhere(self, tensor, self.whole, blocks)

    def test_grid_sharding(self):
        self.check_enumerable(reference.quadrants(self.whole))

    def test_multiple_local_shards(self):
        self.check_enumerable(reference.quadrants(self.whole, [0, 1, 1, 0]))

    def test_new_group(self):
        blocks = [Block(1, [0, 0], [8, 2]), Block(3, [0, 2], [8, 4])]
        self.check_enumerable(blocks, reference.subgroup(self, [1, 2, 3]))

    def test_partial_world_size(self):
        self.check_enumerable([Block(0, [0, 0], [5, 6]), Block(2, [5, 0], [3, 6])])

    def test_placement_by_rpc_name(self):
        blocks = reference.quadrants(self.whole, [3, 2, 0, 1])
        self.check_enumerable([block._replace(by_name=True) for block in blocks])

    def test_unknown_rpc_name(self):
        spec = reference.enumerable_spec(self, [Block(7, [0, 0], [8, 6], by_name=True)])
        with pytest.raises(ValueError, match="Invalid worker name: worker7"):
            sharded_tensor.empty(spec, 8, 6)


@with_comms(rpc=True)
class TestInitFromLocal(MultiProcessTestCase):
    def setUpRank(self):
        self.whole = reference.numbered(self, 10, 6)

    def test_local_tensor(self):
        owners = [1, 3, 0, 2]
        blocks = reference.chunks(self.whole, 0, owners)
        (mine,) = reference.local_shards(self, self.whole, blocks)
        tensor = ShardedTensor._init_from_local_tensor(
            mine.tensor, reference.chunk_spec(self, 0, owners), [10, 6], init_rrefs=True
        )
        check_everywhere(self, tensor, self.whole, blocks)

    def test_local_shards(self):
        blocks = reference.quadrants(self.whole, [2, 0, 3, 1])
        mine = reference.local_shards(self, self.whole, blocks)
        tensor = sharded_tensor.init_from_local_shards(mine, 10, 6, init_rrefs=True)
        check_everywhere(self, tensor, self.whole, blocks)

    def test_local_shards_and_global_metadata(self):
        blocks = reference.quadrants(self.whole, [3, 1, 0, 2])
        metadata = ShardedTensorMetadata(
            [block.metadata(self) for block in blocks],
            self.whole.shape,
            TensorProperties(dtype=self.whole.dtype),
        )
        tensor = ShardedTensor._init_from_local_shards_and_global_metadata(
            reference.local_shards(self, self.whole, blocks), metadata, init_rrefs=True
        )
        check_everywhere(self, tensor, self.whole, blocks)


@with_comms(rpc=True)
class TestReading(MultiProcessTestCase):
    def setUpRank(self):
        self.whole = reference.numbered(self, 8, 3)
        self.blocks = reference.chunks(self.whole, 0)

    def publish(self):
        return reference.distribute(self.whole, reference.chunk_spec(self, 0), init_rrefs=True)

    def test_shards_outlive_their_owners_test_bodies(self):
        tensor = self.publish()
        if self.rank != 2:
            (self.shared_dir / f"done{self.rank}").touch()
            return
        for peer in (0, 1, 3):
            assert reference.wait_for(self.shared_dir / f"done{peer}")
        time.sleep(0.5)  # Long enough for the peers to exit, if anything let them.
        reference.check_remote(self, tensor, self.whole, self.blocks)

    def test_copy_through_host_memory(self):
        peer = (self.rank + 1) % self.world_size
        (rref,) = self.publish().remote_shards()[peer]
        block = self.blocks[peer]
        self.assertEqual(
            reference.fetch_through_host(rref),
            (peer, block.metadata(self), block.of(self.whole).cpu()),
            exact_device=True,
        )
