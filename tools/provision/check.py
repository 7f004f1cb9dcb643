"""The steps of `tools/check`. CONTRIBUTING.md says when to run each."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable

from . import cache, develop, install, locks

# ruff finds only files that end in .py by itself.
_PYTHON = [".", "bazelw", "tools/check", "tools/lock", "tools/python"]
# The `cuda` step runs the suites on simulated cuda, so one more kind of device is enough here.
_SIMULATED = ["--config=sim", "--build_tag_filters=xpu", "--test_tag_filters=xpu"]
# A suite reserves four CPUs, but its ranks mostly wait for each other.
_SIDE_BY_SIDE = ["--local_resources=cpu=HOST_CPUS*4", "--local_test_jobs=HOST_CPUS"]
# The `versions` step runs these files, which test verdicts, adoption and simulation.
_ON_EVERY_TORCH = ("verdicts", "front_ends", "simulated_*")
# The `cuda` step runs these. The doctor's first test checks every patch and operator on that torch.
_ON_THE_CUDA_BUILD = ("cuda_build", "simulated_*", "dry_run", "doctor")
_NOT_ON_THE_CUDA_BUILD = "xpu or (test_doctor and not test_it_runs_what_it_calls_ok)"
_MOST_WORKERS = 8  # each holds several copies of torch


def _starlark() -> list[list[str]]:
    buildifier = install.environment("buildifier") / "bin/buildifier"
    return [[str(buildifier), "-mode=check", "-lint=warn", "-r", "."]]


def _on_build(build: str, files: tuple[str, ...], *arguments: str) -> list[str]:
    tests = [
        str(path.relative_to(locks.CHECKOUT))
        for pattern in files
        for path in sorted(locks.CHECKOUT.glob(f"harness/tests/test_{pattern}.py"))
    ]
    return ["tools/python", f"--{build}", "-m", *_pytest(*tests, *arguments)]


def _on_cuda_build(marks: str) -> list[str]:
    chosen = "-m", marks, "-k", f"not ({_NOT_ON_THE_CUDA_BUILD})"
    return _on_build("cuda", _ON_THE_CUDA_BUILD, *chosen)


def _pytest(*arguments: str) -> list[str]:
    # The tests often wait, so one worker more than there are CPUs keeps all of those busy.
    workers = min(len(os.sched_getaffinity(0)) + 1, _MOST_WORKERS)
    # harness/tests/conftest.py makes the groups, and puts them in order.
    dealing = [f"-n{workers}", "--dist=loadgroup", "--no-loadscope-reorder"]
    return ["pytest", *dealing, "--durations=25", *arguments]


def _on_stacks(*names: str) -> list[str]:
    targets = (f"//suites/stacks:{name}_cuda" for name in names)
    return ["./bazelw", "test", *targets, "--config=cuda", "--config=sim"]


def _tool(*arguments: str) -> list[str]:
    return ["tools/python", "-m", *arguments]


_STEPS: dict[str, Callable[[], list[list[str]]]] = {
    "ruff": lambda: [
        _tool("ruff", "check", *_PYTHON),
        _tool("ruff", "format", "--check", *_PYTHON),
    ],
    "mypy": lambda: [_tool("mypy"), _tool("mypy", "tools/provision")],
    "imports": lambda: [[f"{develop.environment()}/bin/lint-imports", "--no-cache"]],
    "buildifier": _starlark,
    "bazel": lambda: [["./bazelw", "test", *_SIDE_BY_SIDE, "//..."]],
    "simulated": lambda: [["./bazelw", "test", "//suites/...", *_SIDE_BY_SIDE, *_SIMULATED]],
    "stack": lambda: [_on_stacks("lightning")],
    "stacks": lambda: [_on_stacks("deepspeed", "lightning", "megatron", "transformers")],
    # This is the last of the usual steps, so that the log ends with pytest's count of the tests.
    "pytest": lambda: [_tool(*_pytest("-m", "not slow and not soak"))],
    "docs": lambda: [_tool("pytest", "-m", "docs")],
    "slow": lambda: [_tool(*_pytest("-m", "slow and not soak"))],
    "soak": lambda: [_tool(*_pytest("-m", "soak")), _on_cuda_build("soak")],
    "cuda": lambda: [_on_cuda_build("not soak")],
    "versions": lambda: [_on_build(build, _ON_EVERY_TORCH) for build in develop.OTHER_BUILDS],
}
_ONLY_WHEN_NAMED = ("simulated", "stack", "stacks", "docs", "slow", "soak", "cuda", "versions")


def main() -> None:
    usual = [step for step in _STEPS if step not in _ONLY_WHEN_NAMED]
    parser = argparse.ArgumentParser("tools/check", description="Runs the repository's checks.")
    default = f"all but {', '.join(_ONLY_WHEN_NAMED)}"
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(_STEPS)} (default: {default})")
    steps = parser.parse_args().steps or usual
    if unknown := [step for step in steps if step not in _STEPS]:
        parser.error(f"unknown step {unknown[0]!r}; choose from {', '.join(_STEPS)}")
    develop.environment()  # installed first, so that no test spends its time limit on that
    failed, began = [], time.monotonic()
    for step in steps:
        cache.say(f"check {step}")
        started = time.monotonic()
        codes = [subprocess.call(command, cwd=locks.CHECKOUT) for command in _STEPS[step]()]
        if any(codes):
            failed.append(step)
        verdict = "FAILED" if any(codes) else "passed"
        now = time.monotonic()
        cache.say(f"check {step} {verdict} in {now - started:.0f} s ({now - began:.0f} s in all)")
    if failed:
        sys.exit(f"rankwise: checks failed; repeat them with `tools/check {' '.join(failed)}`")
