"""Turns an `xfail` mark into an expectation, since pytest sees only a RankFailure."""

import base64
import functools
import pickle
from typing import Any

import pytest

from rankwise import _patches, _settings
from rankwise._diagnosis.expectation import ExpectedFailure
from rankwise._events.reports import Problem


def expected(item: pytest.Item, spawns: bool) -> tuple[ExpectedFailure | None, bool]:
    """The failure that the test's marks expect, and whether that needs the exceptions themselves.

    `spawns` says that the ranks are those of `rankwise.spawn`, and not the test's own.
    """
    if spawns and getattr(getattr(item, "obj", None), "__unittest_expecting_failure__", False):
        return ExpectedFailure(""), False
    marks = list(item.iter_markers("xfail"))
    conditional = any(each.args or "condition" in each.kwargs for each in marks)
    if not marks or (conditional and _settings.current().torchrun):  # each rank evaluates its own
        return None, False
    mark = item.stash.get(_patches.get("_pytest.skipping:xfailed_key"), None)
    if mark is None:
        return None, False
    raises = None if mark.raises is None else functools.partial(_covers, mark.raises)
    return ExpectedFailure(mark.reason, raises=raises), _is_matcher(mark.raises)


def _is_matcher(raises: object) -> bool:
    """`pytest.RaisesExc` and `RaisesGroup` need the exception itself."""
    return not isinstance(raises, type | tuple | None)


def _covers(raises: Any, problem: Problem) -> bool:
    if not _is_matcher(raises):
        kinds = raises if isinstance(raises, tuple) else [raises]
        return any(f"{kind.__module__}.{kind.__qualname__}" in problem.ancestry for kind in kinds)
    try:
        error = pickle.loads(base64.b64decode(problem.pickled))
    except Exception:  # it could not be carried here, so nothing shows that it is the known one
        return False
    return bool(raises.matches(error))
