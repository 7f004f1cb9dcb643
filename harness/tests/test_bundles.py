"""Real failures, the bundles that they leave, and their reruns."""

import json
import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
import zstandard
from driver import run_pytest
from record_commands import SAMPLES, bundles, project, rankwise

from rankwise._bundles import privacy
from rankwise._events.points import BODY, Delay, Point
from rankwise._flakes.schedule import Schedule
from rankwise._formats import archive, run_record
from rankwise._reports import gather, lateness

SECRET = "correct-horse-battery"
SCHEDULE = Schedule("test_it.py::TestIt::test_victim", (Delay(Point(0, BODY), 300),)).to_json()
RANKED = {
    "pytest.ini": "[pytest]\npythonpath = lib\n",
    "lib/mine/__init__.py": "",
    "lib/mine/late.py": "FACTOR = 2\n",
    "lib/mine/unused.py": "",
    "tests/data/number.txt": "21",
    "tests/data/unread.txt": "",
    "tests/credentials.json": "{}",
    "tests/test_unrelated.py": "def test_fine(): pass\n",
    "tests/test_it.py": """
        import os, signal, time
        from pathlib import Path

        import torch
        import torch.distributed as dist
        from rankwise import MultiProcContinuousTest

        import mine

        HERE, STATE = Path(__file__).parent, []

        class TestIt(MultiProcContinuousTest):
            world_size = 3

            def test_polluter(self):
                STATE.append(1)

            def test_victim(self):
                from mine import late
                number = int(HERE.joinpath("data", "number" + ".txt").read_text())
                print("token", os.environ.get("API_TOKEN"))
                (HERE / "written.txt").write_text("")
                dist.barrier()
                if self.rank == 2 and STATE:
                    seed, mode = torch.initial_seed(), os.environ["TORCH_MY_MODE"]
                    raise ValueError(f"polluted: {number * late.FACTOR} {seed} {mode}")
                dist.barrier()

            def test_killed(self):
                (HERE / "credentials.json").read_text()
                alone = dist.new_group([1])
                if self.rank == 1:
                    for _ in range(1000):
                        dist.all_reduce(torch.ones(1), group=alone)
                    os.kill(os.getpid(), signal.SIGKILL)
                dist.broadcast(torch.ones(1), 1)

            def test_flood(self):
                self.rank or print("first", "x\\n" * 1_500_000, "last")
                assert self.rank

            def test_waits_in_native_code(self):
                model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
                if self.rank:
                    model(torch.ones(2)).sum().backward()
    """,
}


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    top = tmp_path_factory.mktemp("bundles")
    root = project(top / "project", RANKED)
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.invalid", "-C", root]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *words], check=True)
    variables = {"API_TOKEN": SECRET, "TORCH_HUB_TOKEN": SECRET + "2", "UNLISTED": "private-word"}
    variables |= {"TORCH_MY_MODE": "strict", "RANKWISE_SCHEDULE": SCHEDULE}
    options = ["--rankwise-bundles=../out", "--rankwise-record=../run.jsonl", "--rankwise-seed=77"]
    run = run_pytest(root, *options, env=variables)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    # Every rerun has to do without the original.
    moved = root.rename(top / "moved")
    return SimpleNamespace(top=top, run=run, paths=bundles(run), tree=moved, commit=commit)


def test_each_failure_leaves_one_small_bundle(failed):
    names = {"test_victim", "test_killed", "test_flood", "test_waits_in_native_code"}
    assert set(failed.paths) == names, failed.run.output
    assert {p.name for p in (failed.top / "out").iterdir()} == {
        p.name for p in failed.paths.values()
    }
    for path in failed.paths.values():
        assert path.stat().st_size < 100_000
        assert f"rankwise repro {path}" in failed.run.output


def test_a_bundle_holds_the_conditions_and_the_files_that_were_used(failed):
    bundle = archive.read(failed.paths["test_victim"])
    manifest = bundle.manifest
    assert manifest.test == "tests/test_it.py::TestIt::test_victim"
    assert manifest.before == ("tests/test_it.py::TestIt::test_polluter",)
    assert (manifest.world_size, manifest.hardware, manifest.settings["seed"]) == (3, "cpu", "77")
    assert json.loads(manifest.schedule) == json.loads(SCHEDULE)
    assert manifest.commit == failed.commit
    assert {"python", "torch"} <= manifest.machine.keys()
    assert set(bundle.files) == {
        *("pytest.ini", "tests/test_it.py", "tests/data/number.txt"),
        *("lib/mine/__init__.py", "lib/mine/late.py"),
    }
    assert archive.read(failed.paths["test_killed"]).manifest.before == ()


