"""Tests that launch their own ranks, for --rankwise-adopt. Each docstring states the verdict."""

import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher import LaunchConfig, elastic_launch
from torch.multiprocessing import start_processes

import rankwise

IMPORTER = os.getpid()
random.seed(7)


def join(rank, path, size=2):
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=size)


def test_closure_and_results_at_several_sizes():
    """passed"""
    data = torch.arange(12.0)

    def total(rank, size):
        dist.init_process_group("gloo")
        data.add_(1)  # its own copy
        part = data.chunk(size)[rank].sum()
        dist.all_reduce(part)
        return {"rank": rank, "total": part}

    for size in (1, 2, 3):
        results = rankwise.spawn(total, (size,), nprocs=size)
        assert results == [{"rank": rank, "total": (data + 1).sum()} for rank in range(size)]


def test_spawn_shares_what_is_shared():
    """passed"""
    shared, queue = torch.zeros(2).share_memory_(), mp.get_context("spawn").SimpleQueue()

    def mark(rank):
        shared[rank] = 1
        queue.put(rank)

    rankwise.spawn(mark, nprocs=2)
    assert shared.tolist() == [1, 1]
    assert {queue.get(), queue.get()} == {0, 1}


def test_spawn_failure():
    """failed: ^rank 1 failed: ZeroDivisionError.*1 - rank.*Rerun: .*::test_spawn_failure"""
    rankwise.spawn(lambda rank: 1 / (1 - rank), nprocs=2)


@pytest.mark.xfail(raises=AssertionError)
def test_xfail_hides_no_crash_in_spawn():
    """failed: SIGABRT"""
    rankwise.spawn(lambda rank: os.abort())


@pytest.mark.xfail(raises=KeyError)
def test_xfail_sees_the_exception_in_spawn():
    """xfailed"""
    rankwise.spawn(lambda rank: {}[rank])


def test_unpicklable_result():
    """failed: its result, a lock, cannot be pickled.*return tensors"""
    rankwise.spawn(lambda rank: threading.Lock())


def test_unpicklable_closure():
    """failed: ^spawn cannot send.*inside the function"""
    lock = threading.Lock()
    rankwise.spawn(lambda rank: lock.locked())


@pytest.mark.ranks(2, init=False)
def test_own_group(world):
    """passed"""
    assert world.group is None
    assert dist.is_torchelastic_launched()
    dist.init_process_group("gloo")
    assert world.group.size() == 2


def describe(rank, queue, shared, pipe):
    shared[rank] = rank + 1
    print("said by", rank)
    warnings.warn("no filter of pytest's applies here", stacklevel=1)
    queue.put(
        (os.getpid() != IMPORTER, random.random(), torch.rand(1).item(), "RANK" in os.environ)
    )
    pipe.send(rank)
    sys.exit(0)


@pytest.mark.filterwarnings("error:no filter")
def test_children_are_like_torchs(capfd):
    """passed"""
    context, shared = mp.get_context("spawn"), torch.zeros(2)
    queue, (near, far) = context.Queue(), context.Pipe()
    assert mp.spawn(describe, (queue, shared, far), nprocs=2) is None
    forked, seeded, unseeded, has_rank = zip(queue.get(), queue.get(), strict=True)
    assert all(forked) and not any(has_rank)
    assert seeded[0] == seeded[1] and unseeded[0] != unseeded[1]
    assert shared.tolist() == [1, 2] and {near.recv(), near.recv()} == {0, 1}
    output = capfd.readouterr()
    assert sorted(output.out.splitlines()) == ["said by 0", "said by 1"]
    assert "no filter" in output.err


def end(rank, path, how):
    join(rank, path)
    dist.barrier()
    if rank == 1:
        {"raise": lambda: {}["key"], "exit": lambda: sys.exit(3), "abort": os.abort}[how]()
    dist.barrier()


def test_exception_types(tmp_path):
    """passed"""
    with pytest.raises(mp.ProcessRaisedException, match="KeyError: 'key'") as raised:
        start_processes(end, (tmp_path / "a", "raise"), 2)
    assert raised.value.error_index == 1
    for how, code, name in [("exit", 3, None), ("abort", -6, "SIGABRT")]:
        with pytest.raises(mp.ProcessExitedException, match="process 1 terminated") as exited:
            mp.spawn(end, (tmp_path / how, how), 2)
        assert (exited.value.exit_code, exited.value.signal_name) == (code, name)


def cross(rank, path):
    join(rank, path)
    dist.recv(torch.ones(1), 1 - rank)


def test_deadlock_is_no_exception_of_torchs(tmp_path):
    """failed: ^deadlock"""
    with pytest.raises(mp.ProcessRaisedException):
        mp.spawn(cross, (tmp_path / "store",), 2)


def test_lambda_is_refused_as_by_torch():
    """failed: pickle|local object"""
    mp.spawn(lambda rank: None)


def test_forks_inherit_the_tests_state(monkeypatch):
    """passed"""
    queue, lock = mp.get_context("fork").Queue(), threading.Lock()
    monkeypatch.setattr(os, "patched", "here", raising=False)
    torch.manual_seed(3)

    def tell(rank):
        queue.put((os.patched, lock.locked(), torch.initial_seed()))

    start_processes(tell, nprocs=2, start_method="fork")
    assert [queue.get(), queue.get()] == [("here", False, 3)] * 2


