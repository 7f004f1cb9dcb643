"""Unpacked runtimes, which the workers of one machine share and actions see read-only."""

import fcntl
import logging
import os
import shutil
import stat
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rankwise._provision import cache

from .. import programs
from ..config import try_lock

_KEPT = 6


def directory() -> Path:
    return Path(os.environ.get("RANKWISE_RUNTIME_CACHE") or cache.root() / "unpacked").resolve()


@contextmanager
def unpacked(home: Path, digest: str, read: Callable[[], Iterable[bytes]]) -> Iterator[Path]:
    """Yields the runtime's directory, which stays for as long as the block does."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    runtime = home / digest
    with (home / f"{digest}.users").open("w") as users:
        fcntl.flock(users, fcntl.LOCK_SH)
        if not runtime.is_dir():
            with (home / f"{digest}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not runtime.is_dir():
                    _evict(home)
                    _unpack(read(), runtime)
        yield runtime


def remove(tree: Path) -> None:
    """Deletes a tree even if a test, or an archive, made parts of it read-only."""
    shutil.rmtree(tree, ignore_errors=True)
    if tree.exists():
        tree.chmod(stat.S_IRWXU)
        for parent, names, _ in os.walk(tree):
            for path in (Path(parent, name) for name in names):
                if not path.is_symlink():
                    path.chmod(stat.S_IRWXU)
        shutil.rmtree(tree)


def _unpack(blocks: Iterable[bytes], runtime: Path) -> None:
    logging.info("unpacking the runtime %s", runtime.name[:12])
    partial = runtime.with_suffix(".partial")
    remove(partial)
    partial.mkdir()
    # The archive is a client's, so tar may write nowhere else.
    jail = [programs.path("bwrap"), "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    jail += ["--ro-bind", "/", "/", "--bind", str(partial), str(partial), "--chdir", str(partial)]
    tar = ["tar", "--extract", "--no-same-owner", "--use-compress-program=zstd", "--file=-"]
    try:
        with (
            runtime.with_suffix(".log").open("w+", errors="replace") as log,
            programs.start([*jail, *tar], stdin=subprocess.PIPE, stderr=log, bufsize=0) as process,
        ):
            assert process.stdin is not None
            with (
                suppress(BrokenPipeError),
                open(process.stdin.fileno(), "wb", closefd=False) as pipe,
            ):
                pipe.writelines(blocks)
            process.stdin.close()
            if process.wait() != 0:
                log.seek(0)
                raise OSError(f"cannot unpack the runtime into {runtime.parent}: {log.read(500)}")
        partial.rename(runtime)
    finally:
        runtime.with_suffix(".log").unlink(missing_ok=True)
        remove(partial)


def _evict(home: Path) -> None:
    """Makes room for one more runtime. Opening a `.users` file marks its runtime as used."""
    marks = [mark for mark in home.glob("*.users") if mark.with_suffix("").is_dir()]
    for mark in sorted(marks, key=lambda mark: -mark.stat().st_mtime)[_KEPT - 1 :]:
        if (lock := try_lock(mark)) is not None:
            try:
                # Renamed first, so that half of a runtime never passes for a whole one.
                remove(mark.with_suffix(".partial"))
                with suppress(FileNotFoundError):
                    remove(mark.with_suffix("").rename(mark.with_suffix(".partial")))
            finally:
                os.close(lock)
