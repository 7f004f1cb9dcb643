"""The parts of hunt and bisect that need no ranks."""

import json
from dataclasses import replace

import pytest

from rankwise._events.points import Delay, Point
from rankwise._flakes import explore, rates, shrink
from rankwise._flakes.schedule import Schedule, describe


def point(rank, line, nth=1):
    return Point(rank, "after the barrier", "test_x.py", line, nth, "dist.barrier()", 7)


@pytest.mark.parametrize(
    ("failures", "runs", "bounds"),
    [
        (0, 100, "rate below 2.95%"),
        (0, 1, "rate below 95%"),
        (3, 100, "rate 3%; between 0.623% and 8.52%"),
        (10, 10, "rate 100%; between 69.2% and 100%"),
        (2500, 5000, "rate 50%; between 48.6% and 51.4%"),
    ],
)
def test_rates_have_exact_binomial_bounds(failures, runs, bounds):
    assert bounds in rates.describe(failures, runs)


def drawn(seed, runs=100):
    explorer = explore.Explorer(seed, "test")
    explorer.learn([point(rank, line) for rank in range(4) for line in range(20)])
    explorer.learn([point(2, 0, nth=1000)])
    return [explorer.draw(4) for _ in range(runs)]


def test_the_seed_decides_the_delays():
    assert drawn(1) == drawn(1) != drawn(2)


@pytest.mark.parametrize("seed", range(3))
def test_a_hundred_runs_make_each_rank_alone_late_at_each_point(seed):
    runs = drawn(seed)
    alone = [run for run in runs if len({delay.point.rank for delay in run}) == 1]
    tried = {delay.point for run in alone for delay in run if delay.ms >= 30}
    assert tried >= {point(rank, line) for rank in range(4) for line in range(20)}
    assert point(2, 0, nth=1000) in tried
    lengths = [delay.ms for run in runs for delay in run]
    assert min(lengths) < 0.01 and max(lengths) < 100


def test_delays_shorten_to_fit_a_time_limit():
    delays = [Delay(point(0, 1), 90), Delay(point(1, 1), 30)]
    assert [delay.ms for delay in explore.fitting(delays, 0.4)] == [30, 10]
    assert explore.fitting(delays, 1.2) == delays


MANY = [Delay(point(rank, line), 10 + line) for rank in range(3) for line in range(4)]


@pytest.mark.parametrize("needed", [[], [point(1, 2)], [point(0, 0), point(2, 3)]])
def test_shrinking_keeps_just_the_delays_that_matter(needed):
    by_chance = [Delay(point(3, 9), 50)]
    kept = shrink.delays_that_matter(
        [by_chance, MANY], lambda some: set(needed) <= {delay.point for delay in some}
    )
    assert sorted(delay.point for delay in kept) == needed


def test_a_failure_by_chance_frames_no_delay():
    outcomes = iter([True, True, True, False] * 100)
    assert shrink.delays_that_matter([MANY], lambda _: next(outcomes)) is None


@pytest.mark.parametrize("polluter", range(50))
def test_one_polluter_in_fifty_takes_seven_more_runs(polluter):
    runs = []

    def fails(tests):
        runs.append(tests)
        return polluter in tests

    assert shrink.polluters(range(50), fails) == [polluter]
    assert len(runs) <= 7


def test_polluters_that_only_work_together_and_tests_that_clean_up():
    assert shrink.polluters(range(50), lambda tests: {3, 20, 41} <= set(tests)) == [3, 20, 41]
    dirty = {5: True, 10: False, 40: True}

    def fails(tests):
        return [False, *(dirty[test] for test in tests if test in dirty)][-1]

    assert shrink.polluters(range(50), fails) == [40]
    assert shrink.polluters(range(50), lambda tests: False) is None


def test_a_schedule_in_words_and_as_json():
    delays = (Delay(point(0, 12), 5), Delay(point(2, 12), 5), Delay(point(1, 9, nth=3), 0.02))
    assert describe(delays) == (
        "ranks 0, 2 are late after the barrier at test_x.py:12 and "
        "rank 1 is late after the barrier at test_x.py:9 (visit 3)"
    )
    schedule = Schedule("test_x.py::test", delays)
    assert Schedule.from_json(schedule.to_json()) == schedule


def test_a_point_follows_its_line_only_once_the_file_is_edited():
    assert not point(0, 12).is_at(point(0, 15))
    assert point(0, 12).is_at(replace(point(0, 15), checksum=8))
    assert not point(0, 12).is_at(replace(point(0, 12), checksum=8, code="other()"))


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ([], "version is None"),
        ({"version": 2}, "version is 2"),
        ({"version": 1, "test": "t"}, "list of"),
        *(
            ({"version": 1, "test": "t", "delays": [delay]}, "is not a delay")
            for delay in (
                3,
                {"rank": "0", "moment": "", "ms": 1},
                {"rank": 0, "moment": "", "ms": -1},
            )
        ),
    ],
)
def test_a_bad_schedule_is_refused(value, complaint):
    with pytest.raises(ValueError, match=complaint):
        Schedule.from_json(json.dumps(value))
