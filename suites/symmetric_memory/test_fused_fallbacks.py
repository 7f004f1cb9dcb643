"""torch's fallbacks for its fused matmuls, against products that one rank computes alone."""

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

from rankwise import MultiProcContinuousTest, parametrize
from suites.symmetric_memory import reference


class TestFusedFallbacks(MultiProcContinuousTest):
    @parametrize("gather_dim", [0, 1, 2])
    def test_all_gather_matmul(self, gather_dim):
        reference.check_all_gather_matmul(
            self, symm_mem._fused_all_gather_matmul_fallback, gather_dim
        )

    @parametrize("scatter_dim", [0, 1, 2])
    @parametrize("reduce_op", ["sum", "avg"])
    def test_matmul_reduce_scatter(self, reduce_op, scatter_dim):
        reference.check_matmul_reduce_scatter(
            self, symm_mem._fused_matmul_reduce_scatter_fallback, reduce_op, scatter_dim
        )

    def test_all_gather_matmul_from_symmetric_memory(self):
        shard, _handle = reference.shared(self, 2, 8)
        weight = reference.matrix(0, 8, 3, device=self.device)
        gathered, (product,) = symm_mem._fused_all_gather_matmul_fallback(
            shard, [weight], 0, dist.group.WORLD.group_name, return_A=False
        )
        shards = [reference.pattern(rank, 2, 8) for rank in range(self.world_size)]
        self.assertIsNone(gathered)
        self.assertEqual(product, torch.cat(shards).to(self.device) @ weight)
