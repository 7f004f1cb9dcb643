import dataclasses
import enum
import random
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from rankwise._assertions import assert_equal, assert_not_equal

NAN, INF = float("nan"), float("inf")


@dataclasses.dataclass
class Record:
    value: object
    note: str = dataclasses.field(default="", compare=False)


class Level(enum.IntEnum):
    LOW = 1


def same(actual, expected, **options):
    assert_equal(actual, expected, **options)
    with pytest.raises(AssertionError, match="Expected a difference"):
        assert_not_equal(actual, expected, **options)


def differ(actual, expected, **options):
    assert_not_equal(actual, expected, **options)
    with pytest.raises(AssertionError) as caught:
        assert_equal(actual, expected, **options)
    return str(caught.value)


def refused(error, match, actual, expected, **options):
    for assertion in (assert_equal, assert_not_equal):
        with pytest.raises(error, match=match):
            assertion(actual, expected, **options)


def verdict(assertion, *pair, **options):
    try:
        assertion(*pair, **options)
    except AssertionError:
        return "fail"
    except (TypeError, ValueError, RuntimeError):
        return "error"
    return "pass"


@pytest.fixture(scope="module")
def torch_case():
    from torch.testing._internal.common_utils import TestCase

    return TestCase()


def leaves():
    """Groups of values that are equal, or only just not."""
    grid = torch.arange(6.0).reshape(2, 3)
    numbers = [0, 1, 2, True, False, 1.0, 1 + 1e-6, 1 + 1e-4, 1.04, 1 + 0j, NAN, INF, -INF]
    return [
        [*numbers, 10**9, 10**9 + 1, np.float32(1), np.int64(2), np.bool_(True), None, "1"],
        [*numbers, *map(torch.tensor, numbers), torch.ones(1, 1), np.ones(1), np.array(2)],
        [
            *(grid + shift for shift in (0, 1e-6, 1e-4, 0.04, NAN, INF)),
            *(grid.to(kind) for kind in (torch.half, torch.bfloat16, torch.double, torch.long)),
            *(grid.double() + 1e-6, grid.t(), grid.t().contiguous().t(), grid.flatten(), grid[:0]),
            *(grid.to_sparse(), grid.to("meta"), grid.numpy(), grid.double().numpy()),
            *(torch.nn.Parameter(grid), grid.clone(), None),
        ],
        ["a", "b", "", b"a", b"z", [97], ["a"], None, torch.float32, torch.int8, int, float],
        [{1, 2}, {2, 1}, frozenset({1, 2}), {1}, [1, 2], range(1, 3), torch.Size([1, 2]), {1: 2}],
        [Record(1.0), Record(1 + 1e-7), Record(1, "x"), Record([1]), Record((1,)), Level.LOW, 1],
    ]


def nest(rng, groups, depth):
    if depth == 0:
        group = rng.choice(groups)
        first = rng.choice(group)
        return first, first if rng.random() < 0.3 else rng.choice(group)
    pairs = [nest(rng, groups, depth - 1) for _ in range(rng.randint(1, 2))]
    left, right = map(list, zip(*pairs, strict=True))
    if rng.random() < 0.05:
        right.pop()
    if rng.random() < 0.5:
        return left, tuple(right)
    return dict(enumerate(left)), OrderedDict(reversed(list(enumerate(right))))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(3))
def test_verdicts_are_those_of_torchs_own_test_case(torch_case, seed):
    rng, groups = random.Random(seed), leaves()
    seen = {"pass": 0, "fail": 0, "error": 0}
    for _ in range(2500):
        pair = nest(rng, groups, rng.choice([0, 0, 0, 1, 2]))
        options = dict(rng.choice([{}, {}, {"rtol": 0, "atol": 0}, {"rtol": 0.01, "atol": 0.03}]))
        for name in ("equal_nan", "exact_dtype", "exact_device", "exact_layout", "exact_stride"):
            if rng.random() < 0.25:
                options[name] = rng.random() < 0.5
        theirs = verdict(torch_case.assertEqual, *pair, **options)
        opposite = {"pass": "fail", "fail": "pass", "error": "error"}[theirs]
        assert verdict(assert_equal, *pair, **options) == theirs, (pair, options)
        assert verdict(assert_not_equal, *pair, **options) == opposite, (pair, options)
        seen[theirs] += 1
    assert min(seen["pass"], seen["fail"]) > 500, seen


