"""A fork hides nothing that separate interpreters would show, and shows nothing that they hide."""

import gzip
import re
import shlex

import pytest

from harness.tests import driver

HEAD = """
    import os, tempfile
    import pytest, torch
    import torch.distributed as dist

    IMPORTER = os.getpid()

    def everyones(value):
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values
"""
FILES = {
    "hash": """
    @pytest.mark.ranks(2)
    def test_hash(world):
        assert IMPORTER != os.getpid(), "not forked"
        hashes = everyones(hash("name"))
        assert len(set(hashes)) == 1, hashes
    """,
    "rank": """
    AT_IMPORT = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")

    @pytest.mark.ranks(3, 2)
    def test_rank(world):
        assert AT_IMPORT == (str(world.rank), str(world.size))
        assert os.environ["LOCAL_RANK"] == str(world.rank)
    """,
    "memory": """
    SHARED = torch.zeros(1).share_memory_()

    @pytest.mark.parametrize("again", [1, 2])
    @pytest.mark.ranks(3)
    def test_memory(world, again):
        SHARED.add_(1)
        dist.barrier()
        assert SHARED == 1
    """,
    "folder": """
    FOLDER = tempfile.TemporaryDirectory(prefix="made-at-import")

    @pytest.mark.parametrize("again", [1, 2])
    @pytest.mark.ranks(3)
    def test_folder(world, again):
        assert not os.listdir(FOLDER.name)
        os.mkdir(f"{FOLDER.name}/used")
        assert len(set(everyones(FOLDER.name))) == 3
    """,
    "saved": """
    SAVED = f"{os.path.dirname(__file__)}/{os.getpid()}.pt"
    torch.save(torch.ones(1), SAVED)

    @pytest.mark.ranks(3)
    def test_saved(world):
        assert len(set(everyones(SAVED))) == 3
    """,
    "plain": """
    import subprocess, uuid

    print("an import may print, and ask another program", subprocess.check_output("pwd"))
    NAME = uuid.uuid4()

    @pytest.mark.ranks(3)
    def test_plain(world):
        assert len(set(everyones(NAME))) < 3, "no rank shared a template"
    """,
    "unclosed": """
    import gzip, json

    class Logs:
        imported = open(f"{__file__}.txt", "a")

    @pytest.mark.parametrize("ending", ["passes", "fails"])
    @pytest.mark.ranks(1)
    def test_unclosed(world, ending):
        Logs.imported.write(f"{ending} ")
        json.kept = Logs.packed = gzip.open(f"{ending}.gz", "wt")
        json.kept.write("whole")
        assert ending == "passes"
    """,
    "position": """
    SOURCE = open(__file__, "rb", buffering=0)

    @pytest.mark.ranks(3)
    def test_position(world):
        assert b"import" in SOURCE.read()
    """,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forks")
    (folder / "tmp").mkdir()
    for name, source in FILES.items():
        driver.write(folder, HEAD + source, f"test_{name}.py")
    return folder


@pytest.fixture(scope="module")
def run(folder):
    variables = {"RANK": "7", "LOCAL_RANK": "7", "WORLD_SIZE": "9", "PYTHONHASHSEED": ""}
    variables["TMPDIR"] = str(folder / "tmp")
    return driver.run_pytest(folder, "--rankwise-seed=5", env=variables)


@pytest.mark.parametrize("name", ["rank", "memory", "folder", "position", "saved"])
def test_each_rank_has_its_own_import(run, name):
    driver.assert_verdict(run, f"test_{name}", "passed")


def test_a_harmless_import_is_shared(run):
    driver.assert_verdict(run, "test_plain", "passed")


def test_files_that_a_test_never_closed_are_whole(run, folder):
    assert (folder / "test_unclosed.py.txt").read_text() == "passes fails "
    for ending in ("passes", "fails"):
        assert gzip.decompress((folder / f"{ending}.gz").read_bytes()) == b"whole"


def test_the_slower_start_is_explained_and_leaves_nothing(run, folder):
    assert "each rank imports the test file itself, because an import made shared" in run.output
    assert not list(folder.glob("tmp/made-at-import*"))


def test_hash_seeds_differ_and_the_rerun_has_the_same_ones(run, folder):
    case = run.cases["test_hash[ranks2]"]
    hashes = re.match(r"rank 0 .* AssertionError: (\[-?\d+, -?\d+\])", case.message)[1]
    arguments = shlex.split(case.text.partition("Rerun: ")[2].partition(" -m pytest ")[2])
    again = driver.run_pytest(folder, *arguments, env={"PYTHONHASHSEED": ""})
    assert hashes in again.cases["test_hash[ranks2]"].message


def test_a_given_hash_seed_is_shared(folder):
    run = driver.run_pytest(folder, "test_hash.py", env={"PYTHONHASHSEED": "3"})
    driver.assert_verdict(run, "test_hash", "passed")
