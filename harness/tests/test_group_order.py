"""Who is blamed for the order of groups, however the ranks' logs come to be read."""

import random

import pytest

from rankwise._diagnosis.checks import group_order
from rankwise._diagnosis.checks.world_log import WorldLog
from rankwise._oplog.ring import Moment
from rankwise._oplog.signatures import Signature


def issue(log, rank, serial, group, size, number=1):
    signature = Signature("collective", "barrier", group, tuple(range(size)), "gloo")
    log.read([(0.0, rank, m, serial, number, 0, signature) for m in (Moment.ISSUE, Moment.ACCEPT)])


def blamed(log):
    return [each.ranks for each in log.conclude(False).findings if each.name == "group-order"]


@pytest.mark.parametrize("seed", range(100))
def test_the_odd_rank_is_blamed_whoever_is_slow(seed):
    chance = random.Random(seed)
    size = chance.randint(3, 6)
    odd, log = chance.randrange(size), WorldLog(size)
    left = [list(enumerate("ba" if rank == odd else "ab", 1)) for rank in range(size)]
    for rank in chance.sample([*range(size)] * 2, 2 * size):
        issue(log, rank, *left[rank].pop(0), size)
    assert blamed(log) == [(odd,)]


@pytest.mark.parametrize("later", [0, 20])
def test_a_member_that_never_comes_hides_nothing(monkeypatch, later):
    monkeypatch.setattr(group_order, "_LONGEST", 10)
    log = WorldLog(3)
    for rank, groups in enumerate(("ab", "ba")):
        for serial, group in enumerate(groups, 1):
            issue(log, rank, serial, group, 3)
    for count in range(later):
        issue(log, 0, 3 + count, "a", 3, number=2 + count)
    assert blamed(log) == [(1,)]


def test_among_many_ranks_the_table_has_a_row_for_each_kind_of_call():
    log = WorldLog(40)
    for rank in range(40):
        name = "broadcast" if rank == 17 else "barrier"
        signature = Signature("collective", name, "a", tuple(range(40)), "gloo")
        log.read([(0.0, rank, m, 1, 1, 0, signature) for m in (Moment.ISSUE, Moment.ACCEPT)])
    (found,) = log.conclude(False).findings
    rows = [line.split("  ")[0] for line in found.table.splitlines()]
    assert rows == ["rank", "0-16, 18-39", "17"]
