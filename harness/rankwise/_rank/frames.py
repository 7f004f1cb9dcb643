"""Tells the test's frames from those of torch, pytest, Python and rankwise."""

import os
import sysconfig
import traceback
from types import FrameType

import torch

TORCH = os.path.dirname(torch.__file__) + os.sep
OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PYTHON = sysconfig.get_path("stdlib") + os.sep


def is_python(path: str) -> bool:
    return path.startswith((_PYTHON, "<frozen")) and "-packages/" not in path


def is_harness(path: str) -> bool:
    runner = "/_pytest/" in path or "/pluggy/" in path or path.startswith(f"{_PYTHON}unittest/case")
    return runner or path.startswith(OURS)


def _is_users(path: str) -> bool:
    in_torch = path.startswith(TORCH) and not path.startswith(f"{TORCH}testing/")
    return not (in_torch or is_harness(path) or is_python(path))


def source_line(frame: FrameType) -> str:
    """The innermost line of the user's own code, as "file:line"."""
    for caller, line in traceback.walk_stack(frame):
        if _is_users(path := caller.f_code.co_filename):
            return f"{os.path.basename(path)}:{line}"
    return ""


def format_traceback(error: BaseException) -> str:
    """The traceback of `error` and of its causes, without the harness's frames."""
    summary = traceback.TracebackException.from_exception(error)
    chain = [summary]
    for link in chain:
        link.stack[:] = [f for f in link.stack if not is_harness(f.filename)] or link.stack[-1:]
        chain += filter(None, (link.__cause__, link.__context__))
    return "".join(summary.format())


def kind(error: BaseException) -> str:
    return type(error).__name__


def message(error: BaseException) -> str:
    try:
        return str(error)
    except BaseException:
        return "(its message cannot be printed)"
