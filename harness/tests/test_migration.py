"""What version 1 wrote still opens, and its failures are the same as today's of the same cause.

The samples are what release c9b9704 wrote of cases/causes.py, with a shorter path for Python.
"""

import itertools
import json
from dataclasses import replace
from types import SimpleNamespace

import driver
import pytest
from record_commands import SAMPLES, rankwise

from rankwise._diagnosis.signature import signature
from rankwise._formats import archive, run_record
from rankwise._reports import annotations, gather, timeline

# Each case's kind, name and line.
FACTS = {
    "test_assertion": ("exception", "AssertionError", 22),
    "test_in_a_thread": ("exception", "KeyError", 32),
    "test_exit": ("exit", "exited with code 3", 40),
    "test_abrupt_exit": ("death", "exited with code 4", 44),
    "test_segfault": ("death", "was killed by SIGSEGV", 52),
    "test_finished_peer": ("deadlock", "has finished", 58),
    "test_crossed_messages": ("deadlock", "", 63),
    "test_deadlock_on_the_way_out": ("deadlock", "", 73),
    "test_other_collective": ("mismatch", "collective", 79),
    "test_other_reduction": ("mismatch", "reduce-op", 86),
    "test_hazard": ("hazard", "shape", 91),
    "test_hang": ("timeout", "", 98),
    "test_unexpected_pass": ("other", "", 104),
    "test_without_ranks": ("other", "", 22),
}
OTHER_ROWS = {
    "test_deadlock_on_the_way_out": ("causes.py", 71),
    "test_other_collective": ("causes.py", 81),
    "test_hang": ("causes.py", 99),
}


def short(test):
    return test.partition("[")[0].replace("::", ".").rpartition(".")[2]


def failures(path):
    return {short(each.test): each.failure for each in run_record.read(path).results}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("causes")
    run = driver.run_cases(folder, "causes.py", "--rankwise-record=r.jsonl")
    old, new = failures(SAMPLES / "record-v1-causes.jsonl"), failures(folder / "r.jsonl")
    assert old.keys() == new.keys() == FACTS.keys(), run.output
    return SimpleNamespace(folder=folder, old=old, new=new)


@pytest.mark.parametrize("test", FACTS)
def test_an_old_failure_recurs_as_the_new_one(runs, test):
    old, new = runs.old[test].causes[0].facts, runs.new[test].causes[0].facts
    assert (new.kind, new.name) == FACTS[test][:2]
    assert signature(old).recurs_as(signature(new)), (old, new)


def test_no_old_failure_recurs_as_another(runs):
    for one, other in itertools.permutations(FACTS, 2):
        old, new = runs.old[one].causes[0].facts, runs.new[other].causes[0].facts
        assert not signature(old).recurs_as(signature(new)), (one, other)


@pytest.mark.parametrize("test", ["test_finished_peer", "test_other_reduction"])
def test_an_operation_has_its_backend(runs, test):
    failure = runs.new[test]
    (blamed,) = failure.causes[0].facts.operations
    logged = {(op.name, op.backend, op.epoch) for op in failure.lanes[1].operations}
    assert blamed.backend == "gloo" and (blamed.name, blamed.backend, blamed.epoch) in logged


@pytest.mark.parametrize("test", ["test_assertion", "test_finished_peer", "test_other_collective"])
def test_old_and_new_timelines_mark_the_same_faults(runs, test):
    def marked(failure):
        tracks = timeline.draw(failure).tracks
        return [track.rank for track in tracks if any(m.kind == "fault" for m in track.marks)]

    assert marked(runs.old[test]) == marked(runs.new[test])


def lines_in(path, checkout):
    found = gather.gather([path]).having("failed")
    return {
        short(e.test): annotations.place_of(e, annotations.Checkout(checkout)) for _, e in found
    }


@pytest.mark.parametrize("name", ["record-v1-causes.jsonl", "junit-v1-causes.xml"])
def test_old_results_are_annotated_at_the_users_line(runs, name):
    lines = {test: ("causes.py", line) for test, (*_, line) in FACTS.items()}
    if name.endswith(".xml"):  # its text does not say which row of a table is the blamed rank's
        lines |= OTHER_ROWS
    assert lines_in(SAMPLES / name, runs.folder) == lines


@pytest.mark.parametrize("name", ["r.jsonl", "report.xml"])
def test_new_results_are_annotated_without_reading_their_text(runs, tmp_path, name):
    """Only the text of the one failure outside the ranks is read, and pytest wrote that."""
    text = (runs.folder / name).read_text()
    (tmp_path / name).write_text(text.replace(", line ", ", row ").replace("  causes.py:", "  "))
    lines = {test: ("causes.py", line) for test, (*_, line) in FACTS.items()}
    assert lines_in(tmp_path / name, runs.folder) == lines


def test_an_old_bundles_deadlock_comes_back(tmp_path):
    done = rankwise(tmp_path, "repro", SAMPLES / "bundle-v1-deadlock.tar.zst")
    assert (done.returncode, "The same failure came back." in done.stdout) == (1, True), done.stdout


DRAWS = b"""
import pytest, torch, torch.distributed as dist

@pytest.mark.ranks(2)
def test_draws(world):
    drawn = [None, None]
    dist.all_gather_object(drawn, torch.rand(1).item())
    assert drawn[0] == drawn[1]
"""


@pytest.mark.parametrize("sample", ["bundle-v1.tar.zst", "bundle-v1-deadlock.tar.zst"])
def test_an_old_bundles_functions_replay_with_equal_seeds(tmp_path, sample):
    """The first sample stores no `seeds`, and the second stores `same`."""
    old = archive.read(SAMPLES / sample)
    file, test = old.manifest.layout.file, old.manifest.test.partition("::")[0]
    manifest = replace(old.manifest, test=f"{test}::test_draws[ranks2]", before=())
    files = {**old.files, file: replace(old.files[file], data=DRAWS)}
    path = archive.write(replace(old, manifest=manifest, files=files), tmp_path)
    done = rankwise(tmp_path, "repro", path)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout


def test_an_old_bundle_is_stored_again_as_a_new_one(tmp_path):
    bundle = archive.read(SAMPLES / "bundle-v1-deadlock.tar.zst")
    assert bundle.failure.causes[0].facts.message == "ValueError: the real bug"
    assert archive.read(archive.write(bundle, tmp_path)).failure == bundle.failure


def test_old_skips_keep_their_status(tmp_path):
    header = (SAMPLES / "record-v1.jsonl").read_text().splitlines()[0]
    skip = {"test": "t.py::a", "outcome": "skipped", "hardware": "cpu", "reason": "quarantined (q)"}
    (tmp_path / "r.jsonl").write_text(
        f'{header}\n{json.dumps({"result": skip})}\n{{"exit_code": 0}}\n'
    )
    case = '<testcase classname="u" name="b"><skipped message="not run: it ended"/></testcase>'
    (tmp_path / "j.xml").write_text(f"<testsuite>{case}</testsuite>")
    assert gather.gather([tmp_path]).counts == {"not run": 1, "quarantined": 1}
