"""The process that runs pytest."""

from __future__ import annotations

import faulthandler
import os
import signal
from contextlib import ExitStack
from types import FrameType

import pytest

from .._hardware import MissingHardware, require_devices
from .._hardware.leases import hold_devices
from . import lcov
from .journal import Journal, read_text, scratch_file
from .recorder import Recorder

_CONFIGURATIONS = ("pytest.toml", "pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")


def run(journal: Journal, sources: list[str], arguments: list[str]) -> int:
    """Runs the tests in `sources`, and returns pytest's exit code."""
    with ExitStack() as stack:
        try:
            device = os.environ.get("RANKWISE_DEVICE", "cpu")
            need = int(os.environ.get("RANKWISE_WORLD_SIZE", 1))
            require_devices(device, need)
            stack.enter_context(hold_devices(device, need))
        except MissingHardware as error:
            journal.write("problem", tag="error", message=str(error), details="")
            journal.write("infrastructure", message=str(error))
            return 1
        _export_settings()
        stack.enter_context(lcov.measuring())
        recorder = Recorder(journal, sources)
        _stop_on_sigterm(journal, recorder)
        return int(pytest.main([*_options(), *sources, *arguments], plugins=[recorder]))


def _export_settings() -> None:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    if seed := os.environ.get("TEST_RANDOM_SEED"):
        os.environ.setdefault("RANKWISE_SEED", seed)
    if outputs := os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR"):
        os.environ.setdefault("RANKWISE_LOG_DIR", outputs)


def _options() -> list[str]:
    # Left to search, pytest would climb out of the runfiles and obey a file that Bazel ignores.
    configuration = next(filter(os.path.isfile, _CONFIGURATIONS), os.devnull)
    here = os.getcwd()
    options = ["-p", "rankwise._plugin", "-p", "no:cacheprovider", "-c", configuration]
    options += [f"--rootdir={here}", f"--confcutdir={here}", "-v", "-ra"]
    if scratch := os.environ.get("TEST_TMPDIR"):
        options.append(f"--basetemp={scratch}/pytest")
    if outputs := os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR"):
        options.append(f"--rankwise-bundles={outputs}")
    if os.environ.get("TESTBRIDGE_TEST_RUNNER_FAIL_FAST") == "1":
        options.append("--exitfirst")
    return options


def _stop_on_sigterm(journal: Journal, recorder: Recorder) -> None:
    """Unwinds pytest, so that it tears down and prints the failures that it has seen so far."""
    stopping = False

    def stop(number: int, _: FrameType | None) -> None:
        nonlocal stopping
        if not journal.is_ours:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
            return
        # The signal arrives more than once, and a ranked test has handled it already.
        if stopping or (recorder.session and recorder.session.shouldstop):
            return
        stopping = True
        stack = scratch_file()
        faulthandler.dump_traceback(stack)
        journal.write("terminated", stack=read_text(stack))
        if recorder.session:
            recorder.session.shouldstop = "terminated"
        raise KeyboardInterrupt("terminated by SIGTERM")

    signal.signal(signal.SIGTERM, stop)
