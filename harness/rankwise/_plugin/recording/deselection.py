"""Finds the tests of the collected files that a run leaves out, whatever left them out."""

from collections.abc import Callable
from typing import Any

import pytest

from rankwise._plugin.keys import CollectWrapper


class Deselection:
    """`pytest_deselected` would miss the tests that an id on the command line leaves out."""

    def __init__(self, tell: Callable[[list[str]], object]) -> None:
        self.elsewhere: set[str] = set()  # the tests that other shards run
        self._tell = tell
        self._children: dict[str, list[str]] = {}

    @pytest.hookimpl(wrapper=True, trylast=True)  # innermost, for --last-failed edits the report
    def pytest_make_collect_report(self, collector: pytest.Collector) -> CollectWrapper:
        report = yield
        if isinstance(collector, pytest.File | pytest.Class):
            self._children[collector.nodeid] = [node.nodeid for node in report.result]
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        taken = {item.nodeid for item in session.items} | self.elsewhere | self._children.keys()
        left = [name for names in self._children.values() for name in names if name not in taken]
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output["rankwise_deselected"] = left
        elif left:
            self._tell(left)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Under xdist, only the workers collect."""
        if left := getattr(node, "workeroutput", {}).get("rankwise_deselected"):
            self._tell(left)
