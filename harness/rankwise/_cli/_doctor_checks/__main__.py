"""The process in which the doctor imports torch. Its one argument is a file for the findings.

It appends each finding as a line of JSON, so a crash loses none of the earlier ones. With
RANKWISE_SIMULATE set, the one finding is whether simulation works.
"""

import dataclasses
import json
import sys

from rankwise import _settings
from rankwise._cli._doctor_checks import with_torch

for finding in [with_torch.simulation()] if _settings.current().simulate else with_torch.findings():
    with open(sys.argv[1], "a") as file:
        file.write(json.dumps(dataclasses.asdict(finding)) + "\n")
