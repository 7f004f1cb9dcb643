"""A sample of the soak across hosts: real TLS, Bazel and workers, in network namespaces."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.soak
def test_no_result_is_lost_to_a_cut_a_kill_or_a_restart():
    command = [sys.executable, "-m", "harness.benchmarks.hosts", "--targets=20", "--share-runtimes"]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "all 20 results are right" in done.stdout
