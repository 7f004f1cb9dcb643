"""Follows docs/tutorial.md as its reader would, one fenced block at a time.

A `python` block is a file, named in its first line, and a `diff` block is an edit. An `sh` block is
a command. The `text` block after it is a part of its output, in which `...` stands for anything.
"""

import doctest
import re
import shlex
import shutil
from pathlib import Path

import pytest

from harness.tests import driver

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"


def edit(folder, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    (path,) = (path for path in folder.glob("*.py") if path.read_text().count(old) == 1)
    path.write_text(path.read_text().replace(old, new))
    # Python would miss an edit that keeps the file's size and comes within the same second.
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)


def run(folder, command, shown):
    code, output = driver.run_module(folder, *shlex.split(command))
    # The reader has `pytest` on the PATH, and this test may not.
    output = re.sub(r"(?m)^Rerun: \S+ -m pytest", "Rerun: pytest", output)
    checker = doctest.OutputChecker()
    assert checker.check_output(f"...\n{shown}...", output, doctest.ELLIPSIS), output
    return code, output


@pytest.mark.docs
def test_the_tutorial_goes_from_red_to_green(tmp_path):
    blocks = iter(re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", PAGE.read_text()))
    codes = []
    for language, text in blocks:
        if language == "python":
            driver.write(tmp_path, text, text.splitlines()[0].removeprefix("# "))
        elif language == "diff":
            edit(tmp_path, text)
        else:
            following, shown = next(blocks)
            assert (language, following) == ("sh", "text")
            code, output = run(tmp_path, text, shown)
            assert code or not re.search("HAZARD|NOT CHECKED", output), output
            codes.append(code)
    assert codes == [1, 1, 1, 0, 0]
