"""DistributedDataParallel, whose collectives come from C++, against a single process."""

import copy

import torch
import torch._dynamo  # DDP imports it; here that is done once for all ranks
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from rankwise import MPITestCase, parametrize
from suites.mpi.reference import same, sample


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(6, 2) for _ in range(3))

    def forward(self, batch, head):
        return self.heads[head](batch)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


class TestDDP(MPITestCase):
    def network(self):
        torch.manual_seed(self.rank)  # DDP must overwrite all but rank 0's
        return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2)).to(self.device)

    def batch(self, step, *ranks):
        return torch.cat([sample(self, 10 * step + rank, 3, 6) for rank in ranks])

    def everyone(self, step):
        return self.batch(step, *range(self.world_size))

    def test_wrapping_copies_the_weights_of_rank_0(self):
        model = DistributedDataParallel(self.network())
        torch.manual_seed(0)
        same(self, model.module[0].weight, nn.Linear(6, 16).weight.to(self.device))

    @parametrize("as_view", [False, True], ids=["copied", "bucket_views"])
    def test_training_with_many_buckets(self, as_view):
        model = DistributedDataParallel(
            self.network(), bucket_cap_mb=1e-5, gradient_as_bucket_view=as_view
        )
        alone = copy.deepcopy(model.module)
        for step in range(3):
            for each, batch in ((model, self.batch(step, self.rank)), (alone, self.everyone(step))):
                each.zero_grad()
                each(batch).square().mean().backward()
                with torch.no_grad():
                    for parameter in each.parameters():
                        parameter -= 0.1 * parameter.grad
        self.assertEqual(model.module.state_dict(), alone.state_dict())

    def test_gradients_accumulate_under_no_sync(self):
        model = DistributedDataParallel(self.network())
        alone = copy.deepcopy(model.module)
        with model.no_sync():
            model(self.batch(0, self.rank)).mean().backward()
        model(self.batch(1, self.rank)).mean().backward()
        (alone(self.everyone(0)).mean() + alone(self.everyone(1)).mean()).backward()
        self.assertEqual(gradients(model), gradients(alone))

    def test_parameters_that_some_ranks_or_all_leave_unused(self):
        model = DistributedDataParallel(Branches().to(self.device), find_unused_parameters=True)
        alone = copy.deepcopy(model.module)
        model(self.batch(0, self.rank), self.rank % 2).sum().backward()
        for rank in range(self.world_size):
            (alone(self.batch(0, rank), rank % 2).sum() / self.world_size).backward()
        self.assertEqual(gradients(model), gradients(alone))
        self.assertIsNone(model.module.heads[2].weight.grad)

    def test_a_hook_that_chains_on_the_future(self):
        model = DistributedDataParallel(self.network())
        alone = copy.deepcopy(model.module)
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        model(self.batch(0, self.rank)).mean().backward()
        alone(self.everyone(0)).mean().backward()
        self.assertEqual(gradients(model), gradients(alone), rtol=1e-2, atol=1e-3)

    def test_two_subgroups_train_apart(self):
        group, groups = dist.new_subgroups(2)
        for each in groups:
            self.addCleanup(dist.destroy_process_group, each)
        model = DistributedDataParallel(self.network(), process_group=group)
        alone = copy.deepcopy(model.module)
        model(self.batch(0, self.rank)).mean().backward()
        alone(self.batch(0, *dist.get_process_group_ranks(group))).mean().backward()
        self.assertEqual(gradients(model), gradients(alone))
