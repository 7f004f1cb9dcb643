"""Turns on the plugins for flaky tests: repeats, retries, shuffling, quarantine and delays."""

import argparse
import dataclasses
import hashlib
import json
import os
import random
from collections.abc import Generator
from typing import Any

import pytest

from rankwise import _settings
from rankwise._plugin.flakes.quarantine import Quarantine
from rankwise._plugin.keys import BISECT, IN_TEMPLATE

QUARANTINE = pytest.StashKey[Quarantine]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("rankwise")
    # How `rankwise hunt` speaks to its pytest, which may be on a remote worker.
    group.addoption("--rankwise-hunt", type=json.loads, help=argparse.SUPPRESS)
    group.addoption("--rankwise-check-quarantine", action="store_true", help=argparse.SUPPRESS)


def _directed(config: pytest.Config) -> bool:
    """Whether a hunt or a bisection decides what runs."""
    return bool(config.getoption("rankwise_hunt")) or config.pluginmanager.has_plugin(BISECT)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    if _directed(config) and hasattr(config.option, "numprocesses"):  # xdist, from `addopts`
        config.option.numprocesses, config.option.dist, config.option.tx = 0, "no", []
    return (yield)


def _hunt(runs: int | None, seconds: float | None, seed: int, crashes: bool = False) -> object:
    from rankwise._plugin.flakes.crash_search import CrashSearch
    from rankwise._plugin.flakes.race_search import RaceSearch

    if os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR"):
        # Bazel would keep a folder of logs for every run. A bundle holds those that matter.
        _settings.use(dataclasses.replace(_settings.current(), log_dir=None))
    return CrashSearch(runs, seconds) if crashes else RaceSearch(runs, seconds, seed)


def pytest_configure(config: pytest.Config) -> None:
    if IN_TEMPLATE in config.stash:
        return
    register, hunt = config.pluginmanager.register, config.getoption("rankwise_hunt")
    settings = _settings.current()
    mode = settings.quarantined or ("run" if hunt else "skip")
    config.stash[QUARANTINE] = Quarantine(config, settings.quarantine, mode)
    register(config.stash[QUARANTINE])
    if config.getoption("rankwise_check_quarantine"):
        from rankwise._plugin.flakes.quarantine_check import TargetCheck

        register(TargetCheck(config.stash[QUARANTINE]))
    if settings.shuffle != "off":
        register(_Shuffle(config, settings.shuffle))
    if hunt:
        register(_hunt(**hunt))
    if _directed(config):
        return
    if settings.repeat > 1 or settings.retries:
        from rankwise._plugin.flakes.reruns import RepeatsAndRetries

        register(RepeatsAndRetries(settings.repeat, settings.retries))
    if settings.schedule:
        from rankwise._plugin.flakes.perturb import Replay

        Replay(config, settings.schedule)  # which registers itself


class _Shuffle:
    def __init__(self, config: pytest.Config, seed: str) -> None:
        drawn = random.SystemRandom().randrange(10**6)
        drawn = getattr(config, "workerinput", {}).get("rankwise_shuffle", drawn)
        self._seed = int(drawn if seed == "random" else seed)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """xdist's workers must all collect the same order."""
        node.workerinput["rankwise_shuffle"] = self._seed

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """A class stays together, to keep its ranks. Each name draws its own lot, so that a part of
        the run, such as one file or one shard, has the order that it had in the whole."""

        def lot(name: str) -> bytes:
            return hashlib.sha256(f"{self._seed} {name}".encode(errors="replace")).digest()

        items.sort(key=lambda item: [lot(node.name) for node in item.listchain()[1:]])

    def pytest_report_header(self) -> str:
        """At the start as well, for a run that never comes to its end."""
        return f"rankwise: --rankwise-shuffle={self._seed}"

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.line(
            f"rankwise: tests ran in the order of --rankwise-shuffle={self._seed}"
        )
