"""Runs small programs under torch's launchers and under rankwise, and notes all that each left.

`python own_launcher.py torchrun|spawn` writes results.json. It imports torch once, and calls each
launcher in this process, with the standard streams of a process of its own.
"""

import contextlib
import gzip
import inspect
import json
import os
import signal
import sys
import textwrap
import threading
import time
import traceback
import zipfile
from pathlib import Path
from unittest import mock

HEAD = "import atexit, os, signal, sys, threading, time\nfrom pathlib import Path\n"
HELPER = """
from pathlib import Path
log = open("module.txt", "w")
class Holder:
    def __del__(self):
        Path("finalized").touch()
held = Holder()
"""
SAVES = """
    def save(number, _):
        time.sleep({seconds})
        Path("checkpoint").write_text(str(number))
        sys.exit(0)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, save)
    Path("ready").touch()
    time.sleep(600)
"""
UNCLOSED = """
    import csv, ctypes, gzip, zipfile, helper
    helper.log.write("a module's")
    rows = csv.writer(gzip.open("rows.gz", "wt"))
    rows.writerow(["a", "global"])
    archive = zipfile.ZipFile("archive.zip", "w")
    archive.writestr("entry", "text")
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    libc.fputs(b"a C stream", ctypes.c_void_p(libc.fopen(b"c.txt", b"w")))
    atexit.register(print, "an exit handler")
"""
FOR_BOTH = {
    "unclosed_files": UNCLOSED,
    "unclosed_files_and_an_error": UNCLOSED + "    raise KeyError('key')",
    "unclosed_files_and_a_code": UNCLOSED + "    sys.exit(3)",
    "exit_handlers": """
        import weakref
        class Noisy:
            def __del__(self):
                os.write(1, b"finalized\\n")
        kept = Noisy()
        weakref.finalize(sys, os.write, 1, b"weakref\\n")
        threading.Timer(0.2, os.write, (1, b"thread\\n")).start()
    """,
    "a_daemon_thread_keeps_its_objects": """
        class Prefetcher:
            def run(self):
                threading.Event().wait()
            def __del__(self):
                thread.join()
        thread = threading.Thread(target=Prefetcher().run, daemon=True)
        thread.start()
    """,
    "odd_bytes": """
        print(sys.stdout.encoding, sys.stdout.errors, sys.stderr.errors, flush=True)
        sys.stdout.buffer.write(b"\\xff\\r\\n")
        sys.stderr.buffer.write(b"<\\xfe>")
        print("\\udcff")
    """,
    "stdin": "print(repr(sys.stdin.read()))",
    "parent": """
        import multiprocessing
        parent = multiprocessing.parent_process()
        print(parent and (parent.name, parent.is_alive(), parent.pid))
        print(multiprocessing.get_start_method(allow_none=True))
    """,
    "dispositions": "print([signal.getsignal(n) for n in (1, 2, 3, 13, 15, 17)])",
    "a_peer_fails": """
    while os.environ["PLACE"] == "1":
        assert not Path("ready").exists()
    """
    + SAVES.format(seconds=1.5),
    "exit_0": "sys.exit(0)",
    "exit_256": "sys.exit(256)",
    "exit_with_text": "sys.exit('<why>')",
    "exit_with_empty_text": "sys.exit('')",
    "exit_at_once": "os._exit(0)",
    "killed": "os.kill(os.getpid(), signal.SIGKILL)",
    "interrupt": "raise KeyboardInterrupt",
    "base_exception": "raise GeneratorExit",
    "recursion": "def deeper(): deeper()\ndeeper()",
    "syntax": "def",
    "skip": "import unittest; raise unittest.SkipTest('no')",
    "unprintable": "class Odd(Exception): __str__ = None\nraise Odd",
}
MAIN = """
    print(sys.argv, sys.orig_argv[1:], sys.path[0], sys.modules["__main__"].__dict__ is globals())
    print([name for name in sorted(globals()) if name.startswith("__")], type(__builtins__))
    print(__name__, __file__, __package__, __cached__, __spec__ and __spec__.name, type(__loader__))
    import pickle
    class Mine: pass
    atexit.register(lambda: print(pickle.dumps(Mine())))
"""
SCRIPTS = FOR_BOTH | {
    "main": MAIN,
    "main_of_a_module": MAIN,
    "main_of_a_folder": MAIN,
    "order": """
        for turn in range(3):
            print("<out", end=">")
            print("<err", end=">", file=sys.stderr)
            sys.stdout.buffer.write(b"<bytes>")
        os._exit(0)
    """,
    "own_hook": "sys.excepthook = lambda kind, *_: Path('seen').write_text(str(kind))\n1 / 0",
    "own_stderr": "sys.stderr = open('errors.txt', 'w')\n1 / 0",
    "a_fork_goes_on": "if os.fork(): os.wait()\nprint('through')",
    "SIGTERM": SAVES.format(seconds=1.5),
    **{name: SAVES.format(seconds=0) for name in ("SIGINT", "SIGHUP", "SIGQUIT")},
}
PROGRAMS = {"torchrun": SCRIPTS, "spawn": FOR_BOTH}


