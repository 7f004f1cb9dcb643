"""The symmetric memory operators that have no CPU kernel."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _SymmetricMemory

from rankwise import MultiProcContinuousTest, parametrize
from suites.symmetric_memory import reference
from suites.symmetric_memory.reference import pattern, shared

ops = torch.ops.symm_mem


class TestKernels(MultiProcContinuousTest):
    def patterns(self, *shape):
        return [pattern(rank, *shape, device=self.device) for rank in range(self.world_size)]

    @parametrize("name", ["one_shot_all_reduce", "two_shot_all_reduce_"])
    def test_all_reduce(self, name):
        tensor, _handle = shared(self, 1024)
        total = getattr(ops, name)(tensor, "sum", dist.group.WORLD.group_name)
        self.assertEqual(total, sum(self.patterns(1024)))

    def test_low_contention_all_gather(self):
        tensor, _handle = shared(self, 8, 16)
        gathered = ops._low_contention_all_gather(tensor, dist.group.WORLD.group_name)
        gathered = torch.ops._c10d_functional.wait_tensor(gathered)
        self.assertEqual(gathered, torch.cat(self.patterns(8, 16)))

    def test_low_contention_reduce_scatter(self):
        tensor, _handle = shared(self, 8, 16)
        part = ops._low_contention_reduce_scatter(tensor, "sum", dist.group.WORLD.group_name)
        part = torch.ops._c10d_functional.wait_tensor(part)
        self.assertEqual(part, sum(self.patterns(8, 16)).chunk(self.world_size)[self.rank])

    def test_get_remote_tensors(self):
        tensor, _handle = shared(self, 64)
        remote = ops.get_remote_tensors(tensor, dist.group.WORLD.group_name)
        self.assertEqual([view.to(self.device) for view in remote], self.patterns(64))
        reference.meet(self)

    def test_memset32(self):
        words = torch.zeros(6, dtype=torch.int32, device=self.device)
        _SymmetricMemory.memset32(words.view(torch.uint32), offset=1, val=9, count=3)
        self.assertEqual(words.tolist(), [0, 9, 9, 9, 0, 0])

    @parametrize("gather_dim", [0, 1])
    def test_fused_all_gather_matmul(self, gather_dim):
        reference.check_all_gather_matmul(self, ops.fused_all_gather_matmul, gather_dim)

    @parametrize("scatter_dim", [0, 1])
    def test_fused_matmul_reduce_scatter(self, scatter_dim):
        reference.check_matmul_reduce_scatter(
            self, ops.fused_matmul_reduce_scatter, "sum", scatter_dim
        )
