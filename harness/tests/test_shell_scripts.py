"""Which of a test's subprocesses get stand-ins for launchers. cases/launches.py runs one."""

import subprocess
from types import SimpleNamespace

import pytest

from rankwise._frontends import running
from rankwise._frontends.adoption import subprocesses


@pytest.fixture
def labels(monkeypatch, tmp_path):
    found = []
    runner = SimpleNamespace(
        label=lambda key, _: found.append(key),
        caller=lambda _: ("", "", ""),
        next_launch=lambda _: 0,
        session=SimpleNamespace(scratch_path=lambda kind: str(tmp_path / kind)),
    )
    monkeypatch.setattr(subprocesses, "current_runner", lambda: runner)
    return found


@pytest.mark.parametrize(
    ("command", "text", "expected"),
    [
        ("N='a b' ./run.sh --x", "exec torchrun t.py", [running.ADOPTED]),
        ("true && bash -eu run.sh", "torchrun \\\n t.py", [running.ADOPTED]),
        (["/bin/sh", "run.sh"], "X=1 \\\n  torchrun t.py", [running.ADOPTED]),
        (["./run.sh"], "PYTHONPATH=. torchrun t.py", [running.ADOPTED]),
        (["./run.sh"], "/opt/bin/torchrun t.py", [running.NOT_ADOPTED]),
        (["./run.sh"], "python -m torch.distributed.run t.py", [running.NOT_ADOPTED]),
        (["./run.sh"], ". env/bin/activate\ntorchrun t.py", [running.NOT_ADOPTED]),
        (["./run.sh"], "export PATH=/opt:$PATH\ntorchrun t.py", [running.NOT_ADOPTED]),
        (["./run.sh"], "# torchrun t.py\npython t.py --strategy deepspeed x", []),
        (["./run.sh"], 'if A="b c" torchrun t.py; then :; fi', [running.ADOPTED]),
        (["./run.sh"], "cd /opt/deepspeed && echo torchrun it", []),
        (["cp", "run.sh", "out"], "torchrun t.py", []),
        ("cat run.sh 'unclosed", "torchrun t.py", []),
    ],
)
def test_which_scripts_are_adopted(labels, tmp_path, command, text, expected):
    (tmp_path / "run.sh").write_text(text)
    options = {"shell": isinstance(command, str), "cwd": tmp_path}
    same, changed = subprocesses.adopted(command, options)
    assert (same, labels) == (command, expected)
    assert (changed != options) == (expected == [running.ADOPTED])


def test_accelerate_keeps_its_other_commands(labels, tmp_path, monkeypatch):
    (real := tmp_path / "accelerate").write_text("#!/bin/sh\n# python\necho real $1")
    real.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(subprocesses, "_in_place_of", lambda _: ["echo", "ours"])
    (tmp_path / "run.sh").write_text("accelerate env\naccelerate launch t.py")
    command, options = subprocesses.adopted(["sh", "run.sh"], {"cwd": tmp_path})
    said = subprocess.check_output(command, text=True, **options)
    assert said == f"real env\nours {real} launch t.py\n"
