"""Time large dry runs, print a Markdown table, and fail if a target or a fault is missed."""

import argparse
import contextlib
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from .. import targets

_HERE = Path(__file__).parent
_GIB = 1 << 30
_MOST_MEMORY = 16 * _GIB  # a run that takes more is ended
_SAMPLE_EVERY = 0.25  # seconds


class Job(NamedTuple):
    title: str
    ranks: int
    words: str  # options, a script of this folder, and its arguments
    expected: str  # a pattern that the output must have
    seconds: float | None = None  # the targets
    gibibytes: float | None = None


_SOME, _3D = "--dry-run-ranks 0 llama.py", "70b --tp 8 --pp 4"
_STOPPED = "Stopped after 3 optimizer steps on "
JOBS = {
    "memory": Job("8B, memory from rank 0", 128, f"{_SOME} 8b", f"{_STOPPED}rank 0", 60, 2),
    "all": Job("8B, every rank checked", 128, "llama.py 8b", f"{_STOPPED}ranks 0-127", 600),
    "small128": Job("Small model, every rank checked", 128, "small.py", f"{_STOPPED}ranks 0-127"),
    "small": Job(
        "Small model, every rank checked", 512, "small.py", f"{_STOPPED}ranks 0-511", 120, 8
    ),
    "stages": Job(
        "70B with FSDP, TP and PP, memory of each stage",
        512,
        f"{_SOME} {_3D} --batch 1",
        r"\n *0 +0 .*\n *128 +1 .*\n *256 +2 .*\n *384 +3 ",
    ),
    "skip": Job(
        "Fault: rank 317 skips a collective", 512, "small.py skip", r"\n[\w -]+: rank 317 "
    ),
    "last": Job(
        "Fault: the last stage does not fit",
        512,
        f"{_SOME} {_3D} --batch 5",
        r"rank 384 failed: .*Card 0 is [\d.]+ GiB short at llama.py:\d+",
    ),
    "whole": Job(
        "Fault: rank 0 gathers the state dict",
        512,
        f"{_SOME} 70b --batch 1 --save-whole",
        r"rank 0 failed: .*Card 0 is [\d.]+ .iB short at llama.py:\d+",
    ),
}


def _memory() -> int:
    """Of all processes on the machine. Adding up hundreds of them one by one would take a core."""
    pattern = r"^(?:AnonPages|Mapped|PageTables|KernelStack):\s+(\d+)"
    return sum(map(int, re.findall(pattern, Path("/proc/meminfo").read_text(), re.MULTILINE))) << 10


def _cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _measure(job: Job, shows: bool) -> tuple[object, ...]:
    words = [str(_HERE / word) if word.endswith(".py") else word for word in job.words.split()]
    layout = ["--nnodes", str(job.ranks // 8), "--nproc-per-node", "8"]
    command = [sys.executable, "-m", "rankwise", "run", "--dry-run", "--simulated-card", "h100"]
    began, spent, idle, peak = time.monotonic(), _cpu_seconds(), _memory(), 0
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen([*command, *layout, *words], stdout=log, stderr=log) as run:
            while run.poll() is None:
                if (peak := max(peak, _memory() - idle)) > _MOST_MEMORY:
                    run.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    run.wait(_SAMPLE_EVERY)
        seconds, spent = time.monotonic() - began, _cpu_seconds() - spent
        log.seek(0)
        output = log.read()
    right = run.returncode == job.title.startswith("Fault") and re.search(job.expected, output)
    if shows or not right:
        print(output, file=sys.stderr)
    met = seconds <= (job.seconds or seconds) and peak <= (job.gibibytes or peak) * _GIB
    limits = (f"{n} {unit}" for n, unit in ((job.seconds, "s"), (job.gibibytes, "GiB")) if n)
    figures = f"{seconds:.0f} s", f"{spent:.0f} s", f"{peak / _GIB:.1f} GiB"
    return job.title, str(job.ranks), *figures, ", ".join(limits), right and met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--show", action="store_true", help="show what each run prints")
    options = parser.parse_args()
    if unknown := set(options.jobs) - JOBS.keys():
        parser.error(f"there is no job {min(unknown)}")
    print("| Job | Ranks | Time | CPU time | Memory | Target |\n" + "| --- " * 6 + "|")
    targets.report(_measure(JOBS[name], options.show) for name in options.jobs or JOBS)


if __name__ == "__main__":
    main()