def test_no_secret_is_stored(failed):
    for path in failed.paths.values():
        whole = zstandard.decompress(path.read_bytes())
        assert SECRET.encode() not in whole
        assert b"private-word" not in whole
    assert SECRET not in (failed.top / "run.jsonl").read_text()
    victim, killed = (archive.read(failed.paths[name]) for name in ("test_victim", "test_killed"))
    assert victim.failure.lanes[0].log == "token [redacted]\n"
    assert victim.manifest.environment["TORCH_MY_MODE"] == "strict"
    assert killed.manifest.omitted == {"tests/credentials.json": "its name suggests a secret"}


def blame(path):
    found = lateness.waits(archive.read(path).failure)
    return {(wait.rank, wait.operation.name, wait.awaited) for wait in found if wait.broken}


def test_the_timeline_says_who_waited_for_whom(failed):
    assert blame(failed.paths["test_victim"]) == {(0, "barrier", (2,)), (1, "barrier", (2,))}
    lanes = archive.read(failed.paths["test_victim"]).failure.lanes
    assert [mark.seconds for mark in lanes[0].marks if mark.kind == "delay"] == [0.3]
    assert [op.where for op in lanes[0].operations] == ["test_it.py:24", "test_it.py:28"]
    stuck = blame(failed.paths["test_waits_in_native_code"])
    # The first rank to wait proves the deadlock, and the other may not have come by then.
    assert stuck and all(rank != 0 and 0 in awaited for rank, _, awaited in stuck)


def test_a_killed_ranks_timeline_survives_and_is_bounded(failed):
    lane = archive.read(failed.paths["test_killed"]).failure.lanes[1]
    assert lane.partial
    assert 500 < len(lane.operations) < 1000
    assert (lane.operations[-1].name, lane.operations[-1].number) == ("all_reduce", 1000)
    assert lane.marks[-1].text == "was killed by SIGKILL"
    assert blame(failed.paths["test_killed"]) <= {(0, "broadcast", (1,)), (2, "broadcast", (1,))}
    assert blame(failed.paths["test_killed"])


def test_a_long_log_keeps_its_ends(failed):
    log = archive.read(failed.paths["test_flood"]).failure.lanes[0].log
    assert log.startswith("first x") and log.endswith("x\n last\n") and "bytes cut" in log


def test_the_record_and_its_bundles_show_each_failure_once(failed):
    log = run_record.read(failed.top / "run.jsonl")
    assert (log.exit_code, len(log.selected)) == (1, 6)
    found = gather.gather([failed.top / "run.jsonl", failed.top / "out"])
    assert found.counts == {"failed": 4, "passed": 2}
    assert all(len(entry.failure.lanes) == 3 for _, entry in found.having("failed"))


def test_the_same_failure_comes_back_in_another_folder(failed, tmp_path):
    shell = {"RANKWISE_SEED": "1", "TORCH_MY_MODE": "lax", "PYTEST_ADDOPTS": "-k nothing"}
    done = rankwise(tmp_path, "repro", failed.paths["test_victim"], **shell)
    assert done.returncode == 1, done.stdout
    assert "The same failure came back." in done.stdout
    assert "now: rank 2 failed: ValueError: polluted: 42 77 strict" in done.stdout
    assert "replayed: rank 0 is late" in done.stdout


def test_a_version_1_schedule_still_brings_its_race_back(tmp_path):
    done = rankwise(tmp_path, "repro", SAMPLES / "bundle-v1-hunted.tar.zst")
    assert "The same failure came back." in done.stdout
    assert "replayed" in done.stdout and "NOT REPLAYED" not in done.stdout


def test_the_version_1_sample_still_opens_and_fails(tmp_path):
    bundle = archive.read(SAMPLES / "bundle-v1.tar.zst")
    assert bundle.manifest.before == ("test_sample.py::TestSample::test_first",)
    assert bundle.failure.lanes[1].log == "rank 1 has 3.0\n"
    assert blame(SAMPLES / "bundle-v1.tar.zst") == {(0, "barrier", (1,))}
    done = rankwise(tmp_path, "repro", SAMPLES / "bundle-v1.tar.zst")
    assert (done.returncode, "The same failure came back." in done.stdout) == (1, True), done.stdout


def test_an_accelerators_bundle_asks_for_cpu_or_is_only_inspected(failed, tmp_path):
    bundle = archive.read(failed.paths["test_victim"])
    path = archive.write(
        replace(bundle, manifest=replace(bundle.manifest, hardware="cuda")), tmp_path
    )
    done = rankwise(tmp_path, "repro", path, RANKWISE_TEST_INVENTORY="cuda=1")
    assert done.returncode == 2
    assert "cuda: needs 3 devices, found 1. Add --cpu" in done.stdout
    done = rankwise(tmp_path, "repro", path, "--inspect", "--cpu")
    assert done.returncode == 0
    assert "hardware: was cuda, is cpu" in done.stdout and "lib/mine/late.py" in done.stdout
    assert "test session starts" not in done.stdout


