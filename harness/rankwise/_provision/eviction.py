"""Keeps the cache under its limit, by removing what has been unused for longest."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MARKER = ".complete"
"""In a finished entry. Its time is that of the last use."""
DOWNLOADS = "downloads"

# Covers the time between asking for an entry and starting a process from it.
_RECENT_SECONDS = 600


def trim(root: Path, limit: int) -> Iterator[str]:
    """Yields the name of each entry that it removes."""
    # Bazel keeps its outputs inside its installation, and pools have limits of their own.
    names = [name for name in os.listdir(root / "locks") if not name.startswith("bazel-")]
    files = {name: _files(root / name) for name in names if (root / name).is_dir()}
    # Downloads go first: entries are hard links to them, and until then free little.
    for name in sorted(files, key=lambda name: (name != DOWNLOADS, _last_use(root / name))):
        sizes = {inode: size for each in files.values() for inode, size in each.items()}
        if sum(sizes.values()) <= limit:
            return
        if _remove_unless_in_use(root / name):
            del files[name]
            yield name


def _files(directory: Path) -> dict[int, int]:
    """The bytes on disk of each inode."""
    found = {}
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.lstat(f"{parent}/{name}")
                found[status.st_ino] = status.st_blocks * 512
    return found


def _last_use(directory: Path, marker: str = MARKER) -> float:
    try:
        return (directory / marker).stat().st_mtime
    except FileNotFoundError:
        return 0


def _remove_unless_in_use(directory: Path) -> bool:
    if time.time() - _last_use(directory) < _RECENT_SECONDS or _has_process(directory):
        return False
    with (directory.parent / "locks" / directory.name).open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        # From here on a new user waits for our lock. One may have come just before.
        with suppress(FileNotFoundError):
            (directory / MARKER).rename(directory / ".leaving")
        if time.time() - _last_use(directory, ".leaving") < _RECENT_SECONDS:
            (directory / ".leaving").rename(directory / MARKER)
            return False
        shutil.rmtree(directory, ignore_errors=True)
    return True


def _has_process(directory: Path) -> bool:
    """Whether any process was started from the directory, or has loaded a file in it."""
    spellings = {os.fsencode(f"{each}/") for each in (directory, directory.resolve())}
    for process in filter(str.isdigit, os.listdir("/proc")):
        for name in ("cmdline", "maps"):
            with suppress(OSError):
                content = Path("/proc", process, name).read_bytes()
                if any(spelling in content for spelling in spellings):
                    return True
    return False
