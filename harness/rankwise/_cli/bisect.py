"""`rankwise bisect`: find the earlier tests that make a test fail, or the first bad torch."""

import argparse
import os
from pathlib import Path

from rankwise._cli import _runs
from rankwise._settings import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "test",
        metavar="TEST",
        help="the pytest id of the test that fails; with --torch, also a bundle or a Bazel label",
    )
    parser.add_argument(
        "--torch",
        type=Path,
        nargs="+",
        action="extend",
        metavar="BUILD",
        help="find the first bad one of these wheels or environments, which begin with the oldest",
    )
    parser.add_argument(
        "--runs",
        type=_runs.count,
        metavar="N",
        help="with --torch: a build is good once it has passed N times (default: 1)",
    )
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
        "Arguments after -- go to pytest, `bazel test` or `rankwise repro`. Exit code: 0 if the "
        "tests or the build to blame were found, 1 if none is to blame, 2 if the search could "
        "not be made."
    )
    parser.set_defaults(passed_on=[])


def run(options: argparse.Namespace) -> int:
    if options.torch:
        if options.shuffle is not None or options.timeout:
            raise UsageError("--shuffle and --timeout are for a search among tests, not builds")
        from rankwise._cli import _torch_search

        return _torch_search.run(options)
    if options.runs or options.test.endswith(".tar.zst") or _runs.is_label(options.test):
        raise UsageError("a bundle, a label and --runs are for a search among builds: add --torch")
    path, _, inside = options.test.partition("::")
    if not inside:
        raise UsageError(f"{options.test} is not one test: give an id such as FILE.py::Class::test")
    if not os.path.isfile(path):
        raise UsageError(f"there is no file {path}: give the path from the current folder")
    from rankwise._plugin.flakes.bisect import Bisect

    search = Bisect(Path(os.path.abspath(path)), inside, options.timeout)
    order = [] if options.shuffle is None else [f"--rankwise-shuffle={options.shuffle}"]
    # The second -q drops pytest's "no tests ran": the runs are not reported to it.
    _runs.pytest(["-q", *order, *options.passed_on, path], search)
    return search.exit_code
