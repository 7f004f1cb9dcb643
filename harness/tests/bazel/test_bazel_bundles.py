"""A failure under real Bazel, rerun from nothing but its bundle."""

import shutil
import sys

import pytest
from workspaces import Command, environment

from rankwise._formats import archive
from rankwise._reports import gather

SOURCE = """
    import os, sys
    from rankwise import MultiProcContinuousTest
    from runfiles import Create

    class TestIt(MultiProcContinuousTest):
        def test_data(self):
            with open(Create().Rlocation(os.environ["WHERE"])) as file:
                if (word := file.read()) != "good" and self.rank == 1:
                    raise ValueError(f"{word} on {sys.prefix.endswith('/unpacked')}")

    def test_crash():
        os._exit(3)
"""
ATTRIBUTES = (
    'world_size = 2, data = ["word.txt"], '
    'env = {"WHERE": "$(rlocationpath word.txt)", "API_TOKEN": "correct-horse"}'
)


def repro(folder, *arguments, code):
    command = [sys.executable, "-m", "rankwise", "repro", *arguments]
    return Command(command, cwd=folder, env=environment()).finish(code)


@pytest.mark.slow
def test_bundles_rerun_on_the_locked_runtime(workspace, tmp_path):
    target = workspace.package("bundled", SOURCE, ATTRIBUTES, {"word.txt": "bad"})
    workspace.bazel("test", target, code=3)
    failures = gather.gather([workspace.logs("bundled")]).having("failed")
    assert [(cell.suite, len(entry.failure.lanes)) for cell, entry in failures] == [
        ("//bundled:probe", 2),
        ("//bundled:probe", 0),
    ]
    path = shutil.copy(failures[0][1].bundle, tmp_path / "it.tar.zst")
    bundle = archive.read(path)
    assert bundle.manifest.bazel.label == "//bundled:probe_cpu"
    assert "API_TOKEN" not in bundle.manifest.environment
    assert set(bundle.locks) == {"cpu.json"}
    sources = {f"rankwise/bundled/{name}" for name in ("probe.py", "word.txt")}
    assert bundle.files.keys() - {"_repo_mapping"} == sources

    (workspace.root / "bundled/word.txt").write_text("good")
    log = repro(tmp_path, path, code=1)
    assert "The same failure came back." in log
    assert "now: rank 1 failed: ValueError: bad on True" in log
    log = repro(workspace.root, "--working-tree", path, code=0)
    assert "bundled/word.txt: changed" in log
