"""Lookups in a sharded table give what the whole table gives. Each rank has its own indices."""

import pytest
import torch
from torch.distributed._shard import shard_parameter
from torch.nn import functional

from rankwise import MultiProcContinuousTest, parametrize
from suites.sharded_tensor import reference

ROWS, COLUMNS = 14, 10  # Neither divides by four.
OWNERS = [2, 0, 3, 1]

both_ways = parametrize("dim", [0, 1], ids=["row_wise", "column_wise"])


def indices(case, *size):
    """Different on every rank, and spread over every rank's rows."""
    steps = reference.numbered(case, *size, dtype=torch.int64)
    return (steps * 5 + case.rank * 3) % ROWS


def table(case):
    # From a generator on the host, so that it is the same whatever the rank and device.
    values = torch.randn(ROWS, COLUMNS, generator=torch.Generator().manual_seed(0))
    return values.to(case.device)


def check_lookup(case, lookup, dim, ids, **options):
    whole = table(case)
    weight = reference.distribute(whole, reference.chunk_spec(case, dim, OWNERS))
    expected = lookup(ids, whole, **options)
    case.assertEqual(lookup(ids, weight, **options), expected, exact_device=True)


class TestEmbedding(MultiProcContinuousTest):
    @both_ways
    @parametrize("size", [(14,), (3, 5), (2, 3, 4)], ids=["1d", "2d", "3d"])
    def test_lookup(self, dim, size):
        check_lookup(self, functional.embedding, dim, indices(self, *size))

    @both_ways
    def test_max_norm_rescales_the_rows_that_any_rank_used(self, dim):
        whole = table(self)
        weight = reference.distribute(whole, reference.chunk_spec(self, dim, OWNERS))
        everyones = torch.tensor([[0, 5], [5, 9], [13, 2], [7, 12]], device=self.device)
        expected = functional.embedding(everyones, whole, max_norm=1.0)  # Rescales in place.
        actual = functional.embedding(everyones[self.rank], weight, max_norm=1.0)
        self.assertEqual(actual, expected[self.rank])
        self.assertEqual(weight, whole)

    @both_ways
    def test_module_with_a_sharded_parameter(self, dim):
        whole, ids = table(self), indices(self, 4, 4)
        module = torch.nn.Embedding.from_pretrained(whole.clone(), freeze=False)
        shard_parameter(module, "weight", reference.chunk_spec(self, dim, OWNERS))
        reference.check(self, module.weight, whole, reference.chunks(whole, dim, OWNERS))
        self.assertEqual(module(ids), whole[ids])

    def test_index_past_the_last_row(self):
        weight = reference.distribute(table(self), reference.chunk_spec(self, 0))
        with pytest.raises(ValueError, match="Index out of range"):
            functional.embedding(torch.tensor([ROWS], device=self.device), weight)


class TestEmbeddingBag(MultiProcContinuousTest):
    @both_ways
    @parametrize("mode", ["sum", "mean", "max"])
    def test_bags_of_one_length(self, dim, mode):
        check_lookup(self, functional.embedding_bag, dim, indices(self, 5, 3), mode=mode)

    @both_ways
    @parametrize("mode", ["sum", "mean", "max"])
    def test_bags_cut_by_offsets(self, dim, mode):
        offsets = torch.tensor([0, 1 + self.rank, 9], device=self.device)
        ids = indices(self, 14)
        check_lookup(self, functional.embedding_bag, dim, ids, offsets=offsets, mode=mode)

    @both_ways
    def test_last_offset_included(self, dim):
        offsets = torch.tensor([0, 2 + self.rank, 14], device=self.device)
        options = {"offsets": offsets, "include_last_offset": True, "mode": "sum"}
        check_lookup(self, functional.embedding_bag, dim, indices(self, 14), **options)

    @both_ways
    def test_per_sample_weights(self, dim):
        scale = reference.numbered(self, 5, 3) / 8 - self.rank
        ids = indices(self, 5, 3)
        check_lookup(self, functional.embedding_bag, dim, ids, mode="sum", per_sample_weights=scale)

    @both_ways
    def test_the_padding_row_is_left_out_of_the_mean(self, dim):
        ids = indices(self, 5, 3)
        assert (ids == 6).any()
        check_lookup(self, functional.embedding_bag, dim, ids, mode="mean", padding_idx=6)