@contextlib.contextmanager
def streams(name):
    """All three lead to files in the current folder, and in one case two lead to the same."""
    Path("stdin").write_text("typed\r\n")
    saved = [os.dup(fd) for fd in range(3)]
    for fd, path in enumerate(["stdin", "stdout", "stdout" if name == "order" else "stderr"]):
        with open(path, "ab" if fd else "rb") as file:
            os.dup2(file.fileno(), fd)
    try:
        yield
    finally:
        for fd, copy in enumerate(saved):
            os.dup2(copy, fd)
            os.close(copy)


def signal_when_ready(number):
    while not Path("ready").exists():
        time.sleep(0.02)
    os.kill(os.getpid(), number)


def script(name, ours, size):
    """Whether it succeeded."""
    from torch.distributed import run as torchrun

    from rankwise._frontends import runner
    from rankwise._frontends.launchers import elastic

    target = {"main_of_a_module": ["-m", "work"], "main_of_a_folder": ["folder"]}
    words = [*target.get(name, ["work.py"]), "an argument"]
    if name.startswith("SIG"):
        threading.Thread(target=signal_when_ready, args=(signal.Signals[name],)).start()
    if ours:
        described = elastic.Script(words[-2], "-m" in words, words[-1:])
        outcome, _ = elastic.run_script(runner.of_program(), elastic.Agent(size), described)
        return elastic.require_end(runner.of_program(), name, outcome)
    handlers = {number: signal.getsignal(number) for number in (1, 2, 3, 15)}
    options = [f"--nproc-per-node={size}", "--rdzv-backend=files", "--rdzv-endpoint=127.0.0.1:0"]
    try:
        return torchrun.run(torchrun.parse_args([*options, *words]))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def rendezvous_in_a_file(parameters):
    """torchrun's own store would listen on every interface."""
    from torch.distributed import FileStore
    from torch.distributed.elastic import rendezvous
    from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

    class InFile(StaticTCPRendezvous):
        def get_backend(self):
            return "files"

        def next_rendezvous(self):
            store = FileStore(os.path.abspath(f"../store-{time.monotonic()}"), 1)
            where = rendezvous.RendezvousStoreInfo("127.0.0.1", 0)
            return rendezvous.RendezvousInfo(store, 0, 1, where)

    return InFile("127.0.0.1", 0, 0, 1, "none", 60)


def function(name, ours, size):
    import torch.multiprocessing as mp
    import worker

    from rankwise._frontends.adoption import torch_spawn

    if ours:
        return torch_spawn.start_processes(None, worker.work, nprocs=size)
    # Each child would import torch for the sake of one function, which wraps the worker.
    spawning = sys.modules["torch.multiprocessing.spawn"]
    with mock.patch.object(spawning, "_wrap", worker._wrap):
        return mp.spawn(worker.work, nprocs=size)


def content(path):
    if path.suffix == ".zip" and zipfile.is_zipfile(path):
        return str(zipfile.ZipFile(path).namelist())
    with contextlib.suppress(EOFError, OSError):
        return gzip.decompress(path.read_bytes()).decode()
    return path.read_bytes().decode("latin-1")


def observe(launcher, name, ours, folder):
    folder.mkdir()
    source = HEAD + "os.environ.setdefault('PLACE', os.getenv('RANK', ''))\n"
    (folder / "folder").mkdir()
    for path in (folder / "work.py", folder / "folder/__main__.py"):
        path.write_text(source + textwrap.dedent(PROGRAMS[launcher][name]))
    (folder / "helper.py").write_text(HELPER)
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        stack.enter_context(streams(name))
        try:
            {"torchrun": script, "spawn": function}[launcher](name, ours, 1 + ("peer" in name))
            ending = "well"
        except BaseException as error:
            traceback.print_exc()
            how = type(error).__name__, getattr(error, "exit_code", None)
            ending = "badly" if launcher == "torchrun" else f"badly: {how}"
    files = (path for path in folder.iterdir() if path.is_file() and path.suffix != ".py")
    left = {path.name: content(path).replace(str(folder), "HERE") for path in files}
    return {"ending": ending, **left}


WORKER = """
import importlib, os, pickle, signal, sys
def _prctl_pr_set_pdeathsig(number): pass
def work(rank):
    os.environ["PLACE"] = str(rank)
    sys.path.insert(0, os.getcwd())
    importlib.import_module("work")
"""


def main(launcher):
    from torch.distributed.elastic.rendezvous import rendezvous_handler_registry

    rendezvous_handler_registry.register("files", rendezvous_in_a_file)
    wrapper = inspect.getsource(sys.modules["torch.multiprocessing.spawn"]._wrap)
    Path("worker.py").write_text(WORKER + wrapper)
    results = {
        name: [observe(launcher, name, ours, Path.cwd() / f"{name}-{ours}") for ours in (0, 1)]
        for name in PROGRAMS[launcher]
    }
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
