"""Prints this machine's accelerators as JSON, for Bazel to judge before it fetches a runtime."""

import json

from .devices import MASK_VARIABLES, count_devices, describe_shortage

if __name__ == "__main__":
    found = {
        kind: {
            "count": count_devices(kind),
            "cpus": count_devices("cpu"),
            "shortage": describe_shortage(kind, "{need}"),
        }
        for kind in MASK_VARIABLES
    }
    print(json.dumps(found))
