"""Tests with faults on purpose. Each docstring states the verdict."""

import os
import shutil
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise import faults

KILL = faults.kill(rank=1, nth=2)


def with_faults(*planned, size=2, **options):
    return pytest.mark.ranks(size, faults=planned, **options)


def reduce(times=1):
    for _ in range(times):
        dist.all_reduce(torch.ones(1))


@with_faults(KILL)
def test_the_kill_comes_exactly_at_its_point(world):
    """passed"""
    reduce()
    with pytest.raises(RuntimeError):
        dist.broadcast(torch.ones(1), 1)


@with_faults(KILL)
def test_a_survivor_that_cannot_cope(world):
    r"""failed: ^rank 0 failed: RuntimeError.*rank 1 killed before the all_reduce.*restarts=1"""
    reduce(2)


@with_faults(faults.kill(rank=1, at="lost"), size=3)
def test_survivors_that_deadlock(world):
    """failed: ^deadlock: rank [02] waits in recv"""
    faults.step("lost")
    dist.recv(torch.ones(1), 2 - world.rank)


@with_faults(KILL)
def test_a_death_that_was_not_planned(world):
    """failed: ^rank 0 was killed by SIGKILL"""
    reduce()
    with pytest.raises(RuntimeError):
        reduce()
    os.kill(os.getpid(), signal.SIGKILL)


@with_faults(faults.kill(rank=1, nth=3))
def test_a_point_that_never_comes(world):
    r"""failed: ^the fault kill\(rank=1, nth=3\) never fired: rank 1 came to 'collective' 2 times"""
    reduce(2)


@pytest.mark.xfail(reason="no mark excuses it")
@with_faults(faults.kill(rank=1, at="misspelt", nth="each"))
def test_each_of_no_points(world):
    """failed: never fired"""


@with_faults(faults.kill(rank=1, attempt=1), restarts=1)
def test_an_attempt_that_never_comes(world):
    """failed: never fired: the ranks were not started again"""
    reduce()


@with_faults(faults.kill(node=0))
def test_nobody_is_left(world):
    """failed: ^no rank survived"""
    reduce()


@with_faults(faults.kill(rank=2))
def test_no_such_rank(world):
    """failed: cannot happen: there are only 2 ranks"""


@with_faults(faults.partition(nodes=[1]))
def test_no_such_node(world):
    """failed: there is only one node"""


@with_faults(KILL, restarts=1)
def test_the_restart_is_judged(world):
    """failed: ^rank 0 failed: AssertionError: resumed badly.*rank 1 killed"""
    assert world.restarts == 0 or world.rank, "resumed badly"
    reduce(2)


@with_faults(KILL, restarts=1)
def test_a_restart_hides_no_bug_of_a_survivor(world):
    """failed: ^rank 0 failed: ZeroDivisionError"""
    try:
        reduce(2)
    except RuntimeError:
        print(1 / 0)


@with_faults(KILL, restarts=1)
def test_nor_a_failure_before_the_fault(world):
    """failed: ^rank 0 failed: RuntimeError: timed out"""
    if world.rank == world.restarts == 0:
        raise RuntimeError("timed out")
    reduce(2)


@pytest.mark.parametrize("sees_it", [False, True])
@with_faults(faults.kill(rank=1, at="step"), restarts=1)
def test_nor_a_survivor_that_fails_late(world, sees_it):
    """failed: ^rank 0 failed: ZeroDivisionError"""
    faults.step()
    if world.restarts == 0:
        if sees_it:
            with pytest.raises(RuntimeError):
                reduce()
        time.sleep(3)
        print(1 / 0)


@with_faults(KILL, size=3, then=1)
def test_nor_does_a_next_stage(world):
    """failed: ^rank 2 failed: ZeroDivisionError"""
    if world.stage == 0:
        pair = dist.new_group([0, 1])
        dist.barrier()
        if world.rank < 2:
            dist.barrier(pair)
        time.sleep(4)
        print(1 / 0)


@rankwise.time_limit(10)  # for so long the survivor that sleeps is waited for
@with_faults(KILL, size=4, restarts=1)
def test_survivors_may_go_down_in_their_own_ways(world):
    """passed"""
    try:
        reduce(2)
    except RuntimeError as error:
        if world.rank == 0:
            raise OSError("a peer is lost") from error
        if world.rank == 2:
            sys.exit(3)
        time.sleep(60)
    assert world.restarts == 1


@rankwise.time_limit(4)
@with_faults(faults.kill(rank=1, at="step"), restarts=1)
def test_a_survivor_that_never_ends(world):
    """passed"""
    faults.step()
    if world.restarts == 0:
        time.sleep(60)


@with_faults(faults.pause(rank=1, seconds=2.5))
def test_a_pause_is_no_deadlock(world):
    """passed"""
    began = time.monotonic()
    reduce()
    assert time.monotonic() - began > 2.4


@with_faults(faults.pause(rank=1, seconds=0.2))
def test_a_deadlock_after_a_pause_is_one(world):
    """failed: ^deadlock"""
    reduce()
    dist.recv(torch.ones(1), 1 - world.rank)


@with_faults(faults.partition(nodes=[1]), nodes=2)
def test_a_partition_that_nobody_would_notice(world):
    r"""failed: ^rank 0 \(and rank 1\) would not notice the fault.*timeout is 1800 s"""
    reduce()


