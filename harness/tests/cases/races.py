"""Races that a quiet machine nearly always wins, and correct tests that no delay may fail."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import rpc
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec

from rankwise import MultiProcContinuousTest, MultiProcessTestCase, with_comms

HEAD_START = 0.025
notes = {}


def read_note(key):
    return notes.get(key)


def write_note(key, value):
    notes[key] = value


@with_comms
class TestRacy(MultiProcessTestCase):
    def test_file_read_before_it_is_written(self):
        path = self.shared_dir / "checkpoint"
        dist.barrier()  # the file's
        if self.rank == 0:
            path.touch()
        else:
            time.sleep(HEAD_START)
            assert path.exists()

    def test_messages_taken_to_be_in_order(self):
        dist.barrier()
        if self.rank == 0:
            senders = [dist.recv(torch.zeros(1)) for _ in range(2)]
            assert senders == [1, 2]
        elif self.rank < 3:
            time.sleep(HEAD_START * (self.rank - 1))
            dist.send(torch.ones(1), 0)


@with_comms(rpc=True)
class TestRacyRpc(MultiProcessTestCase):
    world_size = 2

    def test_owner_leaves_while_a_peer_reads(self):
        dist.barrier()
        if self.rank == 0:
            rpc.rpc_sync("worker1", read_note, ("weights",))
        else:
            time.sleep(HEAD_START)
        rpc.shutdown(graceful=False)

    def test_write_is_not_awaited(self):
        if self.rank == 0:
            rpc.rpc_sync("worker1", read_note, ("warm-up",))
            written = rpc.rpc_async("worker1", write_note, ("step", 1))
            time.sleep(HEAD_START)
            assert rpc.rpc_sync("worker1", read_note, ("step",)) == 1
            written.wait()

    def test_torch_publishes_shards_before_it_fills_them(self):
        spec = ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
        self.tensor = sharded_tensor.full(spec, (8, 3), 41.5, init_rrefs=True)
        seen = self.tensor.remote_shards()[1 - self.rank][0].to_here().tensor
        assert (seen == 41.5).all(), "read before it was filled"


@with_comms(rpc=True)
class TestCorrect(MultiProcContinuousTest):
    world_size = 2

    def test_long_loop(self):
        for step in range(50):
            total = torch.tensor([step])
            dist.all_reduce(total)
            assert total == 2 * step

    def test_needs_fresh_ranks_for_each_run(self):
        assert not notes.get("ran")
        notes["ran"] = True

    def test_rpc_and_messages(self):
        peer = 1 - self.rank
        assert rpc.remote(peer, torch.add, (torch.ones(1), 1)).to_here() == 2
        work = dist.isend(torch.tensor([self.rank]), peer)
        dist.recv(got := torch.tensor([9]), peer)
        work.wait()
        assert got == peer


@pytest.mark.ranks(4)
def test_small(world):
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == world.size
