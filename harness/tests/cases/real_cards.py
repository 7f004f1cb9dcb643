"""Hangs as real NCCL and XCCL show them. Each docstring states the verdict.

The devices are simulated, but the simulator is kept from saying what it waits for.
"""

import contextlib
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import rankwise

pytestmark = pytest.mark.ranks(2, init=False)
LONG = 2  # seconds; enough for a false verdict


@pytest.fixture
def start(world):
    from rankwise import _simulator
    from rankwise._oplog import operation_log
    from rankwise._rank import snapshot, threads
    from rankwise._rank.tracing import device_waits, streams
    from rankwise._simulator.collectives import communicator, meeting, probing

    def hide_thread(*_, **__):
        """Only until it ends, since a thread of the test may then get its number."""
        if not vars(own):
            operation_log.pollers.add(number := threading.get_ident())
            own.life = threading.Event()
            weakref.finalize(own.life, operation_log.pollers.discard, number)

    own = threading.local()
    device_waits.are_real = lambda: True
    snapshot.on_cpu = lambda simulated: False
    threads.effort = lambda *idle: None  # the driver spins
    operation_log.blocked_natively = {}.get
    probing.blocked = lambda: contextlib.nullcontext(lambda operation: None)
    probing.show_worker = hide_thread
    _simulator.settle = lambda: None
    # Cards that share memory get no news of a peer's end.
    communicator.peer_gone = meeting.peer_gone = lambda *_: time.sleep(600)
    streams._PATIENCE = 0.1

    def start(groups=0, connected=True, **options):
        """Returns a tensor, and that many further groups."""
        torch.accelerator.set_device_index(world.rank)
        dist.init_process_group(dist.get_default_backend_for_device(world.device), **options)
        made = [dist.new_group() for _ in range(groups)]
        ones = torch.ones(1, device=world.device)
        for group in (None, *made) if connected else ():
            dist.all_reduce(ones.clone(), group=group)
        torch.accelerator.synchronize()
        return (ones, *made) if made else ones

    return start


def connect_pair(world, ones):
    for source in (0, 1):
        (dist.send if world.rank == source else dist.recv)(ones, 1 - world.rank)


def on_another_stream(ones):
    module = torch.get_device_module()
    (stream := module.Stream()).wait_stream(module.current_stream())
    stream.record_event().synchronize()


READS = {
    "item": torch.Tensor.item,
    "tolist": lambda ones: ones.tolist(),
    "assert_close": lambda ones: torch.testing.assert_close(ones, ones),
    "device": lambda ones: torch.get_device_module().synchronize(),
    "stream": lambda ones: torch.get_device_module().current_stream().synchronize(),
    "event": on_another_stream,
    "destroy": lambda ones: dist.destroy_process_group(),
}


@pytest.mark.parametrize("read", READS)
def test_member_has_finished(world, start, read):
    """failed: ^deadlock: rank 1 has finished, but rank 0 still waits for it in all_reduce #2"""
    ones = start()
    if world.rank == 0:
        dist.all_reduce(ones)
        dist.broadcast(ones, 0)
        READS[read](ones)


def test_first_call_lacks_a_member(world, start):
    """failed: ^deadlock: rank 1 has finished, but rank 0 still waits for it in all_reduce #1"""
    ones = start(connected=False)
    if world.rank == 0:
        dist.all_reduce(ones)


def test_barrier_lacks_a_member(world, start):
    """failed: ^deadlock: rank 1 has finished, but rank 0 still waits for it in barrier #2"""
    start()
    if world.rank == 0:
        dist.barrier()


def test_member_has_destroyed_the_group(world, start):
    """failed: ^deadlock: rank 1 has destroyed the group, but rank 0 still waits for it in all_r"""
    ones = start()
    if world.rank == 1:
        dist.destroy_process_group()
        time.sleep(60)
    assert functional.all_reduce(ones, "sum", dist.group.WORLD) == 2


def test_ddp_with_one_more_batch(world, start):
    """failed: ^deadlock: rank 1 has finished, but rank 0 still waits for it in all_reduce"""
    ones = start()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, device=world.device))
    for _ in range(3 - world.rank):
        (loss := model(ones).sum()).backward()
        loss.item()


def test_different_collectives(world, start):
    """failed: ^deadlock: rank 1 waits in broadcast #2 .*but rank 0 calls all_reduce"""
    ones = start()
    dist.broadcast(ones, 0) if world.rank else dist.all_reduce(ones)
    ones.item()


@pytest.mark.parametrize("reads", ["each", "last"])
def test_groups_in_opposite_orders(world, start, reads):
    """failed: ^deadlock: rank 0 waits in all_reduce #2 of group 1, while rank 1 .* of group 2"""
    ones, *groups = start(groups=2)
    for group in groups[:: -1 if world.rank else 1]:
        dist.all_reduce(ones, group=group)
        if reads == "each":
            ones.item()
    ones.cpu()


