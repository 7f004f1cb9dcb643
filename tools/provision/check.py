"""The steps of `tools/check`."""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from collections.abc import Callable

from . import cache, develop, install, locks

# ruff finds only files that end in .py by itself.
_PYTHON = [".", "bazelw", "tools/check", "tools/lock", "tools/python"]


def _imports() -> list[list[str]]:
    has_contracts = "tool.importlinter.contracts" in (locks.CHECKOUT / "pyproject.toml").read_text()
    return [["lint-imports", "--no-cache"]] if has_contracts else []


def _starlark() -> list[list[str]]:
    buildifier = install.environment("buildifier") / "bin/buildifier"
    return [[str(buildifier), "-mode=check", "-lint=warn", "-r", "."]]


_STEPS: dict[str, Callable[[], list[list[str]]]] = {
    "ruff": lambda: [["ruff", "check", *_PYTHON], ["ruff", "format", "--check", *_PYTHON]],
    "mypy": lambda: [["mypy"], ["mypy", "tools/provision"]],
    "imports": _imports,
    "buildifier": _starlark,
    "pytest": lambda: [["python", "-m", "pytest", "-n2", "--dist=loadgroup", "harness/tests"]],
    "bazel": lambda: [["./bazelw", "test", "//..."]],
}


def main() -> None:
    parser = argparse.ArgumentParser("tools/check", description="Runs the repository's checks.")
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(_STEPS)} (default: all)")
    steps = parser.parse_args().steps or list(_STEPS)
    if unknown := [step for step in steps if step not in _STEPS]:
        parser.error(f"unknown step {unknown[0]!r}; choose from {', '.join(_STEPS)}")
    environment = develop.activated(develop.environment())
    failed = []
    for step in steps:
        cache.say(f"check {step}")
        started = time.monotonic()
        codes = [
            subprocess.call(command, cwd=locks.CHECKOUT, env=environment)
            for command in _STEPS[step]()
        ]
        if any(codes):
            failed.append(step)
        verdict = "FAILED" if any(codes) else "passed"
        cache.say(f"check {step} {verdict} in {time.monotonic() - started:.0f} s")
    if failed:
        sys.exit(f"rankwise: checks failed; repeat them with `tools/check {' '.join(failed)}`")
