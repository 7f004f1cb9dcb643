"""Dry runs. All but the first two tests need the CUDA build, so `tools/check cuda` runs them."""

import re
from pathlib import Path

import pytest

from harness.tests import driver
from harness.tests.conftest import CUDA_BUILD

CASES = "dry_run.py"
VERDICTS = driver.stated_verdicts(CASES)
JOBS = Path(__file__).parents[1] / "benchmarks/dry_run"
OLD = b"the weights of a real run"
needs_cuda = pytest.mark.skipif(not CUDA_BUILD, reason="a dry run needs the CUDA build")


def dry_run(folder, *words):
    return driver.run_module(folder, "rankwise", "run", "--dry-run", *words, cold=True)


@pytest.mark.skipif(CUDA_BUILD, reason="this is about the CPU build")
def test_the_cpu_build_is_told_the_cure(tmp_path):
    code, output = dry_run(tmp_path, JOBS / "small.py")
    assert (code, "Install the CUDA build" in output) == (2, True), output


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--nnodes 250 --nproc-per-node 16", "at most 2000 ranks, and this job has 4000"),
        ("--nproc-per-node 2 --dry-run-ranks 0,2", "names rank 2, but the job has 2 ranks"),
        ("--dry-run-steps 1", "must be a whole number, 2 or more"),
        ("--device cpu", "a dry run simulates cuda"),
    ],
)
def test_what_cannot_be_done_is_refused(tmp_path, options, said):
    code, output = dry_run(tmp_path, *options.split(), JOBS / "small.py")
    assert (code, said in output) == (2, True), output


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dry")
    (folder / "rank0.pt").write_bytes(OLD)
    return folder


@pytest.fixture(scope="module")
def run(folder):
    options = (
        "--rankwise-checks=strict",
        "--rankwise-hash-seeds=1",
        "--rankwise-startup-timeout=600",
    )
    return driver.run_cases(folder, CASES, *options, env={"RANKWISE_DRY_RUN": "1"}, cold=True)


def report_of(run, test, label="rankwise_dry_run"):
    (name,) = driver.instances(run, test)
    return run.cases[name].properties[label]


@needs_cuda
@pytest.mark.parametrize("test", VERDICTS)
def test_verdict(run, test):
    driver.assert_verdict(run, test, VERDICTS[test].strip(" "))
    assert report_of(run, test).startswith("DRY RUN of ")
    assert "no numbers were checked" in report_of(run, test, "rankwise_unchecked")


@needs_cuda
def test_each_line_that_reads_a_made_up_value_is_named_and_no_other(run):
    lines = enumerate((driver.CASES / CASES).read_text().splitlines(), 1)
    marked = {(str(n), line.partition("# read on ")[2]) for n, line in lines if "# read on" in line}
    assert set(re.findall(r"dry_run.py:(\d+) on (.*)", report_of(run, "test_reads"))) == marked
    assert "were made up" not in report_of(run, "test_small_tensors_are_true")


@needs_cuda
def test_the_routing_is_stated(run):
    assert "equally common (dry_run_routing=even)" in report_of(run, "test_routing")


@needs_cuda
def test_no_checkpoint_is_overwritten_or_left(run, folder):
    assert {path.name: path.read_bytes() for path in folder.glob("*.pt")} == {"rank0.pt": OLD}


@needs_cuda
def test_the_bytes_of_each_group(run):
    report = report_of(run, "test_traffic")
    assert "Stopped after 3 optimizer steps on ranks 0-3." in report
    # Each of a ring's four links carries 2 * 3/4 of the 4 MiB, and two of them join the nodes.
    assert re.search(r"\n +0-3 +12.00 MiB +12.00 MiB\n", report), report
    assert re.search(r"\n +0, 1 +4.00 MiB +0 bytes +1\n", report), report


@needs_cuda
def test_a_rank_that_was_cut_off_is_named(run):
    unchecked = report_of(run, "test_a_rank_without_an_optimizer", "rankwise_unchecked")
    assert "rank 0 has no optimizer, and was stopped" in unchecked


_PIPELINE = "--nnodes", 2, "--nproc-per-node", 4, "--dry-run-ranks", 0, "--hash-seeds", 1
_PIPELINE += ("--startup-timeout", 600)
_PIPELINE += (JOBS / "llama.py", "tiny", "--tp", 2, "--pp", 2)


@needs_cuda
def test_rank_0_brings_every_stage_with_it(tmp_path):
    code, output = dry_run(tmp_path, *_PIPELINE, "--batch", 1, "--length", 2048)
    assert code == 0, output
    assert "Only some ranks ran" in output
    assert "Stopped after 3 optimizer steps on ranks 0, 4." in output
    assert re.search(r"\n +0 +0 +[\d.]+ .*\n +4 +1 +[\d.]+ ", output), output
    assert "DRY RUN" in Path(re.search(r"plots it: (.*)", output)[1]).read_text()


@needs_cuda
def test_rank_0_alone_makes_a_group_of_over_128(tmp_path):
    options = ["--dry-run-ranks=0", "--nnodes=17", "--nproc-per-node=8", "--timeout=300"]
    code, output = dry_run(tmp_path, *options, JOBS / "small.py")
    assert (code, "Stopped after 3 optimizer steps on rank 0." in output) == (0, True), output


@needs_cuda
@pytest.mark.soak
def test_a_last_stage_that_does_not_fit(tmp_path):
    code, output = dry_run(tmp_path, *_PIPELINE)
    assert code == 1, output
    assert re.search(r"rank 4 failed: .*Card 0 is [\d.]+ GiB short at llama.py:\d+", output), output


@needs_cuda
@pytest.mark.soak
def test_the_worst_routing(tmp_path):
    variables = {"RANKWISE_DRY_RUN": "1", "RANKWISE_DRY_RUN_ROUTING": "worst"}
    run = driver.run_cases(tmp_path, CASES, "-k", "test_routing", env=variables, cold=True)
    driver.assert_verdict(run, "test_routing", "passed")
