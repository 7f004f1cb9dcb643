"""A test that passes every kind of point. samples/points-v1.json names its lines, so keep them."""

import os
import shutil

import torch
import torch.distributed as dist
from torch.distributed import rpc
from torch.distributed.algorithms.model_averaging.utils import average_parameters

import rankwise


def served():
    return 1


@rankwise.with_comms(rpc=True)
class TestPoints(rankwise.MultiProcessTestCase):
    world_size = 2

    def test_all(self):
        peer, tensor = 1 - self.rank, torch.ones(1)
        for _ in range(2):
            dist.all_reduce(tensor)
            rankwise.faults.step("round")
        dist.barrier(dist.new_group([0, 1]))
        dist.broadcast(tensor, 0)
        average_parameters(iter([tensor]), dist.group.WORLD)
        work = dist.isend(tensor, peer, tag=3)
        dist.recv(torch.ones(1), peer, tag=3)
        work.wait()
        rpc.rpc_sync(peer, served)
        rpc.rpc_async(peer, served).wait()
        rpc.remote(peer, served).to_here()
        log, model = (self.shared_dir / f"{self.rank}.{suffix}" for suffix in ("log", "pt"))
        log.write_text("one step")
        torch.save(tensor, model)
        shutil.copy(model, f"{model}.new")
        os.rename(f"{model}.new", model)
        log.unlink()
        rpc.shutdown()
