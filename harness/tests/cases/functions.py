"""Plain pytest functions on ranks. Each docstring states the verdict of every id of its test."""

import os
import sys
import threading
import unittest
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed import rpc

from rankwise import expect_exit, expect_failure

runs = []


@pytest.fixture
def own_rank(world):
    assert "RANK" in os.environ, "a fixture ran in the parent"
    return torch.tensor([float(world.rank)])


@pytest.fixture
def breaks_on_rank_one(world):
    yield
    assert world.rank != 1, "torn"


@pytest.fixture(scope="module")
def subgroup(world):
    runs.append("subgroup")
    return dist.new_group([0, 1])


@pytest.mark.ranks(2, 4)
def test_sum(world, own_rank):
    """passed"""
    dist.all_reduce(own_rank, group=world.group)
    assert own_rank.item() == sum(range(world.size))
    assert world.device == torch.device("cpu")


def test_fixture_alone_is_enough(world):
    """passed"""
    assert dist.get_world_size() == world.size == 4


@pytest.mark.ranks(2)
def test_mark_alone_is_enough():
    """failed: ^rank 1 failed: AssertionError: assert 1 == 0.*Rerun: .*enough\\[ranks2\\]'"""
    assert dist.get_rank() == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize("value", [threading.Lock(), lambda: 1])
def test_unpicklable(world, value):
    """passed"""
    assert callable(value) or value.acquire(blocking=False)


@pytest.mark.parametrize("size", [pytest.param(3, marks=pytest.mark.ranks(3))])
def test_mark_of_one_parameter(size):
    """passed"""
    assert dist.get_world_size() == size


@pytest.mark.ranks(2)
def test_builtin_fixtures(world, tmp_path, tmp_path_factory, monkeypatch, capsys):
    """passed"""
    (tmp_path / str(world.rank)).touch()
    assert not list(tmp_path_factory.mktemp("own").iterdir())
    monkeypatch.setenv("SET", "1")
    print("said")
    assert capsys.readouterr().out == "said\n"
    dist.barrier()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


@pytest.mark.ranks(4, then=2)
def test_save_on_four_load_on_two(world, tmp_path):
    """passed"""
    state = {"weight": torch.arange(8.0) * (1 - world.stage)}
    assert world.size == (4, 2)[world.stage]
    (checkpoint.save, checkpoint.load)[world.stage](state, checkpoint_id=tmp_path)
    assert state["weight"].tolist() == list(range(8))


@pytest.mark.ranks(3, then=2)
def test_second_stage_counts(world):
    """failed: ^rank 0 .*assert 1 == 0"""
    assert world.stage == 0


@pytest.mark.ranks(2, rpc=True)
def test_rpc(world):
    """passed"""
    assert rpc.rpc_sync(f"worker{1 - world.rank}", os.getenv, ("RANK",)) == str(1 - world.rank)


@pytest.mark.ranks(2)
def test_dynamo_does_not_compile_the_tracing(world):
    """passed"""
    from torch._dynamo.convert_frame import input_codes

    @torch.compile(backend="eager")
    def step(x):
        x = x + 1
        dist.all_reduce(x, async_op=True).wait()
        return x * 2

    assert step(torch.zeros(1)).item() == 4
    compiled = {ref().co_filename for ref in input_codes.seen if ref()}
    assert __file__ in compiled
    assert not [path for path in compiled if "/rankwise/_" in path]


@pytest.mark.ranks(2)
def test_own_children(world):
    """passed"""
    loader = torch.utils.data.DataLoader(range(4), num_workers=1)
    assert [batch.item() for batch in loader] == [0, 1, 2, 3]


@pytest.mark.ranks(2)
def test_fixture_teardown(breaks_on_rank_one):
    """failed: ^rank 1 failed during teardown: AssertionError: torn"""


@pytest.mark.ranks(2)
def test_missing_fixture(nothing):
    """failed: fixture 'nothing' not found"""


@pytest.mark.ranks(2)
def test_subtest(world, subtests):
    """failed: ^rank 1 failed in .*assert 1 == 0"""
    with subtests.test(n=1):
        assert world.rank == 0


@pytest.mark.ranks(2)
async def test_coroutine(world):
    """failed: body never ran"""


@pytest.mark.ranks(2)
def test_exit_zero(world):
    """failed: ^rank 1 exited with code 0 in mid-test"""
    if world.rank:
        sys.exit(0)


@pytest.mark.ranks(2)
@expect_exit(3)
def test_expected_exit(world):
    """passed"""
    dist.barrier()
    sys.exit(3)


@pytest.mark.ranks(2)
def test_deadlock(world):
    """failed: ^deadlock: rank 0 waits in recv from rank 1"""
    dist.recv(torch.ones(1), 1 - world.rank)


@pytest.mark.ranks(2)
@pytest.mark.skipif(True, reason="by mark")
def test_skip_mark(world):
    """skipped: ^by mark"""


@pytest.mark.ranks(2)
def test_skip(world):
    """skipped: ^by call"""
    pytest.skip("by call")


@pytest.mark.ranks(2)
@pytest.mark.xfail(raises=LookupError, reason="known", strict=True)
def test_xfail(world):
    """xfailed: ^known"""
    assert world.rank or {}["key"]


@pytest.mark.ranks(2)
@pytest.mark.xfail(raises=LookupError)
def test_xfail_hides_no_other_error(world):
    """failed: ValueError"""
    raise (KeyError, ValueError)[world.rank]


@pytest.mark.ranks(2)
@pytest.mark.xfail(strict=True, reason="known")
def test_xpass(world):
    """failed: XPASS"""


@pytest.mark.ranks(2)
def test_xfail_by_call(world):
    """xfailed: ^by call"""
    pytest.xfail("by call")


@pytest.mark.ranks(2)
def test_xfail_by_call_hides_no_crash(world):
    """failed: SIGABRT"""
    os.abort() if world.rank else pytest.xfail("by call")


@pytest.mark.ranks(2)
def test_xfail_added_in_a_rank(request):
    """xfailed: ^late"""
    request.applymarker(pytest.mark.xfail(reason="late"))
    raise ValueError


@pytest.mark.ranks(2)
@expect_failure("known", match="KeyError")
def test_expect_failure(world):
    """xfailed: ^known"""
    raise KeyError


@pytest.mark.ranks(2)
def test_warning(world):
    """passed"""
    warnings.warn("said by every rank", DeprecationWarning, stacklevel=1)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("error:strict")
def test_warning_as_error(world):
    """failed: ^rank 1 failed: UserWarning: strict"""
    warnings.warn("strict" if world.rank else "mild", stacklevel=1)


@pytest.mark.ranks(2, continuous=True)
@pytest.mark.parametrize("step", [1, 2, 3])
def test_continuous(world, subgroup, monkeypatch, step):
    """passed"""
    monkeypatch.setenv("UNDONE", "1")
    runs.append(step)
    assert runs == ["subgroup", *range(1, step + 1)]


@pytest.mark.ranks(2, continuous=True)
def test_continuous_leak(world):
    """leaked: default dtype"""
    torch.set_default_dtype(torch.float64)


@pytest.mark.ranks(2)
class TestMethods:
    def test_method(self, world):
        """failed: ^rank 1"""
        assert world.rank == 0


@pytest.mark.ranks(2)
class TestUnittest(unittest.TestCase):
    def test_would_run_without_ranks(self):
        """failed: derive from MultiProcessTestCase"""
