"""What the checks find, and what they must leave alone. Each docstring states the verdict.

The generated programs cover each finding in its plain form; these are the other ways to it.
"""

import logging.handlers
import queue
import threading
import time
from concurrent import futures
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import rpc
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial

import rankwise
from rankwise import MultiProcContinuousTest, MultiProcessTestCase

pytestmark = pytest.mark.ranks(3, continuous=True)
strict = pytest.mark.ranks(3, continuous=True, checks="strict")


def ones(*shape, odd=False):
    return torch.ones(shape or 4, dtype=torch.int32 if odd else torch.float32)


def test_functional_collective(world):
    r"""failed: ^mismatched collectives: rank 1 .* at findings.py:\d+ with MAX, .* with SUM"""
    functional.all_reduce(ones(), "max" if world.rank == 1 else "sum", world.group).wait()


def test_dtensor(world):
    r"""failed: ^mismatched collectives: rank 2 .* at findings.py:\d+ with int32.*full_tensor\(\)"""
    mesh = DeviceMesh.from_group(world.group, "cpu")
    DTensor.from_local(ones(odd=world.rank == 2), mesh, [Partial()]).full_tensor()


def test_abort_is_fallout(world):
    """failed: ^mismatched collectives: rank 0 .*Fallout:.*SIGABRT"""
    dist.all_reduce(ones(4 if world.rank else 400))


def test_mismatch_beside_a_busy_thread(world):
    """failed: ^deadlock: rank 2 waits in barrier #"""
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
    dist.barrier() if world.rank == 2 else dist.all_reduce(ones())


def test_cycle_beside_an_idle_thread(world):
    """failed: ^deadlock: rank 0 waits in recv from rank 1"""
    logging.handlers.QueueListener(queue.Queue()).start()
    dist.recv(ones(), (world.rank + 1) % 3)


def test_cycle_beside_a_daemon_that_awaits_a_queue(world):
    """failed: ^deadlock: rank 0 waits in recv from rank 1"""
    threading.Thread(target=queue.Queue().get, daemon=True).start()
    dist.recv(ones(), (world.rank + 1) % 3)


def test_majority_that_handles_an_exception(world):
    r"""failed: ^[a-z ]+: rank 2 .* with int32, but ranks 0, 1"""
    try:
        dist.all_reduce({2: ones(odd=True)}[world.rank])
    except KeyError:
        dist.all_reduce(ones())


@pytest.mark.ranks(1)
def test_queue_of_a_store(world):
    """failed: ^deadlock: rank 0 waits .*the store for 'jobs'"""
    dist.HashStore().queue_pop("jobs")


def test_slow_third_rank_settles_the_blame(world):
    """failed: ^[a-z ]+: rank 0 .* with int32, but ranks 1, 2"""
    time.sleep(2 * (world.rank == 2))
    dist.all_reduce(ones(odd=world.rank == 0))


def test_exception_that_leads_to_a_mismatch(world):
    """failed: ^(deadlock: )?rank 1 .*ValueError: the real bug"""
    try:
        if world.rank == 1:
            raise ValueError("the real bug")
        dist.all_reduce(ones())
    finally:
        dist.barrier()


def test_store_key(world, tmp_path):
    """failed: ^deadlock: rank 1 waits in the store for 'absent'"""
    store = dist.FileStore(str(tmp_path / "store"), 3)
    store.set("present", "")
    store.wait(["absent" if world.rank == 1 else "present"])
    dist.barrier()


def test_store_key_that_comes_late(world, tmp_path):
    """passed"""
    store = dist.FileStore(str(tmp_path / "store"), 3)
    if world.rank == 0:
        time.sleep(2)
        store.set("late", "")
    store.get("late")
    dist.barrier()


_lock = threading.Lock()


def call_back(peer):
    with _lock:
        return rpc.rpc_sync(f"worker{peer}", call_back, (1 - peer,))


@pytest.mark.ranks(2, rpc=True)
def test_rpc_cycle(world):
    r"""failed: ^deadlock: .*the RPC call_back\(\) on worker"""
    if world.rank == 0:
        call_back(1)


