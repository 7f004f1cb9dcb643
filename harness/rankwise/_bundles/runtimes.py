"""Finds the locked runtime that a Bazel bundle ran on, or installs it from the bundle's lock."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rankwise._formats.archive import Bundle
from rankwise._provision import cache, install, locks
from rankwise._settings import UsageError


@dataclass(frozen=True)
class Runtime:
    prefix: Path

    @property
    def python(self) -> str:
        return str(self.prefix / "bin/python")

    def is_built_for(self, device_type: str) -> bool:
        """Whether its torch has kernels for this accelerator."""
        library = f"lib/python*/site-packages/torch/lib/libtorch_{device_type}.so"
        return device_type != "cpu" and any(self.prefix.glob(library))


def _unpacked(digest: str) -> Iterator[Path]:
    """Where Bazel's rules, and the launcher on a worker, leave a runtime."""
    for folder in (Path(sys.prefix).parent, *sorted(cache.root().glob("runtime-*"))):
        finished = (folder / ".complete").exists() and (folder / "digest").is_file()
        if finished and (folder / "digest").read_text().strip() == digest:
            yield folder / "unpacked"
    if chosen := os.environ.get("RANKWISE_RUNTIME_CACHE"):
        yield Path(chosen, digest)
    shared = Path(os.environ.get("TMPDIR") or "/tmp", f"rankwise-runtimes-{os.getuid()}")
    if shared.is_dir() and shared.stat().st_uid == os.getuid():
        yield shared / digest


def find(digest: str) -> Runtime | None:
    try:
        found = [prefix for prefix in _unpacked(digest) if (prefix / "bin/python").is_file()]
    except cache.ProvisionError as error:
        raise UsageError(str(error)) from None
    return Runtime(found[0]) if found else None


def install_from(bundle: Bundle, hardware: str) -> Runtime:
    try:
        lock = locks.loads(bundle.locks[f"{hardware}.json"].data)
    except (KeyError, TypeError, ValueError):
        raise UsageError(
            f"the bundle's runtime is not on this machine, and it has no usable {hardware} lock. "
            "Run any Bazel test of its commit here first, which installs the runtime."
        ) from None

    def build(prefix: Path) -> None:
        install.conda_packages(hardware, lock, prefix)
        install.wheels(hardware, lock, prefix)

    try:
        return Runtime(cache.entry(f"locked-{hardware}", [lock.dumps()], build))
    except (cache.ProvisionError, OSError) as error:
        raise UsageError(f"cannot install the bundle's runtime: {error}") from None
