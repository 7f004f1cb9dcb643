"""The pytest plugin. It loads in every pytest run, so it imports nothing heavy until ranks come."""

import functools
import importlib.util
import os
import re
import sys
import unittest
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from rankwise import _hardware, _settings
from rankwise._frontends import running
from rankwise._plugin.keys import ERRORS, IN_TEMPLATE, RUNNER, TORCHRUN, ReportWrapper

_PARTS = ("options", "marks", "flakes.setup", "recording.setup", "recording.summary", "time_limits")
pytest_plugins = [f"{__name__}.{part}" for part in _PARTS]

_USES_RANKS = re.compile(rb"^\s*(from|import) rankwise\b|\bmark\.ranks\b", re.MULTILINE)


def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> None:
    """Let the templates import torch while pytest does the same, not after it."""
    config, settings = parent.config, _settings.current()
    if IN_TEMPLATE in config.stash:
        return
    with module_path.open("rb") as file:
        source = file.read(1 << 16)
    if not (settings.adopt or settings.torchrun or _USES_RANKS.search(source)):
        return
    if b"mpi4py" in source:  # importing it starts MPI here too, and that must open no port
        from rankwise._launch.mpi.records import defaults_beside

        os.environ.update({**defaults_beside(settings.device), **os.environ})
    if RUNNER not in config.stash and not config.option.collectonly:
        from rankwise._plugin.runner import runner_of

        runner_of(config).session.warm_up(settings)
    if (hardware := _hardware.named(settings.device)).imports:
        hardware.torch_module()
    if settings.launcher == "mpi":
        from rankwise._backends import mpi

        mpi.offer()  # or skipIf(not dist.is_mpi_available()) would skip


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, obj: object) -> None:
    imported = "torch.testing._internal.common_distributed" in sys.modules
    if imported and _settings.current().adopt and IN_TEMPLATE not in collector.config.stash:
        from rankwise._frontends.adoption import torch_bases

        torch_bases.take_over()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """The test, or any of its fixtures, may launch ranks."""
    outer, running.runner = running.runner, functools.partial(_for_launch, item)
    try:
        return (yield)
    finally:
        running.runner = outer


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef[object]) -> Generator[None, object, object]:
    """A fixture's launches are its own, as they must not depend on which test needs it first."""
    outer, running.fixture = running.fixture, fixturedef.argname
    try:
        return (yield)
    finally:
        running.fixture = outer


def _for_launch(item: pytest.Item) -> Any:
    runner = item.config.stash.get(RUNNER, None)
    return runner if runner and runner.item is item else _begin(item, on_ranks=False)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if IN_TEMPLATE in item.config.stash:
        return
    if (runner := item.config.stash.get(RUNNER, None)) and runner.item is item:
        runner.begin(item, on_ranks=False)  # a repeat counts its launches from the start
    if isinstance(item, pytest.Function) and _takes_own_ranks(item):
        return
    if suite := item.config.pluginmanager.get_plugin(TORCHRUN):
        suite.send_to_ranks(item, _begin(item))
        return
    function, case = getattr(item, "function", None), getattr(item, "instance", None)
    decorated = any(hasattr(function, f"_rankwise_{name}") for name in ("comms", "exit", "failure"))
    if decorated or (isinstance(case, unittest.TestCase) and hasattr(case, "_rankwise_comms")):
        _begin(item)
        raise _settings.UsageError(
            f"{item.name} has a decorator of rankwise's, but no ranks: mark it @pytest.mark.ranks"
        )
    if _settings.current().adopt and not importlib.util.find_spec("cloudpickle"):
        what = "its launchers, which need `pip install cloudpickle`"
        _for_launch(item).label(running.NOT_ADOPTED, what)
    elif _settings.current().adopt:
        from rankwise._frontends.adoption import torch_launchers

        torch_launchers.take_over()


def _takes_own_ranks(item: pytest.Function) -> bool:
    """Send a test to the ranks that its class or its mark asks for, if either does."""
    from rankwise._plugin import marks

    wanted = marks.ranks_of(item, item.fixturenames)
    if not isinstance(item.instance, unittest.TestCase):
        if wanted:
            from rankwise._plugin import functions

            functions.send_to_ranks(item, wanted, _begin(item))
        return bool(wanted)
    if _has_ranked_base(item):
        from rankwise._frontends.runner import hand_to

        hand_to(item.instance, _begin(item))
        return True
    if item.get_closest_marker("ranks"):
        _begin(item)  # so that no mark excuses this
        raise _settings.UsageError(
            "the ranks mark cannot run this unittest.TestCase: "
            "derive from MultiProcessTestCase, or add --rankwise-adopt for PyTorch's own"
        )
    return False


def _begin(item: pytest.Item, on_ranks: bool = True) -> Any:
    from rankwise._plugin.runner import runner_of

    runner = runner_of(item.config)
    runner.begin(item, on_ranks)
    return runner


def _has_ranked_base(item: pytest.Function) -> bool:
    base = sys.modules.get("rankwise._frontends.cases.base")
    if base and isinstance(item.instance, base.RankedTestCase):
        return True
    torch_bases = sys.modules.get("rankwise._frontends.adoption.torch_bases")
    if not (torch_bases and _settings.current().adopt):
        return False
    if why := torch_bases.obstacle(item.cls):
        _for_launch(item).label(running.NOT_ADOPTED, f"{item.cls.__name__}: {why}")
    elif torch_bases.is_adopted(item.cls):
        _for_launch(item).label(running.ADOPTED, "PyTorch's base classes")
    return bool(torch_bases.is_adopted(item.cls))


def _has_idle_faults(item: pytest.Item) -> bool:
    holders = getattr(item, "function", None), getattr(item, "cls", None)
    if IN_TEMPLATE in item.config.stash or not any(hasattr(h, "_rankwise_faults") for h in holders):
        return False
    runner = item.config.stash.get(RUNNER, None)
    return not (runner and runner.item is item and runner.starts)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> ReportWrapper:
    # What a unittest method or its tearDown raised is put into `call` by one of the hooks within.
    own = call.when == "call" or call.excinfo is None
    report = yield
    if call.excinfo is not None and (runner := item.config.stash.get(RUNNER, None)):
        runner.amend(item, report, call.excinfo.value, own)
    if call.when == "call" and report.passed and _has_idle_faults(item):
        report.outcome = "failed"
        report.longrepr = (
            "its faults never fired, as rankwise started no ranks for it: "
            "mark it @pytest.mark.ranks, or call rankwise.spawn"
        )
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    """A run on an accelerator that this torch cannot use is red, though its tests may all skip."""
    result = yield
    settings = _settings.current()
    tests_here = not (session.config.option.collectonly or session.testsfailed)
    if tests_here and "torch" in sys.modules and not settings.simulate:
        try:
            _hardware.prove(_hardware.named(settings.device))
        except _hardware.MissingHardware as error:
            session.config.stash.setdefault(ERRORS, []).append(str(error))
            pytest.exit(str(error), pytest.ExitCode.TESTS_FAILED)
    return result