@pytest.mark.filterwarnings("ignore")
def test_conversions_are_those_of_torchs_own_test_case(torch_case):
    def values():
        row = torch.tensor([1.0, 2.0])
        yield [row, row.half(), row.long(), row + 1, [1, 2], (1.0, 2.0), [1.5, 2], [1], [[1, 2]]]
        yield [row, row.numpy(), 1, True, torch.empty(0)]
        yield [np.array(["a", "b"]), np.array(["a", "c"]), ["a", "b"], np.array([1, "b"], object)]
        yield [row.storage(), row.clone().storage(), (row + 1).storage(), row.long().storage()]
        yield [torch.nested.nested_tensor([row, tail]) for tail in (row, row[:1], row[1:])]
        yield [torch.nn.ParameterList([row]), torch.nn.ParameterList([row + 1]), [row]]
        yield [torch.nn.ParameterDict({"w": row}), {"w": row}, {"w": row + 1}, {"v": row}]
        yield [x.to(kind) for x in (row, row * 2) for kind in (torch.float8_e5m2, torch.uint16)]
        yield [torch.quantize_per_tensor(x, 0.1, 0, torch.qint8) for x in (row, row + 1)]

    for group in values():
        for pair in ((left, right) for left in group for right in group):
            for exact_dtype in (True, None):
                theirs = verdict(torch_case.assertEqual, *pair, exact_dtype=exact_dtype)
                assert verdict(assert_equal, *pair, exact_dtype=exact_dtype) == theirs, pair


def test_lists_meet_tensors_and_arrays_at_any_depth():
    same({"k": torch.tensor([[1, 2]])}, {"k": [[1, 2]]})
    same(np.array([1.0, 2.0]), [1, 2])
    same(np.arange(3)[::-1], torch.tensor([2, 1, 0]))
    assert "At actual['k'][1]: 2 != 2.5" in differ({"k": torch.tensor([1, 2])}, {"k": [1, 2.5]})


def test_dataclasses_that_hold_tensors_are_compared_by_field():
    same(Record([torch.ones(2)], "a"), Record([torch.ones(2) + 1e-6], "b"))
    differ(Record(torch.ones(1)), Record(torch.ones(1, 1)))
    message = differ([Record({"w": torch.ones(2)})], [Record({"w": torch.zeros(2)})])
    assert message.startswith("At actual[0].value['w']: Tensor-likes are not close")


def test_tolerances_do_not_reach_into_bytes():
    differ(b"a", b"b", rtol=0, atol=1)


def test_exact_is_coalesced():
    loose = torch.sparse_coo_tensor([[0, 1]], [1.0, 2.0], (2,), check_invariants=True)
    same(loose, loose.coalesce())
    assert "is_coalesced" in differ(loose, loose.coalesce(), exact_is_coalesced=True)


def test_messages():
    assert differ(1, 2, msg="note") == "1 != 2\nnote"
    assert differ(1, 2, msg=lambda text: f"<{text}>") == "<1 != 2>"
    assert differ({"a": 1}, {"b": 1}) == "Keys differ: missing ['b'], unexpected ['a']"
    assert "  one\n- two" in differ("one\ntwo\n", "one\ntoo\n")
    assert differ([0] * 5, [1] * 5).endswith("At actual[2]: 0 != 1\n... and 2 more")
    with pytest.raises(AssertionError, match="1 equals 1\nnote"):
        assert_not_equal(1, 1, "note")


@pytest.mark.parametrize("pair", [(1, 2), ("a", "b"), ([], [1]), (torch.ones(2), torch.zeros(2))])
@pytest.mark.parametrize(
    "options", [{"rtol": 1}, {"atol": 1}, {"rtol": -1, "atol": 0}, {"rtol": 0, "atol": NAN}]
)
def test_bad_tolerances_pass_neither_assertion(pair, options):
    refused(ValueError, "got rtol=", *pair, **options)


def test_values_that_cannot_be_compared_pass_neither_assertion():
    refused(ValueError, r"actual\[1\].*one element", [1, torch.ones(2)], [2, 1])
    small = torch.ones(2, dtype=torch.float8_e5m2)
    refused(ValueError, "bit for bit", small, small, rtol=0.1, atol=0.1)

    class Touchy:
        def __eq__(self, other):
            raise AssertionError("do not compare me")

    refused(AssertionError, "do not compare me", Touchy(), 1)


