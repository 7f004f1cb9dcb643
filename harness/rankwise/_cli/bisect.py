"""`rankwise bisect`: find the earlier tests that make a test fail."""

import argparse
import os
from pathlib import Path

from rankwise._cli import _runs
from rankwise._settings import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("test", metavar="TEST", help="the pytest id of the test that fails")
    parser.add_argument(
        "--shuffle", type=int, metavar="SEED", help="the --rankwise-shuffle of the failing run"
    )
    parser.add_argument(
        "--timeout",
        type=_runs.duration,
        metavar="TIME",
        help="call it a hang after this long (default: 20 times its time alone, at least 5 s)",
    )
    parser.epilog = (
        "Arguments after -- go to pytest. Exit code: 0 if the tests to blame were found, "
        "1 if none is to blame, 2 if the search could not be made."
    )
    parser.set_defaults(passed_on=[])


def run(options: argparse.Namespace) -> int:
    path, _, inside = options.test.partition("::")
    if not inside:
        raise UsageError(f"{options.test} is not one test: give an id such as FILE.py::Class::test")
    if not os.path.isfile(path):
        raise UsageError(f"there is no file {path}: give the path from the current folder")
    from rankwise._plugin.bisect import Bisect

    search = Bisect(Path(os.path.abspath(path)), inside, options.timeout)
    order = [] if options.shuffle is None else [f"--rankwise-shuffle={options.shuffle}"]
    # The second -q drops pytest's "no tests ran": the runs are not reported to it.
    _runs.pytest(["-q", *order, *options.passed_on, path], search)
    return search.exit_code
