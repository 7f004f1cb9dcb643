"""The folders that each node has to itself, and what in them stays shared.

Tests live in /tmp too, and so do pytest's folders. Whatever the runner can be seen to need there,
or has made for the test, is mounted into each node's own.
"""

import contextlib
import os
import re
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from rankwise._events.commands import Context
from rankwise._launch.nodes import kernel

SHARED_MEMORY = "/dev/shm"
# The random names of `tempfile` and `multiprocessing`, which no rank can have thought of itself.
_HANDED_OUT = re.compile(r"(tmp|pymp-|sem\.mp-|psm_)[a-z0-9_]{8}|torch_\d+_\d+")


def _age() -> float:
    """How many seconds ago this process started."""
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def temporary(context: Context) -> str:
    return os.path.realpath(context.environment.get("TMPDIR") or "/tmp")


def private(context: Context, needed: Collection[str]) -> dict[str, list[str]]:
    """The folders that a node has to itself, outer ones first, each with its shared entries."""
    places = [*needed, context.directory, *filter(None, context.path or ()), sys.prefix]
    places = [form(path) for path in places for form in (os.path.abspath, os.path.realpath)]
    files = (getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values()))
    texts = [*places, *files, *context.environment.values(), *(context.argv or ())]
    mentions = "\0".join(text for text in texts if isinstance(text, str))
    since = time.time() - _age() - 1
    found = {}
    for folder in sorted({*map(os.path.realpath, ("/tmp", SHARED_MEMORY)), temporary(context)}):
        if os.path.isdir(folder) and folder not in places:  # or else it is the project's own
            mention = rf"(?<![\w./-]){re.escape(folder)}/+([^/\0]+)"
            names = {*re.findall(mention, mentions), *_handed_out(folder, since)}
            names |= set(re.findall(mention, re.sub(r"[:,\s]", "\0", mentions)))
            names -= {".", ".."}
            found[folder] = sorted(name for name in names if os.path.exists(f"{folder}/{name}"))
    return found


def _handed_out(folder: str, since: float) -> Iterator[str]:
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):
            if _HANDED_OUT.match(entry.name) and entry.stat().st_ctime >= since:
                yield entry.name


def _kept_in(disk: str, folder: str) -> str:
    return os.path.join(disk, folder.replace("/", "_"))


def clear_mount_points(disk: str, covered: Mapping[str, Sequence[str]]) -> None:
    """Once a node is over, leave on its disk only what its ranks wrote."""
    for name in ("hosts", "nsswitch.conf"):
        Path(disk, name).unlink(missing_ok=True)
    for folder, shared in covered.items():
        for point in (Path(_kept_in(disk, folder), name) for name in shared):
            with contextlib.suppress(OSError):
                if point.is_dir():
                    point.rmdir()
                elif not point.stat().st_size:
                    point.unlink()


def cover(folder: str, disk: str, shared: Sequence[str], lasting: bool) -> None:
    """In a node's mount namespace: give it its own `folder`, kept in `disk`."""
    outer = os.open(folder, os.O_PATH)
    try:
        if folder == os.path.realpath(SHARED_MEMORY) and kernel.has_user_number() and not lasting:
            kernel.mount_memory(folder)
        else:
            own = _kept_in(disk, folder)
            os.makedirs(own, exist_ok=True)
            kernel.bind(own, folder)
        for name in shared:
            source, target = f"/proc/self/fd/{outer}/{name}", Path(folder, name)
            with contextlib.suppress(FileNotFoundError):  # another process's, and gone by now
                if os.path.isdir(source):
                    target.mkdir(exist_ok=True)
                else:
                    target.touch()
                kernel.bind(source, str(target))
    finally:
        os.close(outer)


def name_hosts(hosts: str, disk: str) -> None:
    """In a node's mount namespace: have names resolved from `hosts`, and from nothing else."""
    _replace("/etc/hosts", hosts, disk)
    with contextlib.suppress(FileNotFoundError):
        sources = Path("/etc/nsswitch.conf").read_text(errors="replace")
        _replace("/etc/nsswitch.conf", re.sub(r"(?m)^hosts:.*", "hosts: files", sources), disk)
    if os.path.isdir("/var/run/nscd"):  # its daemon would answer for the machine
        kernel.mount_memory("/var/run/nscd")


def _replace(path: str, text: str, disk: str) -> None:
    copy = Path(disk, os.path.basename(path))
    copy.write_text(text)
    kernel.bind(str(copy), path)
