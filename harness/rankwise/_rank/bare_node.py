"""On a node without namespaces, a test that asks for what the node lacks is not simulated."""

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from rankwise._events.layout import NodeEntrance
from rankwise._launch.importing import audit, imports
from rankwise._launch.nodes import questions
from rankwise._rank import frames
from rankwise._simulator.core import gaps

_NOT_THE_CALLER = (__file__, questions.__file__)


def _lack(what: str) -> None:
    gaps.not_simulated(f"a node's own {what} (namespaces are forbidden here)")


def _asked(what: str) -> None:
    """Refuse only if the test's code asks. torch and rankwise ask too, for logs and sockets."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        path = frame.f_code.co_filename
        if path.startswith("<frozen importlib"):
            return
        if path not in _NOT_THE_CALLER and not frames.is_python(path):
            if frames.is_users(path):
                _lack(what)
            return


def _hear(entrance: NodeEntrance, event: str, arguments: tuple[Any, ...]) -> None:
    changes = event == "os.mkdir" or (event == "open" and arguments[2] & os.O_CREAT)
    if changes and not isinstance(arguments[0], int):
        path = os.path.realpath(os.fsdecode(arguments[0]))
        for folder, shared in entrance.uncovered.items():
            inside = path.startswith(f"{folder}/") and not path.startswith(entrance.tmpdir)
            if inside and path.removeprefix(f"{folder}/").partition("/")[0] not in shared:
                _asked(folder)


@contextlib.contextmanager
def watched(entrance: NodeEntrance) -> Iterator[None]:
    for what in filter(None, imports.readers.get(imports.NODE, ())):
        _lack(what)
    with questions.heard_by(_asked), audit.hooked(functools.partial(_hear, entrance)):
        yield
