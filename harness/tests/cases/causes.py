"""One failure of each kind. samples/*-causes.* hold what a version 1 rankwise wrote of them.

The samples name these lines, so add new cases in another file.
"""

import ctypes
import os
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import rankwise

ranks = pytest.mark.ranks(3)


def check(value):
    assert value == "new", f"{value!r} at 0x{id(value):x}"


@ranks
def test_assertion(world):
    check(f"old {world.rank}" if world.rank == 1 else "new")


@ranks
def test_in_a_thread(world):
    thread = threading.Thread(target=lambda: {}["weight"], name="loader: 1")
    thread.start()
    thread.join()


@ranks
def test_exit(world):
    if world.rank == 2:
        sys.exit(3)


@ranks
def test_abrupt_exit(world):
    if world.rank == 2:
        os._exit(4)


@ranks
def test_segfault(world):
    if world.rank == 1:
        ctypes.string_at(0)


@ranks
def test_finished_peer(world):
    if world.rank:
        dist.barrier()


@ranks
def test_crossed_messages(world):
    dist.recv(torch.ones(1), (world.rank + 1) % 3, tag=7)


@ranks
def test_deadlock_on_the_way_out(world):
    try:
        if world.rank == 1:
            raise ValueError("the real bug")
        dist.recv(torch.ones(1), 1)
    finally:
        dist.barrier()


@ranks
def test_other_collective(world):
    if world.rank == 2:
        dist.barrier()
    else:
        dist.all_reduce(torch.ones(1))


@ranks
def test_other_reduction(world):
    dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if world.rank == 1 else dist.ReduceOp.SUM)


@pytest.mark.ranks(3, checks="strict")
def test_hazard(world):
    dist.all_reduce(torch.ones(2, 3) if world.rank else torch.ones(3, 2))


@ranks
@rankwise.time_limit(1)
def test_hang(world):
    if world.rank == 2:
        time.sleep(60)
    dist.barrier()


@ranks
@rankwise.expect_failure("a known bug", match="never")
def test_unexpected_pass(world):
    pass


def test_without_ranks():
    check("old")
