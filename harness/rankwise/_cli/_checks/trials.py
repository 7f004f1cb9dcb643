"""The smallest real tests, which the doctor runs as a user's would be."""

import torch
import torch.distributed as dist
from torch.distributed import rpc

from rankwise._testcase.continuous import MultiProcContinuousTest
from rankwise._testcase.decorators import with_comms
from rankwise._testcase.mpi import MPITestCase


def _add_up(case: MultiProcContinuousTest) -> None:
    total = torch.ones(1, device=case.device)
    dist.all_reduce(total)
    case.assertEqual(total.item(), case.world_size)


class Collective(MultiProcContinuousTest):
    def runTest(self) -> None:
        _add_up(self)


@with_comms(rpc=True)
class Remote(MultiProcContinuousTest):
    def runTest(self) -> None:
        self.assertEqual(rpc.rpc_sync(0, max, (1, 2)), 2)


class Job(MPITestCase):
    def runTest(self) -> None:
        _add_up(self)
