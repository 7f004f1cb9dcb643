"""Helpers for the tests of bundles and reports."""

import subprocess
import sys
import textwrap
from pathlib import Path

from driver import environment

SAMPLES = Path(__file__).parent / "samples"


def rankwise(folder, *arguments, **variables):
    folder.mkdir(exist_ok=True)
    return subprocess.run(
        [sys.executable, "-m", "rankwise", *map(str, arguments)],
        cwd=folder,
        env=environment(folder, **variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )


def project(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


def bundles(run):
    return {
        name.rpartition(".")[2]: Path(case.properties["rankwise_bundle"])
        for name, case in run.cases.items()
        if "rankwise_bundle" in case.properties
    }