@pytest.mark.ranks(2)
def test_provoked_and_caught(world):
    """passed"""
    group = dist.new_group(timeout=timedelta(seconds=1))
    with pytest.raises(RuntimeError):
        dist.barrier(group) if world.rank else dist.all_reduce(ones(), group=group)


@pytest.mark.ranks(2)
def test_provoked_and_caught_before_another_failure(world):
    """failed: ^rank 0 .*KeyError"""
    test_provoked_and_caught(world)
    raise KeyError


def test_error_of_all_ranks_excuses_nothing_later(world):
    r"""failed: \[dtype\]"""
    with pytest.raises(RuntimeError):
        dist.all_reduce(ones(), dist.ReduceOp.BAND)
    dist.all_reduce(ones(odd=world.rank == 1))


@strict
def test_refused_call_does_not_count(world):
    """passed"""
    if world.rank == 1:
        with pytest.raises((RuntimeError, ValueError)):
            dist.all_gather([ones()], ones())
    dist.all_reduce(ones())


def test_refusal_is_the_cause_though_the_others_differ(world):
    """failed: ^rank 0 failed: .*invalid tensor size"""
    time.sleep(0.2 * (world.rank == 0))
    parts = [ones(), ones(), ones(2)]
    dist.scatter(parts[world.rank], None if world.rank else parts)


@rankwise.allow("dtype")
@rankwise.allow("never-waited")
@strict
def test_allowed(world):
    """passed"""
    dist.all_reduce(ones(odd=world.rank == 1), async_op=True)
    dist.barrier()


@rankwise.allow("dtype")
def test_allowing_one_finding_leaves_the_others(world):
    r"""failed: \[reduce-op\]"""
    op = dist.ReduceOp.MAX if world.rank == 1 else dist.ReduceOp.SUM
    dist.all_reduce(ones(odd=world.rank == 1), op)


@pytest.mark.ranks(3, continuous=True, checks="off")
def test_off(world):
    """passed"""
    dist.all_reduce(ones(odd=world.rank == 1))


@pytest.mark.ranks(3, checks="off")
def test_off_still_finds_the_deadlock(world):
    """failed: ^deadlock: rank 2 waits in barrier #1, while"""
    dist.barrier() if world.rank == 2 else dist.all_reduce(ones())


@pytest.mark.parametrize("again", range(2))
def test_hazard_is_only_listed(world, again):
    """passed"""
    dist.all_reduce(ones(2, 3) if world.rank else ones(3, 2))


@strict
def test_uneven_and_branching_calls(world):
    """passed"""
    if world.rank == 0:
        dist.gather(ones(), [ones(), ones(), ones()])
        dist.broadcast(ones(4, 1), 0)
        dist.barrier()
        dist.gather_object(0, [None] * 3)
    else:
        dist.gather(ones())
        dist.broadcast(ones(4), 0)
        dist.barrier()
        dist.gather_object(1)
    dist.all_gather_object([None] * 3, "x" * 50 * world.rank)
    indices = torch.arange(world.rank + 1).unsqueeze(0)
    dist.all_reduce(torch.sparse_coo_tensor(indices, ones(world.rank + 1), (4,)))
    own = dist.new_group([world.rank], use_local_synchronization=True)
    dist.all_reduce(ones(world.rank + 1), group=own)
    dist.destroy_process_group(own)


@strict
def test_receives_from_any_rank(world):
    """passed"""
    if world.rank == 0:
        works = [dist.irecv(ones()) for _ in range(2)]
        for work in reversed(works):
            work.wait()
        dist.recv(ones(), tag=1)
    else:
        dist.send(ones(), 0)
    if world.rank == 2:
        dist.send(ones(), 0, tag=1)


@strict
def test_cycle_of_three_groups(world):
    r"""failed: ^hazard: .*\[group-order\]"""
    pairs = [dist.new_group(sorted((first, (first + 1) % 3))) for first in range(3)]
    own = pairs[world.rank], pairs[world.rank - 1]
    for work in [dist.all_reduce(ones(), group=group, async_op=True) for group in own]:
        work.wait()