def test_imports_are_put_off_until_they_are_needed():
    program = """
import sys
from rankwise._assertions import assert_equal, assert_not_equal
assert_equal({"a": [1.0, None, "x"]}, {"a": (1 + 1e-7, None, "x")})
assert_not_equal(1, 2, rtol=0, atol=0.5)
assert not {"torch", "numpy"} & sys.modules.keys()
import torch
assert_equal(torch.ones(2), torch.ones(2))
assert "torch.distributed.tensor" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


@pytest.fixture
def rank_1_of_3():
    """A default group with no peers behind it."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=1, world_size=3, store=FakeStore())
    yield
    dist.destroy_process_group()


WHOLE = torch.arange(16.0).reshape(8, 2)


def shard(whole, owners=(0, 1, 2, 1), dim=0, others="cpu"):
    places = [f"rank:{rank}/{'cpu' if rank == 1 else others}" for rank in owners]
    tensor = sharded_tensor.empty(ChunkShardingSpec(dim, places), whole.shape, dtype=whole.dtype)
    for local in tensor.local_shards():
        start, length = local.metadata.shard_offsets[dim], local.metadata.shard_sizes[dim]
        local.tensor.copy_(whole.transpose(0, dim)[start : start + length].transpose(0, dim))
    return tensor


def changed(row):
    return WHOLE.index_fill(0, torch.tensor(row), -1)


@pytest.mark.usefixtures("rank_1_of_3")
class TestShardedTensor:
    @pytest.mark.parametrize("form", [shard, torch.clone, torch.Tensor.numpy, torch.Tensor.tolist])
    def test_every_local_shard_is_compared_with_its_slice(self, form):
        same(shard(WHOLE), form(WHOLE))
        same(form(WHOLE), shard(WHOLE))
        assert differ(shard(WHOLE), form(changed(2))).startswith("At actual[2:4, 0:2]: ")
        assert differ(form(changed(7)), shard(WHOLE)).startswith("At actual[6:8, 0:2]: ")

    def test_other_ranks_values_are_left_to_them(self):
        same(shard(WHOLE), changed(0))

    def test_a_rank_without_shards_still_checks_the_metadata(self):
        absent = shard(WHOLE, (0, 2))
        assert "size()" in differ(absent, WHOLE[:7])
        assert "dtype" in differ(absent, WHOLE.double())
        assert "[0:4, 0:2] on rank:2" in differ(absent, shard(WHOLE, (2, 0)))
        differ(absent, shard(WHOLE, (0, 2), dim=1))

    def test_options(self):
        same(shard(WHOLE), shard(WHOLE.double()), exact_dtype=False)
        same(shard(WHOLE), shard(WHOLE + 0.1), rtol=0, atol=0.2)
        same(shard(WHOLE), shard(WHOLE, others="meta"))
        differ(shard(WHOLE), shard(WHOLE, others="meta"), exact_device=True)

    def test_an_empty_shard_may_start_past_the_end(self):
        same(shard(WHOLE[:5]), WHOLE[:5])

    def test_inside_containers(self):
        message = differ({"w": Record(shard(WHOLE))}, {"w": Record(changed(3))})
        assert message.startswith("At actual['w'].value[2:4, 0:2]: ")

    def test_a_lost_shard_is_not_equality(self):
        damaged = shard(WHOLE)
        damaged.local_shards().pop()
        refused(ValueError, "its local shards are", damaged, WHOLE)

    def test_against_other_things(self):
        differ(shard(WHOLE), None)
        refused(TypeError, "got ShardedTensor and int", shard(WHOLE), 1)


@pytest.mark.usefixtures("rank_1_of_3")
def test_dtensor():
    mesh = init_device_mesh("cpu", (3,))

    def spread(local, placement, rows=6):
        return DTensor.from_local(local, mesh, [placement], shape=(rows, 2), stride=(2, 1))

    rows = spread(WHOLE[:2], Shard(0))
    same([rows], [spread(WHOLE[:2].clone(), Shard(0))])
    assert "to_local()" in differ(rows, spread(WHOLE[2:4], Shard(0)))
    assert ".shape" in differ(rows, spread(WHOLE[:2], Shard(0), rows=5))
    assert ".placements" in differ(rows, spread(WHOLE[:2], Replicate()))
    refused(TypeError, "full_tensor", rows, WHOLE[:2])
