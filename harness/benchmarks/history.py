"""Time `rankwise report` on generated histories, and check that it finds what was planted."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from datetime import datetime, timedelta, timezone
from pathlib import Path

from rankwise._formats import run_record
from rankwise._formats.schema import Failure, Header, Result, StoredCause

_TESTS = [f"tests/test_{n // 50}.py::TestIt::test_{n}" for n in range(2000)]
_REGRESSION, _FLAKE, _BAD_WORKER = _TESTS[7], _TESTS[700], _TESTS[1700]
_START = datetime(2026, 1, 1, tzinfo=timezone.utc)
_MOST_SECONDS, _MOST_GROWTH = 5, 12


def generate(folder: Path, runs: int) -> None:
    failure = Failure((StoredCause("rank 1 failed: AssertionError: planted", "", (1,)),))
    for number in range(runs):
        created, worker = (_START + timedelta(days=number)).isoformat(), f"w{number % 3}"
        header = Header(created, "cpu", f"c{number}", {"torch": "2.13.0"}, worker=worker)
        fails = {
            _REGRESSION: number >= runs - 6,
            _FLAKE: number % 7 == 3,
            _BAD_WORKER: worker == "w1",
        }
        descriptor = run_record.create(folder / f"night-{number}.jsonl")
        writer = run_record.RecordWriter(descriptor, header)
        writer.select(_TESTS)
        for test in _TESTS:
            writer.start(test)
            if fails.get(test):
                writer.add(Result(test, "failed", "cpu", 0.1, failure=failure))
            else:
                writer.add(Result(test, "passed", "cpu", 0.1))
        writer.finish(int(any(fails.values())))
        os.close(descriptor)


def measure(runs: int) -> tuple[float, float]:
    """The best of three, from starting Python to its end: in seconds, and in CPU seconds."""
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder), runs)
        command = [sys.executable, "-m", "rankwise", "report", ".", "--markdown=-"]
        times = []
        for _ in range(3):
            before = os.times()
            done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
            after = os.times()
            used = after.children_user + after.children_system
            used -= before.children_user + before.children_system
            times.append((after.elapsed - before.elapsed, used))
    for pattern in (
        rf"Known failures[^#]*{_REGRESSION}`.* first bad run .* at c{runs - 6}`",
        rf"Flaky[^#]*{_FLAKE}`",
        rf"{_BAD_WORKER}`.* only on worker w1",
    ):
        if not re.search(pattern, done.stdout):
            raise SystemExit(f"the report does not match {pattern}:\n{done.stdout}")
    return min(times)


def main() -> None:
    argparse.ArgumentParser(
        "python -m harness.benchmarks.history", description=__doc__
    ).parse_args()
    (short, short_cpu), (long, long_cpu) = measure(30), measure(300)
    print(f"30 runs of {len(_TESTS):,} tests: {short:.2f} s ({short_cpu:.2f} s of CPU)")
    print(f"300 runs: {long:.2f} s ({long_cpu:.2f} s of CPU), {long / short:.1f} times as long")
    if short >= _MOST_SECONDS or long > _MOST_GROWTH * short:
        raise SystemExit(f"the targets are {_MOST_SECONDS} s, and {_MOST_GROWTH} times as long")


if __name__ == "__main__":
    main()
