"""Notes in a log each file and folder that a process of the watch reads or writes.

The warm process, each run, the templates and the ranks all append to one log. A read is noted with
the state that the file had just before it, so a save that comes a moment later is still seen.
"""

import contextlib
import json
import os
import stat
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any, Literal
from unittest import mock

from rankwise._bundles.opened import is_installed
from rankwise._launch.importing import shared_state

# A folder's "names" are all that it holds. Its "modules" are what Python or pytest would look at.
Kind = Literal["file", "names", "modules", "written"]
State = list[int] | list[str] | None  # None if there is no such file

CONFIGURATIONS = ("pytest.toml", "pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")
_ENDINGS = (".py", ".so", ".pth", ".dist-info", "rankwise-quarantine.txt", *CONFIGURATIONS)
_SEEKS_MODULES = ("importlib", "_frozen_importlib", "pkgutil", "pkg_resources", "_pytest")
_GO_BETWEENS = ("pathlib", "glob", "os")
_WRITTEN_ARGUMENTS = {  # for each audit event, where its paths and their folders' descriptors are
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
    "os.chmod": [(0, 2)],
    "os.utime": [(0, 3)],
}
_EVENTS = {"open", "import", "os.listdir", "os.scandir", "sqlite3.connect", *_WRITTEN_ARGUMENTS}


def is_code(path: str) -> bool:
    """Whether Python or pytest may load a file of this name. `.#` starts an editor's lock."""
    return path.endswith(_ENDINGS) and not os.path.basename(path).startswith(".#")


def state_of(kind: Kind, path: str) -> State:
    """Something that differs once `path` leads to another file, or the file has changed."""
    try:
        if kind in ("names", "modules"):
            with os.scandir(path) as entries:
                return sorted(entry.name for entry in entries if _counts(kind, entry))
        found = os.stat(path)
    except OSError:
        return None
    if not stat.S_ISREG(found.st_mode):
        return []
    # A copy can keep the size and the mtime, but not the ctime. An installed file is often a hard
    # link, whose ctime also moves when another environment links to it.
    ctime = 0 if found.st_nlink > 1 or is_installed(path) else found.st_ctime_ns
    return [found.st_ino, found.st_size, found.st_mtime_ns, ctime]


def _counts(kind: Kind, entry: os.DirEntry[str]) -> bool:
    if entry.name in ("__pycache__", ".pytest_cache"):
        return False
    return kind == "names" or is_code(entry.name) or (entry.name.isidentifier() and entry.is_dir())


def module_files() -> dict[str, str]:
    # Not getattr: a lazy module would load.
    modules = (
        (name, vars(m)) for name, m in list(sys.modules.items()) if isinstance(m, ModuleType)
    )
    return {n: file for n, known in modules if isinstance(file := known.get("__file__"), str)}


def mounts() -> str:
    return os.readlink("/proc/self/ns/mnt")


