"""Usage: python -m rankwise._cli._checks FILE. Appends each finding about torch to FILE as JSON."""

import dataclasses
import json
import sys

from rankwise._cli._checks import with_torch

for finding in with_torch.findings():
    with open(sys.argv[1], "a") as file:
        file.write(json.dumps(dataclasses.asdict(finding)) + "\n")
