"""`bazel coverage`: measures pytest and its ranks, and writes the LCOV file that Bazel collects."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def measuring() -> Iterator[None]:
    # Taken out of the environment: a test's own subprocess must not answer Bazel for us.
    output = os.environ.pop("COVERAGE_OUTPUT_FILE", None)
    sources = _instrumented() if output else {}
    if not (output and sources):
        yield
        return
    import coverage

    patterns = [re.sub(r"[][*?]", "?", path) for path in sources]
    measurement = coverage.Coverage(data_file=None, config_file=False, include=patterns)
    measurement.set_option("run:disable_warnings", ["no-data-collected"])
    measurement.start()
    try:
        yield
    finally:
        measurement.stop()
    measurement.lcov_report(list(sources), outfile=output, ignore_errors=True)
    # coverage.py follows the runfiles' links; Bazel's readers want paths from the workspace's root.
    report = re.sub(
        r"(?m)^SF:(.*)$",
        lambda match: f"SF:{sources[os.path.realpath(match[1])]}",
        Path(output).read_text(),
    )
    Path(output).write_text(report)


def _instrumented() -> dict[str, str]:
    """Maps the real path of each file that Bazel wants measured to Bazel's name for it."""
    found = {}
    for name in Path(os.environ["COVERAGE_MANIFEST"]).read_text().splitlines():
        in_runfiles = re.sub(r"^external/", "../", re.sub(r"^bazel-out/[^/]+/bin/", "", name))
        if name.endswith(".py") and os.path.isfile(in_runfiles):
            found[os.path.realpath(in_runfiles)] = name
    return found
