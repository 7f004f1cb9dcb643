"""Moving shards between ranks: gather and reshard."""

import pytest
import torch

from rankwise import MultiProcContinuousTest, parametrize
from suites.sharded_tensor import reference


class TestGather(MultiProcContinuousTest):
    def check_gather(self, whole, spec, destination, **options):
        out = torch.zeros_like(whole) if self.rank == destination else None
        reference.distribute(whole, spec).gather(destination, out, **options)
        if self.rank == destination:
            self.assertEqual(out, whole, rtol=0, atol=0)

    @parametrize("rows", [8, 10, 9], ids=["even", "short_last", "empty_last"])
    @parametrize("destination", [0, 3])
    def test_rows(self, rows, destination):
        whole = reference.numbered(self, rows, 3)
        self.check_gather(whole, reference.chunk_spec(self, 0), destination)

    def test_columns_out_of_rank_order(self):
        whole = reference.numbered(self, 3, 7)
        self.check_gather(whole, reference.chunk_spec(self, 1, [2, 0, 3, 1]), 1)

    def test_several_shards_per_rank_to_a_rank_with_none(self):
        whole = reference.numbered(self, 4, 6)
        blocks = reference.quadrants(whole, [0, 3, 3, 0])
        self.check_gather(whole, reference.enumerable_spec(self, blocks), 2)

    def test_integers_too_large_for_float32(self):
        whole = reference.numbered(self, 8, 2, dtype=torch.int64) + 2**40
        self.check_gather(whole, reference.chunk_spec(self, 0), 0, dtype=torch.int64)

    def test_the_output_is_checked_before_anything_is_sent(self):
        whole = reference.numbered(self, 8, 2)
        tensor = reference.distribute(whole, reference.chunk_spec(self, 0))
        with pytest.raises(ValueError, match="must be specified on destination rank"):
            tensor.gather(self.rank, None)
        with pytest.raises(ValueError, match=r"should be \(8, 2\)"):
            tensor.gather(self.rank, whole.t())


class TestReshard(MultiProcContinuousTest):
    def check_reshard(self, size, before, after):
        whole = reference.numbered(self, *size)
        tensor = reference.distribute(whole, reference.chunk_spec(self, *before))
        tensor = tensor.reshard(reference.chunk_spec(self, *after))
        self.assertEqual(tensor.sharding_spec(), reference.chunk_spec(self, *after))
        reference.check(self, tensor, whole, reference.chunks(whole, *after))

    def test_rows_to_columns(self):
        self.check_reshard((8, 12), (0, [0, 1, 2, 3]), (1, [0, 1, 2, 3]))

    def test_columns_to_rows_with_new_owners(self):
        self.check_reshard((8, 12), (1, [2, 0, 3, 1]), (0, [1, 2, 3, 0]))

    def test_last_dimension_of_a_cube_to_the_first(self):
        self.check_reshard((4, 3, 8), (2, [0, 1, 2, 3]), (0, [3, 2, 1, 0]))

    @parametrize("rows", [8, 10], ids=["even", "short_last"])
    def test_owners_swap_in_pairs(self, rows):
        self.check_reshard((rows, 3), (0, [0, 1, 2, 3]), (0, [1, 0, 3, 2]))

    def test_the_same_spec_moves_nothing(self):
        self.check_reshard((9, 3), (0, [3, 1, 0, 2]), (0, [3, 1, 0, 2]))

    def test_only_one_chunk_per_rank_is_supported(self):
        whole = reference.numbered(self, 8, 4)
        twice = reference.distribute(whole, reference.chunk_spec(self, 0, [0, 1, 2, 3] * 2))
        with pytest.raises(NotImplementedError, match="Only single local shard"):
            twice.reshard(reference.chunk_spec(self, 1))
        once = reference.distribute(whole, reference.chunk_spec(self, 0))
        with pytest.raises(NotImplementedError, match="Only ChunkShardingSpec"):
            once.reshard(reference.enumerable_spec(self, reference.quadrants(whole)))
