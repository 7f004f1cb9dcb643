"""Helpers for the tests of bundles and reports."""

import os
import subprocess
import sys
import textwrap
import zipfile
from datetime import datetime, timedelta
from pathlib import Path

from driver import environment

from rankwise._formats import run_record
from rankwise._formats.schema import Failure, Header, Result, StoredCause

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


def write_record(path, day, outcomes, exit_code=0, torch="2.13.0", cause=None, **header):
    """Each test's outcome is a letter: . passed, F failed, r retried, s skipped, d deselected."""
    created = f"{datetime(2026, 1, 1) + timedelta(days=day):%Y-%m-%dT%H:%M}Z"
    header = Header(created, "cpu", machine={"torch": torch}, **{"commit": f"c{day}", **header})
    writer = run_record.RecordWriter(descriptor := run_record.create(path), header)
    failure = Failure((cause or StoredCause("it broke"),))
    results = {
        ".": {"outcome": "passed"},
        "s": {"outcome": "skipped"},
        "F": {"outcome": "failed", "failure": failure},
        "r": {"outcome": "passed", "failure": failure, "properties": {"rankwise_flaky": "1 of 2"}},
    }
    writer.deselect(test for test, letter in outcomes.items() if letter == "d")
    for test, letter in outcomes.items():
        if letter != "d":
            writer.add(Result(test, hardware="cpu", **results[letter]))
    if exit_code is not None:
        writer.finish(exit_code)
    os.close(descriptor)


def torch_wheel(folder, version, code="", tag="py3-none-any"):
    """A small wheel that stands for a build of torch."""
    about = f"torch-{version}.dist-info"
    files = {
        "torch/__init__.py": code,
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n",
        f"{about}/WHEEL": f"Wheel-Version: 1.0\nTag: {tag}\n",
        f"{about}/RECORD": "",
    }
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(path := folder / f"torch-{version}-{tag}.whl", "w") as archive:
        for name, text in files.items():
            # A ZipInfo has a fixed date, so later runs find what is made of it in the cache.
            archive.writestr(zipfile.ZipInfo(name), text)
    return path


def bundles(run):
    return {
        name.rpartition(".")[2]: Path(case.properties["rankwise_bundle"])
        for name, case in run.cases.items()
        if "rankwise_bundle" in case.properties
    }