class Noter:
    def __init__(self, log: str, mounts: str) -> None:
        """`mounts` is the mount namespace of the watch."""
        self._fd = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._log, self._mounts = os.fstat(self._fd), mounts
        self._ignored = ("/proc/", "/sys/", "/dev/", os.path.dirname(log) + os.sep)
        self._seen: set[tuple[Kind, str]] = set()
        os.register_at_fork(after_in_child=self._seen.clear)

    def note(self, kind: Kind, name: Any) -> None:
        path = _absolute(name)
        is_cache = "/__pycache__" in path or "/.pytest_cache" in path
        if (kind, path) in self._seen or is_cache or f"{path}/".startswith(self._ignored):
            return
        self._seen.add((kind, path))
        # A simulated node has files of its own under the same names, which the watch cannot see.
        state = [state_of(kind, path)] if mounts() == self._mounts else []
        if os.path.samestat(os.fstat(self._fd), self._log):  # a test may have reused the number
            line = json.dumps([os.getpid(), kind, path, *state]).encode() + b"\n"
            shared_state.write_own(self._fd, line)

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            # Raising here would fail the test's own call. A descriptor for a path is a TypeError.
            with contextlib.suppress(TypeError, ValueError, OSError):
                self._take(event, arguments, _caller(sys._getframe(1)))

    def _take(self, event: str, arguments: tuple[Any, ...], caller: str) -> None:
        if event == "open":
            # shutil.rmtree opens names within a folder that the event does not give.
            if not (caller == "shutil" and arguments[1] is None):
                self._opened(_absolute(arguments[0]), arguments[2])
        elif event == "import":
            if arguments[1]:  # only a native module comes with its file
                self.note("file", arguments[1])
        elif event == "sqlite3.connect":
            self.note("file", arguments[0])
        elif event in _WRITTEN_ARGUMENTS:
            for name, folder in _WRITTEN_ARGUMENTS[event]:
                path = os.fsdecode(arguments[name])
                if arguments[folder] >= 0:
                    path = os.path.join(os.readlink(f"/proc/self/fd/{arguments[folder]}"), path)
                # All that is below a written folder is the tests' own, so it must be a new one.
                if event in ("os.rename", "os.rmdir") or not os.path.isdir(path):
                    self.note("written", path)
        elif caller.startswith(_SEEKS_MODULES):
            if not is_installed(f"{_absolute(arguments[0] or '.')}/"):
                self.note("modules", arguments[0] or ".")
        elif not caller.startswith("rankwise."):
            self.note("names", arguments[0] or ".")

    def _opened(self, path: str, flags: int) -> None:
        if source := _source_of(path):
            if not flags & os.O_ACCMODE:
                self.note("file", source)
                _drop_if_older(path, source)
            return
        if flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC:
            self.note("file", path)
        if flags & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC) and not os.path.isdir(path):
            self.note("written", path)

    @contextlib.contextmanager
    def with_absences(self) -> Iterator[None]:
        """Also note what is looked for in vain, as by os.path.exists, which has no audit event."""
        real = os.stat

        def noting_stat(path: Any, *, dir_fd: Any = None, follow_symlinks: bool = True) -> Any:
            try:
                return real(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)
            except FileNotFoundError:
                if dir_fd is None and sys._getframe(1).f_globals is not globals():
                    self.note("file", path)
                raise

        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            able.add(noting_stat)  # shutil looks there before it passes those arguments
        with mock.patch.object(os, "stat", noting_stat):
            yield


def _caller(frame: FrameType) -> str:
    """The module on whose behalf `frame` works. pytest, for one, lists folders through pathlib."""
    while (name := str(frame.f_globals.get("__name__"))).partition(".")[0] in _GO_BETWEENS:
        if frame.f_back is None:
            break
        frame = frame.f_back
    return name


def _absolute(name: Any) -> str:
    path = os.fsdecode(name)
    # After a link, `..` does not lead back to where the link is.
    return os.path.realpath(path) if ".." in path.split(os.sep) else os.path.abspath(path)


def _source_of(bytecode: str) -> str | None:
    folder, name = os.path.split(bytecode)
    stem, tag, _ = name.rpartition(f".{sys.implementation.cache_tag}")
    if not tag:
        return None
    if sys.pycache_prefix and folder.startswith(sys.pycache_prefix):
        return os.path.join(os.sep, os.path.relpath(folder, sys.pycache_prefix), f"{stem}.py")
    parent, last = os.path.split(folder)
    return os.path.join(parent, f"{stem}.py") if last == "__pycache__" else None


def _drop_if_older(bytecode: str, source: str) -> None:
    """Deletes stale bytecode. Python would use it after an edit of equal length in one second."""
    if not is_installed(source):
        changed = max(os.stat(source).st_ctime_ns, os.lstat(source).st_ctime_ns)
        if changed >= os.stat(bytecode).st_mtime_ns:
            os.unlink(bytecode)


def listen(log: str, mounts: str) -> Noter:
    """Note what this process has imported, and all that it and its forks go on to use."""
    noter = Noter(log, mounts)
    for file in filter(os.path.isabs, module_files().values()):
        noter.note("file", file)
    sys.addaudithook(noter.hear)
    return noter
