"""Backends of any name or making, and ranks that a test numbers. Docstrings state the verdicts."""

import threading
import time
from concurrent import futures
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._C._distributed_c10d import _create_work_from_future

pytestmark = pytest.mark.ranks(3, init=False, checks="strict")
four = pytest.mark.ranks(4, init=False, checks="strict")


def op(odd):
    return dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM


def join(folder, number, size, backend="gloo", name="store", **options):
    store = dist.FileStore(str(folder / name), size)
    dist.init_process_group(backend, store=store, rank=number, world_size=size, **options)


def leave():
    dist.barrier()
    dist.destroy_process_group()


def gloo(folder, number, size, prefix="", seconds=300):
    store = dist.PrefixStore(prefix, dist.FileStore(str(folder / "by_hand"), -1))
    return dist.ProcessGroupGloo(store, number, size, timedelta(seconds=seconds))


def done(result):
    future = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


class Slow(dist._Work):
    def wait(self, timeout=None):
        time.sleep(2)
        return True


class Alone(dist.ProcessGroup):
    """It needs no peer for anything."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)

    def allreduce(self, tensors, opts=None):
        return done(tensors)

    def send(self, tensors, peer, tag):
        return Slow()

    def recv(self, tensors, peer, tag):
        return done(tensors)


class Relay(dist.ProcessGroup):
    """It hands each call to a gloo of its own."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.inner = dist.ProcessGroupGloo(store, rank, size, timeout)

    def allreduce(self, tensors, opts):
        return self.inner.allreduce(tensors, opts)

    def allgather(self, outputs, inputs, opts):
        return self.inner.allgather(outputs, inputs, opts)

    def broadcast(self, tensors, opts):
        return self.inner.broadcast(tensors, opts)

    def getBackendName(self):
        return "relay"

    def getGroupName(self):
        return self.label

    def setGroupName(self, name):
        self.label = name


def register(name):
    makers = {"alone": Alone, "relay": Relay, "renamed": dist.ProcessGroupGloo}
    dist.Backend.register_backend(name, makers[name], devices=["cpu"])
    return name


@pytest.mark.parametrize("name", ["alone", "relay", "renamed"])
def test_backend_of_another_name(world, tmp_path, name):
    """failed: ^mismatched collectives: rank 1 .* with MAX, but ranks 0, 2 call it with SUM"""
    join(tmp_path, world.rank, 3, register(name))
    dist.all_reduce(torch.ones(2), op(world.rank == 1))


def test_work_that_a_python_group_hands_on(world, tmp_path):
    """passed"""
    join(tmp_path, world.rank, 3, register("relay"))
    total = torch.ones(2)
    dist.all_reduce(total)
    assert functional.all_reduce(total.add_(1), "sum", dist.group.WORLD).tolist() == [12, 12]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    for _ in range(3):
        model(total).sum().backward()


def test_unknown_waits_prove_no_deadlock(world, tmp_path):
    """passed"""
    join(tmp_path, world.rank, 3, register("alone"))
    dist.send(torch.ones(2), (world.rank + 1) % 3)
    dist.recv(torch.ones(2), (world.rank - 1) % 3)


def test_async_work_of_an_unknown_backend(world, tmp_path):
    r"""unchecked: ^rank 0 \(and ranks 1, 2\) has async work on Alone.*\(backends.py:\d+\)$"""
    join(tmp_path, world.rank, 3, register("alone"))
    dist.all_reduce(torch.ones(2), async_op=True).wait()


def test_fake_backend(world, tmp_path):
    """passed"""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if world.rank:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=3)
        dist.all_reduce(torch.ones(world.rank), group=dist.new_group([0, world.rank]))
        dist.destroy_process_group()
    time.sleep(0.5 * (world.rank == 0))
    join(tmp_path, world.rank, 3)
    leave()


def test_threads_that_stand_for_ranks(world):
    """unchecked: calls a ProcessLocalGroup"""
    from torch.testing._internal.distributed import multi_threaded_pg

    multi_threaded_pg._install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    store = dist.HashStore()

    def play(number):
        dist.init_process_group("threaded", rank=number, world_size=3, store=store)
        dist.all_reduce(torch.ones(1 + world.rank))

    with futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(play, range(3)))


def test_debug_wrapper(world, tmp_path):
    """failed: ^mismatched collectives: rank 2 .* with MAX"""
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    join(tmp_path, world.rank, 3)
    dist.all_reduce(torch.ones(2), op(world.rank == 2))


def test_backend_made_by_hand(world, tmp_path):
    """failed: ^mismatched collectives: rank 0 .* with MAX.*numbers rank 0 as 2"""
    backend, tensor = gloo(tmp_path, 2 - world.rank, 3), torch.ones(2)
    (backend.allreduce([tensor]) if world.rank else backend.allreduce(tensor, op(True))).wait()


def test_group_made_by_hand(world, tmp_path):
    """failed: ^mismatched collectives: rank 1 .* with int32"""
    group = dist.ProcessGroup(dist.HashStore(), world.rank, 3)
    kind = dist.ProcessGroup.BackendType.GLOO
    group._register_backend(torch.device("cpu"), kind, gloo(tmp_path, world.rank, 3))
    group.allreduce([torch.ones(2, dtype=torch.int32 if world.rank == 1 else None)]).wait()


