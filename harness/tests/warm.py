"""Runs `python -m MODULE` in a fork of `warm_server.py`, which saves three imports of torch.

A run is warm only where it could not tell the difference. Every other run gets a new interpreter.
"""

import atexit
import multiprocessing
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

TIME_LIMIT = 900
# No library reads these as it is imported, so each run may have its own.
_READ_LATE = ("RANKWISE_", "XDG_CACHE_HOME")
# A run without torch is cheap as it is, and rankwise acts differently once torch is loaded.
_LOADS_TORCH = re.compile(rb"(import .*|from )\btorch\b|mark\.ranks|MultiProc|MPITestCase")

allowed = True  # conftest.py turns this off for the tests of how processes start and end
_server = None


class _Server:
    def __init__(self, variables):
        self.variables = variables
        self.connection, far = multiprocessing.Pipe()
        with far:
            self.process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("warm_server.py"), str(far.fileno())],
                env=variables,
                stdin=subprocess.DEVNULL,
                pass_fds=[far.fileno()],
            )


@atexit.register
def _stop():
    """The run dies with the server, and the server's keeper then ends all the rest."""
    global _server
    if _server is not None:
        _server.process.kill()
        _server.process.wait()
        _server.connection.close()
    _server = None


def _read_early(variables):
    return {name: value for name, value in variables.items() if not name.startswith(_READ_LATE)}


def suits(folder, variables, usual):
    """`usual` is the environment of a run that sets no variable of its own."""
    # The server has one run at a time, and a test's threads mean their runs to overlap.
    is_alone = threading.current_thread() is threading.main_thread()
    if not (allowed and is_alone and _read_early(variables) == _read_early(usual)):
        return False
    sources = filter(Path.is_file, folder.rglob("*.py"))
    return any(_LOADS_TORCH.search(path.read_bytes()) for path in sources)


def run(module, arguments, folder, variables):
    """Returns the exit code, and all that the run printed."""
    global _server
    with tempfile.NamedTemporaryFile("r") as log:
        if _server is None or _server.variables != _read_early(variables):
            _stop()
            _server = _Server(_read_early(variables))
        try:
            _server.connection.send((module, arguments, str(folder), variables, log.name))
            assert _server.connection.poll(TIME_LIMIT), f"the run has hung:\n{log.read()}"
            return _server.connection.recv(), log.read()
        except BaseException:
            _stop()
            raise
