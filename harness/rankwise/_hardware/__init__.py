"""The kinds of hardware, each declared once, and the devices that this machine has of each.

Importing this package takes only the standard library, and only relative imports: Bazel runs it
with the host's Python, before any runtime has been downloaded.
"""

from .catalog import (
    UnknownHardware,
    backend_for,
    import_defaults,
    kinds,
    named,
    names,
    rank_defaults,
    resolve,
)
from .declaration import Hardware
from .devices import MissingHardware, count_devices, require_devices
from .proof import counting_without_driver, prove

__all__ = [
    "Hardware",
    "MissingHardware",
    "UnknownHardware",
    "backend_for",
    "count_devices",
    "counting_without_driver",
    "import_defaults",
    "kinds",
    "named",
    "names",
    "prove",
    "rank_defaults",
    "require_devices",
    "resolve",
]
