"""Tests that leave state behind. Each must find the state clean, whichever ran before it."""

import os
import subprocess
import threading
import time

import torch
import torch.distributed as dist

from rankwise import MultiProcContinuousTest, isolated, register_state

REGISTRY = {}
STUBBORN = []
register_state("registry", lambda: REGISTRY, lambda old: (REGISTRY.clear(), REGISTRY.update(old)))
register_state("stubborn", lambda: STUBBORN, lambda old: None)
seen = []


class TestLeaks(MultiProcContinuousTest):
    world_size = 2

    def setUpRank(self):
        assert torch.ones(1).device.type == "cpu"
        assert torch.ones(1).dtype == torch.float32
        assert torch.is_grad_enabled()
        assert not torch.is_inference_mode_enabled()
        assert not torch.is_autocast_enabled("cpu")
        assert not torch.are_deterministic_algorithms_enabled()
        assert "LEFT_BEHIND" not in os.environ
        assert os.getcwd() != "/"
        assert threading.active_count() == 1
        assert not REGISTRY
        assert not STUBBORN
        total = torch.ones(1)
        dist.all_reduce(total)
        assert total == 2

    def test_autocast(self):
        """leaked: cpu autocast.*restored"""
        torch.autocast("cpu").__enter__()

    def test_default_device(self):
        r"""leaked: ^default device: None -> 'meta' \(rank 1\); restored"""
        if self.rank == 1:
            torch.set_default_device("meta")

    def test_default_dtype(self):
        """leaked: default dtype: torch.float32 -> torch.float64.*restored"""
        torch.set_default_dtype(torch.float64)

    def test_default_group_destroyed(self):
        """leaked: group 0 destroyed.*ranks replaced"""
        dist.barrier()
        dist.destroy_process_group()

    def test_determinism(self):
        """leaked: deterministic algorithms.*restored"""
        torch._C._set_deterministic_algorithms(True)

    def test_directory(self):
        """leaked: working directory.*restored"""
        os.chdir("/")

    def test_environment(self):
        r"""leaked: ^environment: LEFT_BEHIND \(ranks 0, 1\); restored"""
        os.environ["LEFT_BEHIND"] = "a secret"

    def test_grad_mode(self):
        """leaked: grad mode.*restored"""
        torch.set_grad_enabled(False)

    def test_group(self):
        """leaked: process groups: group 1 left open.*ranks replaced"""
        dist.new_group([0])

    def test_group_made_on_one_rank_only(self):
        """leaked: new_group.*ranks replaced"""
        if self.rank == 0:
            dist.destroy_process_group(dist.new_group([0]))

    def test_inference_mode(self):
        """leaked: inference mode.*ranks replaced"""
        seen.append(torch.inference_mode())
        seen[-1].__enter__()

    def test_process(self):
        """leaked: processes left running: 'sleep 600'.*ranks replaced"""
        seen.append(subprocess.Popen(["sleep", "600"]))

    def test_registered(self):
        """leaked: registry: {} -> {'id': 1}.*restored"""
        REGISTRY["id"] = 1

    def test_registered_whose_restore_does_nothing(self):
        """leaked: stubborn.*ranks replaced"""
        STUBBORN.append(1)

    def test_thread(self):
        """leaked: threads left running: idler.*ranks replaced"""
        threading.Thread(target=time.sleep, args=(600,), name="idler").start()

    def test_tidy(self):
        """passed"""
        with torch.no_grad(), torch.autocast("cpu"), torch.device("meta"):
            pass
        group = dist.new_group([0, 1])
        dist.barrier(group)  # the peer may still be connecting
        dist.destroy_process_group(group)
        dist.send(torch.ones(1), 1) if self.rank == 0 else dist.recv(torch.ones(1))
        subprocess.run(["true"], check=True)

    def test_unmatched_collective(self):
        """leaked: unmatched collectives in group 0: rank 1 issued 1 more; ranks replaced"""
        if self.rank == 1:
            dist.all_reduce(torch.full((1,), 100.0), async_op=True)

    def test_unmatched_send(self):
        """leaked: unmatched send to rank 1.*ranks replaced"""
        if self.rank == 0:
            seen.append(dist.isend(torch.ones(1), 1))

    def test_z_last(self):
        """passed"""


class TestSharing(MultiProcContinuousTest):
    world_size = 2

    def test_1_first(self):
        """passed"""
        assert not seen
        seen.append(1)

    @isolated
    def test_2_on_fresh_ranks(self):
        """passed"""
        assert not seen
        torch.set_default_dtype(torch.float64)

    def test_3_on_the_first_ranks_again(self):
        """passed"""
        assert seen == [1]

    def test_4_fails(self):
        """failed: ^rank 0"""
        assert self.rank

    def test_5_on_new_ranks(self):
        """passed"""
        assert not seen
        seen.append(5)


class TestSubclassGetsItsOwnRanks(TestSharing):
    world_size = 3