@strict
def test_threads_that_take_turns(world):
    """passed"""
    with futures.ThreadPoolExecutor(2) as pool:
        for _ in range(3):
            dist.all_reduce(ones())
            pool.submit(dist.all_reduce, ones()).result()
        turn, done = queue.Queue(), threading.Event()
        pool.submit(lambda: (turn.get(), dist.barrier(), done.set()))
        dist.all_reduce(ones())
        turn.put(None)
        done.wait()
        dist.all_reduce(ones())


@strict
def test_threads_that_happen_not_to_overlap(world):
    r"""failed: ^hazard: .*\[two-threads\]"""
    with futures.ThreadPoolExecutor(1) as pool:
        late = pool.submit(lambda: (time.sleep(1), dist.barrier()))
        dist.barrier()
        late.result()


@strict
def test_other_part_of_a_buffer_is_written(world):
    """passed"""
    flat, gathered = ones(8), ones(12)
    works = [dist.all_reduce(flat[:4], async_op=True)]
    flat[4:] = 2
    gathered[4 * world.rank : 4 * world.rank + 4] = world.rank
    own = gathered.chunk(3)[world.rank]
    works.append(dist.all_gather_into_tensor(gathered, own, async_op=True))
    works.append(dist.all_gather([ones(), ones(), ones()], ones(), async_op=True))
    works.append(dist.all_reduce(ones(), dist.ReduceOp.AVG, async_op=True))
    dist.barrier()
    for work in works:
        work.wait()


@strict
def test_same_part_of_a_buffer_is_written(world):
    r"""failed: ^hazard: rank 0 writes .* send at .*\[buffer-written\]"""
    if world.rank == 0:
        flat = ones(8)
        work = dist.isend(flat[:4], 1)
        flat[1] = 2
        work.wait()
    elif world.rank == 1:
        dist.recv(ones(), 0)


def test_autograd_still_sees_a_gather_overwrite(world):
    """passed"""
    parts = [ones(), ones(), ones()]
    loss = (ones().requires_grad_() * parts[0]).sum()
    dist.all_gather(parts, ones(), async_op=True).wait()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.ranks(2)
def test_ranks_that_torch_numbers_otherwise(world, tmp_path):
    """passed"""
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{tmp_path}/s", rank=1 - world.rank, world_size=2)
    time.sleep(1.5 * world.rank)
    dist.send(ones(), 0) if world.rank == 0 else dist.recv(ones(), 1)


def drawn(world):
    values = [None] * world.size
    dist.all_gather_object(values, torch.rand(1).item())
    return set(values)


@pytest.mark.ranks(3, continuous=True, seeds="same")
def test_same_seeds(world):
    """passed"""
    assert len(drawn(world)) == 1


@pytest.mark.ranks(3, continuous=True, seeds="distinct")
def test_distinct_seeds(world):
    """passed"""
    assert len(drawn(world)) == 3


@pytest.mark.ranks(2)
class TestAttributes(MultiProcContinuousTest):
    world_size, checks, seeds = 2, "strict", "distinct"

    def test_seeds(self):
        """passed"""
        values = [None, None]
        dist.all_gather_object(values, torch.rand(1).item())
        assert values[0] != values[1]

    def test_checks(self):
        r"""failed: \[non-contiguous\]"""
        dist.all_reduce(ones(2, 3).t())

    @pytest.mark.ranks(checks="default")
    def test_mark_before_attribute(self):
        """passed"""
        dist.all_reduce(ones(2, 3).t())


@pytest.mark.ranks(1)
class TestOwnAttributes(MultiProcessTestCase):
    world_size, seeds = 1, (1, 2, 3)

    def test_seeds_of_its_own(self):
        """passed"""


@pytest.mark.ranks(1)
class TestMisspelt(MultiProcessTestCase):
    world_size, checks = 1, "strcit"

    def test_it(self):
        """failed: checks is 'strcit': it must be one of off, default, strict"""
