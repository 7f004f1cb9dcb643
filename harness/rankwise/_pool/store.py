"""buildbox-casd, which is the server's cache and each worker's local copy of it."""

import os

from . import programs


def command(directory: str, socket: str, limit: int, *options: str) -> list[str]:
    return [
        programs.path("buildbox-casd"),
        f"--bind=unix:{programs.short(socket)}",
        f"--quota-high={limit}",
        "--reserved=256M",
        "--shutdown-deadline=2",
        *options,
        os.path.abspath(directory),
    ]
