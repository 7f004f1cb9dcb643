"""What Bazel's repository rules call."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from . import cache, runtime

parser = argparse.ArgumentParser(description="Exports a runtime into a Bazel repository.")
parser.add_argument("hardware")
parser.add_argument("destination", type=Path)
parser.add_argument("--override", default="")
options = parser.parse_args()

with cache.reporting_errors():
    built, followed = runtime.select(options.hardware, options.override)
    runtime.export(built, options.destination)
    (options.destination / "followed.json").write_text(json.dumps(followed))
