"""A rank starts and ends as under its own launcher: the same ending, output and files."""

import functools
import json
import re
import shutil
import subprocess
import sys

import pytest

from harness.tests import driver
from harness.tests.cases.own_launcher import PROGRAMS


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def of(launcher):
        folder = tmp_path_factory.mktemp(launcher)
        command = [sys.executable, shutil.copy(driver.CASES / "own_launcher.py", folder), launcher]
        environment = driver.environment(folder, TMPDIR=str(folder), RANKWISE_TIMEOUT="120")
        subprocess.run(command, cwd=folder, env=environment, check=True, timeout=900)
        return json.loads((folder / "results.json").read_text())

    return of


@pytest.mark.parametrize(
    ("launcher", "name"), [(launcher, name) for launcher in PROGRAMS for name in PROGRAMS[launcher]]
)
def test_nothing_differs(results, launcher, name):
    torchs, ours = results(launcher)[name]
    # Each launcher has its own words on stderr. The programs put theirs in angle brackets.
    for seen in (torchs, ours):
        seen["stderr"] = set(re.findall(r"<(?:\xfe|why)>", seen.get("stderr", "")))
    assert ours == torchs


@pytest.mark.parametrize("launcher", PROGRAMS)
def test_the_programs_do_what_they_are_for(results, launcher):
    torchs = {name: pair[0] for name, pair in results(launcher).items()}
    assert torchs["unclosed_files"]["ending"] == "well"
    assert torchs["unclosed_files"]["module.txt"] == "a module's"
    assert torchs["a_peer_fails"]["checkpoint"] == "15"