@with_faults(faults.partition(nodes=[1], at="cut"), nodes=2, restarts=1)
def test_a_restart_heals(world):
    """passed"""
    faults.step("cut")
    dist.all_reduce(torch.ones(1), async_op=True).wait(timedelta(seconds=1 + 60 * world.restarts))
    assert world.restarts == 1


@with_faults(faults.slow(rank=1, nth=2, seconds=0.2))
def test_slow(world):
    """passed"""
    reduce()
    began = time.monotonic()
    reduce(3)
    assert time.monotonic() - began > 0.55


@with_faults(faults.kill(rank=0, at="write", path="b"), size=1, then=1)
def test_half_a_write_and_nothing_that_was_buffered(world, tmp_path):
    """passed"""
    if world.stage == 1:
        assert [(tmp_path / name).read_text() for name in "abc"] == ["whole", "1234", ""]
        return
    with open(tmp_path / "c", "w") as buffered:
        buffered.write("lost")
        (tmp_path / "a").write_text("whole")
        (tmp_path / "b").write_text("12345678")


@with_faults(faults.kill(rank=0, at="file", nth="each"), size=1, then=1)
def test_each_point_finds_the_gap(world, tmp_path):
    r"""failed: AssertionError: none at all.*before renaming new .*at="file", nth=4"""
    old, new = tmp_path / "old", tmp_path / "new"
    if world.stage == 0:
        old.touch()
        new.touch()
        old.unlink()
        new.rename(old)
    elif new.exists():
        assert old.exists(), "none at all"


@with_faults(faults.pause(rank=1, seconds=0.05), then=1)
def test_a_fault_that_is_over_excuses_nothing(world):
    """failed: ^rank 0 exited with code 1"""
    reduce()
    if world.rank == world.stage == 0:
        time.sleep(1)
        sys.exit("the loss is NaN")


@with_faults(faults.kill(rank=2, at="step"), size=3, then=1)
def test_nor_does_a_kill_excuse_a_mismatch_of_the_survivors(world):
    """failed: ^mismatched collectives: rank"""
    if world.stage == 0:
        pair = dist.new_group([0, 1])
        dist.barrier()
        faults.step()
        dist.all_reduce(torch.ones(1, dtype=[torch.float32, torch.int32][world.rank]), group=pair)


@with_faults(faults.pause(rank=1, at="step"), restarts=1)
def test_a_watchdog_may_end_its_rank(world):
    """passed"""
    faults.step()
    if world.restarts == 0:
        time.sleep(1.5)
        os._exit(1)


@with_faults(faults.kill(rank=1, at="step"))
def test_children_die_with_their_rank(world):
    """passed"""
    if world.rank == 1 and os.fork() == 0:
        time.sleep(600)
    faults.step()
    with pytest.raises(RuntimeError):
        reduce()


@with_faults(faults.partition(nodes=[1], nth=2, seconds=3.5), nodes=2)
def test_tcps_pause_after_a_partition_is_no_deadlock(world):
    """passed"""
    reduce(3)


@with_faults(faults.partition(nodes=[1], nth=2, seconds=0.3), nodes=2)
def test_a_deadlock_after_a_partition_is_found(world):
    """failed: ^deadlock: rank 0 waits in recv"""
    reduce(3)
    dist.recv(torch.ones(1), 1 - world.rank)


@with_faults(faults.kill(rank=0, at="write", path="copy"), size=1, then=1)
def test_a_copy_is_torn(world, tmp_path):
    """passed"""
    if world.stage == 0:
        (tmp_path / "original").write_text("1234")
        shutil.copy(tmp_path / "original", tmp_path / "copy")
    assert (tmp_path / "copy").read_text() == "12"


@faults.inject(faults.slow(rank=0, seconds=0.01))
@faults.inject(faults.kill(rank=0, at="never"))
@with_faults(faults.slow(rank=1, seconds=0.01))
def test_faults_add_up(world):
    """failed: ^the fault kill.* never fired"""
    reduce()


@faults.inject(KILL)
def test_faults_without_ranks():
    """failed: rankwise started no ranks"""


def count_steps(rank):
    for _ in range(3):
        faults.step()
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def test_spawn():
    """passed"""
    planned = [faults.kill(rank=0, at="step", nth=3)]
    assert rankwise.spawn(count_steps, nprocs=2, faults=planned) == [None, 0]
    assert rankwise.spawn(count_steps, nprocs=2, faults=planned, restarts=1) == [1, 1]


@pytest.fixture
def reference():
    return rankwise.spawn(count_steps)


@faults.inject(faults.kill(rank=1, at="step"))
def test_an_adopted_spawn_raises_and_only_the_first_has_the_faults(reference):
    """passed"""
    with pytest.raises(torch.multiprocessing.ProcessExitedException, match=r"1 .* SIGKILL"):
        torch.multiprocessing.spawn(count_steps, nprocs=2)
    torch.multiprocessing.spawn(count_steps, nprocs=2)


@faults.inject(KILL)
class TestIsolated(rankwise.MultiProcessTestCase):
    world_size = 2

    @property
    def nodes(self):
        return 2

    @faults.inject(restarts=1)
    def test_a_restart_has_a_new_store(self):
        """passed"""
        assert self.node == self.rank
        dist.init_process_group("gloo", f"file://{self.file_name}", rank=self.rank, world_size=2)
        reduce(2)
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"


class TestContinuous(rankwise.MultiProcContinuousTest):
    world_size = 2

    @faults.inject(KILL, restarts=1)
    def test_1_on_ranks_of_its_own(self):
        """passed"""
        reduce(2)
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"

    def test_2_spared(self):
        """passed"""
        reduce(3)
