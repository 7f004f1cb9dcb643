"""Which world each rank's seat belongs to, whatever the order in which the logs tell of them."""

import itertools

from rankwise._diagnosis.checks.world_log import WorldLog
from rankwise._oplog.ring import Moment
from rankwise._oplog.signatures import Seat, Signature


def test_ranks_that_all_claimed_one_seat_meet_at_their_second_try():
    for order in set(itertools.permutations([0, 1, 2] * 3)):
        log = WorldLog(3)
        claim = Seat("", "by order", 3, 0)
        tries = [
            [claim, claim._replace(leaves=True), claim._replace(number=rank)] for rank in range(3)
        ]
        log.read([(0, rank, Moment.SEAT, 0, 0, 0, tries[rank].pop(0)) for rank in order])
        for rank, op in enumerate(["MAX", "SUM", "SUM"]):
            call = Signature("collective", "all_reduce", "1", (0, 1, 2), "gloo", reduction=op)
            log.read([(1, rank, Moment.ISSUE, 1, 1, 0, call)])
        assert [(each.name, each.ranks) for each in log.mismatches()] == [("reduce-op", (0,))], (
            order
        )