@pytest.mark.parametrize("first", ["send", "recv"])
def test_both_make_the_same_message_first(world, start, first):
    """failed: ^deadlock: rank 0 waits in (send to|recv from) rank 1, while rank 1 waits in \\1"""
    connect_pair(world, ones := start())
    for call in (dist.isend, dist.irecv)[:: 1 if first == "send" else -1]:
        work = call(ones.clone(), 1 - world.rank)
    work.wait()
    ones.item()


def test_collective_against_a_message(world, start):
    """failed: ^deadlock: rank 0 waits in all_reduce #2, while rank 1 waits in recv from rank 0"""
    ones = start()
    dist.recv(ones, 0) if world.rank else dist.all_reduce(ones)
    ones.item()


def test_batch_lacks_its_peer(world, start):
    """failed: ^deadlock: rank 1 has finished, but rank 0 still waits for it in recv from rank 1"""
    ones = start()
    if world.rank == 0:
        for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, ones, 1)]):
            work.wait()
        ones.item()


@pytest.mark.ranks(3, init=False)
def test_orders_that_only_look_crossed(world, start):
    """passed"""
    ones, first, second = start(groups=2)
    late = dist.new_group([0, 2])
    if world.rank == 2:
        time.sleep(LONG)
    sums = {first: ones.clone(), second: ones.clone()}
    if world.rank == 0:  # the call on the side stream must not count as holding up item()
        with torch.get_device_module().stream(torch.get_device_module().Stream()):
            dist.all_reduce(torch.ones(1, device=world.device), group=first)
        order = [second]
    else:
        order = [second, first]
    if world.rank != 1:
        dist.all_reduce(ones, group=late)
    for group in order:
        dist.all_reduce(sums[group], group=group)
        assert sums[group].item() == 3
    torch.accelerator.synchronize()


@pytest.mark.ranks(3, init=False)
def test_batches_in_a_ring_behind_a_slow_rank(world, start):
    """passed"""
    ones = start()
    for pause in (0, LONG * (world.rank == 2)):
        time.sleep(pause)
        send = dist.P2POp(dist.isend, ones, (world.rank + 1) % 3)
        recv = dist.P2POp(dist.irecv, got := torch.zeros_like(ones), (world.rank - 1) % 3)
        for work in dist.batch_isend_irecv([send, recv]):
            work.wait()
        assert got.item() == 1


def test_another_thread_makes_the_call(world, start):
    """passed"""
    ones, *groups = start(groups=2)
    mine, theirs = groups[:: -1 if world.rank else 1]

    def answer():
        time.sleep(LONG)
        torch.accelerator.set_device_index(world.rank)
        with torch.get_device_module().stream(torch.get_device_module().Stream()):
            dist.all_reduce(other := torch.ones(1, device=world.device), group=theirs)
            other.item()

    (thread := threading.Thread(target=answer)).start()
    dist.all_reduce(ones, group=mine)
    assert ones.item() == 2
    thread.join()


@rankwise.allow("unmatched")
def test_abort_frees_the_stream(world, start):
    """passed"""
    ones, group = start(groups=1)
    if world.device.type != "cuda":
        return  # XCCL ignores an abort
    if world.rank == 0:
        dist.all_reduce(ones.clone(), group=group)
    else:
        time.sleep(LONG / 4)
    dist.distributed_c10d._abort_process_group(group)
    time.sleep(LONG * world.rank)
    dist.all_reduce(ones)
    assert ones.item() == 2


def test_short_timeout_is_left_to_fire(world, start, monkeypatch):
    """passed"""
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    ones = start()
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="time"):
            dist.all_reduce(ones, async_op=True).wait(timedelta(seconds=LONG))
    else:
        dist.distributed_c10d._get_default_store().wait(["over"])
    dist.distributed_c10d._get_default_store().set("over", "")


def test_reads_give_what_they_gave(world, start):
    """passed"""
    ones = start()
    for value, dtype in ((2**63 + 1, torch.uint64), (True, torch.bool), (1j, torch.cfloat)):
        got = torch.tensor(value, dtype=dtype).item()
        assert (got, type(got)) == (value, type(value))
    assert (2**ones).tolist() == [2] and torch.allclose(ones, ones + 0.1, atol=0.2)
    with torch.inference_mode():
        assert torch.equal(ones.nonzero().cpu(), torch.tensor([[0]]))
    torch.nn.LazyLinear(1).cpu()  # its parameters allow only certain methods

    class Subclass(torch.Tensor):
        pass

    compiled = torch.compile(lambda x: x.cpu() + 1, backend="eager", fullgraph=True)
    assert compiled(ones).item() == compiled(ones.as_subclass(Subclass)).item() == 2
