"""Hypothesis with ranks. It searches in the parent, and each example is a run of the ranks.

So all ranks get the same example, and a crash or a deadlock shrinks like any other failure.
"""

import contextlib
import functools
import pickle
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from rankwise._frontends.runner import RankFailure
from rankwise._settings import UsageError

__tracebackhide__ = True
_TEST = pytest.StashKey[Any]()
_SETTINGS = "_hypothesis_internal_use_settings"
_DRAWN_BYTES = 1 << 16  # what the draws of `st.data()` are made from


class _Draws(NamedTuple):
    """Stands for `st.data()`. The parent cannot know what the ranks will draw."""

    seed: int


class _Known(RankFailure):
    """The expected failure. Its own type stops Hypothesis from shrinking a new bug into it."""


class _InRanks:
    def __repr__(self) -> str:
        return "..."


def hide(item: Any) -> None:
    """Keep Hypothesis's own plugin from the test: it would evaluate the fixtures here."""
    if getattr(item.obj, "is_hypothesis_test", False):
        item.stash[_TEST] = item.obj
        item.obj = functools.wraps(item.obj, updated=())(lambda: None)


def test_of(item: pytest.Item) -> Any:
    return item.stash.get(_TEST, None)


def _for_ranks(value: object) -> object:
    """`st.data()` and `st.randoms()` draw as they are used, so ranks get a seed in their place."""
    from hypothesis import strategies

    if isinstance(value, strategies.DataObject):
        return _Draws(value.draw(strategies.integers(min_value=0), label="seed of the draws"))
    if isinstance(value, random.Random) and type(value).__module__.startswith("hypothesis."):
        return random.Random(value.getrandbits(64))
    return value


def search(item: Any, path: str, try_example: Callable[[str], None]) -> None:
    """In the parent. `try_example` is given the file that holds an example."""
    import cloudpickle
    import hypothesis
    from hypothesis import HealthCheck

    test = test_of(item)
    function, placeholder = getattr(test, "__func__", test), _InRanks()
    if hasattr(function, "__wrapped__"):
        raise UsageError("a decorator above @given would not run in the ranks: put it beneath")
    inner, settings = function.hypothesis.inner_test, getattr(function, _SETTINGS)
    rejected = Path(f"{path}.rejected")

    @functools.wraps(inner)
    def on_ranks(*_: object, **arguments: Any) -> None:
        drawn = {
            name: _for_ranks(value)
            for name, value in arguments.items()
            if value is not placeholder and not (item.cls and value is item.instance)
        }
        Path(path).write_bytes(cloudpickle.dumps(drawn))
        rejected.unlink(missing_ok=True)
        try:
            try_example(path)
        except RankFailure as failure:  # where only some ranks reject it, the others wait for them
            if not rejected.exists():
                if failure.excuse is None:
                    raise
                raise _Known(str(failure), failure.excuse) from None
        hypothesis.assume(not rejected.exists())

    # Starting ranks takes longer than a deadline allows.
    unchecked = [HealthCheck.too_slow, HealthCheck.differing_executors]
    unchecked += settings.suppress_health_check
    phases = [phase for phase in settings.phases if phase.name != "explain"]  # it sees only ours
    patient = hypothesis.settings(
        settings, deadline=None, suppress_health_check=unchecked, phases=phases
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(function.hypothesis, "inner_test", on_ranks)
        patch.setattr(function, _SETTINGS, patient)
        test(**dict.fromkeys(item._fixtureinfo.argnames, placeholder))


def run_one(item: Any, path: str, fixtures: Mapping[str, object]) -> None:
    """In a rank: call the test's own function with the example in `path`."""
    import hypothesis
    from hypothesis import strategies

    inner = test_of(item).hypothesis.inner_test
    drawn = pickle.loads(Path(path).read_bytes())
    seed = sum(value.seed for value in drawn.values() if isinstance(value, _Draws))
    results = []

    # Only within a test of its own does Hypothesis allow assume(), note() and draws.
    @hypothesis.settings(database=None, deadline=None)
    @hypothesis.given(strategies.data())
    def once(data: Any) -> None:
        given = {name: data if isinstance(v, _Draws) else v for name, v in drawn.items()}
        results.append(inner(*([item.instance] if item.cls else []), **fixtures, **given))

    with contextlib.suppress(hypothesis.errors.UnsatisfiedAssumption):
        once.hypothesis.fuzz_one_input(random.Random(seed).randbytes(_DRAWN_BYTES))  # type: ignore[attr-defined]
    if not results:
        Path(f"{path}.rejected").touch()
    elif results[0] is not None:
        raise hypothesis.errors.FailedHealthCheck(
            f"{item.name} returned {results[0]!r}, which nothing checks: use assert"
        )
