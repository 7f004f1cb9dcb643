"""The smallest real tests, which the doctor runs as a user's would be."""

import torch
import torch.distributed as dist
from torch.distributed import rpc

from rankwise._frontends.cases.continuous import MultiProcContinuousTest
from rankwise._frontends.cases.mpi import MPITestCase
from rankwise._frontends.decorators import with_comms


def _add_up(case: MultiProcContinuousTest) -> None:
    total = torch.ones(1, device=case.device)
    dist.all_reduce(total)
    case.assertEqual(total.item(), case.world_size)


class CollectiveTrial(MultiProcContinuousTest):
    def runTest(self) -> None:
        _add_up(self)


@with_comms(rpc=True)
class RPCTrial(MultiProcContinuousTest):
    def runTest(self) -> None:
        self.assertEqual(rpc.rpc_sync(0, max, (1, 2)), 2)


class MPITrial(MPITestCase):
    def runTest(self) -> None:
        _add_up(self)
