"""rankwise on the CUDA build of torch. On other builds, conftest.py leaves this file out."""

from pathlib import Path

import pytest

from harness.benchmarks import accuracy, differential, programs
from harness.tests import driver

SUITES = Path(__file__).parents[2] / "suites"
_MARKS = dict.fromkeys(["fault_tolerance", "mpi"], pytest.mark.soak)
_SETTINGS = ("world_size", "nodes", "launcher", "max_skips", "checks", "seeds")


def simulated_targets(folder):
    """The arguments of each suite in a BUILD file that can run on simulated cuda."""
    declared = []

    def glob(patterns, exclude=()):
        return sorted(path.name for pattern in patterns for path in folder.glob(pattern))

    rules = {"load": lambda *_: None, "distributed_suite": lambda **given: declared.append(given)}
    exec((folder / "BUILD.bazel").read_text(), {"glob": glob, **rules})
    usual = (each for each in declared if "manual" not in each.get("tags", ()))
    return [t for t in usual if "cuda" in t["hardware"] and t.get("can_simulate", True)]


@pytest.mark.parametrize(
    ("folder", "target"),
    [
        pytest.param(build.parent, target, id=target["name"], marks=_MARKS.get(target["name"], ()))
        for build in sorted(SUITES.glob("*/BUILD.bazel"))
        for target in simulated_targets(build.parent)
        if target["name"] != "devices"  # which the next test runs
    ],
)
def test_a_suite_passes(tmp_path, folder, target):
    given = {f"RANKWISE_{name.upper()}": str(target[name]) for name in _SETTINGS if name in target}
    files = [folder / name for name in target["srcs"]]
    options = "--rankwise-device=cuda", "--rankwise-simulate", "-p", "no:cacheprovider"
    run = driver.run_pytest(tmp_path, *files, *options, env=given | target.get("env", {}))
    assert run.code == 0, run.output[-10_000:]


def test_both_joints_pass_the_suite_of_devices_alike(tmp_path):
    assert not "\n\n".join(differential.of_the_suite(tmp_path))


def test_both_joints_judge_generated_programs_alike(tmp_path):
    chosen = accuracy.sample(20, len(programs.faults(devices=True)), "cuda")
    assert not "\n\n".join(differential.of_programs(chosen, tmp_path, "strict"))


def test_ranks_on_cpus_are_forks_and_scripts_end_quietly(tmp_path):
    source = """
        import os, pytest, torch, triton

        IMPORTER, HAS_GPU = os.getpid(), torch.cuda.is_available()

        @pytest.mark.ranks(2)
        def test_it(world):
            assert IMPORTER != os.getpid(), "not forked"
            if not HAS_GPU:
                with pytest.raises(RuntimeError, match="NVIDIA driver|No CUDA GPUs"):
                    torch.ones(1, device="cuda")
    """
    name = driver.write(tmp_path, source)
    run = driver.run_pytest(tmp_path, name, cold=True)
    assert run.code == 0, run.output
    assert driver.run_module(tmp_path, "rankwise", "run", name, cold=True) == (0, "")
