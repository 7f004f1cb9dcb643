"""Values that any rank can compute for any other, and the steps that every test repeats."""

import math

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from torch._C._distributed_c10d import _SymmetricMemory


def pattern(rank, *shape, dtype=torch.float32, device="cpu"):
    """Whole numbers under 100, which every dtype holds exactly. They differ from rank to rank."""
    numbers = (torch.arange(math.prod(shape)) * 7 + rank * 13 + 1) % 97
    return numbers.reshape(shape).to(device, dtype)


def neighbours(case):
    """The ranks before and after this one, in a ring."""
    return (case.rank - 1) % case.world_size, (case.rank + 1) % case.world_size


def shared(case, *shape, dtype=torch.float32, group=None):
    """A symmetric tensor and its handle. On return, every member's tensor holds its pattern."""
    tensor = symm_mem.empty(shape, dtype=dtype, device=case.device)
    handle = symm_mem.rendezvous(tensor, group or dist.group.WORLD)
    tensor.copy_(pattern(case.rank, *shape, dtype=dtype))
    handle.barrier()
    return tensor, handle


def p2p(case, size, stride=(1,), dtype=torch.float32, **options):
    return _SymmetricMemory.empty_strided_p2p(size, stride, dtype, case.device, **options)


def finish_work(case):
    """An accelerator queues signals and barriers, and reports their errors only now."""
    if case.device.type != "cpu":
        torch.accelerator.synchronize(case.device)


def meet(case):
    """Wait for every rank's queued work, by other means than symmetric memory."""
    finish_work(case)
    dist.barrier()
    finish_work(case)


def subgroup(case, *partition):
    """The group that this rank is in. All of them are destroyed after the test."""
    group, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in partition])
    case.addCleanup(dist.destroy_process_group, group)
    case.addCleanup(meet, case)
    return group


def matrix(seed, *shape, device):
    """Small whole numbers, so that a product is exact in any order of summation."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-4, 5, shape, generator=generator).to(device, torch.float32)


def check_all_gather_matmul(case, fused, gather_dim):
    whole = matrix(0, 8, 12, 16, device=case.device)
    weights = [matrix(1 + case.rank, 16, columns, device=case.device) for columns in (8, 24)]
    shard = whole.chunk(case.world_size, gather_dim)[case.rank].contiguous()
    gathered, products = fused(shard, weights, gather_dim, dist.group.WORLD.group_name)
    case.assertEqual(gathered, whole)
    case.assertEqual(list(products), [whole @ weight for weight in weights])


def check_matmul_reduce_scatter(case, fused, reduce_op, scatter_dim):
    operands = [
        (matrix(rank, 8, 12, 16, device=case.device), matrix(-rank, 16, 8, device=case.device))
        for rank in range(case.world_size)
    ]
    total = sum(left @ right for left, right in operands)
    expected = total / case.world_size if reduce_op == "avg" else total
    result = fused(*operands[case.rank], reduce_op, scatter_dim, dist.group.WORLD.group_name)
    case.assertEqual(result, expected.chunk(case.world_size, scatter_dim)[case.rank])