def test_forks_that_deadlock(tmp_path):
    """failed: ^deadlock"""
    start_processes(cross, (tmp_path / "store",), 2, join=False, start_method="fork").join()


def test_launch_of_another_program():
    """failed: Unknown rendezvous|not registered"""
    # Left to torch, which refuses this backend before its store would listen on every interface.
    elastic_launch(LaunchConfig(1, 1, 1, rdzv_backend="none"), "true")()


def serve(rank, requests, replies):
    while (request := requests.get()) is not None:
        replies.put(2 * request)


def test_without_joining_a_killed_rank_spares_its_peer():
    """passed"""
    context = mp.get_context("spawn")
    queues = [(context.Queue(), context.Queue()) for _ in range(2)]
    running = mp.spawn(serve_own, (queues,), nprocs=2, join=False)
    assert isinstance(running, mp.ProcessContext)
    os.kill(running.pids()[1], signal.SIGKILL)
    running.processes[1].join()
    assert running.processes[1].exitcode == -signal.SIGKILL
    time.sleep(2.5)
    queues[0][0].put(21)
    assert queues[0][1].get(timeout=30) == 42
    with pytest.raises(mp.ProcessExitedException, match="SIGKILL"):
        while not running.join():
            pass


def serve_own(rank, queues):
    serve(rank, *queues[rank])


def half(rank, first, path):
    store = dist.FileStore(str(path), 2)
    store.get("go")
    dist.init_process_group("gloo", store=store, rank=first + rank, world_size=2)
    time.sleep(2 * first)
    dist.barrier()


def test_two_launches_and_the_parent_take_part(tmp_path):
    """passed"""
    halves = [mp.spawn(half, (first, tmp_path / "store"), join=False) for first in (0, 1)]
    assert not halves[0].join(timeout=2)
    store = dist.FileStore(str(tmp_path / "store"), 3)
    store.set("go", "")
    assert [each.join() for each in halves] == [True, True]


def step(failures):
    dist.init_process_group("gloo")
    dist.barrier()
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    assert dist.get_rank() == 0 or restarts >= failures, "not yet"
    return dist.get_rank(), restarts


def test_elastic_launch_returns_and_restarts():
    """passed"""
    assert elastic_launch(LaunchConfig(1, 1, 2, max_restarts=1), step)(1) == {0: (0, 1), 1: (1, 1)}


def test_elastic_launch_raises():
    """passed"""
    with pytest.raises(ChildFailedError, match="not yet") as raised:
        elastic_launch(LaunchConfig(1, 1, 2, max_restarts=0), step)(1)
    assert raised.value.get_first_failure()[0] == 1


SCRIPT = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
os.write(1, f"<{sys.argv[1]} {dist.get_rank()}>".encode())  # torch 2.10 prints there too
if sys.argv[1] == "cross":
    dist.recv(torch.ones(1), 1 - dist.get_rank())
"""


def test_torchrun_child_that_deadlocks(tmp_path):
    """passed"""
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "train.py"]
    done = subprocess.run([*command, "cross"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert sorted(re.findall("<(.*?)>", done.stdout)) == ["cross 0", "cross 1"]
    assert "deadlock: rank 0 waits in recv from rank 1" in done.stderr


def test_torchrun_in_a_shell(tmp_path):
    """passed"""
    (tmp_path / "train.py").write_text(SCRIPT)
    command = "echo 'a; torchrun b' && X=1 torchrun --standalone train.py 'c d'"
    said = subprocess.check_output(command, shell=True, cwd=tmp_path, text=True)
    assert said.startswith("a; torchrun b\n") and said.endswith("<c d 0>")


def test_torchrun_in_a_shell_script(tmp_path):
    """passed"""
    (tmp_path / "train.py").write_text(SCRIPT)
    script = tmp_path / "run it"
    script.write_text('#!/bin/bash\nX="a b" \\\n  torchrun --nproc_per_node=$N train.py "$@"\n')
    script.chmod(0o700)
    options = {"cwd": tmp_path, "env": {**os.environ, "N": "2"}, "text": True, "timeout": 200}
    done = subprocess.run([script, "cross"], capture_output=True, **options)
    assert done.returncode == 1
    assert "deadlock: rank 0 waits in recv from rank 1" in done.stderr


def is_a_daemon(rank):
    process = mp.current_process()
    assert (process.name, process.daemon) == ("SpawnProcess-1", True)
    raise KeyboardInterrupt


def test_a_worker_knows_itself_and_ends_on_an_interrupt():
    """passed"""
    mp.spawn(is_a_daemon, daemon=True)


def fails_as_pytest_does(rank):
    pytest.fail("no Exception")


def test_what_torch_does_not_catch_is_an_exit():
    """passed"""
    with pytest.raises(mp.ProcessExitedException, match="exit code 1"):
        mp.spawn(fails_as_pytest_does)


def skips(rank):
    pytest.skip("to torch this is an error")


def test_a_skip_in_a_worker_skips_nothing():
    """failed: exit code 1.*to torch this is an error"""
    mp.spawn(skips)


def asks_for_a_key(rank, path):
    dist.FileStore(path, -1).get("plan")


def test_a_thread_of_the_test_may_set_a_key(tmp_path):
    """passed"""
    store = dist.FileStore(path := str(tmp_path / "store"), -1)
    server = threading.Thread(target=lambda: (time.sleep(3), store.set("plan", "go")))
    server.start()
    mp.spawn(asks_for_a_key, (path,))
    server.join()
