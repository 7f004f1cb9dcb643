"""Makes a rank what torchrun's `python -u SCRIPT` is: its streams, its `__main__` and its exit."""

import builtins
import contextlib
import fcntl
import importlib.machinery
import io
import os
import pkgutil
import runpy
import signal
import sys
import time
import types
from typing import Any

from rankwise._events.commands import LOCAL_RANK, Call
from rankwise._launch import shared_log
from rankwise._rank import exiting, frames
from rankwise._rank import member as members

_LINE_PATIENCE = 0.05  # seconds that a rank waits for another to finish its line


class _Stdout(io.FileIO):
    """Unbuffered, so `print` writes word by word. Ranks take turns, to keep their lines whole."""

    def __init__(self, lock: str) -> None:
        super().__init__(1, "w", closefd=False)
        self._lock = os.open(lock, os.O_WRONLY | os.O_CREAT, 0o600)
        self._in_line = False
        self._patience = _LINE_PATIENCE

    def write(self, data: Any) -> int:
        if not self._in_line:
            # A rank that draws a progress bar keeps the turn for long. It is waited for only once.
            self._patience = _LINE_PATIENCE if self._take_turn() else 0
        written = super().write(data)
        self._in_line = not bytes(data).endswith(b"\n")
        if not self._in_line:
            with contextlib.suppress(OSError):  # a script may close every descriptor
                fcntl.lockf(self._lock, fcntl.LOCK_UN)
        return written

    def _take_turn(self) -> bool:
        for _ in range(1 + int(self._patience * 1000)):
            with contextlib.suppress(OSError):
                fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            time.sleep(0.001 if self._patience else 0)
        return False


class _Stderr(io.FileIO):
    """Writes to the rank's log, for reports and bundles, and passes that on at once."""

    def __init__(self, launchers: int) -> None:
        super().__init__(2, "w", closefd=False)
        self._log, self._launchers = os.readlink("/proc/self/fd/2"), launchers

    def write(self, data: Any) -> int:
        written = None
        with contextlib.suppress(OSError), shared_log.turn(self._log, wait=True) as take:
            written = super().write(data)
            new = take()
            while new:
                new = new[os.write(self._launchers, new) :]
        return super().write(data) if written is None else written


def _unbuffered(raw: io.FileIO, name: str, errors: str | None) -> None:
    raw.name = f"<{name}>"
    encoding = getattr(sys.__stdin__, "encoding", None)
    stream = io.TextIOWrapper(raw, encoding, errors, "\n", write_through=True)
    stream.mode = "w"  # type: ignore[misc]
    setattr(sys, name, stream)
    setattr(sys, f"__{name}__", stream)


def _take_streams(stdin: Any, stderr: Any) -> None:
    assert members.current is not None and sys.__stdin__ is not None
    encoding, errors = sys.__stdin__.encoding, sys.__stdin__.errors
    if stdin is not None:
        with open(stdin.detach(), "rb") as theirs:
            os.dup2(theirs.fileno(), 0)
        # The old object remembers that /dev/null can seek.
        reader = open(0, encoding=encoding, errors=errors, newline="\n", closefd=False)  # noqa: SIM115
        reader.buffer.raw.name = "<stdin>"  # type: ignore[attr-defined]
        sys.stdin = sys.__stdin__ = reader  # type: ignore[misc]
    _unbuffered(_Stdout(f"{members.current.spec.folder}/stdout.lock"), "stdout", errors)
    if stderr is not None:
        os.set_inheritable(launchers := stderr.detach(), False)
        _unbuffered(_Stderr(launchers), "stderr", "backslashreplace")


def _run_as_main(target: str, is_module: bool) -> None:
    """`runpy.run_path` would put the old `__main__` back before threads and exit handlers end."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    run_module: Any = runpy._run_module_as_main  # type: ignore[attr-defined]
    path = os.path.join(os.getcwd(), target)
    if is_module:
        sys.argv[0] = "-m"  # until the module is found
        run_module(target)
    elif pkgutil.get_importer(path) is not None:  # a folder or a zip file
        sys.path[0] = path
        run_module("__main__", alter_argv=False)
    else:
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        source = loader.get_data(path)
        compiled = pkgutil.read_code(io.BytesIO(source))
        exec(compiled or compile(source, path, "exec", dont_inherit=True), vars(main))


def run(stdin: Any, stderr: Any, target: str, is_module: bool, prepare: Call | None) -> None:
    """`stdin` and `stderr` are the launcher's, as descriptors to fetch, or None."""
    exiting.is_script = True
    if members.current and members.current.spec.hosts:  # each host has its own command line
        stdin, stderr, target = None, None, sys.argv[0]
    _take_streams(stdin, stderr)
    # A shell's background job ignores these two. torchrun handles them, so its workers do not.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    local_rank = os.environ.get("LOCAL_RANK", "0")
    sys.argv[1:] = [word.replace(LOCAL_RANK, local_rank) for word in sys.argv[1:]]
    sys.orig_argv = [sys.executable, "-u", *(["-m"] if is_module else []), *sys.argv]
    rank = os.getpid()
    if prepare:
        prepare()
    try:
        _run_as_main(target, is_module)
    except SystemExit:
        raise
    except BaseException as error:
        if os.getpid() == rank:  # a fork of the script's comes to the hook as it exits
            _show(error)
        raise


def _show(error: BaseException) -> None:
    """The script may have its own hook, to save or to log, or its own `sys.stderr`."""
    whole = own = error.__traceback__
    while own is not None and frames.is_harness(own.tb_frame.f_code.co_filename):
        own = own.tb_next
    with contextlib.suppress(Exception, SystemExit):  # the verdict is about the first error
        sys.excepthook(type(error), error.with_traceback(own), own)
    error.__traceback__ = whole
