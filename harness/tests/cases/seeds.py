"""Which ranks draw the same numbers, with default settings. Each docstring states the verdict."""

import random
import subprocess
import sys

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.testing._internal import common_distributed as upstream

import rankwise
from rankwise import faults


def draw(*_):
    return [random.random(), numpy.random.rand(), torch.rand(1).item()]


def of_all_ranks():
    dist.all_gather_object(drawn := [None] * dist.get_world_size(), draw())
    return drawn


def assert_all_differ(draws):
    numbers = [number for each in draws for number in each]
    assert len(draws) > 1 and len(set(numbers)) == len(numbers)


def note(rank, folder):
    with open(folder / "drawn", "a") as file:
        print(*draw(), file=file)


def noted(folder):
    return [line.split() for line in (folder / "drawn").read_text().splitlines()]


@pytest.mark.ranks(3)
def test_function(world):
    """passed"""
    assert torch.initial_seed() == 1234 + world.rank
    assert_all_differ(of_all_ranks())


@pytest.mark.ranks(2, seeds="same")
def test_same_on_request(world):
    """passed"""
    first, second = of_all_ranks()
    assert first == second


@pytest.fixture(scope="module")
@rankwise.outside_ranks
def of_fixture():
    return rankwise.spawn(draw, nprocs=2)


@pytest.mark.ranks(2)
def test_function_and_its_fixture(world, of_fixture):
    """passed"""
    assert_all_differ([*of_fixture, *of_all_ranks()])


def test_drawn(of_fixture):
    """passed"""
    draws = [*of_fixture, *rankwise.spawn(draw, nprocs=2), *rankwise.spawn(draw, nprocs=2)]
    assert_all_differ(draws)
    print("drawn", draws)


def test_adopted_spawns(tmp_path):
    """passed"""
    for _ in range(2):
        torch.multiprocessing.spawn(note, (tmp_path,), nprocs=2)
    assert_all_differ(noted(tmp_path))


def test_adopted_torchruns(tmp_path):
    """passed"""
    (tmp_path / "train.py").write_text("import torch\nprint(torch.rand(1).item())")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "train.py"]
    assert_all_differ([subprocess.check_output(command, cwd=tmp_path).split() for _ in range(2)])


@pytest.mark.ranks(2, then=2)
def test_stages(world, tmp_path):
    """passed"""
    note(world.rank, tmp_path)
    dist.barrier()
    assert len(noted(tmp_path)) == 2 * (world.stage + 1)
    assert_all_differ(noted(tmp_path))


@pytest.mark.ranks(2, faults=[faults.kill(rank=1, at="step")], restarts=1)
def test_restart(world, tmp_path):
    """passed"""
    note(world.rank, tmp_path)
    dist.barrier()
    assert_all_differ(noted(tmp_path))
    faults.step()
    dist.barrier()


class LikePyTorchs:
    world_size = 2

    def test_equal(self):
        """passed"""
        assert torch.initial_seed() == 1234


class TestContinuous(LikePyTorchs, rankwise.MultiProcContinuousTest):
    pass


class TestAdopted(LikePyTorchs, upstream.MultiProcessTestCase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()


class TestLaunchInSetUp(LikePyTorchs, rankwise.MultiProcessTestCase):
    def setUp(self):
        assert rankwise.spawn(lambda _: torch.initial_seed()) != [1234]


@rankwise.with_comms
class TestRestart(rankwise.MultiProcessTestCase):
    world_size = 2

    @faults.inject(faults.kill(rank=1, at="step"), restarts=1)
    def test_equal_ranks_draw_other_numbers(self):
        """passed"""
        first, second = of_all_ranks()
        assert first == second
        (self.shared_dir / "drawn").touch()
        assert list(map(str, first)) not in noted(self.shared_dir)
        dist.barrier()
        with open(self.shared_dir / "drawn", "a") as file:
            print(*first, file=file)
        faults.step()
        dist.barrier()
