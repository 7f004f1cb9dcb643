"""Installed away from the checkout, from a wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from harness.tests import driver

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files that git knows, as they are now, in a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=CHECKOUT).split("\0"):
        if os.path.isfile(CHECKOUT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_runs_ranks_and_the_command(tmp_path, repository, source):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    # The requirements are borrowed. A path in a .pth file brings no editable install with it.
    packages = Path(run(python, "-c", "import site; print(site.getsitepackages()[0])").strip())
    borrowed = {sysconfig.get_path("purelib"), *(p for p in sys.path if p.endswith("-packages"))}
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    environment = {k: v for k, v in driver.environment(tmp_path).items() if k != "PYTHONPATH"}
    outside = {"cwd": tmp_path, "env": environment}
    pip, options = (python, "-m", "pip"), ("--no-deps", "--no-build-isolation")
    requirement = f"git+file://{repository}"
    if source == "wheel":
        run(*pip, "wheel", *options, repository, **outside)
        (requirement,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(requirement).namelist()
        assert "rankwise/py.typed" in names
        assert any(name.endswith(".cpp") for name in names)
        assert any(".html" in name for name in names)
    run(*pip, "install", "--ignore-installed", *options, requirement, **outside)
    test = f"""
        import rankwise

        def test_it(world):
            assert rankwise.__file__.startswith({str(packages)!r})
            world.group.barrier().wait()
    """
    assert "1 passed" in run(python, "-m", "pytest", driver.write(tmp_path, test), **outside)
    assert "--runs" in run(tmp_path / "venv/bin/rankwise", "hunt", "--help", **outside)
