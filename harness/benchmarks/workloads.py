"""The test files that are timed. Both harnesses get the same text but for one import."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

BASES = {"PyTorch": "torch.testing._internal.common_distributed", "rankwise": "rankwise"}

ALL_REDUCE = """
        total = torch.ones(4)
        dist.all_reduce(total)
        assert total.tolist() == [self.world_size] * 4
"""
EMPTY = """
        pass
"""

# The DistributedTest suite that ships inside torch, on three gloo ranks.
CORPUS = """
import os

os.environ.update(BACKEND="gloo", WORLD_SIZE="3")
from torch.testing._internal.distributed import distributed_test

class TestGloo(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
"""

_HEAD = """
import os
import torch
import torch.distributed as dist
from {base} import MultiProcContinuousTest, MultiProcessTestCase
"""
_ISOLATED = """
class Test(MultiProcessTestCase):
    world_size = {size}

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def init(self):
        dist.init_process_group(
            "gloo", rank=self.rank, world_size={size}, init_method=f"file://{{self.file_name}}"
        )
"""
_CONTINUOUS = """
class Test(MultiProcContinuousTest):
    world_size = {size}

    @classmethod
    def backend_str(cls):
        return "gloo"
"""


def source(harness: str, body: str, *, count: int, size: int = 4, continuous: bool = False) -> str:
    text = (_HEAD + (_CONTINUOUS if continuous else _ISOLATED)).format(
        base=BASES[harness], size=size
    )
    init = "" if continuous or body == EMPTY else "\n        self.init()"
    return text + _methods(init + body, count)


def without_ranks(count: int) -> str:
    return "import torch, unittest\nclass Test(unittest.TestCase):" + _methods(EMPTY, count)


def _methods(body: str, count: int) -> str:
    return "".join(f"\n    def test_{n:04}(self):{body}" for n in range(count))


@dataclass(frozen=True)
class Timing:
    wall: float
    seconds: dict[str, float]  # each test's set-up, call and teardown
    outcomes: dict[str, str]
    output: str


def run(text: str, arguments: Sequence[str] = ()) -> Timing:
    """Run a test file under pytest, in a new process. A failure spoils the benchmark."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_timed.py").write_text(text)
        Path(folder, "conftest.py").write_text(_CLOCK)
        command = [sys.executable, "-m", "pytest", "-q", "--junitxml=report.xml", *arguments]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        wall = time.perf_counter() - start
        if done.returncode != 0:
            raise SystemExit(f"a timed test failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
        cases = ElementTree.parse(Path(folder, "report.xml")).iter("testcase")
        outcomes = {
            case.attrib["name"]: "passed" if case.find("skipped") is None else "skipped"
            for case in cases
        }
        lines = (line.split() for line in Path(folder, "seconds").read_text().splitlines())
        return Timing(wall, {name: float(value) for name, value in lines}, outcomes, done.stdout)


# JUnit's times are rounded to a millisecond, which is too coarse for a continuous test.
_CLOCK = """
seconds = {}

def pytest_runtest_logreport(report):
    name = report.nodeid.rpartition("::")[2]
    seconds[name] = seconds.get(name, 0) + report.duration

def pytest_sessionfinish():
    with open("seconds", "w") as file:
        file.writelines(f"{name} {value}\\n" for name, value in seconds.items())
"""
