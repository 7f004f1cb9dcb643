"""The points of a rank: stored names keep their meaning, and an unarmed rank pays nothing."""

import json
import re

import driver
import pytest
from record_commands import SAMPLES

# Written by c9b9704 for cases/every_point.py: a schedule with every point of rank 0, a text of
# faults, and what a run under both said of those faults.
STORED = json.loads((SAMPLES / "points-v1.json").read_text())
DELAYS = json.loads(STORED["schedule"])["delays"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The stored schedule also gets a delay after the last visit to each site."""
    last = {(delay["moment"], delay["line"]): delay for delay in DELAYS}
    beyond = [delay | {"nth": delay["nth"] + 1, "ms": 2} for delay in last.values()]
    schedule = json.loads(STORED["schedule"]) | {"delays": DELAYS + beyond}
    variables = {"RANKWISE_SCHEDULE": json.dumps(schedule), "RANKWISE_FAULTS": STORED["faults"]}
    return driver.run_cases(tmp_path_factory.mktemp("points"), "every_point.py", env=variables)


def test_a_stored_schedule_means_the_same_points(run):
    replayed = re.findall(r"(?m)^replayed: .* \((\d) ms\)", run.output)
    assert replayed == ["1"] * len(DELAYS), run.output


def test_stored_faults_mean_the_same_points(run):
    text = run.cases["TestPoints.test_all"].text
    # Sorted, because one fault is at a point of rank 1, which races with those of rank 0.
    assert sorted(re.findall(r"rank 0 slowed .*", text)) == sorted(STORED["fired"])
    assert re.findall(r"(?m)^the fault .*", text) == STORED["never_fired"]


def test_no_code_of_the_points_runs_without_a_schedule_or_a_fault(tmp_path):
    source = """
        import sys
        import pytest, torch, torch.distributed as dist
        from rankwise import faults

        def calls_in_points(path):
            files = set()
            sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
            dist.all_reduce(torch.ones(1), group=dist.new_group([0, 1]))
            path.write_text("saved")
            sys.setprofile(None)
            return [file for file in files if "/_rank/points/" in file]

        @pytest.mark.ranks(2)
        def test_plain(world, tmp_path):
            assert not calls_in_points(tmp_path / "file")

        @pytest.mark.ranks(2, faults=[faults.slow(rank=0, seconds=0.001)])
        def test_armed(world, tmp_path):
            assert calls_in_points(tmp_path / "file")
    """
    run = driver.run_pytest(tmp_path, driver.write(tmp_path, source))
    assert [case.outcome for case in run.cases.values()] == ["passed", "passed"], run.output
