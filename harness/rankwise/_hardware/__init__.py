"""What devices exist and which backend they use.

This package imports only the standard library, and only relatively: Bazel runs it with the
host's Python, before any runtime has been downloaded.
"""

from .devices import KINDS, MissingHardware, backend_for, count_devices, require_devices

__all__ = ["KINDS", "MissingHardware", "backend_for", "count_devices", "require_devices"]
