"""Usage: python -m rankwise._bundles.replay PLAN. The pytest process of `rankwise repro`."""

import json
import os
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from rankwise import _secrets
from rankwise._formats.schema import other_files


def inside(test: str) -> str:
    """A test's id without its file, whose path depends on where it is run."""
    return test.partition("::")[2]


class Sequencer:
    """Runs the bundle's tests in the bundle's order, whatever the configuration selects."""

    def __init__(self, tests: list[str], settings: dict[str, str]) -> None:
        self._settings = settings
        self._elsewhere = set(other_files(tests))
        self._tests = tests

    def _name(self, test: str) -> str:
        """With labels, since pytest escapes a secret in an id and a restored id has it plain."""
        return _secrets.label_id(
            test if test.partition("::")[0] in self._elsewhere else inside(test)
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        for name, text in self._settings.items():  # over the `addopts` of a configuration file
            setattr(config.option, f"rankwise_{name}", text)
        if hasattr(config.option, "numprocesses"):  # xdist would deal the tests to other ranks
            config.option.numprocesses, config.option.dist, config.option.tx = 0, "no", []
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        collected = {self._name(item.nodeid): item for item in items}
        names = [self._name(test) for test in self._tests]
        yield
        last = names[-1]
        if last in collected:
            items[:] = [collected[name] for name in names if name in collected]
        else:  # a file or a class that could not be collected, or a test that is gone
            prefix = f"{last}::" if last else ""
            items[:] = [item for name, item in collected.items() if name.startswith(prefix)]


def main() -> int:
    plan = json.loads(Path(sys.argv.pop()).read_text())
    os.chdir(plan["directory"])
    return int(pytest.main(plan["arguments"], plugins=[Sequencer(plan["tests"], plan["settings"])]))


if __name__ == "__main__":
    sys.exit(main())
