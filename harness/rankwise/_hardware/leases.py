"""Leases on accelerators, so that tests which run at once on one machine never share one.

A lease is a set of file locks, so it ends with its process, however that process ends.
"""

import fcntl
import functools
import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .catalog import named
from .devices import MissingHardware, require_devices, visible

LEASED = "RANKWISE_LEASED"
"""Names the hardware whose visible devices an ancestor of this process already holds."""

# Bazel's sandbox gives each test a /tmp of its own, but shares /dev/shm.
_DIRECTORY = "/dev/shm/rankwise-leases"
_RETRY_SECONDS = 0.05


@contextmanager
def hold_devices(kind: str, need: int) -> Iterator[None]:
    """Waits for `need` devices, and shows only those to the processes started in the block."""
    hardware = named(kind)
    if not hardware.is_accelerator or os.environ.get(LEASED) == kind:
        yield
        return

    @functools.cache  # so that it is said once
    def announce() -> None:
        message = f"rankwise: waiting for {need} {kind} devices that other tests hold"
        print(message, file=sys.stderr, flush=True)

    with lease(kind, need, announce) as entries:
        changed = (*hardware.masks, LEASED)
        before = {name: os.environ.pop(name) for name in changed if name in os.environ}
        os.environ.update({hardware.mask_variable: ",".join(entries), LEASED: kind})
        try:
            yield
        finally:
            for name in changed:
                os.environ.pop(name, None)
            os.environ.update(before)


@contextmanager
def lease(kind: str, need: int, on_wait: Callable[[], object]) -> Iterator[list[str]]:
    """Yields the mask entries of `need` devices. `on_wait` may raise to give up waiting."""
    require_devices(kind, need)
    locks = {
        entry: [f"{kind}-{name.replace('/', '-')}" for name in names]
        for entry, names in visible(named(kind)).items()
    }
    everything = " ".join(sorted(name for names in locks.values() for name in names))
    queue = f"queue-{hashlib.sha256(everything.encode()).hexdigest()[:16]}"

    def pause() -> None:
        on_wait()
        time.sleep(_RETRY_SECONDS)

    with ExitStack() as held:
        # Only the head of the queue takes devices, or small tests could starve a large one.
        with ExitStack() as head:
            while not _take([queue], head):
                pause()
            while not (entries := _take_all_or_none(locks, need, held)):
                pause()
        yield entries


def _take_all_or_none(locks: dict[str, list[str]], need: int, held: ExitStack) -> list[str]:
    entries: list[str] = []
    with ExitStack() as attempt:
        for entry, names in locks.items():
            ours = {name for taken in entries for name in locks[taken]}
            if _take([name for name in names if name not in ours], attempt):
                entries.append(entry)
            if len(entries) == need:
                held.push(attempt.pop_all())
                return entries
    return []


def _take(names: list[str], held: ExitStack) -> bool:
    with ExitStack() as attempt:
        for name in names:
            descriptor = _open(name)
            attempt.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            # Closing would not do: a forked child may still have the descriptor.
            attempt.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        held.push(attempt.pop_all())
    return True


def _open(name: str) -> int:
    """Opens a lock file, which every user of the machine shares."""
    directory = Path(os.environ.get("RANKWISE_LEASE_DIR") or _DIRECTORY)
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        with suppress(FileExistsError):
            directory.mkdir(parents=True)
            directory.chmod(0o1777)
        with suppress(FileExistsError):
            descriptor = os.open(directory / name, flags | os.O_CREAT | os.O_EXCL)
            os.fchmod(descriptor, 0o444)
            return descriptor
        return os.open(directory / name, flags)
    except OSError as error:
        raise MissingHardware(
            f"cannot lease devices: {error}. Set RANKWISE_LEASE_DIR to a directory that every "
            "test on this machine can write."
        ) from error