@four
def test_backends_that_only_a_prefix_tells_apart(world, tmp_path):
    """passed"""
    time.sleep(0.3 * (world.rank in (1, 2)))
    backend = gloo(tmp_path, world.rank % 2, 2, str(world.rank // 2))
    backend.allreduce(torch.ones(1 + world.rank // 2), op(world.rank > 1)).wait()
    tensors = [torch.ones(2)]
    (backend.send(tensors, 0, 5) if world.rank % 2 else backend.recv_anysource(tensors, 5)).wait()
    backend.barrier().wait()


def test_deadlock_on_a_backend_made_by_hand(world, tmp_path):
    """failed: ^deadlock: rank 0 waits in recv from rank 1"""
    gloo(tmp_path, world.rank, 3).recv([torch.ones(1)], (world.rank + 1) % 3, 0).wait()


def test_short_timeout_of_a_backend_made_by_hand(world, tmp_path):
    """passed"""
    join(tmp_path, world.rank, 3)
    backend = gloo(tmp_path, world.rank, 3, seconds=3)
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            backend.barrier().wait()
    leave()


def test_group_whose_members_are_unknown(world):
    """unchecked: calls a Alone whose members rankwise cannot tell"""
    Alone(None, 0, 2, None).allreduce([torch.ones(1)])


def test_member_that_is_no_rank(world, tmp_path):
    """unchecked: ^rank 0 .* uses group 0, not all of whose members"""
    join(tmp_path, world.rank, 4, register("alone"))
    dist.all_reduce(torch.ones(1))


def test_permuted_ranks(world, tmp_path):
    """failed: ^mismatched collectives: rank 2 .* with MAX, but ranks 0, 1 .*rank 2 as 0"""
    join(tmp_path, (world.rank + 1) % 3, 3)
    dist.all_reduce(torch.ones(2), op(dist.get_rank() == 0))


def test_permuted_ranks_that_agree(world, tmp_path):
    """passed"""
    number = (world.rank + 1) % 3
    join(tmp_path, number, 3)
    pair = dist.new_group([0, 2])
    if number != 1:
        dist.broadcast(torch.ones(2), 2, pair)
        dist.send(torch.ones(3), 0) if number else dist.recv(torch.ones(3))
    sizes = [1, 2, 3]
    dist.all_to_all_single(torch.ones(6), torch.ones(3 * sizes[number]), sizes, [number + 1] * 3)
    leave()


def test_deadlock_of_permuted_ranks(world, tmp_path):
    """failed: ^deadlock: rank 2 has finished, but rank 0 still waits for it in recv from rank 2"""
    join(tmp_path, (world.rank + 1) % 3, 3)
    dist.barrier()
    if world.rank == 0:
        dist.recv(torch.ones(1), 0)


@four
def test_disjoint_worlds(world, tmp_path):
    """failed: ^mismatched collectives: rank 3 .* with MAX, but rank 1 calls it with SUM"""
    join(tmp_path, world.rank // 2, 2, name=f"store{world.rank % 2}")
    dist.all_reduce(torch.ones(1 + world.rank % 2), op(world.rank == 3))


@pytest.mark.parametrize("members", [[(0, 2), (1, 2), (2, 1, 0)]])
def test_one_world_after_another(world, tmp_path, members):
    """passed"""
    time.sleep(2 * (world.rank == 2))
    for count, ranks in enumerate(members):
        if world.rank in ranks:
            join(tmp_path, ranks.index(world.rank), len(ranks), name=f"store{count}")
            dist.all_reduce(torch.ones(count + 1), group=dist.new_group())
            leave()


def test_smaller_world_after_a_whole_one(world, tmp_path):
    """failed: ^mismatched collectives: rank 2 .* with MAX, but rank 1 calls it with SUM"""
    join(tmp_path, world.rank, 3)
    leave()
    if world.rank:
        join(tmp_path, world.rank - 1, 2, name="again")
        dist.all_reduce(torch.ones(2), op(world.rank == 2))


def test_smaller_world_that_nobody_joins(world, tmp_path):
    """failed: ^deadlock: .*rank 2 still waits .* in init_process_group"""
    if world.rank == 2:
        join(tmp_path, 0, 2)


def test_second_try_at_joining(world, tmp_path):
    """failed: ^mismatched collectives: rank 0 .* with MAX"""
    with pytest.raises(RuntimeError):
        join(tmp_path, 0, 3, name=f"nobody{world.rank}", timeout=timedelta(seconds=0.2))
    join(tmp_path, world.rank, 3)
    dist.all_reduce(torch.ones(2), op(world.rank == 0))


def test_group_order_on_another_thread(world, tmp_path):
    """failed: ^hazard: rank 1 .*group-order"""
    join(tmp_path, world.rank, 3)
    groups = [dist.new_group(), dist.new_group()][:: -1 if world.rank == 1 else 1]

    def step():
        for work in [dist.all_reduce(torch.ones(1), group=g, async_op=True) for g in groups]:
            work.wait()

    thread = threading.Thread(target=step)
    thread.start()
    thread.join()


@pytest.mark.ranks(3, continuous=True)
def test_recvs_that_compete(world):
    """unchecked: ^rank 0 has several recvs open"""
    if world.rank == 0:
        for work in [dist.irecv(torch.ones(3)), dist.irecv(torch.ones(3))]:
            work.wait()
    else:
        dist.send(torch.ones(world.rank), 0)


@pytest.mark.ranks(3, continuous=True)
def test_next_on_the_same_ranks_is_a_plain_pass(world):
    """passed"""
    dist.barrier()