# Without ranks a rerun takes a second, so the ways in which one can end are tried on these.
PLAIN = {
    "pytest.ini": "[pytest]\nfilterwarnings = error\naddopts = --rankwise-retries=1\n",
    "conftest.py": """
        def pytest_addoption(parser):
            parser.addoption("--flavour")
            parser.addoption("--api-key")
    """,
    "tool.sh": "echo 5\n",
    "test_broken.py": "import nowhere\n",
    "test_plain.py": """
        import subprocess

        def test_it(pytestconfig):
            said = subprocess.check_output(["sh", "tool.sh"], text=True).strip()
            assert said == "6", f"{pytestconfig.getoption('flavour')} {said}"
    """,
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    root = project(tmp_path_factory.mktemp("plain") / "project", PLAIN)
    options = ["--flavour", "mint", f"--api-key={SECRET}", "--continue-on-collection-errors"]
    run = run_pytest(root, "--rankwise-bundles=../out", *options, "--rankwise-device=xpu")
    (broken,) = (root.parent / "out").glob("test_broken*")
    return SimpleNamespace(root=root, bundle=bundles(run)["test_it"], broken=broken)


def test_options_and_unseen_files_are_replayed(plain, tmp_path):
    assert archive.read(plain.bundle).manifest.arguments[-2:] == ("--flavour", "mint")
    done = rankwise(tmp_path, "repro", plain.bundle, "--cpu")
    assert done.returncode == 1
    assert "came back.\n  was: AssertionError: mint 5\n  now: AssertionError: mint 5" in done.stdout
    assert [cell.hardware for cell in gather.gather([plain.root / "report.xml"]).cells] == [
        "xpu"
    ] * 2


def test_a_file_that_cannot_be_imported_is_reproduced(plain, tmp_path):
    done = rankwise(tmp_path, "repro", plain.broken, "--cpu")
    assert (done.returncode, "The same failure came back." in done.stdout) == (1, True), done.stdout


@pytest.mark.parametrize(
    ("edits", "code", "words"),
    [
        (
            {
                "tool.sh": "echo 6\n",
                "rankwise-quarantine.txt": "test_plain.py::test_it\n reason: x",
            },
            0,
            ["tool.sh: changed", "did not come back: the test passed"],
        ),
        ({"test_plain.py": "def test_it(): 1 / 0\n"}, 1, ["in another way", "ZeroDivisionError"]),
        ({"test_plain.py": "import os\ndef test_it(): os._exit(0)\n"}, 1, ["in another way"]),
        (
            {"test_plain.py": "import pytest\ndef test_it(): pytest.skip('no')\n"},
            2,
            ["skipped (no)"],
        ),
        ({"test_plain.py": "def test_renamed(): pass\n"}, 2, ["there is no such test"]),
    ],
    ids=["fixed", "different", "dies", "skipped", "gone"],
)
def test_the_working_tree_is_green_only_if_the_test_passes(plain, tmp_path, edits, code, words):
    tree = project(shutil.copytree(plain.root, tmp_path / "tree"), edits)
    done = rankwise(tree / "below", "repro", "--working-tree", plain.bundle, "--cpu")
    assert done.returncode == code, done.stdout
    assert all(each in done.stdout for each in words), done.stdout


def test_a_working_tree_must_have_the_test(plain, tmp_path):
    done = rankwise(tmp_path, "repro", "--working-tree", plain.bundle)
    assert (done.returncode, "there is no test_plain.py in" in done.stdout) == (2, True)


@pytest.mark.parametrize("option", ["--rankwise-record", "--rankwise-bundles"])
def test_a_forgotten_value_overwrites_no_test(tmp_path, option):
    project(tmp_path, {"test_it.py": "def test_it(): pass\n"})
    with pytest.raises(AssertionError, match=f"ERROR: {option}: .*test_it.py"):
        run_pytest(tmp_path, option, "test_it.py")
    assert (tmp_path / "test_it.py").read_text() == "def test_it(): pass\n"


def test_only_listed_variables_are_kept_and_never_a_secret():
    named = "MY_FLAG, MY_PASSWORD,MY_URL,COPY"
    variables = dict.fromkeys(["NCCL_DEBUG", "MY_FLAG", "HOME", "NCCL_AUTH_KEY"], "1")
    variables |= {"MY_PASSWORD": SECRET, "COPY": f"a {SECRET}", "MY_URL": "db://me:pw@host/x"}
    kept = privacy.allowed({**variables, "RANKWISE_BUNDLE_ENV": named})
    assert set(kept) == {"NCCL_DEBUG", "MY_FLAG"}
