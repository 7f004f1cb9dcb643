"""Errors that are kept for later: soft assertions, and those of RPCs and of futures' callbacks."""

import os
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from pytest_check import check
from torch.distributed import rpc
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal import common_distributed as upstream

import rankwise
from rankwise import faults


def softly(rank):
    check.equal(rank, 0, "wrong loss")


def test_soft_in_adopted_spawn():
    """failed: ^rank 1 failed in a soft assertion: .*wrong loss"""
    with pytest.raises(torch.multiprocessing.ProcessRaisedException):
        torch.multiprocessing.spawn(softly, nprocs=2)


def test_soft_in_a_fork():
    """failed: ^rank 1 failed in a soft assertion: .*wrong loss"""
    torch.multiprocessing.start_processes(softly, nprocs=2, start_method="fork")


def test_soft_in_elastic_launch():
    """failed: ^rank 0 failed in a soft assertion: .*wrong loss"""
    elastic_launch(LaunchConfig(1, 1, 1, max_restarts=1, rdzv_backend="c10d"), softly)(1)


def test_soft_in_torchrun(tmp_path):
    """passed"""
    (tmp_path / "train.py").write_text("from pytest_check import check\ncheck.equal(1, 0, 'loss')")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "failed in a soft assertion" in done.stderr


def test_soft_assertion_that_holds():
    """passed"""
    torch.multiprocessing.spawn(softly, nprocs=1)


@pytest.mark.ranks(2)
@rankwise.expect_exit(3, ranks=[1])
def test_soft_before_an_exit(world):
    """failed: ^rank 1 failed in a soft assertion: .*wrong loss"""
    softly(world.rank)
    if world.rank:
        os._exit(3)


@pytest.mark.ranks(2, faults=[faults.kill(rank=1, at="step")], restarts=1)
def test_soft_before_a_kill(world):
    """failed: ^rank 1 failed in a soft assertion: .*wrong loss"""
    softly(0 if world.restarts else world.rank)
    faults.step()
    dist.barrier()


@pytest.mark.xfail(reason="known")
@pytest.mark.ranks(2)
def test_soft_and_expected(world):
    """xfailed: known"""
    softly(world.rank)


class Soft:
    world_size = 2

    def test_soft(self):
        """failed: ^rank 1 failed: .*wrong loss"""
        softly(self.rank)


class TestContinuous(Soft, rankwise.MultiProcContinuousTest):
    pass


class TestAdopted(Soft, upstream.MultiProcessTestCase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()


def broken(*_):
    raise ValueError("the update was lost")


def late():
    time.sleep(0.3)
    broken()


class Server:
    update = broken


def fetch(reference):
    with pytest.raises(ValueError):
        reference.local_value()


def value_of(reference):
    return reference.to_here()


@rpc.functions.async_execution
def chained():
    return rpc.rpc_async("worker0", abs, (1,)).then(broken)


with_rpc = pytest.mark.ranks(2, rpc=True)


@with_rpc
def test_rpc_async(world):
    """failed: ^rank 0 failed in the RPC broken.. at unheeded.py:\\d+, which nobody .*was lost"""
    if world.rank == 0:
        rpc.rpc_async("worker1", broken)


@pytest.mark.ranks(2, rpc=True, continuous=True)
def test_rpc_outlasts_the_body(world):
    """failed: ^rank 0 failed in the RPC late.*was lost"""
    if world.rank == 0:
        rpc.rpc_async("worker1", late)


@with_rpc
def test_rpc_of_an_operator(world):
    """failed: ^rank 0 failed in the RPC add.*size of tensor"""
    if world.rank == 0:
        rpc.rpc_async("worker1", torch.add, (torch.ones(2), torch.ones(3)))


@with_rpc
def test_remote(world):
    """failed: ^rank 1 failed in the RPC broken.., whose result nobody fetched: ValueError: the"""
    if world.rank == 0:
        rpc.remote("worker1", broken)


@with_rpc
def test_method_of_a_reference(world):
    """failed: ^rank 0 failed in a future's callback.*was lost"""
    if world.rank == 0:
        rpc.remote("worker1", Server).rpc_async().update()
        time.sleep(0.3)


@with_rpc
def test_callback_ignores_the_error(world):
    """failed: ^rank 0 failed in the RPC broken"""
    if world.rank == 0:
        rpc.rpc_async("worker1", broken).then(lambda _: None).wait()


@with_rpc
def test_rpc_errors_that_are_seen(world):
    """passed"""
    peer = f"worker{1 - world.rank}"
    waited_late = rpc.rpc_async(peer, broken)
    rpc.rpc_async(peer, abs, (1,))
    rpc.remote(peer, abs, (1,))
    rpc.rpc_sync(peer, fetch, (rpc.remote(peer, broken),))
    for look in (
        lambda: rpc.rpc_sync(peer, broken),
        lambda: rpc.rpc_sync(peer, chained),
        lambda: rpc.remote(peer, broken).to_here(),
        lambda: rpc.remote(peer, Server).rpc_async().update().wait(),
        lambda: rpc.rpc_async(peer, broken).then(lambda done: done.value()).wait(),
        lambda: torch.futures.wait_all([rpc.rpc_async(peer, broken) for _ in range(2)]),
        waited_late.wait,
    ):
        with pytest.raises((ValueError, RuntimeError), match="was lost"):
            look()


def summed():
    return dist.all_reduce(torch.ones(2), async_op=True).get_future()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("attach", ["then", "add_done_callback"])
def test_callback(world, attach):
    """failed: ^rank 0 .* in a future's callback that was added at unheeded.py.*was lost"""
    getattr(future := summed(), attach)(broken)
    future.wait()
    dist.barrier()


@pytest.mark.ranks(2)
def test_callback_errors_that_are_seen(world):
    """passed"""
    with pytest.raises(RuntimeError, match="was lost"):
        summed().then(broken).wait()
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    model.register_comm_hook(None, lambda state, bucket: summed().then(broken))
    with pytest.raises(RuntimeError, match="was lost"):
        model(torch.ones(2)).sum().backward()


@with_rpc
@pytest.mark.parametrize("how", ["dropped", "fetched", "sent_on"])
def test_remote_operator(world, how):
    """passed"""
    peer = f"worker{1 - world.rank}"
    owner = f"worker{world.rank}" if how == "sent_on" else peer
    reference = rpc.remote(owner, torch.add, (torch.ones(2), torch.ones(3)))
    if how == "fetched":
        with pytest.raises(RuntimeError, match="size of tensor"):
            reference.to_here()
    elif how == "sent_on":
        with pytest.raises(RuntimeError, match="size of tensor"):
            rpc.rpc_sync(peer, value_of, (reference,))
